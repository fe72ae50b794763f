"""Chooses the network interface for a gloo group in a job that otherwise runs on NCCL.

gloo takes the address of the host's name and ignores NCCL's settings. On many clusters that name
stands for loopback, or for a network on which the nodes cannot reach each other.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def address_towards_store(store: dist.Store) -> str | None:
    """Our end of the connection to the job's store, or None if that is not on the network."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _address_towards(store.host) if isinstance(store, dist.TCPStore) else None


@contextmanager
def gloo_reaching(own: str | None, addresses: Sequence[str | None]) -> Iterator[None]:
    """Groups made in this block bind to where `own` is, among all ranks' store `addresses`."""
    is_ours_to_set = _VARIABLE not in os.environ and "gloo" not in dist.get_backend_config()
    name = _interface(own, addresses) if is_ours_to_set and own else None
    if name:
        os.environ[_VARIABLE] = name
    try:
        yield
    except RuntimeError as error:
        tried = os.environ.get(_VARIABLE) or "the interface of its host name"
        raise RuntimeError(
            f"the optimizer's ranks could not connect with gloo, which this rank tried on {tried}. "
            f"Set {_VARIABLE} to an interface on which all nodes reach each other ({error})"
        ) from error
    finally:
        if name:
            del os.environ[_VARIABLE]


def _interface(own: str, addresses: Sequence[str | None]) -> str | None:
    # The store's own node may reach it by loopback, where no other node can follow.
    remote = [a for a in addresses if a and not ipaddress.ip_address(a).is_loopback]
    if not remote:
        return "lo"
    address = own if own in remote else _address_towards(remote[0])

    import psutil

    for name, assigned in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in assigned):
            return name
    return None


def _address_towards(host: str) -> str | None:
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(candidates, key=lambda c: c[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # This sends nothing, and only picks the route.
            return probe.getsockname()[0].partition("%")[0]
    except OSError:
        return None
