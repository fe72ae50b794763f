import json

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import sharded_optim as so
from sharded_optim.cli.main import main
from tests.splitting import grid
from tests.training import ours, under_rule, world

PRECISIONS = {"fp32": so.Precision(), "int8+remainder8": so.Precision("int8", "int8", "remainder8")}
CONFIGS = {
    "llama": {"hidden_size": 192, "intermediate_size": 512, "num_key_value_heads": 2},
    "gpt2": {"hidden_size": 96, "n_positions": 128},
}


def plan(capsys, *flags):
    assert main(["plan", *map(str, flags), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def real_state_bytes(folder):
    sizes = {}
    for name, precision in PRECISIONS.items():
        for stage in range(4):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            if stage == 3:
                fully_shard(model, mesh=grid(world(), 1)["dp"])
            opt = ours(model, precision=precision, sharding=so.Sharding(min(stage, 2)))
            opt.preinitialize()
            sizes[stage, name] = opt.state_bytes()
    return sizes


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("llama", "adamw"),
        ("gpt2", "adam-mini"),
        ("llama", "lion"),
        ("gpt2", "sgd"),
        ("llama", "muon"),
    ],
)
def test_planned_state_is_the_real_state(ranks, kind, rule, tmp_path, capsys):
    sizes = {"vocab_size": 1001, "num_hidden_layers": 2, "num_attention_heads": 6, **CONFIGS[kind]}
    transformers.AutoConfig.for_model(
        kind, bos_token_id=0, eos_token_id=0, **sizes
    ).save_pretrained(tmp_path)
    real = ranks(3, under_rule, rule, real_state_bytes, tmp_path)
    rows = plan(capsys, "--model", tmp_path, "--gpus", 3, "--gpu-memory", 1, "--optimizer", rule)[
        "rows"
    ]
    planned = {(row["stage"], row["precision"]): row["state"] for row in rows}
    for key in real[0]:
        assert planned[key] == max(sizes[key] for sizes in real)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpus 8 --gpu-memory 80", [1, "fp32", "none"]),
        ("--gpus 8 --gpu-memory 80 --activations 50", [2, "fp32", "none"]),
        ("--gpus 8 --gpu-memory 16", [3, "fp32", "none"]),
        ("--gpus 1 --gpu-memory 50", [1, "int8+remainder8", "none"]),
        ("--gpus 1 --gpu-memory 32", [1, "fp32", "cpu"]),
        ("--gpus 1 --gpu-memory 32 --host-memory 8", [1, "fp32", "disk"]),
        ("--gpus 1 --gpu-memory 8", None),
    ],
)
def test_recommends_the_fastest_that_fits_a_7b_model(flags, expected, tmp_path, capsys):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    row = plan(capsys, "--model", tmp_path, *flags.split())["recommended"]
    assert (row and [row["stage"], row["precision"], row["offload"]]) == expected
    assert main(["plan", "--model", str(tmp_path), *flags.split()]) == 0
    text = capsys.readouterr().out
    assert "Activations are extra" in text
    assert f"Recommended: {f'--stage {expected[0]}' if expected else 'nothing fits'}" in text
