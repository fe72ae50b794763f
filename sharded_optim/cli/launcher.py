"""torchrun, as `--nproc` runs it: it adds no report to a rank's one-line error, or to a stop."""

from __future__ import annotations

import logging
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from sharded_optim.cli.errors import USAGE_STATUS

_EXPLAINED = USAGE_STATUS, 128 + signal.SIGINT, 128 + signal.SIGTERM
_ROUTINE = (
    *(f"failed (exitcode: {code})" for code in _EXPLAINED),
    "closing signal",
    "death signal",
)


def main() -> int:
    for part in ("multiprocessing", "agent.server"):
        logger = logging.getLogger(f"torch.distributed.elastic.{part}.api")
        logger.addFilter(lambda record: not any(text in record.getMessage() for text in _ROUTINE))
    try:
        run.main()
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        statuses = {failure.exitcode for failure in error.failures.values()}
        if statuses.isdisjoint(_EXPLAINED):
            raise
        return min(statuses.intersection(_EXPLAINED))
    return 0


if __name__ == "__main__":
    sys.exit(main())
