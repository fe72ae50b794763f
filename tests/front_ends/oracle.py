"""A scenario in one process, with torch's own optimizer on each whole batch."""

import math

import torch

from tests.front_ends.llama import read_model, torch_adamw
from tests.front_ends.scenarios import SCALE_POWER, Result, Step


def one_process(scenario, model_folder, batches, drawn, autocasts):
    """Returns the starting weights, and the result. If it `autocasts`, the weights stay fp32."""
    model = read_model(model_folder, scenario, dtype=torch.float32 if autocasts else scenario.dtype)
    model.load_state_dict(drawn or {}, strict=False)
    params = dict(model.named_parameters())
    start = {name: p.detach().to(torch.float32, copy=True) for name, p in params.items()}
    masters = {
        name: start[name].clone().requires_grad_(p.requires_grad) for name, p in params.items()
    }
    pairs = [(p, masters[name]) for name, p in params.items() if p.requires_grad]
    optimizer = torch_adamw(masters.values(), scenario)
    scale = 2.0**SCALE_POWER if scenario.dtype == torch.float16 else 1.0

    steps = []
    for step, batch in enumerate(batches):
        rate = scenario.rate * scenario.rate_factor(step)
        with torch.autocast("cpu", torch.float16, enabled=autocasts):
            loss = model(input_ids=batch, labels=batch).loss
        if step in scenario.bad_steps:
            steps.append(Step(loss.item(), math.nan, rate))
            continue
        (loss * scale).backward()
        for param, master in pairs:
            master.grad, param.grad = param.grad.float() / scale, None
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), scenario.clip or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        for param, master in pairs:
            param.data.copy_(master.data)
        steps.append(Step(loss.item(), norm.item(), rate))

    weights = {name: param.detach() for name, param in params.items()}
    return start, Result(steps, weights, {name: m.detach() for name, m in masters.items()})
