"""Accelerate's `Accelerator` with sharded optimizers. It needs the `accelerate` extra."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sharded_optim import versions

versions.require("accelerate")

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import (
    OPTIMIZER_NAME,
    RNG_STATE_NAME,
    DistributedDataParallelKwargs,
    broadcast_object_list,
    gather_object,
    load,
)
from torch import Tensor, nn

from sharded_optim.integrations.ddp_duties import DdpDuties
from sharded_optim.integrations.ddp_optimizers import adopt_optimizer, adopt_scaler, checked_options
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.optimizers.base import ShardedOptimizer

__all__ = ["ShardedAccelerator"]

_UNITS_FILE = "sharded_optim.bin"  # What Accelerate's counts were counted in.


class ShardedAccelerator(accelerate.Accelerator):
    """An `Accelerator` whose `prepare` shards the optimizers, and puts no DDP around the models.

    It takes `Accelerator`'s arguments, and by keyword:

    Args:
        options: keywords for every prepared optimizer: `sharding`, `precision`, `offload`,
            `max_grad_norm`, `skip_nonfinite` and `backend`.
        scheduler_steps: how often a prepared scheduler steps for each update. By default once
            for each process, as under `Accelerator`. A resume on another number of them needs it.
    """

    step: int
    _optimizers: list[_AcceleratorOptimizer]

    def __init__(
        self,
        *args: Any,
        options: Mapping[str, Any] | None = None,
        scheduler_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        is_count = type(scheduler_steps) is int and scheduler_steps > 0
        if scheduler_steps is not None and not is_count:
            raise ValueError(f"scheduler_steps must be a positive integer, not {scheduler_steps!r}")
        self._options, self._scheduler_steps = checked_options(options), scheduler_steps
        super().__init__(*args, **kwargs)
        kind, ddp = self.distributed_type.value, self.ddp_handler or DistributedDataParallelKwargs()
        if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") or self.parallelism_config:
            raise ValueError(
                "ShardedAccelerator takes the place of plain DDP on CPUs or GPUs, and cannot be "
                f"used with {'a parallelism_config' if self.parallelism_config else kind}: take "
                "that out of the script and the launcher's config"
            )
        if ddp.comm_hook.value != "no":
            raise ValueError(
                "there is no DDP to run the comm_hook: to send 16-bit gradients, pass "
                'options={"sharding": Sharding(reduce_dtype=torch.bfloat16)}'
            )
        self._duties = DdpDuties(self.device, ddp.broadcast_buffers)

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
        # That mode moves, autocasts and compiles the model, and leaves out DDP.
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode and any(param.requires_grad for param in model.parameters()):
            self._duties.add_model(model)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, _AcceleratorOptimizer):
            devices = {param.device.type for param in held_by(optimizer)}
            is_placed = self.device_placement if device_placement is None else device_placement
            if is_placed and self.device.type not in devices:
                raise ValueError(
                    f"the optimizer's parameters are not on {self.device} yet: prepare the model "
                    "before it, or in the same call"
                )
            adopt_optimizer(optimizer, self._options)
            adopt_scaler(self.scaler)
            optimizer = _AcceleratorOptimizer(optimizer, self.scaler, self._duties)
        prepared = super().prepare_optimizer(optimizer)
        # A parameter has one optimizer at a time, so this one has ended any that shared some.
        others = (o for o in self._duties.optimizers if held_by(o).isdisjoint(held_by(prepared)))
        self._duties.set_optimizers([*others, prepared.optimizer])
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self._scheduler_steps is not None and type(prepared) is AcceleratedScheduler:
            prepared.__class__ = _PacedScheduler
            prepared.steps, prepared.split_batches = self._scheduler_steps, True
        return prepared

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._duties.syncing_all_but(self._duties.unsynced.union(model.parameters()))

    def trigger_sync_in_backward(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._duties.syncing_all_but(self._duties.unsynced.difference(model.parameters()))

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """No prepared optimizer steps before the last batch, so none sends, whatever is listed."""
        with super().accumulate(*models), ExitStack() as stack:
            sends_each = self.gradient_state.plugin_kwargs.get("sync_each_batch")
            if not (self.sync_gradients or sends_each):
                unsynced = self._duties.unsynced.union(*map(held_by, self._duties.optimizers))
                stack.enter_context(self._duties.syncing_all_but(unsynced))
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1:
            raise RuntimeError(
                "Join needs a DDP wrapper, and there is none: keep even_batches=True, so that all "
                "ranks take as many steps"
            )
        return super().join_uneven_inputs(joinables, even_batches)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with self._duties.backward():
            super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._require_averages(parameters, max_norm)
        return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._require_averages(parameters, clip_value)
        super().clip_grad_value_(parameters, clip_value)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Call it on every rank. `Accelerator` can load the folder too."""
        writers = [0]
        if self.project_configuration.save_on_each_node:
            writers = gather_object([self.process_index] if self.is_local_main_process else [])
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.gathered_on(writers))
            folder = super().save_state(*args, **kwargs)
        units = {"scheduler_steps": self._pace(), "batches": self.gradient_accumulation_steps}
        self.save(units, Path(folder, _UNITS_FILE))
        self.wait_for_everyone()
        return folder

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **model_kwargs: Any
    ) -> None:
        """Call it on every rank. Each maps an optimizer's file, and copies its own part."""
        # Accelerate would read the whole state onto every device. It tells a hook its folder.
        optimizers, self._optimizers, folders = self._optimizers, [], []

        def before_loading(_: Any, folder: str) -> None:
            self._require_same_pace(Path(folder))
            folders.append(folder)

        try:
            with self.register_load_state_pre_hook(before_loading):
                super().load_state(input_dir, load_kwargs, **model_kwargs)
        finally:
            self._optimizers = optimizers
        for number, optimizer in enumerate(optimizers):
            name = f"{OPTIMIZER_NAME}_{number}.bin" if number else f"{OPTIMIZER_NAME}.bin"
            keywords = {"mmap": True, **(load_kwargs or {})}
            optimizer.load_state_dict(load(Path(folders[0], name), "cpu", **keywords))
        now = self.gradient_accumulation_steps
        if (batches := _units_in(Path(folders[0])).get("batches") or now) != now:
            self.step = self.step // batches * now  # Or the first step would lack some.
        if self.num_processes > 1:
            # The count of accumulated batches is in a file for each rank, which new ranks lack.
            (self.step,) = broadcast_object_list([self.step])

    def free_memory(self, *objects: Any) -> Any:
        self._duties.forget_models()
        self._duties.set_optimizers([])
        return super().free_memory(*objects)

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
        if limit != math.inf and not self._duties.unsynced.isdisjoint(params):
            raise RuntimeError(
                "the gradients are still being accumulated, so they are this rank's own: clip "
                "under `if accelerator.sync_gradients:`"
            )
        for optimizer in self._duties.optimizers:
            sharding = Access(optimizer).setup.sharding
            if sharding and sharding.stage < 2 and not held_by(optimizer).isdisjoint(params):
                raise RuntimeError(
                    f"at stage {sharding.stage}, .grad is this rank's own and not the average: "
                    'use stage 2, or clip with options={"max_grad_norm": ...}'
                )


def _units_in(folder: Path) -> dict[str, int]:
    """`Accelerator` writes none."""
    return load(folder / _UNITS_FILE) if (folder / _UNITS_FILE).exists() else {}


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


class _AcceleratorOptimizer(AcceleratedOptimizer):
    """Accelerate's own wrapper would move offloaded state to the device, and would not notice a
    step that the optimizer skips by itself."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: ShardedOptimizer, scaler: Any, duties: DdpDuties) -> None:
        super().__init__(optimizer, device_placement=False)
        self.scaler, self._duties = scaler, duties
        self._is_consolidated = False
        self._gathered: dict[str, Any] | None = None

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        self._is_consolidated = False
        if self.scaler is None or not self.scaler.is_enabled():
            self.optimizer.step(closure)
        else:
            self.scaler.step(self.optimizer, closure)
            self.scaler.update()
            self._is_overflow = bool(Access(self.optimizer).was_skipped)
        self._duties.after_step(self.optimizer)

    def consolidate_state_dict(self, to: int = 0) -> None:
        with torch.inference_mode(False):  # It may allocate buffers that later steps write.
            self.optimizer.consolidate_state_dict(to)
        self._is_consolidated = True

    @contextmanager
    def gathered_on(self, writers: Iterable[int]) -> Iterator[None]:
        """Collective. In the block, the state dict is whole on these ranks and empty on others."""
        try:
            self._gathered = {}
            for writer in writers:
                self.consolidate_state_dict(writer)
                if writer == self.accelerator_state.process_index:
                    self._gathered = self.optimizer.state_dict()
            yield
        finally:
            self._gathered, self._is_consolidated = None, False

    def state_dict(self) -> dict[str, Any]:
        """A script that was written for DDP would save one rank's shard as if it were all."""
        if self._gathered is not None:
            return self._gathered
        if self.accelerator_state.num_processes > 1 and not self._is_consolidated:
            raise RuntimeError(
                "each rank holds only a part of the optimizer's state: use "
                "accelerator.save_state(), or first call optimizer.consolidate_state_dict() on "
                "every rank"
            )
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self._is_consolidated = False
