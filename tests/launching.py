"""Runs commands as a user would, on loopback and under a timeout."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"
LOOPBACK_CPU = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "CUDA_VISIBLE_DEVICES": ""}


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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
