"""torch_npu's fused LAMB."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas
from sharded_optim.optimizers.lamb.optimizer import Lamb


class NpuFusedLamb(Lamb):
    """`Lamb(variant="npu")`. `use_global_grad_norm` clips the global norm at 1."""

    _shards_by_default = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
        **options: Any,
    ) -> None:
        if use_global_grad_norm:
            if "max_grad_norm" in options:
                raise ValueError("use_global_grad_norm means max_grad_norm=1: give one of the two")
            options["max_grad_norm"] = 1.0
        super().__init__(params, lr, betas, eps, weight_decay, variant="npu", adam=adam, **options)
