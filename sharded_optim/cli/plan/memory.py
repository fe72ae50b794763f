"""What the fullest rank holds under one set-up."""

from __future__ import annotations

from typing import NamedTuple

from sharded_optim.cli.plan.activations import Trace
from sharded_optim.cli.plan.choices import PRECISIONS, Job, Strategy
from sharded_optim.cli.plan.parameters import Parameters
from sharded_optim.gradients.away import BUCKETS_UNDER_WAY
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
    checkpoint: int  # The copy in host memory from which a checkpoint is written, if there is one.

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
    footprint, sharers = params.footprint, job.gpus if setup.stage else 1
    window, sums = min(_STAGING, state), params.sum_bytes(elements)
    # The largest layer's codes in fp32, before and after they are scaled.
    dequantized = 2 * 4 * max((weight.numel() for weight in params.quantized), default=0)
    device = footprint.lasting // sharers + footprint.on_each_device + dequantized
    held = {"device": device, "host": 0, "disk": 0}

    home = "disk" if setup.uses_disk else "device" if setup.offload == "none" else "host"
    held[home] += state
    if setup.uses_disk or setup.updates_on_host:
        # From files, weights and gradients have staging buffers of their own.
        held["host"] += window * (2 if setup.offload == "param+disk" else 1)
    if setup.offload != "none" and not setup.updates_on_host:
        held["device"] += window

    held["device"] += params.all_weight_bytes
    if setup.divides(job):
        fetched = params.fetched_bytes(setup.activation_checkpointing)
        held["device"] += fetched - params.divided_bytes
        held[home if setup.offloads_weights else "device"] += params.piece_bytes

    if setup.sends_gradients_away:
        held[home if setup.offloads_weights else "host"] += sums
    else:
        held["device"] += sums if job.gpus > 1 else 0
        held["host"] += sums if setup.updates_on_host else 0
    frees = setup.sends_gradients_away or (setup.stage >= 2 and job.gpus > 1)
    share = ceil_div(params.all_weight_bytes, job.gpus)
    return MemoryEstimate(
        lasting=held["device"],
        kept_gradients=0 if frees else params.all_gradient_bytes,
        passing_gradients=_passing_gradients(params, job, setup, frees),
        late_buffers=footprint.in_step // sharers,
        state=state,
        host=held["host"],
        disk=held["disk"],
        checkpoint=share + state if setup.offload == "none" else 0,
    )


def _passing_gradients(params: Parameters, job: Job, setup: Strategy, frees: bool) -> int:
    """The buckets that wait or travel, and the buffers that they are sent from."""
    sizes = params.bucket_sizes(setup.stage)

    def largest_run(count: int) -> int:
        return max(sum(sizes[at : at + count]) for at in range(len(sizes)))

    under_way = largest_run(BUCKETS_UNDER_WAY + 1)
    if job.gpus == 1:
        return under_way if frees else 0
    widening = 4 // params.trained[0].dtype.itemsize
    # One window travels while the next is packed.
    passing = 2 * widening * min(params.bucket_bytes(), max(sizes))
    if frees:  # At stage 3 they leave at meetings, a batch at a time.
        waiting = params.batch_bytes if setup.stage == 3 else 0
        passing += min(largest_run(2) + waiting, sum(sizes))
    if setup.sends_gradients_away:
        passing += widening * under_way // job.gpus
    return passing
