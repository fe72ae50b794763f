"""Tells whether another rank is waiting for this one, in one of the script's collectives."""

from __future__ import annotations

from typing import NamedTuple

from sharded_optim._torch import process_groups

# So often in a row must a rank be found waiting for us. It may just be slow to see our arrival.
SIGHTINGS = 4


class Activity(NamedTuple):
    """What a rank is doing, as far as it concerns the rank that has asked."""

    is_leaving: bool
    launches: dict[str, int]  # In each group that the two share.
    main_thread: process_groups.MainThread

    def awaits_us(self, we_are_leaving: bool) -> bool:
        """Whether that rank has launched a collective that we have not, and cannot go on.

        On NCCL its device cannot. On gloo the counts alone prove nothing, since they include
        messages to other ranks and the collectives of background threads.
        """
        ours = process_groups.group_uses()
        for name, launches in self.launches.items():
            is_blocked = self.main_thread.waits_in == name
            if name not in ours:  # We have destroyed it, and no longer know our count.
                if is_blocked and we_are_leaving:
                    return True
            elif launches > ours[name].launches:
                is_blocked |= we_are_leaving and self.main_thread.is_in_backward  # As under DDP.
                if is_blocked or ours[name].is_nccl:
                    return True
        return False


def own_activity(asker: int, is_leaving: bool) -> Activity:
    """`asker` is a rank of the world."""
    shared = {
        name: use.launches
        for name, use in process_groups.group_uses().items()
        if asker in use.ranks
    }
    return Activity(is_leaving, shared, process_groups.main_thread())
