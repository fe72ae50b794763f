"""Each codec's error bounds, and how low-precision state behaves over many steps."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import sharded_optim as so
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.masters import MASTER_CODECS
from sharded_optim.formats.moments import FIRST_MOMENT_CODECS, SECOND_MOMENT_CODECS
from sharded_optim.formats.noise import draw
from sharded_optim.formats.storage import FIRST, SECOND, Storage
from sharded_optim.kernels.formulas import Coefficients
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Batch, Operands, StepInputs, Variant
from tests.kernels.test_kernels import assert_moment_within_a_code, backend, nvidia  # noqa: F401
from tests.training import assert_same_bits, whole_state

NAMES = ["fp32", "bf16", "fp16", "fp8", "int8"]
TINY, HUGE = 2.0**-126, 2.0**126


@st.composite
def values(draw_value):
    """Ragged lengths, at any magnitude from subnormal to huge, with zeros and zero blocks."""
    generator = torch.Generator().manual_seed(draw_value(st.integers(0, 1000)))
    length = draw_value(st.sampled_from([1, 3, 255, 256, 257, 1000]))
    top = draw_value(st.sampled_from([-149, -135, -126, -60, -10, 0, 20, 100, 125]))
    octaves = torch.rand(length, generator=generator) * draw_value(st.sampled_from([0, 4, 40]))
    x = (
        (torch.rand(length, generator=generator) * 2 - 1).double() * 2 ** (top - octaves.double())
    ).float()
    x[:: draw_value(st.sampled_from([1, 7, 2000]))] = 0
    x[-1] = draw_value(st.sampled_from([0.0, 2.0**top]))
    return x


def block_maxima(x):
    return torch.cat([block.abs().max().expand(len(block)) for block in x.double().split(256)])


def noise_for(x, stochastic):
    return draw(1, 2, torch.tensor(3), torch.arange(0, len(x))).second if stochastic else None


# One step between codes, at a value x in a block whose largest magnitude is a.
FIRST_STEPS = {
    "fp32": lambda x, a: 0 * x,
    "bf16": lambda x, a: x * 2**-7 + 2.0**-133,
    "fp16": lambda x, a: x * 2**-10 + a * 2**-38,
    "fp8": lambda x, a: x * 2**-3 + a / 448 * 2**-9,
    "int8": lambda x, a: 2 * (x * a).sqrt() / 127 + a / 127**2,
}
# The second term of each is also the floor to which smaller values are raised.
SECOND_STEPS = FIRST_STEPS | {
    "fp16": lambda x, a: x * 2**-10 + a * 2**-37,
    "fp8": lambda x, a: (x.sqrt() * (1 + 2**-3) + a.sqrt() / 448 * 2**-5) ** 2 - x,
    "int8": lambda x, a: x * 2**-4 + 2 * a / 61000,
}


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("name", NAMES)
@given(x=values())
def test_a_moment_returns_within_one_step(name, second, stochastic, x):
    x = x.abs() if second else x
    codec = (SECOND_MOMENT_CODECS if second else FIRST_MOMENT_CODECS)[name]
    stored = codec.encode(x, noise_for(x, stochastic))
    decoded, maxima = codec.decode(stored), block_maxima(x)
    assert stored.codes.dtype == codec.dtype and len(stored.codes) == len(x)
    step = (SECOND_STEPS if second else FIRST_STEPS)[name](x.double().abs(), maxima)
    # No scale is subnormal, so a block of subnormals is known only to within them.
    slack = TINY / 16 if codec.scaled else 0
    assert ((decoded.double() - x).abs() <= step * (1 if stochastic else 0.51) + slack).all()
    assert (decoded[maxima == 0] == 0).all()
    assert (decoded * x.sign() >= 0).all()
    if second and codec.scaled:
        assert (decoded[maxima > 1e-20] > 0).all()


@pytest.mark.parametrize("name", ["fp16", "fp8", "int8"])
def test_the_largest_floats_saturate_and_stay_finite(name):
    x = torch.tensor([torch.finfo(torch.float32).max, torch.inf, 1.0])
    for codecs in (FIRST_MOMENT_CODECS, SECOND_MOMENT_CODECS):
        decoded = codecs[name].decode(codecs[name].encode(x, None))
        assert decoded.isfinite().all() and decoded[:2].min() > 0.99 * HUGE


@given(x=values())
def test_fp8_and_fp16_codes_are_torchs_casts_of_the_scaled_values(x):
    for name, dtype in (("fp8", torch.float8_e4m3fn), ("fp16", torch.float16)):
        stored = FIRST_MOMENT_CODECS[name].encode(x, None)
        scaled = x * stored.element_scales().clamp(min=TINY).reciprocal()
        assert torch.equal(stored.codes.view(dtype).float(), scaled.to(dtype).float())


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("name", "step"),
    [("fp32", 0), ("remainder", 0), ("remainder8", 2**-15), ("fp16", 2**-10), ("none", 2**-7)],
)
@given(x=values())
def test_a_master_returns_within_one_step(name, step, stochastic, x):
    codec = MASTER_CODECS[name]
    weight, stored = codec.encode(x, torch.bfloat16, noise_for(x, stochastic))
    floor = block_maxima(x) * 2**-38 if codec.scaled else 0
    bound = (x.double().abs() + TINY) * step * (1 if stochastic else 0.51) + floor
    assert ((codec.decode(weight, stored).double() - x).abs() <= bound).all()
    assert ((weight.double() - x).abs() <= (x.double().abs() + TINY) * 2**-7 + floor).all()


def store_through(runner, device, name, x, stochastic, start=0):
    """With both betas 0 the moments become `x` and its square, whatever the backend."""
    storage = Storage(torch.float32, name, name, "none")
    zeros = {key: storage.moment_codec(key).encode(x * 0, None) for key in (FIRST, SECOND)}
    state = {key: Stored(*(t.to(device) for t in kept.tensors())) for key, kept in zeros.items()}
    operands = Operands(0, start, len(x), torch.zeros_like(x, device=device), state)
    batch = Batch(
        Variant(storage, x.dtype, stochastic=stochastic),
        [operands],
        runner.chunk,
        torch.device(device),
    )
    batch.bind([x.to(device)])
    rule = torch.tensor(
        [Coefficients(1, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0)], dtype=torch.float64, device=device
    )
    one = torch.ones(1, dtype=torch.int64, device=device)
    runner.update(batch, StepInputs(rule, one, one[0] * 0, 5))
    return {field: kept.to("cpu") for field, kept in state.items()}


def check_codes(runner, device, name):
    is_exact = name not in ("fp8", "int8") or not getattr(runner, "architecture", 0)

    @example(x=torch.tensor([0.0, -0.0]), stochastic=False)
    @given(x=values(), stochastic=st.booleans())
    def check(x, stochastic):
        expected = store_through(ReferenceBackend(), "cpu", name, x, stochastic)
        for field, found in store_through(runner, device, name, x, stochastic).items():
            if is_exact:
                assert_same_bits(found.tensors(), expected[field].tensors())
            else:
                assert_moment_within_a_code(field, name, found, expected[field])

    check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.sampled(1)
def test_all_backends_store_the_same_codes(backend, name):  # noqa: F811
    check_codes(*backend, name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_approximate_encoders_store_nearly_the_same_codes(nvidia, name):  # noqa: F811
    check_codes(*nvidia, name)


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_approximate_encoders_keep_a_blocks_largest_value(nvidia, name):  # noqa: F811
    """Rounded up, it would be NaN in fp8 and change its sign in int8. One draw in 2^16 could."""
    x = torch.full((256,), 3 + 2.0**-22)  # The simulated inverse of an odd mantissa is too large.
    noise = draw(5, 0, torch.tensor(1), torch.arange(1 << 20))
    for field, drawn in ((FIRST, noise.first), (SECOND, noise.second)):
        assert drawn.max() == 0xFFFF
        found = store_through(*nvidia, name, x, True, start=int(drawn.argmax()) // 256 * 256)[field]
        top = 0x7E if name == "fp8" else torch.iinfo(found.codes.dtype).max
        assert (found.codes == top).all()


def test_noise_is_uniform_and_differs_with_each_of_its_inputs():
    base = draw(1, 2, torch.tensor(3), torch.arange(0, 100_000))
    others = [
        *base[1:],
        draw(2, 2, torch.tensor(3), torch.arange(0, 100_000)).first,
        draw(1, 3, torch.tensor(3), torch.arange(0, 100_000)).first,
        draw(1, 2, torch.tensor(4), torch.arange(0, 100_000)).first,
        draw(1, 2, torch.tensor(3), torch.arange(1, 100_001)).first,
        draw(1, 2, torch.tensor(3), torch.arange(2**32, 2**32 + 100_000)).first,
    ]
    samples = torch.stack([base.first, *others]).double() / 65536
    assert (samples.mean(dim=1) - 0.5).abs().max() < 0.005
    assert (samples.corrcoef() - torch.eye(len(samples))).abs().max() < 0.015


def test_noise_follows_the_seed_and_not_the_generator_or_the_threads():
    def run(seed, generator_seed, threads):
        param = nn.Parameter(torch.linspace(-1, 1, 300_000).bfloat16())
        param.grad = param.detach().cos()
        opt = so.AdamW([param], precision=so.Precision("int8", "int8", "none", seed=seed))
        before = torch.manual_seed(generator_seed).get_state(), torch.get_num_threads()
        torch.set_num_threads(threads)
        opt.step()
        torch.set_num_threads(before[1])
        assert torch.equal(torch.get_rng_state(), before[0])
        return param.detach(), opt.state_dict(), opt.grad_norm

    assert_same_bits(run(7, 0, 1), run(7, 1, 3))
    assert not torch.equal(run(7, 0, 1)[0], run(8, 0, 1)[0])


@pytest.mark.parametrize("name", NAMES)
def test_a_second_moment_decays_under_zero_gradients(name):
    """One element a block keeps its gradient, so that the scale cannot do the decaying."""
    param = nn.Parameter(torch.zeros(256, 256))
    opt = so.AdamW([param], precision=so.Precision(exp_avg_sq=name))
    opt.preinitialize()
    saved = whole_state(opt)
    saved["state"][0]["exp_avg_sq"].fill_(1)
    opt.load_state_dict(saved)
    param.grad = torch.zeros_like(param)
    param.grad[:, 0] = 1
    for _ in range(1000):
        opt.step()
    decayed = whole_state(opt)["state"][0]["exp_avg_sq"][:, 1:]
    # fp8 rounds the root, so it is the root that is right on average.
    mean = decayed.sqrt().mean() ** 2 if name == "fp8" else decayed.mean()
    assert mean.item() == pytest.approx(0.999**1000, rel=0.02)


@pytest.mark.parametrize(
    ("dtype", "master", "lr"),
    [
        *((torch.bfloat16, name, 1e-5) for name in MASTER_CODECS),
        (torch.float16, "fp16", 1e-5),
        (torch.float16, "none", 1e-5),
    ],
)
def test_updates_below_a_masters_resolution_add_up(dtype, master, lr):
    param = nn.Parameter(torch.full((65536,), 1.5, dtype=dtype))
    opt = so.AdamW([param], lr, weight_decay=0, precision=so.Precision(master=master))
    param.grad = torch.ones_like(param)
    for _ in range(500):
        opt.step()
    weights = whole_state(opt)["state"][0].get("master_param", param).double()
    assert (1.5 - weights.mean()).item() == pytest.approx(500 * lr, rel=0.02)


@pytest.mark.parametrize(
    "names",
    [
        *((name, name) for name in ("fp16", "fp8", "int8")),
        *(("int8", second) for second in ("fp32", "bf16", "fp16", "fp8")),
        *(("fp8", second) for second in ("fp32", "int8")),
    ],
    ids="-".join,
)
@pytest.mark.sampled(1, at_most=3)
def test_rare_rows_and_gradients_eight_decades_apart(names):
    """Rows are 64 wide, so each block mixes rows that are used with rows that are not."""
    generator = torch.Generator().manual_seed(0)
    ours, exact = (nn.Parameter(torch.zeros(64, 64)) for _ in range(2))
    opt = so.AdamW([ours], 1.0, weight_decay=0, precision=so.Precision(*names))
    oracle = torch.optim.AdamW([exact], 1.0, weight_decay=0)
    magnitudes = torch.logspace(-8, 0, 64)
    largest, drift = torch.zeros(2), torch.zeros(2, 64, 64)
    for step in range(1500):
        used = torch.rand(64, 1, generator=generator) < 0.05
        used[::4], used[1::4] = True, used[1::4] & (step < 300)
        ours.grad = exact.grad = torch.randn(64, 64, generator=generator) * magnitudes * used
        ours.data.zero_(), exact.data.zero_()
        opt.step(), oracle.step()
        updates = torch.stack([ours, exact]).detach()
        largest = torch.maximum(largest, updates.abs().amax(dim=(1, 2)))
        drift += updates * (step >= 500)
    assert largest[0] < 1.5 * largest[1]
    assert drift[0, 1::4].abs().max() < 0.01, "a row whose gradient stopped is still moving"


@pytest.mark.parametrize(("master", "limit"), [("remainder", 4.05), ("remainder8", 3.05)])
def test_bytes_a_parameter(master, limit):
    shapes = [(1001, 513), (513,), (513, 77), (3,)]
    params = [nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in shapes]
    opt = so.AdamW(params, precision=so.Precision("int8", "int8", master))
    opt.preinitialize()
    kept = [t for entry in opt.state.values() for key, t in entry.items() if key != "step"]
    assert opt.state_bytes() == sum(tensor.untyped_storage().nbytes() for tensor in kept)
    assert opt.state_bytes() <= limit * sum(param.numel() for param in params)
    assert opt.state[params[-1]]["exp_avg_codes"].dtype == torch.int8
