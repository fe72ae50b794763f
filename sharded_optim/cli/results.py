"""Writes a model's folder whole, and keeps a finished one from being overwritten."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharded_optim.cli.errors import UsageError

MODEL_FILES = "config.json", "model.safetensors"
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
_SHARDS = "model-*-of-*.safetensors", "model.safetensors.index.json"


def require_none_of(names: tuple[str, ...], folder: Path, remedy: str) -> None:
    for name in names:
        if os.path.isfile(folder / name):
            raise UsageError(
                f"{folder} has the {name} of a finished model, which is not overwritten: {remedy}"
            )


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `folder` once all of them are written."""
    draft = folder / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        names = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
        if (folder / "README.md").exists():  # PEFT writes one, and this may be the user's own.
            names.discard(Path("README.md"))
        # Those that mark a finished model come last.
        for name in sorted(names, key=lambda name: str(name) in MODEL_FILES + ADAPTER_FILES):
            (folder / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(folder / name)
        # A run that goes on in another dtype may divide its weights among other files.
        for pattern in (MODEL_FILES[1], *_SHARDS):
            for path in folder.glob(pattern):
                if Path(MODEL_FILES[0]) in names and Path(path.name) not in names:
                    path.unlink()
    finally:
        shutil.rmtree(draft, ignore_errors=True)
