"""How long a step takes under one set-up, by the operations and bytes that it needs.

Work that overlaps takes as long as its slowest part. Latencies and Python's time are left out.
"""

from __future__ import annotations

from typing import NamedTuple

from sharded_optim.cli.plan.choices import PRECISIONS, Job, Rates, Strategy
from sharded_optim.cli.plan.parameters import Parameters


class StepCost(NamedTuple):
    seconds: float
    written: int  # Bytes to one rank's disk.


def step_cost(params: Parameters, job: Job, setup: Strategy, rates: Rates) -> StepCost:
    share = params.largest_share(setup.stage, PRECISIONS[setup.precision])
    pieces, others = setup.grad_accum, (job.gpus - 1) / job.gpus
    is_streamed, is_filed = setup.offloads_weights, setup.offload == "param+disk"
    divided = params.divided_bytes if setup.divides(job) else 0
    own = share.elements * params.trained[0].dtype.itemsize  # Of the weights that train.
    sums = params.sum_bytes(share.elements)

    # One micro-batch.
    sequences = job.sequences_a_piece(pieces)
    tokens = sequences * job.seq_len
    reading = (params.all_weight_bytes + params.all_gradient_bytes) / rates.gpu
    forward, backward = (
        tokens * each / rates.flops + reading for each in params.operations_a_token(job.seq_len)
    )
    if setup.activation_checkpointing:
        backward += forward
    gather = divided * others / rates.peer
    reduce = params.wire_bytes(setup.stage) * others / rates.peer
    upload = divided / job.gpus / rates.bus if is_streamed else 0
    load = divided / job.gpus / rates.disk if is_filed else 0
    forward = max(forward, gather, upload, load)
    first = later = max(backward, gather + reduce, upload)
    if setup.stage < 2:  # Only one of a step's passes sends its gradients.
        later = backward
    if setup.sends_gradients_away:  # One thread copies them, adds them and measures the sums.
        copy, memory, disk = sums / rates.bus, sums / rates.host, is_filed * sums / rates.disk
        first = max(first, copy + memory + disk, load + disk)
        later = max(later, copy + 4 * memory + 2 * disk, load + 2 * disk)
    elif setup.updates_on_host:
        first = max(first, sums / rates.bus)
    stashing = 0.0
    if setup.offloads_layer_inputs:  # Those copies hold up the passes.
        stashing = 2 * tokens * params.layer_count * params.layer_input_bytes / rates.bus
    passes = first + (pieces - 1) * (forward + later) + pieces * stashing

    # Narrow formats cost in arithmetic what they save in memory, so only transfers gain by them.
    touched = 2 * (params.largest_share(setup.stage, PRECISIONS["fp32"]).state + own) + sums
    times = [touched / (rates.host if setup.updates_on_host else rates.gpu)]
    if setup.offload != "none" and not is_streamed:
        times.append((own if setup.updates_on_host else share.state) / rates.bus)
    written = share.state if setup.uses_disk else 0
    if is_filed:
        written += own
    on_disk = (2 * written + is_filed * sums) / rates.disk
    if is_streamed:  # The update runs beside the next step's first forward pass.
        update_and_forward = max(*times, on_disk + load, forward)
    else:
        update_and_forward = max(*times, on_disk) + forward
    if setup.stage in (1, 2):
        update_and_forward += params.all_gradient_bytes * others / rates.peer
    return StepCost(passes + update_and_forward, written + is_filed * pieces * sums)
