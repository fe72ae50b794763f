"""Writes the fixtures that hold later releases to the one that is first on the path.

torchrun --nproc-per-node 2 -m tests.released.record tests/fixtures/release-NAME  # The runs.
python -m tests.released.record tests/fixtures/release-NAME  # The interface.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import sharded_optim as so
from tests.released import interface, runs


def record(run, folder):
    model = run.model()
    opt = run.optimizer(model)
    runs.train(model, opt, range(runs.SAVED_AFTER))
    so.save(folder / "checkpoint", model, opt, extra={"step": runs.SAVED_AFTER})
    torch.save(opt.state_dict(), folder / f"shard-{dist.get_rank()}.pt")
    save_on_first_rank(model.state_dict(), folder / "model.pt")
    if run.scheme:
        save_on_first_rank(model, folder / "pickled.pt")
    save_on_first_rank(runs.snapshot(model, opt), folder / "saved.pt")
    runs.train(model, opt, range(runs.SAVED_AFTER, runs.LAST_STEP))
    save_on_first_rank(runs.snapshot(model, opt), folder / "last.pt")


def save_on_first_rank(value, path):
    if dist.get_rank() == 0:
        torch.save(value, path)


def record_runs(target):
    so.init_distributed()
    for run in runs.RUNS:
        record(run, target / run.name)
    is_first = dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()
    if is_first:
        shutil.make_archive(target, "xztar", target)
        shutil.rmtree(target)


def record_interface(target):
    described = {**interface.signatures(), **interface.flags()}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(described.items()))
    target.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    (record_runs if "RANK" in os.environ else record_interface)(Path(sys.argv[1]))
