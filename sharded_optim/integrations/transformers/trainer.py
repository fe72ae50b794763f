"""The overrides of `Trainer`. All that we use of its private interface is in this file."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from sharded_optim import checkpoint
from sharded_optim.config import Config
from sharded_optim.config.optimizers import Rule
from sharded_optim.config.settings import Source
from sharded_optim.integrations import deepspeed_trainer, whole_weights
from sharded_optim.integrations.dropin.lockstep import Lockstep
from sharded_optim.integrations.excerpt import saved_part, trained_part
from sharded_optim.integrations.loading import filling, sources
from sharded_optim.integrations.placement import place
from sharded_optim.integrations.replicas import Replicas
from sharded_optim.integrations.scaling import make_scaler
from sharded_optim.integrations.stage3._fsdp_internals import follow_modules
from sharded_optim.integrations.transformers import arguments, optim, takeover
from sharded_optim.integrations.transformers.stepping import PreparedOptimizer
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import Precision
from sharded_optim.sharding.gathered import put_shards_back

_FOLDER = "sharded_optim"
_PRIVATE = (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_move_model_to_device",
    "_prepare_input",
    "_save",
    "_save_optimizer_and_scheduler",
    "_wrap_model",
)
_log = logging.getLogger("sharded_optim")


class ShardedTrainer(transformers.Trainer):
    """A `Trainer` whose optimizer averages, clips and shards. The model gets no DDP wrapper.

    It takes `Trainer`'s arguments, and by keyword:

    Args:
        rule: the optimizer's class, such as `sharded_optim.Lamb`. By default `optim` names it.
        options: keywords for it, such as `sharding` and `precision`. They win over the
            `TrainingArguments` and the config.
        config: a DeepSpeed config, as a path or a dict. The `TrainingArguments` fill its "auto".
            It stands for their `deepspeed=`, which needs DeepSpeed to be installed.
        weights: a safetensors file, a folder that `save_pretrained` wrote, or a checkpoint. Each
            rank reads only its part of them, so the model may be on the meta device.
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        rule: type[ShardedOptimizer] | None = None,
        options: Mapping[str, Any] | None = None,
        config: Source | None = None,
        weights: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if missing := [name for name in _PRIVATE if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"the Trainer of transformers {transformers.__version__} has no {missing[0]}: "
                "ShardedTrainer works with versions 5.17 to 5.27"
            )
        # Now, since a subclass such as TRL's may load models before Trainer sees the arguments.
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                theirs = takeover.take_config(given) or config
                if config not in (None, theirs):
                    raise ValueError("config= and the arguments' DeepSpeed config differ: keep one")
                config = theirs
        self._config_source, self._weights = config, weights
        self._read: tuple[object, Config] | None = None
        self._placed: nn.Module | None = None
        self._input_dtype: torch.dtype | None = None
        self._gathered: dict[str, Tensor] | None = None
        self._built: ShardedOptimizer | None = None
        super().__init__(*args, **kwargs)
        self.is_distributed_loading_by_transformers = _is_split_by_transformers(self.model)

        self._options = dict(options or {})
        if self.optimizer_cls_and_kwargs is not None:
            if rule is not None:
                raise ValueError("rule and optimizer_cls_and_kwargs both choose the optimizer")
            rule, keywords = self.optimizer_cls_and_kwargs
            self._options = {**keywords, **self._options}
        if self.optimizer is not None and (rule or options or config is not None):
            raise ValueError("with optimizers=, no rule, options or config can take effect")
        self._kind = rule
        if self.optimizer is None:
            self._choose_rule()  # For its errors.
        is_unused = self.optimizer is not None or not self._follows_optim
        if is_unused and optim.name_of(self.args) not in optim.DEFAULTS and self.args.should_log:
            _log.warning("optim has no effect: the script or the config chooses the optimizer")

    @property
    def _config(self) -> Config | None:
        """Filled afresh if the arguments have changed, as a hyper-parameter search makes them."""
        if self._config_source is None:
            return None
        values = arguments.shared_with_config(self.args)
        if self._read is None or self._read[0] != values:
            self._read = values, arguments.read_config(self._config_source, self.args)
        return self._read[1]

    @property
    def _follows_optim(self) -> bool:
        return self._kind is None and not (self._config and self._config.rule)

    def _choose_rule(self) -> Rule:
        configured = self._config.rule if self._config else None
        if configured and self._kind:
            raise ValueError("the script and the config both choose the optimizer: keep one")
        return configured or optim.rule_from(self.args, self._kind, self._options)

    def create_accelerator_and_postprocess(self) -> None:
        arguments.require_supported(self.args)
        super().create_accelerator_and_postprocess()
        if self.args.fp16:
            self.accelerator.scaler = make_scaler(self._config, self.args.device, enabled=True)
        self.accelerator.prepare_model = partial(
            self._prepare_model, self.accelerator.prepare_model
        )

    def _validate_args(self) -> None:
        super()._validate_args()
        # Until __init__ ends, where Trainer would refuse to save such a model's optimizer state.
        self.is_distributed_loading_by_transformers = False

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        self._place_model()
        config = self._config
        options = config.optimizer_options() if config else {}
        if self._follows_optim:
            precision = options.get("precision", Precision())
            options["precision"] = optim.precision_from(self.args, precision)
        # A config's gradient_clipping is known to be the same.
        options |= {"max_grad_norm": arguments.clip_of(self.args), **self._options}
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
        optimizer = self.optimizer.optimizer
        sharding = Access(optimizer).setup.sharding
        # From stage 2 sending each micro-batch costs traffic, and keeping it would cost memory.
        keeps = not self.accelerator.sync_gradients and not (sharding and sharding.stage == 2)
        with optimizer.no_sync() if keeps else nullcontext():
            return super().training_step(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_plain = not (
            whole_weights.is_split(self.model) or whole_weights.is_quantized(self.model)
        )
        if not (is_plain or _is_split_by_transformers(self.model)):  # That one gathers itself.
            self._gathered = whole_weights.gather(saved_part(self.model), self.args.should_save)
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            self._gathered = None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, self._gathered or state_dict)

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        is_cast = self._input_dtype and isinstance(data, Tensor) and data.is_floating_point()
        return data.to(self._input_dtype) if is_cast else data

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        # Otherwise it may fit, or have values, only once it is cast and sharded.
        if self._config is None and not filling.is_on_meta(model):
            super()._move_model_to_device(model, device)

    def _lacks_values(self) -> bool:
        """Whether the model gets its weights only when it is placed."""
        is_empty = filling.is_on_meta(self.model) or takeover.is_partitioned(self.model)
        return self._placed is not self.model and (is_empty or self._weights is not None)

    def _place_model(self, weights: Path | None = None) -> None:
        if self._placed is self.model:
            return
        if _is_split_by_transformers(self.model):
            arguments.require_supported_split(self.model, self._config)
            if self._weights is not None:
                raise ValueError("Transformers has loaded and split the model: leave out weights=")
            put_shards_back(self.model)
            follow_modules(self.model)
            whole_weights.accept_on_load(self.model)
        elif whole_weights.is_split(self.model):
            raise ValueError(
                f"the model is split already: pass a whole one, and {arguments.STAGE_3}"
            )
        elif self._config is None and not self._lacks_values():
            Replicas(None).equalize_model(self.model, self.args.device)
        else:
            self._place(self.model, weights or self._weights)
        self._input_dtype = self._config.dtype if self._config else None
        self._placed = self.model

    def _place(self, model: nn.Module, weights: sources.Source | None) -> None:
        partitioned = takeover.take_weights(model) or None
        config = self._config or Config({})
        place(model, config, self.args.device, Replicas(None), weights or partitioned)

    def _prepare_model(
        self,
        prepare: Any,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        """Stands in for Accelerate's. TRL passes its reference and reward models through it.

        A reference that is not cast as the trained model is would differ from it from the start.
        """
        is_helper = evaluation_mode and model not in set(self.model.modules())
        if is_helper and not whole_weights.is_split(model):
            if filling.is_on_meta(model):
                self._place(model, getattr(model, "name_or_path", None) or None)
            elif self._config is not None:
                self._place(model, None)
        # Accelerate would move offloaded shards to the device.
        return prepare(
            model, not whole_weights.is_split(model) and device_placement, evaluation_mode
        )

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        """Trainer calls it between creating the optimizer and handing both to Accelerate."""
        wrapped = super()._wrap_model(model, training, dataloader)
        if not training:
            if self._config or self._lacks_values() or _is_split_by_transformers(self.model):
                self._place_model()
            return wrapped
        if not isinstance(self.optimizer, PreparedOptimizer):
            self._require_fit(self.optimizer)
            self._place_model()
            # A model that Transformers has split may well hold other experts on each rank.
            lockstep = None if _is_split_by_transformers(self.model) else Lockstep(self.model)
            syncs = self.args.world_size > 1 and self.args.ddp_broadcast_buffers is not False
            self.optimizer = PreparedOptimizer(
                self.optimizer, self.accelerator.scaler, self.model if syncs else None, lockstep
            )
        # At stage 2, Trainer's model.zero_grad() would keep what an interrupted run left.
        self.optimizer.optimizer.zero_grad()
        if wrapped is self.model and not _is_split_by_transformers(self.model):  # Trainer's job.
            # This mode applies autocast and compilation, and leaves out DDP.
            wrapped = self.accelerator.prepare_model(wrapped, False, evaluation_mode=True)
        return wrapped

    def _require_fit(self, optimizer: object) -> None:
        if not isinstance(optimizer, ShardedOptimizer):
            raise TypeError(
                f"ShardedTrainer needs one of sharded_optim's optimizers, not a "
                f"{type(optimizer).__name__} of {type(optimizer).__module__}"
            )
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

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """The optimizer equalizes and averages what Transformers has not split."""

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """Without a reference model, TRL runs the trained one here, within its constructor."""
        self._place_model()
        return super()._precompute_ref_logps(*args, **kwargs)

    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        loads_with_optimizer = (
            deepspeed_trainer.wrote(folder) and not Path(folder, _FOLDER).exists()
        )
        if not (self._load_parts(Path(folder)) or loads_with_optimizer):
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        if not self._load_parts(Path(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_parts(self, folder: Path) -> bool:
        """Returns False where that is left to Trainer: for adapters, and for a whole model."""
        has_model = bool(sources.safetensors_files(folder))
        if _is_split_by_transformers(self.model):
            self._place_model()
        if self._lacks_values():
            self._place_model(folder if has_model else None)
            return has_model
        if not (has_model and whole_weights.is_split(self.model)):
            return False
        with filling.matched(self.model, folder, Replicas(None)) as found:
            filling.fill(self.model, found, self.args.device)
        return True

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer, extra = self.optimizer.optimizer, {"scheduler": self.lr_scheduler.state_dict()}
        part = trained_part(self.model, optimizer)
        checkpoint.save(Path(output_dir, _FOLDER), part, optimizer, extra)

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is None:
            return
        optimizer, ours = self.optimizer.optimizer, Path(folder, _FOLDER)
        if ours.exists():
            extra = checkpoint.load(ours, trained_part(self.model, optimizer), optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
        elif deepspeed_trainer.wrote(folder):
            scaler = self.accelerator.scaler
            deepspeed_trainer.resume(folder, self.model, optimizer, self.lr_scheduler, scaler)
        elif Path(folder, OPTIMIZER_NAME).exists():
            # The stock Trainer wrote it, and would put the whole state on every rank's device.
            for target, name in ((optimizer, OPTIMIZER_NAME), (self.lr_scheduler, SCHEDULER_NAME)):
                state = torch.load(Path(folder, name), "cpu", weights_only=True, mmap=True)
                target.load_state_dict(state)
        else:
            raise FileNotFoundError(
                f"{folder} has neither {_FOLDER}/ nor {OPTIMIZER_NAME}, so the optimizer and the "
                "schedule would start again. To train on from its weights, use from_pretrained"
            )


def _is_split_by_transformers(model: nn.Module) -> bool:
    return getattr(model, "is_distributed_loading_by_transformers", False)
