"""The code that docs/transformers.md shows, against one process on the whole batch."""

import torch
from torch.utils.data import DataLoader, default_collate

import sharded_optim as so
from tests.examples import run_example
from tests.integrations.frameworks import (
    as_if_launched,
    error_of,
    language_model,
    sequences,
    weights,
)
from tests.training import assert_same_on_all_ranks, device, world

DATA = sequences(24, padded=False)


def assert_trained_like_one_process(model, epochs):
    twin = language_model()
    start = weights(twin)
    optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-3, eps=1e-6)
    for first in list(range(0, len(DATA), 8)) * epochs:
        twin(**default_collate(DATA[first : first + 8])).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    assert error_of(weights(model), weights(twin), start) < 2e-5
    assert_same_on_all_ranks(weights(model).to(device()))


@as_if_launched()
def accelerate_recipe(folder):
    loader = DataLoader(DATA, 4 // world())
    run_example("transformers", "Accelerate", model=language_model(), loader=loader, folder=folder)
    model = language_model(seed=1).to(device())
    so.load(folder, model, so.AdamW(model.parameters()))
    assert_trained_like_one_process(model, epochs=1)


def test_accelerate(ranks, tmp_path):
    ranks(2, accelerate_recipe, tmp_path)


@as_if_launched()
def lightning_recipe(folder, epochs, checkpoint):
    settings = {"accelerator": device().type, "devices": world(), "max_epochs": epochs}
    settings |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    model = language_model(seed=epochs - 1)
    # Lightning would add a sampler that shuffles.
    sampler = torch.utils.data.DistributedSampler(DATA, shuffle=False)
    loader = DataLoader(DATA, 4 // world(), sampler=sampler)
    names = run_example(
        "transformers",
        "Lightning",
        model=model,
        loader=loader,
        settings=settings,
        checkpoint=checkpoint,
    )
    names["trainer"].save_checkpoint(folder / f"{epochs}.ckpt")
    assert_trained_like_one_process(model, epochs)


def test_lightning_through_a_resume_on_fewer_ranks(ranks, tmp_path):
    ranks(2, lightning_recipe, tmp_path, 1, None)
    ranks(1, lightning_recipe, tmp_path, 2, tmp_path / "1.ckpt")
