"""`sharded-optim inspect` and `sharded-optim export`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from pathlib import Path

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.export import (
    fp32_weights,
    torch_groups,
    write_adamw_state,
    write_safetensors,
)
from sharded_optim.checkpoint.loader import open_source
from sharded_optim.checkpoint.source import Source
from sharded_optim.cli.errors import UsageError, as_usage_errors, require_packages, warn
from sharded_optim.cli.resuming import FOLDER, complete_checkpoints, progress_in
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.sharding.communicator import Communicator


def run(flags: Namespace) -> None:
    with (
        as_usage_errors(OSError, ValueError),
        open_source(_find(flags.path), Communicator()) as source,
    ):
        source.verify()
        if source.caveat:
            warn(f"{source.folder}: {source.caveat}")
        if flags.command == "inspect":
            _summarize(source)
        else:
            _export(source, flags)


def _find(path: Path) -> Path:
    """The output folder of `train` stands for its newest checkpoint."""
    within = complete_checkpoints(path / FOLDER) + complete_checkpoints(path)
    return path if (path / manifest.NAME).exists() or not within else within[-1]


def _summarize(source: Source) -> None:
    saved = source.manifest
    names, optimizers = saved["weights"], saved["optimizers"]
    dtypes = Counter(
        source.scheme(name) or manifest.dtype_name(source.dtype(manifest.weight_key(name)))
        for name in names
    )
    size = sum(file["bytes"] for file in saved["files"].values())
    rows = [
        ("checkpoint", f"{source.folder}, {source.format}"),
        ("ranks", saved["world_size"]),
        (
            "weights",
            f"{sum(source.weight_shape(name).numel() for name in names):,} elements in "
            + ", ".join(f"{count} {dtype} tensors" for dtype, count in dtypes.items()),
        ),
    ]
    if not source.caveat:
        for number, optimizer in enumerate(optimizers):
            label = "optimizer" if len(optimizers) == 1 else f"optimizer {number}"
            rows += _optimizer_rows(label, optimizer, saved)
    checked = "all checksums verified" if source.has_checksums else "saved without checksums"
    rows.append(("files", f"{len(saved['files'])}, {size:,} bytes, {checked}"))
    print("\n".join(f"{name:<11} {value}" for name, value in rows))


def _optimizer_rows(
    label: str, optimizer: manifest.OptimizerRecord, saved: manifest.Manifest
) -> list[tuple[str, str]]:
    entries = [saved["state"][name] for name in optimizer["state"]]
    steps = sorted({entry["step"] for entry in entries}) or [0]
    formats = sorted(
        {f"{field} {kind}" for entry in entries for field, kind in entry["formats"].items()}
    )
    lagging = f" (for some tensors {steps[0]})" if len(steps) > 1 else ""
    return [
        (label, f"{optimizer['optimizer']} with {len(optimizer['groups'])} group(s)"),
        ("step", f"{steps[-1]}{lagging}, with {optimizer['skipped_steps']} skipped"),
        ("state", f"for {len(entries)} tensors: {', '.join(formats) or 'none yet'}"),
    ]


def _export(source: Source, flags: Namespace) -> None:
    is_folder, optimizer = flags.out.suffix != ".safetensors", flags.optimizer
    out = flags.out / "model.safetensors" if is_folder else flags.out
    progress = progress_in(source) if is_folder else None
    if flags.model and not progress:
        raise UsageError("--model is for a checkpoint of train that is exported to a folder")
    if flags.merge and not (progress and progress["adapter"]):
        raise UsageError("--merge is for an adapter of train's that is exported to a folder")
    optimizers = source.manifest["optimizers"]
    if optimizer is not None and not optimizers:
        raise UsageError(f"{source.folder} holds no optimizer: leave out --optimizer")
    paths = {} if optimizer is None else _state_paths(optimizers, optimizer)
    # A refusal comes before anything is written.
    groups = {number: torch_groups(source, number) for number in paths}
    taken = [out, *(source.folder / name for name in (manifest.NAME, *source.manifest["files"]))]
    for path in paths.values():
        if path.resolve() in map(Path.resolve, taken):
            raise UsageError(f"--optimizer would overwrite {path}")
    weights = fp32_weights(source, flags.ema)
    if progress:
        require_packages("transformers", *(["peft"] if progress["adapter"] else []))
        from sharded_optim.cli import exporting

        exporting.write_folder(progress, weights, flags.out, flags.model, flags.merge)
    else:
        write_safetensors(weights, out)
    print(f"{'averaged ' if flags.ema else ''}fp32 weights: {flags.out if progress else out}")
    if not paths:
        return
    for number, saved in enumerate(optimizers):
        if number not in paths:
            warn(f"optimizer {number} is left out: AdamW cannot use the state of {saved['rule']}")
            continue
        write_adamw_state(source, groups[number], paths[number])
        print(f"torch.optim.AdamW state dict: {paths[number]}")
        if len(groups[number]) > len(saved["groups"]):
            print(
                f"It has {len(groups[number])} groups, which stand for decay_filter and lr_ratio: "
                "build the optimizer from their param_names"
            )


def _state_paths(optimizers: list[manifest.OptimizerRecord], path: Path) -> dict[int, Path]:
    """Each Adam among several optimizers gets a numbered file. With none, the first is refused."""
    adams = [number for number, saved in enumerate(optimizers) if saved["rule"] == AdamRule.name]
    if len(optimizers) == 1 or not adams:
        return {0: path}
    return {number: path.with_stem(f"{path.stem}-{number}") for number in adams}
