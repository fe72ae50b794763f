"""The `deepspeed` command. Other hosts are this one, behind an ssh that only starts a shell."""

import signal
import sys
from unittest import mock

import psutil
import pytest

from sharded_optim.integrations.deepspeed import stand_in
from sharded_optim.integrations.deepspeed.stand_in import hosts, launcher
from tests.launching import ROOT, finish, stand_ins, start

HOSTFILE = "\ufeff# Ours.\r\na slots=2\r\n\r\nb slots=3  # New.\r\nc slots=2\r\n"
# As under the real one, the remote command gets neither this environment nor our signals.
SSH = 'exec 3<&0; host=$1; shift\n[ "$1" = "hostname -I" ] && echo 127.0.0.1 && exit\n'
SSH += 'env -i HOST=$host CUDA_VISIBLE_DEVICES= PATH=/usr/bin:/bin setsid sh -c "$1" <&3 & wait $!'
RANK = """
trap 'echo "stopped $RANK"; exit 5' USR1
place="$HOST $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_SIZE"
echo "$$|$place $MASTER_ADDR $NOTE $(command -v deepspeed) $*"
for _ in {1..1000}; do [ -e "fail$RANK" ] && exit 9; sleep 0.05; done
"""
LAUNCHER = stand_in.PATH / "bin/deepspeed"


def slots_for(folder, flags, text=HOSTFILE):
    (folder / "hosts").write_text(text)
    parsed = launcher._parser().parse_args(["-H", str(folder / "hosts"), *flags.split(), "x.py"])
    return {host: "".join(held) for host, held in hosts.chosen_slots(parsed).items()}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"a": "01", "b": "012", "c": "01"}),
        ("--num_nodes 2 --num_gpus 1", {"a": "0", "b": "0"}),
        ("--include c@b:0,2", {"b": "02", "c": "01"}),
        ("--exclude a@b:1", {"b": "02", "c": "01"}),
    ],
)
def test_flags_choose_hosts_and_devices(tmp_path, flags, expected):
    assert slots_for(tmp_path, flags) == expected


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("", "a slots=1\na slots=2", "line 2: expected a new host"),
        ("", "-oOption slots=1", "line 1"),
        ("-H absent", HOSTFILE, "no host file absent"),
        ("--include a:2", HOSTFILE, "not among the hosts and devices, which are a:0,1@b"),
        ("--num_gpus 3", HOSTFILE, "a has 2"),
        ("--num_nodes 4", HOSTFILE, "too few hosts"),
        ("--num_nodes 1 --exclude a", HOSTFILE, "or else --num_nodes"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, text, message):
    with pytest.raises(ValueError, match=message):
        slots_for(tmp_path, flags, text)


@pytest.mark.parametrize(("flags", "expected"), [("--num_gpus 2", "45"), ("-i localhost:7", "7")])
def test_only_visible_gpus_are_taken(monkeypatch, flags, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    with mock.patch("torch.cuda.is_available", return_value=True):
        slots = hosts.chosen_slots(launcher._parser().parse_args([*flags.split(), "x.py"]))
    assert slots == {"localhost": list(expected)}


def launch(folder, *flags):
    """Returns the job once its 3 ranks run, with their processes and what they have printed."""
    path = stand_ins(folder, ssh=SSH, rank=RANK)
    (folder / "hosts").write_text("a slots=1\nb slots=2\n")
    (folder / ".deepspeed_env").write_text("NOTE='$(x)'\n")
    env = {"SHARDED_OPTIM_PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "HOME": str(folder)}
    job = start([LAUNCHER, *flags, "--no_python", "./rank", "it's; $1"], folder, PATH=path, **env)
    pids, lines = zip(*(job.stdout.readline().strip().split("|") for _ in range(3)), strict=True)
    return job, [psutil.Process(int(pid)) for pid in pids], sorted(lines)


def test_a_failed_rank_ends_the_others_and_gives_its_status(tmp_path):
    job, ranks, _ = launch(tmp_path, "--num_gpus=3")
    (tmp_path / "fail1").touch()
    finish(job, 9)
    assert not any(rank.is_running() for rank in ranks)


def test_ranks_on_other_hosts_get_their_places_words_and_signals(tmp_path):
    job, _, lines = launch(tmp_path, "--hostfile", "hosts")
    assert lines == [
        f"{place} 127.0.0.1 $(x) {LAUNCHER} --local_rank={place[-3]} it's; $1"
        for place in ("a 0/3 0/1", "b 1/3 0/2", "b 2/3 1/2")
    ]
    job.send_signal(signal.SIGUSR1)
    assert "stopped" in finish(job, 5)[0]


def test_ranks_on_other_hosts_end_with_a_killed_launcher(tmp_path):
    job, ranks, _ = launch(tmp_path, "--hostfile", "hosts", "--master_addr=127.0.0.1")
    job.kill()
    assert psutil.wait_procs(ranks, timeout=30)[1] == []
    finish(job, -signal.SIGKILL)
