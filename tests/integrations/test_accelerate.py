"""ShardedAccelerator against Accelerator, on loops that differ only in that class."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate import utils as au
from torch import nn
from torch.utils.data import DataLoader

import sharded_optim as so
from sharded_optim.integrations.accelerate import ShardedAccelerator
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from tests.examples import run_example
from tests.integrations.frameworks import as_if_launched
from tests.integrations.under_ddp import (
    CLIP,
    DATA,
    Network,
    adamw,
    assert_equal_runs,
    counting_sends,
    snapshot,
)
from tests.training import assert_same_bits, assert_same_on_all_ranks, flat, rank, world

FINDS_UNUSED = [au.DistributedDataParallelKwargs(find_unused_parameters=True)]


@contextmanager
def launched():
    """`unwrap_model` would import DeepSpeed, which takes longer than all of these tests."""
    with as_if_launched(), mock.patch("accelerate.utils.other.is_deepspeed_available", bool):
        yield


def sharded(**options):
    return partial(ShardedAccelerator, options=options)


def clip_norm(accelerator, model):
    return accelerator.clip_grad_norm_(model.parameters(), CLIP)


@launched()
def loop(kind, build=adamw, clip=clip_norm, load=None, save=None, fp16=False, **keywords):
    """An epoch of the loop that Accelerate teaches. It ends on an incomplete accumulation."""
    keywords = {"gradient_accumulation_steps": 2, "kwargs_handlers": FINDS_UNUSED, **keywords}
    accelerator = kind(**keywords)
    if fp16:  # What Accelerate sets up on a GPU. The first steps overflow.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=0.25)
    model = Network(seed=load is not None)
    optimizer = build(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    optimizer, scheduler, model, loader = accelerator.prepare(
        optimizer, scheduler, model, DataLoader(DATA[:60], 12 // world())
    )
    if load:
        accelerator.load_state(load)
    start, logged = snapshot(model), []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch)
            accelerator.backward(loss)
            if accelerator.sync_gradients and clip:
                norm = clip(accelerator, model)
                logged.append(0.0 if norm is None else norm.nan_to_num(-1, -1).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        logged += [loss.item(), *scheduler.get_last_lr(), accelerator.optimizer_step_was_skipped]
        if fp16:
            logged.append(accelerator.scaler.get_scale())
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    assert isinstance(optimizer.optimizer, ShardedOptimizer) == (kind is not Accelerator)
    if kind is not Accelerator:
        options = getattr(kind, "keywords", {}).get("options", {})
        assert Access(optimizer.optimizer).setup.offload == options.get("offload")
    assert type(accelerator.unwrap_model(model)) is Network
    if kind is not Accelerator and keywords["kwargs_handlers"][0].broadcast_buffers:
        assert_same_on_all_ranks(snapshot(model)[1])
    return start, snapshot(model), torch.tensor(logged)


def first_epoch(folder):
    theirs = loop(Accelerator, save=folder / "ddp")
    for name in ("ours", "whole"):
        mine = loop(ShardedAccelerator, save=folder / name, saves_in_parts=name == "ours")
        assert_equal_runs(mine, theirs)
    assert (folder / "ours/optimizer.bin").exists() == (world() == 1)


def second_epoch(folder, has_moved=False):
    theirs = loop(Accelerator, load=folder / "ddp")
    assert_equal_runs(loop(Accelerator, load=folder / "whole"), theirs)
    pace = {"scheduler_steps": world()} if has_moved else {}  # As under DDP.
    for name in ("ddp", "ours", "whole"):
        if has_moved:
            with pytest.raises(ValueError, match=f"would now take {world()}"):
                loop(ShardedAccelerator, load=folder / name)
        assert_equal_runs(loop(ShardedAccelerator, load=folder / name, **pace), theirs)


@pytest.mark.parametrize(
    "worlds", [(2, 1), (1, 2), pytest.param((2, 3), marks=pytest.mark.slow)], ids=str
)
def test_equals_ddp_through_a_resume_on_other_ranks(ranks, tmp_path, worlds):
    ranks(worlds[0], first_epoch, tmp_path)
    ranks(worlds[1], second_epoch, tmp_path, True)


def head_only(model):
    return torch.optim.Adam([*model.last.parameters(), *model.rare.parameters()], 1e-2, eps=1e-6)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1.0, momentum=0.9)


SETTINGS = {
    "clip by value": {"clip": lambda a, model: a.clip_grad_value_(model.parameters(), 0.003)},
    "clip by maximum": {"clip": lambda a, m: a.clip_grad_norm_(m.parameters(), 0.01, torch.inf)},
    "torch's clip": {"clip": lambda _, model: nn.utils.clip_grad_norm_(model.parameters(), CLIP)},
    "weights outside the optimizer": {"build": head_only},
    "sgd": {"build": sgd, "clip": None},
    "own buffers": {
        "kwargs_handlers": [
            au.DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        ]
    },
}


def with_setting(name):
    mine, theirs = (loop(kind, **SETTINGS[name]) for kind in (ShardedAccelerator, Accelerator))
    assert_equal_runs(mine, theirs)
    if name == "own buffers":
        torch.testing.assert_close(mine[1][1], theirs[1][1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", SETTINGS)
def test_setting_equals_ddp(ranks, name):
    ranks(2, with_setting, name)


def with_options(folder):
    theirs = loop(Accelerator)
    assert_equal_runs(loop(sharded(sharding=so.Sharding(bucket_mb=0.005))), theirs)
    for_ddp = partial(adamw, kind=so.AdamW, sharding=so.Sharding(reduce_grads=False))
    assert_equal_runs(loop(ShardedAccelerator, build=for_ddp), theirs)
    unlogged = loop(Accelerator, clip=lambda *given: clip_norm(*given) * 0)
    at_stage_0 = sharded(sharding=so.Sharding(stage=0), max_grad_norm=CLIP)
    assert_equal_runs(loop(at_stage_0, clip=lambda *_: None), unlogged)
    loose = partial(adamw, kind=so.AdamW, max_grad_norm=10.0)
    assert_equal_runs(loop(sharded(max_grad_norm=CLIP), loose, lambda *_: None), unlogged)

    on_disk = sharded(offload=so.Offload(directory=folder))
    for kind, name in ((on_disk, "disk"), (ShardedAccelerator, "memory")):
        loop(kind, save=folder / name)
    assert_same_bits(
        loop(on_disk, load=folder / "disk"), loop(ShardedAccelerator, load=folder / "memory")
    )


def test_options_reach_the_optimizer(ranks, tmp_path):
    ranks(2, with_options, tmp_path)


def at_stage_3(folder):
    kind = sharded(sharding=so.Sharding(stage=3))
    for use in ("save", "load"):
        theirs = loop(Accelerator, **{use: folder / "ddp"})
        assert_equal_runs(loop(kind, **{use: folder / "ours"}), theirs)
    assert_equal_runs(loop(kind, load=folder / "ddp"), theirs)
    assert_equal_runs(loop(kind, head_only), loop(Accelerator, head_only))
    own = partial(adamw, kind=so.AdamW, sharding=so.Sharding(stage=3))
    assert_equal_runs(loop(ShardedAccelerator, own, load=folder / "ddp"), theirs)


def test_stage_3_equals_ddp_through_a_resume(ranks, tmp_path):
    ranks(2, at_stage_3, tmp_path)


@launched()
def never_whole(folder):
    accelerator = sharded(sharding=so.Sharding(stage=3))(gradient_accumulation_steps=2)
    model, _ = prepared(accelerator)
    teacher = accelerator.prepare(Network().requires_grad_(False))
    accelerator.save_state(folder), accelerator.save_model(model, folder / "model")
    accelerator.load_state(folder)
    with accelerator.accumulate(model), counting_sends() as send:
        accelerator.backward(model(own_batch(0)))
    assert send.called and not accelerator.sync_gradients
    assert all(each.middle.weight.shard.whole is None for each in (model, teacher))
    saved = safetensors.torch.load_file(folder / "model/model.safetensors")
    assert torch.equal(saved["middle.weight"], model.middle.weight) and "tied.weight" not in saved
    assert torch.equal(accelerator.get_state_dict(model)["tied.weight"], model.tied.weight)


def test_at_stage_3_no_weight_or_gradient_becomes_whole(ranks, tmp_path):
    ranks(2, never_whole, tmp_path)


@launched()
def loaded_before_prepare(folder):
    accelerator = sharded(sharding=so.Sharding(stage=3))(gradient_accumulation_steps=2)
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer, range(2))
    accelerator.save([model.state_dict(), optimizer.state_dict()], folder / "state")
    accelerator.wait_for_everyone()
    train(accelerator, model, optimizer, range(2, 4))
    for kind in (torch.optim.AdamW, so.AdamW, partial(so.AdamW, sharding=so.Sharding(stage=3))):
        resumed = Network(normalizes=False)
        given = adamw(resumed, kind)
        for target, state in zip((resumed, given), torch.load(folder / "state"), strict=True):
            target.load_state_dict(state)
        train(accelerator, *accelerator.prepare(resumed, given), range(2, 4))
        assert_same_bits(snapshot(resumed), snapshot(model))


def test_at_stage_3_an_optimizer_keeps_the_state_that_it_has_loaded(ranks, tmp_path):
    ranks(2, loaded_before_prepare, tmp_path)


def in_mixed_precision(folder):
    # 16-bit activations turn a last bit of a weight into 2**-8 or 2**-11 of a value.
    bf16 = (loop(kind, mixed_precision="bf16") for kind in (ShardedAccelerator, Accelerator))
    assert_equal_runs(*bf16, tolerance=2e-3)
    for load in (False, True):
        mine, theirs = (
            loop(kind, fp16=True, mixed_precision="fp16", save=at, load=at if load else None)
            for kind, at in ((ShardedAccelerator, folder / "ours"), (Accelerator, folder / "ddp"))
        )
        assert load or theirs[2][-1] < 2.0**22
        assert_equal_runs(mine, theirs, tolerance=2e-3)


def test_mixed_precision_skips_the_steps_that_ddp_skips(ranks, tmp_path):
    ranks(2, in_mixed_precision, tmp_path)


def prepared(accelerator, build=adamw):
    model = Network(normalizes=False)
    return accelerator.prepare(model, build(model))


def own_batch(number):
    return DATA[6 * number : 6 * number + 6].chunk(world())[rank()]


@launched()
def sends_in_two_steps(batches, block, each=False):
    plugin = au.GradientAccumulationPlugin(batches, sync_each_batch=each)
    accelerator = ShardedAccelerator(gradient_accumulation_plugin=plugin)
    model, optimizer = prepared(accelerator)
    with counting_sends() as send:
        for number in range(2 * batches):
            is_last = (number + 1) % batches == 0
            with block(accelerator, model, is_last):
                accelerator.backward(model(own_batch(number)))
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
    return send.call_count


def traffic():
    def accumulate(accelerator, model, _):
        return accelerator.accumulate(model)

    once = sends_in_two_steps(1, accumulate)
    assert once > 0
    assert sends_in_two_steps(3, accumulate) == once
    assert sends_in_two_steps(3, lambda a, *_: a.accumulate()) == once
    assert sends_in_two_steps(3, lambda a, m, last: nullcontext() if last else a.no_sync(m)) == once
    assert sends_in_two_steps(3, accumulate, each=True) == 3 * once


def test_accumulation_sends_once_a_step(ranks):
    ranks(2, traffic)


@launched()
def adversarial_loop(kind, load=None, save=None):
    """The critic steps between the generator's forward and backward passes."""
    accelerator = kind(kwargs_handlers=FINDS_UNUSED)
    generator = nn.Sequential(nn.Linear(13, 13, bias=False), nn.BatchNorm1d(13))
    critic = Network(normalizes=False)
    nn.init.normal_(generator[0].weight, std=0.3)
    generator, critic = accelerator.prepare(generator, critic)
    first, second = accelerator.prepare(adamw(generator), adamw(critic, torch.optim.Adam))
    both, logged = nn.ModuleList([generator, critic]), []
    if load:
        accelerator.load_state(load)
    start = snapshot(both)
    for number in range(3):
        fake = generator(own_batch(number))

        def closure(fake=fake):
            second.zero_grad()
            (loss := critic(fake.detach())).backward()
            logged.append(loss.item())

        second.step(closure)
        first.zero_grad()
        with accelerator.no_sync(critic):
            accelerator.backward(-critic(fake))
        logged.append(clip_norm(accelerator, generator).item())
        first.step()
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return start, snapshot(both), torch.tensor(logged)


def two_optimizers(folder):
    for use in ("save", "load"):
        mine, theirs = (
            adversarial_loop(kind, **{use: folder / kind.__name__})
            for kind in (ShardedAccelerator, Accelerator)
        )
        assert_equal_runs(mine, theirs)


def test_two_optimizers_and_a_closure(ranks, tmp_path):
    ranks(2, two_optimizers, tmp_path)


def train(accelerator, model, optimizer, numbers):
    for number in numbers:
        with accelerator.accumulate(model):
            accelerator.backward(model(own_batch(number)))
            optimizer.step()
            optimizer.zero_grad()


@launched()
def habit(kind, name, folder):
    accelerator = kind(gradient_accumulation_steps=2, kwargs_handlers=FINDS_UNUSED)
    is_ours = kind is ShardedAccelerator
    model, optimizer = prepared(accelerator)
    start = snapshot(model)
    train(accelerator, model, optimizer, range(4))
    if name.endswith("loaded before prepare"):
        accelerator.save(optimizer.state_dict(), folder / "state")
        accelerator.wait_for_everyone()
        accelerator.free_memory()
        optimizer = adamw(
            model, so.AdamW if is_ours and name.startswith("our") else torch.optim.AdamW
        )
        optimizer.load_state_dict(torch.load(folder / "state"))
        model, optimizer = accelerator.prepare(model, optimizer)
    elif name == "a second phase on fewer weights":
        optimizer = accelerator.prepare(head_only(accelerator.unwrap_model(model)))
        accelerator.backward(model(own_batch(4)))
        clip_norm(accelerator, model)
        accelerator.save_state(folder)
    elif name == "a save between accumulated batches":
        train(accelerator, model, optimizer, [4])
        with torch.inference_mode():
            accelerator.save_state(folder)
    elif name == "a triggered sync":
        with ExitStack() as blocks:
            if is_ours:  # They cancel. DDP cannot combine them with unused parameters.
                blocks.enter_context(accelerator.no_sync(model))
                blocks.enter_context(accelerator.trigger_sync_in_backward(model))
            accelerator.backward(model(own_batch(4)))
        clip_norm(accelerator, model)
    train(accelerator, model, optimizer, range(5, 10))
    return start, snapshot(model), torch.zeros(0)


def with_habit(name, folder):
    assert_equal_runs(habit(ShardedAccelerator, name, folder), habit(Accelerator, name, folder))


@pytest.mark.parametrize(
    "name",
    [
        "torch's optimizer loaded before prepare",
        "our optimizer loaded before prepare",
        "a second phase on fewer weights",
        "a save between accumulated batches",
        "a triggered sync",
    ],
)
def test_habit_equals_ddp(ranks, tmp_path, name):
    ranks(2, with_habit, name, tmp_path)


@launched()
def unprepared_optimizer(kind):
    accelerator = kind(kwargs_handlers=FINDS_UNUSED)
    model = accelerator.prepare(Network())
    start = snapshot(model)
    train(accelerator, model, adamw(model), range(4))
    if kind is ShardedAccelerator:
        with pytest.raises(RuntimeError, match="nothing would average the gradient of"):
            model(own_batch(0)).backward()
    return start, (snapshot(model)[0], start[1] * 0), torch.zeros(0)


def without_preparing_the_optimizer():
    assert_equal_runs(unprepared_optimizer(ShardedAccelerator), unprepared_optimizer(Accelerator))


def test_an_optimizer_that_is_not_prepared_gets_averages(ranks):
    ranks(2, without_preparing_the_optimizer)


@launched()
def saves_on_each_node(folder):
    with mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1"):
        project = au.ProjectConfiguration(
            folder / str(rank()), automatic_checkpoint_naming=True, save_on_each_node=True
        )
        accelerator = ShardedAccelerator(project_config=project)
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer, range(2))
    state = torch.load(accelerator.save_state() / "optimizer.bin")["state"]
    assert_same_on_all_ranks(flat(entry["exp_avg"] for entry in state.values()))
    train(accelerator, model, optimizer, [2])
    after = snapshot(model)
    accelerator.load_state()
    train(accelerator, model, optimizer, [2])
    assert_same_bits(snapshot(model), after)


def test_each_node_saves_the_whole_state(ranks, tmp_path):
    ranks(2, saves_on_each_node, tmp_path)


@launched()
def saves_over_other_saves(folder):
    """Its optimizer also has a tensor from outside the model."""

    def start(**keywords):
        accelerator, scale = ShardedAccelerator(**keywords), torch.ones(3, requires_grad=True)
        return accelerator, *prepared(accelerator, lambda m: so.AdamW([*m.parameters(), scale]))

    for steps, in_parts in enumerate((False, True, False), start=1):
        accelerator, model, optimizer = start(saves_in_parts=in_parts)
        train(accelerator, model, optimizer, range(steps))
        accelerator.save_state(folder)
        accelerator, resumed, optimizer = start()
        accelerator.load_state(folder)
        assert optimizer.state_dict()["state"][2]["step"] == steps
        assert_same_bits(snapshot(resumed), snapshot(model))
        accelerator.wait_for_everyone()


def test_the_last_save_to_a_folder_is_loaded_whatever_its_form(ranks, tmp_path):
    ranks(2, saves_over_other_saves, tmp_path)


@launched()
def amid_accumulation(folder, loads):
    accelerator = ShardedAccelerator(gradient_accumulation_steps=2)
    model, optimizer = prepared(accelerator)
    if loads:
        accelerator.load_state(folder)
    else:
        train(accelerator, model, optimizer, range(3))
        accelerator.save_state(folder)
    return accelerator.step


def test_new_ranks_learn_the_count_of_batches(ranks, tmp_path):
    ranks(1, amid_accumulation, tmp_path, False)
    assert ranks(2, amid_accumulation, tmp_path, True) == [3, 3]


@launched()
def with_same_batch(folder, saves, numbers, pace=None):
    """Four batches of three a step, however many ranks there are."""
    accelerator = ShardedAccelerator(gradient_accumulation_steps=4 // world(), scheduler_steps=pace)
    model, optimizer = prepared(accelerator)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
    if numbers.start:
        accelerator.load_state(folder)
    start = snapshot(model)
    for number in numbers[rank() :: world()]:
        with accelerator.accumulate(model):
            accelerator.backward(model(DATA[3 * number : 3 * number + 3]))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if saves:
        accelerator.save_state(folder)
    return start, snapshot(model), torch.tensor(scheduler.get_last_lr())


def test_a_resume_with_more_accumulation_equals_an_uninterrupted_run(ranks, tmp_path):
    whole, _ = ranks(2, with_same_batch, tmp_path, False, range(20))
    ranks(2, with_same_batch, tmp_path, True, range(12))
    (resumed,) = ranks(1, with_same_batch, tmp_path, False, range(12, 20), 2)
    assert_equal_runs(resumed, whole)


@launched()
def refusals():
    with pytest.raises(ValueError, match="options has 'lr'"):
        ShardedAccelerator(options={"lr": 1})
    with pytest.raises(ValueError, match="needs stage 3"):
        ShardedAccelerator(options={"sharding": so.Sharding(), "offload": so.Offload(params=True)})
    with pytest.raises(ValueError, match="scheduler_steps must be"):
        ShardedAccelerator(scheduler_steps=0)
    with pytest.raises(TypeError, match="offload must be"):
        ShardedAccelerator(options={"offload": "cpu"})
    with pytest.raises(ValueError, match="every rank is a replica"):
        ShardedAccelerator(options={"sharding": so.Sharding(group=torch.distributed.group.WORLD)})
    hook = au.DistributedDataParallelKwargs(comm_hook=au.DDPCommunicationHookType.BF16)
    with pytest.raises(ValueError, match="reduce_dtype"):
        ShardedAccelerator(kwargs_handlers=[hook])
    with (
        mock.patch.object(Accelerator, "distributed_type", au.DistributedType.FSDP),
        pytest.raises(ValueError, match="cannot be used with FSDP"),
    ):
        ShardedAccelerator()

    accelerator = ShardedAccelerator(gradient_accumulation_steps=2)
    with pytest.raises(ValueError, match="prepare the model before it"):
        accelerator.prepare(adamw(nn.Linear(2, 2, device="meta")))
    with pytest.raises(ValueError, match=r"pass weights= to so\.prepare"):
        accelerator.prepare(nn.Linear(2, 2, device="meta"))
    ignoring = nn.Linear(2, 2)
    ignoring._ddp_params_and_buffers_to_ignore = ["bias"]
    with pytest.raises(ValueError, match="tells DDP to ignore 'bias'"):
        accelerator.prepare(ignoring)
    model, _ = prepared(accelerator)
    with pytest.raises(RuntimeError, match="even_batches=True"):
        accelerator.join_uneven_inputs([model])
    with accelerator.accumulate(model):
        accelerator.backward(model(own_batch(0)))
        with pytest.raises(RuntimeError, match=r"if accelerator\.sync_gradients"):
            clip_norm(accelerator, model)

    accelerator = sharded(sharding=so.Sharding(stage=0))()
    model, _ = prepared(accelerator)
    accelerator.backward(model(own_batch(0)))
    with pytest.raises(RuntimeError, match=r"at stage 0, \.grad is this rank's own"):
        accelerator.clip_grad_norm_(model.parameters(), torch.inf)


def test_refusals(ranks):
    ranks(2, refusals)


@launched()
def lone_save(folder):
    accelerator = ShardedAccelerator()
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer, range(2))
    with pytest.raises(RuntimeError, match="Every rank must make these calls"):
        if accelerator.is_main_process:
            accelerator.save_state(folder)
        train(accelerator, model, optimizer, [2])
    assert not os.listdir(folder)


def test_a_save_on_the_main_process_alone_raises_on_all(ranks, tmp_path):
    ranks(2, lone_save, tmp_path)


def test_one_process_without_a_process_group(tmp_path):
    first_epoch(tmp_path)
    second_epoch(tmp_path)


@launched()
def example(folder):
    class Model(Network):
        def forward(self, x):
            return SimpleNamespace(loss=super().forward(x))

    model, twin = Model(normalizes=False), Network(normalizes=False)
    loader = DataLoader([{"x": x} for x in DATA], 6 // world())
    run_example("frameworks", "Accelerate", model=model, loader=loader, folder=folder)
    start, optimizer = snapshot(twin), torch.optim.AdamW(twin.parameters(), lr=1e-3)
    for batch in DATA.split(12):
        twin(batch).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert (folder / "sharded_optim/manifest.json").exists()
    return (start, snapshot(model), torch.zeros(0)), (start, snapshot(twin), torch.zeros(0))


def test_the_manuals_example_equals_one_process(ranks, tmp_path):
    assert_equal_runs(*ranks(2, example, tmp_path)[0], tolerance=1e-4)


def test_a_deepspeed_yaml_is_pointed_to_the_run_command(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(ValueError, match="sharded-optim run accelerate launch"):
        ShardedAccelerator()
