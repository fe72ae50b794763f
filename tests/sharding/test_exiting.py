"""Ranks outlast a last save on rank 0, and never keep each other from exiting."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.examples import ROOT

# The ranks are forked from one process, to import torch only once. Each then ends as a script does.
SCRIPT = """
import os, signal, sys, time, torch, torch._dynamo, torch.distributed as dist, sharded_optim as so
folder, ending = sys.argv[1:]
children = []
for rank in range(3):
    if not (child := os.fork()):
        break
    children.append(child)
else:
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
    sys.exit()

def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    weight = torch.nn.Parameter(torch.zeros(1500))
    opt = so.SGD([weight], lr=1, momentum=0.9)
    (weight * torch.arange(1500)).sum().backward()
    opt.step()
    dist.barrier()
    if rank == 2 and "killed" in ending:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2 and "raises" in ending:
        raise KeyError
    if rank == 2 and "exits" in ending:
        sys.exit(7)
    if "barrier" in ending:
        dist.barrier()
    if "waits" in ending:
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    if rank == 0 and "one more pass" in ending:
        try:
            weight.sum().backward()
        except RuntimeError as error:
            assert "is exiting" in str(error)
    if "destroyed" in ending:
        dist.destroy_process_group()
    if rank == 0 and "save" in ending:
        time.sleep(1)
        torch.save(opt.state_dict(), f"{folder}/optimizer.pt")

main()
"""


def run(folder, ending):
    command = [sys.executable, "-c", SCRIPT, folder, ending]
    pipe = subprocess.PIPE
    job = subprocess.Popen(command, cwd=ROOT, stdout=pipe, stderr=pipe, text=True, process_group=0)
    try:
        output, errors = job.communicate(timeout=120)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise
    return output.splitlines()[-1], errors


@pytest.mark.parametrize(
    "ending",
    [pytest.param("save", marks=pytest.mark.slow), "destroyed, save", "one more pass, save"],
)
def test_rank_0_saves_after_the_others_have_finished(tmp_path, ending):
    statuses, errors = run(tmp_path, ending)
    assert statuses == "[0, 0, 0]", errors
    saved = torch.load(tmp_path / "optimizer.pt")["state"][0]["momentum_buffer"]
    assert torch.equal(saved, torch.arange(1500.0))


@pytest.mark.parametrize(
    ("ending", "expected", "message"),
    [
        ("killed", "[0, 0, -9]", ""),
        ("raises, save", "[1, 0, 1]", "cannot be had whole, since rank 2 has ended"),
        pytest.param("exits, barrier", "[1, 1, 7]", "", marks=pytest.mark.slow),
        ("exits, waits", "[1, 1, 7]", ""),
    ],
)
def test_a_rank_that_fails_keeps_no_other_from_exiting(tmp_path, ending, expected, message):
    statuses, errors = run(tmp_path, ending)
    assert statuses == expected and message in errors, errors
