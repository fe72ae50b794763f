"""`train` with quantized weights in groups."""

import pytest
import torch

from sharded_optim.checkpoint import manifest
from sharded_optim.cli import models
from sharded_optim.cli.main import main
from tests.cli.test_cli import SHORT, held_out, metrics, one_process, train_on_these_ranks


@pytest.mark.parametrize(
    "flags", ["--quantize=a8w8 --master=remainder8", "--quantize=w4 --lora-rank=4 --lr=3e-3"]
)
def test_a_run_from_files_trains_as_on_one_rank(ranks, flags, tmp_path):
    torch.manual_seed(0)
    for part in models.load("tiny", torch.float32):
        part.save_pretrained(tmp_path)
    flags = [*flags.split(), f"--model={tmp_path}", "--eps=1e-5"]
    alone, report = one_process(*flags)
    assert "368,640 weights are quantized" in report and held_out(report)[1] < held_out(report)[0]
    ranks(2, train_on_these_ranks, [*flags, f"--output={tmp_path / 'out'}"])
    losses = [row["loss"] for row in metrics(tmp_path / "out")]
    # Where rounding moves a value across a code's edge, it moves by a code.
    assert losses == pytest.approx([row["loss"] for row in alone], rel=1e-4)


def schemes_in(checkpoint):
    return {facts["scheme"] for facts in manifest.read(checkpoint)["quantized"].values()}


@pytest.mark.parametrize(
    ("flags", "scheme"), [([], "w8+group32"), (["--group-size=none"], "w8")], ids=["auto", "none"]
)
def test_a_resumed_run_keeps_the_flags_that_it_is_not_given(flags, scheme, tmp_path, capsys):
    output = ["train", f"--output={tmp_path}"]
    flags = [*flags, "--quantize=w8", "--keep-wide=down_proj", "--stage=1", "--lr=1e-3"]
    assert main([*output, *SHORT, *flags, "--steps=2", "--save-every=1", "--eval-sequences=1"]) == 0
    expected = metrics(tmp_path)[1]["loss"]
    manifest.remove(tmp_path / "checkpoints/step-00000002")
    capsys.readouterr()
    assert main(output) == 0
    assert "at stage 1" in capsys.readouterr().out
    assert [row["loss"] for row in metrics(tmp_path)[1:]] == [expected]
    assert main([*output, "--stage=0", "--steps=3"]) == main([*output, "--steps=4"]) == 0
    assert capsys.readouterr().out.count("at stage 0") == 2
    assert schemes_in(tmp_path / "checkpoints/step-00000004") == {scheme}
    assert main([*output, "--group-size=8"]) == 2
    assert f"and {scheme} in the checkpoint" in capsys.readouterr().err


def test_default_groups_fit_the_parts_of_tensor_parallelism_and_stay(ranks, tmp_path):
    flags = ["--quantize=a8w8", "--save-every=1", "--eval-sequences=1", f"--output={tmp_path}"]
    ranks(2, train_on_these_ranks, [*flags, "--steps=1", "--tensor-parallel=2"])
    assert main(["train", *flags, "--steps=2"]) == 0
    assert schemes_in(tmp_path / "checkpoints/step-00000002") == {"a8w8+group16"}
