"""Divides a model a few modules at a time, while it is built or taken from real DeepSpeed."""

from __future__ import annotations

from torch import Tensor, nn

from sharded_optim._torch.layers import hold_as_parameter
from sharded_optim.integrations.deepspeed import marks
from sharded_optim.integrations.deepspeed.parameters import add_members
from sharded_optim.model import place
from sharded_optim.model.placement import Placement

# Each batch costs a few collectives and may keep a file open, so they grow with the model.
_SMALLEST_BATCH_BYTES, _PART_OF_MODEL = 64 << 20, 32


class Batches:
    """Collective. A module's own parameters wait, whole, until enough have come together."""

    def __init__(self, placement: Placement) -> None:
        self.placed: dict[str, Tensor] = {}
        self._placement = placement
        self._waiting: dict[nn.Module, int] = {}  # With their bytes.
        self._placed_bytes = 0

    def add(self, module: nn.Module, nbytes: int) -> None:
        """The module is getting parameters of that size. It may yet fill them, so it waits."""
        own = self._waiting.pop(module, 0) + nbytes
        limit = max(_SMALLEST_BATCH_BYTES, self._placed_bytes // _PART_OF_MODEL)
        if own + sum(self._waiting.values()) > limit:
            self.place_waiting()
        self._waiting[module] = own

    def add_tree(self, model: nn.Module) -> None:
        for module in model.modules():
            if module not in self._waiting and (new := _new_parameters(module)):
                self.add(module, sum(param.nbytes for param in new.values()))

    def place_waiting(self) -> None:
        batch, modules, self._waiting = nn.Module(), self._waiting, {}
        for module in modules:
            for name, param in _new_parameters(module).items():
                label = f"{type(module).__name__}.{name} (number {len(self.placed)})"
                hold_as_parameter(batch, label, param)
                self.placed[label] = param
        if params := list(batch.parameters()):
            place(batch, self._placement)
            add_members(params, self._placement.sharding)
            self._placed_bytes += sum(modules.values())


def is_new(param: Tensor) -> bool:
    """Whether it has values, and has not been placed."""
    return not (nn.parameter.is_lazy(param) or param.is_meta or marks.has(param))


def _new_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.named_parameters(recurse=False) if is_new(p)}


def is_partitioned(model: nn.Module) -> bool:
    return any(map(_is_theirs, model.parameters()))


def _is_theirs(param: Tensor) -> bool:
    """Real DeepSpeed's. On our parameters, `ds_id` is the class's."""
    return "ds_id" in vars(param)


def take_over(model: nn.Module, placement: Placement) -> None:
    """Collective. Makes what real DeepSpeed's `zero.Init` has partitioned ours, in place."""
    if not is_partitioned(model):
        return
    if any("ds_id" in vars(module) for module in model.modules()):
        raise ValueError(
            "this model has the hooks of DeepSpeed's engine: build it anew, and load a checkpoint"
        )
    batches = Batches(placement._replace(dtype=None, sums_in_fp32=False, split_layers=None))
    for module in model.modules():
        for param in filter(_is_theirs, module.parameters(recurse=False)):
            _make_whole(param)
            if placement.sharding.stage == 3:
                batches.add(module, param.nbytes)
    batches.place_waiting()


def _make_whole(param: Tensor) -> None:
    import deepspeed

    with deepspeed.zero.GatheredParameters(param):
        values = param.detach().clone()
    for name, value in list(vars(param).items()):
        if name.startswith("ds_") or str(getattr(value, "__module__", "")).startswith("deepspeed"):
            delattr(param, name)
    param.data = values
