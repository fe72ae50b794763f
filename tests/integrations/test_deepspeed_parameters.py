"""`zero.Init`, `GatheredParameters` and the `ds_*` members, ours and real DeepSpeed's."""

import copy
import io
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.integrations.deepspeed import batches
from sharded_optim.integrations.deepspeed.stand_in.zero import GatheredParameters, Init
from sharded_optim.streams import files
from sharded_optim.weights import is_divided
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.integrations.test_dropin import config, start, train, whole
from tests.simulated import simulated_device
from tests.training import Net, batch, plain_loss, rank
from tests.weights.dividing import without_lone_reads

BF16 = {"bf16": {"enabled": True}}
LAYER_BYTES = 4 * 64 * 65


def held_whole(params):
    """The bytes of the matrices that this rank has all of."""
    return sum(
        p.nbytes for p in params if p.ndim > 1 and (not is_divided(p) or p.shard.whole is not None)
    )


@contextmanager
def small_batches():
    """Of modules that wait to be divided, and of edits that wait to be shared."""
    with (
        mock.patch.object(batches, "_SMALLEST_BATCH_BYTES", 3 * LAYER_BYTES),
        mock.patch("sharded_optim.weights.division.batch_bytes", return_value=1),
    ):
        yield


class Tower(nn.Module):
    """It ties, copies and fills weights after their modules are done."""

    def __init__(self, look=lambda params: None):
        super().__init__()
        layers = []
        for _ in range(12):
            layers.append(nn.Linear(64, 64))
            look([layer.weight for layer in layers])
        self.layers = nn.Sequential(*layers)
        self.copies = nn.ModuleList(copy.deepcopy(layers[0]) for _ in range(2))
        self.attention = nn.MultiheadAttention(64, 2)
        layers[-1].weight = layers[0].weight
        for layer in layers[:8]:
            nn.init.normal_(layer.weight)
        look([layer.weight for layer in layers])


def build_divided(folder):
    torch.manual_seed(0)
    expected, held = Tower(), []
    place = {"offload_param": {"device": "nvme", "nvme_path": str(folder)}}
    settings = config(3, zero=place, **BF16)
    own_state = torch.manual_seed(rank()).get_state()
    with small_batches(), without_lone_reads(), Init(config_dict_or_path=settings), Init():
        model = Tower(lambda params: held.append(held_whole(params)))
    assert 0 < max(held) <= 3 * LAYER_BYTES
    assert [name for name, p in model.named_parameters() if held_whole([p])] == []
    assert torch.equal(whole(model), whole(expected))
    assert rank() == 0 or torch.equal(torch.get_rng_state(), own_state)
    rows = [p.shard.rows for p in model.parameters() if is_divided(p)]
    homes = [
        f
        for f in files._files.values()
        if any(0 <= r.data_ptr() - f.address < len(f) for r in rows)
    ]
    assert 1 < len(homes) <= len(rows) // 2
    start(settings, model)
    assert torch.equal(whole(model), whole(expected.bfloat16()))
    assert not hasattr(Tower().layers[0].weight, "ds_id")


def test_init_divides_a_model_as_it_is_built(ranks, tmp_path):
    ranks(2, build_divided, tmp_path)


def use_inits_options():
    for options in ({"enabled": False}, {"config_dict_or_path": config(2)}):
        with Init(**options):
            assert not is_divided(Net().middle.weight)
    with pytest.raises(KeyError), Init():
        raise KeyError
    Init(model := Net(seed=rank()), dtype=torch.bfloat16, remote_device="cpu")
    assert is_divided(model.middle.weight) and torch.equal(whole(model), whole(Net().bfloat16()))
    with Init():
        layer = nn.Linear(64, 64)
        with GatheredParameters(layer.parameters(), modifier_rank=1):
            nn.init.constant_(layer.weight, rank()), nn.init.constant_(layer.bias, rank())
    assert whole(layer).unique().tolist() == [1]


def test_inits_options(ranks):
    ranks(2, use_inits_options)


def edit_on_one_rank(stage, is_real):
    """Transformers lists parameters in a set's order. The masters of the rest must stay."""
    import deepspeed

    block = deepspeed.zero.GatheredParameters if is_real else GatheredParameters
    engine, twin = (train(start(config(stage, **BF16))[0], 1) for _ in range(2))
    params = list(engine.parameters())[:: 1 if rank() else -1]
    with block(params, modifier_rank=1):
        engine.middle.weight.data[:40] = rank()
        if rank() == 1:
            engine.norm.bias.data.fill_(0.5)
    if rank() == 0:
        with block(params, modifier_rank=0, enabled=False):
            pass
    twin.middle.weight.data[:40] = 1
    twin.norm.bias.data.fill_(0.5)
    assert torch.equal(whole(engine), whole(twin))
    assert torch.equal(whole(train(engine, 2)), whole(train(twin, 2)))


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_the_modifier_ranks_edit_holds(ranks, stage, is_real):
    ranks(2, with_deepspeed, edit_on_one_rank, stage, is_real)


def use_real_accessors(stage):
    from deepspeed import utils

    engine = train(start(config(stage, **BF16, gradient_accumulation_steps=1))[0], 1)
    engine.backward(plain_loss(engine, batch(0, rank()), rank()))
    for param in (engine.middle.weight, engine.norm.bias):
        for name, *key in (["fp32_param"], ["grad"], ["optimizer_state", "exp_avg"]):
            theirs, ours = (getattr(m, f"safe_get_full_{name}")(param, *key) for m in (utils, so))
            assert theirs.dtype == torch.float32 and torch.equal(theirs, ours)
        for name, *args in (
            ("set_full_fp32_param", ours),
            ("set_full_optimizer_state", ours, "exp_avg"),
            ("set_local_fp32_param", ours),
            ("get_local_grad",),
        ):
            with pytest.raises((NotImplementedError, AssertionError), match=r"safe_get_|ZeRO-3"):
                getattr(utils, f"safe_{name}")(param, *args)
        utils.safe_set_full_grad(param, torch.ones_like(param))
        assert utils.safe_get_full_grad(param).unique().tolist() == [1]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_deepspeeds_accessors_work_or_raise(ranks, stage):
    ranks(2, with_deepspeed, use_real_accessors, stage)


def take_over(stage):
    import deepspeed

    deepspeed.init_distributed("gloo")
    with deepspeed.zero.Init(dtype=torch.float32):
        model = Net()
    with pytest.raises(ValueError, match=r"give the model to sharded_optim\.initialize"):
        so.prepare(model)
    with mock.patch.dict(vars(model), ds_id=0), pytest.raises(ValueError, match="engine"):
        start(config(stage), model)
    with deepspeed.zero.GatheredParameters(model.parameters()):
        (twin := Net()).load_state_dict(model.state_dict())
    engines = [
        start(config(stage, None), net, optimizer=torch.optim.AdamW(net.parameters()))[0]
        for net in (model, twin)
    ]
    assert is_divided(model.middle.weight) == (stage == 3) and model.gain.item() == twin.gain.item()
    ours, expected = (whole(train(engine, 2)) for engine in engines)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_that_deepspeed_has_partitioned_is_taken_over(ranks, stage):
    ranks(2, with_deepspeed, take_over, stage)


def look_at_members():
    engine = start(config(3))[0]
    weight, params = engine.middle.weight, list(engine.parameters())
    assert len({param.ds_id for param in params}) == len(params)
    assert all((p.ds_shape, p.ds_numel) == (p.shape, p.numel()) for p in params)
    with GatheredParameters(weight):
        assert [p for p in params if p.ds_status.name == "AVAILABLE"] == [weight]
        if rank() == 1:
            with GatheredParameters(weight):
                weight.data[0] = 7
    assert weight.ds_status.name == "NOT_AVAILABLE" and weight[0, 0] == 7
    engine.empty_partition_cache()
    assert not weight.home.lease.division.fetcher._fetched
    with pytest.raises(RuntimeError, match="import deepspeed before"):
        weight.all_gather(param_list=params)
    dist.all_gather_object(pieces := [None, None], weight.ds_tensor.tolist())
    assert pieces[0] + pieces[1] == weight.flatten().tolist()
    with pytest.raises(RuntimeError, match="Inplace update"):
        weight.ds_tensor.data.zero_()
    with pytest.raises(NotImplementedError, match="writing to ds_tensor"):
        weight.ds_tensor.data = weight.ds_tensor + 1
    torch.save(engine.module.state_dict(keep_vars=True), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["gain"] == engine.gain
    assert not hasattr(start(config(2))[0].middle.weight, "ds_id")


def test_the_members_of_parameters(ranks):
    ranks(2, look_at_members)


def offload_weights(how):
    def run(moves):
        engine = train(start(config(3, **BF16))[0], 1)
        weight = engine.middle.weight
        for reloads in (True, False) if moves else ():
            with torch.no_grad():
                plain_loss(engine, batch(0, 0), 0)
            memory = weakref.ref(weight.shard.rows.untyped_storage())
            engine.offload_states(include=["optim_states", "hp_params"])
            assert weight.shard.residence is None
            if how == "ds_tensor":
                weight.ds_tensor.data = weight.ds_tensor.data.to("cpu")
            else:
                engine.offload_states(include=how)
            assert weight.shard.residence is not None and memory() is None
            assert not weight.home.lease.division.fetcher._fetched
            if reloads:
                engine.reload_states()
                assert weight.shard.residence is None
            train(engine, 1)
        return whole(engine if moves else train(engine, 2))

    with simulated_device(0):
        assert torch.equal(run(moves=True), run(moves=False))
        frozen = start(config(3, None))[0]
        frozen.offload_states()
        assert frozen.middle.weight.shard.residence is not None


@pytest.mark.parametrize("how", [None, ["lp_params"], "ds_tensor"])
def test_offload_states_frees_the_weights_memory(ranks, how):
    ranks(2, offload_weights, how)


def hand_over(size):
    """Rank 2 stands in for vLLM. It shares a group with rank 0, and trains nothing."""
    trainers, link = dist.new_group([0, 1]), dist.new_group([0, 2])
    receiver = Net(seed=1)
    if rank() == 2:
        for param in receiver.parameters():
            dist.broadcast(param.data, 0, link)
        return whole(receiver)
    mpu = mock.Mock(["get_data_parallel_group"], get_data_parallel_group=lambda: trainers)
    params = list(train(start(config(3), mpu=mpu)[0], 1).parameters())
    for bucket in (params[at : at + size] for at in range(0, len(params), size)):
        with GatheredParameters(bucket):
            held = {p.ds_id for p in params if is_divided(p) and p.shard.whole is not None}
            assert held == {p.ds_id for p in bucket if is_divided(p)}
            for param in bucket:
                assert param.data.data_ptr() and param.ds_shape == param.data.shape
                if rank() == 0:
                    dist.broadcast(param.data, 0, link)
    return whole(nn.ParameterList(params))


@pytest.mark.parametrize("size", [1, 4])
def test_weights_stream_to_a_receiver_a_bucket_at_a_time(ranks, size):
    sent, _, received = ranks(3, hand_over, size)
    assert torch.equal(sent, received) and not torch.equal(sent, whole(Net()))
