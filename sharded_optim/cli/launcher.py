"""torchrun, as `--nproc` runs it: a rank's one-line error gets no report added to it."""

from __future__ import annotations

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from sharded_optim.cli.errors import USAGE_STATUS

_ROUTINE = (f"failed (exitcode: {USAGE_STATUS})", "closing signal")


def main() -> int:
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    logger.addFilter(lambda record: not any(words in record.getMessage() for words in _ROUTINE))
    try:
        run.main()
    except ChildFailedError as error:
        if all(failure.exitcode != USAGE_STATUS for failure in error.failures.values()):
            raise
        return USAGE_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(main())
