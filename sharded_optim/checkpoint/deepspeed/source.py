"""Describes a DeepSpeed folder with a manifest of ours, so that it loads as ours do."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import mul
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.inventory import Contents, named_slots
from sharded_optim.checkpoint.deepspeed import interrupted_saves as mixing, engine_state as training
from sharded_optim.checkpoint.deepspeed.folder import MASTER, Folder, SavedOptimizer, Trained
from sharded_optim.checkpoint.deepspeed.partitions import Scattered, whole
from sharded_optim.checkpoint.deepspeed.unpickling import TensorOnDisk, needs_code, restored
from sharded_optim.checkpoint.manifest import MismatchError, state_key, weight_key
from sharded_optim.checkpoint.source import Chunk, Reader
from sharded_optim.layout.regions import Region, Run
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.state.store import pieces

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_ROUND_ROBIN = "round_robin_gradients"


def _plain(name: str) -> str:
    """torch.compile and activation checkpointing add a part to the names of what they wrap."""
    return _WRAPPERS.sub("", name)


class DeepSpeedReader(Reader):
    """The fp32 masters are shown as the weights. A load derives 16-bit weights from them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, {}, {})
        self._saved = saved = Folder(path)
        _set_aside_other_saves(saved)
        self._trained = {_plain(name): its for name, its in saved.optimizer.trained.items()}
        self._module = {_plain(k): v for k, v in (saved.model.get("module") or {}).items()}
        self._loose = {k: v for k, v in self._module.items() if not isinstance(v, TensorOnDisk)}
        self._rule, self._options = training.rule_of(saved), training.group_options(saved)
        self._lack = saved.lack or training.why_unreadable(saved)
        self._tensors: dict[str, Scattered] = {}
        self.manifest = {
            "world_size": saved.world_size,
            **self._describe_weights(),
            **self._describe_optimizer(),
            "tensors": {
                key: {"dtype": manifest.dtype_name(tensor.dtype), "shape": list(tensor.shape)}
                for key, tensor in self._tensors.items()
            },
            "objects": {},
            "files": {name: {"bytes": its.nbytes} for name, its in saved.archives.items()},
        }
        self.has_checksums = all(its.has_checksums for its in saved.archives.values())
        index = [(name, its.nbytes, its.records) for name, its in saved.archives.items()]
        self.manifest["sha256"] = hashlib.sha256(repr(index).encode()).hexdigest()

    @property
    def format(self) -> str:
        saved = self._saved
        kind = "universal" if saved.is_universal else "ZeRO-3" if saved.is_stage_3 else "ZeRO"
        return f"{kind} format of DeepSpeed {saved.model.get('ds_version')}"

    @property
    def caveat(self) -> str | None:
        return self._lack and f"only its weights can be read, because {self._lack}"

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            self._saved.archives[name].verify()

    def adapt(self, contents: Contents, accesses: Sequence[Access]) -> None:
        for name, entry in contents.loose.items():
            if isinstance(entry.value, Tensor) and name in self.manifest["weights"]:
                self.manifest["weights"].remove(name)
                dtype, shape, *_ = self._tensors[weight_key(name)]
                values = self._loose[name] = torch.empty(shape, dtype=dtype, device="cpu")
                self.fill(weight_key(name), [Region((0,) * len(shape), values)])
        if accesses:
            self._require_state()
            self._add_what_deepspeed_drops(contents, accesses[0])

    def unpacked(self, key: str) -> Any:
        if key == "model":
            # An entry is whole or missing, and the loader refuses a model that needs a missing one.
            entries = restored(self._loose, "the model's state dict")
            return {name: entry for name, entry in entries.items() if not needs_code(entry)}
        return training.extra(self._saved, int(key.removeprefix("extra/")))

    def group_options(self, number: int) -> list[dict[str, Any]]:
        self._require_state()
        return self._options

    def _chunks(self, key: str) -> Iterator[Chunk]:
        dtype, shape, strides, stretches = self._tensors[key]
        for extent, first, stop, shift in stretches():
            name = str(extent.block.path.relative_to(self.folder))
            for begin, end in pieces(stop - first):
                run = Run.row_major(shape, first + begin, first + end)
                for corner, values in run.regions(torch.empty(end - begin, device="meta")):
                    at = extent.position + (shift + sum(map(mul, corner, strides))) * dtype.itemsize
                    yield Chunk(corner, values.shape, name, at, strides)

    def _describe_weights(self) -> manifest.Manifest:
        saved, names, aliases = self._saved, list[str](), dict[str, str]()
        known = {name: its.tensors[MASTER] for name, its in self._trained.items()}
        in_module = {k: v for k, v in self._module.items() if isinstance(v, TensorOnDisk)}
        if saved.is_stage_3:
            # Its state dict has empty tensors in the place of parameters.
            known |= {_plain(name): tensor for name, tensor in saved.frozen()}
            ties = {_plain(k): _plain(v) for k, v in (saved.model["shared_params"] or {}).items()}
            aliases = {alias: first for alias, first in ties.items() if first in known}
            buffers = set(map(_plain, saved.model["buffer_names"]))
            in_module = {
                name: extent
                for name, extent in in_module.items()
                if name in buffers or (extent.span and name not in ties and name not in known)
            }
        firsts: dict[TensorOnDisk, str] = {}
        for name, extent in in_module.items():
            if extent.span and firsts.setdefault(extent, name) != name:
                aliases[name] = firsts[extent]
            else:
                known.setdefault(name, whole(extent))
        for name in {**self._module, **known}:
            if name in known:
                names.append(name)
                self._tensors[weight_key(name)] = known[name]
        return {"weights": names, "aliases": aliases}

    def _describe_optimizer(self) -> manifest.Manifest:
        saved, state = self._saved, {}
        for name, trained in self._trained.items() if self._rule else ():
            moments = {key: its for key, its in trained.tensors.items() if key != MASTER}
            self._tensors |= {state_key(name, key): its for key, its in moments.items()}
            formats = dict.fromkeys(moments, "fp32")
            state[name] = {"step": self._step_of(trained), "formats": formats, "blocks": None}
        defaults = training.adams_defaults(saved) if self._rule is AdamRule else {}
        return {
            "rule": self._rule.name if self._rule else None,
            "optimizer": self._rule.name if self._rule else "none",
            "skipped_steps": saved.model.get("skipped_steps", 0),
            "groups": [
                {
                    "params": [name for name in self._in_order() if self._trained[name].group == n],
                    "options": defaults | options,
                }
                for n, options in enumerate(self._options)
            ],
            "lr_ratios": {},
            "undecayed": [],
            "state": state,
        }

    def _step_of(self, trained: Trained) -> int:
        """Some optimizers count in the group, and those that need no count may keep none."""
        step = trained.step or self._saved.optimizer.groups[trained.group].get("step")
        if "exp_avg_sq" in trained.tensors:
            if step is None and trained.step is None:
                raise ValueError(f"{self.folder} has Adam's moments without their count of steps")
            return int(step or 0)
        if self._rule and issubclass(self._rule, AdamRule):
            return 0  # It has not stepped, whatever the engine's counter has been set to.
        model = self._saved.model
        return int(step or model["global_steps"] - model.get("skipped_steps", 0))

    def _in_order(self) -> list[str]:
        """The trained parameters as the model lists them, which DeepSpeed may have shuffled."""
        return [name for name in {**self._module, **self._trained} if name in self._trained]

    def _require_state(self) -> None:
        if self.caveat:
            raise MismatchError(
                f"{self.folder}: {self.caveat}. For those, pass load_optimizer_states=False to "
                "engine.load_checkpoint, or run `sharded-optim export` without --optimizer"
            )

    def _add_what_deepspeed_drops(self, contents: Contents, access: Access) -> None:
        """It takes frozen parameters out of the optimizer's groups, and then empty groups."""
        slots, count = named_slots(access, contents), len(access.plain_options())
        pairs = list(zip(self.manifest["groups"], self._options, strict=True))
        if len(pairs) != count:
            numbers = sorted({slots[name].group for name in self._trained if name in slots})
            filled = [pair for pair in pairs if pair[0]["params"]]
            if len(filled) != len(numbers):
                return  # The groups differ, which the loader reports.
            placed = dict(zip(numbers, filled, strict=True))
            pairs = [placed.get(n, ({"params": [], "options": {}}, {})) for n in range(count)]
        self.manifest["groups"], self._options = [p[0] for p in pairs], [p[1] for p in pairs]
        for name, slot in slots.items():
            if name not in self._trained and not (slot.param.requires_grad and slot.param.numel()):
                self.manifest["groups"][slot.group]["params"].append(name)


def _set_aside_other_saves(saved: Folder) -> None:
    """Leaves only the model's file to be read, if the masters do not belong with it."""
    if saved.is_stage_3:
        if not saved.is_universal:
            mixing.require_one_stage_3_save(saved)
        return
    config = saved.model.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, Mapping) else None
    is_round_robin = isinstance(zero, Mapping) and zero.get(_ROUND_ROBIN)
    if saved.is_universal and saved.model.get("mp_world_size", 1) > 1 and not is_round_robin:
        return  # The converter averages some copies, which then differ from this one.
    if (found := mixing.disagreeing_master(saved)) is None:
        return
    name, file = found
    if saved.is_universal and is_round_robin:
        raise ValueError(
            f"{saved.path} has the wrong values for {name!r}: ds_to_universal.py mixes up the "
            f"parameters of a run with {_ROUND_ROBIN}. Load the folder that it was made from"
        )
    saved.optimizer = SavedOptimizer()
    saved.lack = (
        f"{file} has other values for {name!r} than the model's file, as when a later save to the "
        "same tag was interrupted"
    )
