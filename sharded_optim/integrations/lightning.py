"""A strategy for Lightning's `Trainer` with sharded optimizers. It needs the `lightning` extra."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from sharded_optim import versions

versions.require("lightning")

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer, _MockOptimizer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from sharded_optim.integrations import ddp
from sharded_optim.integrations.overriding import overriding, shadowing
from sharded_optim.model import place, whole_weights
from sharded_optim.model.loading import require_values
from sharded_optim.model.placement import Placement
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.weights import is_divided
from sharded_optim.weights.saving import on_host

__all__ = ["ShardedStrategy"]

# In a checkpoint's file, an optimizer's state may be only this key, with the name of a folder.
_IN_PARTS = "sharded_optim.folder"
# DDP's keywords that only tune how it finds and sends gradients.
_WITHOUT_EFFECT = {
    "find_unused_parameters",
    "static_graph",
    "gradient_as_bucket_view",
    "bucket_cap_mb",
}


class ShardedStrategy(DDPStrategy):
    """A `DDPStrategy` that shards the module's optimizers, and puts no DDP around the module.

    An optimizer of ours keeps its keywords, except where `options` has another `sharding`, a lower
    `max_grad_norm`, or a value that is not the default. As under DDP, schedulers do not wait for a
    step that overflows in fp16. A save that a signal or an exception starts needs all ranks to be
    between the same two steps. At stage 3 the module stays divided on its device after a fit.

    It takes `DDPStrategy`'s arguments, and by keyword:

    Args:
        options: keywords for every optimizer: `sharding`, `precision`, `offload`,
            `max_grad_norm`, `skip_nonfinite` and `backend`.
        sync_each_batch: send every accumulated batch's gradients to their owners. That costs
            traffic, and saves holding a whole gradient on each rank. Stage 3 always does.
        saves_in_parts: False keeps the optimizers' state in the checkpoint's file, for which all
            of it passes through one rank's memory. Otherwise it is in the folder `<file>.state`.
    """

    _optimizers: list[Any]

    def __init__(
        self,
        *args: Any,
        options: Mapping[str, Any] | None = None,
        sync_each_batch: bool = False,
        saves_in_parts: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._options, self._syncs_each_batch = ddp.checked_options(options), sync_each_batch
        self._saves_in_parts, self._loaded_file = saves_in_parts, Path()
        if unknown := sorted(self._ddp_kwargs.keys() - _WITHOUT_EFFECT - {"broadcast_buffers"}):
            raise TypeError(
                f"ShardedStrategy has no DDP to take {unknown[0]!r}: leave it out. The optimizers' "
                'keywords go in options, as in options={"offload": Offload()}'
            )
        if self._ddp_comm_hook or self._ddp_comm_state or self._ddp_comm_wrapper:
            raise ValueError(ddp.NO_COMM_HOOK)
        self._loop = ddp.DdpLoop(torch.device("cpu"), False, False)  # Until a fit.
        self._accumulates = False

    @property
    def optimizers(self) -> list[Any]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, given: list[Any]) -> None:
        """Those of `configure_optimizers` come through here, and any that replace them later."""
        optimizers = [o.optimizer if isinstance(o, LightningOptimizer) else o for o in given]
        real = [optimizer for optimizer in optimizers if not isinstance(optimizer, _MockOptimizer)]
        for optimizer in real:
            if optimizer not in self._loop.optimizers:
                ddp.adopt_optimizer(optimizer, self._options)
        DDPStrategy.optimizers.fset(self, optimizers)
        for optimizer in (*optimizers, *self._lightning_optimizers):
            # Lightning then unscales before its hooks, and does not refuse to clip under fp16.
            optimizer._step_supports_amp_scaling = False
        self._loop.set_optimizers(real)
        if optimizers:
            # As under DDP, a backward pass that is not Lightning's involves no other rank.
            own = set(self.lightning_module.parameters())
            self._loop.hold_back(own.union(*map(held_by, real)))

    def setup(self, trainer: Any) -> None:
        """At stage 3, the module is cast and divided before Lightning would move all of it."""
        module, plugin = self.lightning_module, self.precision_plugin
        require_values(module)
        if (placement := self._placement()).sharding.stage == 3:
            if isinstance(plugin, HalfPrecision | DoublePrecision):
                dtype = plugin.convert_input(torch.zeros(())).dtype
                placement = placement._replace(dtype=dtype, keep_in_fp32=())
            place(module, placement)
        if trainer.state.fn == TrainerFn.FITTING or not whole_weights.has_divided_weights(module):
            return super().setup(trainer)
        # Outside a fit, Lightning broadcasts all other weights.
        divided = [name for name, param in module.named_parameters() if is_divided(param)]
        with shadowing(module, _ddp_params_and_buffers_to_ignore=divided):
            super().setup(trainer)

    def configure_ddp(self) -> None:
        self._loop.set_optimizers([])
        shares_buffers = self._ddp_kwargs.get("broadcast_buffers", True)
        self._loop = ddp.DdpLoop(self.root_device, shares_buffers, self._syncs_each_batch)
        self._loop.add_model(self.lightning_module, self._placement())
        ddp.adopt_scaler(getattr(self.precision_plugin, "scaler", None))

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return overriding(self, _accumulates=True)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The gradients are averaged by the time that `on_after_backward` sees them."""
        plugin, module, loop = self.precision_plugin, self.lightning_module, self._loop
        closure_loss = plugin.pre_backward(closure_loss, module)
        keeps = self._accumulates and not self._syncs_each_batch
        kept = loop.held_back - loop.at_stage_3() if keeps else set()
        with loop.holding_back(kept), loop.averaging_strays():
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        return plugin.post_backward(closure_loss, module)

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, *args, **kwargs)
        # Under manual optimization, Lightning's DDP leaves each rank its own buffers too.
        if self.lightning_module.automatic_optimization:
            self._loop.share_buffers(optimizer)
        return result

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """It fetches nothing unless it is written. Lightning's own would gather the state."""
        return optimizer.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """The state gets a new folder, so the last save stays whole until the file is replaced."""
        name, states = None, checkpoint.get("optimizer_states")
        if states:
            self._loop.begin_save()
        if states and self._can_save_in_parts(filepath):
            name, filepath = self.broadcast((f"save-{secrets.token_hex(4)}", filepath))
            self._loop.save(_state_folder(filepath) / name, only="optimizer")
            checkpoint = {**checkpoint, "optimizer_states": [{_IN_PARTS: name}] * len(states)}
        if self.is_global_zero and isinstance(weights := checkpoint.get("state_dict"), dict):
            checkpoint = {**checkpoint, "state_dict": on_host(weights)}
        super().save_checkpoint(checkpoint, filepath, storage_options)
        self._remove_state(filepath, but=name)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        self._remove_state(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._loaded_file = Path(checkpoint_path).resolve()  # last.ckpt may be a link.
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning's own would move offloaded state to the device."""
        for optimizer in filter(_has_other_parameters, self._loop.optimizers):
            # BaseFinetuning has put back the groups that it had added.
            ddp.adopt_optimizer(optimizer, self._options)
        self.optimizers = self.optimizers
        states = checkpoint["optimizer_states"]
        if not (states and _IN_PARTS in states[0]):
            for optimizer, state in zip(self.optimizers, states, strict=False):
                optimizer.load_state_dict(state)
            return
        folder = _state_folder(self._loaded_file) / states[0][_IN_PARTS]
        if not folder.exists():
            raise FileNotFoundError(
                f"the optimizers' state of {self._loaded_file} is in {folder}, which is missing: "
                "copy, move or rename a checkpoint's file and its .state folder together"
            )
        self._loop.load_optimizers(folder)

    def teardown(self) -> None:
        """It sends nothing, since it also follows an error on one rank."""
        self._loop.ignore_strays()
        if self._loop.optimizers:
            self.lightning_module.zero_grad()  # Moving an averaged gradient would gather it.
        for optimizer in self._loop.optimizers:
            if not self.lightning_module.trainer.interrupted:  # It may refuse after an error.
                optimizer.offload_state()
        # Lightning would copy the state's tensors to the host, and leave ours where they are.
        with overriding(self, _optimizers=[]), ExitStack() as stack:
            module = self.lightning_module
            if module is not None and whole_weights.has_divided_weights(module):
                stack.enter_context(shadowing(module, cpu=lambda: module))  # It would be whole.
            super().teardown()

    def _placement(self) -> Placement:
        return ddp.placement_of(self.lightning_module, self.root_device, self._options)

    def _can_save_in_parts(self, filepath: Any) -> bool:
        is_plain_file = type(self.checkpoint_io) is TorchCheckpointIO and "://" not in str(filepath)
        # After a fit on GPUs, Lightning has moved the weights away from their optimizers.
        is_in_place = self.lightning_module.device == self.root_device
        is_divided = self.world_size > 1 and bool(self._loop.optimizers)
        return self._saves_in_parts and is_plain_file and is_in_place and is_divided

    def _remove_state(self, filepath: Any, but: str | None = None) -> None:
        folder = _state_folder(filepath)
        if self.is_global_zero and folder.is_dir():
            for each in folder.glob("save-*"):
                if each.name != but:
                    shutil.rmtree(each, ignore_errors=True)
            with suppress(OSError):  # It is not empty.
                folder.rmdir()


def _state_folder(filepath: Any) -> Path:
    return Path(f"{filepath}.state")


def _has_other_parameters(optimizer: Any) -> bool:
    listed = [id(param) for group in optimizer.param_groups for param in group["params"]]
    return listed != [id(slot.param) for slot in Access(optimizer).state.slots]
