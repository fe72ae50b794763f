"""Both fused backends against the plain-torch one, on the same work tables."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from simulated_nvidia import simulated_instructions
from torch.utils._python_dispatch import TorchDispatchMode
from training import RULES, assert_same_bits, ours, under_rule

import sharded_optim as so
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIRST, MASTER, SECOND, SECOND_MAX, resolve_storage
from sharded_optim.kernels import select_backend
from sharded_optim.kernels.formulas import Coefficients
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Batch, Formula, Operands, StepInputs, Variant
from sharded_optim.layout.blocks import Axis, Lines
from sharded_optim.layout.box import Numbering

try:
    from sharded_optim.kernels.cpu._native import instruction_sets
    from sharded_optim.kernels.cpu.backend import CpuBackend
except ImportError:  # `make gpu-check` needs no build. Other tests fail without one.
    instruction_sets = list

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64

# (weight, gradient, first moment, second moment, master, formula, stochastic)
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
    (F32, F32, "int8", "fp32", "auto", False, True),
]
MINI_VARIANTS = [
    (F32, F32, "fp32", "fp32", "auto", False, False),
    (F64, F64, "fp32", "fp32", "auto", False, False),
    (BF16, BF16, "int8", "fp32", "remainder8", False, True),
    (F16, F32, "fp8", "fp32", "fp16", False, True),
]
ONE_MOMENT_VARIANTS = [
    (weight, grad, first, "fp32", master, formula, stochastic)
    for formula in (Formula.LION, Formula.SGD, Formula.SGD_MOMENTUM)
    for weight, grad, first, master, stochastic in [
        (F32, F32, "fp32", "auto", False),
        (F64, F64, "fp32", "auto", False),
        (BF16, BF16, "fp32", "remainder", False),
        (BF16, F32, "bf16", "none", True),
        (BF16, BF16, "int8", "remainder8", True),
        (F16, F16, "fp8", "fp16", True),
        (F16, F32, "fp16", "fp32", False),
    ]
]
TRIAL_VARIANTS = [spec for spec in VARIANTS if not spec[5]] + MINI_VARIANTS[1:2]
REFERENCE = ReferenceBackend(), torch.device("cpu")
LENGTHS = (1, 255, 256, 2048, 5403)
COEFFICIENTS = Coefficients(0.3, 0.01, 0.9, 0.1, 0.99, 0.01, 0.999, 0.01, 1e-8, 1e-12, 1e-3)


def variant_id(spec):
    return "-".join(str(part).removeprefix("torch.") for part in spec)


def make_variant(spec, **rest):
    weight, grad, first, second, master, formula, stochastic = spec
    storage = resolve_storage(so.Precision(first, second, master), weight, "a weight")
    return Variant(storage, grad, Formula(formula), stochastic, **rest)


@pytest.fixture(params=[*instruction_sets(), "triton"])
def backend(request):
    """Triton runs on the GPU if there is one, and otherwise in its interpreter."""
    if request.param != "triton":
        return CpuBackend(request.param), torch.device("cpu")
    pytest.importorskip("triton")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return select_backend("triton", device), device


@pytest.fixture(
    params=[
        "simulated",
        pytest.param("sm_80", marks=pytest.mark.gpu),
        pytest.param("native", marks=pytest.mark.gpu),
    ]
)
def nvidia(request):
    """Triton with its approximations on. As sm_80, any card converts fp8 with integers."""
    pytest.importorskip("triton")
    from sharded_optim.kernels.triton.backend import TritonBackend

    if request.param == "simulated":
        if torch.cuda.is_available():
            pytest.skip("the interpreter is off where there is a GPU")
        device = torch.device("cpu")
    elif torch.version.cuda is None:
        pytest.skip("only NVIDIA's GPUs approximate")
    else:
        device = torch.device("cuda", 0)
    runner = TritonBackend(device)
    if request.param != "native":
        runner.architecture = 80
    with simulated_instructions() if request.param == "simulated" else contextlib.nullcontext():
        yield runner, device


def fields_in_8_bits(variant):
    fields = {
        Formula.ADAM: [FIRST] if variant.axis else [FIRST, SECOND],
        Formula.AMSGRAD: [FIRST, SECOND, SECOND_MAX],
        Formula.SGD: [],
    }.get(variant.formula, [FIRST])
    return [field for field in fields if variant.storage.format_name(field) in ("fp8", "int8")]


def approximates(runner, variant):
    return getattr(runner, "architecture", 0) != 0 and bool(fields_in_8_bits(variant))


def lines_of(axis, width, start, length):
    if axis == Axis.COLUMNS:
        return Lines(axis, width, 0, width)
    return Lines(axis, width, start // width, (start + length - 1) // width - start // width + 1)


def make_work(variant, device, magnitude=1.0, misalign=0, start=512, width=37, **places):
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
        if variant.formula > Formula.AMSGRAD:
            state = {} if variant.formula == Formula.SGD else {FIRST: state[FIRST]}
        if variant.formula == Formula.AMSGRAD:
            state[SECOND_MAX] = (random(length) * magnitude) ** 2
        state = {key: storage.moment_codec(key).encode(x, None) for key, x in state.items()}
        state |= {MASTER: master} if master else {}
        state = {key: Stored(*map(keep, stored.tensors())) for key, stored in state.items()}
        if variant.axis:
            del state[SECOND]
            lines_at = sum(other.lines.total for other in operands)
            places |= {"lines": lines_of(variant.axis, width, start, length), "lines_at": lines_at}
        operands.append(
            Operands(parameter, start, length, keep(weight), state, 3 * parameter, **places)
        )
        grads.append(keep((random(length) * magnitude).to(variant.grad_dtype)))
    return operands, grads, guarded


def make_batch(backend, device, variant, poison=None, **work):
    operands, grads, guarded = make_work(variant, device, **work)
    if poison is not None:
        grads[-1][300] = poison
    batch = Batch(variant, operands, backend.chunk, device)
    batch.bind(grads)
    return batch, guarded


def make_inputs(batch, skip=0, **coefficients):
    device, last = batch.device, batch.operands[-1]
    table = torch.tensor([COEFFICIENTS._replace(**coefficients)] * len(LENGTHS), dtype=F64)
    table[:, Coefficients._fields.index("step_size")] *= torch.arange(1, len(LENGTHS) + 1)
    inverses = 10 ** (torch.arange(last.lines_at + last.lines.total + 1, dtype=F64) * 1.7 % 7)
    steps = torch.arange(3, 3 + len(LENGTHS))
    return StepInputs(*(t.to(device) for t in (table, steps, torch.tensor(skip), inverses)), 12345)


def chunk_sums(device):
    """Three places a parameter, which is enough for any backend's chunks."""
    return torch.zeros(len(LENGTHS), 3, dtype=F64, device=device)


def run_update(backend, device, variant, skip=0, coefficients=None, measures=True, **work):
    """Returns the sums of squares, every tensor with its guards, and the operands among them."""
    batch, guarded = make_batch(backend, device, variant, **work)
    squares = chunk_sums(device)
    inputs = make_inputs(batch, skip, **(coefficients or {}))
    backend.update(batch, inputs, squares.view(-1) if measures and not skip else None)
    return squares.sum(dim=1).cpu(), [tensor.cpu() for tensor in guarded], batch.operands


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_moment_within_a_code(field, name, found, expected):
    """The values are the plain rule's, and so is the noise. Only their encoding approximates."""
    found = found.to("cpu")
    if name not in ("fp8", "int8"):
        assert_equal(found.tensors(), expected.tensors())
        return
    # This scale comes from a root. The others come from the values.
    slack = 2.0**-21 if name == "fp8" and field != FIRST else 0
    torch.testing.assert_close(found.scales, expected.scales, rtol=slack, atol=0, equal_nan=True)
    has_meaning = ~expected.element_scales().isnan()
    distances = (found.codes.int() - expected.codes.int()).abs() * has_meaning
    # A level is off by less than 2^-13 of a code, so a bias would show as too many differences.
    assert distances.max() <= 1 and distances.sum() <= 2 + len(distances) / 1000


def assert_weights_within_a_code(storage, before, found, expected):
    def decode(operands):
        master = operands.state.get(MASTER)
        return storage.master_codec.decode(operands.weight.cpu(), master and master.to("cpu"))

    before, found, expected = (decode(operands).double() for operands in (before, found, expected))
    finite = expected.isfinite()
    assert_equal(found[~finite], expected[~finite])
    errors, sizes = (found - expected).abs()[finite], expected.abs()[finite]
    # The root, the reciprocal and both sides' roundings leave the step off by less than 2^-20.
    of_step = 2.0**-20 * (before.abs()[finite] + sizes) + 2.0**-125
    of_weight = torch.finfo(storage.weight)
    code = {
        "none": (sizes + of_weight.smallest_normal) * of_weight.eps,
        "fp16": sizes * 2.0**-10,
        "remainder8": sizes * 2.0**-15,
    }.get(storage.master, 0)
    assert (errors <= of_step + code).all()
    assert (errors > of_step).sum() <= 2 + len(errors) / 100


def assert_same_as_reference(backend, variant, **options):
    """Every bit is demanded, except what 8-bit moments on an NVIDIA GPU may change."""
    our_total, found, our_operands = run_update(*backend, variant, **options)
    total, theirs, operands = run_update(*REFERENCE, variant, **options)
    torch.testing.assert_close(our_total, total, rtol=1e-12, atol=0, equal_nan=True)
    if not approximates(backend[0], variant):
        for mine, reference in zip(found, theirs, strict=True):
            # torch's float64 root can be one step off, and there is no wider type to take it in.
            slack = 1e-15 if mine.dtype == F64 else 0
            torch.testing.assert_close(mine, reference, rtol=slack, atol=slack, equal_nan=True)
        return
    guards = [*range(options.get("misalign", 0)), -1]
    assert all((tensor[guards] == 1).all() for tensor in found)
    untouched = run_update(*REFERENCE, variant, **options | {"skip": 1})[2]
    for before, mine, reference in zip(untouched, our_operands, operands, strict=True):
        for field in reference.state.keys() - {MASTER}:
            name = variant.storage.format_name(field)
            assert_moment_within_a_code(field, name, mine.state[field], reference.state[field])
        if SECOND in reference.state:
            assert_weights_within_a_code(variant.storage, before, mine, reference)
        else:  # Without a second moment there is no root or quotient in the step.
            assert_equal(mine.weight.cpu(), reference.weight)
            if MASTER in reference.state:
                master = mine.state[MASTER].to("cpu")
                assert_equal(master.tensors(), reference.state[MASTER].tensors())


@pytest.mark.parametrize("spec", VARIANTS + ONE_MOMENT_VARIANTS, ids=variant_id)
def test_stores_the_bits_of_the_plain_rule(backend, spec):
    assert_same_as_reference(backend, make_variant(spec))


@pytest.mark.parametrize("width", [1, 37, 300])
@pytest.mark.parametrize("axis", [Axis.ROWS, Axis.COLUMNS])
@pytest.mark.parametrize("spec", MINI_VARIANTS, ids=variant_id)
@pytest.mark.sampled(2)
def test_adam_mini_stores_the_bits_of_the_plain_rule(backend, spec, axis, width):
    assert_same_as_reference(backend, make_variant(spec, axis=axis), width=width)


@pytest.mark.parametrize("run", [1, 37, 1000])
def test_noise_follows_a_box_with_gaps(backend, run):
    variant = make_variant(VARIANTS[8], has_gaps=True)
    assert_same_as_reference(backend, variant, numbering=Numbering(2**32 - 3000, run, 3 * run))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spec", TRIAL_VARIANTS, ids=variant_id)
def test_a_trial_measures_what_the_plain_rule_would_do_and_changes_no_moment(backend, spec):
    results = []
    for runner, device in (backend, REFERENCE):
        batch, _ = make_batch(runner, device, make_variant(spec))
        moments = [o.state[field].codes for o in batch.operands for field in (FIRST, SECOND)]
        before, sums = (
            [codes.clone() for codes in moments],
            (chunk_sums(device), chunk_sums(device)),
        )
        runner.trial(
            batch, make_inputs(batch, eps=0.0, eps_inside=0.0), *(s.view(-1) for s in sums)
        )
        assert all(map(torch.equal, moments, before))
        results.append(torch.stack(sums).sum(dim=2).cpu())
    assert results[1][1].min() > 0
    torch.testing.assert_close(*results, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("dtype", "width", "start", "length"),
    [
        (F32, 37, 512, 4099),
        (BF16, 1040, 2048, 40 * 1040),
        (F16, 1, 0, 70),
        (F64, 1500, 2**33, 300),
        (F32, 64, 0, 4096),
    ],
)
@pytest.mark.parametrize("axis", [Axis.ROWS, Axis.COLUMNS])
def test_each_line_gets_its_own_squares(backend, axis, dtype, width, start, length):
    grad = torch.randn(length, generator=torch.Generator().manual_seed(0)).to(dtype)
    lines, places = lines_of(axis, width, start, length), torch.arange(start, start + length)
    numbers = places // width - lines.first if axis == Axis.ROWS else places % width
    once = torch.zeros(lines.total, dtype=F64).index_add_(0, numbers, grad.double() ** 2)
    operands = [Operands(i, start, length, lines=lines, lines_at=i * lines.total) for i in range(2)]
    for runner, device in (backend, REFERENCE):
        variant = Variant.for_measuring(dtype, axis)
        batch = Batch(variant, operands, runner.line_chunks[axis], device, by_lines=True)
        batch.bind([grad.to(device), grad.to(device) * 2])
        squares = torch.full((2 * lines.total + 1,), -1, dtype=F64, device=device)
        runner.line_squares(batch, squares)
        expected = torch.cat([once, 4 * once, -once.new_ones(1)])
        torch.testing.assert_close(squares.cpu(), expected, rtol=1e-12, atol=0)


EDGES = {
    "misaligned": {"misalign": 1},
    "past-2^32": {"numbering": Numbering(origin=2**32 - 1001)},
    "zeros": {"magnitude": 0.0, "coefficients": {"l2": 0.0}},
    "subnormal": {"magnitude": 1e-19, "coefficients": {"l2": 0.0}},
    "huge": {"magnitude": 1e18},
    "no-eps": {"coefficients": {"eps": 0.0, "eps_inside": 0.0}},
}


@pytest.mark.parametrize("options", EDGES.values(), ids=EDGES)
@pytest.mark.parametrize("spec", [VARIANTS[i] for i in (3, 8, 14, 16)], ids=variant_id)
def test_edge_cases_match_the_plain_rule(backend, spec, options):
    assert_same_as_reference(backend, make_variant(spec), **options)


EIGHT_BIT_VARIANTS = [
    spec for spec in VARIANTS + ONE_MOMENT_VARIANTS if fields_in_8_bits(make_variant(spec))
]
INT8 = VARIANTS[6]
FP8 = (F32, F32, "fp8", "fp8", "auto", True, True)
# Without these terms, gradients and moments of any size reach the root and the quotient unchanged.
BARE = {"l2": 0.0, "decay": 0.0, "eps_inside": 0.0}
EXTREMES = {
    "subnormal-without-eps": {"magnitude": 1e-20, "coefficients": BARE | {"eps": 0.0}},
    "subnormal-eps": {"magnitude": 1e-39, "coefficients": BARE | {"eps": 1e-40}},
    "zero-over-zero": {"magnitude": 0.0, "coefficients": BARE | {"eps": 0.0}},
    "largest-scales": {"poison": 3e38, "coefficients": {"grad_factor": 1.0, "gain": 1.0}},
    "inf": {"poison": torch.inf},
    "nan": {"poison": -torch.nan},
}


@pytest.mark.parametrize("spec", EIGHT_BIT_VARIANTS, ids=variant_id)
def test_approximations_stay_within_a_code(nvidia, spec):
    assert_same_as_reference(nvidia, make_variant(spec), measures=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", EXTREMES.values(), ids=EXTREMES)
@pytest.mark.parametrize("spec", [INT8, FP8], ids=variant_id)
def test_approximations_hold_at_the_ends_of_the_range(nvidia, spec, options):
    assert_same_as_reference(nvidia, make_variant(spec), measures=False, **options)


@pytest.mark.parametrize("spec", [VARIANTS[8], FP8, VARIANTS[13]], ids=variant_id)
def test_approximations_give_the_same_bits_on_every_path(nvidia, spec):
    """Which path an element takes depends on the world size."""
    runner, device = nvidia

    def run(variant, piece=1 << 20, measures=False, **work):
        operands, grads, _ = make_work(variant, device, **work)
        whole, grad = operands[3], grads[3]
        begins = range(0, whole.length, piece)
        parts = [whole.part(at, min(at + piece, whole.length), runner.chunk) for at in begins]
        batch = Batch(variant, parts, runner.chunk, device)
        batch.bind(grad.split(piece))
        runner.update(batch, make_inputs(batch), chunk_sums(device).view(-1) if measures else None)
        return whole.weight, {field: kept.tensors() for field, kept in whole.state.items()}

    variant = make_variant(spec)
    in_full_tiles = run(variant)
    assert_same_bits(run(variant, piece=256), in_full_tiles)
    assert_same_bits(run(variant, misalign=1), in_full_tiles)
    assert_same_bits(run(variant, measures=True), in_full_tiles)
    in_a_box = run(replace(variant, has_gaps=True), numbering=Numbering(0, 37, 37))
    assert_same_bits(in_a_box, in_full_tiles)


STREAMED = [
    (F32, F32, "auto"),
    *itertools.product([BF16], [F32, BF16], ["remainder", "remainder8"]),
]


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("weight", "grad", "master"), STREAMED, ids=str)
def test_the_loops_that_measure_nothing_match_the_plain_rule(isa, weight, grad, master):
    backend = CpuBackend(isa), torch.device("cpu")
    spec = weight, grad, "fp32", "fp32", master, False, master == "remainder8"
    assert_same_as_reference(backend, make_variant(spec), measures=False)
    for axis, width in itertools.product([Axis.ROWS, Axis.COLUMNS], [1, 37, 512, 10_000]):
        variant = make_variant(spec, axis=axis)
        assert_same_as_reference(backend, variant, width=width, measures=False)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize(("weight", "grad", "master"), STREAMED, ids=str)
def test_the_loops_for_plain_adamw_match_the_plain_rule(isa, moments, weight, grad, master):
    gaps = [{"numbering": Numbering(7, run, 3 * run)} for run in (1000, 10_000)]
    poisons = [{"poison": value} for value in (torch.nan, -torch.nan, torch.inf)]
    for options in ({}, *EDGES.values(), *gaps, *poisons):
        spec = weight, grad, moments, moments, master, False, moments == "int8"
        plain = options.get("coefficients", {}) | {"l2": 0.0, "eps_inside": 0.0, "decay": 0.0}
        assert_same_as_reference(
            (CpuBackend(isa), torch.device("cpu")),
            make_variant(spec, has_gaps=options in gaps),
            **options | {"coefficients": plain},
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spec", [VARIANTS[i] for i in (3, 4, 5, 8, 10, 12, 14)], ids=variant_id)
def test_an_unguarded_nan_reaches_the_weight(backend, spec):
    _, tensors, _ = run_update(*backend, make_variant(spec), poison=float("nan"))
    assert tensors[-2][300].isnan()


def test_a_skipped_step_writes_nothing(backend):
    variant = make_variant(VARIANTS[8])
    for runner in (backend, REFERENCE):
        _, after, _ = run_update(*runner, variant, skip=1)
        assert all(map(torch.equal, after, make_work(variant, "cpu")[2]))


@pytest.mark.parametrize(
    ("dtype", "special"), list(itertools.product([F32, BF16, F16, F64], ["max", "inf", "nan"]))
)
def test_sum_of_squares_is_finite_exactly_when_the_gradients_are(backend, dtype, special):
    backend, device = backend
    variant = make_variant((dtype, dtype, "fp32", "fp32", "auto", False, False))
    operands, grads, _ = make_work(variant, device)
    grads[-1][-1] = min(torch.finfo(dtype).max, 1e150) if special == "max" else float(special)
    batch = Batch(variant, operands, backend.chunk, device)
    batch.bind(grads)
    expected = torch.cat(grads).double().square().sum()
    assert expected.isfinite() == (special == "max")
    squares = chunk_sums(device)
    backend.chunk_squares(batch, squares.view(-1))
    torch.testing.assert_close(squares.sum(), expected, rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (19, 16, 223), (8, 300, 96), (13, 77, 8), (9, 5, 3)])
def test_thin_products(backend, shape):
    (backend, device), (rows, depth, columns) = backend, shape
    torch.manual_seed(0)
    left, right = (
        torch.randn(depth, rows + 2).to(device).T[:rows],
        torch.randn(depth, columns).to(device),
    )
    expected, guarded = (
        left.double() @ right.double(),
        torch.full((rows, columns + 1), torch.nan).to(device),
    )
    for count, its_left in enumerate((left, left.contiguous()), start=1):
        backend.multiply(guarded[:, :-1], its_left, right, adds=count > 1)
        assert (guarded[:, :-1] - count * expected).norm() < 1e-6 * count * expected.norm()
    assert guarded[:, -1].isnan().all()


@pytest.mark.parametrize("rule", RULES)
def test_launches_and_operators_do_not_grow_with_the_number_of_tensors(rule):
    pytest.importorskip("triton")
    from sharded_optim.kernels.triton import backend as launcher

    def calls(count):
        where = "cuda" if torch.cuda.is_available() else "cpu"
        params = [torch.nn.Parameter(torch.ones(2, 8, device=where)) for _ in range(count)]
        opt = under_rule(rule, lambda: ours(params, backend="triton", max_grad_norm=1.0))
        for param in params:
            param.grad = torch.ones_like(param)
        with mock.patch.object(launcher, "_launch") as launch:
            opt.step()
            with _Operators() as operators:
                opt.step()
        return launch.call_count, operators.count

    few = calls(2)
    assert calls(40) == few and 2 * 2 <= few[0] <= 2 * 3


class _Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is not torch.ops.aten.is_set_to.default  # It runs on the host.
        return func(*args, **(kwargs or {}))
