"""The base class: torch's optimizer interface over a sharded, fused step."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from functools import partial, wraps
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from sharded_optim._torch.optimizers import is_step_observed, state_dict_hooks
from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.engine import parameters
from sharded_optim.engine.engine import Engine
from sharded_optim.engine.rule import Group, Rule
from sharded_optim.engine.setup import Setup
from sharded_optim.kernels.work import Conditioning
from sharded_optim.optimizers import joining, prepared, saved_forms
from sharded_optim.options import Offload, Precision, Sharding, require_choice
from sharded_optim.sharding.slot import Slot
from sharded_optim.signals import DeferredSignals
from sharded_optim.state import guards, state_dict_reader, whole_dict
from sharded_optim.state.restore import SavedOptimizer, restore_entry
from sharded_optim.state.whole_tensor import StateReader

T = TypeVar("T")
SETUP_OPTIONS = tuple(field.name for field in dataclass_fields(Setup))
PER_PARAMETER_OPTIONS = "lr_ratio", "decay_filter"


class Footprint(NamedTuple):
    """The memory that a rule needs beside its slots' state. The figures are bytes of buffers."""

    annexes: Sequence[Slot] = ()  # State that is not shaped like the parameters.
    lasting: int = 0  # Over all ranks, wherever the update runs.
    in_step: int = 0  # Likewise, but only once the activations are gone.
    on_each_device: int = 0


class ShardedOptimizer(torch.optim.Optimizer, Joinable):
    """With several ranks, construction, `add_param_group`, `step` and `consolidate_state_dict`
    are collective."""

    # Makes torch's GradScaler hand over its scale instead of unscaling `.grad` itself.
    _step_supports_amp_scaling = True
    _engine: Engine

    # What a subclass may choose, along with the methods from `_rule` to `_import`.
    _shards_by_default = True
    _has_torchs_keys = True
    _group_counts: Sequence[str] = saved_forms.GROUP_COUNTS
    _options_of_others: Container[str] = ()  # In its groups, these do not mean what ours do.
    _grad_attribute = "grad"
    _module: nn.Module | None = None  # That names the parameters.

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
        sharding: Sharding | None = None,
        precision: Precision | None = None,
        offload: Offload | None = None,
        backend: str = "auto",
        lr_ratio: parameters.LrRatio | None = None,
        decay_filter: parameters.DecayFilter | None = None,
        ema_decay: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        # Every update is fused and can be captured. torch's checkpoints expect these keys.
        torchs = {"foreach": foreach, "fused": fused, "capturable": capturable}
        torchs |= {"maximize": maximize, "differentiable": differentiable}
        if self._has_torchs_keys:
            defaults = defaults | {key: x for key, x in torchs.items() if key not in defaults}
        # Files that torch's checkpoints wrote without this key must still load.
        if ema_decay is not None:
            defaults = defaults | {"ema_decay": ema_decay}
        precision = Precision() if precision is None else precision
        self._setup = Setup(
            max_grad_norm, bool(skip_nonfinite), sharding, precision, offload, backend
        )
        self._check_group(defaults)
        self._lr_ratio, self._decay_filter = lr_ratio, decay_filter
        self._loss_scale: Tensor | None = None  # Set by our GradScaler for the length of a step.
        self._params: list[Tensor] = []
        self._group_sizes: list[int] = []
        self._is_built = False
        super().__init__(params, defaults)
        self._follow_prepared_model()
        self._admit(first_group=0)
        Joinable.__init__(self)
        self._is_built = True

    def _follow_prepared_model(self) -> None:
        """Fills in the sharding and offload that the constructor was not given."""
        params = [param for group in self.param_groups for param in group["params"]]
        sharding, offload = prepared.options_for(params, self._setup.sharding, self._setup.offload)
        default = Sharding() if self._shards_by_default else None
        self._setup = replace(self._setup, sharding=sharding or default, offload=offload)

    @property
    def state(self) -> Any:  # type: ignore[override]
        """torch's own. It waits for an update that goes on in a thread."""
        if (state := vars(self)["state"]) and (engine := vars(self).get("_engine")):
            engine.lend_state()
        return state

    @state.setter
    def state(self, state: Any) -> None:
        """Scripts reset an optimizer by giving it a new one."""
        vars(self)["state"] = state
        if engine := vars(self).get("_engine"):
            engine.state.store.public = state

    @property
    def grad_norm(self) -> Tensor:
        """The last step's global gradient norm: averaged and unscaled, before clipping."""
        return self._engine.stepper.squared_norm.sqrt().float()

    @property
    def skipped_steps(self) -> int:
        """Steps skipped for non-finite gradients. On a GPU, reading it waits for the last step."""
        return self._engine.stepper.skips.total()

    @property
    def backend(self) -> str:
        """The backend in use: "triton", "cpu" or "reference"."""
        return self._engine.state.offloader.backend.name

    def state_bytes(self) -> int:
        """The size of this rank's moments, masters and scales, wherever they are."""
        return sum(state.store.nbytes(range(len(state.slots))) for state in self._engine.states)

    def preinitialize(self) -> None:
        """Allocate all state now instead of at each parameter's first gradient."""
        groups = self._options(self.param_groups)
        with self._engine.lending.changing_alone():
            for state in self._engine.states:
                state.allocate((slot for slot in state.slots if slot.placed), groups)

    def offload_state(self, params: Tensor | Iterable[Tensor] | None = None) -> None:
        """Move these parameters' state, or all of it, to the host or to `Offload`'s directory.

        Steps still work meanwhile. It does not communicate.
        """
        self._engine.move_state(self._engine.slots_of(params), away=True)

    def reload_state(self, params: Tensor | Iterable[Tensor] | None = None) -> None:
        """Undo `offload_state`. What `Offload` selects stays where it is."""
        self._engine.move_state(self._engine.slots_of(params), away=False)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate in `.grad`, and send nothing."""
        gradients = self._engine.gradients
        previous, gradients.sync = gradients.sync, False
        try:
            yield
        finally:
            gradients.sync = previous

    def averaged_weights(self) -> AbstractContextManager[None]:
        """In this block the model holds the average that `ema_decay` keeps. Enter and leave it on
        every rank."""
        if not any("ema_decay" in group for group in (self.defaults, *self.param_groups)):
            raise RuntimeError("this optimizer keeps no average: build it with ema_decay=")
        return self._engine.averaged_weights()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._evaluate(closure)
        self._step()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:  # type: ignore[override]
        """torch wraps `step` in this. Its own wrapper takes a tenth of a small step, even idle."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: ShardedOptimizer, *args: Any, **kwargs: Any) -> Any:
            is_seen = torch.compiler.is_compiling() or is_step_observed(self)
            return (observed if is_seen else func)(self, *args, **kwargs)

        return step

    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    @torch.compiler.disable
    def _step(self) -> None:
        conditioning = self._conditioning()
        self._require_known_parameters()
        joining.before_step(self, conditioning)
        self._step_with(conditioning)

    def _step_with(self, conditioning: Conditioning) -> None:
        with DeferredSignals(), torch.set_grad_enabled(False):
            self._engine.step(list(map(self._rule, self.param_groups)), conditioning)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.discard_gradients(set_to_none)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """It may be listed in a `Join`, and follows one of its DDP wrapper in any case."""
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return self._engine.device

    @property
    def join_process_group(self) -> Any:
        """`Join` requires it to be the wrapper's."""
        return joining.group_of(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._module is not None:
            named = parameters.named_by(self._module, param_group["params"])
            param_group = {**param_group, "params": named}
        if not self._is_built:
            return self._append_group(param_group)
        self._engine.require_ownership()
        self._engine.meet("add_param_group()")
        self._append_group(param_group)
        try:
            self._admit(first_group=len(self.param_groups) - 1)
        except BaseException:
            if len(self._group_sizes) < len(self.param_groups):
                self.param_groups.pop()
            raise

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Make rank `to`'s `state_dict()` whole, in fp32 and torch's layout, until the next step.

        Call it on every rank. In a pipeline it covers one stage, among whose ranks `to` counts.
        """
        require_choice("to", to, range(self._engine.everyone.world))
        self._engine.meet("consolidate_state_dict()")
        self._engine.require_no_ema_shown()
        self._engine.take_in_edits()
        for state in self._engine.states:
            state.consolidate(to)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as one process would have it. Any rank can take and write it alone.

        Other ranks' parts are fetched when a tensor is used or written. A deep copy holds only this
        rank's part, and `load_state_dict` needs no more. If the others make no copy within a
        second, it fetches the rest.
        """
        is_consolidated = self._engine.state.consolidated is not None
        return self._state_dict(is_consolidated, is_whole=not is_consolidated)

    def local_state_dict(self) -> dict[str, Any]:
        """This rank's share as it is stored, which only the same rank of such a job can load."""
        return self._state_dict(is_consolidated=False, is_whole=False)

    def _state_dict(self, is_consolidated: bool, is_whole: bool) -> dict[str, Any]:
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        self._require_known_parameters()
        engine = self._engine
        engine.take_in_edits()
        reader = engine.lending.reader() if is_whole else None
        numbers = iter(range(len(engine.slots)))
        groups = [{**g, "params": [next(numbers) for _ in g["params"]]} for g in self.param_groups]
        parts = [engine.state.state_dict(groups, is_consolidated, is_whole)]
        for annex in engine.annexes:
            bare = saved_forms.bare_groups(annex.state.slots)
            parts.append(annex.state.state_dict(bare, is_consolidated, is_whole))
        if reader is not None:
            for number, (part, state) in enumerate(zip(parts, engine.states, strict=True)):
                whole_dict.make_whole(part, number, state.partition, state.store, reader)
        result = parts[0] | {a.key: part for a, part in zip(engine.annexes, parts[1:], strict=True)}
        result = self._export(result, is_consolidated, reader)
        for index, entry in engine.state.store.foreign_entries().items():
            result["state"].setdefault(index, {}).update(entry)
        result["state"] |= engine.state.store.loose_entries()
        guards.guard(result, is_whole)
        if engine.state.offloader.residence is not None:
            entries = (entry for part in parts for entry in part["state"].values())
            engine.lend_state(leaf for leaf in tree_leaves(list(entries)) if type(leaf) is Tensor)
        for hook in state_dict_hooks(self, "state_dict_post"):
            result = hook(self, result) or result
        return result

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a whole state dict, ours or torch's, or this rank's `local_state_dict()`.

        Call it on every rank. It waits for no other, and changes nothing if it raises. A missing
        master is rebuilt from the weight, and a group's `step`, as in timm and apex, goes to each
        of its members. Ranks that loaded different steps get an error at the next one.
        """
        self._engine.require_ownership()
        state_dict = dict(state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        load = self._read_state_dict(state_dict)
        with self._engine.lending.changing_alone():
            load()
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be pickled or copied: save its state_dict()")

    def _rule(self, group: Group) -> Rule:
        """The rule that a group follows, with its options under the names that the rule knows."""
        raise NotImplementedError

    def _characterize(self, slots: Sequence[Slot]) -> None:
        """A rule's chance to treat new parameters differently, once their boxes are known."""

    def _footprint(self, slots: Sequence[Slot]) -> Footprint:
        """`_characterize` for `plan`, which has no engine."""
        self._characterize(slots)
        return Footprint()

    def _from_all_ranks(self, value: T) -> list[T]:
        """Collective, for `_characterize`. Stages add later groups alone, so only the constructor
        asks the others."""
        if not hasattr(self, "_engine"):
            return [value]
        topology = self._engine.partition.topology
        return (topology.everyone if self._is_built else topology.job).gather_objects(value)

    def _forget_slots(self) -> None:
        """A subclass that remembers slots drops them here, since it is about to be built anew."""

    def _load_whole_entries(self, entries: Mapping[Slot, dict[Any, Any]]) -> None:
        """It comes after the groups and all other state are loaded."""

    def _export(
        self, state_dict: dict[str, Any], is_consolidated: bool, reader: StateReader | None
    ) -> dict[str, Any]:
        """A subclass's chance to write another library's layout. With a `reader`, the dict stands
        for all ranks' state."""
        return state_dict

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A subclass's chance to read another library's layout. It must not change its input."""
        return state_dict

    def _read_state_dict(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        """Checks it, and returns the function that loads it."""
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError("not an optimizer's state dict: it needs 'state' and 'param_groups'")
        state_dict, engine = self._import(state_dict), self._engine
        groups = self._loadable_groups(state_dict["param_groups"])
        options = self._options(groups)
        engine.partition.require_weights_unchanged()
        own, foreign = state_dict_reader.read(state_dict, engine.partition, options)
        annexed = [
            state_dict_reader.read(state_dict[annex.key], annex.state.partition, options)[0]
            for annex in engine.annexes
        ]
        numbers = {key for group in state_dict["param_groups"] for key in group["params"]}
        loose = {key: value for key, value in state_dict["state"].items() if key not in numbers}
        return partial(self._restore, SavedOptimizer(groups, [own, *annexed], foreign, loose))

    def _restore(self, saved: SavedOptimizer) -> None:
        """Replaces the state and the groups' options by those of a state dict or a checkpoint."""
        engine, options = self._engine, self._options(saved.groups)
        for state, (entries, plan) in zip(engine.states, saved.states, strict=True):
            keep = [i for i, e in entries.items() if e.is_in_place(state.store.fields.get(i, {}))]
            fields = {index: entry.fields for index, entry in entries.items()}
            engine.replace_state(state, fields, options, plan, keep)
            for index, entry in entries.items():
                restore_entry(entry, state.slots[index], state.store)
        engine.state.store.replace_foreign_entries(saved.foreign)
        self.state.update(saved.loose)
        saved_forms.take_over(self.param_groups, saved.groups)
        if saved.whole is not None:
            self._load_whole_entries(saved.whole)
        if saved.skipped_steps is not None:
            engine.stepper.skips.restart_at(saved.skipped_steps)

    def _append_group(self, group: dict[str, Any]) -> None:
        """torch takes an empty group for one without names, and refuses it beside named ones."""
        saved_forms.list_params(group)
        is_empty = isinstance(group["params"], list) and not group["params"]
        groups = self.param_groups
        self.param_groups = [other for other in groups if other["params"] and not is_empty]
        try:
            super().add_param_group(group)
            groups.append(self.param_groups[-1])
        finally:
            self.param_groups = groups

    def _options(self, groups: Sequence[Group]) -> list[Group]:
        return [self._rule(group).options for group in groups]

    def _check_group(self, group: Group) -> dict[str, object]:
        """Returns its options as plain values, for ranks to compare."""
        for option in (*SETUP_OPTIONS, *PER_PARAMETER_OPTIONS):
            if option in group and option not in self._options_of_others:
                raise ValueError(f"{option} cannot be set for a group: pass it to the optimizer")
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported: the fused update has no graph")
        rule = self._rule(group)
        shared = {"maximize": rule.maximizes, "ema_decay": rule.ema_decay}
        return rule.check() | {key: value for key, value in shared.items() if value}

    def _require_known_parameters(self) -> None:
        listed = [group["params"] for group in self.param_groups]
        is_same = list(map(len, listed)) == self._group_sizes
        if not (is_same and all(map(is_, chain.from_iterable(listed), self._params))):
            raise RuntimeError(
                "the parameters in param_groups were changed after the optimizer was built: add "
                "with add_param_group, freeze with requires_grad_(False), or build a new optimizer"
            )

    def _admit(self, first_group: int) -> None:
        known = len(self._engine.slots) if self._is_built else 0
        facts: dict[str, object] = {
            "the optimizer": type(self).__name__,
            "the number of groups": len(self.param_groups),
        }
        new, rules = list[Slot](), dict[int, Rule]()
        for number, group in enumerate(self.param_groups[first_group:], start=first_group):
            facts |= {f"{key} of group {number}": v for key, v in self._check_group(group).items()}
            rules[number] = self._rule(group)
            traits = rules[number].fields, self._lr_ratio, self._decay_filter, self._grad_attribute
            new += parameters.make_slots(group, number, known + len(new), *traits)
        # An optimizer that began empty learns its device only now, which one stage cannot do alone.
        if not self._is_built or not (known or self._engine.partition.topology.stages > 1):
            self._engine = Engine(self._setup, new, self.state)
        try:
            self._engine.admit(new, rules, facts, self._characterize, not self._is_built)
        finally:
            if len(self._engine.slots) == known + len(new):
                self._params += [slot.param for slot in new]
                self._group_sizes += [len(g["params"]) for g in self.param_groups[first_group:]]
        if not known and self._engine.everyone.world > 1:
            joining.enrol(self)

    def _loadable_groups(self, saved: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        groups = saved_forms.merge_groups(self.param_groups, saved, self._group_counts)
        for group in groups:  # Some schedules end just below zero. A step would check the rate.
            self._check_group(
                {**group, "lr": abs(group["lr"])} if group.get("lr") is not None else group
            )
        return groups

    def _conditioning(self) -> Conditioning:
        scale, guard = self._loss_scale, self._setup.skip_nonfinite or self._loss_scale is not None
        if hasattr(self, "found_inf"):  # Put there by torch's own GradScaler.
            is_split = not self._engine.partition.topology.is_plain or any(
                s.declares_split and s.split.box.parts > 1 for s in self._engine.slots
            )
            if is_split or not self._engine.gradients.shows_averages():
                del self.__dict__["found_inf"], self.__dict__["grad_scale"]
                raise RuntimeError(
                    "torch's GradScaler judges each rank's own gradients, so ranks would disagree "
                    "on the scale. It works only at stage 2, on a model that is not split, and "
                    "while .grad is the average, which it is not after no_sync() or once the "
                    "script has put another tensor there: use sharded_optim.GradScaler"
                )
            scale, guard = self.__dict__["grad_scale"], True
            if scale is None:  # After unscale_, clipping by value may have hidden an overflow.
                scale = torch.where(torch.as_tensor(self.found_inf) > 0, torch.nan, 1.0)
        return Conditioning(scale, self._setup.max_grad_norm, guard)
