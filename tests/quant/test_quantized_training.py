"""Training quantized weights: alone, split, offloaded and through checkpoints."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.checkpoint.inventory import quantized_boxes
from sharded_optim.cli.main import main
from sharded_optim.sharding.communicator import Communicator
from tests.examples import run_example
from tests.quant.quantizing import (
    SCHEMES,
    Wide,
    local,
    numbers,
    quantize_as,
    quantized_and_split,
    unquantized,
    weight_formula,
)
from tests.simulated import simulated_device
from tests.splitting import grid, part_of, split
from tests.training import (
    PAIRLESS_RULES,
    assert_same_bits,
    batch,
    device,
    flat,
    momentum_name,
    oracle,
    ours,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)

ALONE = ("", 1, 1)
# (ranks, how the model is split, ranks in the inner dimension, stage)
LAYOUTS = [
    (2, "", 1, 1),
    (3, "", 1, 2),
    (2, "", 1, 0),
    (2, "tp", 2, 1),
    (3, "tp early", 3, 1),
    (4, "tp", 2, 2),
    (3, "fsdp", 1, 1),
    (4, "tp fsdp early", 2, 1),
    (4, "hsdp", 2, 1),
    (4, "megatron", 2, 1),
]
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]


def whole_codes(opt):
    """Each quantized weight's codes and scales as integers, and every copy is checked to agree."""
    found = []
    for slot in opt._engine.partition.quantized:
        for box, tensor in zip(quantized_boxes(slot), slot.quantized.contents[:2], strict=False):
            own = (
                box,
                tensor.cpu().view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8),
            )
            parts = opt._engine.everyone.gather_objects(own)
            found.append(torch.zeros(box.whole, dtype=own[1].dtype))
            for its_box, part in parts:
                its_box.select(found[-1]).copy_(part)
            assert all(torch.equal(its_box.select(found[-1]), part) for its_box, part in parts)
    return found


class Run:
    """Steps on given gradients, so that every split has the same masters."""

    def __init__(self, layout, scheme, dtype=torch.float32, seed=0, **options):
        self.shapes = [param.shape for param in Wide().parameters()]
        self.model, *_, groups = quantized_and_split(*layout[:2], *scheme, dtype, seed)
        shard = sharding(layout[2], reduce_grads=False, **groups)
        self.opt = ours(self.model, **{"lr": 0.003, "sharding": shard, **options})

    def steps(self, numbers, factor=1.0):
        for number in numbers:
            torch.manual_seed(number)
            for param, shape in zip(self.model.parameters(), self.shapes, strict=True):
                grad = part_of((torch.randn(shape) * factor).to(device(), param.dtype), param)
                param.grad = grad if param.requires_grad else None
            self.opt.step()
        return self

    def everything(self):
        state = whole_state(self.opt)["state"]
        return whole_codes(self.opt), copy.deepcopy(state)


def given_gradients(layout, scheme):
    run = Run(layout, scheme)
    return whole_codes(run.opt), run.steps(range(3)).everything()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.sampled(1, at_most=4)
def test_codes_and_scales_are_those_of_the_unsplit_model(ranks, layout, backend):
    for scheme in SCHEMES[LAYOUTS.index(layout) % 2 * 3 :][:3]:
        (expected,) = ranks(1, given_gradients, ALONE, scheme, backend=backend)
        for found in ranks(layout[0], given_gradients, layout[1:], scheme, backend=backend):
            assert_same_bits(found, expected)


@pytest.mark.parametrize("rule", PAIRLESS_RULES)
@pytest.mark.parametrize(("scheme", "hadamard"), SCHEMES[:3])
def test_masters_follow_the_rule_and_codes_follow_the_masters(rule, scheme, hadamard):
    run = under_rule(rule, Run, ALONE, (scheme, hadamard))
    twin = unquantized()
    plain, start = under_rule(rule, lambda: oracle(twin, lr=0.003)), flat(twin.parameters())
    plain.param_groups[0]["weight_decay"] = run.opt.param_groups[0]["weight_decay"]
    for number in range(5):
        run.steps([number])
        for param, other in zip(run.model.parameters(), twin.parameters(), strict=True):
            other.grad = param.grad
        plain.step()
    masters = [run.opt.state[p].get("master_param", p) for p in run.model.parameters()]
    theirs = flat(twin.parameters())
    assert (flat(masters) - theirs).norm() < 1e-5 * (theirs - start).norm()
    weight = run.model.down.weight
    codes, scales = weight_formula(run.opt.state[weight]["master_param"], scheme, hadamard or 1)
    assert torch.equal(numbers(weight.codes), codes)
    torch.testing.assert_close(weight.scales.double(), scales.flatten(), rtol=3e-7, atol=0)


def trained(layout, scheme, replicas):
    """On real batches. Alone, it sees those of all `replicas` in turn."""
    options = {"fp8_backward": "both"} if scheme[0] == "fp8" else {}
    model, replica, count, groups = quantized_and_split(*layout[:2], *scheme, **options)
    opt = ours(model, lr=0.003, eps=1e-5, sharding=sharding(layout[2], **groups))
    opt.preinitialize()
    history = []
    for step in range(4):
        for source in [replica] if count == replicas else range(replicas):
            (plain_loss(model, batch(step, source), 0) * count / replicas).backward()
        opt.step(), opt.zero_grad()
        history.append(opt.grad_norm.item())
    entries = whole_state(opt)["state"].values()
    return history, flat(entry[momentum_name(entry)] for entry in entries)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS[1:2] + LAYOUTS[4:], ids=str)
def test_split_training_tracks_one_process(ranks, layout, backend):
    size, name, tp, _ = layout
    replicas = size if name == "hsdp" else size // tp
    for scheme in (
        SCHEMES[:3] if layout == (4, "tp", 2, 2) else [SCHEMES[LAYOUTS.index(layout) % 6]]
    ):
        ((norms, moments),) = ranks(1, trained, ALONE, scheme, replicas, backend=backend)
        its_norms, its_moments = ranks(
            size, trained, layout[1:], scheme, replicas, backend=backend
        )[0]
        # A GPU's fp8 units round partial sums, so there a split can move a code.
        tolerance = 2e-2 if (scheme[0], backend) == ("fp8", "nccl") else 1e-5
        assert its_norms == pytest.approx(norms, rel=tolerance)
        assert (its_moments - moments).norm() < tolerance * moments.norm()


@pytest.mark.parametrize("scheme", ["a8w8", "a8w4", "fp8"])
def test_updates_smaller_than_a_code_add_up(scheme):
    layer = nn.Linear(2, 1, bias=False)
    middle = {"a8w8": 64 / 127, "a8w4": 4 / 7, "fp8": 0.5}[scheme]  # Of a code.
    layer.weight.data = torch.tensor([[1.0, middle]])
    weight = quantize_as(layer, scheme).weight
    first, spacing = numbers(weight.codes)[0, 1], {"a8w8": 1 / 127, "a8w4": 1 / 7, "fp8": 1 / 28}
    opt = so.AdamW([weight], lr=spacing[scheme] / 19, weight_decay=0)
    moved = []
    for _ in range(12):
        weight.grad = torch.tensor([[0.0, 1.0]])
        opt.step()
        moved.append(bool(numbers(weight.codes)[0, 1] < first))
    assert moved == [False] * 9 + [True] * 3


def skipped_and_overwritten(layout, scheme):
    run = Run(layout, scheme)
    before = whole_codes(run.opt)
    assert_same_bits(whole_codes(run.steps([0], torch.inf).opt), before)
    snapshot, before = copy.deepcopy(run.steps([1]).model.state_dict()), whole_codes(run.opt)
    run.steps([2]).model.load_state_dict(snapshot)
    run.opt.param_groups[0]["lr"] = 0.0
    after = whole_codes(run.steps([3]).opt)
    for mine, theirs in zip(after[0::2], before[0::2], strict=True):
        assert torch.equal(mine, theirs)
    for mine, theirs in zip(after[1::2], before[1::2], strict=True):
        mine, theirs = mine.view(torch.float32), theirs.view(torch.float32)
        torch.testing.assert_close(mine, theirs, rtol=1e-6, atol=1.1e-8)


@pytest.mark.parametrize("layout", [(1, *ALONE), LAYOUTS[1], LAYOUTS[3]], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES[:3], ids=str)
def test_a_skipped_step_keeps_the_bits_and_loaded_weights_stay(ranks, scheme, layout):
    ranks(layout[0], skipped_and_overwritten, layout[1:], scheme)


def resumes_from_state_dicts(layout, scheme, master="auto"):
    options = {"precision": so.Precision("int8", "bf16", master), "dtype": torch.bfloat16}
    run = Run(layout, scheme, **options).steps(range(2))
    file = io.BytesIO()
    torch.save((run.model.state_dict(), run.opt.state_dict()), file)
    expected = run.steps(range(2, 4)).everything()
    for order in (1, -1):
        resumed = Run(layout, scheme, seed=1, **options).steps([9])
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for target, state in list(zip((resumed.model, resumed.opt), saved, strict=True))[::order]:
            target.load_state_dict(state)
        assert_same_bits(resumed.steps(range(2, 4)).everything(), expected)


@pytest.mark.parametrize(("size", "scheme"), [(1, SCHEMES[0]), (2, SCHEMES[1]), (3, SCHEMES[5])])
def test_state_dicts_resume_in_either_order(ranks, size, scheme):
    ranks(size, resumes_from_state_dicts, ALONE, scheme)


def visit(folder, saves, layout, scheme, master="auto"):
    run = Run(layout, scheme, seed=int(not saves), precision=so.Precision(master=master))
    run.model.last.weight.requires_grad_(False)
    if saves:
        so.save(folder, run.steps(range(2)).model, run.opt)
    else:
        so.load(folder, run.model, run.opt)
    return run.steps([2]).everything()


@pytest.mark.parametrize("number", [1, 4, 6, 7, 9])
def test_checkpoints_reshard(ranks, number, tmp_path):
    scheme, (size, *saved) = SCHEMES[number % 6], LAYOUTS[number]
    expected = ranks(size, visit, tmp_path, True, saved, scheme)[0]
    for size, *layout in ((1, *ALONE), LAYOUTS[number - 1]):
        assert_same_bits(ranks(size, visit, tmp_path, False, layout, scheme)[-1], expected)


@pytest.mark.parametrize("scheme", SCHEMES[:3], ids=str)
def test_export_gives_masters_or_what_frozen_codes_stand_for(scheme, tmp_path, capsys):
    run = Run(ALONE, scheme)
    run.model.last.weight.requires_grad_(False)
    so.save(tmp_path / "saved", run.steps([0]).model, run.opt)
    (
        main(["export", str(tmp_path / "saved"), str(tmp_path)]),
        main(["inspect", str(tmp_path / "saved")]),
    )
    assert f"4 {run.model.up.weight.quantizer.name} tensors" in capsys.readouterr().out
    exported = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    assert torch.equal(exported["up.weight"], run.opt.state[run.model.up.weight]["master_param"])
    assert torch.equal(exported["last.weight"], run.model.last.weight.dequantize())
    other = Wide()
    with pytest.raises(
        ValueError, match=f"'up.weight' is not quantized in the model, and {scheme[0]}"
    ):
        so.load(tmp_path / "saved", other, so.AdamW(other.parameters()))


def offloaded_equals_resident(compute, folder, schemes=SCHEMES[:3], masters=("auto",) * 3):
    def train(scheme, master, offload):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1032, 523), nn.Linear(40, 9)).to(device())
        quantize_as(model, *scheme)
        # NVIDIA's 8-bit kernels approximate, and the host's do not.
        backend = "reference" if (device().type, compute) == ("cuda", "cpu") else "auto"
        options = {
            "offload": offload,
            "precision": so.Precision("int8", master=master),
            "backend": backend,
        }
        opt = so.AdamW(model.parameters(), **options)
        for _ in range(2):
            sum(
                (p * torch.randn(p.shape).to(device())).sum() for p in model.parameters()
            ).backward()
            opt.step(), opt.zero_grad()
        return whole_codes(opt), whole_state(opt)["state"]

    for seed, (scheme, master) in enumerate(zip(schemes, masters, strict=True)):
        expected = train(scheme, master, None)
        offload = so.Offload(compute, [None, 0.5, None][seed], folder, staging_mb=0.25)
        with mock.MagicMock() if device().type == "cuda" else simulated_device(seed):
            found = train(scheme, master, offload)
        assert_same_bits(found, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("files", [False, True])
@pytest.mark.parametrize("compute", ["device", "cpu"])
def test_offload_changes_no_bit(ranks, compute, files, backend, tmp_path):
    folder = tmp_path if files else None
    ranks(1 + files, offloaded_equals_resident, compute, folder, backend=backend)


def traffic(scheme, fsdp):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    if scheme:
        quantize_as(model, scheme)
    if fsdp:
        torch.distributed.fsdp.fully_shard(model, mesh=grid(world(), 1)["dp"])
    opt, sent, maxima = so.AdamW(model.parameters()), [], []

    def spy(name, record):
        original = getattr(dist, name)
        return mock.patch.object(dist, name, lambda *a, **k: record(*a, **k) or original(*a, **k))

    def on_reduce(tensor, op=None, *_, **__):
        maxima.extend([tensor.nbytes] * (op == dist.ReduceOp.MAX and tensor.dtype == torch.int32))

    def gather_and_count(comm, flat, start=Communicator.start_gather, **options):
        sent.append(flat.nbytes)
        return start(comm, flat, **options)

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    for _ in range(2):
        sent.clear(), maxima.clear()
        with (
            mock.patch.object(Communicator, "start_gather", gather_and_count),
            spy(gather, lambda *a, **k: sent.append([*a, *k.values()][0].nbytes)),
            spy("all_reduce", on_reduce),
        ):
            model(torch.randn(3, 256)).sum().backward()
            opt.step(), opt.zero_grad()
    return sum(sent), maxima


@pytest.mark.parametrize("fsdp", [False, True])
def test_only_codes_and_scales_travel_and_one_all_reduce_finds_the_scales(ranks, fsdp):
    count, rows = 4 * 256 * 256, 4 * 256
    assert ranks(2, traffic, None, fsdp)[0] == (4 * count, [])
    for scheme, codes, scales, gathered in [
        ("a8w8", count, rows, rows),
        ("a8w4", count // 2, rows, rows),
        ("fp8", count, 4, 8),
    ]:
        expected = codes + 4 * gathered * fsdp, [4 * scales]
        assert ranks(2, traffic, scheme, fsdp)[0] == expected


def refusals():
    model = Wide()
    split(model, "tp", 2)
    with pytest.raises(ValueError, match=r"layer 'down'.*groups of 32.*local width 48"):
        so.quantize_linears(model, hadamard=32, include=["down"])
    local(model.up.weight).data[0, 0] = torch.inf if rank() == 1 else 0
    with pytest.raises(ValueError, match=r"layer 'up'.*non-finite"):
        so.quantize_linears(model, include=["up", "last"])
    assert type(model.last) is nn.Linear
    with pytest.raises(ValueError, match=r"layer 'down'.*groups of 32.*local width 48"):
        split(so.quantize_linears(Wide(), hadamard=32, include=["down"]), "tp", 2)
    model = Wide()
    split(model, "fsdp", 1)
    with pytest.raises(ValueError, match="before fully_shard"):
        so.quantize_linears(model)
    model, *_ = quantized_and_split("fsdp", 1, "a8w4", None)
    with pytest.raises(ValueError, match="full_tensor"):
        so.dequantize_linears(model)
    unsplit, *_ = quantized_and_split("", 1, "a8w4", None)
    for name in ("up", "gate"):
        whole = getattr(model, name).weight.full_tensor()
        assert torch.equal(whole, getattr(unsplit, name).weight.dequantize())
    model, *_ = quantized_and_split("tp", 2, "a8w4", None)
    whole = so.dequantize_linears(model).down.weight.full_tensor()
    assert torch.equal(whole, unsplit.down.weight.dequantize())


def test_split_models_are_refused_together_or_given_back(ranks):
    ranks(2, refusals)


def under_ddp(scheme):
    model = so.quantize_linears(Wide(seed=rank()), scheme, include=["up", "down"])
    wrapped = nn.parallel.DistributedDataParallel(model)
    opt = so.AdamW(model.parameters(), sharding=so.Sharding(reduce_grads=False))
    before = whole_codes(opt)
    plain_loss(wrapped, batch(0, rank()), 0).backward()
    opt.step()
    assert not torch.equal(whole_codes(opt)[0], before[0])


def test_a_ddp_wrapper_works(ranks):
    ranks(2, under_ddp, "a8w8")


def test_an_optimizer_from_before_the_conversion_refuses_to_step():
    model = Wide()
    opt = so.AdamW(model.parameters())
    so.quantize_linears(model, include=["up"])
    with pytest.raises(RuntimeError, match="layer 'up' was quantized after it was built"):
        opt.step()


def through_the_engine(stage):
    model = so.quantize_linears(Wide(seed=rank()), include=["up", "down"])
    config = {"train_batch_size": 12, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    engine, opt, *_ = so.initialize(
        model=model, config=config | {"zero_optimization": {"stage": stage}}
    )
    before = whole_codes(opt)
    engine.backward(plain_loss(engine, batch(0, rank()), 0))
    engine.step()
    assert model.up.weight.dtype == torch.bfloat16
    assert not torch.equal(whole_codes(opt)[0], before[0])
    return whole_codes(opt)


def test_initialize_casts_equalizes_and_shards_a_quantized_model(ranks):
    at_2, at_3 = (ranks(2, through_the_engine, stage)[0] for stage in (2, 3))
    assert_same_bits(at_2[0::2], at_3[0::2])
    for scales in zip(at_2[1::2], at_3[1::2], strict=True):  # FSDP2 rounds the mean gradient.
        torch.testing.assert_close(
            *(bits.view(torch.float32) for bits in scales), rtol=1e-5, atol=0
        )


def a_fourth_scheme(layout):
    quantizer = run_example("quantization", "Your own scheme")["Ternary"]()
    run = Run(layout, (quantizer, None)).steps(range(3))
    return run.everything()


def test_the_scheme_in_the_docs_is_right_under_a_split(ranks):
    ((codes, state),) = ranks(1, a_fourth_scheme, ALONE)
    master = state[4]["master_param"]
    assert torch.equal(
        codes[0].view(torch.int8), (master / master.abs().amax(1, True)).round().char()
    )
    assert_same_bits(ranks(4, a_fourth_scheme, ("tp", 2, 2))[0], (codes, state))
