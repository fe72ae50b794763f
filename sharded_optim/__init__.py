"""ZeRO-style sharded optimizers for PyTorch. The names listed here are the public interface."""

from sharded_optim import compat
from sharded_optim.adam import Adam, AdamW
from sharded_optim.adam_mini import AdamMini
from sharded_optim.bootstrap import init_distributed
from sharded_optim.checkpoint import load, save
from sharded_optim.integrations.dropin import initialize
from sharded_optim.lamb import Lamb
from sharded_optim.lora_pro import LoRAPro
from sharded_optim.options import Offload, Precision, Sharding
from sharded_optim.quant.protocol import Quantizer
from sharded_optim.quantize import dequantize_linears, quantize_linears
from sharded_optim.scaler import GradScaler

__all__ = [
    "Adam",
    "AdamMini",
    "AdamW",
    "GradScaler",
    "Lamb",
    "LoRAPro",
    "Offload",
    "Precision",
    "Quantizer",
    "Sharding",
    "compat",
    "dequantize_linears",
    "init_distributed",
    "initialize",
    "load",
    "quantize_linears",
    "save",
]
