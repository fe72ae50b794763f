"""Runs a training step's transfers on shapes alone, with clocks for streams and threads.

The package's own code decides what is fetched, packed and sent, and when. The order in which
weights are used is recorded from a narrow Transformers Llama with as many layers.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import Llama
from sharded_optim._torch import process_groups
from sharded_optim._torch.autograd import current_backward_id
from sharded_optim.cli.models import ENABLE_CHECKPOINTING
from sharded_optim.gradients import rounds
from sharded_optim.gradients.away import Addition, AwaySums
from sharded_optim.gradients.exchange import Shipment
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.layout import buckets
from sharded_optim.offload import queues
from sharded_optim.offload.residence import Residence
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator, Nodes
from sharded_optim.sharding.partition import Bucket
from sharded_optim.weights import dividing, fetcher, slots_of
from sharded_optim.weights.shard import Shard, WeightShelf

META, BF16 = torch.device("meta"), torch.bfloat16
GPUS_A_NODE = 8  # Each has a network card.
# What AdamW reads and writes for a bf16 parameter, with fp32 moments and an exact master.
_UPDATE_BYTES = 28


class Rates(NamedTuple):
    """What is assumed of the hardware, in operations or bytes a second, and in seconds."""

    flops: float = 400e12
    gpu_memory: float = 2e12
    nvlink: float = 350e9  # Out of one GPU. A swap has half of the channels, and gets half of it.
    network: float = 45e9  # Through one card.
    bus: float = 25e9  # Each way.
    host_memory: float = 50e9
    hop: float = 3e-6  # Of a ring.
    host_hop: float = 100e-6  # Of a meeting.
    launch: float = 200e-6  # The host's time for a product with a weight, and all around it.

    def __str__(self) -> str:
        return ", ".join(f"{name} {rate:g}" for name, rate in self._asdict().items())


class Case(NamedTuple):
    """Weights and gradients are in bf16."""

    llama: Llama
    world: int
    sharding: Sharding
    tokens: int = 8192  # In a rank's micro-batch.
    micro_batches: int = 1
    checkpointing: bool = False
    streams: bool = False  # Offload(params=True) on one rank, in host memory.
    swaps: bool = True  # False is what a job gets whose nodes differ in size.


@dataclass
class Counts:
    """Of one rank, in a step that follows another."""

    parameters: int
    sent: Counter[str] = field(default_factory=Counter)  # Bytes by "node", "card", "up" or "down".
    collectives: int = 0
    meetings: int = 0
    seconds: float = 0
    busy: float = 0  # Seconds of products.
    padding: float = 0  # As a share of the parameters.
    lasting_bytes: int = 0  # On the device: weights, sums of gradients, and AdamW's state.
    passing_bytes: int = 0  # The peak of fetched weights, whole gradients and buffers.

    @property
    def idle(self) -> float:
        return 1 - self.busy / self.seconds


_Event = tuple[Literal["forward", "backward", "gradient"], int]  # With a parameter's number.


@cache
def _events(layers: int, checkpointing: bool) -> tuple[list[str], list[_Event]]:
    """The parameters' names, and each use of a weight and each finished gradient in turn."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=layers, **sizes)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    if checkpointing:
        getattr(model, ENABLE_CHECKPOINTING)({"use_reentrant": False})
    numbers = {param.data_ptr(): at for at, param in enumerate(model.parameters())}
    events: list[_Event] = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            for arg in args:
                if not func.is_view and isinstance(arg, Tensor) and arg.data_ptr() in numbers:
                    is_backward = current_backward_id() >= 0
                    events.append(
                        ("backward" if is_backward else "forward", numbers[arg.data_ptr()])
                    )
            return func(*args, **kwargs or {})

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda param: events.append(("gradient", numbers[param.data_ptr()]))
        )
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    with Recorder():
        model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return [name.removeprefix("model.") for name, _ in model.named_parameters()], events


class _Moment(NamedTuple):
    machine: _Machine
    seconds: float

    def synchronize(self) -> None:
        self.machine.thread.wait(self)

    def wait(self) -> None:
        """As a collective's work, it holds back the current stream."""
        self.machine.compute.wait(self)


class _Clock:
    """A stream or a thread, of which only the time at which it will be idle is known."""

    def __init__(self, machine: _Machine, role: str = "compute", direction: str = "") -> None:
        """While it runs work, it is the machine's `role`."""
        self.now, self._machine, self._role, self._direction = 0.0, machine, role, direction

    def spend(self, seconds: float) -> None:
        """Nothing begins before the current thread has queued it."""
        self.now = max(self.now, self._machine.thread.now) + seconds

    def run(self, work: Callable[[], object]) -> None:
        self.spend(0)
        before = getattr(self._machine, self._role)
        setattr(self._machine, self._role, self)
        work()
        setattr(self._machine, self._role, before)

    def record(self) -> _Moment:
        return _Moment(self._machine, max(self.now, self._machine.thread.now))

    def wait(self, moment: _Moment) -> None:
        self.now = max(self.now, moment.seconds)

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._machine.users.get(tensor.untyped_storage(), set()).add(self)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        nbytes = sum(source.nbytes for _, source in pairs)
        self._machine.counts.sent[self._direction] += nbytes
        self.spend(nbytes / self._machine.rates.bus)


class _Machine(TorchDispatchMode):
    """One rank's device, wire and host. All other ranks are taken to keep pace with it."""

    def __init__(self, rates: Rates, counts: Counts) -> None:
        super().__init__()
        self.rates, self.counts = rates, counts
        self.thread = _Clock(self, "thread")
        self.compute, self.traffic, self._wire = _Clock(self), _Clock(self), _Clock(self)
        self.upload, self.download = _Clock(self, direction="up"), _Clock(self, direction="down")
        self.users = weakref.WeakKeyDictionary[Any, set[_Clock]]()
        self.memory: list[tuple[float, int]] = []  # When so many bytes are taken, or given back.
        self.is_backward = False

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        nbytes = sum(arg.nbytes for arg in tree_leaves(args) if isinstance(arg, Tensor))
        self.compute.spend(nbytes / self.rates.gpu_memory)
        if func._schema.is_mutable:
            return args[0] if func._schema.returns else None
        result = func(*args, **kwargs or {})
        storage = result.untyped_storage()
        users = self.users[storage] = {self.compute}
        self.memory.append((self.compute.now, storage.nbytes()))
        weakref.finalize(storage, self._free, users, storage.nbytes())
        return result

    def _free(self, users: set[_Clock], nbytes: int) -> None:
        self.memory.append((max(user.now for user in users), -nbytes))

    def communicator(self, ranks: Sequence[int]) -> Communicator:
        comm: Any = Communicator(link=self if len(ranks) > 1 else None)  # type: ignore[arg-type]
        comm.ranks, comm.world, comm.data = ranks, len(ranks), ranks
        comm._channel = SimpleNamespace(server=self)
        self._hops = max(vars(self).get("_hops", 0), math.ceil(math.log2(len(ranks))))
        return comm

    def combine(self, value: Any, _: Any) -> Any:
        self.thread.spend(self._hops * self.rates.host_hop)
        return value

    def in_thread(self, work: Callable[[], None]) -> Future[None]:
        self.counts.meetings += 1
        work()
        (outcome := Future[None]()).set_result(None)
        return outcome

    def collective(
        self, output: Tensor, source: Tensor, group: Any, is_swap: bool = False, **_: Any
    ) -> _Moment:
        """They take turns on the wire. A ring leaves each node once, and NCCL spreads its rings
        over the cards of the ranks that it has there."""
        rates, world, nodes = self.rates, len(group), len({r // GPUS_A_NODE for r in group})
        sent = max(output.nbytes, source.nbytes) * (world - 1) // world
        on_card = sent * nodes // world if nodes > 1 else 0
        self.counts.sent.update(node=sent - on_card, card=on_card)
        self.counts.collectives += 1
        hops, nvlink = (1, rates.nvlink / 2) if is_swap else (world - 1, rates.nvlink)
        self._wire.wait(self.compute.record())
        self._wire.spend(hops * rates.hop + max((sent - on_card) / nvlink, on_card / rates.network))
        return self._wire.record()

    @contextmanager
    def installed(self) -> Iterator[None]:
        patches = [
            (process_groups, "reduce_scatter", self.collective),
            (process_groups, "all_gather", self.collective),
            (dist, "all_to_all_single", partial(self.collective, is_swap=True)),
            (queues, "worker", partial(_Clock, self, "thread")),
            (fetcher, "current_backward_id", lambda: 0 if self.is_backward else -1),
            (fetcher, "nccl_groups", dict),
            (rounds, "LaunchGates", lambda _: mock.Mock(release=int)),  # The model sends nothing.
        ]
        with ExitStack() as stack, self, torch.no_grad():
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            yield


class _TimedSums(AwaySums):
    """An addition takes the time of its copy, and of its passes over the host's memory."""

    def _add(self, addition: Addition, made: Any) -> None:
        machine: Any = self._link
        made.synchronize()
        assert addition.fresh is not None
        self._fetched(addition.fresh, addition.sums)
        machine.thread.keep([addition.fresh])
        passes = 4 if addition.keeps else 1  # Three to add, and one to measure.
        machine.thread.spend(passes * addition.sums.nbytes / machine.rates.host_memory)


class _Rank:
    """Stands for the engine, which needs values."""

    def __init__(self, case: Case, machine: Any) -> None:
        self._case, self._machine, world = case, machine, case.world
        names, self._events = _events(case.llama.layers, case.checkpointing)
        shapes = case.llama.shapes()
        self._slots = slots_of({n: torch.empty(shapes[n], dtype=BF16, device=META) for n in names})
        for index, slot in enumerate(self._slots):
            slot.index = index
        self._replicas = machine.communicator(range(world))
        if case.swaps:
            self._replicas.nodes = self._nodes(min(world, GPUS_A_NODE))
        self._shards: dict[int, Shard] = {}
        if case.sharding.stage == 3:
            self._divide()
        self._fill_buckets()
        self._exchange = NcclExchange(case.sharding.reduce_dtype, machine)
        offloader: Any = mock.Mock(link=machine, residence=None)
        self._away = _TimedSums(offloader)
        partition: Any = SimpleNamespace(
            topology=None, everyone=self._replicas, sharding=case.sharding
        )
        self._rounds = rounds.Rounds(partition)
        if self._shards and world > 1:
            self._rounds.follow(mock.Mock(fetcher=self._fetcher))

    def _nodes(self, size: int) -> Nodes:
        within, across = range(size), range(0, self._case.world, size)
        return Nodes(*map(self._machine.communicator, (within, across)))

    def _divide(self) -> None:
        world, sharding = self._case.world, self._case.sharding
        node, self._across = self._nodes(sharding.weight_ranks or world)
        shelf = WeightShelf(META, world)
        self._fetcher = fetcher.Fetcher(self._replicas, node, shelf, META)
        residence = Residence(None, self._machine) if self._case.streams else None
        for number, slot in enumerate(dividing.large_slots(self._slots, sharding, world)):
            shape = self._across.world, buckets.piece_of(slot.numel, world)
            rows = torch.empty(shape, dtype=BF16, device=META)
            self._shards[slot.index] = Shard(number, slot.numel, rows, 0, 0, world, 0, residence)
            self._fetcher.leases[number] = self
        shelf.add(self._shards.values())
        total = sum(2 * shard.size for shard in self._shards.values())
        size = fetcher.batch_bytes(sharding.prefetch_mb, world > 1, node.world, total)
        self._fetcher.batch_bytes = size

    def _fill_buckets(self) -> None:
        """In the order in which backward finishes them, as the engine learns it."""
        (_, world, sharding, *_), counts = self._case, self._machine.counts
        total = 2 * counts.parameters
        self._capacity = buckets.bucket_bytes(sharding.bucket_mb, world > 1, world, total)
        candidates = (
            buckets.Candidate(s.index, s.index in self._shards, 2 * s.numel) for s in self._slots
        )
        made, self._bucket_of = list[Bucket](), dict[int, Bucket]()
        for members in buckets.fill_buckets(candidates, self._capacity):
            lay_out = buckets.lay_out_pieces if members[0] in self._shards else buckets.lay_out
            slots = [self._slots[index] for index in members]
            made.append(Bucket(slots, self._replicas, lay_out([s.numel for s in slots], world), []))
            self._bucket_of |= dict.fromkeys(members, made[-1])
        turn = {index: at for at, (kind, index) in enumerate(self._events) if kind == "gradient"}
        self._order = sorted(made, key=lambda bucket: max(turn[s.index] for s in bucket.slots))
        self._sums = {b: torch.empty(1, b.layout.shard_size, device=META) for b in made}
        self._whole = {
            bucket: torch.empty(bucket.layout.size, dtype=BF16, device=META)
            for bucket in reversed(self._order)
            if bucket.slots[0].index not in self._shards
        }
        self._owned = sum(bucket.layout.shard_size for bucket in made)
        counts.padding = self._owned * world / counts.parameters - 1
        counts.lasting_bytes = sum(weights.nbytes for weights in self._whole.values())
        if not self._case.streams:
            rows = sum(shard.rows.nbytes for shard in self._shards.values())
            counts.lasting_bytes += rows + (4 + 10) * self._owned

    def step(self) -> None:
        for number in range(self._case.micro_batches):
            self._passes(adds=number > 0)
        self._machine.compute.record().synchronize()  # The ranks vote, and may read the norm.
        self._update()

    def _passes(self, adds: bool) -> None:
        machine, grads = self._machine, dict[int, Tensor]()
        for kind, index in self._events:
            machine.is_backward, slot = kind != "forward", self._slots[index]
            if kind == "gradient":
                if self._rounds.current is None:
                    waiting = {b: {s.index for s in b.slots} for b in self._order}
                    self._rounds.begin(waiting, False, partial(self._send, grads, adds))
                grads[index] = torch.empty(slot.numel, dtype=BF16, device=META)
            elif index in self._shards:
                self._fetcher.read(self._shards[index], BF16)
            if len(slot.shape) > 1 and index > 0:  # The embedding is only looked up.
                seconds = 2 * slot.numel * self._case.tokens / machine.rates.flops
                machine.thread.spend(machine.rates.launch)
                machine.compute.spend(seconds)
                machine.counts.busy += seconds
            if kind == "gradient":
                self._rounds.note_gradient(self._bucket_of[index], index)
        self._rounds.end()
        self._exchange.join()
        self._away.join()

    def _send(self, grads: dict[int, Tensor], adds: bool, bucket: Bucket, _: int) -> None:
        taken = [grads.pop(slot.index) for slot in bucket.slots]
        if self._case.streams:
            pairs = zip(bucket.slots, taken, strict=True)
            self._away.add([Addition(slot.index, slot.param, grad, adds) for slot, grad in pairs])
        else:
            sums = self._sums[bucket]
            shipment = Shipment(self._replicas, bucket.layout, taken, BF16, sums, adds, ())
            self._exchange.send(shipment, self._capacity)

    def _update(self) -> None:
        machine, gathered = self._machine, list(self._whole.values())
        if self._shards:
            self._fetcher.rest()
        if self._case.streams:
            worker = _Clock(machine, "thread")
            for shard in self._shards.values():
                worker.spend(_UPDATE_BYTES * shard.numel / machine.rates.host_memory)
                shard.loadable = worker.record()
            return
        machine.compute.spend(_UPDATE_BYTES * self._owned / machine.rates.gpu_memory)
        works = [work for flat in gathered for work in self._replicas.start_gather(flat)]
        if self._shards and self._across.world > 1:
            for shard in self._shards.values():
                works += self._across.start_gather(shard.rows.view(-1))
        for work in works:
            work.wait()


def simulate(case: Case, rates: Rates) -> Counts:
    """The norm's small all-reduce is left out, and so are attention and the activations."""
    counts = Counts(sum(map(math.prod, case.llama.shapes().values())))
    machine = _Machine(rates, counts)
    _events(case.llama.layers, case.checkpointing)  # Outside the machine.
    with machine.installed():
        rank = _Rank(case, machine)
        rank.step()  # It learns the order, and leaves its update to the next.
        start = machine.compute.record().seconds
        counts.sent, counts.collectives, counts.meetings, counts.busy = Counter(), 0, 0, 0
        machine.memory.clear()
        rank.step()
        counts.seconds = machine.compute.record().seconds - start
    counts.passing_bytes = max(accumulate(nbytes for _, nbytes in sorted(machine.memory)))
    return counts
