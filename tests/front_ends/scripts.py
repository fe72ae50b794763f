"""What the drivers' scripts have in common."""

from contextlib import contextmanager

import torch

import sharded_optim as so
from tests.front_ends.llama import read_model, without_deepspeed
from tests.front_ends.scenarios import SCALE_POWER, Result
from tests.integrations.frameworks import as_if_launched

# By type. Like torch's scaler, that of fp16 halves the scale at the first overflow.
CONFIG_BLOCKS = {
    torch.float32: {},
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "initial_scale_power": SCALE_POWER, "hysteresis": 1}},
}


@contextmanager
def launched():
    with as_if_launched(), without_deepspeed():
        yield


def model_for(job):
    if job.scenario.starts_on_meta:
        return read_model(job.model_folder, job.scenario, device_map="meta", use_kernels=False)
    return read_model(job.model_folder, job.scenario)


def weights_for(job):
    """Returns the value for `weights=`."""
    return job.model_folder if job.scenario.starts_on_meta else None


def options_in_place_of_ddp(job):
    """Below stage 2 `.grad` is each rank's own, so the optimizer clips, and not the framework."""
    offload = job.scratch and so.Offload(directory=job.scratch, params=True)
    clip = job.scenario.clip if job.stage < 2 else None
    return {"sharding": so.Sharding(stage=job.stage), "offload": offload, "max_grad_norm": clip}


def zero_block(job):
    """Returns a config's `zero_optimization`."""
    in_files = {"offload_param": {"device": "nvme", "nvme_path": str(job.scratch)}}
    return {"stage": job.stage} | (in_files if job.scratch else {})


def torch_scaler():
    return torch.amp.GradScaler("cpu", 2.0**SCALE_POWER)


def result_of(model, steps):
    """Call it on every rank."""
    weights = {name: param.detach().clone() for name, param in model.named_parameters()}
    if model.dtype == torch.float32:
        return Result(steps, weights)
    masters = {name: so.safe_get_full_fp32_param(p) for name, p in model.named_parameters()}
    return Result(steps, weights, masters)
