"""The loss in chunks, against each model's own."""

from collections import Counter
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import sharded_optim as so
from sharded_optim.cli import loss
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.preparing import prepare
from tests.cli.test_cli import metrics, one_process, train_on_these_ranks

VOCABULARY, CHUNK = 97, 5
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "chunk_tokens", lambda _: CHUNK)


class Watch(TorchDispatchMode):
    """Notes the most tokens for which one tensor has had logits."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.most = vocabulary, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "softmax" in func.__name__ and result.shape[-1] == self.vocabulary:
            self.most = max(self.most, result.numel() // self.vocabulary)
        return result


def build(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.3, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def inputs():
    tokens = torch.randint(1, VOCABULARY, (3, 11), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def compare(model):
    """Returns the most tokens that had logits at once."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    expected = model(**inputs(), use_cache=False).loss
    gradients = torch.autograd.grad(expected, list(trained.values()), materialize_grads=True)
    arrivals = Counter()
    for name, param in trained.items():
        param.register_hook(lambda _, name=name: arrivals.update([name]))
    with Watch() as watch:
        (found := loss.chunked_loss(model, **inputs())).backward()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)
    for param, gradient in zip(trained.values(), gradients, strict=True):
        torch.testing.assert_close(param.grad, gradient, rtol=1e-4, atol=2e-6)
    assert set(arrivals.values()) == {1}
    assert type(model(**inputs()).logits) is torch.Tensor
    return watch.most


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("phi", {}),  # Its head has a bias.
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_chunks_give_the_models_own_loss_and_each_weight_one_gradient(kind, options):
    assert compare(build(kind, **options)) == CHUNK


def test_a_head_may_have_an_adapter_or_be_quantized():
    lora = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    assert compare(peft.get_peft_model(build("llama"), lora)) == CHUNK
    model = build("llama")
    so.quantize_linears(model, "a8w8", include=["lm_head"])
    assert compare(model) == CHUNK


def mask_a_token(_, __, logits):
    logits[..., 0] = -1e4


@pytest.mark.parametrize(
    "use", [mask_a_token, lambda _, __, logits: logits * torch.linspace(0, 2, VOCABULARY)]
)
def test_other_uses_of_the_logits_get_them_whole(use):
    model = build("llama")
    model.lm_head.register_forward_hook(use)
    assert compare(model) == inputs()["labels"].numel()


def most_logits_of_a_run(flags):
    """Returns the most tokens that the head was run on at once."""
    linear, most = torch.nn.Linear.forward, 0

    def watched(layer, states):
        nonlocal most
        if layer.out_features == 257:
            most = max(most, states.shape[:-1].numel())
        return linear(layer, states)

    with (
        mock.patch.object(loss, "chunk_tokens", lambda _: 40),
        mock.patch.object(torch.nn.Linear, "forward", watched),
    ):
        train_on_these_ranks([*flags, "--steps=2", "--eval-sequences=4"])
    return most


@pytest.mark.parametrize("split", ["--stage=3", "--stage=3 --lora-rank=2", "--tensor-parallel=2"])
def test_a_split_run_trains_in_chunks_as_one_process_does_without(ranks, split, tmp_path):
    """The replicas have 3 and 2 sequences, and so differ in their number of chunks."""
    assert ranks(2, most_logits_of_a_run, [*split.split(), f"--output={tmp_path}"]) == [40, 40]
    with mock.patch.object(loss, "chunk_tokens", lambda _: 10**6):
        alone, _ = one_process("--steps=2", "--eval-sequences=4", *split.split()[1:])
    for key in ("loss", "grad_norm"):
        expected = [row[key] for row in alone]
        assert [row[key] for row in metrics(tmp_path)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("flags", "layers"), [([], 0), (["--offload=cpu"], 2)])
def test_a_run_that_offloads_keeps_its_layers_inputs_on_the_host(flags, layers, tmp_path):
    words = ["train", "--activation-checkpointing", "--dtype=fp32", f"--output={tmp_path}", *flags]
    with mock.patch.object(torch.cuda, "is_bf16_supported"):
        model = prepare(build_parser().parse_args(words), 1, torch.device("cuda")).model
    sent = []

    def send(tensor):
        sent.append(tensor.shape)
        return tensor

    def save_on_cpu(pin_memory, **_):
        assert pin_memory
        return torch.autograd.graph.saved_tensors_hooks(send, lambda tensor: tensor)

    with mock.patch.object(transformers.modeling_utils, "save_on_cpu", save_on_cpu):
        loss.chunked_loss(model.train(), **inputs()).backward()
    assert [shape for shape in sent if shape.numel()] == [(3, 11, 128)] * layers
