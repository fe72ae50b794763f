"""What `train` chooses by itself, what it leaves behind however it ends, and `export` of that."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import peft
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sharded_optim.cli import models, results
from sharded_optim.cli.main import main
from sharded_optim.cli.trainer import Trainer
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.optimizers.record import Rates
from tests.cli.test_cli import held_out, metrics, train_on_these_ranks
from tests.cli.test_train_data import in_an_empty_folder, refusal  # noqa: F401
from tests.launching import BIN, braked, finish, start, wait_for_step
from tests.released.test_stored import stored  # noqa: F401

QUICK = ["--steps=2", "--seq-len=16", "--eval-sequences=2"]
TOKENS = torch.arange(12)[None]


@pytest.fixture(autouse=True)
def without_plots():
    with mock.patch("matplotlib.figure.Figure.savefig"):  # It takes longer than the training.
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    model, tokenizer = models.load(models.TINY, torch.float32)
    model.generation_config.max_new_tokens = 77
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


def train(*flags):
    assert main(["train", *map(str, flags)]) == 0


def logits_of(folder):
    has_adapter = Path(folder, "adapter_config.json").exists()
    kind = peft.AutoPeftModelForCausalLM if has_adapter else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder)(input_ids=TOKENS).logits


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_with_data_it_trains_an_epoch_and_says_so(base, capsys):
    records = [{"prompt": f"{n} + 1?", "completion": str(n + 1)} for n in range(12)]
    Path("a.json").write_text(json.dumps(records))
    train("--data=a.json", "--eval-data=a.json", "--lora-rank=2", f"--model={base}", "--output=run")
    line = capsys.readouterr().out.splitlines()[0]
    assert ", adamw, 12 conversations" in line and "3 step(s) it sees 12, or 1.00 epoch" in line
    assert len(metrics(Path("run"))) == 3
    assert metrics(Path("run"))[0]["lr"] == RULES["adamw"].rates.factors


def test_a_run_keeps_the_defaults_that_it_began_with(base, monkeypatch):
    flags = [f"--model={base}", "--output=run"]
    train(*flags, *QUICK, "--save-every=1", "--schedule=constant")
    monkeypatch.setitem(RULES, "adamw", RULES["adamw"]._replace(rates=Rates(1, 1, 1)))
    train(*flags, "--steps=3")
    assert [row["lr"] for row in metrics(Path("run"))] == [1e-4] * 3


def test_a_released_run_keeps_that_releases_length_and_rate(stored, capsys):  # noqa: F811
    """It took 6 steps of the 30 that a command without --steps asked for."""
    os.chdir(stored("train-ae7b0e5"))
    with mock.patch.dict(RULES, adamw=RULES["adamw"]._replace(rates=Rates(1, 1, 1))):
        train("--model=model", "--data=code.jsonl", "--output=defaults")
    rates = [row["lr"] for row in metrics(Path("defaults"))]
    assert len(rates) == 30 and rates[3] == 1e-4


@pytest.mark.parametrize("first", [[], ["--lora-rank=2"]])
def test_a_finished_model_is_not_overwritten(first, capsys):
    train(*QUICK, *first, "--output=run")
    files = files_in("run")
    capsys.readouterr()
    for second in ([], ["--lora-rank=2"], ["--nproc=2"]):
        assert "use another --output" in refusal(capsys, *QUICK, *second, "--output=run")
    assert files_in("run") == files


def test_a_failed_write_leaves_the_earlier_model_and_the_users_readme(capsys):
    Path("run").mkdir()
    Path("run/README.md").write_text("Mine.")
    train(*QUICK, "--lora-rank=2", "--save-every=2", "--output=run")
    weights = Path("run/adapter_model.safetensors").read_bytes()
    with mock.patch("matplotlib.figure.Figure.savefig", side_effect=OSError("no room")):
        assert main(["train", "--steps=3", "--output=run"]) == 2
    assert Path("run/adapter_model.safetensors").read_bytes() == weights
    assert Path("run/README.md").read_text() == "Mine." and not Path("run/.draft").exists()


def test_a_model_in_other_files_replaces_the_earlier_ones(base):
    shutil.copytree(base, "run")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    for size, present in (("1MB", False), ("1GB", True)):
        with results.drafting(Path("run")) as draft:
            model.save_pretrained(draft, max_shard_size=size)
        assert Path("run/model.safetensors").exists() == present
    assert [path.name for path in Path("run").glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("owner", "name", "call", "is_finished"),
    [
        (Trainer, "step", 1, False),
        (Trainer, "held_out_loss", 2, True),
        (results, "drafting", 1, True),
    ],
)
def test_a_signal_leaves_a_checkpoint_or_the_model(number, owner, name, call, is_finished):
    original, handler = getattr(owner, name), signal.getsignal(number)

    def signalled(*args):
        if patched.call_count == call:
            signal.raise_signal(number)
        return original(*args)

    with mock.patch.object(owner, name, autospec=True, side_effect=signalled) as patched:
        status = main(["train", *QUICK, "--output=run"])
    assert status == (0 if is_finished else 128 + number) and signal.getsignal(number) == handler
    if not is_finished:
        assert not Path("run/config.json").exists()
        train("--output=run")
        assert Path("run/checkpoints/step-00000002").exists()  # Or a rerun would train again.
    assert logits_of("run").isfinite().all()


@pytest.mark.parametrize(
    "program", [[BIN / "sharded-optim"], [sys.executable, "-m", "sharded_optim"]]
)
def test_ctrl_c_during_the_imports_prints_nothing(program):
    job = start([*program, "train"])
    while not any("libtorch" in part.path for part in psutil.Process(job.pid).memory_maps()):
        time.sleep(0.01)
    job.send_signal(signal.SIGINT)
    assert finish(job, code=-signal.SIGINT) == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_launcher_saves_without_a_traceback(number, tmp_path):
    command = [BIN / "sharded-optim", "train", *QUICK, "--steps=900", "--nproc=2", "--output=run"]
    with braked(tmp_path / "run", 2) as env:
        job = start(command, **env)
        wait_for_step(job, tmp_path / "run", 2)
        job.send_signal(number)
    report, errors = finish(job, code=128 + number)
    assert "stopped and saved" in report
    assert all(line.startswith("training") for line in errors.splitlines() if line)


def saved_adapter(base, folder, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder)
    return model


KINDS = [{"use_rslora": True}, {"use_dora": True, "modules_to_save": ["norm", "lm_head"]}]


@pytest.mark.parametrize("options", KINDS)
def test_an_adapter_trains_on_and_is_exported_alone_or_merged(base, options, capsys):
    merged = saved_adapter(base, "first", **options).merge_and_unload()
    merged.save_pretrained("merged"), models.load_tokenizer("tiny").save_pretrained("merged")
    train(*QUICK, "--model=merged", "--lr=0", "--output=plain")
    expected = held_out(capsys.readouterr().out)[0]
    train(*QUICK, "--model=first", "--save-every=2", "--output=second")
    before, after = held_out(capsys.readouterr().out)
    assert before == pytest.approx(expected, abs=2e-4) and after < before
    first, second = (load_file(f"{name}/adapter_model.safetensors") for name in ("first", "second"))
    assert first.keys() == second.keys() and not any(first[k].equal(second[k]) for k in first)
    assert (
        main(["export", "second", "alone"]) == main(["export", "second", "whole", "--merge"]) == 0
    )
    torch.testing.assert_close(logits_of("alone"), logits_of("second"), rtol=0, atol=0)
    torch.testing.assert_close(logits_of("whole"), logits_of("second"))
    assert not Path("whole/adapter_config.json").exists()


@pytest.mark.parametrize("split", ["--stage=3", "--tensor-parallel=2"])
def test_an_adapter_trains_on_split_as_it_does_alone(ranks, base, split, tmp_path):
    saved_adapter(base, "first")
    flags = [*QUICK, f"--model={tmp_path}/first"]
    train(*flags, "--output=alone")
    ranks(2, train_on_these_ranks, [*flags, split, f"--output={tmp_path}/split"], [])
    alone, parts = ([row["loss"] for row in metrics(Path(name))] for name in ("alone", "split"))
    assert parts == pytest.approx(alone, rel=1e-5)


def test_an_adapter_that_cannot_go_on_as_it_is_gets_one_line(base, capsys):
    saved_adapter(base, "first")
    assert "--lora-rank is 2 in the adapter" in refusal(capsys, "--model=first", "--lora-rank=3")
    weights = load_file(path := "first/adapter_model.safetensors")
    name = min(weights)
    save_file({key: value.clone() for key, value in weights.items() if key != name}, path)
    assert f"lacks {name!r}" in refusal(capsys, "--model=first")
    shutil.copy(base / "config.json", "first")
    assert "both a model and an adapter" in refusal(capsys, "--model=first")


def test_a_runs_checkpoint_is_exported_as_a_model(base, capsys):
    train(*QUICK, f"--model={base}", "--save-every=1", "--output=run")
    assert main(["export", "run/checkpoints/step-00000002", "out"]) == 0
    torch.testing.assert_close(logits_of("out"), logits_of("run"), rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template
    assert transformers.GenerationConfig.from_pretrained("out").max_new_tokens == 77
    assert main(["export", "run", "run"]) == main(["export", "run", "other", "--merge"]) == 2
    errors = capsys.readouterr().err
    assert "not overwritten" in errors and "--merge is for an adapter" in errors


def test_a_released_runs_adapter_is_exported(stored, tmp_path, capsys):  # noqa: F811
    folder = stored("train-ae7b0e5")
    command = ["export", str(folder / "lora-pro")]
    assert main([*command, "alone", f"--model={folder}/model"]) == 0
    assert main([*command, "whole", "--merge"]) == 0 and "give --model" in capsys.readouterr().err
    torch.testing.assert_close(logits_of("whole"), logits_of("alone"), rtol=0, atol=1e-3)
    assert not torch.allclose(logits_of("whole"), logits_of(folder / "model"))


def test_weights_and_biases_gets_one_run_through_a_resume(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = ["--report-to=wandb", "--output=run"]
    with mock.patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log) as log:
        train(*flags, *QUICK, "--save-every=2")
        train(*flags, "--steps=3")
    wandb.teardown()
    sent = {call.kwargs["step"]: call.args[1] for call in log.mock_calls if len(call.args[1]) > 1}
    assert {step: figures["train/loss"] for step, figures in sent.items()} == {
        row["step"]: row["loss"] for row in metrics(Path("run"))
    }
    assert len({path.name for path in Path("run/wandb").glob("offline*/*.wandb")}) == 1
