"""Compiles the Triton kernels for a GPU that need not be present, and prints what came out.

A script, because the interpreter that the other tests use must be off from the first import.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import islice, product
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from sharded_optim.kernels.formulas import Formula
from sharded_optim.kernels.triton import launcher
from sharded_optim.kernels.triton.backend import BLOCKS_IN_TILE, TritonBackend
from sharded_optim.kernels.triton.prepare import prepare_kernel
from sharded_optim.kernels.work import Conditioning, Scaling
from sharded_optim.layout.blocks import Axis
from sharded_optim.quant import coding
from sharded_optim.quant import triton_products as products
from sharded_optim.quant.schemes import scheme_named
from tests.kernels.test_kernels import (
    BF16,
    F32,
    MINI_VARIANTS,
    MIXED_AXES,
    ONE_MOMENT_VARIANTS,
    TRIAL_VARIANTS,
    VARIANTS,
    fields_in_8_bits,
    make_batch,
    make_blocks,
    make_inputs,
    make_sums,
    make_tables,
    make_variant,
    variant_id,
)
from tests.kernels.test_requantization import GROUPED, grouped_batch

CPU = torch.device("cpu")
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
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


class DriverlessBackend(TritonBackend):
    """Compiles through Triton's own entry points, with a driver that only records launches."""

    def __init__(self, target):
        self.architecture = target.arch if target.backend == "cuda" else 0
        self.threads, self.driver = launcher.WARPS * target.warp_size, mock.MagicMock()
        self.driver.get_current_target.return_value = target
        self.driver.get_current_device.return_value = 0
        self.driver.launcher_cls.return_value = self.launches = mock.Mock()
        self.driver.utils.get_device_properties.return_value = {"max_shared_mem": 48 << 10}
        self.driver.utils.load_binary.return_value = "module", "function", 0, 0, 1024
        triton.runtime.driver.set_active(self.driver)

    def assembly_of(self, call):
        """Returns that of the last kernel that `call` launches."""
        with mock.patch.object(launcher, "_compiled", {}) as compiled:
            call(self)
        return list(compiled.values())[-1].asm


def aligned_batch(backend, variant, **work):
    batch, _ = make_batch(backend, CPU, variant, **work)
    batch.aligned = True
    return batch


def update(backend, variant, measures=False, trusts=False, **work):
    batch = aligned_batch(backend, variant, **work)
    inputs = make_inputs(batch)._replace(trial_squares=make_sums(CPU, 2).totals if trusts else None)
    if variant.averages:
        inputs = inputs._replace(average_gains=torch.ones(3, dtype=torch.float64))
    backend.update(batch, inputs, make_sums(CPU) if measures else None)


def trial(backend, variant):
    batch = aligned_batch(backend, variant)
    backend.trial(batch, make_inputs(batch), make_sums(CPU, 2))


def measure(backend, variant, **work):
    backend.measure(aligned_batch(backend, variant, **work), make_sums(CPU))


def prepare(backend, conditioning, measured=True, is_total=False):
    tables, squares = make_tables(3, CPU)
    squares = squares.sum() if is_total else squares
    backend.prepare(tables, squares if measured else None, conditioning)


def update_blocks(backend):
    backend.update_blocks(*make_blocks([(1, 1, False)], torch.float32, CPU))


def find_maxima(backend, variant):
    batch = aligned_batch(backend, variant)
    backend.update(batch, make_inputs(batch), maxima=torch.zeros(1))


def requantize(backend, variant):
    backend.requantize(aligned_batch(backend, variant), Scaling(torch.ones(1), torch.tensor(0)))


def code_groups(backend, case):
    batch, *_ = grouped_batch(backend, CPU, *case)
    batch.aligned = True
    backend.update(batch, make_inputs(batch))


def report_products(target_name):
    """Of the kernels of grouped layers, which Triton launches itself."""
    DriverlessBackend(TARGETS[target_name])
    found, inputs = {}, torch.ones(128, 512, dtype=BF16)

    def record(kernel, name, *arguments, **options):
        asm = type(kernel).run(kernel, *arguments, **options).asm
        text = asm.get("ptx") or asm["amdgcn"]
        found[f"{kernel.__name__}-{name}"] = {
            "spilled_bytes": spilled_bytes(asm),
            "multiplies_int8": bool(re.search(r"mma\S*\.s8\.s8|v_mfma_i32\w*_i8", text)),
        }

    for name in ("a8w8+group32", "a8w4+group32", "a8w8+group256"):
        scheme = scheme_named(name)
        coded = *coding.encode(scheme, inputs), scheme, BF16
        for kernel in (products.round_kernel, products.product_kernel, products.decode_kernel):
            kernel.run = partial(record, kernel, name)
        products.grouped_product(inputs, *coded), products.decode(*coded)
    return found


def cost_of(backend, spec):
    asm = backend.assembly_of(partial(update, variant=make_variant(spec)))
    return {
        "instructions": len(full_tile_loop(asm)) / (BLOCKS_IN_TILE * 256 // backend.threads),
        "registers": resource_used(asm, "REG"),
        "spilled_bytes": spilled_bytes(asm),
        "converts_fp8": "e4m3x2" in asm["ptx"],
    }


def widenings_of(backend, spec, axis):
    """How many fp32 values a thread converts to fp64, for each that it loads in its main loop."""
    ptx = backend.assembly_of(partial(measure, variant=make_variant(spec), axes=[axis]))["ptx"]
    loaded = ptx.count("ld.global.v4.b32") * 16 // spec[1].itemsize
    return ptx.count("cvt.f64.f32") / loaded


def inspect_kernel(backend, call):
    asm, variant = backend.assembly_of(call), call.keywords.get("variant")
    text = asm.get("ptx") or asm["amdgcn"]
    # AMD's wavefronts are twice as wide, so a thread has half as many elements.
    elements = BLOCKS_IN_TILE * 256 // backend.threads
    loads = variant.grad_dtype.itemsize if variant else 0
    stores = variant.storage.weight.itemsize if call.func is update else 0
    stores = 0.5 if call.func is requantize else stores
    inexact = set(re.findall(r"\w+\.(?:approx|full|\w+\.ftz)\S*", asm.get("ptx", "")))
    if call.func is update and fields_in_8_bits(variant):
        inexact -= APPROXIMATIONS
    return {
        "loads_are_wide": widest(text, "ld", "load") >= min(16, elements * loads),
        "stores_are_wide": widest(text, "st", "store") >= min(16, elements * stores // 4 * 4),
        "spilled_bytes": spilled_bytes(asm),
        "inexact": sorted(inexact),
    }


def cases():
    """Yields a name, and a call that takes the backend."""
    for number, spec in enumerate(VARIANTS):
        variant = make_variant(spec, has_gaps=number == 8)
        options = {"measures": number % 2 == 0, "trusts": number % 4 == 3}
        yield variant_id(spec), partial(update, variant=variant, **options)
    for spec in ONE_MOMENT_VARIANTS[::4]:
        yield variant_id(spec), partial(update, variant=make_variant(spec))
    for spec in TRIAL_VARIANTS[::3]:
        yield f"trial-{variant_id(spec)}", partial(trial, variant=make_variant(spec))
    for spec in MINI_VARIANTS:
        variant, name = make_variant(spec), variant_id(spec)
        yield f"chunks-{name}", partial(measure, variant=variant)
        yield f"lines-{name}", partial(measure, variant=variant, axes=(Axis.ROWS, Axis.COLUMNS))
        yield f"mixed-sums-{name}", partial(measure, variant=variant, axes=MIXED_AXES)
        yield f"mixed-{name}", partial(update, variant=variant, axes=MIXED_AXES)
    for name in ("a8w8", "a8w4+hadamard32", "fp8+hadamard256"):
        variant = replace(make_variant(VARIANTS[0]), quantizer=scheme_named(name))
        yield f"maxima-{name}", partial(find_maxima, variant=variant)
        yield f"codes-{name}", partial(requantize, variant=variant)
    for case in GROUPED[::3] + GROUPED[4:6] + GROUPED[7:]:
        yield f"groups-{case}", partial(code_groups, case=case)
    yield "prepare", partial(prepare, conditioning=Conditioning(torch.tensor(2.0), 1.0, True))
    yield "prepare-unmeasured", partial(prepare, conditioning=Conditioning(), measured=False)
    yield "blocks", partial(update_blocks)
    yield (
        "prepare-total",
        partial(prepare, conditioning=Conditioning(torch.tensor(2.0), 1.0, True), is_total=True),
    )
    holding = BF16, BF16, "fp32", "fp32", "remainder", Formula.HOLD, False
    for spec in (VARIANTS[0], COUNTED["bf16-int8-remainder8"], holding):
        yield (
            f"average-{variant_id(spec)}",
            partial(update, variant=make_variant(spec, averages=True)),
        )


def report(target_name, everything):
    backend = DriverlessBackend(TARGETS[target_name])
    # Unless everything is asked for, the targets take turns, and each case is compiled for one.
    turn = (0, None, 1) if everything else (list(TARGETS).index(target_name), None, 3)
    return {name: inspect_kernel(backend, call) for name, call in islice(cases(), *turn)}


def report_launches():
    """Launches one kernel with values and addresses on which Triton would specialise."""
    backend, launches = DriverlessBackend(TARGETS["sm_90"]), []
    scales = torch.ones(2), torch.ones(2)[1:], torch.ones(2), torch.ones(1, dtype=torch.float64)
    for stream, (count, scale) in enumerate(zip((1, 16, 300, 1), scales, strict=True)):
        backend.driver.get_current_stream.return_value = stream
        tables, _ = make_tables(count, CPU)
        with mock.patch.object(prepare_kernel, "run", wraps=prepare_kernel.run) as binding:
            backend.prepare(tables, None, Conditioning(scale, count / 10))
        sent, source = backend.launches.call_args.args, backend.driver.launcher_cls.call_args[0][0]
        named = dict(zip(prepare_kernel.arg_names, sent[9:], strict=True))
        launches.append(
            {
                "was_bound": binding.called,
                "grid_and_stream": sent[:4],
                "has_own_arguments": named["loss_scale"] is scale and named["parameters"] == count,
                "types": [
                    source.signature[n] for n in ("loss_scale", "max_norm_bits", "parameters")
                ],
                "assumptions": [str(each) for each in source.attrs.values() if each],
            }
        )
    return launches


if __name__ == "__main__":
    if sys.argv[1] == "costs":
        sm_90 = DriverlessBackend(TARGETS["sm_90"])
        print(json.dumps({name: cost_of(sm_90, spec) for name, spec in COUNTED.items()}))
    elif sys.argv[1] == "widenings":
        sm_80, pairs = DriverlessBackend(TARGETS["sm_80"]), product(MINI_VARIANTS[::2], Axis)
        print(json.dumps([widenings_of(sm_80, spec, axis) for spec, axis in pairs]))
    elif sys.argv[1] == "launches":
        print(json.dumps(report_launches()))
    elif sys.argv[1] == "products":
        print(json.dumps(report_products(sys.argv[2])))
    else:
        print(json.dumps(report(sys.argv[1], "--all" in sys.argv)))
