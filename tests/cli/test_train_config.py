"""`sharded-optim train --config`."""

import json
import math

import numpy as np
import pytest
import torch
import transformers

from sharded_optim.cli import models
from sharded_optim.cli.data import corpus, sequences
from sharded_optim.cli.main import main
from sharded_optim.optimizers.catalogue import RULES
from tests.cli.test_cli import held_out, metrics, train_on_these_ranks
from tests.launching import ROOT

JOB = ["--steps", "6", "--seq-len", "32", "--eval-sequences", "2"]
OPTIMIZER = {"type": "AdamW", "params": {"lr": 0.004, "eps": 1e-5, "weight_decay": "auto"}}
WARMUP = {"warmup_max_lr": "auto", "warmup_num_steps": 4, "warmup_type": "linear"}
CONFIG = {
    "train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "optimizer": OPTIMIZER,
    "scheduler": {"type": "WarmupLR", "params": WARMUP},
}


def flags_for(folder, config, flags=""):
    (folder / "ds.json").write_text(json.dumps(config))
    return [*JOB, f"--config={folder}/ds.json", f"--output={folder}/run", *flags.split()]


def train(folder, config, flags=""):
    return main(["train", *flags_for(folder, config, flags)])


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_trains_as_torch_would_through_a_resume(ranks, stage, tmp_path):
    config = CONFIG | {"zero_optimization": {"stage": stage}}
    flags = flags_for(tmp_path, config, "--weight-decay 0.3 --save-every 3")
    ranks(2, train_on_these_ranks, [*flags, "--steps", "3"], [])
    assert main(["train", *flags]) == 0

    torch.manual_seed(0)
    model, tokenizer = models.load(models.TINY, torch.float32)
    text, _ = corpus.default_text(tokenizer, 32, 0.1)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-5, weight_decay=0.3)
    rates, batches = [0, 0, 0.001, 0.002, 0.003, 0.004], sequences.batches(text, 4, 0)
    for row, rate in zip(metrics(tmp_path / "run"), rates, strict=True):
        optimizer.param_groups[0]["lr"], batch = rate, torch.tensor(np.stack(next(batches))).long()
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        expected = loss.item(), norm.item(), rate
        assert (row["loss"], row["grad_norm"], row["lr"]) == pytest.approx(expected, rel=1e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_the_schedule_waits_for_the_loss_scale_and_a_resume_keeps_both(tmp_path, capsys):
    config = CONFIG | {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    assert train(tmp_path, config, f"--steps 7 --output {tmp_path}/straight") == 0
    for steps, status in ((2, 2), (7, 0)):  # The first run skips all of its steps.
        assert train(tmp_path, config, f"--save-every 2 --steps {steps}") == status
    assert "resuming after step 2" in capsys.readouterr().out
    rows = metrics(tmp_path / "run")
    assert [row["loss"] for row in rows] == [row["loss"] for row in metrics(tmp_path / "straight")]
    skipped = [row["grad_norm"] is None for row in rows]
    assert skipped[:2] == [True, True] and skipped.count(False) > 2
    taken = [skipped[:step].count(False) for step in range(7)]
    assert [row["lr"] for row in rows] == pytest.approx(
        [0.001 * min(max(n - 1, 0), 4) for n in taken]
    )
    assert train(tmp_path, config | {"gradient_clipping": 2}, "--steps 9") == 2
    assert "another optimizer, scheduler or clipping" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "flags", "rates", "words"),
    [
        ({"optimizer": OPTIMIZER}, "", [0.004] * 2, "stage 0, adamw"),
        pytest.param(
            {"optimizer": OPTIMIZER},
            "--schedule linear",
            [0.004, 0.002],
            "float32",
            marks=pytest.mark.slow,
        ),
        ({"zero_optimization": {"stage": 1}}, "--optimizer lamb", [0.02, 0.01], "stage 1, lamb"),
        ({"bf16": {"enabled": "auto"}}, "--dtype bf16 --lr 0.1", [0.1, 0.05], "bfloat16"),
        (
            {"optimizer": {"type": "auto", "params": {"lr": "auto"}}},
            "--optimizer lamb --lr 0.1",
            [0.1] * 2,
            "stage 0, lamb",
        ),
    ],
)
def test_flags_fill_what_the_file_leaves_open(config, flags, rates, words, tmp_path, capsys):
    assert train(tmp_path, config, f"{flags} --steps 2") == 0
    assert [row["lr"] for row in metrics(tmp_path / "run")] == pytest.approx(rates)
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--stage 2", '--stage has no "auto" to fill'),
        ({}, "--optimizer adamw", "set optimizer.type there"),
        (
            {
                "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
                "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}},
            },
            "--lr 0.5",
            "--lr has no effect",
        ),
        ({}, "--grad-accum 1", "gradient_accumulation_steps is 2"),
        ({"train_micro_batch_size_per_gpu": 1}, "", "ds.json: train_batch_size (4) must equal"),
        ({"fp16": {"enabled": "auto"}}, "--dtype bf16", "trains in fp32"),
        ({"optimizer": {"type": "OneBitAdam"}}, "", "use Adam"),
        (
            {"sharded_optim": {"precision": {"master": "remainder"}}, "fp16": {"enabled": True}},
            "",
            "needs bfloat16",
        ),
        ({}, "--config nowhere.json", "nowhere.json"),
    ],
)
def test_a_conflict_gets_one_line(changes, flags, message, tmp_path, capsys):
    assert train(tmp_path, CONFIG | changes, flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "params"), [("Muon", {"muon_lr": 0.01, "adam_lr": 0.003}), ("Adafactor", {"lr": 0.1})]
)
def test_other_types_train(kind, params, tmp_path, capsys):
    own = {"sharded_optim": {"clip_muon_gradients": True}}
    assert train(tmp_path, {"optimizer": {"type": kind, "params": params}, **own}) == 0
    before, after = held_out(capsys.readouterr().out)
    assert after < before - 0.1


def test_a_run_that_began_with_muon_under_a_clip_resumes(tmp_path, capsys):
    config = {"optimizer": {"type": "Muon"}}
    assert train(tmp_path, config) == 2 and "longer steps" in capsys.readouterr().err
    accepted = config | {"sharded_optim": {"clip_muon_gradients": True}}
    assert train(tmp_path, accepted, "--steps=1 --save-every=1") == 0
    assert train(tmp_path, config, "--steps=2") == 0
    assert "resuming after step 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.json")), ids=lambda p: p.stem)
def test_each_example_trains(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *JOB, "--config", str(path)]) == 0
    before, after = held_out(capsys.readouterr().out)
    assert after < before < math.inf


@pytest.mark.parametrize(
    ("moments", "flags", "kind"),
    [
        ("full", [], "weights"),
        ("factor", [], "factors"),
        ("auto", ["--lora-moments=factor"], "factors"),
    ],
)
def test_the_default_rate_follows_the_files_moments(moments, flags, kind, tmp_path):
    for part in models.load(models.TINY, torch.float32):
        part.save_pretrained(tmp_path / "model")
    config = {"optimizer": {"type": "LoRAPro", "params": {"lr": "auto", "moments": moments}}}
    words = " ".join([f"--model={tmp_path}/model --lora-rank=2 --steps=1", *flags])
    assert train(tmp_path, config, words) == 0
    assert metrics(tmp_path / "run")[0]["lr"] == getattr(RULES["lora-pro"].rates, kind)
