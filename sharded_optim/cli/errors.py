"""Mistakes that the user can put right."""

import sys

USAGE_STATUS = 2


class UsageError(Exception):
    """Reported as one line, with no traceback."""


def warn(message: str) -> None:
    print(f"sharded-optim: warning: {message}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
