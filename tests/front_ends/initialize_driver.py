"""A DeepSpeed script on `so.initialize`."""

from functools import partial
from statistics import mean

from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

import sharded_optim as so
from tests.front_ends.llama import SEQUENCES, decay_groups
from tests.front_ends.scenarios import BATCH, EPOCHS, EPS, STEPS_IN_AN_EPOCH, Step
from tests.front_ends.scripts import CONFIG_BLOCKS, model_for, result_of, weights_for, zero_block


def run(job):
    scenario, model = job.scenario, model_for(job)
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": scenario.micro_batches,
        "gradient_clipping": scenario.clip or 0,
        "optimizer": {"type": "AdamW", "params": {"lr": scenario.rate, "eps": EPS}},
        "zero_optimization": zero_block(job),
        **CONFIG_BLOCKS[scenario.dtype],
    }
    engine, _, loader, _ = so.initialize(
        model=model,
        model_parameters=decay_groups(model.parameters()),
        training_data=TensorDataset(SEQUENCES),
        lr_scheduler=partial(LambdaLR, lr_lambda=scenario.rate_factor),
        config=config,
        weights=weights_for(job),
    )
    if job.resumes:
        engine.load_checkpoint(job.output)

    steps, losses = [], []
    for epoch in range(engine.global_steps // STEPS_IN_AN_EPOCH, EPOCHS):
        loader.data_sampler.set_epoch(epoch)
        for (rows,) in loader:
            loss = engine(input_ids=rows, labels=rows).loss
            losses.append(loss.item())
            engine.backward(loss)
            updates, rate = engine.is_gradient_accumulation_boundary(), engine.get_lr()[0]
            engine.step()
            if updates:
                steps.append(Step(mean(losses), float(engine.get_global_grad_norm()), rate))
                losses.clear()
        if epoch == 0:
            engine.save_checkpoint(job.output)
    return result_of(engine.module, steps)
