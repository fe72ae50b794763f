"""What scripts do to a whole model gives the same result under the engine at stage 3."""

import copy
import io
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.weights import is_divided
from tests.integrations.test_dropin import PARAMS, config, start, whole
from tests.training import rank, world


class Model(nn.Module):
    """Its rows do not divide among the ranks, and its head is tied and has a single bias."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 5)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.head, self.value = nn.Linear(5, 11), nn.Linear(5, 1)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.layers(self.embedding(tokens))
        return self.head(hidden) * self.value(hidden)


def tokens(step, source):
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(step * 9 + source))


def plain_loss(model, batch):
    return nn.functional.cross_entropy(model(batch).float(), batch.roll(1))


def sharded(model=None, **keys):
    return start(config(3, gradient_accumulation_steps=1, **keys), model or Model())[0]


class Pair:
    """A model at stage 3, and its twin under torch's AdamW on all ranks' batches."""

    def __init__(self, prepare=lambda model: None):
        self.model, self.twin = Model(), Model()
        self.each(prepare)
        self.engine, self.steps = sharded(self.model), 0
        assert all(map(is_divided, self.model.parameters()))
        self.oracle = torch.optim.AdamW(self.twin.parameters(), **PARAMS)

    def each(self, action):
        return action(self.model), action(self.twin)

    def train(self, steps=2, loss=plain_loss):
        for step in range(self.steps, self.steps + steps):
            self.engine.backward(loss(self.model, tokens(step, rank())))
            self.engine.step()
            for source in range(world()):
                (loss(self.twin, tokens(step, source)) / world()).backward()
            self.oracle.step()
            self.oracle.zero_grad()
        self.steps += steps
        self.assert_alike()

    def assert_alike(self):
        torch.testing.assert_close(whole(self.model), whole(self.twin), rtol=0, atol=2e-6)
        with torch.no_grad():
            torch.testing.assert_close(*self.each(lambda model: model(tokens(0, 0))))


def gradient_hooks():
    mask, handles, seen, held = torch.arange(35).view(7, 5) % 3 > 0, [], [], []

    def prepare(model):
        handles.append(model.layers[0].weight.register_hook(lambda grad: grad * mask))
        model.value.bias.register_post_accumulate_grad_hook(seen.append)
        held.append(model.layers[2].bias)

    pair = Pair(prepare)
    pair.train()
    assert sum(param is pair.model.value.bias for param in seen) == 2
    # Not linear, so it must see each rank's own gradient, as under DDP. The twin's are halved.
    pair.model.head.weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    pair.twin.head.weight.register_hook(lambda g: g.clamp(-0.02 / world(), 0.02 / world()))
    for param in held:
        param.register_hook(torch.neg)
    for handle in handles:
        handle.remove()
    pair.train()


def rebinding_data():
    pair = Pair()
    pair.train(1)
    backups = pair.each(lambda model: [param.data for param in model.parameters()])
    for param in (*pair.model.parameters(), *pair.twin.parameters()):
        param.data = param.data.clamp(-0.2, 0.2)
    pair.assert_alike()
    for model, backup in zip((pair.model, pair.twin), backups, strict=True):
        for param, data in zip(model.parameters(), backup, strict=True):
            param.data = data
    pair.train(1)
    for model in (pair.model, pair.twin):
        model.head.weight.data = torch.linspace(-1, 1, 55).view(11, 5)
        model.value.bias.data += 1
    pair.train()


def edits_win_over_masters():
    for keys in ({"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 1}}):
        engine = sharded(**keys)
        for step in range(2):
            engine.backward(plain_loss(engine, tokens(step, rank())))
            engine.step()
            if step == 0:
                engine.head.bias.data = torch.full_like(engine.head.bias, 3)
                with so.gathered(engine):
                    engine.layers[0].bias.data.fill_(3)
        for bias in (engine.head.bias, engine.layers[0].bias):
            assert (bias - 3).abs().max() < 0.05


def evaluating_first():
    for mode in (torch.inference_mode, torch.no_grad, nullcontext):
        pair = Pair()
        with mode():
            with so.gathered(pair.model.value):
                pair.each(lambda model: model.value.bias.data.fill_(2))
            hidden = torch.ones(2, 5)
            torch.testing.assert_close(*pair.each(lambda model, x=hidden: model.layers[0](x)))
            torch.testing.assert_close(*pair.each(lambda model: model(tokens(0, 0))))
        pair.train()


def calling_parts_of_the_model():
    def loss(model, batch):
        hidden = model.layers(model.embedding(batch))
        return (
            plain_loss(model, batch)
            + model.head(hidden).square().mean()
            + model.value(hidden).sum()
        )

    Pair().train(3, loss)


def weights_in_the_loss():
    def loss(model, batch):
        return plain_loss(model, batch) + 0.05 * sum(p.square().sum() for p in model.parameters())

    Pair().train(2, loss)


def gradient_penalty():
    def loss(model, batch):
        hidden = model.embedding(batch)
        (slope,) = torch.autograd.grad(model.layers(hidden).sum(), hidden, create_graph=True)
        return plain_loss(model, batch) + slope.square().mean()

    Pair().train(2, loss)


def using_a_weight_outside_its_layer():
    def loss(model, batch):
        return plain_loss(model, batch) + (model.embedding(batch) @ model.layers[0].weight.T).mean()

    Pair().train(2, loss)


def saving():
    pair = Pair()
    pair.train(1)
    if rank() == 0:
        expected = pair.twin.layers.state_dict()
        for entries in (pair.model.layers.state_dict(), dict(pair.model.layers.named_parameters())):
            torch.save(entries, file := io.BytesIO())
            file.seek(0)
            torch.testing.assert_close(torch.load(file), expected, rtol=0, atol=2e-6)
        saved = safetensors.torch.load(safetensors.torch.save(pair.model.layers.state_dict()))
        torch.testing.assert_close(saved, expected, rtol=0, atol=2e-6)
    pair.train(1)


def gathering():
    pair = Pair()
    with so.gathered(pair.model), torch.no_grad():
        if rank() == 0:  # Nothing in the block communicates.
            torch.testing.assert_close(*pair.each(lambda model: model(tokens(0, 0))))
    pair.train(1)
    for editor in range(world()):
        for model in (pair.model, pair.twin):
            weight = model.head.weight
            with so.gathered(weight), so.gathered([weight, model.value.bias]):
                assert isinstance(weight, nn.Parameter) and weight.requires_grad
                if model is pair.twin or rank() == editor:
                    weight.data = weight.data.flip(0)
                    model.value.bias.data += 1
        pair.train(1)
    other = {name: tensor.cos() for name, tensor in pair.twin.state_dict().items()}
    with so.gathered(pair.model):
        pair.each(lambda model: model.load_state_dict(other))
        pair.assert_alike()
        assert type(copy.deepcopy(pair.model.head.bias)) is nn.Parameter
    pair.train(1)


def editing_quantized_weights():
    model = so.quantize_linears(Model(), include=["layers.0", "layers.2"])
    engine, values = sharded(model), torch.linspace(-1, 1, 35)
    engine.backward(plain_loss(engine, tokens(0, rank())))
    engine.step()
    model.layers[0].weight.data = values.view(7, 5)
    with so.gathered(model), torch.no_grad():
        model.layers[2].weight.copy_(values.view(5, 7))
    engine.backward(plain_loss(engine, tokens(1, rank())))
    engine.step()
    with so.gathered(model):
        for layer in (model.layers[0], model.layers[2]):  # A step and the codes' rounding away.
            torch.testing.assert_close(layer.weight.flatten(), values, rtol=0, atol=0.03)


def moving_the_model():
    pair = Pair()
    pair.each(lambda model: model.layers[0].weight.register_hook(torch.neg))
    for _ in range(2):
        pair.engine.to(pair.engine.device)
        pair.model.float().layers.to(torch.float32)
        pair.train(1)
    pair.each(lambda model: model.half().float())
    pair.train(1)


def compiling():
    pair = Pair()
    compiled = torch.compile(pair.model, backend="aot_eager")
    pair.train(
        2, lambda model, batch: plain_loss(compiled if model is pair.model else model, batch)
    )


def misusing_gathered():
    pair = Pair()
    pair.train(1)
    model = pair.model
    with pytest.raises(KeyError), so.gathered(model):
        model.head.bias.data.zero_()
        raise KeyError
    for wrong, message in (
        (set(model.parameters()), "a set"),
        (model.named_parameters(), "not a tuple"),
    ):
        with pytest.raises((TypeError, ValueError), match=message), so.gathered(wrong):
            pass
    pair.train()


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "scenario",
    [
        gradient_hooks,
        rebinding_data,
        edits_win_over_masters,
        evaluating_first,
        calling_parts_of_the_model,
        weights_in_the_loss,
        gradient_penalty,
        using_a_weight_outside_its_layer,
        saving,
        gathering,
        editing_quantized_weights,
        misusing_gathered,
        moving_the_model,
        pytest.param(compiling, marks=pytest.mark.slow),
    ],
)
def test_habit(ranks, size, scenario):
    ranks(size, scenario)
