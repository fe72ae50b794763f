"""LoRA-Pro under every split, with offload, and through state dicts and checkpoints."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sharded_optim as so
from sharded_optim.optimizers.lora_pro.algebra import X_MODES
from tests.lora import DenseLoRAPro, LoraNet
from tests.simulated import simulated_device
from tests.splitting import grid, part_of, whole
from tests.training import (
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    plain_loss,
    rank,
    sharding,
    whole_state,
    world,
)

MOMENTS = ["full", "factor"]
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
SETTINGS = {"lr": 0.003, "eps": 1e-5, "weight_decay": 0.1}
# (ranks, how the model is split, ranks in the inner dimension, stage)
LAYOUTS = [
    (1, "", 1, 1),
    (2, "", 1, 0),
    (2, "", 1, 2),
    (3, "", 1, 1),
    (3, "fsdp", 1, 1),
    (3, "tp", 3, 1),
    (4, "tp", 2, 2),
    (4, "tp fsdp", 2, 1),
]


class Run:
    def __init__(self, layout, tp, stage, seed=0, dtype=torch.float32, reduces=True, **options):
        self.model, mesh = LoraNet(seed).to(device(), dtype), grid(world() // tp, tp)
        self.twin = copy.deepcopy(self.model).double()
        self.replica, self.replicas = mesh["dp"].get_local_rank(), mesh["dp"].size()
        if "tp" in layout:
            plan = {f"up.{part}": ColwiseParallel() for part in ("base", "b")}
            plan |= {f"down.{part}": RowwiseParallel() for part in ("base", "a")}
            parallelize_module(self.model, mesh["tp"], plan)
        if "fsdp" in layout:
            fully_shard(self.model, mesh=mesh["dp"])
        shard = sharding(stage, reduce_grads=reduces)
        options = {"params": self.model.named_parameters(), "sharding": shard, **options}
        self.opt = so.LoRAPro(self.model.triples(), **SETTINGS, **options)

    def weights(self):
        return flat(map(whole, self.model.parameters()))

    def given(self, numbers):
        for number in numbers:
            torch.manual_seed(number)
            for param, other in zip(self.model.parameters(), self.twin.parameters(), strict=True):
                grad = torch.randn(other.shape).to(device(), param.dtype)
                grad *= torch.inf if number == 1 else 1
                param.grad = part_of(grad, param) if param.requires_grad else None
            self.opt.step()
        return self


def against_the_formulas(layout, mode, moments):
    run = Run(*layout, x_mode=mode, moments=moments, max_grad_norm=0.05)
    trained = [param for param in run.twin.parameters() if param.requires_grad]
    dense, start = (
        DenseLoRAPro(trained, run.twin.triples(), mode, moments, **SETTINGS),
        run.weights(),
    )
    plain = LoraNet().to(device())
    adamw = torch.optim.AdamW(plain.parameters(), **SETTINGS)
    for step in range(5):
        plain_loss(run.model, batch(step, run.replica), 0).backward()
        for model in (run.twin, plain):
            model.zero_grad()
            for source in range(run.replicas):
                (plain_loss(model, batch(step, source), 0) / run.replicas).backward()
        norm = flat(param.grad for param in trained).norm()
        assert norm > 0.05
        for param in trained:
            param.grad *= 0.05 / norm
        run.opt.step(), run.opt.zero_grad(), dense.step(), adamw.step()
        torch.testing.assert_close(run.opt.grad_norm.double(), norm, rtol=1e-5, atol=0)
    mine, theirs = run.weights(), flat(run.twin.parameters())
    assert_same_on_all_ranks(mine)
    distance = (theirs - start).norm()
    assert (mine - flat(plain.parameters())).norm() > 0.3 * distance
    return ((mine - theirs).norm() / distance).item(), run.opt.state_bytes()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_equals_the_dense_reference_and_not_adamw(ranks, layout, moments, backend):
    size, _, _, stage = layout
    for mode in (
        X_MODES if not layout[1] and backend == "gloo" else [X_MODES[LAYOUTS.index(layout) % 4]]
    ):
        results = ranks(size, against_the_formulas, layout[1:], mode, moments, backend=backend)
        errors, sizes = zip(*results, strict=True)
        assert max(errors) < 2e-5
    if moments == "full":
        products = 8 * (13 * 37 + 3 * 37 * 90 + 90 * 7)
        share = products / (size if stage else 1)
        assert all(abs(own - share) <= 8 * (2 * 37 + 3 * 256) for own in sizes)


def built_after_an_evaluation():
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(13, 8))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))
    twin = copy.deepcopy(model)
    with torch.no_grad():
        fully_shard(model, mesh=grid(world(), 1)["dp"])(batch(0, 0))
    for either in (model, twin):
        opt = so.LoRAPro(either, **SETTINGS)
        for step in range(2):
            plain_loss(either, batch(step, 0), 0).backward()
            opt.step(), opt.zero_grad()
    torch.testing.assert_close(flat(map(whole, model.parameters())), flat(twin.parameters()))


def test_it_takes_fsdps_shards_and_not_their_gathered_copies(ranks):
    ranks(2, built_after_an_evaluation)


def offloaded_equals_resident(compute, folder, moments):
    options = {"moments": moments, "precision": so.Precision("int8", "bf16"), "reduces": False}
    options["dtype"] = torch.bfloat16
    if (device().type, compute) == ("cuda", "cpu"):  # NVIDIA's 8-bit kernels approximate.
        options["backend"] = "reference"
    expected = Run("", 1, 1, **options).given(range(4))
    offload = so.Offload(compute, lambda name, _: "again" not in name, folder)
    with mock.MagicMock() if device().type == "cuda" else simulated_device(world()):
        run = Run("", 1, 1, offload=offload, **options).given(range(2))
        run.opt.offload_state()
        run.given([2]).opt.reload_state()
        states = whole_state(run.given([3]).opt), whole_state(expected.opt)
    assert run.opt.skipped_steps == 1
    if (device().type, compute, moments) == ("cuda", "cpu", "full"):
        return run.weights(), expected.weights()  # The host multiplies in another order.
    assert_same_bits(*states)
    return None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize(("compute", "files"), [("device", False), ("cpu", False), ("cpu", True)])
def test_low_precision_and_offload(ranks, compute, files, moments, backend, tmp_path):
    arguments = compute, tmp_path if files else None, moments
    for weights in ranks(1 + files, offloaded_equals_resident, *arguments, backend=backend):
        if weights is not None:
            torch.testing.assert_close(*weights, rtol=2**-7, atol=1e-5)


def resumes_from_state_dicts(moments):
    options = {"moments": moments, "reduces": False, "dtype": torch.bfloat16}
    run = Run("", 1, 1, **options).given(range(3))
    file = io.BytesIO()
    torch.save((run.model.state_dict(), run.opt.state_dict(), whole_state(run.opt)), file)
    weights, *states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    expected = run.given([3]).weights()
    for state in states:
        resumed = Run("", 1, 1, seed=1, **options).given([5])
        resumed.model.load_state_dict(weights), resumed.opt.load_state_dict(state)
        assert torch.equal(resumed.given([3]).weights(), expected)
    other = Run("", 1, 1, moments=MOMENTS[moments == "full"], reduces=False)
    with pytest.raises(ValueError, match='moments="full"'):
        other.opt.load_state_dict(states[1])
    if world() > 1 and moments == "full":
        own = run.opt.local_state_dict()
        shards = other.opt._engine.everyone.gather_objects(own["lora_products"])
        before = copy.deepcopy(resumed.opt.state_dict())
        with pytest.raises(ValueError, match="shard of rank"):
            resumed.opt.load_state_dict(own | {"lora_products": shards[rank() - 1]})
        assert_same_bits(resumed.opt.state_dict(), before)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("moments", MOMENTS)
def test_state_dicts(ranks, moments, size):
    ranks(size, resumes_from_state_dicts, moments)


def visit(folder, saves, layout, moments):
    options = {"moments": moments, "reduces": False, "precision": so.Precision("int8", "fp32")}
    run = Run(*layout, seed=int(not saves), **options)
    if saves:
        so.save(folder, run.given(range(3)).model, run.opt)
    else:
        so.load(folder, run.model, run.opt)
    return run.weights(), run.given([3]).weights()


@pytest.mark.parametrize("moments", MOMENTS)
def test_checkpoints_resume_and_reshard(ranks, moments, tmp_path):
    saved, expected = ranks(3, visit, tmp_path, True, ("", 1, 2), moments)[0]
    assert torch.equal(ranks(3, visit, tmp_path, False, ("", 1, 2), moments)[0][1], expected)
    for size, *layout in LAYOUTS[:2] + LAYOUTS[-1:] * (moments == "full"):
        loaded, stepped = ranks(size, visit, tmp_path, False, layout, moments)[0]
        assert torch.equal(loaded, saved)
        assert (stepped - expected).norm() < 1e-5 * (expected - saved).norm()
    model = LoraNet()
    with pytest.raises(ValueError, match="holds the state of lora-pro"):
        so.load(tmp_path, model, so.AdamW(model.parameters()))
