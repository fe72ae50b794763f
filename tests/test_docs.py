"""The manual's Python examples run, and its links lead somewhere.

Those of transformers.md are checked against oracles in test_recipes.py and test_transformers.py.
"""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
from examples import BLOCK, ROOT
from splitting import Block
from test_lora_pro import with_adapter
from test_quantized_layers import tiny_llama
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import rank, world

import sharded_optim as so

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    if page.stem != "transformers"
    for number, code in enumerate(BLOCK.findall(page.read_text()))
}
CONFIG = '{"train_batch_size": 4, "optimizer": {"type": "AdamW", "params": {"lr": %s}}}'


def surroundings(name):
    """What the examples take for granted."""
    tokens = torch.arange(12)[None]
    is_language_model = name.startswith(("README", "rules", "quantization"))
    model = tiny_llama() if is_language_model else Block()
    names = {
        **{"so": so, "torch": torch, "model": model, "rank": rank(), "step": 0},
        "device": torch.device("cpu"),
        "build_model": tiny_llama,
        "this_ranks_batches": [{"input_ids": tokens, "labels": tokens}] * 2,
        "loss_of": lambda model: model(tokens, labels=tokens).loss,
        "bf16_model": Block().bfloat16(),
        "generate_rollouts": list,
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
    if name.startswith("lora-pro"):
        names["peft_model"] = with_adapter("rslora")
    elif name.startswith("split-models"):
        names["weight"] = model.up.weight
    elif name.startswith(("optimizers", "checkpoints", "offload", "state-dicts")):
        opt = names["opt"] = so.AdamW(model.parameters())
        names |= {
            "scheduler": torch.optim.lr_scheduler.StepLR(opt, 1),
            "scaler": so.GradScaler("cpu"),
        }
        names["loss"] = model(torch.ones(13)).sum()
    return names


def run(name, folder):
    with contextlib.chdir(folder):
        exec(compile(EXAMPLES[name], name, "exec"), surroundings(name))


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(ranks, name, tmp_path):
    (tmp_path / "ds_config.json").write_text(CONFIG % 0.001)
    (tmp_path / "auto.json").write_text(CONFIG % '"auto"')
    if name.startswith("inside-deepspeed"):
        from inside_deepspeed import with_deepspeed

        ranks(2, with_deepspeed, run, name, tmp_path)
    else:
        ranks(2, run, name, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
