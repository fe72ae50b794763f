"""`sharded-optim inspect` and `sharded-optim export`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.export import torch_groups, write_adamw_state, write_weights
from sharded_optim.checkpoint.reader import Reader
from sharded_optim.cli.errors import UsageError
from sharded_optim.cli.resuming import FOLDER, complete_checkpoints


def run(flags: Namespace) -> None:
    try:
        reader = Reader(_find(flags.path))
        manifest.verify(reader.folder, reader.manifest, reader.manifest["files"])
        if flags.command == "inspect":
            _summarize(reader)
        else:
            _export(reader, flags.out, flags.optimizer)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from error


def _find(path: Path) -> Path:
    """The output folder of `train` stands for its newest checkpoint."""
    within = complete_checkpoints(path / FOLDER) + complete_checkpoints(path)
    return path if (path / manifest.NAME).exists() or not within else within[-1]


def _summarize(reader: Reader) -> None:
    saved = reader.manifest
    names, entries = saved["weights"], saved["state"].values()
    dtypes = Counter(
        reader.scheme(name) or manifest.dtype_name(reader.dtype(manifest.weight_key(name)))
        for name in names
    )
    steps = sorted({entry["step"] for entry in entries}) or [0]
    formats = sorted(
        {f"{field} {kind}" for entry in entries for field, kind in entry["formats"].items()}
    )
    lagging = f" (for some tensors {steps[0]})" if len(steps) > 1 else ""
    size = sum(file["bytes"] for file in saved["files"].values())
    rows = {
        "checkpoint": f"{reader.folder}, format version {saved['version']}",
        "optimizer": f"{saved['optimizer']} with {len(saved['groups'])} group(s)",
        "ranks": saved["world_size"],
        "step": f"{steps[-1]}{lagging}, with {saved['skipped_steps']} skipped",
        "weights": f"{sum(reader.weight_shape(name).numel() for name in names):,} elements in "
        + ", ".join(f"{count} {dtype} tensors" for dtype, count in dtypes.items()),
        "state": f"for {len(entries)} tensors: {', '.join(formats) or 'none yet'}",
        "files": f"{len(saved['files'])}, {size:,} bytes, all checksums verified",
    }
    print("\n".join(f"{name:<12}{value}" for name, value in rows.items()))


def _export(reader: Reader, out: Path, optimizer: Path | None) -> None:
    out = out if out.suffix == ".safetensors" else out / "model.safetensors"
    if optimizer is not None:
        torch_groups(reader)  # A refusal comes before anything is written.
        taken = [
            out,
            *(reader.folder / name for name in (manifest.NAME, *reader.manifest["files"])),
        ]
        if optimizer.resolve() in map(Path.resolve, taken):
            raise UsageError(f"--optimizer would overwrite {optimizer}")
    write_weights(reader, out)
    print(f"fp32 weights: {out}")
    if optimizer is not None:
        write_adamw_state(reader, optimizer)
        print(f"torch.optim.AdamW state dict: {optimizer}")
        for key, option in (("undecayed", "decay_filter"), ("lr_ratios", "lr_ratio")):
            if count := len(reader.manifest[key]):
                print(
                    f"sharded-optim: warning: torch has no {option}, so {count} "
                    f"tensors get their group's settings. The manifest lists them under {key!r}",
                    file=sys.stderr,
                )
