"""The `deepspeed` package and command that `sharded-optim run` puts before any real ones.

`path/` holds what Python and the shell find. `names.py` lists every name, and `importer.py` makes
modules of that list.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path

PATH = Path(__file__).with_name("path")
VERSION = "0.20.4"  # The DeepSpeed whose interface this follows. The metadata in `path/` says so.


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of `env` in which `deepspeed` is the stand-in."""
    changed = {**env, "SHARDED_OPTIM_PYTHON": sys.executable}
    for name, folder, default in (("PYTHONPATH", PATH, ""), ("PATH", PATH / "bin", os.defpath)):
        others = env.get(name) or default
        if others.split(os.pathsep)[0] != str(folder):
            changed[name] = f"{folder}{os.pathsep}{others}" if others else str(folder)
    return changed


def is_active() -> bool:
    """Whether `import deepspeed` gives the stand-in in this process."""
    spec = importlib.util.find_spec("deepspeed")
    return spec is not None and spec.origin == str(PATH / "deepspeed.py")
