"""Runs the package's NCCL code on gloo ranks, on the streams of the simulated device.

Each operation on the side stream, and each collective, is put off until something waits for it. A
collective's output is NaN until then, and ranks must launch the same ones in the same order, also
across groups. The script's own groups count as NCCL's too, but their collectives run at once.
"""

import inspect
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from sharded_optim._torch import process_groups
from sharded_optim.gradients.record import GradientRecord
from sharded_optim.offload import queues
from sharded_optim.sharding import activity, channels, communicator
from sharded_optim.weights import division, transport
from tests.simulated import Device, Event, Queue

_OURS = set()  # The groups that stand for an optimizer's NCCL groups.
_LAUNCHES = Counter()  # How many collectives each has had, and each of the script's in this block.


def _poison(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 255 * (tensor.dtype == torch.uint8))


class Marker(Event):
    def query(self):
        """The host runs far ahead: it knows only of work that it has waited for."""
        return self in self.queue.device.known_to_host

    def synchronize(self):
        super().synchronize()
        if self.is_done():
            self.queue.device.known_to_host.add(self)


class Stream(Queue):
    def __init__(self, device):
        super().__init__(device)
        self.eagerness = 0  # Or a rank would block in gloo where NCCL only queues.

    def record(self):
        super().record()
        return Marker(self)


class ComputeStream(Stream):
    """torch's own operations run at once, so what this stream waits for must run first."""

    def __init__(self, device):
        super().__init__(device)
        self.waited_for = []

    def run(self, work):
        work()

    def wait(self, event):
        if self.device.honours_this_wait():
            self.waited_for.append(event)
            self.device.finish(event)


class SideStream(Stream):
    def run(self, work):
        if isinstance(work, Event):
            return super().run(work)
        with self.device.using(self), _Deferring(self):
            work()

    def defer(self, work):
        super().run(work)

    def keep(self, tensors):
        if self.device.honours_this_wait():
            kept = {id(tensor) for tensor in tensors}
            self.device.freed = [t for t in self.device.freed if id(t) not in kept]

    def record(self):
        return Marker(self)


class _Deferring(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        run, is_early = (
            partial(func, *args, **(kwargs or {})),
            self.stream.epoch < self.stream.device.epoch,
        )
        if func.is_view or not any(isinstance(x, torch.Tensor) for x in tree_leaves(args)):
            return run()
        result = args[0] if func._schema.is_mutable else run()

        def later():
            fresh = run()
            for target, value in zip(tree_leaves(result), tree_leaves(fresh), strict=False):
                if target is not value and value is not None:
                    target.copy_(value)
            for target in tree_leaves(result) if is_early else ():
                _poison(target)

        self.stream.defer(later)
        return result if func._schema.returns else None


class Work:
    def __init__(self, device, event):
        self.device, self.event = device, event

    def wait(self):
        self.device.compute.wait(self.event)


class NcclDevice(Device):
    def __init__(self, seed, ignored_wait):
        super().__init__(seed, ignored_wait)
        self.compute, self.traffic, self.nccl = ComputeStream(self), SideStream(self), Stream(self)
        self.known_to_host, self.freed = set(), []
        self.launched = []  # Each collective's name, and its whole buffer's address and size.

    @contextmanager
    def using(self, stream):
        before, self.compute = self.compute, stream
        try:
            yield stream
        finally:
            self.compute = before

    def finish(self, event):
        """By now the compute stream has reused the memory of freed gradients."""
        with _disable_current_modes(), torch.no_grad():
            while self.freed:
                _poison(self.freed.pop())
            super().finish(event)

    def bytes_by_collective(self):
        return sum((Counter({name: nbytes}) for name, _, nbytes in self.launched), Counter())

    def launch(self, name, collective, *args, **kwargs):
        given = inspect.signature(collective).bind(*args, **kwargs).arguments
        group, is_async = given.get("group") or dist.group.WORLD, given.pop("async_op", False)
        if group not in _listed_groups():  # One on which an optimizer's ranks talk on the host.
            return collective(*args, **kwargs)
        _LAUNCHES[group] += 1
        place = _place_among_launches(group)
        if group not in _OURS:
            _require_same_launch((place, name), group)
            return collective(*args, **kwargs)
        keys = [key for key, value in given.items() if isinstance(value, torch.Tensor)]
        output, source = given[keys[0]], given[keys[-1]]
        whole = max(output, source, key=lambda tensor: tensor.nbytes)
        self.launched.append((name, whole.data_ptr(), whole.nbytes))
        signature = place, name, source.dtype, source.numel(), str(given.get("op"))
        # These two go to the current stream, behind whatever fills the source.
        sent = torch.empty(source.shape, dtype=source.dtype).copy_(source)
        _poison(output)

        def run():
            _require_same_launch(signature, group)
            result = sent if len(keys) == 1 else torch.empty_like(output)
            collective(**given | {keys[-1]: sent, keys[0]: result})
            output.data.copy_(result)

        with _disable_current_modes():
            self.nccl.run(self.compute.record())
            self.nccl.run(run)
        if is_async:
            return Work(self, self.nccl.record())
        return self.finish(self.nccl.record())


def _listed_groups():
    return dist.distributed_c10d._world.pg_group_ranks


def _place_among_launches(group):
    """The counts of all groups that every rank of this one is in."""
    listed = _listed_groups()
    around = (other for other in _LAUNCHES if listed[group].keys() <= listed[other].keys())
    return sorted((other.group_name, _LAUNCHES[other]) for other in around)


def _uses_as_on_nccl():
    """gloo has not yet counted the collectives that are put off."""
    put_off = {group.group_name: _LAUNCHES[group] for group in _OURS}
    return {
        name: use._replace(is_nccl=True, launches=put_off.get(name, use.launches))
        for name, use in process_groups.group_uses().items()
    }


def _require_same_launch(signature, group, all_reduce=dist.all_reduce):
    digest = zlib.crc32(repr(signature).encode())
    extremes = torch.tensor([digest, -digest])
    all_reduce(extremes, dist.ReduceOp.MAX, group)
    assert extremes[0] == -extremes[1], f"ranks launched in different orders; ours is {signature}"


@contextmanager
def simulated_nccl(seed=0, ignored_wait=None, offloads=False, late_gathers=False, machines=None):
    """Optimizers that are built in this block take gloo for NCCL, and CPU tensors for a GPU's.

    `machines` has a letter for each rank's. By default they share one.
    """
    device, take = NcclDevice(seed, ignored_wait), GradientRecord.take
    _LAUNCHES.clear()

    def gloo_group(topic, ranks, kind):
        _OURS.add(group := process_groups.new_listed_group(topic, ranks, kind.timeout, "gloo"))
        return group

    def take_fresh_gradient(record):
        device.device_works()
        if (grad := take(record)) is not None and record.averages:
            device.freed.append(grad)
        return grad

    def start_after_work(self, wants):
        """Here a wait blocks until all ranks wait, so gathers can be late only if all use them."""
        device.device_works()
        fetches = start(self, wants)
        for queue in () if late_gathers else (device.traffic, device.nccl):
            device.finish(Event(queue))
        return fetches

    start = transport.Transport.start
    as_on_nccl = SimpleNamespace(**vars(process_groups) | {"group_uses": _uses_as_on_nccl})
    patches = [
        (communicator, "nccl_link", lambda *_: device),
        (channels, "_new_nccl_group", gloo_group),
        (channels, "gethostname", lambda: machines[dist.get_rank()] if machines else "a"),
        (activity, "process_groups", as_on_nccl),
        (division, "_by_job", {}),
        (transport.Transport, "start", start_after_work),
        (GradientRecord, "take", take_fresh_gradient),
        *[(queues, "link_to", lambda _: device), (queues, "worker", lambda: Stream(device))]
        * offloads,
    ]
    for owner, names in (
        (dist, "all_reduce all_to_all_single broadcast"),
        (process_groups, "reduce_scatter all_gather"),
    ):
        patches += [(owner, n, partial(device.launch, n, getattr(owner, n))) for n in names.split()]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield device
        for queue in (device.traffic, device.nccl):
            device.finish(Event(queue))


def on_simulated_nccl(function, *args):
    with simulated_nccl():
        return function(*args)


if __name__ == "__main__":  # Under torchrun, with the arguments of `sharded-optim`.
    from sharded_optim.cli.main import main

    with simulated_nccl() as simulation:
        status = main()
    print("bytes by collective:", dict(simulation.bytes_by_collective()))
    raise SystemExit(status)
