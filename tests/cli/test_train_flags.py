"""Every flag of `train` with every rule: it has its effect, or gets the documented refusal."""

import argparse
import io
import json
import os
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.models.llama.modeling_llama import LlamaMLP

import sharded_optim as so
from sharded_optim.cli import models
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.main import main
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.catalogue import RULES
from tests.cli.test_cli import held_out, metrics
from tests.launching import ROOT

# The classes that the manual gives the rules. A new rule must say here and below what it takes.
CLASSES = {"adamw": so.AdamW, "lamb": so.Lamb, "adam-mini": so.AdamMini, "lion": so.Lion}
CLASSES |= {"sgd": so.SGD, "muon": so.Muon, "lora-pro": so.LoRAPro}
REFUSED_BY = {
    "--betas": {"sgd"},
    "--eps": {"lion", "sgd"},
    "--momentum": CLASSES.keys() - {"sgd", "muon"},
    "--lora-moments": CLASSES.keys() - {"lora-pro"},
}
# These keep no state of the kind that the flag is for.
IDLE_UNDER = {"--exp-avg-sq": {"lion", "sgd", "adam-mini"}, "--master": {"lora-pro"}}


def observe(words, folder):
    """Runs `train` on this rank, and returns what there was to see."""
    seen = SimpleNamespace(folder=folder, passes=0)

    def after_step(optimizer, *_):
        seen.kind, seen.on_disk = type(optimizer), Access(optimizer).bytes_on_disk
        seen.state, setup = optimizer.state_bytes(), Access(optimizer).setup
        seen.bucket_mb, seen.offload = setup.sharding.bucket_mb, setup.offload

    def before_forward(module, _):
        seen.passes += isinstance(module, LlamaMLP) and module.training

    with (
        register_optimizer_step_post_hook(after_step),
        register_module_forward_pre_hook(before_forward),
        mock.patch.object(so, "init_distributed", wraps=so.init_distributed) as joining,
        mock.patch("matplotlib.figure.Figure.savefig"),  # It takes longer than the training.
        mock.patch.object(torch.distributed, "destroy_process_group"),
        mock.patch.object(torch, "set_num_threads"),
        redirect_stdout(io.StringIO()) as report,
        redirect_stderr(io.StringIO()) as errors,
    ):
        seen.status = main(words)
    seen.report, seen.errors = report.getvalue(), errors.getvalue()
    seen.timeout = joining.call_args and joining.call_args.kwargs["timeout"]
    return seen


class LaunchedError(Exception):
    """Stands for the launcher, which would replace this process."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model, tokenizer = models.load(models.TINY, torch.float32)
    model.config.num_hidden_layers = 1
    transformers.AutoModelForCausalLM.from_config(model.config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    records = ({"text": f"line {n} of the text", "other": f"{n} is other " * 3} for n in range(20))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    config = {"gradient_clipping": 0, "optimizer": {"type": "auto", "params": {"lr": 0.005}}}
    (folder / "config.json").write_text(json.dumps(config))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def train(ranks, files):
    """Runs each command once. The ranks that --nproc would start are those of `ranks`."""
    runs = {}

    def run(rule, flags):
        if (rule, flags) in runs:
            return runs[rule, flags]
        folder = files / f"run-{len(runs)}-{rule}"
        shutil.rmtree(folder, ignore_errors=True)
        words = f"train --seq-len 16 --eval-sequences 2 --optimizer {rule} --output {folder}"
        words += "" if "--epochs" in flags else " --steps 3"
        words += " --lora-rank 4" if rule == "lora-pro" else ""
        words += " " + flags.format(files=files, folder=folder)
        with mock.patch.object(os, "execve", side_effect=LaunchedError) as launch:
            try:
                seen = observe(words.split(), folder)
            except LaunchedError:
                command = launch.call_args.args[1]
                world = int(re.search(r"--nproc-per-node=(\d+)", " ".join(command))[1])
                # These ranks have no launcher, so they would start one in order to restart.
                worker = [*command[command.index("train") :], "--max-restarts=0"]
                seen = ranks(world, observe, worker, folder)[0]
                seen.launcher = command
        return runs.setdefault((rule, flags), seen)

    return run


def column(run, key):
    return [row[key] for row in metrics(run.folder)]


def weights(run):
    (path,) = run.folder.glob("*.safetensors")
    return load_file(path)


def has_same_bits(run, without):
    ours, theirs = weights(run), weights(without)
    return all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def trains_otherwise(run, without):
    return not has_same_bits(run, without)


def trains_alike(run, without):
    return column(run, "loss") == pytest.approx(column(without, "loss"), rel=1e-4)


def scores_other_text(run, without):
    return held_out(run.report)[0] != held_out(without.report)[0]


def has_less_state(run, without):
    return run.state < without.state


def has_rates(*factors):
    def effect(run, without):
        peak = column(without, "lr")[0]
        return column(run, "lr") == pytest.approx([peak * factor for factor in factors])

    return effect


def has_adapter(**settings):
    def effect(run, _):
        saved = json.loads((run.folder / "adapter_config.json").read_text())
        factors = [tensor for name, tensor in weights(run).items() if "lora_B" in name]
        return settings.items() <= saved.items() and all(factor.any() for factor in factors)

    return effect


def has_checkpoints(*steps):
    return lambda run, _: {int(p.name[5:]) for p in run.folder.glob("checkpoints/*")} == {*steps}


def has_one_epoch(run, _):
    sequences = int(re.search(r"(\d+) sequences", run.report)[1])
    return len(column(run, "step")) == -(-sequences // 4)


def alike_and(effect):
    return lambda run, without: trains_alike(run, without) and effect(run, without)


DATA, CODES, TWO = "--data {files}/data.jsonl", "--quantize a8w8", "--nproc 2"
ADAPTER, FILES = "--lora-rank 4", "--offload-dir {folder}-scratch"
# A flag with its value, the flags that it needs, and what tells its run from one without it.
CASES = [
    ("--model {files}/model", "", lambda run, without: 2 * run.passes == without.passes),
    ("--output {folder}/in", "", lambda run, _: (run.folder / "in/metrics.jsonl").exists()),
    ("--config {files}/config.json", "", lambda run, _: column(run, "lr") == [0.005] * 3),
    (TWO, "", alike_and(has_less_state)),
    ("--seed 1", "", trains_otherwise),
    ("--tensorboard", "", lambda run, _: any(run.folder.glob("tensorboard/events*"))),
    ("--report-to tensorboard", "", lambda run, _: any(run.folder.glob("tensorboard/events*"))),
    (DATA, "", scores_other_text),
    ("--eval-data {files}/data.jsonl", "", scores_other_text),
    ("--text-field other", DATA, scores_other_text),
    ("--show-data 1", DATA, lambda run, _: "line 0" in json.loads(run.report)["trained"]),
    ("--steps 2", "", lambda run, _: column(run, "step") == [1, 2]),
    ("--epochs 1", DATA, has_one_epoch),
    ("--batch-size 2", "", trains_otherwise),
    ("--grad-accum 2", "", alike_and(lambda run, without: run.passes == 2 * without.passes)),
    ("--seq-len 8", "", lambda run, _: "of 8 tokens" in run.report),
    (
        "--activation-checkpointing",
        "",
        lambda run, without: run.passes == 2 * without.passes and has_same_bits(run, without),
    ),
    ("--dtype bf16", "", lambda run, _: "in torch.bfloat16" in run.report),
    (CODES, "", trains_otherwise),
    ("--group-size none", CODES, trains_otherwise),
    ("--hadamard 16", CODES, trains_otherwise),
    ("--keep-wide down_proj", CODES, trains_otherwise),
    ("--held-out 0.5", "", scores_other_text),
    ("--eval-sequences 1", "", alike_and(scores_other_text)),
    ("--eval-every 2", "", alike_and(lambda run, _: "held_out_loss" in metrics(run.folder)[1])),
    ("--save-every 2", "", has_checkpoints(2, 3)),
    ("--keep 1", "--save-every 2", has_checkpoints(3)),
    ("--max-restarts 3", TWO, alike_and(lambda run, _: "--max-restarts=3" in run.launcher)),
    ("--timeout 77", "", lambda run, _: run.timeout == timedelta(seconds=77)),
    ("--lora-rank 2", "", has_adapter(r=2, lora_alpha=4)),
    ("--lora-alpha 3", ADAPTER, has_adapter(r=4, lora_alpha=3)),
    ("--lora-moments factor", ADAPTER, has_less_state),
    ("--lr 0.002", "", lambda run, _: column(run, "lr")[0] == 0.002),
    ("--schedule linear", "", has_rates(1, 2 / 3, 1 / 3)),
    ("--warmup-steps 2", "", has_rates(1 / 2, 1, 1)),
    ("--betas 0.5 0.9", "", trains_otherwise),
    ("--momentum 0.5", "", trains_otherwise),
    ("--eps 0.001", "", trains_otherwise),
    ("--weight-decay 0", "", trains_otherwise),
    ("--max-grad-norm 0.01", "--max-grad-norm 0", trains_otherwise),
    ("--stage 0", TWO, alike_and(lambda run, without: run.state > without.state)),
    ("--stage 1", TWO, alike_and(lambda run, _: "at stage 1" in run.report)),
    ("--stage 3", TWO, alike_and(lambda run, _: "at stage 3" in run.report)),
    ("--tensor-parallel 2", TWO, alike_and(lambda run, _: "in 2 parts" in run.report)),
    ("--bucket-mb 0.25", TWO, alike_and(lambda run, _: run.bucket_mb == 0.25)),
    (
        "--backend reference",
        "",
        alike_and(lambda run, _: re.search("backend +reference", run.report)),
    ),
    ("--exp-avg bf16", "", has_less_state),
    ("--exp-avg-sq int8", "", has_less_state),
    ("--master remainder8", "--dtype bf16", has_less_state),
    ("--rounding nearest", "--exp-avg int8", trains_otherwise),
    ("--offload cpu", "", alike_and(lambda run, _: run.offload.compute == "cpu")),
    (FILES, "", lambda run, without: run.on_disk > 0 and has_same_bits(run, without)),
    ("--offload-params", FILES, alike_and(lambda run, without: run.on_disk > without.on_disk)),
    ("--offload-fraction 0.4", FILES, lambda run, without: 0 < run.on_disk < without.on_disk),
]


def commands():
    (found,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return found.choices


def help_texts(command):
    return {flag: action.help for action in command._actions for flag in action.option_strings}


def test_the_cases_have_every_flag_and_rule():
    listed = set(re.findall(r"^  (--[\w-]+)", commands()["train"].format_help(), re.M))
    assert {words.split()[0] for words, *_ in CASES} == listed - {"--optimizer"}
    assert CLASSES.keys() == RULES.keys()


def test_every_flag_has_a_help_text_and_the_manual_names_no_other():
    texts = [item for command in commands().values() for item in help_texts(command).items()]
    assert [flag for flag, text in texts if not text] == []
    manual = Path(ROOT, "docs/train.md").read_text()
    assert set(re.findall(r"--[a-z][\w-]*", manual)) <= dict(texts).keys()


def test_the_help_gives_each_rules_defaults():
    texts = help_texts(commands()["train"])
    for name, rule in RULES.items():
        assert f"{name} {rule.rates.weights:g} or {rule.rates.factors:g}" in texts["--lr"]
        for option in rule.defaults.keys() & {"betas", "eps", "momentum"}:
            assert f"{name} {rule.defaults[option]}" in texts[f"--{option}"]


@pytest.mark.parametrize("rule", CLASSES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: "=".join(case[0][2:].split()[:2]))
@pytest.mark.sampled(1, at_most=28)
def test_a_flag_has_its_effect_or_is_refused(train, case, rule):
    words, beside, effect = case
    flag, run = words.split()[0], train(rule, f"{beside} {words}".strip())
    if rule in REFUSED_BY.get(flag, ()):
        assert run.status == 2 and flag in run.errors and rule in run.errors
        assert not list(run.folder.glob("*.safetensors"))
        return
    assert run.status == 0, run.errors
    assert flag == "--show-data" or run.kind is CLASSES[rule]
    without = train(rule, beside)
    if rule in IDLE_UNDER.get(flag, ()):
        assert run.state == without.state and has_same_bits(run, without)
    else:
        assert effect(run, without)
