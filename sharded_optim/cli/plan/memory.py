"""What the fullest rank holds under one set-up."""

from __future__ import annotations

from typing import NamedTuple

from sharded_optim.cli.plan.activations import Trace
from sharded_optim.cli.plan.choices import PRECISIONS, Job, Strategy
from sharded_optim.cli.plan.parameters import Parameters, gradient_bytes
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.options import Offload

_STAGING = int(Offload().staging_mb * 2**20)


class MemoryEstimate(NamedTuple):
    """Bytes, without activations. The first four are parts of what is on the device."""

    lasting: int  # Weights, state and buffers.
    kept_gradients: int  # They stay until the step.
    passing_gradients: int  # On their way to another rank, or to the host.
    late_buffers: int  # Needed only once the activations are gone.
    state: int  # Wherever it is.
    host: int
    disk: int
    checkpoint: int  # The copy in host memory from which a checkpoint is written.

    @property
    def device(self) -> int:
        return self.lasting + self.kept_gradients + self.passing_gradients + self.late_buffers

    def peak(self, trace: Trace, sequences: int, accumulates: bool) -> int:
        """Backward frees activations as it makes gradients, so the peak is under their sum."""
        made = trace.gradients
        kept = self.kept_gradients * (1 if accumulates else made / made.max())
        passing = made.clamp(max=self.passing_gradients)
        in_passes = trace.per_sequence * sequences + trace.fixed + kept + passing
        return max(self.device, self.lasting + int(in_passes.max()))


def estimate(params: Parameters, job: Job, setup: Strategy) -> MemoryEstimate:
    state, elements = params.largest_share(setup.stage, PRECISIONS[setup.precision])
    weights = sum(map(params.weight_bytes, params.all))
    checkpoint = 0 if setup.uses_disk else ceil_div(weights, job.gpus) + state
    footprint, sharers = params.footprint, job.gpus if setup.stage else 1
    buffers, late = footprint.lasting // sharers, footprint.in_step // sharers
    kept, passing, sums, host = sum(map(gradient_bytes, params.trained)), 0, 0, 0
    if setup.stage == 3 and (job.gpus > 1 or setup.offloads_weights):
        weights, kept = ceil_div(weights, job.gpus), ceil_div(kept, job.gpus)
        if setup.offloads_weights:  # The update then runs on the host too.
            host = weights + kept + buffers + late
            weights = kept = buffers = late = 0
        gathered, passing, last_sum = _gathered(params)
        weights, late = weights + gathered, max(late, last_sum)
    elif job.gpus > 1:
        sums = 4 * elements
        if setup.stage == 2:
            # The largest gradient, beside a bucket's fp32 buffer and gradients that wait for it.
            largest = max(map(gradient_bytes, params.trained))
            kept, passing = 0, min(kept, largest + 4 * params.bucket_bytes())

    window = min(_STAGING, state)
    state_on_device, state_on_host = {
        "none": (state, 0),
        "cpu": (0, state + (sums or kept) + window),
        "device": (window, state),
        "disk": (window, window),
        "param": (0, state),
        "param+disk": (0, window),
    }[setup.offload]
    # The largest layer's codes in fp32, before and after they are scaled.
    dequantized = 2 * 4 * max((weight.numel() for weight in params.quantized), default=0)
    buffers += footprint.on_each_device + dequantized
    return MemoryEstimate(
        lasting=weights + sums + state_on_device + buffers,
        kept_gradients=kept,
        passing_gradients=passing,
        late_buffers=late,
        state=state,
        host=host + state_on_host,
        disk=state if setup.uses_disk else 0,
        checkpoint=checkpoint,
    )


def _gathered(params: Parameters) -> tuple[int, int, int]:
    """The weights and gradients that FSDP2 holds whole: two layers', and those outside the layers.

    It also copies each unit's gradients to fp32, to sum them. When backward ends, the copy for
    what is outside the layers replaces a layer's: the third figure is how much that adds.
    """
    outside, layers = params.by_unit(params.weight_bytes)
    weights = outside + sum(layers[-2:])
    outside, layers = params.by_unit(lambda slot: slot.numel * slot.param.requires_grad)
    width = params.trained[0].dtype.itemsize
    largest = max(layers, default=0)
    gradients = width * (outside + sum(layers[-2:])) + 4 * largest
    return weights, gradients, 4 * max(0, outside - largest)
