"""Compiles the Triton kernels for a GPU that need not be present, and prints what came out.

A script, because the interpreter that the other tests use must be off from the first import.
"""

import json
import re
import sys

import triton
from test_kernels import VARIANTS, make_variant, variant_id
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sharded_optim.kernels.triton.adam import adam_kernel, sum_of_squares_kernel
from sharded_optim.kernels.triton.backend import BLOCKS, LAUNCH_OPTIONS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {
    "chunk_rows": "*i32",
    "noise_key": "i32",
    **dict.fromkeys(["table", "steps", "skip"], "*i64"),
    **dict.fromkeys(["squares", "coefficients", "grad_factor"], "*fp64"),
}


def compile_kernel(kernel, constants, target):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name in kernel.arg_names if name not in TYPES]
    source = ASTSource(kernel, signature, dict(zip(names, constants, strict=True)))
    asm = triton.compile(source, target=target, options=LAUNCH_OPTIONS).asm
    text = asm.get("ptx") or asm["amdgcn"]
    wide_loads = r"ld\.global\S*\.(?:v4\.b32|v2\.b64)|global_load_dwordx4"
    return {
        "binary_bytes": len(asm.get("cubin") or asm["hsaco"]),
        "wide_loads": len(re.findall(wide_loads, text)),
        "inexact": sorted(set(re.findall(r"\w+\.(?:approx|full|\w+\.ftz)\S*", asm.get("ptx", "")))),
    }


if __name__ == "__main__":
    target, results = TARGETS[sys.argv[1]], {}
    for number, spec in enumerate(VARIANTS):
        constants = (*make_variant(spec).numbers, number % 2 == 0, True, BLOCKS)
        results[variant_id(spec)] = compile_kernel(adam_kernel, constants, target)
    for dtype in range(4):
        constants = dtype, True, BLOCKS
        results[f"squares-{dtype}"] = compile_kernel(sum_of_squares_kernel, constants, target)
    print(json.dumps(results))
