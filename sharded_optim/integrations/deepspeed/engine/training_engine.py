"""The engine that `initialize` returns."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from sharded_optim._torch.tensors import tree_map_only
from sharded_optim.checkpoint import tags
from sharded_optim.checkpoint.call import topology_of
from sharded_optim.checkpoint.deepspeed.engine_state import ENGINE_STATE, load_schedule
from sharded_optim.checkpoint.export import write_state_dict
from sharded_optim.integrations.deepspeed import offloading, parameters, zero_to_fp32
from sharded_optim.integrations.deepspeed.config import BatchSizes, Config
from sharded_optim.integrations.deepspeed.config.schedules import Scheduler
from sharded_optim.integrations.deepspeed.engine.accumulation import Accumulation
from sharded_optim.integrations.deepspeed.engine.plain_backward import PlainBackward
from sharded_optim.integrations.deepspeed.engine.reporting import (
    Monitor,
    ShownScale,
    ThroughputTimer,
)
from sharded_optim.integrations.overriding import overriding
from sharded_optim.model import whole_weights
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import Sharding
from sharded_optim.run.loop import Loop
from sharded_optim.weights import lease_of

_log = logging.getLogger("sharded_optim")


class Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        """DeepSpeed's name. Its `set_epoch` gives an epoch an order of its own."""
        return self.sampler


class TrainingEngine(nn.Module):
    """Has the common methods of DeepSpeed's engine. Other attributes are the model's."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: ShardedOptimizer | None,
        lr_scheduler: Any,
        config: Config,
        sizes: BatchSizes,
        device: torch.device,
        sharding: Sharding,
    ) -> None:
        super().__init__()
        self.config, self.device = config.raw, device
        self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", device.index or 0))
        self.dp_world_size = dist.get_world_size(sharding.group) if dist.is_initialized() else 1
        self.mp_world_size = self.world_size // self.dp_world_size
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, lr_scheduler
        self.training = module.training
        self.training_dataloader: Loader | None = None
        self.collate_fn: Callable[..., Any] | None = None
        self.global_steps = self.global_samples = 0
        self.tput_timer, self.monitor = ThroughputTimer(sizes.total), Monitor({})
        self.mpu: Any = None
        self._config, self._sizes, self._sharding = config, sizes, sharding
        self._scaler = config.loss_scaler()
        optimizers = [] if optimizer is None else [optimizer]
        self._loop = Loop(device, [module], optimizers, self._scaler, group=sharding.group)
        self._has_stepped = self._has_updated = False
        self._plain_backward = PlainBackward(self._adjust_plain_gradient)
        self._plain_batch = ExitStack()  # Open from a plain backward pass until the next call.
        self._plain_sends: bool | None = None
        self._is_loss_scaled = False
        self._monitored_loss: Tensor | None = None
        self._accumulation = None
        if optimizer is not None:
            self._accumulation = Accumulation(optimizer, config.stage, sizes.accumulation)
            self._show_on_optimizer(overflow=False)
            vars(optimizer).update(
                offload_states=self.offload_states, reload_states=self.reload_states
            )
        parameters.add_members(module.parameters(), sharding)
        if sharding.stage == 3:
            holder, name = (
                (self, "optimizer") if optimizer is None else (optimizer, "parameter_offload")
            )
            vars(holder)[name] = offloading.ParameterOffload(module)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or not hasattr(self.module, name):
                raise
        return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fp16 = self._config.values.fp16
        if fp16.enabled and fp16.auto_cast:
            args, kwargs = tree_map_only(Tensor, _halved, (args, kwargs))
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._expect_plain_backward()
        return self.module(*args, **kwargs)

    def scale(self, loss: Tensor) -> Tensor:
        """Under fp16, a plain backward pass starts from this: `engine.scale(loss).backward()`."""
        self._is_loss_scaled = True
        return self._scaler.scale(loss) if self._scaler else loss

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Returns the loss divided by the number of micro-batches in a step."""
        _, accumulation = self._trainer()
        share = loss / self._sizes.accumulation if scale_wrt_gas else loss
        self._end_plain_batch()
        with self._loop.micro_batch(accumulation.begin_pass()), PlainBackward.engines_own():
            self._loop.backward(share, retain_graph=retain_graph)
        if self.monitor.enabled:
            so_far = 0 if self._monitored_loss is None else self._monitored_loss
            self._monitored_loss = so_far + share.detach().float().mean()
        return share

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call it after each micro-batch. The last one's updates, and steps the scheduler."""
        optimizer, accumulation = self._trainer()
        self._has_updated = self._is_loss_scaled = False
        self._end_plain_batch()
        if not accumulation.is_boundary():
            accumulation.set_aside()
            accumulation.micro_steps += 1
            return
        if not accumulation.has_gradients and (self._scaler or self._sizes.accumulation > 1):
            raise RuntimeError(
                "engine.backward(loss) was not called for this step. loss.backward() gets the "
                "factors for accumulation and loss scaling only after engine(...), uncompiled"
            )
        self._require_one_schedule()
        accumulation.bring_back()
        self._loop.step(optimizer)
        accumulation.restart()
        self._plain_backward.rest()
        self.module.zero_grad()  # Parameters that the optimizer was not given have them too.
        accumulation.micro_steps += 1
        self.global_steps += 1
        self.global_samples += self._sizes.total
        self._has_stepped = self._has_updated = True
        self.tput_timer.count_update()
        was_skipped = Access(optimizer).was_skipped
        # Only loss scaling has waited for the device by now.
        self._show_on_optimizer(bool(was_skipped) if self._scaler else was_skipped)
        if self.lr_scheduler is not None and not was_skipped:
            self._step_scheduler(lr_kwargs or {})
        if self.monitor.enabled and self.global_rank == 0:
            self._monitor_update()
        self._monitored_loss = None

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this block send nothing. From stage 2 on, it has no effect."""
        return overriding(self._trainer()[1], is_held_back=True)

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._has_updated and not Access(self._trainer()[0]).was_skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._accumulation is not None:
            self._accumulation.zero_grad(set_to_none)
        self.module.zero_grad(set_to_none)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates."""
        return self._trainer()[1].is_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decide it yourself, until None is given."""
        self._trainer()[1].forced_boundary = is_boundary

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        """Each group's betas, or its momentum under SGD."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group["betas" if "betas" in group else "momentum"] for group in groups]

    def get_global_grad_norm(self) -> float | None:
        """Returns the last update's norm before clipping, or None before the first."""
        return float(self._trainer()[0].grad_norm) if self._has_stepped else None

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of micro-batches in a step. Call it right after an update."""
        unit = self._sizes.micro * self.dp_world_size
        if train_batch_size < unit or train_batch_size % unit:
            raise ValueError(
                f"train_batch_size must be a multiple of {unit}, the micro-batch size times the "
                f"number of data-parallel ranks, and not {train_batch_size}"
            )
        self._resize(self._sizes.micro, train_batch_size // unit)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Keeps the number of micro-batches in a step. Existing loaders keep their size."""
        if micro_batch_size < 1:
            raise ValueError(f"micro_batch_size must be positive, not {micro_batch_size}")
        self._resize(micro_batch_size, self._sizes.accumulation)

    @property
    def micro_steps(self) -> int:
        return self._accumulation.micro_steps if self._accumulation else 0

    @property
    def skipped_steps(self) -> int:
        return self.optimizer.skipped_steps if self.optimizer else 0

    @property
    def loss_scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    @property
    def data_parallel_group(self) -> dist.ProcessGroup | None:
        return self._sharding.group or dist.group.WORLD

    def train_batch_size(self) -> int:
        return self._sizes.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._sizes.accumulation

    def get_batch_info(self) -> BatchSizes:
        return self._sizes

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

    def zero_offload_optimizer(self) -> Any:
        """Returns the config's block, or None if it has none. So does `zero_offload_param`."""
        return self._config.values.zero_optimization.given().get("offload_optimizer")

    def zero_offload_param(self) -> Any:
        return self._config.values.zero_optimization.given().get("offload_param")

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """`save_16bit_model` gathers them whatever the config says."""
        return True

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def dynamic_loss_scale(self) -> bool:
        return self._config.values.fp16.loss_scale == 0

    def offload_states(
        self,
        include: Any = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Moves divided weights ("lp_params") and all the optimizer's tensors off the GPU.

        Any other kind in `include` stands for all of those tensors. Whole weights stay, as below
        stage 3 or on a lone rank.
        """
        if device == "none":
            return
        if self.optimizer and (include is None or any(kind != "lp_params" for kind in include)):
            self.optimizer.offload_state()
        if include is None or "lp_params" in include:
            self._move_weights(to_host=True)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._move_weights(to_host=False)
        if self.optimizer:
            self.optimizer.reload_state()

    def empty_partition_cache(self) -> None:
        """At stage 3, frees the weights that were fetched ahead."""
        if lease := lease_of(self.module.parameters()):
            lease.division.fetcher.drop_fetched()
        torch.cuda.empty_cache()

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Any = None, **options: Any
    ) -> None:
        """Applies torch.compile to the forward pass."""
        super().compile(**{**(compile_kwargs or {}), **options, "backend": backend})

    def destroy(self) -> None:
        """Lets go of the optimizer and the scheduler. The engine can still run the model."""
        self._end_plain_batch()
        self._plain_backward.rest()
        if self._accumulation is not None:
            self._accumulation.restart()
        self._loop.optimizers = []
        self.optimizer = self.lr_scheduler = self._accumulation = None

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Loader:
        """A loader of this rank's micro-batches, in DeepSpeed's order. Only "train" shuffles."""
        if data_sampler is None:
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
                raise TypeError(
                    "a dataset needs a length and indices to be divided among ranks: divide a "
                    "stream yourself, and give it a DataLoader of your own"
                )
            rank = dist.get_rank(self._sharding.group) if dist.is_initialized() else 0
            shuffles = route not in ("eval", "predict")
            data_sampler = DistributedSampler(dataset, self.dp_world_size, rank, shuffles)
        return Loader(
            dataset,
            batch_size or self._sizes.micro,
            sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers or 0,
            drop_last=self._config.values.dataloader_drop_last,
            pin_memory=pin_memory and self.device.type == "cuda",
        )

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Call it on every rank. The default tag is "global_step" and the number of steps.

        `exclude_frozen_parameters` does not leave out those that the optimizer was given.
        """
        optimizer, _ = self._trainer()
        comm = Access(optimizer).ranks
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        folder = tags.folder_for(save_dir, tag, comm)
        state = {
            "global_steps": self.global_steps,
            "global_samples": self.global_samples,
            "scheduler": self.lr_scheduler and self.lr_scheduler.state_dict(),
            "scaler": self._scaler and self._scaler.state_dict(),
        }
        extra = {**(client_state or {}), ENGINE_STATE: state}
        frozen, held = self._frozen(exclude_frozen_parameters), held_by(optimizer)
        if frozen & held and self.global_rank == 0:
            _log.warning(
                "frozen parameters that the optimizer holds are saved all the same: leave them "
                "out of model_parameters"
            )
        dropped = set(map(id, frozen - held))
        only = (lambda _, value: id(value) not in dropped) if exclude_frozen_parameters else None
        self._loop.save(folder, extra, only=only)
        if save_latest:
            tags.write_latest(Path(save_dir), tag, comm)
        zero_to_fp32.write_script(Path(save_dir), comm)
        return True

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Rank 0 writes the model's whole state dict for `torch.load`, in the type that it trains
        in. The other ranks need not call it."""
        weights = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        if weights is not None:
            write_state_dict(Path(save_dir, save_filename), weights)
        return True

    save_fp16_model = save_16bit_model

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Only rank 0 gets it. DeepSpeed made the name private, and scripts call it anyway."""
        experts = self._sharding.expert_group
        if self.dp_world_size < self.world_size or (experts and experts.size() > 1):
            raise ValueError(
                "mpu splits the model, so rank 0 has only a part of it: use save_checkpoint, and "
                "then `sharded-optim export`"
            )
        frozen, is_first = self._frozen(exclude_frozen_parameters), self.global_rank == 0
        weights = whole_weights.gather(self.module, is_first, without=frozen)
        return weights if is_first else None

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        frozen = self._frozen(exclude_frozen_parameters)
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if param in frozen:
                state.pop(prefix + name, None)
        return state

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the folder and `client_state`, or two Nones if `load_dir` has no checkpoint.

        Call it on every rank. The checkpoint may be DeepSpeed's own. Without `load_module_strict`,
        names that only the model or only the checkpoint has are passed over, with a warning.
        The optimizer's state loads only if its parameters are the saved ones.
        """
        name = None if tag is None else str(tag)
        ranks = topology_of(self.optimizer or None, self._sharding).job
        folder = tags.find(Path(load_dir), name, ranks)
        if folder is None:
            _log.warning("%s has no checkpoint, so nothing was loaded", load_dir)
            return None, None
        only = None if load_optimizer_states and not load_module_only else "model"
        extra = self._loop.load(
            folder, only=only, strict=load_module_strict, sharding=self._sharding
        )
        client_state = dict(extra) if isinstance(extra, dict) else {}
        state = client_state.pop(ENGINE_STATE, None)
        if state is not None and not load_module_only:
            self.global_steps, self.global_samples = state["global_steps"], state["global_samples"]
            if self._scaler and state["scaler"] and load_optimizer_states:
                self._scaler.load_state_dict(state["scaler"])
            if self.lr_scheduler and state["scheduler"] and load_lr_scheduler_states:
                load_schedule(state, self.lr_scheduler, self.optimizer)
        if self._accumulation is not None:
            self._accumulation.resume_after(self.global_steps)
            self._show_on_optimizer(overflow=False)
        if isinstance(self.lr_scheduler, Scheduler):  # The groups came with the saved run's rates.
            self.lr_scheduler.step(self.lr_scheduler.last_batch_iteration)
        return str(folder), client_state

    def _trainer(self) -> tuple[ShardedOptimizer, Accumulation]:
        if self.optimizer is None or self._accumulation is None:
            raise RuntimeError(
                "this engine has no optimizer: add an optimizer block to the config, or pass "
                "optimizer= to initialize"
            )
        return self.optimizer, self._accumulation

    def _move_weights(self, to_host: bool) -> None:
        if not self._config.offloads_parameters:
            offloading.move_pieces(self.module.parameters(), to_host)

    def _expect_plain_backward(self) -> None:
        needs_factors = self._scaler is not None or self._sizes.accumulation > 1
        if self.optimizer and needs_factors:
            self._plain_backward.expect(held_by(self.optimizer))

    def _adjust_plain_gradient(self, grad: Tensor) -> Tensor:
        """Does for one gradient of `loss.backward()` what `backward` does for all."""
        if self._scaler and not self._is_loss_scaled:
            raise RuntimeError(
                "fp16 needs the loss scale: call engine.backward(loss), or "
                "engine.scale(loss).backward()"
            )
        sends = self._trainer()[1].begin_pass()
        if sends != self._plain_sends:
            self._end_plain_batch()
            self._plain_batch.enter_context(self._loop.micro_batch(sends))
            self._plain_sends = sends
        return grad / self._sizes.accumulation

    def _end_plain_batch(self) -> None:
        self._plain_batch.close()
        self._plain_sends = None

    def _monitor_update(self) -> None:
        """As in DeepSpeed, the loss is counted at the samples before the update, the rest after."""
        samples, events = self.global_samples, list[tuple[str, Any, int]]()
        if self._monitored_loss is not None:
            events.append(("train_loss", self._monitored_loss, samples - self._sizes.total))
        events.append(("lr", self.get_lr()[0], samples))
        if self._scaler:
            events.append(("loss_scale", self.loss_scale, samples))
        self.monitor.write_events((f"Train/Samples/{name}", float(x), at) for name, x, at in events)

    def _resize(self, micro: int, accumulation: int) -> None:
        if self._accumulation is not None:
            self._accumulation.resize(accumulation)
        self._sizes = BatchSizes(micro * accumulation * self.dp_world_size, micro, accumulation)
        self.tput_timer.batch_size = self._sizes.total

    def _show_on_optimizer(self, overflow: bool | Tensor) -> None:
        """Scripts read these from DeepSpeed's optimizer."""
        shown = ShownScale(self.loss_scale, self.loss_scale)
        vars(self.optimizer).update(shown._asdict(), loss_scaler=shown, overflow=overflow)

    def _frozen(self, is_asked: bool) -> set[Tensor]:
        return {param for param in self.module.parameters() if is_asked and not param.requires_grad}

    def _step_scheduler(self, keywords: Mapping[str, Any]) -> None:
        step = self.lr_scheduler.step
        # Megatron's schedulers count samples, and DeepSpeed gives them the batch size.
        counts_samples = not keywords and "increment" in inspect.signature(step).parameters
        step(**{"increment": self._sizes.total} if counts_samples else keywords)

    def _require_one_schedule(self) -> None:
        if not isinstance(self.lr_scheduler, Scheduler):
            return
        for rate, set_to in zip(self.get_lr(), self.lr_scheduler.get_last_lr(), strict=False):
            if not isinstance(rate, Tensor) and rate != set_to:
                raise RuntimeError(
                    f"the learning rate is {rate}, and the config's scheduler had set {set_to}. "
                    "Each would overwrite the other: remove the scheduler from the config, or "
                    "leave the rate to it"
                )


def _halved(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
