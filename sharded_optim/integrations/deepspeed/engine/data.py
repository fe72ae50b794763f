"""The loader that `initialize` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from sharded_optim.integrations.replicas import Replicas


class Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        """DeepSpeed's name. Its `set_epoch` gives an epoch an order of its own."""
        return self.sampler


def build_loader(
    dataset: Any,
    batch_size: int,
    replicas: Replicas,
    pin_memory: bool,
    shuffle: bool,
    sampler: Any,
    collate_fn: Callable[..., Any] | None,
    workers: int,
    drop_last: bool,
) -> Loader:
    if sampler is None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                "a dataset needs a length and indices to be divided among ranks: divide a stream "
                "yourself, and give it a DataLoader of your own"
            )
        sampler = DistributedSampler(dataset, replicas.world, replicas.rank, shuffle)
    return Loader(
        dataset,
        batch_size,
        sampler=sampler,
        collate_fn=collate_fn,
        num_workers=workers,
        drop_last=drop_last,
        pin_memory=pin_memory,
    )
