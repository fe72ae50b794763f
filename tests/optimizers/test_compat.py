import copy

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.compat import CerebrasAdam, CerebrasAdamW, FusedAdam, NpuFusedLamb
from tests.splitting import SplitTwins
from tests.training import assert_same_bits, flat, rank, sharding, whole_state, world

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def parameters(dtype=F32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).bfloat16().to(dtype)) for shape in ((31, 23), (5,))]


def feed(step, params, attribute="grad", dtype=None, scale=1.0):
    torch.manual_seed(step)
    for param in params:
        grad = (torch.randn(param.shape) * 0.25).bfloat16().half().bfloat16() * scale
        setattr(param, attribute, grad.to(dtype or param.dtype))


def train(opt, steps, **how):
    params = [param for group in opt.param_groups for param in group["params"]]
    for step in steps:
        feed(step, params, **how)
        opt.step()
    return params


def assert_near(mine, theirs, share=1e-5):
    assert (flat(mine) - flat(theirs)).norm() < share * (flat(theirs) - flat(parameters())).norm()


@pytest.mark.parametrize("adam_w_mode", [True, False])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (F32, {}),
        (F32, {"capturable": True, "master_weights": True}),
        (F16, {"master_weights": True}),
        (F16, {"master_weights": True, "store_param_remainders": True}),
        (BF16, {"master_weights": True}),
        (BF16, {"master_weights": True, "use_decoupled_grad": True}),
    ],
    ids=str,
)
def test_fused_adam_follows_torch(dtype, options, adam_w_mode):
    opt = FusedAdam(parameters(dtype), 0.02, weight_decay=0.1, adam_w_mode=adam_w_mode, **options)
    how = {"attribute": "decoupled_grad", "dtype": F32} if opt.use_decoupled_grad else {}
    params = train(opt, range(10), **how)
    exact = (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(
        parameters(), 0.02, weight_decay=0.1
    )
    masters = [p if dtype == F32 else opt.get_unscaled_state(p, "master_param") for p in params]
    assert_near(masters, train(exact, range(10)))
    assert torch.is_tensor(opt.param_groups[0]["lr"]) == opt.capturable


def test_fused_adam_without_bias_correction():
    (param, _) = train(FusedAdam(parameters(), 1.0, bias_correction=False), [0])
    expected = parameters()[0] - param.grad.sign() * 0.1 / 0.001**0.5
    torch.testing.assert_close(param, expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "nbytes"),
    [
        ({}, 8),
        ({"master_weights": True}, 12),
        ({"master_weights": True, "store_param_remainders": True}, 10),
        ({"master_weights": True, "master_weight_dtype": F16, "exp_avg_dtype": BF16}, 8),
        ({"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": F16}, 3),
    ],
    ids=str,
)
def test_fused_adams_state_has_its_layout_and_resumes(options, nbytes):
    opt = FusedAdam(parameters(BF16), 0.02, **options)
    params = train(opt, range(3))
    assert opt.state_bytes() / len(flat(params)) == pytest.approx(nbytes, abs=0.05)
    saved = copy.deepcopy(opt.state_dict())
    master = torch.int16 if opt.store_param_remainders else F32
    dtypes = {"exp_avg": F32, "exp_avg_sq": F32} | (
        {"master_param": master} if opt.master_weights else {}
    )
    assert saved.keys() == {"state", "param_groups"} and saved["param_groups"][0]["step"] == 3
    assert {key: value.dtype for key, value in saved["state"][0].items()} == dtypes
    assert_same_bits(whole_state(opt), saved)

    resumed = FusedAdam(copy.deepcopy(params), **options)
    resumed.load_state_dict(saved)
    assert_same_bits(train(resumed, range(3, 5)), train(opt, range(3, 5)))

    for name in dtypes:
        values = opt.get_unscaled_state(params[0], name)
        fresh = FusedAdam(copy.deepcopy(params), **options)
        param = fresh.param_groups[0]["params"][0]
        fresh.set_scaled_state(param, name, values)
        torch.testing.assert_close(fresh.get_unscaled_state(param, name), values, rtol=2e-7, atol=0)


def test_a_groups_step_is_the_largest_and_goes_to_every_member():
    params = parameters()
    opt = FusedAdam(params)
    for step in range(3):
        feed(step, params[: 1 + (step == 2)])
        opt.step()
    saved = opt.state_dict()
    assert saved["param_groups"][0]["step"] == 3
    for step, expected in ((3, [3, 1]), (7, [7, 7])):
        saved["param_groups"][0]["step"] = step
        opt.load_state_dict(saved)
        assert [opt.state[param]["step"] for param in params] == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize("kind", [so.GradScaler, torch.amp.GradScaler])
def test_fused_adam_with_a_scaler(kind, passed):
    params, scaler = parameters(), kind("cpu", init_scale=8.0)
    opt = FusedAdam(params, 0.02, eps=0.1, capturable=True)
    for step, poison in ((0, 1), (9, torch.inf), (1, 1)):
        feed(step, params, scale=scaler.scale(torch.tensor(poison * 1.0)))
        opt.step(grad_scaler=scaler) if passed else scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 4 and opt.skipped_steps == 1
    assert_near(params, train(torch.optim.Adam(parameters(), 0.02, eps=0.1), range(2)))


def unscaled_by_torch():
    params, scaler = parameters(), torch.amp.GradScaler("cpu")
    opt = FusedAdam(params, sharding=sharding(1))
    scaler.scale(params[0].sum()).backward()
    scaler.unscale_(opt)
    with pytest.raises(RuntimeError, match=r"use sharded_optim\.GradScaler"):
        scaler.step(opt)


def test_torchs_unscale_is_refused_once_gradients_have_been_sent(ranks):
    ranks(2, unscaled_by_torch)


def test_a_whole_number_is_a_rate_that_schedulers_can_lower():
    opt = FusedAdam(parameters(), lr=1, capturable=True)
    torch.optim.lr_scheduler.LambdaLR(opt, lambda _: 0.25)
    assert opt.param_groups[0]["lr"] == 0.25


def test_fused_adam_clears_the_gradients_that_it_reads():
    opt = FusedAdam(parameters(), use_decoupled_grad=True)
    (param, _) = train(opt, [0], attribute="decoupled_grad")
    param.grad = torch.ones_like(param)
    opt.zero_grad(set_to_none=False)
    assert not param.decoupled_grad.any() and param.grad.all()
    opt.zero_grad()
    assert param.decoupled_grad is None
    param.decoupled_grad = torch.ones(3)
    with pytest.raises(RuntimeError, match="weight's shape and device"):
        opt.step()

    opt = FusedAdam([param], set_grad_none=False)
    opt.zero_grad()
    assert not param.grad.any()
    with pytest.raises(ValueError, match="contradicts"):
        opt.zero_grad(set_to_none=True)


def test_fused_adam_refuses_what_it_cannot_do():
    with pytest.raises(RuntimeError, match="amsgrad"):
        FusedAdam(parameters(), amsgrad=True)
    with pytest.raises(ValueError, match=r"exp_avg_dtype=torch\.int8"):
        FusedAdam(parameters(), exp_avg_dtype=torch.int8)
    opt = FusedAdam(parameters(), exp_avg_dtype=torch.uint8)
    (param, _) = train(opt, [0])
    with pytest.raises(ValueError, match=r"raw codes.*fp32 values"):
        opt.set_scaled_state(param, "exp_avg", torch.ones(31, 23).byte())
    with pytest.raises(KeyError, match="master_param"):
        opt.get_unscaled_state(param, "master_param")


def cerebras_formula(steps, decay=0.0, l2=0.0, corrects=True, amsgrad=False):
    params = [param.detach().double() for param in parameters()]
    moments = [[0, 0, 0 * p] for p in params]
    for step in range(steps):
        feed(step, params)
        for p, state in zip(params, moments, strict=True):
            g = p.grad + l2 * p
            m, v = 0.9 * state[0] + 0.1 * g, 0.99 * state[1] + 0.01 * g * g
            state[:] = m, v, state[2].maximum(v) if amsgrad else v
            factor = (1 - 0.99 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1)) if corrects else 1
            p -= 0.02 * (factor * m / (state[2].sqrt() + 0.01) + decay * p)
    return params


CEREBRAS = 0.02, (0.9, 0.99), 0.01


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (lambda p: CerebrasAdamW(p, *CEREBRAS, 0.1), {"decay": 0.1}),
        (
            lambda p: CerebrasAdamW(p, *CEREBRAS, 0.0, False, True),
            {"corrects": False, "amsgrad": True},
        ),
        (
            lambda p: CerebrasAdamW(p, *CEREBRAS, 0.1, l2_regularization_rate=0.2),
            {"decay": 0.1, "l2": 0.2},
        ),
        (lambda p: CerebrasAdam(p, *CEREBRAS, 0.1), {"l2": 0.1}),
        (lambda p: CerebrasAdam([{"params": p, "weight_decay": 0.0}], *CEREBRAS, 0.1), {}),
    ],
)
def test_cerebras_follows_its_formula_through_both_kinds_of_checkpoint(make, formula):
    opt = make(parameters())
    opt.preinitialize()
    train(opt, range(3))
    opt.load_state_dict(opt.state_dict())
    train(opt, range(3, 6))
    opt.load_state_dict(opt.convert_state_dict_for_checkpoint(opt.state_dict()))
    assert_near(train(opt, range(6, 10)), cerebras_formula(10, **formula))


@pytest.mark.parametrize("updates", [0, 1, 799, 5000, 10**6])
def test_beta_powers_and_steps_convert_both_ways(updates):
    opt = CerebrasAdam(parameters())
    peer = torch.optim.Adam(parameters(), weight_decay=0.1)
    train(peer, [0])
    for entry in peer.state.values():
        entry["step"].fill_(updates)
    opt.load_state_dict(peer.state_dict())
    saved = opt.state_dict()
    group, entry = saved["param_groups"][0], saved["state"][0]
    assert (group["weight_decay"], group["l2_regularization_rate"]) == (0, 0.1)
    assert entry["beta2_power"] == torch.tensor(0.999 ** (updates + 1))
    assert entry["beta1_power"] == torch.tensor(0.9 ** (updates + 1))
    entry["step"] = updates + 1  # As Cerebras writes it.
    counted = opt.convert_state_dict_for_checkpoint(saved)["state"][0]
    assert "beta1_power" not in counted and counted["step"] == updates + (updates == 10**6)
    del entry["step"]
    opt.load_state_dict(saved)
    steps = int(opt.state_dict()["state"][0]["step"])
    assert steps == updates or 0.999 ** min(steps, updates) < 1e-37


def test_only_state_shaped_like_its_weight_can_be_masked():
    opt = CerebrasAdamW(parameters(), amsgrad=True)
    (param, _) = train(opt, [0])
    assert [opt.state[param][name].shape for name in opt.state_names_to_sparsify()] == [
        param.shape
    ] * 3
    with pytest.raises(RuntimeError, match="no mask fits"):
        CerebrasAdamW(parameters(), precision=so.Precision("int8")).state_names_to_sparsify()


def local_then_sharded(kind, options):
    how = {"attribute": "decoupled_grad", "dtype": torch.float64} if options else {}
    opt = kind(parameters(), 0.02, **options)
    if rank() == 0:  # It would wait for the others if it communicated.
        train(opt, [0], **how)
    for stage in (1, 2):
        params, twins = parameters(), parameters()
        opt = kind(params, 0.02, eps=0.1, sharding=sharding(stage), **options)
        alone = kind(twins, 0.02, eps=0.1, **options)
        for step in range(4):
            train(opt, [step], scale=2.0 * rank(), **how)
            train(alone, [step], scale=world() - 1.0, **how)
            opt.load_state_dict(whole_state(opt) if step % 2 else opt.state_dict())
        assert_near(params, twins)
        assert opt.state_bytes() < alone.state_bytes()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FusedAdam, {}),
        (FusedAdam, {"use_decoupled_grad": True}),
        (CerebrasAdam, {}),
        (NpuFusedLamb, {}),
    ],
)
def test_gradients_are_the_callers_unless_sharding_is_given(ranks, kind, options):
    ranks(2, local_then_sharded, kind, options)


def on_fsdp():
    twins = SplitTwins("fsdp", 1, 1)
    twins.opt, twins.oracle = (
        NpuFusedLamb(m.parameters(), 0.01) for m in (twins.model, twins.twin)
    )
    twins.train(3).check()


def test_norms_still_span_a_dtensor(ranks):
    ranks(2, on_fsdp)


def take_over_from_zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    theirs, ours = parameters(), parameters()
    old = ZeroRedundancyOptimizer(theirs, optimizer_class=torch.optim.AdamW, lr=0.1)
    train(old, range(3))
    old.consolidate_state_dict(to=0)
    saved = [old.state_dict() if rank() == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    for param, source in zip(ours, theirs, strict=True):
        param.data.copy_(source)
    new = so.AdamW(ours)
    new.load_state_dict(saved[0])
    train(old, [3]), train(new, [3])
    torch.testing.assert_close(ours, theirs)


def test_zero_redundancy_optimizers_consolidated_state_loads(ranks):
    ranks(2, take_over_from_zero_redundancy)
