"""Lists the tests and benchmarks of each group, and the packages that they need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Packages go by the names under which they are imported.
ALWAYS_NEEDED = ("torch", "triton", "hjson", "psutil", "pydantic", "safetensors")
TEST_RUNNER = ("pytest", "pytest_timeout", "xdist")
GPU_TESTS = ("-m", "gpu or triton")


class Tests(NamedTuple):
    """The GPU tests in some files, which one run of pytest divides among its workers."""

    name: str
    files: Sequence[str]
    workers: int  # On 16 cores or more. Each keeps its own ranks, and they all share the GPUs.
    packages: Sequence[str] = ()
    selection: Sequence[str] = GPU_TESTS


class Benchmark(NamedTuple):
    """A module to run by itself, with its arguments on a GPU and those of the rehearsal."""

    module: str
    arguments: str
    rehearsal: str = "--model tiny --rounds 1"

    @property
    def name(self) -> str:
        return f"{self.module} {self.arguments}".strip()


Part = Tests | Benchmark

GROUPS: dict[str, list[Part]] = {
    "kernels": [
        Tests(
            "kernels",
            [
                "tests/kernels/test_kernels.py",
                "tests/kernels/test_tickets.py",
                "tests/kernels/test_requantization.py",
                "tests/formats/test_formats.py",
                "tests/optimizers/test_adam.py",
                "tests/optimizers/test_average.py",
            ],
            workers=14,  # Nearly all of their time goes into compiling.
            packages=["hypothesis"],
        )
    ],
    "nccl": [
        Tests(
            "nccl",
            [
                "tests/test_gpu_check.py",  # It tells a fault of the machine from one of ours.
                "tests/engine/test_gpu.py",
                "tests/engine/test_delayed_streams.py",
                "tests/gradients/test_nccl.py",
                "tests/gradients/test_averaged_grad.py",
                "tests/state/test_lone_saves.py",
                "tests/sharding/test_overlap.py",
            ],
            workers=6,
        )
    ],
    "features": [
        Tests(
            "features",
            [
                "tests/engine/test_features_on_nccl.py",
                "tests/offload/test_offload.py",
                "tests/offload/test_pinning.py",
                "tests/offload/test_streamed_weights.py",
                "tests/optimizers/test_lora_pro_sharded.py",
                "tests/quant/test_grouped_layers.py",
                "tests/quant/test_grouped_training.py",
                "tests/quant/test_quantized_handling.py",
                "tests/quant/test_quantized_layers.py",
                "tests/quant/test_quantized_training.py",
            ],
            workers=4,
            packages=["hypothesis", "numpy", "peft", "transformers"],
        ),
        Tests("large tensors", ["tests/engine/test_parameters.py"], workers=1),
    ],
    "integrations": [
        Tests(
            "integrations",
            [
                "tests/integrations/test_dropin.py",
                "tests/integrations/test_dropin_checkpoints.py",
                "tests/integrations/test_dropin_habits.py",
                "tests/integrations/test_dropin_members.py",
                "tests/integrations/test_transformers.py",
                "tests/integrations/test_inside_deepspeed.py",
                "tests/integrations/test_inside_deepspeed_checkpoints.py",
            ],
            workers=4,
            packages=["accelerate", "deepspeed", "pytorch_optimizer", "transformers"],
        )
    ],
    "benchmarks": [
        Benchmark(
            "benchmarks.offload",
            "--model 550M --no-files",
            "--model tiny --rounds 1 --streamed --tokens 16",
        ),
        Benchmark("benchmarks.gpu_goals", "", "--models tiny tiny --rounds 1"),
        Benchmark("benchmarks.host", "--rounds 21", "--rounds 1 --no-launches"),
        Benchmark("benchmarks.step", "--cases graphs fp32 groups requantization"),
        Benchmark("benchmarks.grouped_product", "", "--tokens 8 --shapes 64x64 --rounds 1"),
        Benchmark("benchmarks.lora_step", "--rounds 5"),
        Benchmark("benchmarks.muon_step", "--ranks", "--model tiny --rounds 1 --ranks --one-rank"),
        Benchmark("benchmarks.bandwidth", "--model 550M"),
        Benchmark(
            "benchmarks.step",
            "--model 550M --rounds 5 --cases fp32 bf16 int8 smallest lamb adam_mini",
        ),
    ],
}


def packages_for(parts: Sequence[Part]) -> list[str]:
    needed = set[str](ALWAYS_NEEDED)
    for part in parts:
        if isinstance(part, Tests):
            needed.update(TEST_RUNNER, part.packages)
    return sorted(needed)


def rehearsal_of(parts: Sequence[Part]) -> list[Part]:
    """Returns what a CPU runs in their place: tiny benchmarks, and one interpreted kernel's test.

    Every test file is collected. The GPU tests' twins are left to `make test`.
    """
    tiny = [p._replace(arguments=p.rehearsal) for p in parts if isinstance(p, Benchmark)]
    rehearsed = list[Part](dict.fromkeys(tiny))
    if files := [file for part in parts if isinstance(part, Tests) for file in part.files]:
        files = list(dict.fromkeys(["tests/kernels/test_kernels.py", *files]))
        selection = *GPU_TESTS, "-k", "test_a_skipped_step_writes_nothing"
        rehearsed.insert(0, Tests("tests", files, workers=1, selection=selection))
    return rehearsed
