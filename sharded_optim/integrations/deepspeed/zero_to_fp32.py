"""The command and functions of DeepSpeed's `zero_to_fp32.py`, for our checkpoints and its own."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from sharded_optim.checkpoint.atomic import replacing
from sharded_optim.checkpoint.export import fp32_weights, write_safetensors, write_state_dict
from sharded_optim.checkpoint.loader import open_source
from sharded_optim.sharding.communicator import Communicator

Folder = str | os.PathLike[str]

_SCRIPT = f'''#!/usr/bin/env python
"""Writes this checkpoint's fp32 weights, as in: python zero_to_fp32.py . output_folder"""

from {__name__} import main

main()
'''


def write_script(root: Path, comm: Communicator) -> None:
    """Collective. Puts `zero_to_fp32.py` beside the tags, where DeepSpeed's users look for it."""
    with comm.failing_together(OSError):
        if comm.rank == 0:
            with replacing(root / "zero_to_fp32.py") as draft:
                draft.write_text(_SCRIPT)
                draft.chmod(draft.stat().st_mode | 0o100)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """Returns the masters. They are mapped from a temporary file, whatever `lazy_mode` says."""
    _refuse_exclusion(exclude_frozen_parameters)
    with tempfile.TemporaryDirectory() as scratch:
        return load_file(_write_masters(checkpoint_dir, tag, scratch))


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """Moves the model to the CPU, and loads those of its weights that the checkpoint has."""
    weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(weights, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: str | None = None,
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes one file of any size: `pytorch_model.bin`, or else `model.safetensors`."""
    _refuse_exclusion(exclude_frozen_parameters)
    if safe_serialization:
        _write_masters(checkpoint_dir, tag, output_dir)
        return
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_dir) as scratch:  # /tmp may be too small.
        weights = load_file(_write_masters(checkpoint_dir, tag, scratch))
        write_state_dict(Path(output_dir, "pytorch_model.bin"), weights)


def _refuse_exclusion(is_asked_for: bool) -> None:
    if is_asked_for:
        raise ValueError(
            "a checkpoint does not tell frozen parameters from buffers, so pass "
            "exclude_frozen_parameters to save_checkpoint instead"
        )


def _write_masters(checkpoint_dir: Folder, tag: str | None, output_dir: Folder) -> Path:
    """Returns the safetensors file that it has written."""
    path = Path(output_dir, "model.safetensors")
    with open_source(Path(checkpoint_dir, tag or ""), Communicator()) as source:
        source.verify()
        write_safetensors(fp32_weights(source), path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a checkpoint's fp32 weights.")
    parser.add_argument("checkpoint_dir", help="the folder that has the file 'latest'")
    parser.add_argument("output_dir", help="the folder for pytorch_model.bin")
    parser.add_argument("-t", "--tag", help="default: the latest")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="is refused")
    parser.add_argument("--max_shard_size", help="has no effect: there is one file")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
