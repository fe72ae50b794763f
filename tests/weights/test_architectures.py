"""A tiny model of each architecture trains at stage 3 as it does at stage 2."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig

import sharded_optim as so
from sharded_optim.weights import is_divided
from tests.training import rank

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the batches are on the CPU")

WORDS, IMAGE = 37, 36
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
TWO_STACKS = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
for stack in ("encoder", "decoder"):
    TWO_STACKS |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 24}
    TWO_STACKS[f"{stack}_layerdrop"] = 0.4


def text():
    tokens = torch.randint(3, IMAGE, (2, 8))
    return {"input_ids": tokens, "labels": tokens.clone()}


def images():
    return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}


def text_with_images_on_rank_0():
    batch = text()
    if rank() == 0:
        batch["input_ids"][:, :4], batch["labels"][:, :4] = IMAGE, -100
        batch["pixel_values"] = images()["pixel_values"]
    return batch


def captions():
    tokens, pixels = text()["input_ids"], images()["pixel_values"]
    return {"input_ids": tokens, "pixel_values": pixels, "return_loss": True}


def sound():
    return {"input_values": torch.randn(2, 400), "labels": text()["labels"][:, :3]}


def spectra():
    return {"input_features": torch.randn(2, 4, 16), "labels": text()["labels"]}


# By model type: the task's class, the config and the batches.
ARCHITECTURES = {
    "llama": ("ForCausalLM", GROUPED, text),
    "gpt2": ("ForCausalLM", TEXT, text),
    "gpt_neox": ("ForCausalLM", TEXT, text),
    "opt": (
        "ForCausalLM",
        TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8, "layerdrop": 0.4},
        text,
    ),
    "bloom": ("ForCausalLM", TEXT, text),
    "falcon": ("ForCausalLM", TEXT, text),
    "phi3": ("ForCausalLM", GROUPED, text),
    "gemma2": ("ForCausalLM", GROUPED, text),
    "qwen3": ("ForCausalLM", GROUPED, text),
    "mamba": ("ForCausalLM", TEXT | {"state_size": 4}, text),
    "mixtral": ("ForCausalLM", GROUPED | {"output_router_logits": True}, text),
    "qwen3_moe": ("ForCausalLM", GROUPED | ROUTED | {"num_experts": 16}, text),
    "gpt_oss": ("ForCausalLM", GROUPED | {"num_local_experts": 8}, text),
    "bert": ("ForMaskedLM", TEXT, text),
    "deberta-v2": ("ForMaskedLM", TEXT | {"relative_attention": True}, text),
    "t5": ("ForSeq2SeqLM", TEXT | {"d_kv": 8, "d_ff": 24, "decoder_start_token_id": 0}, text),
    "bart": ("ForSeq2SeqLM", TWO_STACKS, text),
    "vit": ("ForImageClassification", VISION, images),
    "clip": ("", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8}, captions),
    "llava": (
        "ForImageTextToText",
        {
            "text_config": GROUPED | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE,
        },
        text_with_images_on_rank_0,
    ),
    "wav2vec2": (
        "ForCTC",
        TEXT
        | {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (4, 4), "layerdrop": 0.4}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        sound,
    ),
    "whisper": (
        "ForSpeechSeq2Seq",
        TWO_STACKS | {"num_mel_bins": 4, "max_source_positions": 8},
        spectra,
    ),
}


def trained(name, sharding, recomputes):
    """Returns the weights before and after, and the losses."""
    task, settings, draw_batch = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **settings)
    model = getattr(transformers, f"AutoModel{task}").from_config(config).train()
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    start = {key: param.detach().clone() for key, param in model.named_parameters()}
    optimizer = so.SGD(model.parameters(), 0.1, momentum=0.9, max_grad_norm=1, sharding=sharding)
    torch.manual_seed(rank()), np.random.seed(rank())  # Ranks drop other layers.
    losses = []
    for _ in range(3):
        (loss := model(**draw_batch()).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if sharding.stage == 3:
        assert all(is_divided(p) and p.shard.whole is None for p in model.parameters())
    return start, {key: p.detach().clone() for key, p in model.named_parameters()}, losses


def compare(name, recomputes):
    start, expected, their_losses = trained(name, so.Sharding(2), recomputes)
    # It divides even vectors, and fetches a few tensors at a time.
    sharding = so.Sharding(3, whole_below=0, prefetch_mb=0.005)
    _, found, losses = trained(name, sharding, recomputes)
    assert losses == pytest.approx(their_losses, rel=1e-6)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)
    assert sum(not torch.equal(found[key], start[key]) for key in start) > len(start) / 2


QUICK = ("mixtral", True), ("llava", False), ("wav2vec2", True), ("t5", False)


@pytest.mark.parametrize(
    ("name", "recomputes"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in product(ARCHITECTURES, (False, True))
    ],
)
def test_stage_3_equals_stage_2(ranks, name, recomputes):
    ranks(2, compare, name, recomputes)
