"""Runs commands as a user would, on loopback and under a timeout."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"
LOOPBACK_CPU = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "CUDA_VISIBLE_DEVICES": ""}
_reserved = []


def start(command, cwd=None, **env):
    return subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **LOOPBACK_CPU, "PATH": PATH, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=400)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    assert process.returncode == code, err
    return out, err


def stand_ins(folder, **scripts):
    """A PATH on which these come first."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{PATH}"


@contextmanager
def braked(folder, step):
    """Yields the environment in which `train` crawls after that step, until the block ends.

    A signal sent meanwhile cannot come too late, however fast the run or slow the test.
    """
    folder.mkdir(exist_ok=True)
    (folder / "brake").write_text(str(step))
    paths = filter(None, [str(ROOT / "tests/braking"), os.environ.get("PYTHONPATH")])
    try:
        yield {"PYTHONPATH": os.pathsep.join(paths)}
    finally:
        (folder / "brake").unlink()


def wait_for_step(job, folder, step):
    log = folder / "metrics.jsonl"
    while not log.exists() or log.read_text().count("\n") < step:
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.02)


def free_port():
    """It stays bound, so the kernel gives it to nobody else. A server can still listen on it."""
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
