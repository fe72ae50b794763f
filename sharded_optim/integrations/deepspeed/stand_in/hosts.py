"""Which devices of which hosts the `deepspeed` command uses."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path

import torch

from sharded_optim.gpus import require_given_gpus

DEFAULT_HOSTFILE = Path("/job/hostfile")
Slots = dict[str, list[str]]  # By host, the devices as CUDA_VISIBLE_DEVICES names them.


def chosen_slots(flags: Namespace) -> Slots:
    is_filtered = flags.include or flags.exclude
    if is_filtered and (flags.num_nodes > 0 or flags.num_gpus > 0):
        raise ValueError("give --include or --exclude, or else --num_nodes and --num_gpus")
    if flags.hostfile.is_file():
        slots = _read_hostfile(flags.hostfile)
    elif flags.hostfile != DEFAULT_HOSTFILE:
        raise ValueError(f"there is no host file {flags.hostfile}")
    else:
        slots = {"localhost": _local_slots(bool(is_filtered), flags.num_gpus)}

    if flags.include:
        slots = _selection(flags.include, slots)
    if flags.exclude:
        excluded = _selection(flags.exclude, slots)
        kept = {h: [s for s in held if s not in excluded.get(h, ())] for h, held in slots.items()}
        slots = {host: held for host, held in kept.items() if held}
    if not slots or flags.num_nodes > len(slots):
        raise ValueError(f"too few hosts are left: {len(slots)}. See --hostfile and --num_nodes")
    if flags.num_nodes > 0:
        slots = dict(list(slots.items())[: flags.num_nodes])
    if flags.num_gpus > 0:
        for host, held in slots.items():
            if len(held) < flags.num_gpus:
                raise ValueError(f"--num_gpus is {flags.num_gpus}, and {host} has {len(held)}")
            del held[flags.num_gpus :]
    return slots


def _numbered(count: int) -> list[str]:
    return list(map(str, range(count)))


def _read_hostfile(path: Path) -> Slots:
    slots: Slots = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        match = re.fullmatch(r"(\w\S*)\s+slots=([1-9]\d{0,3})(\s.*)?", entry)
        if match is None or match[1] in slots:
            raise ValueError(
                f"{path}, line {number}: expected a new host, as in 'node1 slots=8', not {entry!r}"
            )
        slots[match[1]] = _numbered(int(match[2]))
    return slots


def _local_slots(is_filtered: bool, asked: int) -> list[str]:
    require_given_gpus()
    if not torch.cuda.is_available():
        return _numbered((os.cpu_count() or 1) if is_filtered else max(asked, 1))
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.replace(" ", "").split(",")
    return _numbered(torch.cuda.device_count())


def _selection(text: str, slots: Slots) -> Slots:
    """Reads a filter such as "node1@node2:0,1". The hosts keep their order."""
    named: Slots = {}
    for part in text.split("@"):
        host, _, listed = part.partition(":")
        wanted = listed.split(",") if listed else slots.get(host, [])
        if host not in slots or not set(wanted) <= set(slots[host]):
            known = "@".join(f"{name}:{','.join(held)}" for name, held in slots.items())
            raise ValueError(f"{part!r} is not among the hosts and devices, which are {known}")
        named.setdefault(host, []).extend(wanted)
    return {host: list(dict.fromkeys(named[host])) for host in slots if host in named}
