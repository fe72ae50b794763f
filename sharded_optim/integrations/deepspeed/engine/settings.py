"""The engine's answers about its config and its ranks."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import nn

from sharded_optim.integrations.deepspeed.config import BatchSizes, Config


class EngineSettings(nn.Module):
    def __init__(
        self,
        config: Config,
        sizes: BatchSizes,
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__()
        self.config, self.device = config.raw, device
        self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", device.index or 0))
        self.dp_world_size = dist.get_world_size(group) if dist.is_initialized() else 1
        self.mp_world_size = self.world_size // self.dp_world_size
        self._config, self._sizes, self._group = config, sizes, group

    @property
    def data_parallel_group(self) -> dist.ProcessGroup | None:
        return self._group or dist.group.WORLD

    def train_batch_size(self) -> int:
        return self._sizes.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._sizes.accumulation

    def gradient_clipping(self) -> float:
        return self._config.values.gradient_clipping

    def steps_per_print(self) -> int | None:
        """The engine prints nothing, but scripts pace their own logs by it."""
        return self.config.get("steps_per_print")

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._config.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._config.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """`save_16bit_model` gathers them whatever the config says."""
        return True

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def dynamic_loss_scale(self) -> bool:
        return self._config.values.fp16.loss_scale == 0
