"""The rule's options against a float64 formula, and the optimizer as a torch optimizer."""

import copy
import doctest
import subprocess
import sys

import pytest
import torch
from torch import nn

import sharded_optim as so
from tests.training import Net, assert_same_bits, batch, flat, plain_loss

DEFAULTS = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}


def formula(p, grads, lr, betas, eps, decay=0.0, l2=0.0, ratio=1.0, **flags):
    (beta1, beta2), rate = map(float, betas), float(lr) * ratio
    m = v = v_max = torch.zeros_like(p)
    for t, g in enumerate(grads, start=1):
        g = g + l2 * p
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        v_max = torch.maximum(v_max, v)
        w = v_max if flags.get("amsgrad") else v
        c1, c2 = (1 - beta1**t, 1 - beta2**t) if flags.get("bias_correction", True) else (1, 1)
        if flags.get("eps_mode") == "raw":
            u = c2**0.5 / c1 * m / (w.sqrt() + eps)
        else:
            u = (m / c1) / ((w / c2).sqrt() + eps)
        p = p * (1 - rate * decay) - rate * u
    return p


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("kind", [so.AdamW, so.Adam])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True},
        {"l2": 0.05},
        {"bias_correction": False},
        {"eps_mode": "raw"},
        {"lr_ratio": lambda param: 0.25 * param.ndim},
        {"decay_filter": lambda name: name != "bias", "l2": 0.01},
        {"lr": torch.tensor([0.03]), "betas": (torch.tensor(0.5), torch.tensor(0.9))},
        {"max_grad_norm": 0.05},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.sampled(1)
def test_options_follow_the_formula(options, kind, backend):
    torch.manual_seed(0)
    on_gpu = backend == "triton" and torch.cuda.is_available()
    layer = nn.Linear(33, 9, device="cuda" if on_gpu else "cpu")
    start = copy.deepcopy(layer).double()
    options = DEFAULTS | options
    opt = kind(layer.named_parameters(), backend=backend, **options)
    history = {name: [] for name, _ in layer.named_parameters()}
    for step in range(6):
        for param in layer.parameters():
            param.grad = torch.randn_like(param) * 0.03 / (1 + step) ** 2
        norm = flat(param.grad for param in layer.parameters()).norm()
        for name, param in layer.named_parameters():
            history[name].append(
                param.grad.double() / max(1, norm / options.get("max_grad_norm", 9))
            )
        opt.step()

    for name, before in start.named_parameters():
        decay = options["weight_decay"] * options.get("decay_filter", bool)(name)
        terms = {"decay": decay} if kind is so.AdamW else {"l2": options.get("l2", 0) + decay}
        ratio = options.get("lr_ratio", lambda _: 1)(before)
        expected = formula(before, history[name], ratio=ratio, **options | terms)
        assert (getattr(layer, name) - expected).norm() < 1e-5 * (expected - before).norm()


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_defaults_closures_hooks_and_schedulers_act_as_in_torch(name):
    results = []
    for kind in (getattr(so, name), getattr(torch.optim, name)):
        model, events = Net().double(), []
        opt = kind(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=8)
        opt.register_step_pre_hook(lambda *_, events=events: events.append("before"))
        opt.register_step_post_hook(lambda *_, events=events: events.append("after"))

        def closure(model=model):
            model.zero_grad()
            loss = plain_loss(model, batch(0, 0), 0)
            loss.backward()
            return loss

        for _ in range(5):
            with torch.no_grad():
                events.append(round(opt.step(closure).item(), 5))
            scheduler.step()
        results.append((events, flat(model.parameters())))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_allocating_up_front_changes_no_result(dtype):
    results = []
    for up_front in (True, False):
        model = Net().to(dtype)
        opt = so.AdamW(model.parameters())
        if up_front:
            opt.preinitialize()
        allocated = opt.state_bytes()
        plain_loss(model, batch(0, 0), 0).backward()
        opt.step()
        assert allocated == (opt.state_bytes() if up_front else 0)
        results.append((model.state_dict(), opt.state_dict()))
    assert_same_bits(*results)


def weights(dtype=torch.float32, **options):
    return [nn.Parameter(torch.ones(4, dtype=dtype, **options))]


def overlapping():
    memory = torch.ones(6)
    return [nn.Parameter(memory[:4]), nn.Parameter(memory[2:])]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: so.AdamW(weights(), lr=-1), "lr must be at least 0"),
        (lambda: so.AdamW(weights(), lr="1e-3"), "lr must be a number"),
        (lambda: so.AdamW(weights(), eps=float("nan")), "eps must be"),
        (lambda: so.AdamW(weights(), betas=(0.9, 1.0)), r"betas\[1\].*below 1"),
        (lambda: so.AdamW([{"params": weights(), "weight_decay": -1}]), "weight_decay must"),
        (lambda: so.AdamW([{"params": weights(), "max_grad_norm": 1}]), "for a group"),
        (lambda: so.AdamW(weights(), eps_mode="inside"), "'corrected', 'raw'"),
        (lambda: so.AdamW(weights(), max_grad_norm=0), "positive, or None"),
        (lambda: so.AdamW(weights(), backend="cuda"), "'auto', 'triton'"),
        (lambda: so.AdamW(weights(), sharding=2), "sharded_optim.Sharding"),
        (lambda: so.AdamW(weights(), offload="cpu"), "offload"),
        (lambda: so.AdamW(weights(), decay_filter=bool), "named_parameters"),
        (lambda: so.AdamW(weights(), lr_ratio=lambda _: -1), "lr_ratio of parameter 0"),
        (lambda: so.AdamW(weights() * 2), "twice"),
        (lambda: so.AdamW(overlapping()), "share memory"),
        (lambda: so.AdamW(weights(torch.complex64)), "complex64"),
        (lambda: so.AdamW(weights(device="meta")), "meta"),
        (
            lambda: so.AdamW(weights(torch.float16), precision=so.Precision(master="remainder")),
            "'remainder' needs bfloat16.*float16",
        ),
        (lambda: so.AdamW(weights(torch.float64), precision=so.Precision("int8")), "float64.*int8"),
        (lambda: so.Precision(exp_avg="int4"), "'int4'.*'fp8', 'int8'"),
        (lambda: so.Precision(seed=-1), "seed"),
        (lambda: so.Sharding(stage=4), "one of 0, 1, 2, 3"),
        (lambda: so.Sharding(bucket_mb=0), "bucket_mb"),
        (lambda: so.Sharding(reduce_grads=False, reduce_dtype=torch.half), "reduce_dtype.*grads"),
        (lambda: copy.deepcopy(so.AdamW(weights())), "state_dict"),
    ],
)
def test_bad_options_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_refused_group_leaves_the_optimizer_as_it_was():
    params = weights()
    opt = so.AdamW(params, lr=0.5, weight_decay=0)
    with pytest.raises(ValueError, match="complex64"):
        opt.add_param_group({"params": weights(torch.complex64)})
    params[0].grad = torch.ones(4)
    opt.step()
    assert len(opt.param_groups) == 1
    torch.testing.assert_close(params[0].detach(), torch.full((4,), 0.5))


def test_the_docstring_example_runs():
    assert doctest.testmod(sys.modules["sharded_optim.optimizers.adam.optimizer"]) == (0, 5)


WITHOUT_KERNELS = """
import sys, warnings, torch
for name in ("sharded_optim.kernels.cpu._native", "triton", "transformers", "mpi4py"):
    sys.modules[name] = None
import sharded_optim as so
from sharded_optim.kernels import select_backend
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        param = torch.nn.Parameter(torch.ones(3))
        opt = so.AdamW([param], lr=0.5, weight_decay=0)
        param.sum().backward()
        opt.step()
        on_gpu = select_backend("auto", torch.device("cuda"))
        print(opt.backend, round(param[0].item(), 6), on_gpu.name)
for warning in caught:
    print(warning.message)
so.AdamW([param], backend="cpu")
"""


def test_works_without_a_compiler_or_triton_and_warns_once_for_each():
    command = [sys.executable, "-c", WITHOUT_KERNELS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    *results, no_compiler, no_triton = done.stdout.splitlines()
    assert results == ["reference 0.5 reference"] * 2
    assert "plain-torch" in no_compiler and "install a C++ compiler" in no_compiler
    assert "plain-torch" in no_triton and "Triton did not load" in no_triton
    assert "backend='cpu' cannot be used" in done.stderr
