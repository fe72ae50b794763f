"""Checkpoints that survive crashes and load under any split."""

from sharded_optim.checkpoint.loader import load
from sharded_optim.checkpoint.saver import save

__all__ = ["load", "save"]
