"""The fused kernels that derive codes, against the schemes' own hooks."""

from dataclasses import replace

import pytest
import torch

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIRST, MASTER, REMAINDER, SECOND, quantized_storage
from sharded_optim.formats.weights import CodeKind
from sharded_optim.kernels.work import Batch, Operands, Scales, Scaling, Variant
from sharded_optim.quant.schemes import scheme_named
from tests.kernels.test_kernels import REFERENCE, backend, make_inputs  # noqa: F401 (a fixture)

CODE_DTYPES = {
    CodeKind.INT8: torch.int8,
    CodeKind.INT4: torch.uint8,
    CodeKind.FP8: torch.float8_e4m3fn,
}
# (scheme, width, start, length)
CASES = [
    ("a8w8", 37, 512, 1001),
    ("a8w8", 300, 2**33, 5403),
    ("a8w8+hadamard2", 2, 0, 70),
    ("a8w8+hadamard32", 576, 256, 5408),
    ("a8w8+hadamard256", 512, 256, 4352),
    ("a8w4", 6, 256, 514),
    ("a8w4", 1030, 768, 5402),
    ("a8w4+hadamard8", 264, 0, 4488),
    ("fp8", 37, 256, 5403),
    ("fp8+hadamard4", 20, 0, 4100),
    ("fp8+hadamard64", 192, 512, 1088),
]


def requantize(runner, device, name, width, start, length, skip=0, poison=None):
    scheme, generator = scheme_named(name), torch.Generator().manual_seed(0)
    master = torch.randn(length, generator=generator) * 10 ** -(torch.arange(length) % 7 * 0.8)
    master[::5], master[: 2 * width * (width < 50)] = master[::5].round(), 0
    if poison is not None:
        master[-1] = poison
    first = start // width * scheme.per_row
    count = (start + length - 1) // width - first + 1 if scheme.per_row else 1
    guarded = torch.full((length // scheme.packing + 1,), 85, dtype=torch.uint8, device=device)
    if runner is REFERENCE[0]:  # Its slices cannot begin before the vector.
        start, first = start - first * width, 0
    variant = replace(Variant.for_measuring(torch.float32), quantizer=scheme)
    state = {field: Stored(torch.zeros(length, device=device)) for field in (FIRST, SECOND)}
    state[MASTER] = Stored(master.to(device))
    operands = Operands(0, start, length, None, state, scales=Scales(width, 1 - first))
    batch, maxima = (
        Batch(variant, [operands], runner.chunk, device),
        torch.zeros(count + 2, device=device),
    )
    batch.bind([torch.ones(length, device=device)])
    runner.update(batch, make_inputs(batch, step_size=0.0), maxima=maxima)
    operands = operands._replace(weight=guarded[:-1].view(CODE_DTYPES[scheme.kind]))
    batch = Batch(variant, [operands], runner.chunk, device)
    scales = scheme.scales(maxima * 0.9)  # So that some codes are clamped.
    runner.requantize(batch, Scaling(scales, torch.tensor(skip, device=device)))
    return maxima.cpu(), guarded.cpu()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_maxima_and_codes_have_the_bits_of_the_hooks(backend, case):  # noqa: F811
    (maxima, codes), expected = requantize(*backend, *case), requantize(*REFERENCE, *case)
    assert torch.equal(maxima, expected[0]) and maxima[-2] > 0 == maxima[0] == maxima[-1]
    assert torch.equal(codes, expected[1]) and codes[-1] == 85


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_its_scale_and_a_skipped_step_writes_nothing(backend):  # noqa: F811
    for runner in (backend, REFERENCE):
        maxima, codes = requantize(*runner, *CASES[0], skip=1, poison=torch.nan)
        assert maxima.isnan().nonzero().tolist() == [[len(maxima) - 2]] and (codes == 85).all()


PLAIN = {"l2": 0.0, "eps_inside": 0.0, "decay": 0.0}
# (scheme, master, length)
GROUPED = [
    ("a8w8+group32", "fp32", 5408),
    ("a8w8+group2+hadamard8", "fp16", 72),
    ("a8w8+group256", "remainder8", 4352),
    ("a8w4+group32", "remainder8", 5408),
    ("a8w4+group128+hadamard32", "fp32", 1408),
    ("w4+group8", "fp16", 1032),
    ("fp8+group64", "fp32", 4160),
    ("fp8+group16+hadamard256", "remainder8", 1280),
]


def grouped_batch(runner, device, name, master, length, poison=None):
    """Also returns its codes and scales, each with a guard element at its end."""
    scheme, generator = scheme_named(name), torch.Generator().manual_seed(0)
    values = torch.randn(length, generator=generator) * 10 ** -(torch.arange(length) % 7 * 0.8)
    values[::5], values[:32], values[33], values[40] = values[::5].round(), 0, 9, -9
    values[-1] = poison or values[-1]
    plain = Variant.for_measuring(torch.float32)
    storage = quantized_storage(plain.storage, master)
    kinds = (MASTER, REMAINDER) if master == "remainder8" else (MASTER,)
    state = {kind: storage.encode(kind, values, False).to(device) for kind in kinds}
    state |= {field: Stored(torch.zeros(length, device=device)) for field in (FIRST, SECOND)}
    codes = torch.full((length // scheme.packing + 1,), 85, dtype=torch.uint8, device=device)
    scales = torch.full((length // scheme.group_size + 1,), 85.0, device=device)
    coded = codes[:-1].view(CODE_DTYPES[scheme.kind]), scales[:-1]
    variant = replace(plain, storage=storage, quantizer=scheme, stochastic=storage.uses_noise)
    batch = Batch(
        variant, [Operands(0, 512, length, None, state, coded=coded)], runner.chunk, device
    )
    batch.bind([(values.flip(0) * (values != 0)).nan_to_num().to(device)])
    return batch, codes, scales


def code_groups(runner, device, *case, skip=0, poison=None, **coefficients):
    batch, codes, scales = grouped_batch(runner, device, *case, poison)
    runner.update(batch, make_inputs(batch, skip, **coefficients))
    (operands,) = batch.operands
    masters = [operands.weight, *operands.state.get(MASTER, Stored(operands.weight)).tensors()]
    return codes.cpu(), scales.cpu(), *(tensor.cpu() for tensor in masters)


@pytest.mark.parametrize("case", GROUPED, ids=str)
def test_an_update_codes_groups_with_the_bits_of_the_hooks(backend, case):  # noqa: F811
    # Plain Adam has a loop of its own, and with no step the ties of magnitude stay.
    for coefficients in ({}, PLAIN, {"step_size": 0.0}):
        codes, scales, *masters = code_groups(*backend, *case, **coefficients)
        expected = code_groups(*REFERENCE, *case, **coefficients)
        assert all(map(torch.equal, (codes, scales, *masters), expected))
        assert codes[-1] == scales[-1] == 85 != scales[-2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", [GROUPED[0], GROUPED[5]], ids=str)
def test_a_nan_reaches_its_groups_scale_and_a_skipped_step_codes_nothing(backend, case):  # noqa: F811
    scales = code_groups(*backend, *case, poison=torch.nan)[1]
    assert scales.isnan().nonzero().tolist() == [[len(scales) - 2]]
    assert all((tensor == 85).all() for tensor in code_groups(*backend, *case, skip=1)[:2])
