"""The peak memory of a whole `train` run, on texts of several sizes that are not yet tokenized."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.common import describe_machine, print_table
from sharded_optim.cli.data.examples import reference_manual


def write_model(folder: Path, tokenizer_name: str) -> None:
    """It is as small as can be, so that its memory does not hide the data's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)


def measure(folder: Path, megabytes: int) -> list[object]:
    text, path = reference_manual().encode(), folder / "text.txt"
    with path.open("wb") as file:
        file.writelines([text] * round(megabytes * 1e6 / len(text)))
    flags = [f"--model={folder}/model", f"--data={path}", f"--output={folder}/run-{megabytes}"]
    flags += ["--steps=30"]
    flags += ["--batch-size=1", "--seq-len=32", "--eval-sequences=4"]  # Logits would hide it too.
    start = time.perf_counter()
    report = subprocess.check_output(
        [sys.executable, "-m", "sharded_optim", "train", *flags],
        env={**os.environ, "HF_ASSETS_CACHE": str(folder / f"cache-{megabytes}")},
        text=True,
    )
    (peak,) = re.findall(r"host ([\d.]+) GB", report)
    return [megabytes, peak, f"{time.perf_counter() - start:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "model"), flags.tokenizer)
        rows = [measure(Path(name), size) for size in flags.megabytes]
    print_table(describe_machine(torch.device("cpu")), ["text, MB", "peak, GB", "seconds"], rows)


if __name__ == "__main__":
    main()
