"""Finds the files of one tag's folder, and the tensors in them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sharded_optim.checkpoint.deepspeed.archive import Archive
from sharded_optim.checkpoint.deepspeed.partitions import (
    Scattered,
    from_flat_partitions,
    from_stage_3_shards,
    whole,
)
from sharded_optim.checkpoint.deepspeed.unpickling import TensorOnDisk
from sharded_optim.layout.buckets import ceil_div

MASTER = "fp32"  # The name of its file in the universal form.
_MODEL_FILE = "mp_rank_00_model_states.pt"
_OF_A_SPLIT_MODEL = re.compile(r"layer_|expp_rank_|.*mp_rank_(?!00_)")

Shapes = Mapping[str, torch.Size]


@dataclass
class Trained:
    """A parameter of the optimizer, with its master and the tensors of its state by their keys."""

    group: int
    tensors: dict[str, Scattered]
    step: Any = None


@dataclass
class OptimizerOnDisk:
    trained: dict[str, Trained] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    state_keys: set[str] = field(default_factory=set)
    scaler: Any = None


def is_deepspeeds(path: Path) -> bool:
    return any(path.glob("*mp_rank_*_states.pt")) or (path / "zero/optimizer_state.pt").is_file()


class Folder:
    """Building one reads every file's index, so it finds what is missing or cut short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.archives: dict[str, Archive] = {}
        self.is_universal = (path / "zero").is_dir()
        self.is_stage_3 = any(path.glob("zero_pp_rank_*_model_states.pt"))
        self.model: dict[str, Any] = self.model_of(0)
        self.world_size: int = self.model["dp_world_size"]
        self.optimizer = OptimizerOnDisk()
        self.lack: str | None = None  # Why it has only weights to give.
        if not self.is_universal:
            self._require_unsplit()
            if self.is_stage_3 and (path / _MODEL_FILE).exists():
                raise ValueError(
                    f"{path} holds saves of two stages: remove the older of {_MODEL_FILE} and "
                    f"zero_pp_rank_*_{_MODEL_FILE}"
                )
        if self.is_stage_3:
            for rank in range(1, self.world_size):
                for repeated in ("module", "param_shapes", "ds_config"):
                    self.model_of(rank).pop(repeated, None)
        if not self.model.get("param_shapes"):
            self.lack = "it was saved without ZeRO, at stage 0"
        elif self.is_universal:
            self.optimizer = self._read_universal()
        elif self.is_stage_3 or any(path.glob("*_optim_states.pt")):
            self.optimizer = self._read_shards()
        else:
            self.lack = f"{path / self._shard_names(1)[0]} is missing, as are all other shards"

    def model_of(self, rank: int) -> dict[str, Any]:
        """Below stage 3, only rank 0 writes the model's file."""
        return self._open(f"zero_pp_rank_{rank}_{_MODEL_FILE}" if self.is_stage_3 else _MODEL_FILE)

    def frozen(self) -> Iterator[tuple[str, Scattered]]:
        """Lists the parameters of a stage-3 checkpoint that are in no optimizer."""
        for name, shape in (self.model.get("frozen_param_shapes") or {}).items():
            models = map(self.model_of, range(self.world_size))
            flats = [model["frozen_param_fragments"][name] for model in models]
            if flats[0].shape == shape:  # DeepSpeed leaves some whole.
                yield name, whole(flats[0])
            else:
                _require_room(flats, ceil_div(shape.numel(), len(flats)), each=True)
                yield name, from_stage_3_shards(flats, 0, shape)

    def _open(self, name: str) -> Any:
        if name not in self.archives:
            self.archives[name] = Archive(self.path / name)
        return self.archives[name].content

    def _shard_names(self, count: int) -> list[str]:
        """A save in bf16 has file names of its own, so it leaves those of another type there."""
        config = self.model.get("ds_config")
        blocks = map(config.get, ("bf16", "bfloat16")) if isinstance(config, dict) else []
        is_bf16 = any(isinstance(block, dict) and block.get("enabled") for block in blocks)
        prefixes = ("bf16_", "") if is_bf16 else ("", "bf16_")
        found = (x for x in prefixes if any(self.path.glob(f"{x}zero_pp_rank_*_optim_states.pt")))
        prefix = next(found, prefixes[0])
        return [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(count)]

    def _require_unsplit(self) -> None:
        # Sequence parallelism counts in mp_world_size, though its ranks have the whole model.
        degrees = self.model.get("checkpoint_parallel_dimensions")
        parts = max(degrees.values()) if degrees else self.model.get("mp_world_size", 1)
        names = (file.name for file in self.path.glob("*_states.pt"))
        if parts > 1 or self.model.get("num_experts") or any(map(_OF_A_SPLIT_MODEL.match, names)):
            raise ValueError(
                f"{self.path} is of a tensor-parallel, pipeline or expert-parallel run: convert it "
                "with DeepSpeed's ds_to_universal.py, and load the folder that this writes, by its "
                "tag or by putting that into the file 'latest'"
            )

    def _read_shards(self) -> OptimizerOnDisk:
        first = self._open(self._shard_names(1)[0])["optimizer_state_dict"]
        count = first["partition_count"]
        names = self._shard_names(max(count) if type(count) is list else count)
        shards = [self._open(name)["optimizer_state_dict"] for name in names]
        for name, shard in zip(names, shards, strict=True):
            if shard["partition_count"] != count:
                raise ValueError(f"{self.path / name} was saved by another number of ranks")
        groups = _groups_of(first)
        optimizer = OptimizerOnDisk({}, groups, set(), first.get("loss_scaler"))
        paddings = first.get("param_alignment_paddings")
        for number, shapes in enumerate(self.model["param_shapes"]):
            states = [_state_of(shard, number) for shard in shards]
            group = self._group_of(number, groups)
            steps = [
                _step(state.get("step", _groups_of(shard)[group].get("step")))
                for state, shard in zip(states, shards, strict=True)
            ]
            for name, step in zip(names, steps, strict=True):
                if step != steps[0]:
                    raise ValueError(
                        f"{self.path / name} is of step {step}, and {names[0]} of step {steps[0]}: "
                        "a later save to the same tag was interrupted"
                    )
            masters = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
            flats = {MASTER: [shard[masters][number] for shard in shards]}
            flats |= {key: [state[key] for state in states] for key in _vectors(states[0])}
            optimizer.state_keys.update(states[0])
            step = first.get("base_optimizer_state_step") if steps[0] is None else steps[0]
            gaps = paddings[number] if paddings else [0] * len(shapes)
            for name, tensors in self._cut(flats, shapes, gaps):
                optimizer.trained[name] = Trained(group, tensors, step)
        return optimizer

    def _cut(
        self, flats: Mapping[str, Sequence[TensorOnDisk]], shapes: Shapes, gaps: Sequence[int]
    ) -> Iterator[tuple[str, dict[str, Scattered]]]:
        """The order of `shapes` is that of the flat buffer.

        The shards' `param_slice_mappings` are not used: round_robin_gradients makes them wrong.
        """
        locate, offset = from_stage_3_shards if self.is_stage_3 else from_flat_partitions, 0
        ranks = len(flats[MASTER]) if self.is_stage_3 else 1
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, {key: locate(its, offset, shape) for key, its in flats.items()}
            offset += ceil_div(shape.numel(), ranks) + gap
        for its in flats.values():
            _require_room(its, offset, each=self.is_stage_3)

    def _read_universal(self) -> OptimizerOnDisk:
        common = self._open("zero/optimizer_state.pt")
        groups = common["param_groups"]
        optimizer = OptimizerOnDisk({}, groups, set(), common.get("loss_scaler"))
        # Each stage of a pipeline lists its own parameters.
        others = [] if self.is_stage_3 else sorted(self.path.glob("mp_rank_*_model_states.pt"))
        models = [self.model, *(self._open(file.name) for file in others)]
        members = {
            name: (number, shape)
            for model in models
            for number, shapes in enumerate(model["param_shapes"])
            for name, shape in shapes.items()
        }
        keys = MASTER, "exp_avg", "exp_avg_sq"
        optimizer.state_keys.update(keys[1:])
        for name, (number, shape) in members.items():
            if "/" in name:
                raise ValueError(f"{self.path} has a parameter that is named like a path: {name!r}")
            tensors = {key: self._merged(f"zero/{name}/{key}.pt", shape) for key in keys}
            group = self._group_of(number, groups)
            if self.is_stage_3:
                step = _state_of(common, number).get("step")
            elif groups[group].get("step") and not (self.path / f"zero/{name}/step.pt").exists():
                step = None  # Some optimizers count in the group.
            else:
                step = self._open(f"zero/{name}/step.pt")
            optimizer.trained[name] = Trained(group, tensors, _step(step))
        return optimizer

    def _merged(self, name: str, shape: torch.Size) -> Scattered:
        """It is flat if it came from stage 3, and larger than `shape` if the model was split."""
        content = self._open(name)
        on_disk = content["param"] if isinstance(content, dict) else content
        is_flat = on_disk.shape == (shape.numel(),) and on_disk.span == shape.numel()
        return from_flat_partitions([on_disk], 0, shape) if is_flat else whole(on_disk)

    def _group_of(self, buffer: int, groups: Sequence[Mapping[str, Any]]) -> int:
        """Stage 3 may cut a group into several flat buffers."""
        if not self.is_stage_3:
            return buffer
        return next(number for number, group in enumerate(groups) if buffer in group["params"])


def _base_state(shard: Mapping[str, Any]) -> Any:
    """The optimizer's state dict or, under elastic_checkpoint, just a list of its entries."""
    return shard["optimizer_state_dict" if "fp32_flat_groups" in shard else "base_optimizer_state"]


def _groups_of(shard: Mapping[str, Any]) -> list[dict[str, Any]]:
    base = _base_state(shard)
    return [{} for _ in base] if isinstance(base, list) else base["param_groups"]


def _state_of(shard: Mapping[str, Any], buffer: int) -> dict[str, Any]:
    base = _base_state(shard)
    return base[buffer] if isinstance(base, list) else base["state"].get(buffer, {})


def _vectors(state: Mapping[str, Any]) -> list[str]:
    return [k for k, v in state.items() if isinstance(v, TensorOnDisk) and v.shape and k != "step"]


def _step(value: Any) -> int | None:
    if value is None:
        return None
    return int(value.read() if isinstance(value, TensorOnDisk) else value)


def _require_room(flats: Sequence[TensorOnDisk], needed: int, each: bool) -> None:
    """`needed` is the length of `each` of the partitions, or else the least of all together."""
    for flat in flats:
        if flat.dtype != flats[0].dtype or flat.shape != (flat.span,):
            raise ValueError(f"{flat.storage.path} holds a partition of another kind than the rest")
    shortest = min(flats, key=lambda flat: flat.span)
    spans = [flat.span for flat in flats]
    if set(spans) != {needed} if each else sum(spans) < needed:
        raise ValueError(
            f"{shortest.storage.path} does not hold its share of the tensors: it is of another "
            "run, or DeepSpeed kept them on NVMe, in files that cannot be read here"
        )
