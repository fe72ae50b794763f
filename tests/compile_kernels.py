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
    BF16,
    F32,
    MINI_VARIANTS,
    ONE_MOMENT_VARIANTS,
    TRIAL_VARIANTS,
    VARIANTS,
    fields_in_8_bits,
    make_variant,
    variant_id,
)
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sharded_optim.kernels.triton.backend import (
    TritonBackend,
    blocks_of,
    options_of,
    update_constants,
)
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
# The kernels guard these against subnormals. Any other would come from Triton's defaults.
APPROXIMATIONS = {"sqrt.approx.f32", "sqrt.approx.ftz.f32", "rcp.approx.ftz.f32"}
# The variants whose instructions are counted, which is done for sm_90.
COUNTED = {
    "fp32-int8": (F32, F32, "int8", "int8", "auto", False, True),
    "bf16-int8-remainder8": (BF16, BF16, "int8", "int8", "remainder8", False, True),
    "bf16-fp8": (BF16, BF16, "fp8", "fp8", "remainder", False, True),
}


def inspect_binary(asm, tool, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(asm["cubin"]), file.flush()
        return subprocess.check_output([tool.path, option, file.name], text=True)


def resource_used(asm, name):
    usage = inspect_binary(asm, triton.knobs.nvidia.cuobjdump, "-res-usage")
    return int(re.search(rf"{name}:(\d+)", usage)[1])


def spilled_bytes(asm):
    if "amdgcn" in asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", asm["amdgcn"])[1])
    return resource_used(asm, "STACK")


def full_tile_loop(asm):
    """Returns the instructions of the one loop that has stores of 16 bytes."""
    instructions, labels, loops = [], {}, []
    for line in inspect_binary(asm, triton.knobs.nvidia.nvdisasm, "-c").splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(.*);", line):
            instructions.append(instruction[1])
            jump = re.search(r"BRA.*(\.L\w+)", line)
            if jump and jump[1] in labels:
                loops.append(instructions[labels[jump[1]] :])
    [loop] = [loop for loop in loops if any("STG.E.128" in instruction for instruction in loop)]
    return loop


def widest(text, ptx_verb, amd_verb):
    """The most bytes that a thread moves in one instruction."""
    ptx = re.findall(rf"\b{ptx_verb}\.global\S*?(?:\.v(\d))?\.b(\d+)\s", text)
    amd = re.findall(rf"(?:global|buffer)_{amd_verb}_dword(?:x(\d))?\s", text)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in ptx]
    return max(sizes + [4 * int(count or 1) for count in amd], default=0)


def assemble(kernel, variant, constants, target):
    is_by_lines = kernel is line_squares_kernel
    chunk = TritonBackend.line_chunks[variant.axis] if is_by_lines else TritonBackend.chunk
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name in kernel.arg_names if name not in TYPES]
    values = dict(zip(names, (*constants, True, chunk, blocks_of(kernel)), strict=True))
    options = options_of(kernel, variant, target.backend == "cuda")
    return triton.compile(ASTSource(kernel, signature, values), target=target, options=options).asm


def cost_of(spec):
    variant, target = make_variant(spec), TARGETS["sm_90"]
    asm = assemble(update_kernel, variant, constants_of(variant, target), target)
    elements = blocks_of(update_kernel) * 256 // (4 * target.warp_size)
    return {
        "instructions": len(full_tile_loop(asm)) / elements,
        "registers": resource_used(asm, "REG"),
        "spilled_bytes": spilled_bytes(asm),
        "converts_fp8": "e4m3x2" in asm["ptx"],
    }


def compile_kernel(kernel, variant, constants, target):
    asm = assemble(kernel, variant, constants, target)
    text = asm.get("ptx") or asm["amdgcn"]
    # AMD's wavefronts are twice as wide, so a thread has half as many elements.
    elements = blocks_of(kernel) * 256 // (4 * target.warp_size)
    loads = (
        4 if kernel in (weight_maxima_kernel, requantize_kernel) else variant.grad_dtype.itemsize
    )
    stores = {update_kernel: variant.storage.weight.itemsize, requantize_kernel: 0.5}.get(kernel, 0)
    inexact = set(re.findall(r"\w+\.(?:approx|full|\w+\.ftz)\S*", asm.get("ptx", "")))
    if kernel is update_kernel and fields_in_8_bits(variant):
        inexact -= APPROXIMATIONS
    return {
        "loads_are_wide": widest(text, "ld", "load") >= min(16, elements * loads),
        "stores_are_wide": widest(text, "st", "store") >= min(16, elements * stores // 4 * 4),
        "spilled_bytes": spilled_bytes(asm),
        "inexact": sorted(inexact),
    }


def constants_of(variant, target, measures=False):
    return *update_constants(variant, target.arch if target.backend == "cuda" else 0), measures


def cases(target):
    """Each kernel with a variant and its constants, but for the three that all end in."""
    for number, spec in enumerate(VARIANTS):
        variant = make_variant(spec, has_gaps=number == 8)
        yield (
            variant_id(spec),
            update_kernel,
            variant,
            constants_of(variant, target, number % 2 == 0),
        )
    for spec in ONE_MOMENT_VARIANTS[::4]:
        variant = make_variant(spec)
        yield variant_id(spec), update_kernel, variant, constants_of(variant, target)
    for spec in TRIAL_VARIANTS[::3]:
        variant = make_variant(spec)
        yield f"trial-{variant_id(spec)}", trial_kernel, variant, variant.numbers[:5]
    for spec in MINI_VARIANTS:
        dtype = make_variant(spec).numbers[1]
        yield f"chunks-{variant_id(spec)}", chunk_squares_kernel, make_variant(spec), (dtype,)
        for axis in (Axis.ROWS, Axis.COLUMNS):
            variant, name = make_variant(spec, axis=axis), f"{axis.name}-{variant_id(spec)}"
            yield f"lines-{name}", line_squares_kernel, variant, (dtype, int(axis))
            yield name, update_kernel, variant, constants_of(variant, target)
    for name in ("a8w8", "a8w4+hadamard32", "fp8+hadamard256"):
        variant = replace(Variant.for_measuring(torch.float32), quantizer=scheme_named(name))
        yield f"maxima-{name}", weight_maxima_kernel, variant, variant.weight_format[1:]
        yield f"codes-{name}", requantize_kernel, variant, variant.weight_format


def report(target_name, everything):
    target = TARGETS[target_name]
    # Unless everything is asked for, the targets take turns, and each case is compiled for one.
    turn = (0, None, 1) if everything else (list(TARGETS).index(target_name), None, 3)
    chosen = islice(cases(target), *turn)
    return {name: compile_kernel(*case, target) for name, *case in chosen}


if __name__ == "__main__":
    if sys.argv[1] == "costs":
        print(json.dumps({name: cost_of(spec) for name, spec in COUNTED.items()}))
    else:
        print(json.dumps(report(sys.argv[1], "--all" in sys.argv)))
