"""Both fused backends against the plain-torch one, on the same work tables."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sharded_optim as so
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import (
    AVERAGE,
    FIRST,
    MASTER,
    SECOND,
    SECOND_MAX,
    resolve_storage,
)
from sharded_optim.kernels import select_backend
from sharded_optim.kernels.formulas import Coefficients, Formula, Settings, Traits
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import (
    Batch,
    BlockRun,
    BlockRuns,
    Conditioning,
    Operands,
    StepInputs,
    StepTables,
    Sums,
    Variant,
)
from sharded_optim.layout.blocks import Axis, Lines
from sharded_optim.layout.box import Numbering
from sharded_optim.layout.buckets import ceil_div
from tests.kernels.simulated_nvidia import simulated_instructions
from tests.training import PAIRLESS_RULES, assert_same_bits, ours, under_rule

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
COEFFICIENTS = Coefficients(0.3, 0.01, 0.9, 0.1, 0.99, 0.01, 0.999, 0.03, 1e-8, 1e-12, 3e-3, 0.37)
MIXED_AXES = (Axis.COLUMNS, Axis.NONE, Axis.ROWS)
PLACES = 3  # For each parameter's partial sums, which is enough for any backend's chunks.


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
        Formula.ADAM: [FIRST, SECOND],
        Formula.AMSGRAD: [FIRST, SECOND, SECOND_MAX],
        Formula.SGD: [],
    }.get(variant.formula, [FIRST])
    return [field for field in fields if variant.storage.format_name(field) in ("fp8", "int8")]


def approximates(runner, variant):
    return getattr(runner, "architecture", 0) != 0 and bool(fields_in_8_bits(variant))


def lines_of(axis, width, start, length):
    if axis == Axis.NONE:
        return Lines()
    if axis == Axis.COLUMNS:
        return Lines(axis, width, 0, width)
    return Lines(axis, width, start // width, (start + length - 1) // width - start // width + 1)


def make_work(
    variant, device, magnitude=1.0, misalign=0, start=512, width=37, axes=(Axis.NONE,), **places
):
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
        if variant.averages:
            state[AVERAGE] = random(length)
        state = {key: storage.moment_codec(key).encode(x, None) for key, x in state.items()}
        state |= {MASTER: master} if master else {}
        state = {key: Stored(*map(keep, stored.tensors())) for key, stored in state.items()}
        lines = lines_of(axes[parameter % len(axes)], width, start, length)
        if lines.axis:
            del state[SECOND]
        places |= {"lines": lines, "lines_at": sum(other.lines.total for other in operands)}
        operands.append(
            Operands(parameter, start, length, keep(weight), state, PLACES * parameter, **places)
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


def make_inputs(batch, skip=0, trial_squares=None, **coefficients):
    device, last = batch.device, batch.operands[-1]
    table = torch.tensor([COEFFICIENTS._replace(**coefficients)] * len(LENGTHS), dtype=F64)
    table[:, Coefficients._fields.index("step_size")] *= torch.arange(1, len(LENGTHS) + 1)
    inverses = 10 ** (torch.arange(last.lines_at + last.lines.total + 1, dtype=F64) * 1.7 % 7)
    steps = torch.arange(3, 3 + len(LENGTHS))
    return StepInputs(table, steps, torch.tensor(skip), 12345, inverses, trial_squares).to(device)


def make_sums(device, rows=1):
    return Sums.allocate([PLACES] * len(LENGTHS), rows, device)


def run_update(backend, device, variant, skip=0, coefficients=None, measures=True, **work):
    """Returns the sums of squares, every tensor with its guards, and the operands among them."""
    batch, guarded = make_batch(backend, device, variant, **work)
    sums, inputs = make_sums(device), make_inputs(batch, skip, **(coefficients or {}))
    backend.update(batch, inputs, sums if measures and not skip else None)
    assert not sums.tickets.any()
    return sums.totals.cpu(), [tensor.cpu() for tensor in guarded], batch.operands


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
    assert_same_as_reference(backend, make_variant(spec), axes=[axis], width=width)


@pytest.mark.parametrize("axes", [MIXED_AXES, (Axis.NONE, Axis.ROWS)], ids=["all", "two"])
@pytest.mark.parametrize("spec", [*MINI_VARIANTS, VARIANTS[7]], ids=variant_id)
@pytest.mark.sampled(1)
def test_one_update_serves_fragments_with_different_axes(backend, spec, axes):
    assert_same_as_reference(backend, make_variant(spec), axes=axes, width=300)


# Each parameter's squared norms, of its weights and of its direction.
TRIAL_SQUARES = torch.tensor([[0, 2, 3, 900, 0.25], [5, 0, 700, 0.01, 0.09]], dtype=F64)
TRUSTS = {
    "free": {"min_ratio": 0.0, "max_ratio": torch.inf},
    "clamped": {"min_ratio": 0.1, "max_ratio": 10.1},
    "capped": {"min_ratio": 0.0, "max_ratio": torch.inf, "norm_cap": 1.1},
    "fixed": {"trial_squares": TRIAL_SQUARES * torch.nan},
    "nan": {"trial_squares": TRIAL_SQUARES * torch.nan, "min_ratio": 0.1, "norm_cap": 1.1},
}


@pytest.mark.parametrize("trust", TRUSTS.values(), ids=TRUSTS)
def test_trust_ratios_scale_the_step_as_in_the_plain_rule(backend, trust):
    coefficients = {"trial_squares": TRIAL_SQUARES} | trust
    assert_same_as_reference(backend, make_variant(VARIANTS[0]), coefficients=coefficients)


@pytest.mark.parametrize("run", [1, 37, 1000])
@pytest.mark.sampled(1)
def test_noise_follows_a_box_with_gaps(backend, run):
    variant = make_variant(VARIANTS[8], has_gaps=True)
    assert_same_as_reference(backend, variant, numbering=Numbering(2**32 - 3000, run, 3 * run))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spec", TRIAL_VARIANTS, ids=variant_id)
@pytest.mark.sampled(1)
def test_a_trial_measures_what_the_plain_rule_would_do_and_changes_no_moment(backend, spec):
    results = []
    for runner, device in (backend, REFERENCE):
        batch, _ = make_batch(runner, device, make_variant(spec))
        moments = [o.state[field].codes for o in batch.operands for field in (FIRST, SECOND)]
        before, sums = [codes.clone() for codes in moments], make_sums(device, 2)
        runner.trial(batch, make_inputs(batch, eps=0.0, eps_inside=0.0), sums)
        assert all(map(torch.equal, moments, before))
        results.append(sums.totals.cpu())
    assert results[1][1].min() > 0
    torch.testing.assert_close(*results, rtol=1e-12, atol=0)


def test_a_trial_saturates_and_a_skipped_one_leaves_the_totals(backend):
    results = []
    for runner, device in (backend, REFERENCE):
        batch, _ = make_batch(runner, device, make_variant(INT8), poison=3e38)
        sums = make_sums(device, 2)
        runner.trial(batch, make_inputs(batch), sums)
        runner.trial(batch, make_inputs(batch, skip=1, step_size=5.0), sums)
        assert not sums.tickets.any()
        results.append(sums.totals.cpu())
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
    operands = [Operands(i, start, length, lines=lines, sums_at=i * lines.total) for i in range(2)]
    for runner, device in (backend, REFERENCE):
        sums = Sums.allocate([lines.total, lines.total, 1], 1, device)
        sums.partials.fill_(-1), sums.totals.fill_(-1)
        measure(runner, device, operands, [grad, grad * 2], sums)
        expected = once, 4 * once, -once.new_ones(1)
        assert_close(sums.partials[0], torch.cat(expected))
        assert_close(sums.totals[0], torch.stack([each.sum() for each in expected]))


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-12, atol=0, equal_nan=True)


def measure(runner, device, operands, grads, sums):
    variant = Variant.for_measuring(grads[0].dtype)
    batch = Batch(variant, operands, runner.chunk, device, runner.line_chunks)
    batch.bind([grad.to(device) for grad in grads])
    runner.measure(batch, sums)
    assert not sums.tickets.any()


def check_totals(runner, device, lengths, axes):
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(length, generator=generator) for length in lengths]
    lines = [lines_of(axis, 80, 256, length) for axis, length in zip(axes, lengths, strict=True)]
    counts = [its.total or ceil_div(n, runner.chunk) for its, n in zip(lines, lengths, strict=True)]
    sums = Sums.allocate(counts, 1, device)
    operands = [
        Operands(i, 256, lengths[i], sums_at=at, lines=lines[i])
        for i, at in enumerate(sums.firsts.tolist())
    ]
    for factor in (1, 2):  # The second launch relies on the tickets that the first left.
        measure(runner, device, operands, [grad * factor for grad in grads], sums)
        expected = [(grad.double() * factor).square().sum() for grad in grads]
        assert_close(sums.totals[0], torch.stack(expected))


def test_one_launch_measures_fragments_with_different_axes(backend):
    check_totals(*backend, [1600, 8200, 1600, 803, 5, 1], MIXED_AXES * 2)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_program_that_measures_several_chunks_may_cross_parameters(backend):
    with mock.patch("sharded_optim.kernels.triton.backend.FEWEST_PROGRAMS", 3):
        check_totals(*backend, [4096, 3, 5 * 4096 + 1, 1, 4097], [Axis.NONE] * 5)


@pytest.mark.parametrize("earlier", [1, 2047, 2048, 300_000])
def test_a_total_includes_earlier_launches_and_no_other_parameter(backend, earlier):
    runner, device = backend
    sums = Sums.allocate([3, earlier + 2, 3], 1, device)
    sums.partials.copy_(torch.arange(earlier + 8))
    measure(runner, device, [Operands(1, 0, 2, sums_at=3 + earlier)], [torch.ones(2)], sums)
    assert sums.totals.tolist() == [[0, sum(range(3, 3 + earlier)) + 2, 0]]


@pytest.mark.parametrize("kernel", ["measure", "trial", "update"])
def test_a_parameter_in_several_launches_gets_the_total_of_one(backend, kernel):
    runner, device = backend
    variant, length = make_variant(VARIANTS[0]), 2 * runner.chunk + 5

    def total(piece):
        values = torch.rand(4, length, generator=torch.Generator().manual_seed(0)).to(device)
        state = {FIRST: Stored(values[1]), SECOND: Stored(values[2])}
        whole = Operands(1, 0, length, values[0], state, sums_at=PLACES)
        expected = values[0 if kernel == "trial" else 3].double().square().sum().cpu()
        sums = make_sums(device, 2 if kernel == "trial" else 1)
        for at in range(0, length, piece):
            part = whole.part(at, min(at + piece, length), runner.chunk)
            batch = Batch(variant, [part], runner.chunk, device)
            batch.bind([values[3, at : at + piece]])
            inputs = [] if kernel == "measure" else [make_inputs(batch)]
            getattr(runner, kernel)(batch, *inputs, sums)
        assert_close(sums.totals[0, 1], expected)
        return sums.totals.cpu()

    assert_close(total(runner.chunk), total(length))


def make_tables(count, device, active_share=0.8):
    """Groups with every kind of setting, and the parameters' sums of squares."""
    generator = torch.Generator().manual_seed(0)

    def choose(*values):
        drawn = torch.randint(len(values), (count,), generator=generator)
        return torch.tensor(values, dtype=F64)[drawn]

    betas = [(0.9, 0.999), (0.0, 0.0), (1.0, 0.5), (0.3, 1.0), (0.99999, 0.9999999)]
    options = itertools.product(betas, range(3), range(3), range(3), range(2))
    groups = [
        Settings(1e-3, 0.1, decay, 0.03, b1, 0.7, flag, b2, 0.8, correction, 1e-8, 1e-9)._replace(
            corrects_eps=flag ^ (decay == 1), trust=trust, norm_cap=7, min_ratio=0.2, max_ratio=9
        )
        for (b1, b2), decay, correction, trust, flag in options
    ]
    is_active = (torch.rand(count, generator=generator) < active_share).double()
    traits = Traits(
        choose(*range(len(groups))), is_active, choose(1, 0.3), choose(0, 1), choose(1, 3)
    )
    tables = StepTables(
        torch.tensor(groups, dtype=F64),
        torch.stack(traits, dim=1),
        torch.full((count, len(Coefficients._fields)), -1, dtype=F64),
        choose(0, 0, 1, 2, 9, 1000, 123_456, 2**33).long(),
        torch.tensor([1, 7, 2, 5]),
        torch.tensor(-1, dtype=F64),
    )
    squares = torch.where(is_active > 0, choose(0.1, 2, 30), torch.nan)[None]
    return StepTables(*(table.to(device) for table in tables)), squares.to(device)


def check_prepare(backend, count, conditioning, squares_factor=1.0, **options):
    """With no `squares_factor` nothing was measured. Returns the status."""
    results = []
    for runner, device in (backend, REFERENCE):
        tables, squares = make_tables(count, device, **options)
        scale = conditioning.loss_scale
        on_device = conditioning._replace(loss_scale=None if scale is None else scale.to(device))
        runner.prepare(tables, squares_factor and squares * squares_factor, on_device)
        results.append(tables)
    for found, expected in zip(*results, strict=True):
        (assert_close if found.dtype == F64 else assert_equal)(found.cpu(), expected)
    return results[0].status.tolist()


# (conditioning, factor of the squares, whether the step is skipped)
PREPARATIONS = {
    "unmeasured": (Conditioning(torch.tensor(3.0), 0.1, True), None, False),
    "plain": (Conditioning(), 1.0, False),
    "clipped": (Conditioning(torch.tensor(0.1), 0.1, True), 1.0, False),
    "below-the-clip": (Conditioning(torch.tensor(0.1, dtype=F64), 1e60), 1.0, False),
    "beyond-fp32": (Conditioning(None, 1e-50, True), 1e200, False),
    "inf": (Conditioning(None, 1.0, True), torch.inf, True),
    "nan-scale": (Conditioning(torch.tensor(torch.nan), None, True), 1.0, True),
    "unguarded-nan": (Conditioning(None, 1.0), torch.nan, False),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", PREPARATIONS)
def test_prepare_clips_skips_and_counts_like_the_plain_rule(backend, case):
    conditioning, factor, is_skipped = PREPARATIONS[case]
    status = check_prepare(backend, 100, conditioning, factor)
    assert status == ([1, 8, 3, 8] if is_skipped else [0, 8, 2, 5])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("count", "active_share"), [(0, 1), (1, 1), (5, 0), (1100, 0.8)])
def test_prepare_takes_any_number_of_parameters(backend, count, active_share):
    conditioning = Conditioning(None, 0.1, True)
    assert check_prepare(backend, count, conditioning, active_share=active_share) == [0, 8, 2, 5]


def make_blocks(shapes, dtype, device, skip=0):
    """Each shape is (blocks, lines, whether ranks share them). Unused places lie between runs."""
    generator, rows, at, cut = torch.Generator().manual_seed(0), [], 1, 1

    def random(*shape):
        return torch.rand(shape, generator=generator, dtype=F64).to(device)

    for number, (blocks, lines, is_cut) in enumerate(shapes):
        moments = random(blocks + 1).to(dtype)[:-1]
        where = at, moments.data_ptr(), dtype == F64, cut if is_cut else -1
        rows.append((BlockRun(number, blocks, lines, 2**31 + lines, *where), moments))
        at, cut = at + blocks * lines + 1, cut + blocks * is_cut
    runs = BlockRuns(torch.tensor([run for run, _ in rows], device=device), rows)
    coefficients = random(len(shapes), len(Coefficients._fields))
    steps, skipped = torch.ones(len(shapes), dtype=torch.int64), torch.tensor(skip)
    inputs = StepInputs(coefficients, steps, skipped, 0, -random(at)).to(device)
    return runs, random(at) * 2**31, random(cut) * 2**31, inputs


BLOCK_SHAPES = [
    *((256, 1, False), (3, 1, True), (5, 8, False), (2, 9, True), (17, 64, False), (3, 129, False)),
    *((2, 513, False), (1, 30_001, False), (1, 2049, True)),
]


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_block_moments_and_inverses_are_those_of_the_plain_rule(backend, dtype, skip):
    results = []
    for runner, device in (backend, REFERENCE):
        runs, lines, completed, inputs = make_blocks(BLOCK_SHAPES, dtype, device, skip)
        runner.update_blocks(runs, lines, completed, inputs)
        guarded = [own.as_strided((len(own) + 1,), (1,)) for _, own in runs.rows]
        results.append((torch.cat(guarded), inputs.inverses))
    (moments, inverses), (expected_moments, expected_inverses) = results
    assert_close(moments, expected_moments)
    if not skip:  # A skipped update reads no inverses.
        assert_close(inverses, expected_inverses)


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
@pytest.mark.sampled(1)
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
@pytest.mark.sampled(1, at_most=6)
def test_approximations_stay_within_a_code(nvidia, spec):
    assert_same_as_reference(nvidia, make_variant(spec), measures=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", EXTREMES.values(), ids=EXTREMES)
@pytest.mark.parametrize("spec", [INT8, FP8], ids=variant_id)
@pytest.mark.sampled(1)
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
        runner.update(batch, make_inputs(batch), make_sums(device) if measures else None)
        return whole.weight, {field: kept.tensors() for field, kept in whole.state.items()}

    variant = make_variant(spec)
    in_full_tiles = run(variant)
    assert_same_bits(run(variant, piece=256), in_full_tiles)
    assert_same_bits(run(variant, misalign=1), in_full_tiles)
    assert_same_bits(run(variant, measures=True), in_full_tiles)
    in_a_box = run(replace(variant, has_gaps=True), numbering=Numbering(0, 37, 37))
    assert_same_bits(in_a_box, in_full_tiles)


def test_approximations_serve_fragments_with_different_axes(nvidia):
    assert_same_as_reference(nvidia, make_variant(VARIANTS[7]), axes=MIXED_AXES, width=300)


SCALED = ("fp16", "fp8", "int8")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [-3e38, 1e19, torch.inf])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("second", ["bf16", *SCALED])
@pytest.mark.sampled(1)
def test_gradients_saturate_as_in_the_plain_rule(backend, second, amsgrad, poison):
    variant = make_variant((F32, F32, "fp32", second, "auto", amsgrad, True))
    assert_same_as_reference(backend, variant, poison=poison, coefficients={"grad_factor": 1.0})


def check_steps_after_huge_gradients(runner, device, name, amsgrad):
    """Each block gets one huge gradient, and then usual ones. No step of Adam's exceeds 3.2 lr."""
    variant, generator = (
        make_variant((F32, F32, name, name, "auto", amsgrad, True)),
        torch.Generator(),
    )
    huge = torch.tensor([1e19, -2e19, 1e20, -1e22, 1e25, -1e30, 1e35, -3e38])
    weight = torch.zeros(256 * len(huge), device=device)
    kinds = [FIRST, SECOND, SECOND_MAX][: 2 + amsgrad]
    state = {kind: variant.storage.moment_codec(kind).encode(weight, None) for kind in kinds}
    batch = Batch(variant, [Operands(0, 0, len(weight), weight, state)], runner.chunk, device)
    for step in range(1, 5):
        grad = torch.randn(len(weight), generator=generator.manual_seed(step))
        if step == 1:
            grad[::256] = huge
        size = (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        adam = Coefficients(1, 0, 0.9, 0.1, 0.999, 0.001, 1, size, 1e-8, 0, 0)
        table, steps = torch.tensor([adam], dtype=F64), torch.tensor([step])
        batch.bind([grad.to(device)])
        weight.zero_()
        runner.update(batch, StepInputs(table, steps, torch.tensor(0), 5).to(device))
        assert weight.abs().max() < 3.2
        assert (weight[::256].cpu() * -huge.sign() > 0.3).all()


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sampled(1)
def test_a_huge_gradient_gives_steps_of_the_usual_size(backend, name, amsgrad):
    check_steps_after_huge_gradients(*backend, name, amsgrad)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("name", ["fp8", "int8"])
@pytest.mark.sampled(1)
def test_approximations_give_steps_of_the_usual_size_after_a_huge_gradient(nvidia, name, amsgrad):
    check_steps_after_huge_gradients(*nvidia, name, amsgrad)


STREAMED = [
    (F32, F32, "auto"),
    *itertools.product([BF16], [F32, BF16], ["remainder", "remainder8"]),
]
UNSCALED_MOMENTS = list(itertools.product(["fp32", "bf16"], repeat=2))
# Rounding its bits up would carry them over into a zero.
LARGEST_NAN = torch.tensor(2**31 - 1, dtype=torch.int32).view(F32)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("weight", "grad", "master"), STREAMED, ids=str)
def test_the_loops_that_measure_nothing_match_the_plain_rule(isa, weight, grad, master):
    backend = CpuBackend(isa), torch.device("cpu")
    spec = weight, grad, "fp32", "fp32", master, False, master == "remainder8"
    assert_same_as_reference(backend, make_variant(spec), measures=False)
    for axis, width in itertools.product([Axis.ROWS, Axis.COLUMNS], [1, 37, 512, 10_000]):
        variant = make_variant(spec)
        assert_same_as_reference(backend, variant, axes=[axis], width=width, measures=False)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("moments", [("int8", "int8"), *UNSCALED_MOMENTS], ids=variant_id)
@pytest.mark.parametrize(("weight", "grad", "master"), STREAMED, ids=str)
def test_the_loops_for_plain_adamw_match_the_plain_rule(isa, moments, weight, grad, master):
    gaps = [{"numbering": Numbering(7, run, 3 * run)} for run in (1000, 10_000)]
    poisons = [{"poison": value} for value in (torch.nan, -torch.nan, LARGEST_NAN, torch.inf)]
    spec = weight, grad, *moments, master, False, moments[1] != "fp32" or master == "remainder8"
    for options in ({}, *EDGES.values(), *gaps, *poisons):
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
    sums = make_sums(device)
    backend.measure(batch, sums)
    torch.testing.assert_close(sums.totals.sum(), expected, rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("axis", Axis)
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_whole_chunks_and_lines_are_summed_at_any_magnitude(backend, dtype, axis):
    (runner, device), limits, length = backend, torch.finfo(dtype), 4096
    values = torch.randn(length, generator=torch.Generator().manual_seed(0), dtype=F64)
    sizes = limits.smallest_normal, limits.smallest_normal**0.5, 1, limits.max / 8
    grads = [values * size for size in sizes] + [values * 0, values.sign() * limits.max]
    for special in (limits.max, -torch.inf, torch.nan):
        grads.append(values.index_fill(0, torch.tensor(777), special))
    grads = [grad.to(dtype) for grad in grads]
    lines = lines_of(axis, 512, 0, length)
    places = lines.total or 1
    sums = Sums.allocate([places] * len(grads), 1, device)
    operands = [Operands(i, 0, length, sums_at=i * places, lines=lines) for i in range(len(grads))]
    measure(runner, device, operands, grads, sums)
    assert_close(sums.totals[0], torch.stack(grads).double().square().sum(dim=1))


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


@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_launches_and_operators_do_not_grow_with_the_number_of_tensors(rule):
    pytest.importorskip("triton")
    from sharded_optim.kernels.triton import launcher

    def calls(count):
        where = "cuda" if torch.cuda.is_available() else "cpu"
        params = [torch.nn.Parameter(torch.ones(2, 8, device=where)) for _ in range(count)]
        opt = under_rule(rule, lambda: ours(params, backend="triton", max_grad_norm=1.0))
        for param in params:
            param.grad = torch.ones_like(param)
        # Entering a dispatch mode makes the optimizer plan anew, so both steps are inside it.
        with mock.patch.object(launcher, "launch") as launch, _Operators() as operators:
            opt.step()
            operators.count = 0
            opt.step()
        return launch.call_count, operators.count

    few = calls(2)
    assert calls(40) == few and few[0] == 2 * (4 if rule in ("lamb", "adam-mini", "muon") else 3)


class _Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is not torch.ops.aten.is_set_to.default  # It runs on the host.
        return func(*args, **(kwargs or {}))
