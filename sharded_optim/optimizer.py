"""The base class: torch's optimizer interface over a sharded, fused step."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim import parameters
from sharded_optim._torch_internals import state_dict_hooks
from sharded_optim.formats.storage import SECOND_MAX, Storage, resolve_storage
from sharded_optim.hyperparameters import Group, check_group, host_rates
from sharded_optim.kernels import BACKENDS, select_backend
from sharded_optim.layout.slot import Slot
from sharded_optim.options import Precision, Sharding, require_choice
from sharded_optim.sharding.gradients import LocalGradients
from sharded_optim.sharding.partition import Partition, require_distinct_memory
from sharded_optim.sharding.reducer import GradientReducer
from sharded_optim.sharding.topology import Topology
from sharded_optim.skips import SkipCounter
from sharded_optim.state import loading, restoring, saving
from sharded_optim.state.store import StateStore
from sharded_optim.updates.adam import AdamUpdater, Conditioning

_NOT_OPTIONS = ("params", "param_names", "step", loading.OWN_STEPS)


class ShardedOptimizer(torch.optim.Optimizer):
    """With several ranks, construction, `add_param_group`, `step` and `consolidate_state_dict`
    are collective."""

    # Makes torch's GradScaler hand over its scale instead of unscaling `.grad` itself.
    _step_supports_amp_scaling = True
    _grad_norm: Tensor

    # What a subclass may choose, along with the methods from `_rule_options` to `_import`.
    _updater_type = AdamUpdater
    _shards_by_default = True
    _grad_attribute = "grad"

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
        sharding: Sharding | None = None,
        precision: Precision | None = None,
        offload: None = None,
        backend: str = "auto",
        lr_ratio: parameters.LrRatio | None = None,
        decay_filter: parameters.DecayFilter | None = None,
    ) -> None:
        _check_options(max_grad_norm, sharding, precision, offload, backend)
        self._check_group(defaults)
        self._max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        self._skip_nonfinite = bool(skip_nonfinite)
        self._sharding, self._precision = sharding or Sharding(), precision or Precision()
        self._stays_local = sharding is None and not self._shards_by_default
        self._backend_name = backend
        self._lr_ratio, self._decay_filter = lr_ratio, decay_filter
        self._slots: list[Slot] = []
        self._skips = SkipCounter()
        self._consolidated: saving.Entries | None = None
        self._loaded_state = False
        self._taken_over: str | None = None
        self._loss_scale: Tensor | None = None  # Set by our GradScaler for the length of a step.
        self._is_built = False
        super().__init__(params, defaults)
        self._admit(first_group=0)
        self._is_built = True

    @property
    def grad_norm(self) -> Tensor:
        """The last step's global gradient norm: averaged and unscaled, before clipping."""
        return self._grad_norm

    @property
    def skipped_steps(self) -> int:
        """Steps skipped for non-finite gradients. On a GPU, reading it waits for the last step."""
        return self._skips.total()

    @property
    def backend(self) -> str:
        """The backend in use: "triton", "cpu" or "reference"."""
        return self._updater.backend.name

    def state_bytes(self) -> int:
        """The size of this rank's moments, masters and scales."""
        return self._store.nbytes()

    def preinitialize(self) -> None:
        """Allocate all state now instead of at each parameter's first gradient."""
        self._allocate([slot for slot in self._slots if slot.placed])

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate in `.grad`, and send nothing."""
        previous, self._gradients.sync = self._gradients.sync, False
        try:
            yield
        finally:
            self._gradients.sync = previous

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._evaluate(closure)
        self._step()
        return loss

    @torch.enable_grad()
    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        return None if closure is None else closure()

    @torch.compiler.disable
    @torch.no_grad()
    def _step(self) -> None:
        self._require_ownership()
        conditioning = self._conditioning()
        self._partition.check_weights()
        self._store.take_in_edits(self._slots, self.state)

        groups = [self._rule_options(group) for group in self.param_groups]
        report = self._gradients.agree(host_rates(groups), self._loaded_state)
        if report.loaded_state:
            self._require_same_state()
            self._updater.release()  # Loading may have moved the cuts.
            self._loaded_state = False
        active = [self._slots[index] for index in report.has_grad]
        self._place([slot for slot in active if not slot.placed])
        self._allocate(active)
        owned = [slot for slot in active if slot.stop > slot.start]
        grads = self._gradients.collect(report, owned)

        self._updater.prepare(list(report.has_grad), owned, grads, self._amsgrad(self.param_groups))
        outcome = self._updater.run(groups, grads, conditioning)
        self._partition.publish(set(report.has_grad))

        # Kernels write through addresses, so autograd has to be told.
        torch.autograd.graph.increment_version([slot.param for slot in active])
        self._gradients.end_step(report.has_grad)
        self._grad_norm = outcome.norm.to(self._grad_norm.dtype)
        self._skipped = outcome.skipped
        self._consolidated = None
        if conditioning.guard:
            self._skips.record(outcome.skipped)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.discard(set_to_none)
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._is_built:
            return self._append_group(param_group)
        self._require_ownership()
        self._append_group(param_group)
        try:
            self._admit(first_group=len(self.param_groups) - 1)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Make rank `to`'s `state_dict()` whole, in fp32 and torch's layout, until the next step.

        Call it on every rank. `to` counts among the ranks that train this model.
        """
        require_choice("to", to, range(self._partition.everyone.world))
        self._store.take_in_edits(self._slots, self.state)
        self._require_same_state()
        self._consolidated = saving.consolidated_entries(self._partition, self._store, to)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state as it is stored, unless it was consolidated. Never communicates."""
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        self._store.take_in_edits(self._slots, self.state)
        numbers = iter(range(len(self._slots)))
        groups = [{**g, "params": [next(numbers) for _ in g["params"]]} for g in self.param_groups]
        result: dict[str, Any] = {"state": {}, "param_groups": groups}
        if self._consolidated is not None:
            result["state"] = {index: dict(entry) for index, entry in self._consolidated.items()}
        else:
            result["state"] = saving.stored_entries(self._partition, self._store)
            if header := saving.header(self._partition, result["state"], self._store):
                result[saving.HEADER] = header
        result = self._export(result)
        for hook in state_dict_hooks(self, "state_dict_post"):
            result = hook(self, result) or result
        return result

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a whole state dict, ours or torch's, or the shard that this rank saved.

        Call it on every rank. It never communicates, and changes nothing if it raises.
        """
        self._require_ownership()
        state_dict = dict(state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError("not an optimizer's state dict: it needs 'state' and 'param_groups'")
        state_dict = self._import(state_dict)
        groups = _merge_groups(self.param_groups, state_dict["param_groups"])
        for group in groups:
            self._check_group(group)
        self._partition.check_weights()
        saved = loading.read(state_dict, self._partition, self._amsgrad(groups))
        self._rearrange(saved)

        for index in list(self._store.fields):
            self._store.drop(index)
        self.state, self.param_groups = defaultdict(dict), groups
        for index, entry in saved.entries.items():
            self._store.allocate(self._slots[index], SECOND_MAX in entry.fields, self.state)
            restoring.write(entry, self._slots[index], self._store)
        self._consolidated, self._loaded_state = None, True
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be pickled or copied: save its state_dict()")

    def _rule_options(self, group: Group) -> Group:
        """A group's options under the names that the rule knows."""
        return group

    def _check_group(self, group: Group) -> dict[str, object]:
        """Returns its options as plain values, for ranks to compare."""
        return check_group(self._rule_options(group))

    def _characterize(self, slots: Sequence[Slot]) -> None:
        """A rule's chance to treat new parameters differently, once their boxes are known."""

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A subclass's chance to write another library's layout."""
        return state_dict

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A subclass's chance to read another library's layout. It must not change its input."""
        return state_dict

    def _append_group(self, group: dict[str, Any]) -> None:
        """torch takes an empty group for one without names, and refuses it beside named ones."""
        if not isinstance(group["params"], Tensor | set):
            group["params"] = list(group["params"])
        groups, is_empty = (
            self.param_groups,
            isinstance(group["params"], list) and not group["params"],
        )
        self.param_groups = [other for other in groups if other["params"] and not is_empty]
        try:
            super().add_param_group(group)
            groups.append(self.param_groups[-1])
        finally:
            self.param_groups = groups

    def _slots_of(self, params: Iterable[Tensor]) -> list[Slot]:
        by_param = {slot.param: slot for slot in self._slots}
        params = list(params)
        if any(param not in by_param for param in params):
            raise ValueError("a tensor was given that is not one of this optimizer's parameters")
        return [by_param[param] for param in params]

    def _amsgrad(self, groups: Sequence[Group]) -> list[bool]:
        return [bool(self._rule_options(group)["amsgrad"]) for group in groups]

    def _reduces(self) -> bool:
        return any(map(self._gradients.reduces, self._slots))

    def _build(self, slots: Sequence[Slot], device: torch.device) -> None:
        self._topology = Topology(None if self._stays_local else self._sharding, slots, device)
        self._partition = Partition(self._topology, self._sharding, device)
        self._partition.slots = self._slots
        self._store = StateStore(device)
        backend = select_backend(self._backend_name, device)
        self._updater = self._updater_type(backend, self._partition, self._store, self._precision)
        self._gradients = LocalGradients(self._partition)
        if self._partition.comm.world > 1 and self._sharding.reduce_grads:
            self._gradients = GradientReducer(self._partition, self._sharding)
        self._grad_norm = torch.zeros((), dtype=torch.float32, device=device)

    def _admit(self, first_group: int) -> None:
        """Take on the groups from `first_group`, once every rank is known to have the same."""
        facts = self._option_facts()
        new: list[Slot] = []
        for number, group in enumerate(self.param_groups[first_group:], start=first_group):
            facts |= {f"{key} of group {number}": v for key, v in self._check_group(group).items()}
            first_index = len(self._slots) + len(new)
            new += parameters.make_slots(
                group, number, first_index, self._lr_ratio, self._decay_filter, self._grad_attribute
            )
        trainable = [slot for slot in new if slot.param.requires_grad]
        if not self._slots:
            self._build(new, (trainable or new)[0].device if new else torch.device("cpu"))
        self._topology.locate(new)
        self._characterize(new)
        facts |= {f"parameter {s.index} of group {s.group}": parameters.describe(s) for s in new}
        if any(self._partition.copies(slot) > 1 for slot in new):
            facts["backend"] = self.backend  # Every rank must then compute the same bits.
        self._partition.everyone.require_equal(facts, "Build the same model and optimizer on each")
        self._storages_for(trainable)

        self._topology.equalize(new)
        parameters.claim(new, self)
        self._slots += new
        self._store.grow(self._slots, self.state)
        replicas = self._partition.comm.world
        self._updater.follow([replicas if self._gradients.reduces(s) else 1 for s in self._slots])
        self._consolidated = None
        self._place(trainable)
        self._gradients.follow_partition(len(self.param_groups))

    def _option_facts(self) -> dict[str, object]:
        names = [f.name for f in fields(Sharding) if not f.name.endswith("group")]
        return {
            "the optimizer": type(self).__name__,
            "the number of groups": len(self.param_groups),
            "max_grad_norm": self._max_grad_norm,
            "skip_nonfinite": self._skip_nonfinite,
            "precision": repr(self._precision),
            **{name: getattr(self._sharding, name) for name in names},
        }

    def _storages_for(self, slots: Sequence[Slot]) -> dict[int, Storage]:
        """Raises if any of these parameters cannot be trained."""
        for slot in slots:
            if not slot.placed:
                slot.describe()  # It may have been cast while it was frozen.
            parameters.require_trainable(slot, self._partition.device)
        require_distinct_memory(list({*slots, *(s for s in self._slots if s.placed)}))
        return {
            s.index: resolve_storage(self._precision, s.dtype, s.label, s.blocks is not None)
            for s in slots
        }

    def _place(self, slots: Sequence[Slot]) -> None:
        if slots:
            self._store.storages |= self._storages_for(slots)
            self._partition.place(slots)
            self._gradients.follow_partition(len(self.param_groups))

    def _rearrange(self, saved: loading.SavedState) -> None:
        """Give every saved parameter a bucket: for a shard, the one it was cut from."""
        if saved.plan is None or saved.plan == self._partition.plan:
            self._place([self._slots[i] for i in saved.entries if not self._slots[i].placed])
            return
        if self._gradients.holds_gradients():
            raise RuntimeError("call step() or zero_grad() before loading this state dict")
        planned = [self._slots[index] for members in saved.plan for index in members]
        self._store.storages |= self._storages_for(planned)
        self._partition.clear()
        self._partition.extend(saved.plan)
        wanted = (s for s in self._slots if s.param.requires_grad or s.index in saved.entries)
        self._place([slot for slot in wanted if not slot.placed])
        self._gradients.follow_partition(len(self.param_groups))

    def _allocate(self, slots: Sequence[Slot]) -> None:
        amsgrad = self._amsgrad(self.param_groups)
        for slot in slots:
            self._store.allocate(slot, amsgrad[slot.group], self.state)

    def _conditioning(self) -> Conditioning:
        scale, guard = self._loss_scale, self._skip_nonfinite or self._loss_scale is not None
        if hasattr(self, "found_inf"):  # Put there by torch's own GradScaler.
            if self._reduces() or any(s.declares_split and s.box.parts > 1 for s in self._slots):
                del self.__dict__["found_inf"], self.__dict__["grad_scale"]
                raise RuntimeError(
                    "torch's GradScaler judges each rank's own gradients, so ranks would "
                    "disagree on the scale: use sharded_optim.GradScaler"
                )
            scale, guard = self.__dict__["grad_scale"], True
        return Conditioning(scale, self._max_grad_norm, guard)

    def _require_same_state(self) -> None:
        comm = self._partition.everyone
        if comm.world > 1:
            steps = self._store.steps.tolist()
            facts: dict[str, object] = {
                f"the step count and state of {self._slots[index].label}": (
                    steps[index],
                    sorted(kept),
                )
                for index, kept in self._store.fields.items()
            }
            facts["the buckets"] = self._partition.plan
            comm.require_equal(facts, "Load state from the same checkpoint on every rank")

    def _retire(self, label: str) -> None:
        self._taken_over = label
        self._gradients.close()
        self._updater.release()
        for bucket in self._partition.buckets:
            bucket.weights = None
        for slot in self._slots:
            slot.home = None

    def _require_ownership(self) -> None:
        if self._taken_over is not None:
            raise RuntimeError(
                f"this optimizer was replaced: a second optimizer was built on {self._taken_over}."
                " A parameter has one optimizer at a time, so use the newer one"
            )


def _merge_groups(
    ours: Sequence[dict[str, Any]], saved: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Saved options win. Those that the saving optimizer did not have keep our values."""
    sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (ours, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has groups of {saved_sizes} parameters, and the optimizer of {sizes}"
        )
    merged = []
    for group, theirs in zip(ours, saved, strict=True):
        options = {k: v for k, v in theirs.items() if k not in _NOT_OPTIONS}
        merged.append({**group, **copy.deepcopy(options)})
    return merged


def _check_options(
    max_grad_norm: object, sharding: object, precision: object, offload: object, backend: object
) -> None:
    if max_grad_norm is not None and not (
        isinstance(max_grad_norm, Real) and float(max_grad_norm) > 0
    ):
        raise ValueError(f"max_grad_norm must be positive, or None, not {max_grad_norm!r}")
    for value, kind in ((sharding, Sharding), (precision, Precision)):
        if value is not None and not isinstance(value, kind):
            name = kind.__name__
            raise TypeError(f"{name.lower()} must be a sharded_optim.{name}, not {value!r}")
    if offload is not None:
        raise ValueError("offloading is not supported: offload must be None")
    require_choice("backend", backend, BACKENDS)
