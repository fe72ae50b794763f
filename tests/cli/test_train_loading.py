"""`train` reads only each rank's part of a saved model, and trains as if it had read all of it."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch

from sharded_optim.cli import models, train
from sharded_optim.cli.main import main
from tests.cli.test_cli import SHORT, metrics, train_on_these_ranks


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(1)
    for part in models.load(models.TINY, torch.float32):
        part.save_pretrained(folder)
    return folder


def train_and_watch(flags):
    """Returns whether the embedding had no values before the model was split."""
    prepare, seen = train.prepare, []

    def watched(*args):
        job = prepare(*args)
        seen.append(job.model.get_input_embeddings().weight.is_meta)
        return job

    with mock.patch.object(train, "prepare", watched):
        train_on_these_ranks(flags)
    return seen == [True]


@pytest.mark.parametrize(
    ("size", "split", "common"),
    [
        (2, "--stage 3", "--lora-rank 4 --optimizer adamw"),
        pytest.param(4, "--stage 3 --tensor-parallel 2", "", marks=pytest.mark.slow),
        pytest.param(
            2, "--tensor-parallel 2", "--lora-rank 4 --lora-moments full", marks=pytest.mark.slow
        ),
        pytest.param(3, "--config {config}", "", marks=pytest.mark.slow),
        pytest.param(4, "--config {config} --tensor-parallel 2", "", marks=pytest.mark.slow),
    ],
)
def test_trains_and_resumes_like_one_process(ranks, saved, size, split, common, tmp_path):
    config = tmp_path / "config.json"
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(tmp_path / "scratch")}}
    settings = {"train_batch_size": 6, "communication_data_type": "fp32"}
    config.write_text(json.dumps(settings | {"zero_optimization": zero}))
    flags = [*common.split(), "--model", str(saved), "--eps", "1e-5", "--batch-size", "6"]
    flags += ["--save-every", "8", "--output"]
    alone, parts = tmp_path / "alone", tmp_path / "parts"
    assert main(["train", *SHORT, *flags, str(alone)]) == 0
    split = split.format(config=config).split()
    assert all(ranks(size, train_and_watch, [*split, *flags, str(parts)]))
    losses = [[row["loss"] for row in metrics(folder)] for folder in (alone, parts)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    name = next(alone.glob("*.safetensors")).name
    weights = [safetensors.torch.load_file(folder / name) for folder in (alone, parts)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    if "--config" not in split:  # The run is known to be of this model, however that was read.
        assert main(["train", *SHORT, "--steps", "9", *flags, str(parts)]) == 0
        assert len(metrics(parts)) == 9


@pytest.mark.slow
def test_weights_in_a_pickle_are_read_whole(ranks, saved, tmp_path):
    model, tokenizer = models.load(str(saved), torch.float32)
    for part in (model.config, tokenizer):
        part.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    flags = ["--model", str(tmp_path), "--stage", "3", "--output", str(tmp_path / "run")]
    assert not any(ranks(2, train_and_watch, flags))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_tensor_that_the_files_lack_is_refused(saved, file, tmp_path, capsys):
    model, tokenizer = models.load(str(saved), torch.float32)
    for part in (model.config, tokenizer):
        part.save_pretrained(tmp_path)
    entries = safetensors.torch.load_file(saved / "model.safetensors")
    del entries["model.norm.weight"]
    (torch.save if file.endswith("bin") else safetensors.torch.save_file)(entries, tmp_path / file)
    assert main(["train", *SHORT, "--model", str(tmp_path), "--output", str(tmp_path / "run")]) == 2
    assert "'model.norm.weight'" in capsys.readouterr().err.splitlines()[-1]
