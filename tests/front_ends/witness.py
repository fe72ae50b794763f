"""Watches a job from inside the Llama, which is the one place that every front end calls."""

import functools
import math
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from sharded_optim.weights import DividedWeight


class Pass(NamedTuple):
    """One micro-batch on one rank."""

    rows: torch.Tensor
    loss_factor: float  # What the front end has multiplied the mean loss of these rows by.


def run_watched(run, job):
    """Returns the driver's result, and this rank's passes. It also spoils the bad steps."""
    forward, passes = transformers.LlamaForCausalLM.forward, []
    scenario, is_last_rank = job.scenario, dist.get_rank() == dist.get_world_size() - 1

    @functools.wraps(forward)  # Trainer reads the signature.
    def watched(model, *args, **inputs):
        output = forward(model, *args, **inputs)
        if not torch.is_grad_enabled():
            return output
        assert_placed_as_asked(model, job)
        rows = inputs["input_ids"]
        predictions = output.logits.detach().float()[:, :-1].transpose(1, 2)
        share = output.loss.item() / torch.nn.functional.cross_entropy(predictions, rows[:, 1:])
        output.loss.register_hook(lambda grad: passes.append(Pass(rows, (grad * share).item())))
        done, place = divmod(len(passes), scenario.micro_batches)
        step = job.first_step + done
        # The place varies, so that both a first and a last micro-batch get spoilt.
        if is_last_rank and step in scenario.bad_steps and place == step % scenario.micro_batches:
            output.loss.register_hook(lambda grad: grad * math.inf)
        return output

    with mock.patch.object(transformers.LlamaForCausalLM, "forward", watched):
        return run(job), passes


def assert_placed_as_asked(model, job):
    """At stage 3 no weight may have become whole, as a save or a load could make it."""
    shards = [param.shard for param in model.parameters() if isinstance(param, DividedWeight)]
    assert bool(shards) == (job.stage == 3 and (dist.get_world_size() > 1 or bool(job.scratch)))
    for shard in shards:
        assert shard is not None and shard.whole is None
        assert (shard.residence and shard.residence.directory) == job.scratch


def batches_of(passes_by_rank, micro_batches):
    """Returns each step's rows from all ranks, sorted so that batches can be compared."""
    rows = torch.stack([torch.stack([each.rows for each in passes]) for passes in passes_by_rank])
    return [
        torch.tensor(sorted(step.flatten(0, 2).tolist())) for step in rows.split(micro_batches, 1)
    ]
