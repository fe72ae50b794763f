"""Runs whose model DeepSpeed had split go on as whole models, from the universal form."""

import pytest
import torch
from torch import nn

from tests.integrations.frameworks import language_model
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.integrations.test_deepspeed_resume import ADAM, to_universal
from tests.integrations.test_dropin import start
from tests.ranks import RankPool

pytestmark = pytest.mark.slow
CONFIG = {
    "train_batch_size": 4,
    "gradient_clipping": 0,
    "log_level": "error",
    "optimizer": {"type": "AdamW", "params": ADAM},
    "zero_optimization": {"stage": 1},
}


def layers():
    torch.manual_seed(0)
    return [nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 9), nn.LayerNorm(9), nn.Linear(9, 7)]


def inputs(step):
    return torch.randn(4, 7, generator=torch.manual_seed(step))


def step_whole(engine, step):
    if isinstance(engine.module, nn.Sequential):
        loss = nn.functional.mse_loss(engine(inputs(step)), inputs(step).sin())
    else:
        tokens = torch.randint(37, (4, 12), generator=torch.manual_seed(step))
        loss = engine(tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    return loss.item()


def step_pipeline(engine, step):
    return engine.train_batch(iter([(inputs(step), inputs(step).sin())])).item()


def run_split(is_pipeline, root):
    import deepspeed

    deepspeed.init_distributed(auto_mpi_discovery=False)
    if is_pipeline:
        model = deepspeed.PipelineModule(layers(), num_stages=2, loss_fn=nn.functional.mse_loss)
        config, take = CONFIG, step_pipeline
    else:
        model, config = language_model(), CONFIG | {"tensor_parallel": {"autotp_size": 2}}
        take = step_whole
    engine, *_ = deepspeed.initialize(model=model, config=dict(config))
    for step in range(3):
        take(engine, step)
    engine.save_checkpoint(root)
    return [take(engine, step) for step in range(3, 8)]


@pytest.mark.parametrize("is_pipeline", [False, True], ids=["tensors", "pipeline"])
def test_the_universal_form_resumes(is_pipeline, tmp_path):
    pool = RankPool(2, "gloo", tmp_path)  # DeepSpeed keeps its process groups for good.
    try:
        expected = pool.run(with_deepspeed, run_split, is_pipeline, tmp_path)[0]
        engine = start(CONFIG, nn.Sequential(*layers()) if is_pipeline else language_model(1))[0]
        with pytest.raises(ValueError, match="convert it with"):
            engine.load_checkpoint(tmp_path)
        pool.run(with_deepspeed, convert_on_rank_0, tmp_path)
    finally:
        pool.close()
    engine.load_checkpoint(tmp_path)
    assert [step_whole(engine, step) for step in range(3, 8)] == pytest.approx(expected, rel=1e-5)


def convert_on_rank_0(root):
    if torch.distributed.get_rank() == 0:
        to_universal(root)
