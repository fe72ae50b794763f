"""`ShardedTrainer`: its arguments, and the overrides that build and step the optimizer."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sharded_optim import versions
from sharded_optim.integrations.accelerated_optimizer import LoopOptimizer
from sharded_optim.integrations.deepspeed.config.optimizers import OptimizerSpec
from sharded_optim.integrations.deepspeed.config.settings import ConfigSource
from sharded_optim.integrations.transformers import arguments, deepspeed_plugin, optim
from sharded_optim.integrations.transformers.model_setup import is_split_by_transformers
from sharded_optim.integrations.transformers.saving import SavingTrainer
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.scaler import GradScaler
from sharded_optim.options import Precision
from sharded_optim.run.foreign_optimizer import adopt, require_adoptable
from sharded_optim.run.loop import Loop

# What we need of Trainer's private interface in every supported version.
_PRIVATE = (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_issue_warnings_after_load",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_move_model_to_device",
    "_prepare_input",
    "_save",
    "_save_optimizer_and_scheduler",
    "_validate_args",
    "_wrap_model",
)
_log = logging.getLogger("sharded_optim")


class ShardedTrainer(SavingTrainer):
    """A `Trainer` whose optimizer averages, clips and shards. The model gets no DDP wrapper.

    The model is cast and sharded when training or evaluation first starts. With `fp16=True`, a step
    that overflows on any rank is skipped on all, and the schedule waits. A `precision` in `options`
    and a narrower format in the config win over `optim`. A resume and `load_best_model_at_end` also
    restore experts that Transformers saves under other names, and an adapter from `add_adapter`.

    It takes `Trainer`'s arguments, and by keyword:

    Args:
        rule: the optimizer's class, such as `sharded_optim.Lamb`. By default `optim` names it.
            One that is not ours goes through `sharded_optim.shard`.
        options: keywords for it, such as `sharding` and `precision`. They win over the
            `TrainingArguments` and the config.
        config: a DeepSpeed config, as a path or a dict. The `TrainingArguments` fill its "auto".
            It stands for their `deepspeed=`, which needs DeepSpeed to be installed.
        weights: a safetensors file, a folder that `save_pretrained` wrote, or a checkpoint. Each
            rank reads only its part of them, so the model may be on the meta device.
    """

    optimizer: Any
    lr_scheduler: Any
    _rule: type[torch.optim.Optimizer] | None = None
    _built: ShardedOptimizer | None = None

    def __init__(
        self,
        *args: Any,
        rule: type[torch.optim.Optimizer] | None = None,
        options: Mapping[str, Any] | None = None,
        config: ConfigSource | None = None,
        weights: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._rule, self._given_options = rule, dict(options or {})
        self._config_source, self._weights = config, weights
        # Now, since a subclass such as TRL's may load models before Trainer sees the arguments.
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                self._take_config(given)
        super().__init__(*args, **kwargs)
        self.is_distributed_loading_by_transformers = is_split_by_transformers(self.model)

    def _take_config(self, args: Any) -> None:
        theirs = deepspeed_plugin.take_config(args) or self._config_source
        if self._config_source not in (None, theirs):
            raise ValueError("config= and the arguments' DeepSpeed config differ: keep one")
        self._config_source = theirs

    @property
    def _chosen(self) -> tuple[Any, Any] | None:
        """Returns the class that the script has chosen for the optimizer, and its keywords."""
        if self._rule is not None:
            return self._rule, {"lr": self.args.learning_rate}
        return self.optimizer_cls_and_kwargs

    def _validate_args(self) -> None:
        """Checks our keywords too. Trainer calls it even if a subclass skips our constructor."""
        super()._validate_args()
        # Until __init__ ends, where Trainer would refuse to save such a model's optimizer state.
        self.is_distributed_loading_by_transformers = False
        versions.require_makers_of(self.model)
        if self._rule is not None and self.optimizer_cls_and_kwargs is not None:
            raise ValueError("rule and optimizer_cls_and_kwargs both choose the optimizer")
        if self._rule is not None and optim.name_of(self.args) not in optim.DEFAULTS:
            raise ValueError(
                f"rule and optim={optim.name_of(self.args)!r} both choose the optimizer: keep one. "
                'For 8-bit moments beside a rule, pass options={"precision": ...}'
            )
        if self.optimizer is not None and self._chosen:
            raise ValueError("with optimizers=, no rule can take effect")
        if isinstance(self.optimizer, ShardedOptimizer) and (self._given_options or self._config):
            raise ValueError(
                "with one of ours in optimizers=, no options or config can take effect"
            )
        if self.optimizer is None:
            self._choose_rule()  # For its errors.
        is_unused = self.optimizer is not None or not self._follows_optim
        if is_unused and optim.name_of(self.args) not in optim.DEFAULTS and self.args.should_log:
            _log.warning("optim has no effect: the script or the config chooses the optimizer")

    @property
    def _follows_optim(self) -> bool:
        return self._chosen is None and not (self._config and self._config.rule)

    def _choose_rule(self) -> OptimizerSpec:
        configured = self._config.rule if self._config else None
        if configured and self._chosen:
            raise ValueError("the script and the config both choose the optimizer: keep one")
        return configured or optim.rule_from(self.args, self._chosen, self.model)

    def create_accelerator_and_postprocess(self) -> None:
        if missing := [name for name in _PRIVATE if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"the Trainer of transformers {transformers.__version__} has no {missing[0]}: "
                "ShardedTrainer works with versions 5.8 to 5.27"
            )
        self._take_config(self.args)
        arguments.require_supported(self.args)
        super().create_accelerator_and_postprocess()
        if self.args.fp16:
            configured = self._config and self._config.loss_scaler()
            self.accelerator.scaler = configured or GradScaler(self.args.device)
        self.accelerator.prepare_model = partial(
            self._prepare_model, self.accelerator.prepare_model
        )

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        self._place_model()
        config, options = self._config, self._optimizer_options(self._follows_optim)
        named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [{"params": named}]
        if config is None or config.rule is None:  # A config's optimizer decays everything.
            decayed = set(self.get_decay_parameter_names(self.model))
            groups = [
                {"params": [pair for pair in named if pair[0] in decayed]},
                {"params": [pair for pair in named if pair[0] not in decayed], "weight_decay": 0.0},
            ]
        self.optimizer = self._built = self._choose_rule().build(self.model, groups, **options)
        return self.optimizer

    def _optimizer_options(self, follows_optim: bool) -> dict[str, Any]:
        options = self._config.optimizer_options() if self._config else {}
        if follows_optim:
            precision = options.get("precision", Precision())
            options["precision"] = optim.precision_from(self.args, precision)
        # A config's gradient_clipping is known to be the same.
        options["max_grad_norm"] = arguments.clip_of(self.args)
        if (given := self.optimizer_cls_and_kwargs) is not None and optim.is_ours(given[0]):
            options |= given[1]
        options |= self._given_options
        if (sharding := self._placement_of(self.model).sharding).stage == 3:
            options["sharding"] = sharding
        return options

    def _adopt(self, optimizer: Any) -> None:
        """It came through `optimizers=`, or from a subclass's `create_optimizer`."""
        if not self._follows_optim:
            raise ValueError("the script builds an optimizer, and rule or the config names one too")
        require_adoptable(optimizer)
        self._place_model()
        adopt(optimizer, self._optimizer_options(follows_optim=False))
        self._built = optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._config_source is None:
            return super().create_scheduler(num_training_steps, optimizer)
        config = arguments.read_config(self._config_source, self.args, num_training_steps)
        if not config.has_scheduler:
            return super().create_scheduler(num_training_steps, optimizer)
        if self.lr_scheduler is not None and not self._created_lr_scheduler:
            raise ValueError("the script and the config both have a scheduler: keep one")
        if self.args.lr_scheduler_type != "linear" and self.is_world_process_zero():
            _log.warning("lr_scheduler_type has no effect: %s has a scheduler", config.name)
        self.lr_scheduler = config.build_scheduler(optimizer or self.optimizer)
        self._created_lr_scheduler: bool = True
        return self.lr_scheduler

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.optimizer.loop.micro_batch(is_last=self.accelerator.sync_gradients):
            return super().training_step(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        """Trainer calls it between creating the optimizer and handing both to Accelerate."""
        wrapped = super()._wrap_model(model, training, dataloader)
        if not training:
            is_due = self._waits_for_placement(self.model) or self._lacks_values()
            if is_due or is_split_by_transformers(self.model):
                self._place_model()
            return wrapped
        if not isinstance(self.optimizer, LoopOptimizer):
            if not isinstance(self.optimizer, ShardedOptimizer):
                self._adopt(self.optimizer)
            self._require_fit(self.optimizer)
            self._place_model()
            loop = Loop(
                self.args.device,
                [self.model],
                [self.optimizer],
                self.accelerator.scaler,
                shares_buffers=self.args.ddp_broadcast_buffers is not False,
            )
            self.optimizer = LoopOptimizer(self.optimizer, loop)
        # At stage 2, Trainer's model.zero_grad() would keep what an interrupted run left.
        self.optimizer.optimizer.zero_grad()
        if wrapped is self.model and not is_split_by_transformers(self.model):  # Trainer's job.
            # This mode applies autocast and compilation, and leaves out DDP.
            wrapped = self.accelerator.prepare_model(wrapped, False, evaluation_mode=True)
        return wrapped

    def _require_fit(self, optimizer: ShardedOptimizer) -> None:
        if optimizer is not self._built and self._config is not None:
            raise ValueError("a config takes effect only through ShardedTrainer.create_optimizer")
        sharding, clip = Access(optimizer).setup.sharding, Access(optimizer).setup.max_grad_norm
        if self.args.world_size > 1 and not (sharding and sharding.reduce_grads):
            raise ValueError(
                "there is no DDP to average the gradients: give the optimizer a Sharding with "
                "reduce_grads=True"
            )
        if optimizer is not self._built and clip != arguments.clip_of(self.args):
            raise ValueError(
                f"max_grad_norm is {clip} in the optimizer, which clips, and "
                f"{self.args.max_grad_norm} in the TrainingArguments: make them equal"
            )

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The optimizer clips in its step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self.optimizer.grad_norm
