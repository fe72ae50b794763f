"""Both fused backends against the plain-torch one, on the same work tables."""

import itertools

import pytest
import torch

import sharded_optim as so
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIRST, MASTER, SECOND, SECOND_MAX, resolve_storage
from sharded_optim.kernels import select_backend
from sharded_optim.kernels.cpu._native import instruction_sets
from sharded_optim.kernels.cpu.backend import CpuBackend
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Batch, Operands, StepInputs, Variant

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64

# (weight, gradient, first moment, second moment, master, amsgrad, stochastic)
VARIANTS = [
    (F32, F32, "fp32", "fp32", "auto", False, False),
    (F32, BF16, "fp32", "fp32", "auto", True, False),
    (F64, F64, "fp32", "fp32", "auto", True, False),
    (BF16, BF16, "fp32", "fp32", "remainder", False, False),
    (BF16, F32, "fp32", "fp32", "fp32", False, False),
    (F16, F16, "fp32", "fp32", "fp32", False, False),
    (F32, F32, "int8", "int8", "auto", False, True),
    (BF16, BF16, "int8", "int8", "remainder", False, True),
    *(
        (*formats, stochastic)
        for formats in [
            (BF16, BF16, "int8", "int8", "remainder8", False),
            (BF16, F32, "bf16", "bf16", "none", True),
            (F16, F16, "fp8", "fp8", "none", True),
            (BF16, BF16, "fp16", "fp16", "fp16", False),
            (F16, F32, "fp8", "int8", "fp16", True),
        ]
        for stochastic in (True, False)
    ),
]
LENGTHS = (1, 255, 256, 2048, 4099)
# l2, beta1, 1 - beta1, beta2, 1 - beta2, shrink, step size, eps
COEFFICIENTS = (0.01, 0.9, 0.1, 0.99, 0.01, 0.999, 0.01, 1e-8)


def variant_id(spec):
    return "-".join(str(part).removeprefix("torch.") for part in spec)


def make_variant(spec):
    weight, grad, first, second, master, amsgrad, stochastic = spec
    storage = resolve_storage(so.Precision(first, second, master), weight, "a weight")
    return Variant(storage, grad, amsgrad, stochastic)


@pytest.fixture(params=[*instruction_sets(), "triton"])
def backend(request):
    """Triton runs on the GPU if there is one, and otherwise in its interpreter."""
    if request.param != "triton":
        return CpuBackend(request.param), torch.device("cpu")
    pytest.importorskip("triton")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return select_backend("triton", device), device


def make_work(variant, device, magnitude=1.0, misalign=0, start=512):
    """Operands with used state, each followed by a guard element that must stay untouched."""
    generator = torch.Generator().manual_seed(0)
    storage, guarded, operands, grads = variant.storage, [], [], []

    def random(length):
        decades = torch.rand(length, generator=generator) * -4
        return (torch.randn(length, generator=generator) * 10**decades).to(storage.compute_dtype)

    def keep(tensor):
        padded = torch.cat([tensor.new_ones(misalign), tensor, tensor.new_ones(1)]).to(device)
        guarded.append(padded)
        return padded[misalign:-1]

    for parameter, length in enumerate(LENGTHS):
        weight, master = storage.master_codec.encode(random(length), storage.weight, None)
        weight[1::7], weight[2::11] = 0.0, -0.375  # Writes from outside.
        state = {FIRST: random(length) * magnitude, SECOND: (random(length) * magnitude) ** 2}
        if variant.amsgrad:
            state[SECOND_MAX] = (random(length) * magnitude) ** 2
        state = {key: storage.moment_codec(key).encode(x, None) for key, x in state.items()}
        state |= {MASTER: master} if master else {}
        state = {key: Stored(*map(keep, stored.tensors())) for key, stored in state.items()}
        operands.append(Operands(parameter, start, keep(weight), state))
        grads.append(keep((random(length) * magnitude).to(variant.grad_dtype)))
    return operands, grads, guarded


def run_adam(backend, device, variant, skip=0, coefficients=COEFFICIENTS, poison=None, **work):
    operands, grads, guarded = make_work(variant, device, **work)
    if poison is not None:
        grads[-1][300] = poison
    batch = Batch(variant, operands, backend.chunk)
    batch.bind(grads)
    table = torch.tensor([coefficients] * len(LENGTHS), dtype=F64, device=device)
    table[:, 6] *= torch.arange(1, len(LENGTHS) + 1, device=device)
    inputs = StepInputs(
        table,
        torch.arange(3, 3 + len(LENGTHS), device=device),
        torch.tensor(0.3, dtype=F64, device=device),
        torch.tensor(skip, device=device),
        12345,
    )
    return backend.adam(batch, inputs, measure=not skip), [tensor.cpu() for tensor in guarded]


def assert_same_as_reference(backend, variant, **options):
    ours_total, ours = run_adam(*backend, variant, **options)
    total, theirs = run_adam(ReferenceBackend(), torch.device("cpu"), variant, **options)
    torch.testing.assert_close(ours_total.cpu(), total, rtol=1e-12, atol=0, equal_nan=True)
    for mine, reference in zip(ours, theirs, strict=True):
        # torch's float64 root can be a step off, and there is no wider type to take it in.
        atol = 1e-15 if mine.dtype == F64 else 0
        torch.testing.assert_close(mine, reference, rtol=0, atol=atol, equal_nan=True)


@pytest.mark.parametrize("spec", VARIANTS, ids=variant_id)
def test_stores_the_bits_of_the_plain_rule(backend, spec):
    assert_same_as_reference(backend, make_variant(spec))


@pytest.mark.parametrize(
    "options",
    [
        {"misalign": 1},
        {"start": 2**32 - 1024},
        {"magnitude": 0.0, "coefficients": (0.0, *COEFFICIENTS[1:])},
        {"magnitude": 1e-19, "coefficients": (0.0, *COEFFICIENTS[1:])},
        {"magnitude": 1e18},
        {"coefficients": (*COEFFICIENTS[:-1], 0.0)},
    ],
    ids=["misaligned", "past-2^32", "zeros", "subnormal", "huge", "no-eps"],
)
@pytest.mark.parametrize("spec", [VARIANTS[i] for i in (3, 8, 14, 16)], ids=variant_id)
def test_edge_cases_match_the_plain_rule(backend, spec, options):
    assert_same_as_reference(backend, make_variant(spec), **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spec", [VARIANTS[i] for i in (3, 4, 5, 8, 10, 12, 14)], ids=variant_id)
def test_an_unguarded_nan_reaches_the_weight(backend, spec):
    _, tensors = run_adam(*backend, make_variant(spec), poison=float("nan"))
    assert tensors[-2][300].isnan()


def test_a_skipped_step_writes_nothing(backend):
    variant = make_variant(VARIANTS[8])
    for runner in (backend, (ReferenceBackend(), torch.device("cpu"))):
        _, after = run_adam(*runner, variant, skip=1)
        assert all(map(torch.equal, after, make_work(variant, "cpu")[2]))


@pytest.mark.parametrize(
    ("dtype", "special"), list(itertools.product([F32, BF16, F16, F64], ["max", "inf", "nan"]))
)
def test_sum_of_squares_is_finite_exactly_when_the_gradients_are(backend, dtype, special):
    backend, device = backend
    variant = make_variant((dtype, dtype, "fp32", "fp32", "auto", False, False))
    operands, grads, _ = make_work(variant, device)
    grads[-1][-1] = min(torch.finfo(dtype).max, 1e150) if special == "max" else float(special)
    batch = Batch(variant, operands, backend.chunk)
    batch.bind(grads)
    expected = torch.cat(grads).double().square().sum()
    assert expected.isfinite() == (special == "max")
    total = backend.sum_of_squares(batch)
    torch.testing.assert_close(total, expected, rtol=1e-12, atol=0, equal_nan=True)
