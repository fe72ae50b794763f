"""The length of a `train` run, its output folder, its summary, and resuming an older release's."""

import errno
import json
import math
import re
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from sharded_optim.cli import models, output, trainer
from sharded_optim.cli.errors import UsageError
from sharded_optim.cli.main import main
from sharded_optim.cli.trainer import Trainer
from tests.cli.test_cli import SHORT, held_out, metrics, one_process, train_on_these_ranks
from tests.cli.test_train_data import in_an_empty_folder, refusal  # noqa: F401
from tests.launching import BIN, ROOT, finish, start

# The first release wrote these runs with `OLD_FLAGS --data NAME --output NAME.run`. Their last
# checkpoints and their models were then removed. The model's tokenizer adds BOS.
OLD_RUNS = ROOT / "tests/fixtures/train-first-release"
OLD_FLAGS = "--model model --steps 6 --save-every 3 --seq-len 16 --batch-size 3 --lr 0.01".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ["notes.csv", "code.jsonl"])
def test_a_run_of_the_first_release_resumes_with_its_own_text_and_batches(name, tmp_path, capsys):
    shutil.copytree(OLD_RUNS, tmp_path, dirs_exist_ok=True)
    run = Path(f"{name}.run")
    expected = [row["loss"] for row in metrics(run)]
    command = [*OLD_FLAGS, "--data", name, "--output", str(run)]
    assert main(["train", *command]) == 0
    assert "resuming after step 3" in capsys.readouterr().out
    assert [row["loss"] for row in metrics(run)] == pytest.approx(expected, rel=1e-6)
    assert main(["train", *command, "--steps=7"]) == 0  # What it saved now is read likewise.
    assert "resuming after step 6" in capsys.readouterr().out
    Path(name).write_text(Path(name).read_text().replace("return", "yield "))
    assert "another text" in refusal(capsys, *command, "--steps=8")


def rows_trained_on(*flags):
    seen, loss = [], Trainer._loss

    def watched(trainer, rows):
        seen.extend(int(row[0]) for row in rows if torch.is_grad_enabled())
        return loss(trainer, rows)

    with mock.patch.object(Trainer, "_loss", watched):
        assert main(["train", "--data=a.txt", "--eval-data=b.txt", "--seq-len=4", *flags]) == 0
    return seen


def test_epochs_pass_over_all_the_data_through_a_resume_at_another_batch_size(capsys):
    Path("a.txt").write_text("".join(letter * 4 for letter in "abcdefghijkl"))
    Path("b.txt").write_text("Held out, and not trained on.")
    flags = ["--output=run", "--save-every=9", "--warmup-steps=0"]
    first = rows_trained_on(*flags, "--epochs=0.5", "--batch-size=2")
    rest = rows_trained_on(*flags, "--epochs=2", "--batch-size=6")
    letters = models.load_tokenizer("tiny")("abcdefghijkl")["input_ids"]
    assert len(first) == 6 and sorted(first + rest) == sorted(letters * 2)
    assert len(metrics(Path("run"))) == 3 + 3
    assert rows_trained_on(*flags, "--epochs=2", "--batch-size=6") == []
    capsys.readouterr()
    other = ["--data=a.txt", "--eval-data=a.txt", "--seq-len=4", "--epochs=3"]
    assert "another --eval-data" in refusal(capsys, *flags, *other)


def test_epochs_fill_the_steps_of_a_configs_scheduler():
    Path("a.txt").write_text("x" * 40)
    Path("b.txt").write_text("y" * 40)
    schedule = {"warmup_num_steps": 2, "total_num_steps": "auto", "warmup_max_lr": 0.01}
    config = {"train_batch_size": 2, "scheduler": {"type": "WarmupDecayLR", "params": schedule}}
    Path("config.json").write_text(json.dumps(config))
    rates = []
    for length in ("--epochs=1", "--steps=5"):
        rows_trained_on("--config=config.json", length, f"--output={length[2:]}")
        rates.append([row["lr"] for row in metrics(Path(length[2:]))])
    assert rates[0] == rates[1] and len(set(rates[0])) > 2


@pytest.mark.parametrize("flags", [[], ["--lora-rank=2"]])
def test_activation_checkpointing_runs_layers_twice_for_the_same_result(flags):
    flags = [*flags, "--steps=2", "--eval-sequences=1"]
    expected, _ = one_process(*flags)
    with mock.patch.object(LlamaMLP, "forward", autospec=True, side_effect=LlamaMLP.forward) as mlp:
        found, _ = one_process(*flags, "--activation-checkpointing")
    assert mlp.call_count == 2 * (2 * 2 + 2)  # Two layers, in two steps and two evaluations.
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in found] == [row[key] for row in expected]


def test_a_second_job_on_an_output_is_refused_until_the_first_ends(capsys):
    statuses, step = [], Trainer.step
    command = ["train", *SHORT, "--steps=1", "--output=run"]

    def with_a_rival(trainer):
        with mock.patch.object(models, "load_tokenizer", side_effect=AssertionError):
            statuses.extend(main([*command, f"--nproc={count}"]) for count in (1, 2))
        return step(trainer)

    with mock.patch.object(Trainer, "step", with_a_rival):
        assert main(command) == 0
    assert statuses == [2, 2] and capsys.readouterr().err.count("another job is writing") == 2
    with closing(output.Claim(Path("run"))) as later:
        later.take()


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_second_job_is_refused_where_files_cannot_be_locked(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "")))
    with closing(output.Claim(tmp_path)) as first, closing(output.Claim(tmp_path)) as second:
        first.take()
        with pytest.raises(UsageError, match="another job"):
            second.take()
    with closing(output.Claim(tmp_path)) as later:
        later.take()
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    with pytest.raises(UsageError, match=r"cannot lock .*: No locks"):
        output.Claim(tmp_path / "other").take()


@pytest.mark.parametrize(
    ("steps", "is_spoiled", "finding"),
    [
        (2, lambda step: torch.is_grad_enabled(), "all 2 step(s) had gradients that are not"),
        (9, lambda step: step > 1, "no step from 2 to 4 had finite gradients"),
        (2, lambda step: step > 1, "to nan"),
    ],
)
def test_a_run_without_a_result_fails(steps, is_spoiled, finding, capsys, monkeypatch):
    loss = Trainer._loss

    def spoiled(self, rows):
        return loss(self, rows) * (math.nan if is_spoiled(self.steps_done) else 1)

    monkeypatch.setattr(Trainer, "_loss", spoiled)
    monkeypatch.setattr(trainer, "_MOST_BAD_STEPS_IN_A_ROW", 3)
    assert main(["train", *SHORT, f"--steps={steps}", "--output=run"]) == 2
    assert finding in capsys.readouterr().err and not Path("run/model.safetensors").exists()


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_job_that_cannot_see_its_gpus_fails(nproc, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "error: this job was given GPUs" in refusal(capsys, f"--nproc={nproc}")


def refused_on_these_ranks(flags):
    from sharded_optim.cli import train
    from sharded_optim.cli.flags import build_parser

    with pytest.raises(UsageError) as caught, mock.patch.object(torch, "set_num_threads"):
        train.run(build_parser().parse_args(["train", *flags]))
    return str(caught.value)


def test_every_rank_of_a_second_job_is_refused(ranks, tmp_path):
    flags = ["--steps=1", f"--output={tmp_path}"]
    with closing(output.Claim(tmp_path)) as claim:
        claim.take()
        assert all("another job" in line for line in ranks(2, refused_on_these_ranks, flags))
    assert held_out(ranks(2, train_on_these_ranks, flags)[0])


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "loss.png"])
def test_a_failed_final_write_gets_one_line_and_can_be_made_good(name, capsys):
    Path("run", name).mkdir(parents=True)
    command = ["train", *SHORT, "--steps=1", "--save-every=1", "--output=run"]
    assert main(command) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert "error: cannot write the results to run" in line and "step-00000001" in line
    Path("run", name).rmdir()
    assert main(command) == 0 and Path("run", name).is_file()


@pytest.mark.slow
def test_nproc_adds_no_traceback_to_a_failed_final_write():
    Path("run/model.safetensors").mkdir(parents=True)
    command = [BIN / "sharded-optim", "train", *SHORT, "--steps=1", "--nproc=2", "--output=run"]
    _, errors = finish(start(command), code=2)
    (line,) = (line for line in errors.splitlines() if line and not line.startswith("training"))
    assert "cannot write the results" in line and "no checkpoint" in line


def figures(report, row):
    found = re.findall(r"\d[\d,.]*", re.search(f"{row} +(.*)", report)[1])
    return [float(figure.replace(",", "")) for figure in found]


def test_lora_says_what_its_moments_cost_and_the_summary_compares_the_same_parameters():
    flags = ["--steps=1", "--lora-rank=4"]
    # The sides of q, k, v, o and the MLP's three layers, twice.
    sides = ([(128, 128), (128, 64)] * 2 + [(128, 352)] * 3) * 2
    products, factors = sum(a * b for a, b in sides), sum(4 * (a + b) for a, b in sides)
    base = models.load_model("tiny", torch.float32).num_parameters()
    kinds = ["--optimizer=lora-pro"], ["--lora-moments=factor"], []
    full, small, plain = (one_process(*flags, *more)[1] for more in kinds)
    assert ", adamw," in plain and ", lora-pro," in small
    assert figures(plain, "state per rank") == [8 * factors, 8 * factors]
    assert figures(full, "state per rank") == [8 * products, 8 * factors]
    assert figures(small, "state per rank") == [8 * factors, 8 * factors]
    assert f"{products / base:.0%} as many as full fine-tuning" in full
    assert f"--lora-moments factor it keeps {factors / base:.1%}" in full
    assert "full fine-tuning" not in small


def test_the_summary_shows_device_host_and_disk_memory():
    resident = psutil.Process().memory_info().rss
    _, report = one_process("--steps=1", "--offload-dir=scratch")
    host, disk = figures(report, "peak per rank")
    assert "device none" in report and host > 0.99 * resident / 1e9
    assert disk == pytest.approx(figures(report, "state per rank")[0] / 1e9, abs=6e-4)
    assert "disk none" in one_process("--steps=1")[1]
