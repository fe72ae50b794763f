"""What an engine does at stage 3: it divides its weights, and steps the pieces that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from weakref import WeakValueDictionary

from torch import Tensor

from sharded_optim.engine import parameters
from sharded_optim.gradients.reducer import Reducer
from sharded_optim.offload.lane import Update
from sharded_optim.offload.offloader import Offloader
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.streams.queues import Event
from sharded_optim.weights import changes, dividing, lease_of
from sharded_optim.weights.division import Division, division_of


class DividedSlots:
    def __init__(self, partition: Partition, offloader: Offloader) -> None:
        self._partition, self._offloader = partition, offloader
        self._division: Division | None = None  # Of the weights that are no experts.
        self._lent = WeakValueDictionary[int, Tensor]()
        self._was_state_shown = False

    def admit(self, new: Sequence[Slot], gradients: Reducer) -> None:
        """Collective. Those that are whole are equal on all replicas."""
        partition, options = self._partition, self._offloader.options
        sharding, device = partition.sharding, partition.device
        changes.settle(new, "building an optimizer", winner=0)
        if not (dividable := [s for s in new if dividing.divides(s, sharding, options, device)]):
            return
        for slot in dividable:
            parameters.disown(slot.param, "stage 3 has divided its weights")
        dividing.divide_slots(new, sharding, options, device, minds_aliases=True)
        dividing.keep_in(self._offloader.residence, (s for s in new if s.param.requires_grad))
        if self._division is None:
            replicas = partition.topology.replicas
            lease = lease_of(slot.param for slot in new if slot.split.replicas is replicas)
            self._division = lease.division if lease else division_of(replicas, sharding, device)
            gradients.follow_division(self._division)

    def bring_back(self) -> None:
        """Moves the weights that train to where the update expects them."""
        trained = (slot for slot in self._partition.slots if slot.part.is_divided)
        dividing.keep_in(self._offloader.residence, trained)

    def edited(self) -> list[int]:
        """Comes before a step's vote. Returns the parameters whose edits ranks must compare."""
        if self._division is not None:
            self._division.look_at_exposed()
        slots = [s for s in self._partition.slots if s.placed or s.param.requires_grad]
        return [slot.index for slot in changes.before_meeting(slots)]

    def note_lent_state(self, tensors: Iterable[Tensor]) -> None:
        """Those are plain tensors, which could not wait for an update that a thread is making."""
        self._was_state_shown = True
        self._lent.update((id(tensor), tensor) for tensor in tensors)

    def step(
        self, active: Sequence[Slot], away: Container[int], run: Callable[[bool], Update | None]
    ) -> Event | None:
        """Returns the end of the update, if `run` has left that to a thread.

        That may read only the gradients that are `away`, since the script can change any other.
        """
        may_defer, self._was_state_shown = not (self._was_state_shown or self._lent), False
        may_defer &= all(slot.index in away for slot in active if slot.part.is_divided)
        with changes.changing(active):
            if (update := run(may_defer)) is None:
                return None
            self._offloader.update = update.end
            for slot in active:
                for tensor in slot.divided_tensors:
                    tensor.shard.written = update.end
                    tensor.shard.loadable = update.weights.get(slot.index)
        return update.end
