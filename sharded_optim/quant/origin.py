"""The wide values that a weight was quantized from, kept until its master starts from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Origin:
    """All views and parts of a weight share one, so that none of them keeps the values alive."""

    shape: torch.Size
    offsets: tuple[int, ...] = (0, 0)  # In the whole weight, if that was split before.
    in_file: Callable[[], Tensor] | None = None
    on_host: Tensor | None = None
    is_claimed: bool = False  # By an optimizer, so it stays while the weight is frozen for a pass.

    @property
    def has_values(self) -> bool:
        return self.in_file is not None or self.on_host is not None

    def read(self) -> Tensor | None:
        return self.in_file() if self.in_file else self.on_host

    def replace_values(self, values: Tensor | None) -> None:
        self.in_file, self.on_host = None, values

    def note_frozen(self) -> None:
        if not self.is_claimed:
            self.on_host = None
