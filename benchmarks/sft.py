"""An epoch of LoRA on short conversations: `train`'s defaults beside TRL's `SFTTrainer`."""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.common import default_device, describe_machine, print_table
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.parallel import Grid
from sharded_optim.cli.preparing import prepare
from sharded_optim.cli.report import PhaseClock
from sharded_optim.cli.trainer import Trainer

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
HELD_OUT, MOST_CHARACTERS = 32, 320

Chat = list[dict[str, str]]


class Result(NamedTuple):
    rate: float
    loss: float  # Held out, after the epoch.
    seconds: float  # Of the steps alone.
    cpu_seconds: float


def short_chats(path: Path) -> list[Chat]:
    """The file's short Alpaca records, as conversations."""
    pairs = [
        (f"{record['instruction']}\n{record['input']}".strip(), record["output"])
        for record in json.loads(path.read_text("utf-8"))
    ]
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in dict(pairs).items()
        if len(question + answer) <= MOST_CHARACTERS
    ]


@torch.no_grad()
def held_out_loss(model: Any, chats: list[Chat]) -> float:
    """The mean over the answers' tokens, by Transformers' own loss."""
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(MODEL), 0.0, 0
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(prompt), -100)
        targets = tokens.shape[1] - len(prompt)
        inputs = {"input_ids": tokens.to(model.device), "labels": labels.to(model.device)}
        total, count = total + model.eval()(**inputs).loss.item() * targets, count + targets
    return total / count


def run_trl(chats: list[Chat], held_out: list[Chat], rate: float) -> Result:
    """Its defaults, less those that are slow on a CPU: bf16 and checkpointing."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            learning_rate=rate,
            assistant_only_loss=True,
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            MODEL,
            arguments,
            train_dataset=datasets.Dataset.from_list([{"messages": chat} for chat in chats]),
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        )
        start, cpu_start = time.perf_counter(), time.process_time()
        trainer.train()
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Result(rate, held_out_loss(trainer.model, held_out), *seconds)


def run_ours(chats: list[Chat], held_out: list[Chat]) -> Result:
    """--eval-data only keeps it from holding out a part of what TRL trains on."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["train", f"--model={MODEL}", f"--lora-rank={RANK}", f"--output={folder}"]
        for flag, part in (("data", chats), ("eval-data", held_out)):
            path = Path(folder, f"{flag}.json")
            path.write_text(json.dumps([{"messages": chat} for chat in part]))
            words.append(f"--{flag}={path}")
        flags, device = build_parser().parse_args(words), default_device()
        job = prepare(flags, 1, device)
    trainer = Trainer(job, flags, device, PhaseClock(device), Grid(0, 1, 1))
    start, cpu_start = time.perf_counter(), time.process_time()
    for _ in range(flags.steps):
        trainer.step()
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Result(flags.defaults["lr"], held_out_loss(job.model, held_out), *seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="such as LLaMA-Factory's data/alpaca_en_demo.json")
    parser.add_argument("--chats", type=int, default=200, help="to train on")
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-4, 1e-3, 3e-3], help="TRL's")
    own = parser.parse_args()
    found = short_chats(own.file)
    held_out, chats = found[:HELD_OUT], found[HELD_OUT : HELD_OUT + own.chats]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = sum(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats)
    before = held_out_loss(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), held_out
    )
    results = [("train", run_ours(chats, held_out))]
    results += [("SFTTrainer", run_trl(chats, held_out, rate)) for rate in own.rates]
    rows = [
        [name, f"{rate:g}", f"{loss:.4f}", *(f"{tokens / each:.0f}" for each in seconds)]
        for name, (rate, loss, *seconds) in results
    ]
    print(describe_machine(default_device()))
    title = f"{len(chats)} conversations, {tokens:,} tokens, from a held-out loss of {before:.4f}"
    print_table(title, ["trainer", "rate", "loss", "tokens a second", "a CPU second"], rows)


if __name__ == "__main__":
    main()
