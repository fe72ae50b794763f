"""Compiles the Triton kernels for a GPU that need not be present, and prints what came out.

A script, because the interpreter that the other tests use must be off from the first import.
"""

import json
import re
import sys
from itertools import islice

import triton
from test_kernels import MINI_VARIANTS, TRIAL_VARIANTS, VARIANTS, make_variant, variant_id
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sharded_optim.kernels.triton.backend import BLOCKS, LAUNCH_OPTIONS, TritonBackend
from sharded_optim.kernels.triton.squares import chunk_squares_kernel, line_squares_kernel
from sharded_optim.kernels.triton.update import trial_kernel, update_kernel
from sharded_optim.layout.blocks import Axis

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {
    "chunk_rows": "*i32",
    "noise_key": "i32",
    **dict.fromkeys(["table", "steps", "skip"], "*i64"),
    **dict.fromkeys(["squares", "coefficients", "inverses", "weights", "directions"], "*fp64"),
}


def compile_kernel(kernel, constants, target):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name in kernel.arg_names if name not in TYPES]
    source = ASTSource(kernel, signature, dict(zip(names, constants, strict=True)))
    asm = triton.compile(source, target=target, options=LAUNCH_OPTIONS).asm
    text = asm.get("ptx") or asm["amdgcn"]
    # AMD's wavefronts are twice as wide, so a thread has four elements: 8 bytes of bf16 or fp16.
    words = "[24]" if constants[0] in (1, 2) else "4"
    wide_loads = rf"ld\.global\S*\.(?:v4\.b32|v2\.b64)|(?:global|buffer)_load_dwordx{words}"
    return {
        "binary_bytes": len(asm.get("cubin") or asm["hsaco"]),
        "wide_loads": len(re.findall(wide_loads, text)),
        "inexact": sorted(set(re.findall(r"\w+\.(?:approx|full|\w+\.ftz)\S*", asm.get("ptx", "")))),
    }


def cases():
    """Each kernel with its constants, but for the two that all end in."""
    for number, spec in enumerate(VARIANTS):
        numbers = make_variant(spec, has_gaps=number == 8).numbers
        yield variant_id(spec), update_kernel, (*numbers, number % 2 == 0)
    for spec in TRIAL_VARIANTS[::3]:
        yield f"trial-{variant_id(spec)}", trial_kernel, make_variant(spec).numbers[:5]
    for dtype, spec in enumerate(MINI_VARIANTS):
        yield f"chunks-{dtype}", chunk_squares_kernel, (dtype,)
        for axis in (Axis.ROWS, Axis.COLUMNS):
            lines = dtype, int(axis), TritonBackend.line_chunks[axis]
            yield f"{axis.name}-{dtype}", line_squares_kernel, lines
            numbers = make_variant(spec, axis=axis).numbers
            yield f"{axis.name}-{variant_id(spec)}", update_kernel, (*numbers, False)


if __name__ == "__main__":
    target, results = TARGETS[sys.argv[1]], {}
    # Without --all the targets take turns, which still gives each of them every kernel.
    turn = (0, None, 1) if "--all" in sys.argv else (list(TARGETS).index(sys.argv[1]), None, 3)
    for name, kernel, constants in islice(cases(), *turn):
        results[name] = compile_kernel(kernel, (*constants, True, BLOCKS), target)
    print(json.dumps(results))
