"""Training through the scripts in launch/, and the files that deploy them."""

import base64
import os
import re
import shlex
import signal
import sys

import psutil
import pytest
import torch
import yaml
from launching import ROOT, braked, finish, free_port, stand_ins, start, wait_for_step
from test_cli import SHORT, assert_trained_like_one_process, metrics, train_on_these_ranks
from torch.distributed import run as torchrun

import sharded_optim as so
from sharded_optim.bootstrap import detect_launcher, slurm_environment
from sharded_optim.cli.flags import build_parser

LAUNCH = ROOT / "launch"
TRAIN = ["sharded-optim", "train", *SHORT, "--output", "the run"]
LONGER = ["--steps", "30", "--save-every", "0"]

# Starts two tasks with Slurm's variables, and like srun exits with the highest status.
SRUN = """
while [[ $1 == --* ]]; do shift; done
for task in 0 1; do
  SLURM_PROCID=$task SLURM_LOCALID=$task "$@" &
  tasks+=($!)
done
highest=0
for task in "${tasks[@]}"; do
  wait "$task"
  highest=$(($? > highest ? $? : highest))
done
exit $highest
"""
SCONTROL = """
if [[ $1 == show ]]; then echo "JobId=$3 JobState=$STATE Reason=None"; else echo "$*" >>requests; fi
"""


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


def start_nodes(command, folder, **env):
    env |= {"NPROC": "1", "NODE_ADDR": "127.0.0.1", "RDZV_ENDPOINT": f"127.0.0.1:{free_port()}"}
    command = [LAUNCH / "torchrun-elastic.sh", *command]
    return [start(command, folder, NODE_INDEX=index, **env) for index in "01"]


def test_alone():
    assert so.init_distributed().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert not torch.distributed.is_initialized()


@pytest.mark.slow  # The default run has --nproc, which starts torchrun in the same way.
def test_torchrun_on_one_node(tmp_path):
    command = [LAUNCH / "torchrun.sh", *TRAIN, "--stage", "1", "--master", "auto"]
    report, _ = finish(start(command, tmp_path, NPROC="2"))
    assert_trained_like_one_process(tmp_path / "the run", report)


def test_two_torchrun_agents_as_two_nodes(tmp_path):
    nodes = start_nodes(TRAIN, tmp_path, NODES="2", MAX_RESTARTS="0")
    report = "".join(finish(node)[0] for node in nodes)
    assert_trained_like_one_process(tmp_path / "the run", report)


@pytest.mark.slow
def test_an_elastic_job_goes_on_when_a_node_leaves(tmp_path):
    with braked(tmp_path / "the run", 2) as env:
        staying, leaving = start_nodes(
            [*TRAIN, *LONGER], tmp_path, NODES="1:2", RDZV_CONF="last_call_timeout=10", **env
        )
        wait_for_step(leaving, tmp_path / "the run", 2)
        leaving.terminate()
        report = finish(leaving, code=1)[0]
    report += finish(staying)[0]
    assert "1 cpu rank(s)" in report and "resuming after step" in report
    assert_trained_like_one_process(tmp_path / "the run", report, *LONGER)


def test_mpiexec(tmp_path):
    report, _ = finish(start([LAUNCH / "mpirun.sh", *TRAIN], tmp_path, RANKS="2"))
    assert_trained_like_one_process(tmp_path / "the run", report)


def test_under_mpirun_without_mpi4py(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RuntimeError, match="'mpi' extra"):
        so.init_distributed()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would give each rank a GPU")
def test_deepspeeds_launcher(tmp_path):
    slots = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()
    command = [sys.executable, "-m", "deepspeed.launcher.launch", f"--world_info={slots}"]
    command += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    report, _ = finish(start([*command, "--module", "sharded_optim", *TRAIN[1:]], tmp_path))
    assert "--local_rank=1" in report
    assert_trained_like_one_process(tmp_path / "the run", report)


@pytest.mark.parametrize(
    "line", ["--local_rank=1 train --steps 3", "train --local-rank 1 --steps 3"]
)
def test_a_launcher_may_pass_the_local_rank(line):
    assert build_parser().parse_args(line.split()).steps == 3


@pytest.mark.slow
def test_a_pre_empted_slurm_job_saves_is_requeued_and_resumes(ranks, tmp_path):
    env = srun_task(0, STATE="RUNNING", PATH=stand_ins(tmp_path, srun=SRUN, scontrol=SCONTROL))
    command = [LAUNCH / "slurm.sbatch", *TRAIN, *LONGER]
    with braked(tmp_path / "the run", 2) as brake:
        job = start(command, tmp_path, MASTER_PORT=str(free_port()), **env, **brake)
        wait_for_step(job, tmp_path / "the run", 2)
        (srun,) = psutil.Process(job.pid).children()
        for process in (job, *srun.children()):
            process.send_signal(signal.SIGTERM)
    assert "stopped and saved" in finish(job, code=143)[0]
    assert (tmp_path / "requests").read_text() == "requeue 77\n"
    stopped = metrics(tmp_path / "the run")

    report = ranks(2, train_on_these_ranks, [*LONGER, "--output", str(tmp_path / "the run")])[0]
    assert f"resuming after step {len(stopped)}\n" in report
    assert_trained_like_one_process(tmp_path / "the run", report, *LONGER)


@pytest.mark.parametrize(
    ("status", "state"), [(143, "RUNNING"), (0, "RUNNING"), (1, "RUNNING"), (143, "COMPLETING")]
)
def test_only_a_stopped_slurm_job_that_was_not_cancelled_is_requeued(status, state, tmp_path):
    env = srun_task(0, STATE=state, PATH=stand_ins(tmp_path, srun=SRUN, scontrol=SCONTROL))
    finish(start([LAUNCH / "slurm.sbatch", "sh", "-c", f"exit {status}"], tmp_path, **env), status)
    assert (tmp_path / "requests").exists() == ((status, state) == (143, "RUNNING"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torchrun.sh", "give the command"),
        ("slurm.sbatch", "give the command"),
        ("torchrun-elastic.sh true", "NODES: set it"),
        ("mpirun.sh true", "RANKS: set it"),
    ],
)
def test_a_script_says_what_is_missing(line, message):
    script, *command = line.split()
    assert message in finish(start([LAUNCH / script, *command]), code=1)[1]


def what_torchrun_is_given(command, env, folder):
    """torchrun's settings, once both it and `train` have accepted their flags."""
    path = stand_ins(folder, torchrun='printf "%q " "$@"') + f"{os.pathsep}{LAUNCH}"
    flags = torchrun.parse_args(shlex.split(finish(start(command, PATH=path, **env))[0]))
    assert flags.training_script == "sharded-optim"
    assert build_parser().parse_args(flags.training_script_args).output.parts[0] == "runs"
    return flags


def test_torchrun_leaves_the_command_its_flags(tmp_path):
    command = ["torchrun.sh", "sharded-optim", "train", "--master", "fp32", "--output=runs/a b"]
    flags = what_torchrun_is_given(command, {"NPROC": "3"}, tmp_path)
    assert (flags.nproc_per_node, flags.training_script_args) == ("3", command[2:])


def test_the_compose_file_describes_one_job(tmp_path):
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    for service in services.values():
        flags = what_torchrun_is_given(service["command"], service["environment"], tmp_path)
        is_host = flags.rdzv_endpoint.startswith(f"{service['hostname']}:")
        assert (int(flags.nnodes), flags.rdzv_conf) == (len(services), f"is_host={is_host:d}")


def test_the_kubernetes_file_describes_one_job(tmp_path):
    service, job = yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    (container,), (port,) = pod["containers"], service["spec"]["ports"]
    env = {entry["name"]: entry.get("value", "0") for entry in container["env"]}
    flags = what_torchrun_is_given(container["args"], env, tmp_path)
    assert int(flags.nnodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert flags.rdzv_endpoint == f"{name}-0.{pod['subdomain']}:{port['port']}"
    assert service["metadata"]["name"] == pod["subdomain"]
    assert service["spec"]["selector"] == {"job-name": name}


def test_what_the_dockerfile_copies_is_there():
    """hadolint does not look."""
    admitted = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    sources = " ".join(re.findall(r"(?m)^COPY (.*) \S+$", (ROOT / "docker/Dockerfile").read_text()))
    assert "sharded_optim" in sources.split()
    for source in sources.split():
        assert (ROOT / source).exists() and source.startswith(tuple(admitted)), source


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
