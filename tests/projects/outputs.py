"""Opens models as their users would, and writes their logits as JSON: outputs.py TARGET MODEL..."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def logits_of(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model(torch.arange(0, 250, 10)[None]).logits.flatten().tolist()


target, *folders = sys.argv[1:]
Path(target).write_text(json.dumps(list(map(logits_of, folders))))
