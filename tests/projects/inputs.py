"""Writes the tiny model and the data for a project's runs. Each project's Transformers runs it."""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

folder = Path(sys.argv[1])
specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
vocabulary = {token: number for number, token in enumerate(letters + specials)}
tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>")
tokenizer.add_special_tokens({"additional_special_tokens": specials})
tokenizer.save_pretrained(folder / "model")

torch.manual_seed(0)
config = transformers.Qwen2Config(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    eos_token_id=tokenizer.eos_token_id,
)
transformers.Qwen2ForCausalLM(config).save_pretrained(folder / "model")

chance, rows = random.Random(0), []
for _ in range(32):  # Answers are equally long, so that all ways to average a loss agree.
    a, b = chance.randrange(10, 50), chance.randrange(10, 50)
    rows.append({"query": f"{a}+{b}?", "response": f"It is {a + b}.", "wrong": f"Maybe {a}."})
(folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
sft = {"file_name": "data.jsonl", "columns": {"prompt": "query", "query": None}}
pairs = {"chosen": "response", "rejected": "wrong"}
described = {
    "sft": sft | {"columns": sft["columns"] | {"response": "response"}},
    "dpo": sft | {"columns": sft["columns"] | pairs, "ranking": True},
}
(folder / "dataset_info.json").write_text(json.dumps(described))
