"""`train` with quantized weights in groups."""

import pytest
import torch

from sharded_optim.cli import models
from tests.cli.test_cli import held_out, metrics, one_process, train_on_these_ranks


@pytest.mark.parametrize(
    "flags", ["--quantize=a8w8 --master=remainder8", "--quantize=w4 --lora-rank=4 --lr=3e-3"]
)
def test_a_run_from_files_trains_as_on_one_rank(ranks, flags, tmp_path):
    torch.manual_seed(0)
    for part in models.load("tiny", torch.float32):
        part.save_pretrained(tmp_path)
    flags = [*flags.split(), "--group-size=32", f"--model={tmp_path}", "--eps=1e-5"]
    alone, report = one_process(*flags)
    assert "368,640 weights are quantized" in report and held_out(report)[1] < held_out(report)[0]
    ranks(2, train_on_these_ranks, [*flags, f"--output={tmp_path / 'out'}"])
    losses = [row["loss"] for row in metrics(tmp_path / "out")]
    # Where rounding moves a value across a code's edge, it moves by a code.
    assert losses == pytest.approx([row["loss"] for row in alone], rel=1e-4)
