"""A small language model, and what Transformers, Accelerate and Lightning expect of a rank."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import transformers

from tests.training import device, flat, rank, world


@contextmanager
def as_if_launched():
    from accelerate.state import AcceleratorState, GradientState

    env = {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": str(device().type == "cpu")}
    if torch.distributed.is_initialized():
        env |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank()))
        env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world()))

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()  # A state that another test has left would say that there is one process.
    with mock.patch.dict(os.environ, env):
        try:
            yield
        finally:
            reset()


def language_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=37,
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.1,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def with_adapters():
    import peft

    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model(), config)


def sequences(count, padded=True):
    """If `padded`, batches differ in the number of tokens that count."""
    tokens = torch.randint(37, (count, 12), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    for number, row in enumerate(labels if padded else ()):
        row[: number % 5] = -100
    return [{"input_ids": t, "labels": wanted} for t, wanted in zip(tokens, labels, strict=True)]


def weights(model):
    params = (p.to(device()) for p in model.parameters())
    return flat(p.full_tensor() if hasattr(p, "device_mesh") else p for p in params).cpu()


def error_of(mine, theirs, start):
    """As a share of the distance moved."""
    return ((mine - theirs).norm() / (theirs - start).norm()).item()
