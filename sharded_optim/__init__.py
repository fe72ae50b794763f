"""ZeRO-style sharded optimizers for PyTorch. The names listed here are the public interface."""

# ruff: noqa: E402
from sharded_optim import signals

signals.end_the_command_quietly_on_ctrl_c()  # Before torch, which takes seconds to import.

from sharded_optim import compat
from sharded_optim.bootstrap import init_distributed
from sharded_optim.checkpoint import load, save
from sharded_optim.integrations.deepspeed.engine import initialize
from sharded_optim.model import prepare
from sharded_optim.optimizers.adam.optimizer import Adam, AdamW
from sharded_optim.optimizers.adam_mini.optimizer import AdamMini
from sharded_optim.optimizers.full_values import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
)
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.lion.optimizer import Lion
from sharded_optim.optimizers.lora_pro.optimizer import LoRAPro
from sharded_optim.optimizers.muon.optimizer import Muon
from sharded_optim.optimizers.scaler import GradScaler
from sharded_optim.optimizers.sgd.optimizer import SGD
from sharded_optim.optimizers.wrapped.optimizer import shard
from sharded_optim.options import Offload, Precision, Sharding
from sharded_optim.quant.protocol import Quantizer
from sharded_optim.quantize import dequantize_linears, quantize_linears
from sharded_optim.weights import gathered

__all__ = [
    "SGD",
    "Adam",
    "AdamMini",
    "AdamW",
    "GradScaler",
    "Lamb",
    "Lion",
    "LoRAPro",
    "Muon",
    "Offload",
    "Precision",
    "Quantizer",
    "Sharding",
    "compat",
    "dequantize_linears",
    "gathered",
    "init_distributed",
    "initialize",
    "load",
    "prepare",
    "quantize_linears",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "save",
    "shard",
]
