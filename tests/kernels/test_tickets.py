"""The program that draws a parameter's last ticket sees the partial sums of all the others.

Only a GPU runs programs at once. In the interpreter a few programs try the test itself.
"""

from itertools import accumulate

import pytest
import torch

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIRST, SECOND
from sharded_optim.kernels.work import Batch, Operands, StepInputs, Sums
from sharded_optim.layout.blocks import Axis
from sharded_optim.layout.buckets import ceil_div
from tests.kernels.test_kernels import (
    COEFFICIENTS,
    F64,
    VARIANTS,
    backend,  # noqa: F401
    lines_of,
    make_variant,
)

# Each parameter's whole chunks, and the number of launches. On a GPU, one parameter has far more
# programs than can run at once, and the small ones' partial sums share cache lines.
LOADS = [
    pytest.param([2, 0, 1], 3, id="few"),
    pytest.param([2**15, *[133] * 40, *[0, 1, 2, 5] * 500], 300, id="many", marks=pytest.mark.gpu),
]
AXES = Axis.ROWS, Axis.NONE, Axis.COLUMNS


def make_batch(runner, device, kernel, lengths):
    """Returns it with its sums, and the values that their first row measures: flat, and apart."""
    *starts, size = accumulate((ceil_div(length, 256) * 256 for length in lengths), initial=0)
    values = torch.rand(4, size, device=device, generator=torch.Generator(device).manual_seed(0))
    weights, firsts, seconds, grads = (
        [row[start : start + length] for start, length in zip(starts, lengths, strict=True)]
        for row in values
    )
    lines = [
        lines_of(AXES[number % 3] if kernel == "lines" else Axis.NONE, 512, 0, length)
        for number, length in enumerate(lengths)
    ]
    places = [its.total or ceil_div(n, runner.chunk) for its, n in zip(lines, lengths, strict=True)]
    sums = Sums.allocate(places, 2 if kernel == "trial" else 1, device)
    operands = []
    for number, at in enumerate(sums.firsts.tolist()):
        state = {FIRST: Stored(firsts[number]), SECOND: Stored(seconds[number])}
        operands.append(
            Operands(number, 0, lengths[number], weights[number], state, at, lines=lines[number])
        )
    batch = Batch(make_variant(VARIANTS[0]), operands, runner.chunk, device, runner.line_chunks)
    batch.bind(grads)
    return batch, sums, *((values[0], weights) if kernel == "trial" else (values[3], grads))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("chunks", "launches"), LOADS)
@pytest.mark.parametrize("kernel", ["measure", "lines", "trial", "update"])
def test_every_launch_gives_whole_totals_with_the_same_bits(backend, kernel, chunks, launches):  # noqa: F811
    runner, device = backend
    lengths = [count * runner.chunk + 5 for count in chunks]
    batch, sums, measured, by_parameter = make_batch(runner, device, kernel, lengths)
    expected = torch.stack([values.double().square().sum() for values in by_parameter])
    coefficients = torch.tensor([COEFFICIENTS] * len(lengths), dtype=F64)
    steps = torch.ones(len(lengths), dtype=torch.int64)
    inputs = StepInputs(coefficients, steps, torch.tensor(0), 0).to(device)

    found = []
    for number in range(launches):  # Nothing here waits for the device.
        # A total that is made too early, or not at all, is then NaN.
        sums.partials.fill_(torch.nan), sums.totals.fill_(torch.nan)
        if kernel in ("measure", "lines"):
            runner.measure(batch, sums)
        else:
            getattr(runner, kernel)(batch, inputs, sums)
        found.append(sums.totals.clone())
        measured.mul_(0.5 if number % 2 else 2)

    assert not sums.tickets.any()
    torch.testing.assert_close(found[0][0], expected, rtol=1e-12, atol=0)
    assert torch.equal(found[1][0], 4 * found[0][0])
    differing = [n for n, totals in enumerate(found) if not torch.equal(totals, found[n % 2])]
    assert not differing
