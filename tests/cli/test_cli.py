import functools
import io
import json
import math
import re
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

from sharded_optim.cli import models
from sharded_optim.cli.main import main
from tests.launching import BIN, ROOT, finish, free_port, stand_ins, start
from tests.simulated_nccl import simulated_nccl

SHORT = ["--steps", "8", "--seq-len", "32", "--batch-size", "5"]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def held_out(report):
    return tuple(map(float, re.search(r"loss +([\d.]+) before, ([\d.]+) after", report).groups()))


@functools.cache
def one_process(*flags):
    """Its metrics and its report."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as report:
        assert main(["train", *SHORT, "--dtype", "fp32", *flags, "--output", folder]) == 0
        return metrics(Path(folder)), report.getvalue()


def assert_trained_like_one_process(folder, report, *flags):
    rows, expected = one_process(*flags)
    assert "2 cpu rank(s)" in report and re.search(r"backend +cpu", report)
    assert held_out(report) == pytest.approx(held_out(expected), abs=2e-4)
    for row, alone in zip(metrics(folder), rows, strict=True):
        assert row.pop("tokens_per_s") > 0
        assert row == pytest.approx(
            {k: alone[k] for k in ("step", "loss", "grad_norm", "lr")}, 1e-4
        )


def test_nproc_trains_like_one_process(tmp_path):
    command = [BIN / "sharded-optim", "train", *SHORT, "--nproc", "2", "--grad-accum", "2"]
    report, progress = finish(start([*command, "--output", "nproc"], tmp_path))
    assert "8/8" in progress
    assert_trained_like_one_process(tmp_path / "nproc", report)
    before, after = held_out(report)
    assert after < before - 1
    assert (tmp_path / "nproc/loss.png").read_bytes().startswith(b"\x89PNG")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "nproc")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "nproc")("the name of the class")
    ids = torch.tensor([tokens["input_ids"]])
    assert model(input_ids=ids, labels=ids).loss < math.log(257) - 1
    sizes = re.search(r"state per rank +(.*)", report)[1].replace(",", "")
    *by_rank, plain = map(int, re.findall(r"\d+", sizes))
    assert len(by_rank) == 2 and sum(by_rank) == plain == 8 * model.num_parameters()


def train_on_these_ranks(flags, length=SHORT, status=0):
    """The ranks exist already, and are to outlive the command with their one thread."""
    with (
        mock.patch.object(torch.distributed, "destroy_process_group"),
        mock.patch.object(torch, "set_num_threads"),
        redirect_stdout(io.StringIO()) as report,
    ):
        assert main(["train", *length, *flags]) == status
    return report.getvalue()


def train_through_nccl(flags):
    with simulated_nccl() as link:
        report = train_on_these_ranks(flags)
    assert {"reduce_scatter", "all_gather"} <= link.bytes_by_collective().keys()
    return report


def test_the_nccl_path_trains_like_one_process(ranks, tmp_path):
    flags = ["--grad-accum", "2", "--save-every", "4", "--output", str(tmp_path)]
    assert_trained_like_one_process(tmp_path, ranks(2, train_through_nccl, flags)[0])


@pytest.mark.parametrize(
    ("size", "optimizer", "split"),
    [
        (3, "adamw", "--stage 3 --grad-accum 2"),
        (4, "lamb", "--stage 1 --tensor-parallel 2"),
        (4, "adam-mini", "--stage 3 --tensor-parallel 2"),
        (2, "sgd", "--stage 2"),
        (2, "muon", "--stage 2"),
    ],
)
@pytest.mark.sampled(1, at_most=3)
def test_every_split_trains_like_one_process(ranks, size, optimizer, split, tmp_path):
    flags = ["--optimizer", optimizer, *["--eps", "1e-5"] * (optimizer != "sgd"), "--output"]
    assert main(["train", *SHORT, *flags, str(tmp_path / "alone")]) == 0
    ranks(size, train_on_these_ranks, [*split.split(), *flags, str(tmp_path / "split")])
    losses = [[row["loss"] for row in metrics(tmp_path / name)] for name in ("alone", "split")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and losses[0][-1] < losses[0][0] - 0.3
    alone, joined = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        for name in ("alone", "split")
    )
    torch.testing.assert_close(joined.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
    assert joined.config.architectures == ["LlamaForCausalLM"]
    assert joined.lm_head.weight is joined.model.embed_tokens.weight


@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype", "fp16", "--offload", "cpu", "--offload-fraction", "0.5"],
        ["--dtype", "bf16", "--exp-avg", "int8", "--exp-avg-sq", "int8", "--master", "remainder8"],
    ],
)
def test_trains_in_low_precision_and_again_from_its_own_output(flags, tmp_path, capsys):
    assert main(["train", *SHORT, *flags, "--output", str(tmp_path / "a")]) == 0
    before, after = held_out(capsys.readouterr().out)
    assert after < before - 1
    again = ["--model", str(tmp_path / "a"), "--output", str(tmp_path / "b")]
    assert main(["train", *SHORT, *flags, *again]) == 0
    assert held_out(capsys.readouterr().out)[0] == pytest.approx(after, abs=0.02)


def test_a_quantized_split_run_resumes_alone_and_saves_an_ordinary_model(ranks, tmp_path, capsys):
    flags = [
        "--quantize",
        "a8w4",
        "--hadamard",
        "16",
        "--save-every",
        "4",
        "--output",
        str(tmp_path),
    ]
    report = ranks(4, train_on_these_ranks, [*flags, "--stage", "3", "--tensor-parallel", "2"])[0]
    assert held_out(report)[1] < held_out(report)[0] - 1
    split = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    split = {name: tensor.clone() for name, tensor in split.items()}
    assert main(["train", *SHORT, *flags]) == 0
    assert "resuming after step 8" in capsys.readouterr().out
    alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(alone, split, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "split", "flags"),
    [
        (4, "--stage 3 --tensor-parallel 2", ["--optimizer=lora-pro"]),
        (2, "--stage 2", ["--config", str(ROOT / "configs/peft/lora-pro.json")]),
    ],
)
@pytest.mark.sampled(1, at_most=1)
def test_lora_pro_trains_like_one_process_and_peft_loads_it(ranks, size, split, flags, tmp_path):
    torch.manual_seed(0)
    for part in models.load("tiny", torch.float32):
        part.save_pretrained(tmp_path)
    flags = [*flags, "--model", str(tmp_path), "--lora-rank=4", "--lr=3e-3", "--eps=1e-5"]
    flags += ["--batch-size=4"]
    alone, report = one_process(*flags)
    ranks(size, train_on_these_ranks, [*flags, *split.split(), "--output", str(tmp_path / "out")])
    losses = [row["loss"] for row in metrics(tmp_path / "out")]
    assert "lora-pro" in report and losses == pytest.approx([r["loss"] for r in alone], rel=1e-5)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    text = transformers.AutoTokenizer.from_pretrained(tmp_path)("the name of the class")
    ids = torch.tensor([text["input_ids"]])
    with model.disable_adapter():
        without = model(input_ids=ids, labels=ids).loss
    assert model(input_ids=ids, labels=ids).loss < without - 0.3


def test_lora_on_a_quantized_bf16_base_at_stage_3_resumes(ranks, tmp_path):
    flags = [
        "--lora-rank=4",
        "--quantize=a8w8",
        "--keep-wide=down_proj",
        "--dtype=bf16",
        "--save-every=8",
        "--stage=3",
    ]
    flags += ["--output", str(tmp_path)]
    before, after = held_out(ranks(2, train_on_these_ranks, flags)[0])
    assert after < before - 0.3
    assert "resuming after step 8" in ranks(1, train_on_these_ranks, flags)[0]


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--optimizer", "lora-pro"], None, "need --lora-rank"),
        (["--quantize", "a8w8", "--hadamard", "64"], None, "local width 352"),
        (
            ["--quantize=fp8", "--hadamard=32", "--nproc=2", "--tensor-parallel=2"],
            None,
            "width 176",
        ),
        (["--quantize", "fp8", "--keep-wide", "down"], None, "ends in 'down'"),
        (["--hadamard", "32"], None, "needs --quantize"),
        (["--stpes", "3"], None, "unrecognized arguments: --stpes"),
        (["--steps", "0"], None, "--steps: '0' is not a whole number"),
        (["--lr", "nan"], None, "--lr"),
        (["--nproc", "2", "--batch-size", "1"], None, "--batch-size 1"),
        (["--nproc", "3", "--tensor-parallel", "2"], None, "does not divide 3 rank"),
        (["--nproc", "3", "--tensor-parallel", "3"], None, "finds nothing to split"),
        (["--dtype", "fp16", "--master", "remainder"], None, "needs bfloat16"),
        (["--seq-len", "100000"], None, "limit of"),
        (["--offload-dir", "data.txt/x", "--output", "out"], b"", "bytes of offloaded tensors"),
        (["--model", "./nowhere"], None, "no such folder"),
        (["--model", "."], None, "cannot load the model"),
        (["--model", ".", "--output", "."], None, "overwritten"),
        (["--output", "data.txt/run"], b"", "cannot write"),
        (["--steps", "30", "--epochs", "1"], None, "give one"),
        (["--eval-data", "data.txt", "--held-out", "0.2"], b"", "--held-out has no effect"),
        (["--eval-data", "data.txt"], b"hi", "--eval-data has 3 tokens"),
        (["--data", "missing.txt"], None, "cannot read the data file missing.txt"),
        (["--data", "data.txt", "--nproc", "2"], b"\xef\xbb\xbf \r\n\n", "is empty"),
        (["--data", "data.txt"], b"hi", "at least 8"),
        (["--data", "data.txt"], b"fine\ncaf\xe9", "line 2 is not utf-8"),
        (["--data", "data.txt"], b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        (["--data", "data.txt"], b'{"text": "a"}\n\n{"body": "b"}', "line 3 has no string"),
    ],
)
def test_a_mistake_gets_one_line(flags, content, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    if content is not None:
        Path("data.txt").write_bytes(content)
    assert main(["train", *flags]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("sharded-optim: error: ") and message in line
    assert not Path("runs").exists()


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command = ["train", *SHORT, "--report-to=tensorboard", "--eval-every=3", "--save-every=5"]
    command += [f"--output={tmp_path}"]
    assert main(command) == 0
    shutil.rmtree(tmp_path / "checkpoints/step-00000008")
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # Names sort by the second.
    assert main(command) == 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for key in ("loss", "grad_norm", "lr", "tokens_per_s"):
        logged = events.Scalars(f"train/{key}")
        assert [event.step for event in logged] == list(range(1, 9))
        assert [e.value for e in logged] == pytest.approx([row[key] for row in metrics(tmp_path)])
    logged = {event.step: event.value for event in events.Scalars("held_out/loss")}
    before, after = held_out(capsys.readouterr().out)
    curve = {row["step"]: row["held_out_loss"] for row in metrics(tmp_path)[2::3]}
    assert logged == pytest.approx({0: before, **curve, 8: after}, abs=1e-4)
    assert before > curve[3] > curve[6] > after


def test_tensorboard_is_asked_for_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert main(["train", "--tensorboard", "--output", str(tmp_path)]) == 2
    assert "'tensorboard' extra" in capsys.readouterr().err


@pytest.mark.slow  # The hub's client retries for half a minute.
def test_an_unreachable_hub_gets_one_line(tmp_path):
    command = [BIN / "sharded-optim", "train", "--model", "someone/something", "--nproc", "2"]
    closed = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path)}
    (line,) = finish(start(command, tmp_path, **closed), code=2)[1].splitlines()
    assert "cannot load the model 'someone/something'" in line


@pytest.mark.parametrize(
    ("compiler", "backend"),
    [
        ('exec c++ "$@" -O0', "cpu"),  # Optimising takes most of a minute.
        ("exit 1", "reference"),
        pytest.param('exec c++ "$@"', "cpu", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(1, at_most=1)
def test_installs_and_trains_outside_the_checkout(compiler, backend, tmp_path):
    path = stand_ins(tmp_path, compiler=compiler)
    source = tmp_path / "source"
    junk = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "sharded_optim", source / "sharded_optim", ignore=junk)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    # By way of the source archive, so that a file left out of it shows.
    finish(
        start(
            [sys.executable, "-m", "build", "--no-isolation"],
            source,
            PATH=path,
            CC="compiler",
            CXX="compiler",
        )
    )
    (wheel,) = (source / "dist").glob("*-abi3-*.whl")
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index"]
    finish(start([*pip, "--target", site, wheel]))
    # The editable install would supply whatever the wheel lacks.
    script = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]\n"
        "from sharded_optim.cli import main; print(main.__file__); sys.exit(main.main())"
    )
    command = [sys.executable, "-c", script, "train", *SHORT]
    report, _ = finish(start(command, tmp_path, PYTHONPATH=str(site)))
    assert report.startswith(str(site))
    assert re.search(rf"backend +{backend}", report)
    before, after = held_out(report)
    assert after < before - 1
