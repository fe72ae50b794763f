import copy
import io
import itertools

import pytest
import torch

import sharded_optim as so
from tests.training import (
    BITWISE_RULES,
    RULES,
    Net,
    Twins,
    assert_same_bits,
    batch,
    device,
    flat,
    momentum_name,
    ours,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = [
    (F32, so.Precision()),
    (BF16, so.Precision()),
    (BF16, so.Precision(master="fp32")),
    (F16, so.Precision()),
    (F32, so.Precision("bf16", "bf16")),
    (BF16, so.Precision("int8", "int8", "remainder8")),
    (F16, so.Precision("fp8", "fp16", "fp16")),
    (BF16, so.Precision("fp16", "fp8", "none")),
]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def build(dtype=F32, precision=None, stage=1, seed=0, **shard):
    model = Net(seed).to(device(), dtype)
    options = {"precision": precision, "sharding": sharding(stage, **shard)}
    return model, ours(model, model.named_parameters(), lr=0.01, amsgrad=True, **options)


def train(model, opt, steps, same_data=False):
    for step in steps:
        plain_loss(model, batch(step, 0 if same_data else rank()), 0).backward()
        opt.step(), opt.zero_grad()


def a_rate_of_zero_stops_the_weights(stage):
    from accelerate import Accelerator

    model, opt = build(BF16, stage=stage)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: float(step < 1))
    train(model, opt, [0])
    opt.load_state_dict(opt.state_dict())
    wrapped = Accelerator(cpu=True).prepare(opt)
    before = flat(model.parameters())
    train(model, wrapped, [1])
    assert not torch.equal(before, before := flat(model.parameters()))
    scheduler.step()
    train(model, wrapped, [2, 3])
    assert torch.equal(before, flat(model.parameters()))


def resuming_is_bit_exact(stage):
    for (dtype, precision), way in itertools.product(FORMATS, ("state_dict", "local_state_dict")):
        model, opt = build(dtype, precision, stage)
        train(model, opt, range(3))
        weights, saved = through_a_file((model.state_dict(), getattr(opt, way)()))
        train(model, opt, range(3, 5))
        # A share brings its own buckets, which decide the order of sums. The weights come last.
        buckets = {"bucket_mb": 1.0} if way == "local_state_dict" else {}
        resumed_model, resumed = build(dtype, precision, stage, seed=1, **buckets)
        resumed.load_state_dict(saved)
        resumed_model.load_state_dict(weights)
        assert_same_bits(getattr(resumed, way)(), saved)
        train(resumed_model, resumed, range(3, 5))
        assert_same_bits(resumed_model.state_dict(), model.state_dict())
        assert_same_bits(getattr(resumed, way)(), getattr(opt, way)())


def whole_state_moves_to_and_from_torch(stage):
    twins = Twins(stage, amsgrad=True).train(3)
    mine, theirs = whole_state(twins.opt), through_a_file(twins.oracle.state_dict())
    assert mine.keys() == theirs.keys()
    assert mine["state"][1].keys() == theirs["state"][1].keys()
    twins.opt = so.AdamW(twins.model.parameters(), sharding=sharding(stage))
    twins.oracle = torch.optim.AdamW(twins.twin.parameters())
    twins.opt.load_state_dict(theirs)
    twins.oracle.load_state_dict(through_a_file(mine))
    twins.train(3).check()


def state_edited_as_torch_allows(stage):
    twins = Twins(stage).train(2)
    for net, opt in ((twins.model, twins.opt), (twins.twin, twins.oracle)):
        del opt.state[net.first.weight]
        entry = opt.state[net.middle.weight]
        entry[momentum_name(entry)], entry["step"] = (
            entry[momentum_name(entry)] * 0.5,
            torch.tensor(7.0),
        )
        for key, value in opt.state[net.last.weight].items():
            if key.endswith("exp_avg_sq"):
                value.mul_(4)
    twins.train(2).check()


SCENARIOS = [
    resuming_is_bit_exact,
    state_edited_as_torch_allows,
]


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 0), (2, 1), (3, 2)])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", RULES)
def test_scenario(ranks, name, scenario, size, stage):
    ranks(size, under_rule, name, scenario, stage)


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 0), (2, 1), (3, 2)])
def test_whole_state_moves_to_and_from_torch(ranks, size, stage):
    ranks(size, whole_state_moves_to_and_from_torch, stage)


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("name", RULES)
def test_a_scheduler_still_steers_after_loading(ranks, name, size, stage):
    ranks(size, under_rule, name, a_rate_of_zero_stops_the_weights, stage)


def load_the_wrong_things():
    twins = Twins(1).train(2)
    box = [twins.opt.local_state_dict() if rank() == 0 else None]
    torch.distributed.broadcast_object_list(box)
    if rank() != 0:
        with pytest.raises(ValueError, match=r"shard of rank 0 of 2.*state_dict\(\)"):
            twins.opt.load_state_dict(box[0])
    earlier = whole_state(twins.opt)
    twins.train(2).check()
    assert twins.opt.state_dict()["state"][0]["step"] == 4, "a stale consolidated state"
    if rank() == 0:
        twins.opt.load_state_dict(earlier)
    with pytest.raises(ValueError, match="same checkpoint on every rank"):
        twins.opt.step()
    return box[0]


@pytest.mark.parametrize("name", RULES)
def test_foreign_shards_and_mixed_checkpoints_are_refused(ranks, name):
    shard, _ = ranks(2, under_rule, name, load_the_wrong_things)
    with pytest.raises(ValueError, match="is not sharded"):
        under_rule(name, lambda: ours(Net())).load_state_dict(shard)


def run_on_fixed_gradients(dtype, precision, steps, saved=None, save=whole_state):
    model, opt = build(dtype, precision, reduce_grads=False)
    if saved is not None:
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
    train(model, opt, steps, same_data=True)
    return model.state_dict(), save(opt)


@pytest.mark.parametrize(("dtype", "precision"), FORMATS[:5])
@pytest.mark.parametrize("name", BITWISE_RULES)
def test_saved_on_two_ranks_continues_on_one_or_three(ranks, name, dtype, precision):
    """Norms differ by a rounding of float64, which no fp32 coefficient here shows."""
    run = under_rule, name, run_on_fixed_gradients, dtype, precision
    saved, expected = ranks(2, *run, range(3))[0], ranks(2, *run, range(5))[0]
    for size in (1, 3):
        assert_same_bits(ranks(size, *run, range(3, 5), saved)[0], expected)


def stored_state(dtype, precision, steps, saved=None):
    return run_on_fixed_gradients(dtype, precision, steps, saved, so.AdamW.local_state_dict)


def join_shards(results):
    weights, first = results[0]
    return weights, {
        (index, key): torch.cat([saved["state"][index][key].flatten() for _, saved in results])
        for index, entry in first["state"].items()
        for key in entry.keys() - {"step"}
    }


@pytest.mark.parametrize(("dtype", "precision"), FORMATS)
def test_stored_state_is_the_same_at_every_world_size(ranks, dtype, precision):
    alone = join_shards(ranks(1, stored_state, dtype, precision, range(4)))
    for size in (2, 3):
        assert_same_bits(join_shards(ranks(size, stored_state, dtype, precision, range(4))), alone)
    # What one process stored, codes included, is cut up without being decoded.
    (saved,) = ranks(1, stored_state, dtype, precision, range(2))
    assert_same_bits(
        join_shards(ranks(3, stored_state, dtype, precision, range(2, 4), saved)), alone
    )


@pytest.mark.parametrize("consolidate", [True, False])
@pytest.mark.parametrize("target", [p for dtype, p in FORMATS if dtype == BF16])
@pytest.mark.parametrize("source", [p for dtype, p in FORMATS if dtype == BF16])
def test_formats_change_at_load(source, target, consolidate):
    model, opt = build(BF16, source)
    train(model, opt, range(3))
    saved = whole_state(opt) if consolidate else opt.state_dict()
    before = whole_state(opt)["state"]
    other_model, other = build(BF16, target)
    other_model.load_state_dict(model.state_dict())
    other.load_state_dict(saved)
    # Half a step of the coarsest code, relative to the largest value.
    tolerance = {"fp32": 0, "fp16": 2**-11, "fp8": 2**-3, "int8": 2**-5}
    for index, after in whole_state(other)["state"].items():
        for key in ("exp_avg", "exp_avg_sq"):
            bound = tolerance[getattr(target, key)] * before[index][key].abs().max()
            assert (after[key] - before[index][key]).abs().max() <= bound
        if "master_param" in after:
            master = before[index].get("master_param", list(model.parameters())[index].float())
            torch.testing.assert_close(after["master_param"], master, rtol=1.5 * 2**-15, atol=0)


@pytest.mark.parametrize("target", ["fp32", "remainder", "remainder8", "fp16"])
@pytest.mark.parametrize("source", ["fp32", "remainder"])
def test_a_master_on_a_rounding_tie_survives_a_change_of_format(source, target):
    bits = torch.tensor([0x3F808000, 0x3F818000, 0x3F807FFF, 0x3F817F80], dtype=torch.int32)
    master = bits.view(F32)
    away = ((bits + 0x8000) & ~0xFFFF).view(F32)
    param = torch.nn.Parameter((master if source == "fp32" else away).bfloat16())
    opt = so.AdamW([param], precision=so.Precision(master=target))
    opt.preinitialize()
    saved = whole_state(opt)
    saved["state"][0] |= {"master_param": master, "master_ties_away": source == "remainder"}
    opt.load_state_dict(saved)
    loaded = whole_state(opt)["state"][0]["master_param"]
    step = {"fp16": 2**-10, "remainder8": 2**-15}.get(target, 2**-23)
    torch.testing.assert_close(loaded, master, rtol=1.5 * step, atol=0)


DAMAGE = {
    "has groups of": lambda saved: saved["param_groups"][0]["params"].pop(),
    "lr must be": lambda saved: saved["param_groups"][0].update(lr=float("nan")),
    "differentiable": lambda saved: saved["param_groups"][0].update(differentiable=True),
    "needs 'state'": lambda saved: saved.pop("state"),
    "format version 4": lambda saved: saved["sharded_optim"].update(version=4),
    "saved with shape": lambda saved: saved["sharded_optim"]["shapes"][8].reverse(),
    "unknown format 'int3'": lambda s: s["sharded_optim"]["formats"][8].update(exp_avg="int3"),
    "without their scales": lambda saved: saved["state"][8].pop("exp_avg_scales"),
    "raw codes.*fp32 values": lambda s: s["state"][8].update(exp_avg_sq=torch.ones(5, 67).byte()),
    "shape .5, 67. is needed": lambda saved: saved["state"][8].update(exp_avg_sq=torch.ones(3)),
    "sizes and types": lambda s: s["state"][8].update(exp_avg_codes=torch.ones(3).char()),
    "no 'max_exp_avg_sq'": lambda saved: saved["state"][8].pop("max_exp_avg_sq"),
    "step=-1": lambda saved: saved["state"][8].update(step=-1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_state_dict_is_refused_and_changes_nothing(message):
    model, opt = build(precision=so.Precision(exp_avg="int8"))
    train(model, opt, [0])
    saved = copy.deepcopy(opt.state_dict())
    train(model, opt, [1])
    before = copy.deepcopy(opt.state_dict())
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert_same_bits(opt.state_dict(), before)


def test_state_dict_hooks_run():
    _, opt = build()
    calls = []
    opt.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    opt.register_state_dict_post_hook(lambda _, saved: {**saved, "mine": 3})
    opt.register_load_state_dict_pre_hook(lambda _, saved: calls.append(saved["mine"]))
    opt.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    opt.load_state_dict(opt.state_dict())
    assert calls == ["saving", 3, "loaded"]
