"""The manual's Python examples run, its commands and configs parse, and its links resolve."""

import contextlib
import json
import re
import shlex

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import sharded_optim as so
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.main import main
from sharded_optim.integrations.deepspeed.config import Config
from tests import mixtures, staging
from tests.examples import BLOCK, ROOT
from tests.optimizers.test_lora_pro import with_adapter
from tests.quant.test_quantized_layers import tiny_llama
from tests.splitting import Block
from tests.training import batch, rank, world

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(BLOCK.findall(page.read_text()))
}
# The tests in integrations/ check these against oracles.
for page in ("transformers", "frameworks", "stage-3"):
    del EXAMPLES[f"{page}-0"], EXAMPLES[f"{page}-1"]
del EXAMPLES["stage-3-2"]
CONFIG = '{"train_batch_size": 4, "optimizer": {"type": "AdamW", "params": {"lr": %s}}}'


def mixture(mesh):
    mixtures.divide(model := mixtures.Mixture("named"), "named", mesh)
    return model


def surroundings(name):
    """What the examples take for granted."""
    tokens = torch.arange(12)[None]
    is_language_model = name.startswith(("getting-started", "distributed", "rules", "quantization"))
    model = tiny_llama(intermediate_size=64) if is_language_model else Block()
    names = {
        **{"so": so, "torch": torch, "json": json, "model": model, "rank": rank(), "step": 0},
        "device": torch.device("cpu"),
        "build_model": tiny_llama,
        "this_ranks_batches": [{"input_ids": tokens, "labels": tokens}] * 2,
        "loss_of": lambda model: model(tokens, labels=tokens).loss,
        "bf16_model": Block().bfloat16(),
        "generate_rollouts": list,
        "evaluate": lambda model: model.eval(),
        "init_device_mesh": dist.device_mesh.init_device_mesh,
        **{"replicas": 1, "parts": world(), "parallelize_module": parallelize_module},
        "plan": {"up": ColwiseParallel(), "down": RowwiseParallel()},
        "tp_group": dist.group.WORLD,
        "data": [(torch.ones(13), torch.ones(7))] * 8,
        "criterion": nn.MSELoss(),
        "path": "auto.json",
        **dict(
            zip(
                ("a", "b", "bias"),
                map(nn.Parameter, map(torch.ones, [(2, 6), (5, 2), 5])),
                strict=True,
            )
        ),
    }
    if "(peft_model" in EXAMPLES[name]:
        names["peft_model"] = with_adapter("rslora")
    elif "weights=folder" in EXAMPLES[name] and name.startswith("quantization"):
        model.save_pretrained(f"base-{rank()}")
        dist.barrier()
        names |= {"AutoModelForCausalLM": AutoModelForCausalLM, "peft": peft, "folder": "base-0"}
    elif "(meta_model" in EXAMPLES[name]:
        tiny_llama().save_pretrained(f"base-{rank()}")
        dist.barrier()
        meta_model = AutoModelForCausalLM.from_pretrained(
            "base-0", device_map="meta", use_kernels=False
        )
        names |= {"meta_model": meta_model, "folder": "base-0"}
    elif name.startswith("split-models"):
        names |= {"weight": model.up.weight, "loss_fn": staging.loss_of, "build_mixture": mixture}
        names["build_stage"] = lambda number: staging.Model().stage(2 * number, 2 * number + 2)
        is_pipeline = "PipelineStage" in EXAMPLES[name]
        names["batches"] = [staging.tokens(0, 0) if is_pipeline else (batch(0, rank()), 4)] * 2
    elif name.startswith(("optimizers", "checkpoints", "memory", "formats")):
        opt = names["opt"] = so.AdamW(model.parameters())
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(opt, 1)
        names["loss"] = model(torch.ones(13)).sum()
    return names


def run(name, folder):
    with contextlib.chdir(folder):
        exec(compile(EXAMPLES[name], name, "exec"), surroundings(name))


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(ranks, name, tmp_path):
    (tmp_path / "ds_config.json").write_text(CONFIG % 0.001)
    (tmp_path / "auto.json").write_text(CONFIG % '"auto"')
    if "integrations.deepspeed" in EXAMPLES[name]:
        from tests.integrations.inside_deepspeed import with_deepspeed

        ranks(2, with_deepspeed, run, name, tmp_path)
    else:
        ranks(2, run, name, tmp_path)


def test_commands_have_real_flags():
    text = "".join(page.read_text() for page in PAGES)
    command = r"sharded[-_]optim ((?:train|plan|check|inspect|export) [^`\n]*)"
    lines = [
        line for line in re.findall(command, text) if "..." not in line and "--help" not in line
    ]
    assert len(lines) > 5
    for line in lines:
        build_parser().parse_args(shlex.split(line, comments=True))


def test_the_commands_for_the_tiny_model_run(tmp_path, monkeypatch, capsys):
    turns = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    (tmp_path / "chat.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 12)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/train.md").read_text()
    lines = re.findall(r"(?m)^sharded-optim (\w+ --model tiny .*)", page)
    assert [main(shlex.split(line, comments=True)) for line in lines] == [0] * 4
    assert '"trained": "Hello.<|end|>"' in capsys.readouterr().out
    assert (tmp_path / "runs/try/model.safetensors").exists()


def test_the_readmes_changed_lines_name_what_exists():
    table = re.search(r"(?s)\| you use \|.*?\n\n", (ROOT / "README.md").read_text())[0]
    imports = re.findall(r"`((?:from|import) sharded_optim[^`]*)`", table)
    assert len(imports) == 6
    for line in imports:
        exec(line)


def test_our_block_is_shown_with_all_of_its_keys():
    page = (ROOT / "docs/deepspeed-configs.md").read_text()
    config = Config(json.loads("{" + re.search(r"(?s)```json\n(.*?)```", page)[1] + "}"))
    config.require_usable()
    assert config.values.sharded_optim.model_dump(exclude_unset=True) == (
        config.values.sharded_optim.model_dump()
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_row_of_a_table_has_all_of_its_cells(page):
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page.read_text()):
        rows = table.splitlines()
        assert len({row.count("|") for row in rows}) == 1 and "---" in rows[1], rows[0]
