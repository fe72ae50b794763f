"""Writes the fixtures that hold later releases to the one that is first on the path.

Run it from a folder that has `tests` and that release's `configs`, with COMMIT as its name:

torchrun --nproc-per-node 2 -m tests.released.record COMMIT FOLDER runs layouts train
python -m tests.released.record COMMIT FOLDER interface
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import sharded_optim as so
from tests.released import runs

FIRST_STEPS, LATER_STEPS = range(runs.SAVED_AFTER), range(runs.SAVED_AFTER, runs.LAST_STEP)
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_on_first_rank(value, path):
    if dist.get_rank() == 0:
        torch.save(value, path)


def record_runs(release, target):
    for run in runs.RUNS[release]:
        model, folder = run.model(), target / run.name
        opt = run.optimizer(model)
        runs.train(model, opt, FIRST_STEPS)
        so.save(folder / "checkpoint", model, opt, extra={"step": runs.SAVED_AFTER})
        torch.save(opt.state_dict(), folder / f"shard-{dist.get_rank()}.pt")
        save_on_first_rank(model.state_dict(), folder / "model.pt")
        if run.scheme:
            save_on_first_rank(model, folder / "pickled.pt")
        save_on_first_rank(runs.snapshot(model, opt), folder / "saved.pt")
        runs.train(model, opt, LATER_STEPS)
        save_on_first_rank(runs.snapshot(model, opt), folder / "last.pt")


def record_layouts(release, target):
    from tests.released.layouts import LAYOUTS

    for name, build in LAYOUTS.items():
        layout, folder = build(), target / name
        layout.train(FIRST_STEPS)
        layout.save(folder / "checkpoint")
        if layout.optimizers:
            shards = [each.state_dict() for each in (layout.model, *layout.optimizers)]
            torch.save(shards, folder / f"shards-{dist.get_rank()}.pt")
        saved = layout.weights()
        layout.train(LATER_STEPS)
        torch.save([saved, layout.weights()], folder / f"weights-{dist.get_rank()}.pt")


def record_train(release, target):
    """Of each run it keeps the metrics, and the checkpoint from halfway."""
    from tests.released import commands

    if dist.get_rank() == 0:
        write_inputs(target)
    dist.barrier()
    for name, flags in commands.COMMANDS[release].items():
        commands.train(target, name, *flags)
        if dist.get_rank() == 0:
            shutil.rmtree(target / name / "checkpoints/step-00000006")
            for path in (target / name).iterdir():
                if path.is_file() and path.name != "metrics.jsonl":
                    path.unlink()


def write_inputs(target):
    source = Path(__file__).parents[1] / "fixtures/train-first-release"
    shutil.copytree(source / "model", target / "model")
    shutil.copytree("configs", target / "configs")
    shutil.copy(source / "code.jsonl", target)
    (target / "model/chat_template.jinja").write_text(_TEMPLATE)
    with (target / "chat.jsonl").open("w") as file:
        for n in range(10):
            turns = ("user", f"{n} squared?"), ("assistant", f"It is {n * n}.")
            messages = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps({"messages": messages}), file=file)


def record_interface(path):
    from tests.released import interface

    described = {**interface.signatures(), **interface.flags()}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(described.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(release, folder, *parts):
    if parts == ("interface",):
        return record_interface(Path(folder, f"release-{release}.json"))
    so.init_distributed()
    recorders = {"runs": record_runs, "layouts": record_layouts, "train": record_train}
    for part in parts:
        target = Path(folder, f"{'release' if part == 'runs' else part}-{release}").absolute()
        recorders[part](release, target)
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.make_archive(target, "xztar", target)
            shutil.rmtree(target)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
