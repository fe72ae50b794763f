"""The `deepspeed` command: starts the ranks of this host, or itself on each host by ssh."""

from __future__ import annotations

import argparse
import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import torch

from sharded_optim.integrations.deepspeed import stand_in
from sharded_optim.integrations.deepspeed.stand_in import hosts

ENV_FILE = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
_EXPORTED = ("NCCL", "PYTHON", "MLFLOW", "MV2", "UCX")  # Other hosts get the names that start so.
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 30  # Between asking the ranks of a failed job to end, and killing them.

Process = subprocess.Popen[bytes]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("deepspeed", description="sharded_optim's stand-in launcher.")
    add = parser.add_argument
    add("-H", "--hostfile", type=Path, default=hosts.DEFAULT_HOSTFILE, help="lines: HOST slots=N")
    add("-i", "--include", help="hosts and devices, as in node1@node2:0,1")
    add("-e", "--exclude", help="the same, to leave out")
    add("--num_nodes", type=int, default=-1)
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on each host")
    add("--master_addr", help="default: the first host's address")
    add("--master_port", type=int, default=29500)
    add("--launcher", type=str.lower, default="pdsh", help="pdsh or ssh. Both use ssh")
    add("--ssh_port", type=int)
    add("--venv_script", help="a file that each host's shell reads first")
    add("--force_multi", action="store_true", help="use ssh even for one host")
    add("--no_ssh", action="store_true", help="start only the ranks of --node_rank")
    add("--node_rank", type=int, default=-1)
    add("--module", action="store_true", help="the script is a module, as for python -m")
    add("--no_python", action="store_true", help="the script is a program")
    add("--no_local_rank", action="store_true", help="pass no --local_rank to the script")
    add("--enable_each_rank_log", type=Path, metavar="FOLDER", help="for each rank's output")
    add("--no_ssh_check", "--bind_cores_to_rank", "-q", "--quiet", action="store_true", help="idle")
    add("--log_level", help="idle")
    add("--slots", type=json.loads, help=argparse.SUPPRESS)  # From the launcher that ran ssh.
    add("user_script")
    add("user_args", nargs=argparse.REMAINDER)
    return parser


def main() -> NoReturn:
    parser = _parser()
    flags = parser.parse_args()
    try:
        if flags.launcher not in ("pdsh", "ssh"):
            raise ValueError(
                f"--launcher {flags.launcher} is not supported: leave it out to use ssh, or have "
                "mpirun or srun start `sharded-optim run python SCRIPT` for each rank"
            )
        slots = flags.slots or hosts.chosen_slots(flags)
        if flags.slots or flags.no_ssh or (len(slots) == 1 and not flags.force_multi):
            sys.exit(_run_ranks(flags, slots))
        sys.exit(_run_hosts(flags, slots))
    except (OSError, ValueError, RuntimeError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"deepspeed: error: {error}\n")


def _run_ranks(flags: argparse.Namespace, slots: hosts.Slots) -> int:
    node = flags.node_rank if len(slots) > 1 else 0
    if not 0 <= node < len(slots):
        raise ValueError(f"--no_ssh needs a --node_rank from 0 to {len(slots) - 1}")
    counts, devices = list(map(len, slots.values())), list(slots.values())[node]
    shared = {
        "MASTER_ADDR": flags.master_addr or (next(iter(slots)) if counts[1:] else "127.0.0.1"),
        "MASTER_PORT": flags.master_port,
        "WORLD_SIZE": sum(counts),
        **dict.fromkeys(("LOCAL_SIZE", "LOCAL_WORLD_SIZE"), len(devices)),
        **{"CROSS_RANK": node, "CROSS_SIZE": len(slots)},
    }
    if torch.cuda.is_available():
        shared["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    python = [sys.executable, "-u", "-m"] if flags.module else [sys.executable, "-u"]
    program = [flags.user_script] if flags.no_python else [*python, flags.user_script]

    def start(local_rank: int) -> Process:
        rank = sum(counts[:node]) + local_rank
        own = shared | {"RANK": rank, "LOCAL_RANK": local_rank}
        told = [] if flags.no_local_rank else [f"--local_rank={local_rank}"]
        with ExitStack() as files:
            log = None
            if folder := flags.enable_each_rank_log:
                folder.mkdir(parents=True, exist_ok=True)
                log = files.enter_context((folder / f"rank{rank}.log").open("ab"))
            return subprocess.Popen(
                [*program, *told, *flags.user_args],
                env=stand_in.environment(os.environ) | {k: str(v) for k, v in own.items()},
                stdin=subprocess.DEVNULL if flags.slots else None,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Or a terminal's Ctrl-C would come twice.
            )

    if flags.slots:
        threading.Thread(target=_raise_signals_from_input, daemon=True).start()
    return _supervise(start, len(devices), lambda rank, number: os.killpg(rank.pid, number))


def _run_hosts(flags: argparse.Namespace, slots: hosts.Slots) -> int:
    ssh, names = ["ssh", *(["-p", str(flags.ssh_port)] if flags.ssh_port else [])], list(slots)
    address = flags.master_addr
    if not address:  # The host's name may be known only to ssh.
        answer = subprocess.check_output([*ssh, names[0], "hostname -I"], text=True)
        address = next(iter(answer.split()), names[0])
    setup = f"cd {shlex.quote(os.getcwd())} && "
    if flags.venv_script:
        setup += f". {shlex.quote(flags.venv_script)} && "
    given = sys.argv[1 : len(sys.argv) - len(flags.user_args) - 1]
    command = ["env", *_exports(), sys.executable, "-m", __spec__.name, *given]
    command += [f"--slots={json.dumps(slots)}", f"--master_addr={address}"]

    def start(node: int) -> Process:
        words = [*command, f"--node_rank={node}", flags.user_script, *flags.user_args]
        return subprocess.Popen(
            [*ssh, names[node], f"{setup}exec {shlex.join(words)}"],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def send(host: Process, number: int) -> None:
        """ssh passes no signals on, so their numbers travel as its input."""
        assert host.stdin is not None
        if number == signal.SIGKILL:
            host.kill()
        else:
            host.stdin.write(b"%d\n" % number)

    return _supervise(start, len(names), send)


def _exports() -> list[str]:
    """Returns NAME=value for each variable that the other hosts get."""
    env = {name: value for name, value in os.environ.items() if name.startswith(_EXPORTED)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), env.get("PYTHONPATH")]))
    for path in filter(Path.is_file, (Path.home() / ENV_FILE, Path(ENV_FILE))):
        for line in path.read_text(encoding="utf-8-sig").splitlines():
            name, is_set, value = line.strip().removeprefix("export ").partition("=")
            if is_set and name.isidentifier():
                is_quoted = len(value) > 1 and value[0] == value[-1] in "'\""
                env[name] = value[1:-1] if is_quoted else value
    return [f"{name}={value}" for name, value in env.items()]


def _raise_signals_from_input() -> None:
    """The input ends if the connection or the first launcher is lost, and so must the ranks."""
    for line in open(0, "rb", buffering=0, closefd=False):  # noqa: SIM115
        os.kill(os.getpid(), int(line))
    os.kill(os.getpid(), signal.SIGTERM)


def _supervise(
    start: Callable[[int], Process], count: int, send: Callable[[Process, int], None]
) -> int:
    """Runs the processes, passes signals on to them, and returns the status of the first to fail.

    That failure ends the others.
    """
    running: list[Process] = []
    events: queue.SimpleQueue[Process | int] = queue.SimpleQueue()  # Exits and signals.

    def tell_all(number: int) -> None:
        for process in running:
            with suppress(ProcessLookupError, BrokenPipeError):
                send(process, number)

    for passed in _PASSED_ON:
        if signal.getsignal(passed) != signal.SIG_IGN:  # As under nohup.
            signal.signal(passed, lambda number, _: events.put(number))
    try:
        for index in range(count):
            running.append(process := start(index))
            threading.Thread(target=_report_exit, args=(process, events), daemon=True).start()
    except OSError:
        tell_all(signal.SIGKILL)
        raise
    status, killer = 0, threading.Timer(_GRACE_SECONDS, events.put, [signal.SIGKILL])
    while running:
        event = events.get()
        if isinstance(event, int):
            tell_all(event)
            continue
        running.remove(event)
        if event.returncode and not status:
            status = event.returncode if event.returncode > 0 else 128 - event.returncode
            tell_all(signal.SIGTERM)
            killer.start()
    killer.cancel()
    return status


def _report_exit(process: Process, events: queue.SimpleQueue[Process | int]) -> None:
    process.wait()
    events.put(process)


if __name__ == "__main__":
    main()
