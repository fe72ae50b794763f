"""Mistakes that the user can put right."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sharded_optim import versions

USAGE_STATUS = 2


class UsageError(Exception):
    """Reported as one line, with no traceback."""


def warn(message: str) -> None:
    print(f"sharded-optim: warning: {message}", file=sys.stderr)


def require_packages(*packages: str, extra: str = "train") -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise UsageError(
                f"this command needs {package}: install this package's {extra!r} extra"
            )
        if package in versions.LIBRARIES and (objection := versions.objection_to(package)):
            raise UsageError(objection)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def as_usage_errors(*kinds: type[Exception], prefix: str = "") -> Iterator[None]:
    """Reports these kinds of error by their first line."""
    try:
        yield
    except kinds as error:
        raise UsageError(prefix + first_line(error)) from error


@contextmanager
def trying_to(action: str, advice: str = "") -> Iterator[None]:
    """Reports any failure of a read or a write. `action` names the file."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The hub's client and each format's library have their own kinds.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"cannot {action}: {reason}{advice}") from error
