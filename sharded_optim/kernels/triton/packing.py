"""Moves narrow values into and out of 32-bit registers.

With an `SM` other than 0 they are moved a register at a time, where the compiler would shift each
element by itself. The bits are the same.
"""

from __future__ import annotations

import triton
import triton.language as tl

_PACK_BYTES = tl.constexpr(
    tuple(
        f"{{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x{place + 4}{place}; "
        f"prmt.b32 high, $3, $4, 0x{place + 4}{place}; prmt.b32 $0, low, high, 0x5410; }}"
        for place in range(4)
    )
)
_UNPACK_HALVES = tl.constexpr(
    "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)


@triton.jit
def byte_of(words: tl.tensor, PLACE: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Returns one byte of each int32. The least significant has the place 0."""
    if SM:
        chosen = tl.inline_asm_elementwise(
            _PACK_BYTES[PLACE], "=r,r,r,r,r", [words], tl.int8, is_pure=True, pack=4
        )
    else:
        chosen = (words >> (8 * PLACE)).to(tl.int8)
    return chosen


@triton.jit
def as_high_half(halves: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """Returns each int16 as the upper half of an int32."""
    if SM:
        words = tl.inline_asm_elementwise(
            _UNPACK_HALVES, "=r,=r,r", [halves], tl.int32, is_pure=True, pack=2
        )
    else:
        words = halves.to(tl.int32) << 16
    return words
