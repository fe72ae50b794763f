"""The tiny Llama and its data. Nothing here is sharded_optim's, so the oracle may use it."""

from unittest import mock

import tokenizers
import torch
import transformers

from tests.front_ends.scenarios import BATCH, EPS, STEPS_IN_AN_EPOCH, WEIGHT_DECAY

WORDS, LENGTH = 37, 12
SEQUENCES = torch.randint(
    WORDS - 1, (STEPS_IN_AN_EPOCH * BATCH, LENGTH), generator=torch.Generator().manual_seed(1)
)
SEQUENCES[-1, -1] = WORDS - 1  # The end token, which `train` puts after a text.


def without_deepspeed():
    """Accelerate would import DeepSpeed to unwrap or save a model, which takes seconds a rank."""
    return mock.patch("accelerate.utils.other.is_deepspeed_available", bool)


@without_deepspeed()
def write_model(folder):
    """Saves the model, with a tokenizer that reads each number as that token."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=56,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.1,
        use_cache=False,
        bos_token_id=None,
        eos_token_id=WORDS - 1,
    )
    # With values that bf16 can hold, masters start alike whether they precede the cast or not.
    transformers.LlamaForCausalLM(config).bfloat16().float().save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    end = tokenizers.AddedToken(str(WORDS - 1), single_word=True, special=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end)
    tokenizer.save_pretrained(folder)


def read_model(folder, scenario, **keywords):
    """Returns the model with the scenario's part frozen, or with its adapter."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords)
    for name, param in model.named_parameters():
        param.requires_grad_(not any(part in name for part in scenario.frozen))
    if scenario.adapter_rank:
        import peft  # It is slow to import.

        torch.manual_seed(0)
        rank = scenario.adapter_rank
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    return model.train()


def decay_groups(params):
    trained = [param for param in params if param.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def torch_adamw(params, scenario):
    return torch.optim.AdamW(decay_groups(params), scenario.rate, eps=EPS)
