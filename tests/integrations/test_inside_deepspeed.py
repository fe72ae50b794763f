"""Our rules in DeepSpeed's engine, against one process."""

import argparse
import json
import warnings
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn

from sharded_optim.integrations.deepspeed import initialize
from tests.integrations.inside_deepspeed import (
    EIGHT_BITS,
    OFFLOAD,
    ROUND_ROBIN,
    SETTINGS,
    SUB_GROUPS,
    Reference,
    config,
    engine_for,
    oracle_for,
    train,
    train_alone,
    weights_of,
    with_deepspeed,
)
from tests.oracles import by_head
from tests.training import Net, assert_same_bits, flat, rank

RULES = ("AdamW", "Lamb", "AdamMini")
LAYOUTS = {
    "1": (1, {}),
    "2": (2, {}),
    "3": (3, {}),
    "1-round-robin": (1, ROUND_ROBIN),
    "2-round-robin": (2, ROUND_ROBIN),
    "2-aligned": (2, ROUND_ROBIN | {"parameter_alignment": True}),
    "1-offload": (1, OFFLOAD),
    "2-offload": (2, OFFLOAD | ROUND_ROBIN),
    "3-sub-groups": (3, SUB_GROUPS),
    "3-offload": (3, OFFLOAD | SUB_GROUPS | {"offload_param": {"device": "cpu"}}),
}


def against_one_process(rule, stage, zero, backend=None):
    model, steps = Net(), range(10)
    reference = Reference(model)
    train_alone(reference.twin, oracle_for(rule, reference.twin), steps, 2, clip=0.1)
    keys = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
    with engine_for(config(rule, stage, zero, **keys), model) as engine:
        assert engine.basic_optimizer.backend == (backend or "cpu")
        train(engine, steps)
        assert reference.error_of(engine) < 1e-5


QUICK = [
    *((rule, "2-round-robin") for rule in RULES[1:]),
    ("Lamb", "1"),
    ("AdamW", "2-offload"),
    ("Lamb", "3-sub-groups"),
    ("AdamMini", "3-offload"),
]


@pytest.mark.parametrize(
    ("size", "rule", "layout"),
    [
        pytest.param(size, *case, marks=() if size == 2 and case in QUICK else pytest.mark.slow)
        for size in (1, 2, 3)
        for case in product(RULES, LAYOUTS)
    ],
)
def test_matches_one_process(ranks, size, rule, layout):
    ranks(size, with_deepspeed, against_one_process, rule, *LAYOUTS[layout])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["2-round-robin", "2-offload", "3-sub-groups", "3-offload"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [1, 2])
def test_matches_one_process_on_nccl(ranks, size, rule, layout):
    kernels = "cpu" if "offload" in layout else "triton"
    scenario = against_one_process, rule, *LAYOUTS[layout], kernels
    ranks(size, with_deepspeed, *scenario, backend="nccl")


def groups_of(model):
    """The second has one element, so a rank holds nothing of it. The third is empty."""
    model.norm.weight.requires_grad_(False)
    rest = [param for param in model.parameters() if param is not model.gain]
    return [
        {"params": [param for param in rest if param.ndim == 2]},
        {"params": [model.gain], "lr": 0.03},
        {"params": []},
        {"params": [param for param in rest if param.ndim == 1], "weight_decay": 0.0},
    ]


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)


def own_groups_and_scheduler(rule, stage):
    model, steps = Net(), range(5)
    reference = Reference(model)
    oracle = oracle_for(rule, reference.twin, groups_of(reference.twin))
    train_alone(reference.twin, oracle, steps, scheduler=halving(oracle))
    arguments = {"model_parameters": groups_of(model), "lr_scheduler": halving}
    with engine_for(config(rule, stage), model, **arguments) as engine:
        train(engine, steps)
        assert reference.error_of(engine) < 1e-5
        assert engine.get_lr() == [0.0025, 0.0075, 0.0025]
        names = {param: name for name, param in reference.twin.named_parameters()}
        ratios = {names[param]: ratio for param, ratio in getattr(oracle, "ratios", {}).items()}
        assert engine.basic_optimizer.trust_ratios() == pytest.approx(ratios, rel=1e-5)


@pytest.mark.parametrize(
    ("rule", "stage"),
    [
        ("Lamb", 2),
        pytest.param("AdamMini", 1, marks=pytest.mark.slow),
        pytest.param("Lamb", 3, marks=pytest.mark.slow),
    ],
)
def test_takes_groups_and_a_scheduler_from_the_script(ranks, rule, stage):
    ranks(2, with_deepspeed, own_groups_and_scheduler, rule, stage)


def own_optimizer(kind, stage):
    model, steps = Net(), range(5)
    reference = Reference(model)
    oracle, held = (kind(groups_of(each), **SETTINGS) for each in (reference.twin, model))
    train_alone(reference.twin, oracle, steps, scheduler=halving(oracle))
    arguments = {"optimizer": held, "lr_scheduler": halving(held)}
    with engine_for(config("Adagrad", stage), model, **arguments) as engine:
        with warnings.catch_warnings(action="error", category=UserWarning):
            train(engine, steps)
        assert engine.basic_optimizer is held and held.backend == "cpu"
        assert reference.error_of(engine) < 1e-5


@pytest.mark.parametrize(
    ("kind", "stage"),
    [(torch.optim.AdamW, 2), pytest.param(torch.optim.Adam, 3, marks=pytest.mark.slow)],
)
def test_the_scripts_own_adam_becomes_ours_and_keeps_its_scheduler(ranks, kind, stage):
    ranks(2, with_deepspeed, own_optimizer, kind, stage)


def given_gradients(model, x, source):
    """Each weight gets the same noise as its gradient, whatever its dtype and value."""
    return model(torch.Generator().manual_seed(int(x[0, 0].abs() * 1e6)))


class Weights(nn.Module):
    """Small integers pass through 16-bit gradients and their mean with no rounding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.matrix = nn.Parameter(torch.randn(21, 19).bfloat16().half().float())
        self.vector = nn.Parameter(torch.randn(30).bfloat16().half().float())

    def forward(self, generator):
        return sum(
            (param * torch.randint(-8, 9, param.shape, generator=generator).to(param)).sum()
            for param in self.parameters()
        )


def in_16_bits(rule, stage, keys):
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    model, steps = Weights(), range(5)
    reference = Reference(model)
    train_alone(reference.twin, oracle_for(rule, reference.twin), steps, loss=given_gradients)
    with (
        mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True),
        engine_for(config(rule, stage, **keys), model) as engine,
    ):
        assert model.matrix.dtype.itemsize == 2
        train(engine, steps[:2], given_gradients)
        train(engine, range(1), lambda *args: given_gradients(*args) * (1, torch.inf)[rank() == 0])
        assert engine.skipped_steps == 1
        train(engine, steps[2:], given_gradients)
        masters = [deepspeed.utils.safe_get_full_fp32_param(p) for p in model.parameters()]
    theirs = flat(reference.twin.parameters())
    assert (flat(masters) - theirs).norm() < 1e-5 * (theirs - flat(reference.start)).norm()


BF16 = {"bf16": {"enabled": True}}
SIXTEEN_BITS = [
    ("Lamb", 2, {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}),
    ("AdamMini", 3, BF16),
    # Here DeepSpeed has another optimizer class, which steps all groups at once.
    ("Lamb", 1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
]


@pytest.mark.parametrize(("rule", "stage", "keys"), SIXTEEN_BITS)
def test_masters_of_16_bit_weights_match_through_a_skipped_step(ranks, rule, stage, keys):
    ranks(2, with_deepspeed, in_16_bits, rule, stage, keys)


@pytest.mark.gpu
@pytest.mark.parametrize(("rule", "stage", "keys"), SIXTEEN_BITS)
def test_masters_of_16_bit_weights_match_on_nccl(ranks, rule, stage, keys):
    ranks(1, with_deepspeed, in_16_bits, rule, stage, keys, backend="nccl")


class Heads(nn.Module):
    """Its queries are frozen and not given to the optimizer, but they tell the size of a head."""

    num_heads = 3

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q_proj, self.k_proj = nn.Linear(13, 15, bias=False), nn.Linear(13, 15, bias=False)
        self.q_proj.weight.requires_grad_(False)

    def forward(self, x):
        return (self.q_proj(x) * self.k_proj(x)).view(-1, 3, 5).sum(dim=1)


def built_in_pieces():
    import deepspeed

    settings = config("AdamMini", 3)
    with deepspeed.zero.Init(dtype=torch.float32):
        model = Heads()
    assert model.k_proj.weight.numel() == 0
    reference = Reference(Heads())
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(reference.twin.state_dict())
    oracle = oracle_for("AdamMini", reference.twin, average=lambda _, x: by_head(x, 5))
    train_alone(reference.twin, oracle, range(4))
    with engine_for(settings, model, model_parameters=model.k_proj.parameters()) as engine:
        train(engine, range(4))
        assert reference.error_of(engine) < 1e-5


def test_adam_mini_finds_heads_in_a_model_built_under_zero_init(ranks):
    ranks(2, with_deepspeed, built_in_pieces)


def backends_agree(rule, others):
    results = []
    for backend in ("cpu", *others):
        ours = {"sharded_optim": {**EIGHT_BITS["sharded_optim"], "backend": backend}}
        with engine_for(config(rule, 2, ROUND_ROBIN, **ours)) as engine:
            assert engine.basic_optimizer.backend == backend
            train(engine, range(3))
            results.append(weights_of(engine))
    for result in results[1:]:
        assert_same_bits(results[0], result)


@pytest.mark.parametrize("other", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", ["Lamb", pytest.param("AdamMini", marks=pytest.mark.slow)])
def test_backends_agree_on_fragments_that_start_anywhere(ranks, rule, other):
    if other == "triton" and torch.cuda.is_available():
        pytest.skip("Triton runs on host tensors only where it is interpreted")
    ranks(2, with_deepspeed, backends_agree, rule, [other])


def eight_bits():
    model = Net()
    reference = Reference(model)
    train_alone(reference.twin, oracle_for("AdamW", reference.twin), range(10))
    with engine_for(config("AdamW", 2, **EIGHT_BITS), model) as engine:
        train(engine, range(10))
        assert 1e-4 < reference.error_of(engine) < 0.1
        return engine.basic_optimizer.state_bytes()


@pytest.mark.slow
def test_8_bit_moments_take_a_byte_each_and_stay_close(ranks):
    elements = sum(param.numel() for param in Net().parameters())
    assert 2 * elements < sum(ranks(2, with_deepspeed, eight_bits)) < 2.1 * elements


def masters_move():
    model = Net()
    reference = Reference(model)
    train_alone(reference.twin, oracle_for("Lamb", reference.twin), range(4))
    with engine_for(config("Lamb", 2), model) as engine:
        train(engine, range(2))
        engine.offload_states()
        for master in engine.optimizer.single_partition_of_fp32_groups:
            master.data = master.data.clone()  # With no GPU, DeepSpeed leaves it where it is.
        engine.reload_states()
        train(engine, range(2, 4))
        assert reference.error_of(engine) < 1e-5


def test_follows_masters_through_offload_states(ranks):
    ranks(2, with_deepspeed, masters_move)


def from_a_file(path):
    args = argparse.Namespace(deepspeed_config=path, local_rank=-1)
    engine, zero, loader, scheduler = initialize(
        args, Net(), training_data=list(range(24)), auto={"optimizer.params.lr": 0.5}
    )
    assert (args.deepspeed_config, args.local_rank) == (path, rank())
    assert zero is engine.optimizer and len(loader) == 2
    assert type(scheduler).__module__.startswith("deepspeed.") and engine.torch_autocast_enabled()
    train(engine, range(3))
    assert engine.get_lr() == [0.25]
    engine.destroy()


def test_other_keys_and_arguments_reach_deepspeed(ranks, tmp_path):
    warmup = {"warmup_num_steps": 4, "warmup_max_lr": 0.5, "warmup_type": "linear"}
    settings = config(
        "adam_mini",
        1,
        params={"lr": "auto"},
        scheduler={"type": "WarmupLR", "params": warmup},
        torch_autocast={"enabled": True, "dtype": "bfloat16"},  # sharded_optim.initialize refuses.
    )
    (tmp_path / "config.json").write_text(f"// A comment\n{json.dumps(settings)}")
    ranks(2, with_deepspeed, from_a_file, str(tmp_path / "config.json"))
