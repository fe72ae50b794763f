"""Checks the version of another library before we rely on it.

Only a library that the run uses is checked, so an old one that is merely installed does no harm.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import nn


class Supported(NamedTuple):
    versions: str
    extra: str  # One of ours that installs it.


LIBRARIES = {
    "transformers": Supported(">=5.8", "transformers"),
    "accelerate": Supported(">=1.11", "accelerate"),
    "trl": Supported(">=1.20", "trl"),
    "peft": Supported(">=0.18", "train"),
    "datasets": Supported(">=5.2", "train"),
    "lightning": Supported(">=2.6", "lightning"),
    "deepspeed": Supported(">=0.20,<0.21", "deepspeed"),
}


def objection_to(name: str) -> str | None:
    """Says why the library cannot be used, and what to install. None if it can."""
    versions, extra = LIBRARIES[name]
    if importlib.util.find_spec(name) is None:
        return f"this needs {name}, which is not installed: install this package's {extra!r} extra"
    found = _version_of(name)
    # A pre-release counts as its release.
    if Version(found).base_version in SpecifierSet(versions):
        return None
    return f"{name} {found} is installed, and is not supported: pip install '{name}{versions}'"


def require(*names: str) -> None:
    """Raises `ImportError` for the first library that is missing or of an unsupported version."""
    for name in names:
        if objection := objection_to(name):
            raise ImportError(objection, name=name)


def require_makers_of(model: nn.Module) -> None:
    """Checks Transformers and PEFT, if the model has layers of theirs."""
    kinds = {type(module) for module in model.modules()}
    makers = {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}
    require(*sorted(makers & {"transformers", "peft"}))


def _version_of(name: str) -> str:
    """It avoids the import, which is slow, and which an old version may not survive."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # A source tree on the path.
        return importlib.import_module(name).__version__
