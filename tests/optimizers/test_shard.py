"""Foreign optimizers through `shard`, against the same classes in one process."""

import copy

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist

import sharded_optim as so
from tests.splitting import Block, SplitTwins, part_of, split, whole
from tests.training import (
    Twins,
    assert_same_on_all_ranks,
    flat,
    rank,
    sharding,
    under_rule,
    whole_state,
)

CLASSES = {
    "adafactor": (torch.optim.Adafactor, {"lr": 0.01}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.01, "momentum": 0.9, "centered": True}),
    "soap": (pytorch_optimizer.SOAP, {"lr": 0.01, "precondition_frequency": 2}),
    "adagrad": (torch.optim.Adagrad, {"initial_accumulator_value": 0.1, "maximize": True}),
    "madgrad": (pytorch_optimizer.MADGRAD, {}),
    "schedule-free": (pytorch_optimizer.ScheduleFreeAdamW, {"lr": 0.01}),
}


def set_gradients(model, twin, step):
    """Every rank gets the same, and their average is exact: SOAP's bases would magnify rounding."""
    generator = torch.Generator().manual_seed(step)
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.grad = torch.randn(other.shape, generator=generator).bfloat16().to(other.dtype)
        param.grad = part_of(other.grad.to(param.dtype, copy=True), param)


def build(name, model, **ours):
    kind, options = CLASSES[name]
    params = [
        {"params": list(model.parameters())[:3], "lr": 0.02},
        {"params": list(model.parameters())[3:]},
    ]
    opt = so.shard(kind, params, **options, **ours) if ours else kind(params, **options)
    getattr(opt, "train", lambda: None)()
    return opt


def run(name, folder, layout, stage, steps, dtype=torch.float32):
    """Resumes if `steps` do not begin at 0, and saves at the end. Returns the relative error."""
    model, twin = Block(seed=steps[0]).to(dtype), Block().to(dtype).float()
    start, oracle = flat(twin.parameters()), build(name, twin)
    split(model, layout, 1)
    opt = build(name, model, sharding=sharding(stage))
    for step in range(steps[0]):
        set_gradients(twin, twin, step)
        oracle.step()
    if steps[0]:
        so.load(folder, model, opt)
    for step in steps:
        set_gradients(model, twin, step)
        opt.step(), oracle.step(), opt.zero_grad()
    so.save(folder, model, opt)
    for each in (opt, oracle):
        getattr(each, "eval", lambda: None)()
    own, theirs = flat(map(whole, model.parameters())), flat(twin.parameters())
    assert_same_on_all_ranks(own)
    if dtype != torch.float32:
        state = whole_state(opt)["state"]
        own = flat(state[index]["master_param"] for index in sorted(state))
    return ((own - theirs).norm() / (theirs - start).norm()).item()


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.sampled(1, at_most=3)
def test_three_ranks_equal_one_process_and_resume_on_two(ranks, name, tmp_path):
    assert max(ranks(3, run, name, tmp_path, "", 2, range(5))) < 1e-6
    assert max(ranks(2, run, name, tmp_path, "fsdp", 1, range(5, 8))) < 1e-6
    assert max(ranks(1, run, name, tmp_path, "", 0, range(8, 10))) < 1e-6


@pytest.mark.parametrize("name", ["adafactor", "schedule-free"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_have_fp32_masters(ranks, name, dtype, tmp_path):
    assert max(ranks(3, run, name, tmp_path, "", 1, range(4), dtype)) < 1e-6
    assert max(ranks(2, run, name, tmp_path, "", 0, range(4, 6), dtype)) < 1e-6


def with_a_clip(layout, tp, stage):
    SplitTwins(layout, tp, stage, clip=0.1).train(3, pieces=2).check()


@pytest.mark.parametrize(
    ("layout", "tp", "stage"), [("tp", 2, 2), ("tp+fsdp", 2, 1), ("megatron", 2, 0)]
)
def test_under_splits_with_our_clip(ranks, layout, tp, stage):
    ranks(4, under_rule, "shard", with_a_clip, layout, tp, stage)


def changes_in_mid_run():
    """A weight is unfrozen, a group added, a state deleted, and the rate scheduled."""
    twins = Twins(2, groups=lambda model: [*model.first.parameters(), *model.last.parameters()][:3])
    twins.train(1)
    for model, opt in ((twins.model, twins.opt), (twins.twin, twins.oracle)):
        model.norm.weight.requires_grad_(False)
        opt.add_param_group({"params": model.norm.parameters(), "lr": 0.03})
        model.zero_grad()
    twins.train(1)
    for model, opt in ((twins.model, twins.opt), (twins.twin, twins.oracle)):
        model.norm.weight.requires_grad_(True)
        del opt.state[model.first.weight]
        opt.param_groups[0]["lr"] /= 2
    twins.train(2).check()


def test_changes_in_mid_run(ranks):
    ranks(3, under_rule, "shard", changes_in_mid_run)


def state_dicts(stage):
    model, twin = Block(), Block()
    opt, oracle = build("adafactor", model, sharding=sharding(stage)), build("adafactor", twin)
    for step, way in enumerate(("own", "from torch", "to torch", "none")):
        set_gradients(model, twin, step)
        opt.step(), oracle.step(), opt.zero_grad()
        if way == "to torch":
            oracle = build("adafactor", twin)
            oracle.load_state_dict(whole_state(opt))
        elif way != "none":
            saved = copy.deepcopy((opt if way == "own" else oracle).state_dict())
            opt = build("adafactor", model, sharding=sharding(stage))
            opt.load_state_dict(saved)
    assert torch.equal(flat(model.parameters()), flat(twin.parameters()))
    kept = [
        key
        for key, entry in opt.local_state_dict()["state"].items()
        if {"row_var", "variance"} & entry.keys()
    ]
    box = [opt.local_state_dict()]
    dist.broadcast_object_list(box, src=0)
    if rank() > 0:
        with pytest.raises(ValueError, match="shard"):
            opt.load_state_dict(box[0])
    return kept


@pytest.mark.parametrize("stage", [0, 1])
def test_state_is_divided_and_state_dicts_go_to_and_from_torch(ranks, stage):
    first, second = ranks(2, state_dicts, stage)
    assert first and second and sorted(first + second) == list(range(12))


class Odd(torch.optim.SGD):
    patience = 3

    def gradient_norm(self):
        return sum(p.grad.norm() for p in self.param_groups[0]["params"] if p.grad is not None)

    def count(self):
        return sum(p.numel() for p in self.param_groups[0]["params"])

    def shrink(self, factor):
        for param in self.param_groups[0]["params"]:
            param.data = param.data * factor
        return self.patience


def own_methods():
    model = Block()
    before, opt = flat(model.parameters()), so.shard(Odd, model.parameters(), lr=0.1)
    opt.patience = 4
    assert opt.shrink(0.5) == opt.patience == 4 and not hasattr(opt, "train")
    assert torch.equal(flat(model.parameters()), before / 2)
    with pytest.raises(RuntimeError, match=r"only step\(\) is given the gradients"):
        opt.gradient_norm()
    with pytest.raises(RuntimeError, match="only its own part"):
        opt.count()
    with pytest.raises(TypeError, match="only numbers and strings"):
        opt.shrink(model)


def test_a_class_s_own_methods_work_or_raise(ranks):
    ranks(2, own_methods)


class JoinsLate(torch.optim.SGD):
    def __init__(self, params, place):
        super().__init__(params)
        self.place = place

    def step(self):
        group = self.param_groups[0]
        group["steps"] = group.get("steps", 0) + 1
        if group["steps"] > 18:
            holder = {"group": group, "attribute": vars(self), "state": self.state}[self.place]
            holder["total"] = sum(param.grad.sum() for param in group["params"])
        super().step()


class Communicates(torch.optim.SGD):
    def step(self):
        dist.all_reduce(self.param_groups[0]["params"][0].grad)


def refusals():
    model = Block()
    before = flat(model.parameters())
    for match, kind, options in [
        ("differently beside others", pytorch_optimizer.Prodigy, {}),
        ("differently beside others", pytorch_optimizer.Prodigy, {"lr": 0.0}),
        ("differently beside others", pytorch_optimizer.Lamb, {"pre_norm": True}),
        ("without a closure", torch.optim.LBFGS, {}),
        ("communicates by itself", Communicates, {}),
        ("cannot be offloaded", torch.optim.RMSprop, {"offload": so.Offload()}),
        ("another format", torch.optim.RMSprop, {"precision": so.Precision(exp_avg_sq="int8")}),
        ("no lr_ratio", torch.optim.RMSprop, {"lr_ratio": len}),
        ("differentiable", torch.optim.RMSprop, {"differentiable": True}),
    ]:
        with pytest.raises(ValueError, match=match):
            so.shard(kind, model.parameters(), **options)
    assert torch.equal(flat(model.parameters()), before)


def test_what_cannot_be_exact_is_refused(ranks):
    ranks(2, refusals)


def joining_late(place):
    model = Block()
    opt = so.shard(JoinsLate, model.parameters(), place=place)
    with pytest.raises(ValueError, match=r"total.*cannot be sharded"):
        for step in range(32):
            set_gradients(model, Block(), step)
            opt.step()
    return step


def test_a_class_that_joins_its_tensors_late_is_stopped_in_that_step(ranks):
    for place in ("group", "attribute", "state"):
        assert ranks(2, joining_late, place) == [18, 18]


def right_steps_of_swats():
    """It turns a whole group to SGD once one of its tensors has settled."""
    model, twin = Block(), Block()
    opt = so.shard(pytorch_optimizer.SWATS, model.parameters())
    oracle = pytorch_optimizer.SWATS(twin.parameters())
    for step in range(8):
        set_gradients(model, twin, min(step, 4))
        try:
            opt.step(), oracle.step(), opt.zero_grad()
        except ValueError as error:
            assert "cannot be sharded" in str(error)
            return step
        assert torch.equal(flat(model.parameters()), flat(twin.parameters()))
    return 8


def test_a_class_that_waits_for_convergence_is_exact_alone_and_refused_early_on_ranks(ranks):
    assert right_steps_of_swats() == 8
    assert ranks(2, right_steps_of_swats) == [1, 1]


def test_a_class_whose_first_base_is_abc_is_adopted_in_place():
    model, twin = Block(), Block()
    opt, oracle = (pytorch_optimizer.AdaBelief(each.parameters()) for each in (model, twin))
    engine, adopted, *_ = so.initialize(
        model=model, optimizer=opt, config={"train_batch_size": 1, "gradient_clipping": 0}
    )
    assert adopted is opt and opt.skipped_steps == 0
    engine.backward(engine(torch.ones(1, 13)).sum()), engine.step()
    twin(torch.ones(1, 13)).sum().backward(), oracle.step()
    assert torch.equal(flat(model.parameters()), flat(twin.parameters()))


def test_a_method_keeps_quantized_weights_that_were_loaded_and_renews_the_state_dict():
    model, other = (so.quantize_linears(torch.nn.Linear(8, 4), "w8", group_size=8) for _ in "ab")
    opt = so.shard(pytorch_optimizer.ScheduleFreeAdamW, model.parameters(), lr=0.1)
    opt.train()
    for _ in range(2):
        model(torch.ones(8)).sum().backward(), opt.step()
    opt.consolidate_state_dict()
    before = opt.state_dict()["state"][0]["master_param"].clone()
    opt.eval()
    assert not torch.equal(opt.state_dict()["state"][0]["master_param"].view(4, 8), before)
    model.load_state_dict(other.state_dict())
    opt.init_group({"params": []})  # One of its own methods, which here does nothing.
    torch.testing.assert_close(model.weight.dequantize(), other.weight.dequantize())
