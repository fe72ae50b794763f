"""Training through the scripts in launch/, and the files that deploy them."""

import base64
import os
import re
import shlex
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import yaml
from torch.distributed import run as torchrun

import sharded_optim as so
from sharded_optim import cores, gpus
from sharded_optim.bootstrap import detect_launcher, slurm_environment
from sharded_optim.cli.flags import build_parser
from tests.cli.test_cli import SHORT, assert_trained_like_one_process, metrics, train_on_these_ranks
from tests.launching import ROOT, braked, finish, free_port, stand_ins, start, wait_for_step

LAUNCH = ROOT / "launch"
TRAIN = ["sharded-optim", "train", *SHORT, "--output", "the run"]
LONGER = ["--steps", "30", "--save-every", "0"]

# Starts two tasks with Slurm's variables, and like srun exits with the highest status.
SRUN = """
while [[ $1 == --* ]]; do shift; done
for task in 0 1; do
  SLURM_PROCID=$task SLURM_LOCALID=$task setsid "$@" &
  tasks+=($!)
  echo $! >>tasks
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
# Signals the tasks, each of which leads a session, with all that they started.
SCANCEL = """
echo "$*" >>cancelled
while (($(wc -l <tasks) < 2)); do sleep 0.1; done
for task in $(<tasks); do
  [[ $task == "$PPID" ]] || kill -s "${1#--signal=}" -- "-$task"
done
kill -s "${1#--signal=}" -- "-$PPID"
"""
# Prints the threads of a rank with the mask START:STOP, which may be wider than this machine.
COUNT_THREADS = """
import sys
import sharded_optim as so
from sharded_optim import cores
cores._mask_of = lambda pid: set(range(*map(int, sys.argv[1].split(":"))))
cores._quota = lambda: None
so.init_distributed()
print(cores.kernel_threads())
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


def slurm(folder, state="RUNNING"):
    """The environment of a batch script, with stand-ins for Slurm's commands."""
    path = stand_ins(folder, srun=SRUN, scontrol=SCONTROL, scancel=SCANCEL)
    return srun_task(0, STATE=state, PATH=path)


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


def test_an_mpi_rank_that_raises_ends_its_peers(tmp_path):
    script = (
        "import os, time, sharded_optim as so; so.init_distributed(); "
        "assert os.environ['RANK'] == '0', 'a crash'; time.sleep(60); open('survived', 'w')"
    )
    job = start([LAUNCH / "mpirun.sh", "python", "-c", script], tmp_path, RANKS="2")
    assert "AssertionError: a crash" in job.communicate(timeout=400)[1]
    assert job.returncode != 0 and not (tmp_path / "survived").exists()


def forwarded_by_name(version, folder, **env):
    mpiexec = f'if [[ $1 == --version ]]; then echo "{version}"; else echo "$*"; fi'
    path = stand_ins(folder, mpiexec=mpiexec)
    line, _ = finish(start([LAUNCH / "mpirun.sh", "true"], RANKS="2", PATH=path, **env))
    return set(re.findall(r"-x (\S+)", line))


@pytest.mark.parametrize("version", ["mpiexec (Open MPI) 5.0.7", "mpiexec (OpenRTE) 4.1.4"])
def test_open_mpi_is_told_to_forward_the_environment(version, tmp_path):
    shared = dict.fromkeys(["NCCL_DEBUG", "LD_LIBRARY_PATH", "HF_HOME", "OWN_SETTING"], "a b")
    local = dict.fromkeys(["HOSTNAME", "SSH_AUTH_SOCK", "SLURM_NODEID"], "0")
    names = forwarded_by_name(version, tmp_path, **shared, **local)
    assert names >= {*shared, "PATH", "CUDA_VISIBLE_DEVICES"} and not names & local.keys()
    assert "CUDA_VISIBLE_DEVICES" not in forwarded_by_name(version, tmp_path, SLURM_JOB_ID="77")
    assert not forwarded_by_name(version, tmp_path, OMPI_MCA_mca_base_env_list="PATH")


def test_mpich_is_not_given_open_mpis_flag(tmp_path):
    assert not forwarded_by_name("HYDRA build details:", tmp_path)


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
    env = slurm(tmp_path)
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
    ("status", "state"), [(143, "RUNNING"), (0, "RUNNING"), (143, "COMPLETING")]
)
def test_only_a_stopped_slurm_job_that_was_not_cancelled_is_requeued(status, state, tmp_path):
    command = [LAUNCH / "slurm.sbatch", "sh", "-c", f"exit {status}"]
    finish(start(command, tmp_path, **slurm(tmp_path, state)), status)
    assert (tmp_path / "requests").exists() == ((status, state) == (143, "RUNNING"))


@pytest.mark.parametrize(("crash", "status"), [("exit 1", 1), ("kill -KILL $$", 137)])
def test_a_crashed_slurm_task_ends_its_peers_and_the_job(crash, status, tmp_path):
    script = f"if [ $SLURM_PROCID = 1 ]; then {crash}; fi; sleep 20; touch survived"
    job = start([LAUNCH / "slurm.sbatch", "sh", "-c", script], tmp_path, **slurm(tmp_path))
    assert re.search(f"task 1 on .* failed with status {status}", finish(job, code=137)[1])
    assert (tmp_path / "cancelled").read_text() == "--signal=KILL 77.0\n"
    assert not (tmp_path / "survived").exists() and not (tmp_path / "requests").exists()


@pytest.mark.parametrize("status", [0, 143])
@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_slurm_task_gets_its_signal_and_may_save_after_its_peers_exit(name, status, tmp_path):
    save = f"[ $SLURM_PROCID = 1 ] || sleep 1; touch saved$SLURM_PROCID; exit {status}"
    script = f"trap '{save}' {name}; touch up$SLURM_PROCID; for i in $(seq 200); do sleep 0.1; done"
    job = start([LAUNCH / "slurm.sbatch", "sh", "-c", script], tmp_path, **slurm(tmp_path))
    while len(list(tmp_path.glob("up?"))) < 2:
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.02)
    for task in (tmp_path / "tasks").read_text().split():
        os.kill(int(task), signal.Signals[f"SIG{name}"])
    finish(job, status)
    assert len(list(tmp_path.glob("saved?"))) == 2 and not (tmp_path / "cancelled").exists()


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


def kubernetes_pod():
    _, job = yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())
    return job["spec"]["template"]["spec"]


def test_the_kubernetes_job_asks_for_rdma_and_needs_its_gpus():
    (container,) = kubernetes_pod()["containers"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])
    assert {"name": "NPROC", "value": "gpu"} in container["env"]


def test_the_kubernetes_job_may_lock_memory_and_is_not_root():
    """setpriv stands in for the container runtime, and `env` for tini."""
    status = dict(re.findall(r"(\w+):\s*(.*)", Path("/proc/self/status").read_text()))
    setgid, setuid, setpcap, ipc_lock = (1 << bit for bit in (6, 7, 8, 14))
    if ~int(status["CapEff"], 16) & (setgid | setuid | setpcap | ipc_lock):
        pytest.skip("this user may not hand out capabilities")
    pod = kubernetes_pod()
    (container,) = pod["containers"]
    context = pod["securityContext"] | container["securityContext"]
    added = "".join(f",+{name.lower()}" for name in context["capabilities"]["add"])
    runtime = ["setpriv", f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}"]
    runtime += ["--clear-groups", "--no-new-privs", f"--bounding-set=-all{added}"]
    command = ["env" if word == "tini" else word for word in container["command"]]
    found, _ = finish(start([*runtime, *command, "cat", "/proc/self/status"], "/", PATH=os.defpath))
    assert "Uid:\t1000\t1000\t1000" in found and f"CapEff:\t{ipc_lock:016x}" in found


def test_the_cuda_image_has_the_verbs_libraries_and_gkes_driver_path():
    stage = (ROOT / "docker/Dockerfile").read_text().split(" AS cuda\n")[1]
    packages = re.search(r"apt-get install (.*)", stage)[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages)
    assert re.search(r"(?m)^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", stage)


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


@pytest.mark.parametrize(("masks", "threads"), [("0:8 8:16", 8), ("0:8 0:8", 4)])
@pytest.mark.sampled(1, at_most=1)
def test_only_cores_that_slurms_tasks_share_are_divided(masks, threads):
    port = str(free_port())
    tasks = [
        start([sys.executable, "-c", COUNT_THREADS, mask], **srun_task(task, MASTER_PORT=port))
        for task, mask in enumerate(masks.split())
    ]
    assert [int(finish(task)[0]) for task in tasks] == [threads, threads]


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets the masks of 4 ranks' launcher and of this rank, with cgroup files in `tmp_path`."""

    def bind(launcher, own):
        monkeypatch.setattr(cores, "_mask_of", lambda pid: set(launcher if pid else own))

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(cores, "_host_masks", [])
    cores._share.cache_clear()
    yield bind
    cores._share.cache_clear()


@pytest.mark.parametrize(
    ("masks", "share"),
    [
        ([range(8), range(8, 16), range(16, 24), range(24, 32)], 8),
        ([range(16), range(16), range(16, 32), range(16, 32)], 8),
        ([range(9), range(9), range(9), range(9, 32)], 3),
        ([range(8), range(4, 12), range(12, 16), range(16, 20)], 6),
        ([range(8)] * 4, 2),
        ([range(2)] * 4, 1),
        ([range(8)] * 8, 2),  # Two hosts with one name.
    ],
)
def test_a_core_is_divided_among_the_ranks_that_may_use_it(host, masks, share):
    host(range(32), masks[0])
    cores._host_masks[:] = map(set, masks)
    assert cores.kernel_threads() == share


def test_masks_on_other_hosts_do_not_count(host, monkeypatch):
    host(range(32), range(8))
    names = iter(["one", "another"])
    monkeypatch.setattr(cores.socket, "gethostname", lambda: next(names))
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: cores.compare_masks(store, rank, 2), range(2)))
    assert cores.cores_per_rank() == 8


@pytest.mark.parametrize(
    ("launcher", "own", "allocated", "share"),
    [(32, 32, None, 8), (32, 8, None, 8), (32, 16, None, 8), (8, 8, None, 2), (32, 8, 8, 2)],
)
def test_without_init_distributed_the_launchers_cores_are_divided(
    host, launcher, own, allocated, share, monkeypatch
):
    host(range(launcher), range(own))
    if allocated:
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(allocated))
    assert cores.kernel_threads() == share


@pytest.mark.parametrize(
    ("files", "share"),
    [
        ({"cpu.max": "1200000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "1200000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_bound_ranks_still_share_their_containers_quota(host, files, share, tmp_path):
    host(range(32), range(8))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.cores_per_rank() == share


@pytest.mark.parametrize(
    ("setting", "sign"),
    [
        ("SLURM_STEP_GPUS=0", "SLURM_STEP_GPUS=0"),
        ("SLURM_GPUS_ON_NODE=8", "SLURM_GPUS_ON_NODE=8"),
        ("CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=0"),
        ("ROCR_VISIBLE_DEVICES=0,1", "ROCR_VISIBLE_DEVICES=0,1"),
        ("NVIDIA_VISIBLE_DEVICES=GPU-fe12", "NVIDIA_VISIBLE_DEVICES=GPU-fe12"),
        ("KUBERNETES_SERVICE_HOST=api dev/nvidia3", "/dev/nvidia3"),
        ("NVIDIA_VISIBLE_DEVICES=all .dockerenv dev/nvidia0", "/dev/nvidia0"),
        ("run/.containerenv dev/kfd", "/dev/kfd"),
        ("CROSS_RANK=0 CUDA_VISIBLE_DEVICES=0,1 dev/nvidia0", "CUDA_VISIBLE_DEVICES=0,1"),
        ("CROSS_RANK=0 CUDA_VISIBLE_DEVICES=0,1 SLURM_STEP_GPUS=0,1", "SLURM_STEP_GPUS=0,1"),
        ("CROSS_RANK=0 CUDA_VISIBLE_DEVICES=0,1", None),
        ("", None),
        ("dev/nvidia0", None),
        ("SLURM_GPUS_ON_NODE=0", None),
        ("NVIDIA_VISIBLE_DEVICES=all .dockerenv", None),
        ("NVIDIA_VISIBLE_DEVICES=none .dockerenv dev/nvidiactl", None),
        ("CUDA_VISIBLE_DEVICES= SLURM_GPUS_ON_NODE=8 .dockerenv dev/nvidia0", None),
        ("CUDA_VISIBLE_DEVICES=-1 SLURM_STEP_GPUS=0", None),
        ("CUDA_VISIBLE_DEVICES=NoDevFiles", None),
        ("HIP_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES=0", None),
    ],
)
def test_a_job_raises_if_it_was_given_gpus_and_sees_none(setting, sign, tmp_path, monkeypatch):
    """A setting lists the variables and the files that are there."""
    words = setting.split()
    for name in (word for word in words if "=" not in word):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    env = dict(word.split("=") for word in words if "=" in word)
    with mock.patch.dict(os.environ, env, clear=True):
        if sign is None:
            assert so.init_distributed().type == "cpu"
        else:
            with pytest.raises(RuntimeError, match=f"given GPUs \\({sign}"):
                so.init_distributed()
