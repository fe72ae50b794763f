"""A strategy for Lightning's `Trainer` with sharded optimizers. It needs the `lightning` extra."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sharded_optim import versions

versions.require("lightning")

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer, _MockOptimizer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from sharded_optim.integrations.ddp_duties import DdpDuties
from sharded_optim.integrations.ddp_optimizers import adopt_optimizer, adopt_scaler, checked_options
from sharded_optim.optimizers.access import Access, held_by

__all__ = ["ShardedStrategy"]

# DDP's keywords that only tune how it finds and sends gradients.
_WITHOUT_EFFECT = {
    "find_unused_parameters",
    "static_graph",
    "gradient_as_bucket_view",
    "bucket_cap_mb",
}


class ShardedStrategy(DDPStrategy):
    """A `DDPStrategy` that shards the module's optimizers, and puts no DDP around the module.

    It takes `DDPStrategy`'s arguments, and by keyword:

    Args:
        options: keywords for every optimizer: `sharding`, `precision`, `offload`,
            `max_grad_norm`, `skip_nonfinite` and `backend`.
        sync_each_batch: send every accumulated batch's gradients to their owners. That costs
            traffic, and saves holding a whole gradient on each rank.
    """

    _optimizers: list[Any]

    def __init__(
        self,
        *args: Any,
        options: Mapping[str, Any] | None = None,
        sync_each_batch: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._options, self._syncs_each_batch = checked_options(options), sync_each_batch
        if unknown := sorted(self._ddp_kwargs.keys() - _WITHOUT_EFFECT - {"broadcast_buffers"}):
            raise TypeError(
                f"ShardedStrategy has no DDP to take {unknown[0]!r}: leave it out. The optimizers' "
                'keywords go in options, as in options={"offload": Offload()}'
            )
        if self._ddp_comm_hook or self._ddp_comm_state or self._ddp_comm_wrapper:
            raise ValueError(
                "there is no DDP to run a ddp_comm_hook: to send 16-bit gradients, pass "
                'options={"sharding": Sharding(reduce_dtype=torch.bfloat16)}'
            )
        self._duties = DdpDuties(torch.device("cpu"), broadcasts_buffers=False)  # Until a fit.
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
            if optimizer not in self._duties.optimizers:
                adopt_optimizer(optimizer, self._options)
        DDPStrategy.optimizers.fset(self, optimizers)
        for optimizer in (*optimizers, *self._lightning_optimizers):
            # Lightning then unscales before its hooks, and does not refuse to clip under fp16.
            optimizer._step_supports_amp_scaling = False
        self._duties.set_optimizers(real)
        if optimizers:
            # As under DDP, a backward pass that is not Lightning's involves no other rank.
            own = set(self.lightning_module.parameters())
            self._duties.set_unsynced(own.union(*map(held_by, real)))

    def configure_ddp(self) -> None:
        self._duties.set_optimizers([])
        self._duties = DdpDuties(self.root_device, self._ddp_kwargs.get("broadcast_buffers", True))
        self._duties.add_model(self.lightning_module)
        adopt_scaler(getattr(self.precision_plugin, "scaler", None))

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._accumulates = self._accumulates, not self._syncs_each_batch
        try:
            yield
        finally:
            self._accumulates = before

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The gradients are averaged by the time that `on_after_backward` sees them."""
        plugin, module, duties = self.precision_plugin, self.lightning_module, self._duties
        closure_loss = plugin.pre_backward(closure_loss, module)
        unsynced = duties.unsynced if self._accumulates else set()
        with duties.syncing_all_but(unsynced), duties.backward():
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        return plugin.post_backward(closure_loss, module)

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, *args, **kwargs)
        # Under manual optimization, Lightning's DDP leaves each rank its own buffers too.
        if self.lightning_module.automatic_optimization:
            self._duties.after_step(optimizer)
        return result

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        # Validation saves in inference mode, and this may allocate buffers that later steps write.
        with torch.inference_mode(False):
            return super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning's own would move offloaded state to the device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            if optimizer in self._duties.optimizers and _has_other_parameters(optimizer):
                # BaseFinetuning has put back the groups that it had added.
                adopt_optimizer(optimizer, self._options)
                self.optimizers = self.optimizers
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """It sends nothing, since it also follows an error on one rank."""
        self._duties.forget_models()
        if self._duties.optimizers:
            self.lightning_module.zero_grad()  # Moving an averaged gradient would gather it.
        for optimizer in self._duties.optimizers:
            if not self.lightning_module.trainer.interrupted:  # It may refuse after an error.
                optimizer.offload_state()
        # Lightning would copy the state's tensors to the host, and leave ours where they are.
        optimizers, self._optimizers = self._optimizers, []
        try:
            super().teardown()
        finally:
            self._optimizers = optimizers


def _has_other_parameters(optimizer: Any) -> bool:
    listed = [id(param) for group in optimizer.param_groups for param in group["params"]]
    return listed != [id(slot.param) for slot in Access(optimizer).state.slots]
