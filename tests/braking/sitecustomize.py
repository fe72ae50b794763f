"""On PYTHONPATH, it makes `train` crawl from the step that the file `brake` in its output names."""

import contextlib
import sys
import time
from pathlib import Path


def wait_before_logging(event, args):
    if event == "open" and str(args[0]).endswith("metrics.jsonl") and args[1] == "a":
        log, deadline = Path(args[0]), time.monotonic() + 5
        with contextlib.suppress(FileNotFoundError):
            steps = log.read_text().count("\n")
            while steps >= int(log.with_name("brake").read_text()) and time.monotonic() < deadline:
                time.sleep(0.01)


sys.addaudithook(wait_before_logging)
