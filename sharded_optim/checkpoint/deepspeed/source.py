"""Describes a DeepSpeed folder with a manifest of ours, so that it loads as ours do."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from operator import mul
from pathlib import Path
from typing import Any

import torch

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.deepspeed import engine_state, interrupted_saves
from sharded_optim.checkpoint.deepspeed.folder import MASTER, Folder, OptimizerOnDisk, Trained
from sharded_optim.checkpoint.deepspeed.partitions import Scattered, whole
from sharded_optim.checkpoint.deepspeed.unpickling import TensorOnDisk, needs_code, restored
from sharded_optim.checkpoint.manifest import MismatchError, state_key, weight_key
from sharded_optim.checkpoint.source import Chunk, Source
from sharded_optim.layout.regions import Run
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import pieces

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_ROUND_ROBIN = "round_robin_gradients"


def _plain(name: str) -> str:
    """torch.compile and activation checkpointing add a part to the names of what they wrap."""
    return _WRAPPERS.sub("", name)


class DeepSpeedSource(Source):
    """The fp32 masters are shown as the weights. A load derives 16-bit weights from them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, {})
        self._saved = saved = Folder(path)
        _set_aside_other_saves(saved)
        self._trained = {_plain(name): its for name, its in saved.optimizer.trained.items()}
        self._module = {_plain(k): v for k, v in (saved.model.get("module") or {}).items()}
        self._loose = {k: v for k, v in self._module.items() if not isinstance(v, TensorOnDisk)}
        self._rule, self._options = engine_state.rule_of(saved), engine_state.group_options(saved)
        kind = "universal" if saved.is_universal else "ZeRO-3" if saved.is_stage_3 else "ZeRO"
        self.format = f"{kind} format of DeepSpeed {saved.model.get('ds_version')}"
        if lack := saved.lack or engine_state.why_unreadable(saved):
            self.caveat = f"only its weights can be read, because {lack}"
        self._tensors: dict[str, Scattered] = {}
        self.manifest = self._describe_weights() | self._describe_optimizer()
        self.manifest |= {
            "world_size": saved.world_size,
            "tensors": {
                key: {"dtype": manifest.dtype_name(its.dtype), "shape": its.shape, "chunks": []}
                for key, its in self._tensors.items()
            },
            "files": {name: {"bytes": its.nbytes} for name, its in saved.archives.items()},
        }
        self.has_checksums = all(its.has_checksums for its in saved.archives.values())
        index = [(name, its.nbytes, its.records) for name, its in saved.archives.items()]
        self.manifest["sha256"] = hashlib.sha256(repr(index).encode()).hexdigest()

    def verify(self, rank: int = 0, world: int = 1) -> None:
        for archive in list(self._saved.archives.values())[rank::world]:
            archive.verify()

    def complete_groups(self, slots: Mapping[str, Slot], count: int) -> None:
        """DeepSpeed takes frozen parameters out of an optimizer's groups, and then empty groups."""
        self._require_state()
        (record,) = self.manifest["optimizers"]
        pairs = list(zip(record["groups"], self._options, strict=True))
        if len(pairs) != count:
            numbers = sorted({slots[name].group for name in self._trained if name in slots})
            filled = [pair for pair in pairs if pair[0]["params"]]
            if len(filled) != len(numbers):
                return  # The groups differ, which the loader reports.
            placed = dict(zip(numbers, filled, strict=True))
            pairs = [placed.get(n, ({"params": [], "options": {}}, {})) for n in range(count)]
        record["groups"], self._options = [p[0] for p in pairs], [p[1] for p in pairs]
        for name, slot in slots.items():
            if name not in self._trained and not (slot.param.requires_grad and slot.param.numel()):
                record["groups"][slot.group]["params"].append(name)

    def unpacked(self, key: str) -> Any:
        if key == "model":
            # An entry is whole or missing, and the loader refuses a model that needs a missing one.
            entries = restored(self._loose, "the model's state dict")
            return {name: entry for name, entry in entries.items() if not needs_code(entry)}
        kind, _, rank = key.partition("/")
        return engine_state.extra(self._saved, int(rank)) if kind == "extra" else None

    def group_options(self, number: int) -> list[dict[str, Any]]:
        self._require_state()
        return self._options

    def _chunks(self, key: str) -> Iterator[Chunk]:
        dtype, shape, strides, stretches = self._tensors[key]
        for on_disk, first, stop, shift in stretches():
            name = str(on_disk.storage.path.relative_to(self.folder))
            for begin, end in pieces(stop - first):
                run = Run.row_major(shape, first + begin, first + end)
                for corner, values in run.regions(torch.empty(end - begin, device="meta")):
                    skipped = shift + sum(map(mul, corner, strides))
                    at = on_disk.position + skipped * dtype.itemsize
                    yield Chunk(corner, values.shape, name, at, strides)

    def _describe_weights(self) -> manifest.Manifest:
        saved, aliases = self._saved, dict[str, str]()
        known = {name: its.tensors[MASTER] for name, its in self._trained.items()}
        in_module = {k: v for k, v in self._module.items() if isinstance(v, TensorOnDisk)}
        if saved.is_stage_3:
            # Its state dict has empty tensors in the place of parameters.
            known |= {_plain(name): tensor for name, tensor in saved.frozen()}
            ties = {_plain(k): _plain(v) for k, v in (saved.model["shared_params"] or {}).items()}
            aliases = {alias: first for alias, first in ties.items() if first in known}
            buffers = set(map(_plain, saved.model["buffer_names"]))
            in_module = {
                name: on_disk
                for name, on_disk in in_module.items()
                if name in buffers or (on_disk.span and name not in ties and name not in known)
            }
        firsts: dict[TensorOnDisk, str] = {}
        for name, on_disk in in_module.items():
            if on_disk.span and firsts.setdefault(on_disk, name) != name:
                aliases[name] = firsts[on_disk]
            else:
                known.setdefault(name, whole(on_disk))
        names = [name for name in {**self._module, **known} if name in known]
        self._tensors |= {weight_key(name): known[name] for name in names}
        return {"weights": names, "aliases": aliases}

    def _describe_optimizer(self) -> manifest.Manifest:
        state: dict[str, manifest.StateRecord] = {}
        trained_by_rule = self._trained if self._rule else {}
        for name, trained in trained_by_rule.items():
            moments = {key: its for key, its in trained.tensors.items() if key != MASTER}
            self._tensors |= {state_key(name, key): its for key, its in moments.items()}
            formats = dict.fromkeys(moments, "fp32")
            state[name] = {"step": self._step_of(trained), "formats": formats, "blocks": None}
        defaults = engine_state.adams_defaults(self._saved) if self._rule is AdamRule else {}
        rule = self._rule.name if self._rule else "none"
        # As the model lists them, since DeepSpeed may have shuffled them.
        in_order = [name for name in {**self._module, **self._trained} if name in self._trained]
        record: manifest.OptimizerRecord = {
            "rule": rule,
            "optimizer": rule,
            "skipped_steps": self._saved.model.get("skipped_steps", 0),
            "options": {},
            "groups": [
                {
                    "params": [name for name in in_order if self._trained[name].group == n],
                    "options": defaults | options,
                }
                for n, options in enumerate(self._options)
            ],
            "lr_ratios": {},
            "undecayed": [],
            "state": list(state),
        }
        return {"optimizers": [record], "state": state}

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

    def _require_state(self) -> None:
        if self.caveat:
            raise MismatchError(
                f"{self.folder}: {self.caveat}. For those, pass load_optimizer_states=False to "
                'engine.load_checkpoint or only="model" to so.load, or run `sharded-optim export` '
                "without --optimizer"
            )


def _set_aside_other_saves(saved: Folder) -> None:
    """Leaves only the model's file to be read, if the masters do not belong with it."""
    if saved.is_stage_3:
        if not saved.is_universal:
            interrupted_saves.require_one_stage_3_save(saved)
        return
    config = saved.model.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, Mapping) else None
    is_round_robin = isinstance(zero, Mapping) and zero.get(_ROUND_ROBIN)
    if saved.is_universal and saved.model.get("mp_world_size", 1) > 1 and not is_round_robin:
        return  # The converter averages some copies, which then differ from this one.
    if (found := interrupted_saves.disagreeing_master(saved)) is None:
        return
    name, file = found
    if saved.is_universal and is_round_robin:
        raise ValueError(
            f"{saved.path} has the wrong values for {name!r}: ds_to_universal.py mixes up the "
            f"parameters of a run with {_ROUND_ROBIN}. Load the folder that it was made from"
        )
    saved.optimizer = OptimizerOnDisk()
    saved.lack = (
        f"{file} has other values for {name!r} than the model's file, as when a later save to the "
        "same tag was interrupted"
    )
