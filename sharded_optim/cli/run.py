"""`sharded-optim run`: becomes another command, for which `deepspeed` is our stand-in."""

from __future__ import annotations

import os
import shutil
import signal
import sys

from sharded_optim.cli.errors import UsageError
from sharded_optim.integrations.deepspeed import stand_in


def run(words: list[str]) -> int:
    """Returns only if the command cannot start, with the status that a shell would give."""
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise UsageError("run needs a command, as in: sharded-optim run deepspeed train.py")
    env = stand_in.environment(os.environ)
    if shutil.which(command[0], os.F_OK, env["PATH"]):
        print("sharded-optim: standing in for the deepspeed package and command", file=sys.stderr)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        advice = ": put python before a script" if command[0].endswith(".py") else ""
        print(
            f"sharded-optim: error: cannot run {command[0]}: {error.strerror}{advice}",
            file=sys.stderr,
        )
        return 127 if isinstance(error, FileNotFoundError) else 126
