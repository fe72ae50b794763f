"""The checkpoints of a training run."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

from sharded_optim import migrations
from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.loader import open_source
from sharded_optim.checkpoint.source import Source
from sharded_optim.cli.errors import UsageError, as_usage_errors
from sharded_optim.optimizers.access import Access
from sharded_optim.run.loop import Loop
from sharded_optim.sharding.communicator import Communicator

FOLDER = "checkpoints"
_NAME = re.compile(r"step-(\d+)")
# A resumed run does not take these from its checkpoint: they name its files, or fit a machine.
_NOT_KEPT = {
    *("model", "data", "eval_data", "config", "output"),
    *("nproc", "local_rank", "tensor_parallel", "backend", "max_restarts", "timeout", "report_to"),
    *("offload", "offload_fraction", "offload_params", "offload_dir"),
}
# These it takes as defaults, which a config may overrule.
_KEPT_AS_DEFAULTS = {"stage", "bucket_mb", "exp_avg", "exp_avg_sq", "master", "rounding"}
_LENGTHS = {"steps", "epochs"}
_NOT_SAVED = "cannot save a checkpoint, though earlier ones are whole: "


def _by_step(folder: Path) -> dict[int, Path]:
    found = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def complete_checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    return [path for path in _by_step(folder).values() if (path / manifest.NAME).exists()]


def newest_progress(output: Path) -> dict[str, Any] | None:
    """What `train` saved with the newest checkpoint that opens, which needs no model to read."""
    for path in reversed(complete_checkpoints(output / FOLDER)):
        # `Checkpoints.resume` reports damage, whatever kind of error it causes here.
        with suppress(Exception), open_source(path, Communicator()) as checkpoint:
            return progress_in(checkpoint)
    return None


def progress_in(checkpoint: Source) -> dict[str, Any] | None:
    """Returns what `train` saved beside the tensors, or None if another program saved them."""
    # Other libraries' files have other objects, which may not be readable without their code.
    saved = checkpoint.unpacked("extra/0") if type(checkpoint) is Source else None
    return migrations.upgraded_progress(saved, checkpoint.manifest) if is_progress(saved) else None


def keep_settings(flags: Namespace, progress: dict[str, Any] | None) -> None:
    """Gives `flags` the run's earlier ones wherever the command line names none.

    `flags.settings` is then what to save for the next resume. So is `flags.defaults`, which
    holds what the run takes where no flag ever spoke, whatever a later release would choose.
    """
    named = flags.given | _LENGTHS if flags.given & _LENGTHS else flags.given
    earlier = progress["settings"] if progress else {}
    kept = {name: value for name, value in earlier.items() if name not in named}
    flags.settings = kept | {name: getattr(flags, name) for name in sorted(flags.given - _NOT_KEPT)}
    flags.defaults = dict(progress["defaults"]) if progress else {}
    vars(flags).update(kept)
    flags.given = flags.given | (kept.keys() - _KEPT_AS_DEFAULTS)


def is_progress(saved: Any) -> TypeGuard[dict[str, Any]]:
    """Whether `train` saved this `extra`, and not another program."""
    return isinstance(saved, dict) and {"recipe", "origin"} <= saved.keys()


def refusal(output: Path, reason: str) -> UsageError:
    return UsageError(
        f"cannot resume: {reason}. To start anew, remove {output / FOLDER} or use another --output"
    )


class Checkpoints:
    def __init__(self, output: Path, keep: int, loop: Loop) -> None:
        self._folder, self._keep, self._loop = output / FOLDER, keep, loop
        self._ranks = Access(*loop.optimizers).ranks
        self._unfinished: tuple[int, Future[None] | None] | None = None

    def resume(self) -> Any:
        """Loads the newest sound checkpoint. Returns its `extra`, or None if the run is new."""
        paths = self._ranks.gather_objects(complete_checkpoints(self._folder))[0]
        for path in reversed(paths):
            try:
                return self._loop.load(path)
            except (OSError, ValueError) as error:
                if path == paths[0] or isinstance(error, manifest.MismatchError):
                    raise refusal(self._folder.parent, str(error)) from error
                if self._ranks.rank == 0:
                    print(f"sharded-optim: {error}. Trying the checkpoint before", file=sys.stderr)
        return None

    def save(self, step: int, extra: Any, background: bool) -> None:
        self.finish()
        with as_usage_errors(OSError, prefix=_NOT_SAVED):
            path = self._folder / f"step-{step:08}"
            future = self._loop.save(path, extra, background=background)
        self._unfinished = step, future

    def finish(self) -> None:
        """Wait for the last save. Only then are older checkpoints given up."""
        if self._unfinished is None:
            return
        (newest, future), self._unfinished = self._unfinished, None
        if future is not None:
            with as_usage_errors(OSError, prefix=_NOT_SAVED):
                future.result()
        if self._ranks.rank == 0:
            earlier = [path for step, path in _by_step(self._folder).items() if step <= newest]
            kept = [path for path in complete_checkpoints(self._folder) if path in earlier]
            for path in set(earlier).difference(kept[-self._keep :]):
                if not path.is_symlink():  # Someone has put it there to keep it.
                    manifest.remove(path)

    def finish_if_written(self, on_any_rank: Callable[[bool], bool]) -> None:
        """So that a failed write stops the run now, and not at the next save."""
        if self._unfinished is not None:
            future = self._unfinished[1]
            if not on_any_rank(future is not None and not future.done()):
                self.finish()
