"""Mistakes that the user can put right."""


class UsageError(Exception):
    """Reported as one line, with no traceback."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
