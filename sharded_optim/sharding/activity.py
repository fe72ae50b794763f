"""Tells whether another rank is waiting for this one, in one of the script's collectives."""

from __future__ import annotations

from typing import NamedTuple

from sharded_optim._torch import process_groups

# So often in a row must a rank be found waiting for us. It may just be slow to see our arrival.
_SIGHTINGS = 4


class Activity(NamedTuple):
    """What a rank is doing, as far as it concerns the rank that has asked."""

    is_leaving: bool
    launches: dict[str, int]  # In each group that the two share.
    main_thread: process_groups.MainThread


def own_activity(asker: int, is_leaving: bool) -> Activity:
    """`asker` is a rank of the world."""
    uses = process_groups.group_uses().items()
    shared = {name: use.launches for name, use in uses if asker in use.ranks}
    return Activity(is_leaving, shared, process_groups.main_thread())


def nccl_groups() -> dict[str, process_groups.GroupUse]:
    """How far this rank has come in each, by their names."""
    return {name: use for name, use in process_groups.group_uses().items() if use.is_nccl}


class Suspicion:
    """Gathers evidence, from one look after another, that a rank will never come to us."""

    def __init__(self, we_are_leaving: bool = False) -> None:
        self._we_are_leaving, self.sightings = we_are_leaving, 0
        self._place: object = None

    def is_confirmed_by(self, activity: Activity) -> bool:
        is_still = activity.main_thread.place == self._place
        self._place = activity.main_thread.place
        is_away = activity.is_leaving or self._awaits_us(activity, is_still or not self.sightings)
        self.sightings = self.sightings + 1 if is_away else 0
        return self.sightings >= _SIGHTINGS

    def _awaits_us(self, activity: Activity, is_still: bool) -> bool:
        """Whether that rank has launched a collective that we have not, and cannot go on.

        On NCCL its device cannot. On gloo the counts alone prove nothing, since they include
        messages to other ranks and the collectives of background threads. A rank that is leaving
        will launch no more, so for it a peer that stands still is proof enough.
        """
        ours = process_groups.group_uses()
        for name, launches in activity.launches.items():
            is_blocked = activity.main_thread.waits_in == name
            if name not in ours:  # We have destroyed it, and no longer know our count.
                is_stuck = is_blocked and self._we_are_leaving
            else:
                is_stuck = is_blocked or ours[name].is_nccl or (self._we_are_leaving and is_still)
                is_stuck &= launches > ours[name].launches
            if is_stuck:
                return True
        return False
