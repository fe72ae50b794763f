"""Reading DeepSpeed configs, their verdicts, and `sharded-optim check`."""

import json
from pathlib import Path

import pytest
import torch

import sharded_optim as so
from sharded_optim.cli.main import main
from sharded_optim.integrations.deepspeed.config import Config, ConfigError, schema

EXAMPLES = sorted(map(str, Path(__file__).parents[2].glob("configs/*.json")))
ZERO = "zero_optimization"
BY_HAND = """// for two GPUs
{
  "train_batch_size": 8,  # all ranks
  /* café */
  "optimizer": {"type": "ADAMW", "params": {"lr": 3e-5, "betas": [0.8, 0.9,],},},
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8,},
}
"""


def nest(path, value, into=None):
    block = root = {} if into is None else into
    *parents, last = path.split(".")
    for key in parents:
        block = block.setdefault(key, {})
    block[last] = value
    return root


def usable(source, **options):
    config = Config(source, **options)
    config.require_usable()
    return config


def verdict_on(source, key):
    return {verdict.key: verdict[1:] for verdict in Config(source).verdicts}[key]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_write_them(tmp_path, encoding, newline):
    (path := tmp_path / "ds.json").write_text(BY_HAND, encoding=encoding, newline=newline)
    config = usable(path)
    assert (config.stage, config.batch_sizes(2)) == (2, (8, 4, 1))
    assert config.rule.name == "adamw" and config.rule.hyperparameters["betas"] == (0.8, 0.9)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"a": 1,\n"b" 2\n}', "line 3: Expecting ':'"),
        (b'{\n"a": {"b": 1,\n"b": 2}}', "line 2: the block that opens here has 'b' twice"),
        (b'{\n"a": 1e999}', "line 2: this number is too large"),
        (b'{\n"a": 1 /* open', "line 2: the file ends inside"),
        (b'{\n"a": "caf\xe9"}', "line 2: not valid utf-8"),
        (b"\n", "line 1: a config is one object"),
        (b"[1]", "line 1: a config is one object"),
        (b'{"a":\n' + b"[" * 32 + b"]" * 32 + b"}", "line 2: nested more than 32 deep"),
        (b'{"a":' * 200_000, "nested more than 32 deep"),
        (b"{}" + b" " * 2**20, "larger than 1 MiB"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, data, message):
    (path := tmp_path / "ds.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"ds.json: .*{message}"):
        Config(path)


def test_the_limits_are_inclusive_and_hold_for_dicts(tmp_path):
    text = '{"a": "[[[", "b":' + "[" * 31 + "]" * 31 + "}"
    (path := tmp_path / "ds.json").write_text(text.ljust(2**20))
    assert usable(path).raw["a"] == "[[["
    endless = {}
    endless["a"] = endless
    with pytest.raises(ConfigError, match="nested more than 32 deep"):
        Config(endless)


@pytest.mark.parametrize(
    ("key", "value", "status", "note"),
    [
        ("gradient_cliping", 0.5, "refused", "did you mean 'gradient_clipping'"),
        ("Optimizer", {}, "refused", "did you mean 'optimizer'"),
        (f"{ZERO}.stge", 2, "refused", "did you mean 'stage'"),
        (f"{ZERO}.contigous_gradients", True, "no effect", "did you mean 'contiguous_gradients'"),
        ("optimizer.params.learning_rate", 1, "refused", "unknown key"),
        ("sharded_optim.exp_avg", "int8", "refused", "did you mean 'precision.exp_avg'"),
        ("sharded_optim.precision.exp_avg", "int4", "refused", "'int8', not 'int4'"),
        ("sharded_optim.backend", "auto", "applied", ""),
        ("my_dataset", "wiki", "no effect", "unknown key"),
        (f"{ZERO}._comment", "hello", "no effect", "a comment"),
        ("optimizer.type", "OneBitAdam", "refused", "use Adam"),
        ("optimizer.type", "Lamp", "refused", "nearest type is lamb"),
        ("optimizer.type", " Adam-mini ", "applied", ""),
        ("optimizer.params.max_grad_norm", 1, "refused", "use gradient_clipping"),
        ("optimizer.params.betas", [0.9], "refused", "a pair"),
        ("optimizer.params.lr", True, "refused", "should be a number"),
        ("scheduler.type", "LRRangeTest", "refused", "lr_scheduler="),
        ("gradient_clipping", float("nan"), "refused", "finite"),
        ("train_batch_size", 2.5, "refused", "integer"),
        ("train_batch_size", "BATCH,", "refused", "placeholder"),
        (f"{ZERO}.stage", 4, "refused", "3, not 4"),
        (f"{ZERO}.reduce_bucket_size", True, "no effect", "not a size"),
        (f"{ZERO}.zero_quantized_gradients", True, "refused", "use bf16"),
        (f"{ZERO}.zero_quantized_gradients", False, "no effect", "off"),
        (f"{ZERO}.offload_param.device", "cpu", "no effect", "stage 3"),
        ("tensor_parallel", {"autotp_size": 2}, "refused", "use stage 3"),
        ("tensor_parallel", {"autotp_size": 1}, "no effect", "off"),
        ("compression_training", {"pruning": {"enabled": True}}, "refused", "prune"),
        ("quantization", {"subchannel": {"enabled": True}}, "refused", "quantize_linears"),
        ("data_types.keep_in_fp32_modules", ["("], "refused", "a list of patterns"),
        ("data_types.param_dtype", "bf16", "refused", "make the weights fp32"),
        ("data_types.param_dtype", "float32", "no effect", "fp16"),
        ("communication_data_type", "torch.half", "applied", ""),
        ("amp", {"enabled": False, "opt_level": "O1"}, "no effect", "off"),
        ("fp16", True, "refused", "should be a block"),
        ("fp16.loss_scale", 128, "no effect", "fp16 is off"),
        ("fp16.enabled", "auto", "to be filled", "auto"),
    ],
)
def test_verdicts(key, value, status, note):
    source = nest(key, value, {"optimizer": {"type": "Adam"}} if "optimizer." in key else None)
    found, explanation = verdict_on(source, key)
    assert found == status and note in explanation


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\u200b"bf16": {"enabled": true}}', r"invisible character U\+200B: type 'bf16'"),
        ('{\u2060"amp": {"enabled": true}}', r"invisible character U\+2060"),
        ('{"fp16": {\u200b"enabled": true}}', r"invisible character U\+200B"),
        ('{"stage": 3}', "stage: belongs in zero_optimization"),
        ('{"zero_optimization": {"stage": 2}, "offload_optimizer": {"device": "cpu"}}', "belongs"),
        ('{"fp16": {"enabled": true}, "loss_scale": 128}', "loss_scale: belongs in fp16"),
        ('{"zero_stage": 3}', "zero_stage: .* did you mean 'zero_optimization.stage'"),
        ('{"offload_optimiser": {"device": "cpu"}}', "mean 'zero_optimization.offload_optimizer'"),
        ('{"grad_clip": 0.5}', "did you mean 'gradient_clipping'.* call it _grad_clip"),
        ('{"grad_accum_steps": 4}', "did you mean 'gradient_accumulation_steps'"),
        ('{"zero": {"stage": 2}}', "did you mean 'zero_optimization'"),
        ('{"optim": {"type": "Adam"}}', "did you mean 'optimizer'"),
        ('{"precision": {"exp_avg": "int8"}}', "precision: belongs in sharded_optim"),
        ('{"gradient_clipping": .5,\n"bf16": {\n"enabled": True,\n}}', r"'\.5' .*'True' "),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(tmp_path, text, message):
    (path := tmp_path / "ds.json").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        usable(path)


@pytest.mark.parametrize(
    "source",
    [
        {"stage": "sft", "backend": "nccl", "precision": "bf16", "type": "Adam", "enabled": True},
        {"stage": 1, ZERO: {"stage": 2}},
        {"stage": 0, "loss_scale": 128},
        {"overlap_comm": False, "reduce_bucket_size": 5e8, ZERO: {"stage": 2}},
        {'\u200b"bf16"': {"enabled": False}, '\u200b"steps_per_print"': 1, "\u200bmine": 1},
        {"train_epochs": 3, "eval_batch_size": 4, "batch_size": 4, "gradient_checkpointing": True},
        {"_stage": 3, "_grad_clip": 0.5, "grad_clip": 1.0, "optim": "adamw_torch", "steps": 5},
        {"train_step_batch_size": 2, "train_batch_size": 8},
    ],
)
def test_keys_at_the_top_that_cost_nothing_are_passed_over(source):
    assert not any("did you mean" in verdict.note for verdict in usable(source).verdicts)


def test_keys_that_contradict_or_need_each_other():
    on = {"enabled": True}
    for source, message in [
        ({"fp16": on, "bfloat16": on}, "fp16.enabled: bfloat16 is enabled too"),
        ({"bf16": {}, "bfloat16": on}, "bfloat16.enabled: bf16 says otherwise"),
        (nest(f"{ZERO}.offload_optimizer.device", "nvme"), "nvme_path: is missing"),
        ({ZERO: {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme_path: is missing"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "params.total_num_steps: is missing"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type: is missing"),
        ({"train_batch_size": 9, "gradient_accumulation_steps": 2}, "9 is not a multiple"),
    ]:
        with pytest.raises(ConfigError, match=message):
            usable(source)


@pytest.mark.parametrize(("stage", "status"), [(1, "applied"), (3, "no effect")])
def test_overlap_gather_applies_below_stage_3(stage, status):
    key = "sharded_optim.sharding.overlap_gather"
    source = nest(key, True, {ZERO: {"stage": stage}})
    assert verdict_on(source, key)[0] == status
    assert usable(source).optimizer_options()["sharding"].overlap_gather == (stage < 3)


NVME, CPU = {"device": "nvme", "nvme_path": "/a"}, {"device": "cpu"}
AHEAD, LIVE = "stage3_prefetch_bucket_size", "stage3_max_live_parameters"
SMALL, HPZ = "param_persistence_threshold", "zero_hpz_partition_size"


@pytest.mark.parametrize(
    ("zero", "options", "idle"),
    [
        ({HPZ: 8, "mics_shard_size": -1}, {"weight_ranks": 8}, ["mics_shard_size"]),
        ({HPZ: 1, "mics_shard_size": 4}, {"weight_ranks": 4}, [HPZ]),
        ({HPZ: 8, "offload_param": CPU}, {}, [HPZ]),
        ({AHEAD: 2**20, LIVE: 1e9}, {"prefetch_mb": 4}, [LIVE]),
        (
            {"prefetch_bucket_size": 2**20, LIVE: 2**19},
            {"prefetch_mb": 2},
            ["prefetch_bucket_size"],
        ),
        ({LIVE: 2**19}, {"prefetch_mb": 2}, []),
        ({LIVE: 1e9}, {}, [LIVE]),
        ({SMALL: 5, f"stage3_{SMALL}": 1e4}, {"whole_below": 10001}, [SMALL]),
        ({SMALL: 0, "model_persistence_threshold": 9}, {"whole_below": 1, "whole_at_most": 9}, []),
        ({AHEAD: "auto", SMALL: "auto", HPZ: "auto"}, {}, []),
        ({AHEAD: -1, f"{SMALL}s": 1, HPZ: "8 GPUs"}, {}, [AHEAD, f"{SMALL}s", HPZ]),
        (
            {"reduce_bucket_size": 2**18, "overlap_comm": False},
            {"bucket_mb": 1, "overlap": False},
            [],
        ),
        ({"stage": 2, AHEAD: 5, HPZ: 2}, {"stage": 2}, [AHEAD, HPZ]),
    ],
)
def test_the_keys_of_stage_3_become_our_options(zero, options, idle):
    config = usable({ZERO: {"stage": 3} | zero, SMALL: 7})  # A stray one only loses speed.
    assert config.optimizer_options()["sharding"] == so.Sharding(**{"stage": 3} | options)
    assert without_effect(config) == idle


def without_effect(config):
    keys = (verdict.key for verdict in config.verdicts if verdict.status == "no effect")
    return [key.partition(".")[2] for key in keys if "." in key]


@pytest.mark.parametrize(
    ("weights", "state", "own", "directory", "idle"),
    [
        (CPU | {"nvme_path": ""}, {}, {}, None, ["offload_param.nvme_path"]),
        (NVME, CPU | {"ratio": 0.5}, {}, "/a", ["offload_optimizer.ratio"]),
        (CPU, NVME, {"select": 0.5}, "/a", ["offload.select"]),
        ({"device": "nvme"}, NVME, {}, "/a", []),
        (NVME | {"nvme_path": "/b"}, NVME, {}, "/a", ["offload_param.nvme_path"]),
        ({}, {}, {"params": True, "directory": "/c"}, "/c", []),
    ],
)
def test_offloaded_weights_live_with_the_state(
    weights, state, own, directory, idle, tmp_path, capsys
):
    source = {ZERO: {"stage": 3, "offload_param": weights, "offload_optimizer": state}}
    config = usable(source := source | {"sharded_optim": {"offload": own}})
    expected = so.Offload("cpu", directory=directory, params=True)
    assert config.placement(torch.device("cpu")).offload == expected
    assert without_effect(config) == idle
    (path := tmp_path / "ds.json").write_text(json.dumps(source))
    assert main(["check", "--json", str(path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["offload"] == report["offload_param"] == ("nvme" if directory else "cpu")


def test_what_has_no_effect_is_logged(caplog):
    usable({"steps_per_print": 5, "wall_clock_breakdwn": True})
    assert "steps_per_print" in caplog.text and "'wall_clock_breakdown'" in caplog.text


def test_auto_is_filled_or_named():
    source = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 3,
        "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
        ZERO: {"reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    }
    auto = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 100}
    with pytest.raises(ConfigError, match=r'^the config: optimizer.params.lr: is "auto"[^;]*$'):
        usable(source, auto=auto)
    config = usable(source, auto=auto | {"optimizer.params.lr": 0.5})
    assert config.batch_sizes(4) == (24, 2, 3) and config.rule.hyperparameters["lr"] == 0.5
    assert source["optimizer"]["params"]["lr"] == "auto"


def sized(total, micro, accumulation):
    return Config(
        {
            "train_batch_size": total,
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": accumulation,
        }
    )


def test_batch_arithmetic():
    for known in [(24, 4, 3), (None, 4, 3), (24, None, 3), (24, 4, None)]:
        assert sized(*known).batch_sizes(2) == (24, 4, 3)
    assert sized(8, None, None).batch_sizes(2) == sized(None, 4, None).batch_sizes(2) == (8, 4, 1)
    for wrong in [(24, 4, 2), (7, None, None), (4, 4, None), (3, None, 3), (None, None, 2)]:
        with pytest.raises(ConfigError, match="train_batch_size"):
            sized(*wrong).batch_sizes(2)


def test_keys_become_our_options():
    zero = {"stage": 2, "reduce_bucket_size": 5e8, "allgather_bucket_size": 15099494.4}
    zero["offload_optimizer"] = {"device": "NVMe", "nvme_path": "/scratch", "ratio": 0.5}
    source = {ZERO: zero | {"overlap_comm": False}, "communication_data_type": "FP32"}
    source |= {"bfloat16": {"enabled": True, "bf16_optimizer_states": True}}
    source["sharded_optim"] = {"precision": {"exp_avg": "int8"}, "offload": {"compute": "device"}}
    config = usable(source)
    assert repr(config.values.zero_optimization.allgather_bucket_size) == "15099494"
    assert config.optimizer_options() == {
        "max_grad_norm": 1.0,
        "skip_nonfinite": True,
        "sharding": so.Sharding(
            2, bucket_mb=2 * 15099494 / 2**20, reduce_dtype=torch.float32, overlap=False
        ),
        "precision": so.Precision("int8", "bf16"),
        "offload": so.Offload("device", 0.5, "/scratch"),
        "backend": "auto",
    }
    old = usable({ZERO: {"stage": 2, "cpu_offload": True}, "gradient_clipping": 0})
    assert (old.optimizer_options()["offload"], old.max_grad_norm) == (so.Offload("cpu"), None)
    assert usable({ZERO: True}).stage == 1


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("Adam", {}, {"decoupled_weight_decay": True, "weight_decay": 0, "lr": 1e-3, "eps": 1e-8}),
        ("AdamW", {"adam_w_mode": False}, {"decoupled_weight_decay": True, "weight_decay": 0}),
        ("Lamb", {}, {"eps": 1e-8, "weight_decay": 0, "min_trust_ratio": 0.01}),
        ("Lamb", {"max_coeff": 0.3}, {"max_trust_ratio": 0.3, "correct_in": "rate"}),
    ],
)
def test_optimizers_have_deepspeeds_defaults(name, params, expected):
    config = usable({"optimizer": {"type": name, "params": params}})
    assert expected.items() <= config.build_optimizer(torch.nn.Linear(2, 2)).defaults.items()


def _keys(kind, path=""):
    for key in (*kind.model_fields, *kind.unsupported):
        yield path + key
        default = getattr(kind.model_fields.get(key), "default", None)
        if isinstance(default, schema.Section):
            yield from _keys(type(default), f"{path}{key}.")


@pytest.mark.parametrize("value", [None, True, 0, -1, 0.5, 1e300, "", "auto", "x", [1], {"tp": 1}])
def test_any_value_of_any_key_gets_a_verdict(value):
    for key in _keys(schema.Root):
        config = Config(nest(key, value))
        config.optimizer_options()
        assert any(verdict.key.startswith(key) for verdict in config.verdicts), key


def test_check_prints_each_key_and_fails_on_a_refusal(tmp_path, capsys):
    assert main(["check", *EXAMPLES]) == 0
    assert "  to be filled  optimizer.params.lr" in capsys.readouterr().out
    source = {"optimizer": {"type": "OneBitAdam"}, "steps_per_print": 1}
    source[ZERO] = {"stage": 2, "cpu_offload": True}
    (path := tmp_path / "ds.json").write_text(json.dumps(source))
    assert main(["check", str(path)]) == 1
    lines = capsys.readouterr().out
    assert "refused       optimizer.type" in lines and "no effect     steps_per_print" in lines

    assert main(["check", "--json", str(tmp_path / "absent"), str(path), EXAMPLES[1]]) == 1
    keys = ("ok", "stage", "optimizer", "offload", "gradient_clipping")
    reports = map(json.loads, capsys.readouterr().out.splitlines())
    assert [[report[key] for key in keys] for report in reports] == [
        [False, None, None, None, None],
        [False, 2, "onebitadam", "cpu", 1.0],
        [True, 2, "adamw", None, "auto"],
    ]
