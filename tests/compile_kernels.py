"""Compiles the Triton kernels for a GPU that need not be present, and prints what came out.

A script, because the interpreter that the other tests use must be off from the first import.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import islice

import torch
import triton
from test_kernels import (
    MINI_VARIANTS,
    ONE_MOMENT_VARIANTS,
    TRIAL_VARIANTS,
    VARIANTS,
    make_variant,
    variant_id,
)
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sharded_optim.kernels.triton.backend import TritonBackend, blocks_of, options_of
from sharded_optim.kernels.triton.requantize import requantize_kernel, weight_maxima_kernel
from sharded_optim.kernels.triton.squares import chunk_squares_kernel, line_squares_kernel
from sharded_optim.kernels.triton.update import trial_kernel, update_kernel
from sharded_optim.kernels.work import Variant
from sharded_optim.layout.blocks import Axis
from sharded_optim.quant.schemes import scheme_named

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {
    **dict.fromkeys(["chunk_rows", "maxima"], "*i32"),
    "scales": "*fp32",
    "noise_key": "i32",
    **dict.fromkeys(["table", "steps", "skip"], "*i64"),
    **dict.fromkeys(["squares", "coefficients", "inverses", "weights", "directions"], "*fp64"),
}


def spilled_bytes(asm):
    if "amdgcn" in asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(asm["cubin"]), file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def widest(text, ptx_verb, amd_verb):
    """The most bytes that a thread moves in one instruction."""
    ptx = re.findall(rf"\b{ptx_verb}\.global\S*?(?:\.v(\d))?\.b(\d+)\s", text)
    amd = re.findall(rf"(?:global|buffer)_{amd_verb}_dword(?:x(\d))?\s", text)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in ptx]
    return max(sizes + [4 * int(count or 1) for count in amd], default=0)


def compile_kernel(kernel, variant, constants, target):
    is_by_lines = kernel is line_squares_kernel
    chunk = TritonBackend.line_chunks[variant.axis] if is_by_lines else TritonBackend.chunk
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name in kernel.arg_names if name not in TYPES]
    values = dict(zip(names, (*constants, True, chunk, blocks_of(kernel)), strict=True))
    options = options_of(kernel, variant, target.backend == "cuda")
    asm = triton.compile(ASTSource(kernel, signature, values), target=target, options=options).asm
    text = asm.get("ptx") or asm["amdgcn"]
    # AMD's wavefronts are twice as wide, so a thread has half as many elements.
    elements = blocks_of(kernel) * 256 // (4 * target.warp_size)
    loads = (
        4 if kernel in (weight_maxima_kernel, requantize_kernel) else variant.grad_dtype.itemsize
    )
    stores = {update_kernel: variant.storage.weight.itemsize, requantize_kernel: 0.5}.get(kernel, 0)
    return {
        "loads_are_wide": widest(text, "ld", "load") >= min(16, elements * loads),
        "stores_are_wide": widest(text, "st", "store") >= min(16, elements * stores // 4 * 4),
        "spilled_bytes": spilled_bytes(asm),
        "inexact": sorted(set(re.findall(r"\w+\.(?:approx|full|\w+\.ftz)\S*", asm.get("ptx", "")))),
    }


def cases():
    """Each kernel with a variant and its constants, but for the three that all end in."""
    for number, spec in enumerate(VARIANTS):
        variant = make_variant(spec, has_gaps=number == 8)
        yield variant_id(spec), update_kernel, variant, (*variant.numbers, number % 2 == 0)
    for spec in ONE_MOMENT_VARIANTS[::4]:
        variant = make_variant(spec)
        yield variant_id(spec), update_kernel, variant, (*variant.numbers, False)
    for spec in TRIAL_VARIANTS[::3]:
        variant = make_variant(spec)
        yield f"trial-{variant_id(spec)}", trial_kernel, variant, variant.numbers[:5]
    for spec in MINI_VARIANTS:
        dtype = make_variant(spec).numbers[1]
        yield f"chunks-{variant_id(spec)}", chunk_squares_kernel, make_variant(spec), (dtype,)
        for axis in (Axis.ROWS, Axis.COLUMNS):
            variant, name = make_variant(spec, axis=axis), f"{axis.name}-{variant_id(spec)}"
            yield f"lines-{name}", line_squares_kernel, variant, (dtype, int(axis))
            yield name, update_kernel, variant, (*variant.numbers, False)
    for name in ("a8w8", "a8w4+hadamard32", "fp8+hadamard256"):
        variant = replace(Variant.for_measuring(torch.float32), quantizer=scheme_named(name))
        yield f"maxima-{name}", weight_maxima_kernel, variant, variant.weight_format[1:]
        yield f"codes-{name}", requantize_kernel, variant, variant.weight_format


if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    # Without --all the targets take turns, so that every case is compiled for one of them.
    turn = (0, None, 1) if "--all" in sys.argv else (list(TARGETS).index(sys.argv[1]), None, 3)
    print(
        json.dumps({name: compile_kernel(*case, target) for name, *case in islice(cases(), *turn)})
    )
