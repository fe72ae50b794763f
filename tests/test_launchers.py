import sys

import pytest
import torch
from launching import BIN, finish, free_port, start

import sharded_optim as so
from sharded_optim.bootstrap import detect_launcher, slurm_environment

SCRIPT = """
import os, torch, torch.distributed as dist, sharded_optim as so
device = so.init_distributed()
assert so.init_distributed() == device
param = torch.nn.Parameter(torch.zeros(1024, device=device))
opt = so.AdamW([param])
(param.sum() * dist.get_rank()).backward()
opt.step()
facts = dist.get_rank(), os.environ["LOCAL_RANK"], opt.grad_norm.item(), opt.state_bytes()
os.write(1, (" ".join(map(str, facts)) + "\\n").encode())
dist.destroy_process_group()
"""
EXPECTED = ["0 0 16.0 4096", "1 1 16.0 4096"]


def srun_task(task, **others):
    return {
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": str(task),
        "SLURM_LOCALID": str(task),
        "SLURM_NODEID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_STEP_NODELIST": "localhost",
        **others,
    }


def test_alone():
    assert so.init_distributed().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert not torch.distributed.is_initialized()


def test_under_mpirun():
    out, _ = finish(start([BIN / "mpiexec", "-n", 2, sys.executable, "-c", SCRIPT]))
    assert sorted(out.splitlines()) == EXPECTED


def test_under_mpirun_without_mpi4py(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RuntimeError, match="'mpi' extra"):
        so.init_distributed()


def test_with_the_variables_of_srun():
    port = str(free_port())
    command = [sys.executable, "-c", SCRIPT]
    tasks = [start(command, **srun_task(task, MASTER_PORT=port)) for task in range(2)]
    assert [finish(task)[0].strip() for task in tasks] == EXPECTED


@pytest.mark.parametrize(
    ("env", "launcher"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),
        (srun_task(1, PMI_SIZE="2"), "srun"),
        (srun_task(1, RANK="3", WORLD_SIZE="8"), "torchrun"),
        (srun_task(1, PMI_SIZE="8", MPI_LOCALRANKID="0"), "mpirun"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "mpirun"),
    ],
)
def test_the_innermost_launcher_wins(env, launcher):
    assert detect_launcher(env) == launcher


def test_slurm_lists_are_expanded():
    nodes = {"SLURM_STEP_NODELIST": "rack[1-2]-gpu[07,09-12],login", "SLURM_NODEID": "2"}
    env = slurm_environment(srun_task(1, SLURM_STEP_TASKS_PER_NODE="8(x2),4,1", **nodes))
    assert (env["MASTER_ADDR"], env["LOCAL_WORLD_SIZE"]) == ("rack1-gpu07", "4")
