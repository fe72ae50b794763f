"""Accelerate's `Accelerator` with sharded optimizers. It needs the `accelerate` extra."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sharded_optim import versions

versions.require("accelerate")

import accelerate
import torch
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import (
    OPTIMIZER_NAME,
    RNG_STATE_NAME,
    DistributedDataParallelKwargs,
    broadcast_object_list,
    load,
    parse_flag_from_env,
)
from torch import Tensor, nn

from sharded_optim.integrations import ddp
from sharded_optim.integrations.accelerated_optimizer import LoopOptimizer
from sharded_optim.integrations.overriding import overriding
from sharded_optim.model import place
from sharded_optim.model.loading import require_values
from sharded_optim.model.whole_weights import has_divided_weights, is_split
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.weights import DividedWeight
from sharded_optim.weights.saving import on_host, view_key

__all__ = ["ShardedAccelerator"]

_STATE_FOLDER = "sharded_optim"  # The optimizers' state, of which each rank writes its part.
_UNITS_FILE = "sharded_optim.bin"  # What Accelerate's counts were counted in.


class ShardedAccelerator(accelerate.Accelerator):
    """An `Accelerator` whose `prepare` shards the optimizers, and puts no DDP around the models.

    A prepared optimizer of ours keeps its keywords, except where `options` has another `sharding`,
    a lower `max_grad_norm`, or a value that is not the default. A parameter has one optimizer at a
    time, so an earlier one that shares some refuses to step. After an overflow in fp16, prepared
    schedulers wait. `gradient_accumulation_steps` may change at a resume.

    It takes `Accelerator`'s arguments, and by keyword:

    Args:
        options: keywords for every prepared optimizer: `sharding`, `precision`, `offload`,
            `max_grad_norm`, `skip_nonfinite` and `backend`.
        scheduler_steps: how often a prepared scheduler steps for each update. By default once
            for each process, as under `Accelerator`. A resume on another number of them needs it.
        saves_in_parts: False makes `save_state` write `Accelerator`'s own files, for which the
            optimizers' whole state passes through one rank's memory.
    """

    step: int
    _optimizers: list[LoopOptimizer]
    _is_saving = False

    def __init__(
        self,
        *args: Any,
        options: Mapping[str, Any] | None = None,
        scheduler_steps: int | None = None,
        saves_in_parts: bool = True,
        **kwargs: Any,
    ) -> None:
        is_count = type(scheduler_steps) is int and scheduler_steps > 0
        if scheduler_steps is not None and not is_count:
            raise ValueError(f"scheduler_steps must be a positive integer, not {scheduler_steps!r}")
        self._options, self._scheduler_steps = ddp.checked_options(options), scheduler_steps
        self._saves_in_parts = saves_in_parts
        has_plugin = kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins")
        if has_plugin or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
            raise ValueError(
                "ShardedAccelerator takes no DeepSpeed plugin or YAML: keep Accelerate's own "
                "Accelerator, and start with `sharded-optim run accelerate launch ...`"
            )
        super().__init__(*args, **kwargs)
        kind = self.distributed_type.value
        if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") or self.parallelism_config:
            raise ValueError(
                "ShardedAccelerator takes the place of plain DDP on CPUs or GPUs, and cannot be "
                f"used with {'a parallelism_config' if self.parallelism_config else kind}: take "
                "that out of the script and the launcher's config"
            )
        handler = self.ddp_handler or DistributedDataParallelKwargs()
        if handler.comm_hook.value != "no":
            raise ValueError(ddp.NO_COMM_HOOK)
        sends_each_batch = self.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        self._loop = ddp.DdpLoop(self.device, handler.broadcast_buffers, sends_each_batch)

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """Models go first, since an optimizer is built for the device that its weights are on."""
        order = sorted(range(len(args)), key=lambda at: not isinstance(args[at], nn.Module))
        if device_placement is not None and len(device_placement) == len(args):
            device_placement = [device_placement[at] for at in order]
        prepared = super().prepare(*(args[at] for at in order), device_placement=device_placement)
        if len(args) == 1:
            return prepared
        return tuple(prepared[order.index(at)] for at in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        require_values(model)
        placement = ddp.placement_of(model, self.device, self._options)
        if not evaluation_mode and any(param.requires_grad for param in model.parameters()):
            self._loop.add_model(model, placement)
        elif placement.sharding.stage == 3 and not is_split(model):
            place(model, placement)
        if has_divided_weights(model):
            device_placement = False
        # That mode moves, autocasts and compiles the model, and leaves out DDP.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, LoopOptimizer):
            devices = {param.device.type for param in held_by(optimizer)}
            is_placed = self.device_placement if device_placement is None else device_placement
            if is_placed and self.device.type not in devices:
                raise ValueError(
                    f"the optimizer's parameters are not on {self.device} yet: prepare the model "
                    "before it, or in the same call"
                )
            ddp.adopt_optimizer(optimizer, self._options)
            self._loop.scaler = ddp.adopt_scaler(self.scaler)
            optimizer = LoopOptimizer(optimizer, self._loop)
        prepared = super().prepare_optimizer(optimizer)
        # A parameter has one optimizer at a time, so this one has ended any that shared some.
        others = (o for o in self._loop.optimizers if held_by(o).isdisjoint(held_by(prepared)))
        self._loop.set_optimizers([*others, prepared.optimizer])
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self._scheduler_steps is not None and type(prepared) is AcceleratedScheduler:
            prepared.__class__ = _PacedScheduler
            prepared.steps, prepared.split_batches = self._scheduler_steps, True
        return prepared

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._loop.holding_back(self._loop.held_back.union(model.parameters()))

    def trigger_sync_in_backward(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._loop.holding_back(self._loop.held_back.difference(model.parameters()))

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Below stage 3, no prepared optimizer sends before the last batch, whatever is listed."""
        sent = self._loop.at_stage_3()
        kept = (model for model in models if sent.isdisjoint(model.parameters()))
        with super().accumulate(*kept), self._loop.micro_batch(is_last=self.sync_gradients):
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1:
            raise RuntimeError(
                "Join needs a DDP wrapper, and there is none: keep even_batches=True, so that all "
                "ranks take as many steps"
            )
        return super().join_uneven_inputs(joinables, even_batches)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with self._loop.averaging_strays():
            super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._require_averages(parameters, max_norm)
        return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._require_averages(parameters, clip_value)
        super().clip_grad_value_(parameters, clip_value)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """At stage 3, only a rank that writes gets copies of the weights, in host memory."""
        entries = super().get_state_dict(model, unwrap)
        if not has_divided_weights(model):
            return entries
        on_each_node = self.project_configuration.save_on_each_node
        if self.is_local_main_process if on_each_node else self.is_main_process:
            return on_host(entries)
        return {} if self._is_saving else entries  # Accelerate would ask for their addresses.

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with overriding(self, _is_saving=True):
            super().save_model(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Call it on every rank. Each writes its part of the optimizers' state."""
        self._loop.begin_save()
        has_one_folder = not self.project_configuration.save_on_each_node
        if self._saves_in_parts and has_one_folder and self.num_processes > 1 and self._optimizers:
            with self._hiding_optimizers(), overriding(self, _is_saving=True):
                folder = super().save_state(*args, **kwargs)
            self._loop.save(Path(folder, _STATE_FOLDER), only="optimizer")
            if self.is_main_process:  # Those of an earlier save would be loaded in preference.
                for file in self._optimizer_files(folder):
                    file.unlink(missing_ok=True)
        else:
            with overriding(self, _is_saving=True):
                folder = super().save_state(*args, **kwargs)
        units = {"scheduler_steps": self._pace(), "batches": self.gradient_accumulation_steps}
        self.save(units, Path(folder, _UNITS_FILE))
        self.wait_for_everyone()
        return folder

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **model_kwargs: Any
    ) -> None:
        """Call it on every rank. Each reads only its part of the optimizers' state."""
        folders = []  # Accelerate tells a hook which one it has chosen.

        def before_loading(models: list[Any], folder: str) -> None:
            self._require_same_pace(Path(folder))
            folders.append(Path(folder))
            models[:] = (
                _LoadedInPlace(each) if has_divided_weights(each) else each for each in models
            )

        with self._hiding_optimizers(), self.register_load_state_pre_hook(before_loading):
            super().load_state(input_dir, load_kwargs, **model_kwargs)
        parts, files = folders[0] / _STATE_FOLDER, self._optimizer_files(folders[0])
        if files and not files[0].exists() and parts.exists():
            self._loop.load_optimizers(parts)
        else:
            keywords = {"mmap": True, **(load_kwargs or {})}
            for optimizer, file in zip(self._optimizers, files, strict=True):
                optimizer.load_state_dict(load(file, "cpu", **keywords))
        now = self.gradient_accumulation_steps
        if (batches := _units_in(folders[0]).get("batches") or now) != now:
            self.step = self.step // batches * now  # Or the first step would lack some.
        if self.num_processes > 1:
            # The count of accumulated batches is in a file for each rank, which new ranks lack.
            (self.step,) = broadcast_object_list([self.step])

    def free_memory(self, *objects: Any) -> Any:
        self._loop.ignore_strays()
        self._loop.models.clear()
        self._loop.set_optimizers([])
        return super().free_memory(*objects)

    def _hiding_optimizers(self) -> AbstractContextManager[None]:
        """Accelerate would write their whole state from one rank, and read it onto every device."""
        return overriding(self, _optimizers=[])

    def _optimizer_files(self, folder: Path) -> list[Path]:
        endings = (f"_{number}" if number else "" for number in range(len(self._optimizers)))
        return [Path(folder, f"{OPTIMIZER_NAME}{ending}.bin") for ending in endings]

    def _pace(self, processes: int | None = None) -> int:
        """How often a prepared scheduler steps for each update, on these processes or so many."""
        if not self.step_scheduler_with_optimizer:
            return 1
        return self._scheduler_steps or (
            1 if self.split_batches else processes or self.num_processes
        )

    def _require_same_pace(self, folder: Path) -> None:
        """Raises if the pace would change. Scripts size schedules in too many ways to convert."""
        units = _units_in(folder)
        processes = units.get("processes")
        if not units and not self.project_configuration.save_on_each_node:
            processes = len(list(folder.glob(f"{RNG_STATE_NAME}_*.pkl")))  # Each wrote one.
        saved = units.get("scheduler_steps") or self._pace(processes)
        if self._schedulers and self._scheduler_steps is None and saved != self._pace():
            raise ValueError(
                f"the prepared scheduler in {folder} took {saved} step(s) for each update, and "
                f"would now take {self._pace()}. To keep its pace, build it as that run did and "
                f"pass ShardedAccelerator(scheduler_steps={saved}). If the batch over all ranks "
                f"has changed in proportion, pass scheduler_steps={self._pace()}"
            )

    def _require_averages(self, params: Iterable[Tensor], limit: float) -> None:
        """Clipping each rank's own gradients would make the update depend on the split."""
        if self.num_processes == 1:
            return
        if limit != math.inf and not self._loop.held_back.isdisjoint(params):
            raise RuntimeError(
                "the gradients are still being accumulated, so they are this rank's own: clip "
                "under `if accelerator.sync_gradients:`"
            )
        for optimizer in self._loop.optimizers:
            sharding = Access(optimizer).setup.sharding
            if sharding and sharding.stage < 2 and not held_by(optimizer).isdisjoint(params):
                raise RuntimeError(
                    f"at stage {sharding.stage}, .grad is this rank's own and not the average: "
                    'use stage 2, or clip with options={"max_grad_norm": ...}'
                )


def _units_in(folder: Path) -> dict[str, int]:
    """`Accelerator` writes none."""
    return load(folder / _UNITS_FILE) if (folder / _UNITS_FILE).exists() else {}


class _LoadedInPlace(NamedTuple):
    """A divided model for safetensors, which finds ties by their addresses. Asking for those would
    make all weights whole on the device."""

    model: nn.Module

    def state_dict(self) -> dict[str, Any]:
        entries = self.model.state_dict()
        keys = {name: view_key(t) for name, t in entries.items() if isinstance(t, DividedWeight)}
        stand_ins = {key: torch.empty(1) for key in keys.values()}
        return entries | {name: stand_ins[key] for name, key in keys.items()}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)


class _PacedScheduler(AcceleratedScheduler):
    """Takes `steps` steps for each update. With `split_batches`, Accelerate's own takes one."""

    steps: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            super().step(*args, **kwargs)
            return
        last = getattr(self.scheduler, "total_steps", None)  # OneCycleLR raises beyond it.
        for _ in range(self.steps):
            if last is None or self.scheduler._step_count <= last:
                super().step(*args, **kwargs)
