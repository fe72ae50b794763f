"""The options of a whole optimizer, as opposed to those of a group."""

from __future__ import annotations

from dataclasses import dataclass, fields
from numbers import Real

from sharded_optim.kernels import BACKENDS
from sharded_optim.options import (
    GROUP_OPTIONS,
    Offload,
    Precision,
    Sharding,
    require_choice,
    require_option_object,
)


@dataclass(frozen=True)
class Setup:
    """The options of a whole optimizer. With no `sharding` it has no replicas."""

    max_grad_norm: float | None
    skip_nonfinite: bool
    sharding: Sharding | None
    precision: Precision
    offload: Offload | None
    backend: str

    def __post_init__(self) -> None:
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
            raise ValueError(f"max_grad_norm must be positive, or None, not {limit!r}")
        for kind in (Sharding, Precision, Offload):
            require_option_object(kind, getattr(self, kind.__name__.lower()))
        require_choice("backend", self.backend, BACKENDS)

    def facts(self) -> dict[str, object]:
        """What must be the same on every rank."""
        names = [f.name for f in fields(Sharding) if f.name not in (*GROUP_OPTIONS, "tied")]
        return {
            "max_grad_norm": self.max_grad_norm,
            "skip_nonfinite": self.skip_nonfinite,
            "precision": repr(self.precision),
            "where the update runs": self.offload and self.offload.compute,
            "whether weights are offloaded": bool(self.offload and self.offload.params),
            **{name: getattr(self.sharding, name, None) for name in names},
        }
