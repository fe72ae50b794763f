"""After a forward pass with no backward, FSDP2 leaves gathered copies in place of its shards."""

from __future__ import annotations

from torch import nn


def put_shards_back(model: nn.Module) -> None:
    """Makes the model's parameters the shards that train, without communicating."""
    for module in model.modules():
        kind = type(module)
        if hasattr(kind, "unshard") and hasattr(kind, "reshard"):
            kind.reshard(module)
