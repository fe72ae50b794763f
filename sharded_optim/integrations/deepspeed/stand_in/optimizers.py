"""The optimizers of `deepspeed.ops`, which `initialize` knows by their modules and names."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

Betas = tuple[float, float]


class FusedAdam(torch.optim.Adam):
    """Outside an engine it is torch's Adam."""

    __module__ = "deepspeed.ops.adam"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:
            raise ValueError("bias_correction=False works only in the config's optimizer block")
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode
        )


class DeepSpeedCPUAdam(FusedAdam):
    """The config, and not this class, decides where the state lives."""

    __module__ = "deepspeed.ops.adam"

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )


class FusedLion(torch.optim.Optimizer):
    """It only holds the options, until `initialize` turns it into our Lion."""

    __module__ = "deepspeed.ops.lion"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> NoReturn:
        raise RuntimeError("pass this optimizer to deepspeed.initialize, or use sharded_optim.Lion")


class DeepSpeedCPULion(FusedLion):
    __module__ = "deepspeed.ops.lion"

    def __init__(self, model_params: Any, *args: Any, **options: Any) -> None:
        super().__init__(model_params, *args, **options)


def DeepSpeedCPUAdagrad(
    model_params: Any, lr: float = 1e-2, eps: float = 1e-10, weight_decay: float = 0.0
) -> torch.optim.Adagrad:
    return torch.optim.Adagrad(model_params, lr, eps=eps, weight_decay=weight_decay)
