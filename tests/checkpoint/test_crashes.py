"""No checkpoint is lost and no bad one accepted, whatever happens to processes and files."""

import contextlib
import copy
import gc
import io
import json
import os
import random
import resource
import shutil
import signal
import time
import zlib
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.cli.main import main
from sharded_optim.cli.trainer import Trainer
from tests.cli.test_cli import SHORT, metrics, train_on_these_ranks
from tests.launching import BIN, braked, finish, start, wait_for_step
from tests.ranks import PROCESSES, RankPool
from tests.state.test_state_dict import build, train
from tests.training import assert_same_bits, flat, rank

FORMATS = torch.bfloat16, so.Precision("int8", "int8", "remainder8")


def fingerprint(model, opt):
    state = [t for entry in opt.state_dict()["state"].values() for _, t in sorted(entry.items())]
    return zlib.crc32(flat([*model.parameters(), *state]).numpy())


def save_until_killed(own_rank, store, folder, pipe, dies_at_second_commit):
    """Tells of each state before it is saved, and of each save once it has returned."""
    gc.freeze()
    torch.set_num_threads(1)
    pipe.send("ready"), pipe.recv()  # The short timeout must not cover the other rank's imports.
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=10), 2, own_rank)
    model, opt = build(*FORMATS, stage=2)
    step = so.load(folder, model, opt) if folder.exists() else 0
    pipe.send(("loaded", step, fingerprint(model, opt)))
    with contextlib.suppress(RuntimeError):  # The other rank is dead.
        while True:
            train(model, opt, [step := step + 1])
            pipe.send(("saving", step, fingerprint(model, opt)))
            started = time.perf_counter()
            if pending := so.save(folder, model, opt, step, background=step % 3 == 0):
                pending.result()
            pipe.send(("saved", step, time.perf_counter() - started))
            if dies_at_second_commit:  # Only rank 0 commits, once all data files are written.
                manifest.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)


@pytest.mark.parametrize(
    ("kills", "fewest_cut_short"),
    [(10, 1), pytest.param(200, 2, marks=[pytest.mark.slow, pytest.mark.timeout(3000)])],
)
def test_kills_at_random_moments_of_saving(kills, fewest_cut_short, tmp_path):
    """A few random kills may all miss the writing, so the first one is aimed at its end."""
    choose = random.Random(0)
    states, acknowledged, cut_short = {}, 0, 0
    for attempt in range(kills + 1):
        pipes = [PROCESSES.Pipe() for _ in range(2)]
        where = tmp_path / f"store-{attempt}", tmp_path / "saved"
        is_aimed = attempt == 0
        workers = [
            PROCESSES.Process(
                target=save_until_killed, args=(r, *where, pipes[r][1], is_aimed), daemon=True
            )
            for r in range(2)
        ]
        for worker, (_, theirs) in zip(workers, pipes, strict=True):
            worker.start(), theirs.close()
        assert [pipe.recv() for pipe, _ in pipes] == ["ready"] * 2
        for pipe, _ in pipes:
            pipe.send("go")
        first = [[pipe.recv() for _ in range(4)] for pipe, _ in pipes]
        if not is_aimed:
            time.sleep(choose.uniform(0, first[0][2][2]))
            choose.choice(workers).kill()
        assert acknowledged <= first[0][0][1] == first[1][0][1] <= acknowledged + 1
        for own_rank, (worker, (pipe, _)) in enumerate(zip(workers, pipes, strict=True)):
            worker.join(70)  # gloo tries five times to connect a new group.
            assert worker.exitcode is not None, "the survivor hangs"
            messages = first[own_rank]
            with contextlib.suppress(EOFError):
                while True:
                    messages.append(pipe.recv())
            for kind, step, value in messages:
                if kind == "saved":
                    acknowledged = max(acknowledged, step)
                else:
                    assert states.setdefault((own_rank, step), value) == value
        cut_short += len(list(where[1].iterdir())) > 3
        assert len(list(where[1].iterdir())) <= 6, "files pile up"
    print(f"{cut_short} of {kills + 1} kills left the files of an unfinished save")
    assert cut_short >= fewest_cut_short


def a_disk_that_fills(folder):
    model, opt = build(*FORMATS)
    train(model, opt, [0])
    so.save(folder, model, opt, "good", background=True).result()
    files = {path: path.read_bytes() for path in folder.iterdir()}
    smallest = min(len(data) for path, data in files.items() if path.suffix == ".data")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    train(model, opt, [1])
    for number, room in enumerate(range(0, smallest, smallest // 8)):
        dist.barrier()
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (room if rank() == number % 2 else limits[0], limits[1])
        )
        try:
            with pytest.raises(OSError, match=r"File too large.*\.data"):
                so.save(folder, model, opt, "bad", background=number % 3 == 0).result()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        assert {path: path.read_bytes() for path in folder.iterdir()} == files
    dist.barrier()
    draft = folder / "manifest.json.draft"
    if rank() == 0:
        draft.symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        so.save(folder, model, opt, "bad")
    assert so.load(folder, model, opt) == "good"
    assert set(folder.iterdir()) == set(files)


def test_a_disk_that_fills(ranks, tmp_path):
    ranks(2, a_disk_that_fills, tmp_path)


def each_file_damaged(folder):
    model, opt = build(*FORMATS)
    train(model, opt, [0])
    so.save(folder, model, opt)
    train(model, opt, [1])
    before, choose = copy.deepcopy((model.state_dict(), opt.state_dict())), random.Random(0)
    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        places = [0, len(data) - 1, *(choose.randrange(len(data)) for _ in range(8))]
        flipped = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
        for damaged in [None, data + b" ", *(data[:at] for at in places), *flipped, data]:
            dist.barrier()
            if rank() == 0:
                path.unlink() if damaged is None else path.write_bytes(damaged)
            dist.barrier()
            if damaged is not data:
                with pytest.raises((ValueError, FileNotFoundError), match=path.name):
                    so.load(folder, model, opt)
    assert_same_bits((model.state_dict(), opt.state_dict()), before)


def test_each_file_cut_short_altered_and_removed(ranks, tmp_path):
    ranks(2, each_file_damaged, tmp_path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_forged_checkpoint_runs_no_code_and_reads_no_other_file(tmp_path):
    model, opt = build()
    so.save(tmp_path, model, opt)
    content = {k: v for k, v in manifest.read(tmp_path).items() if k != "sha256"}
    torch.save(Payload(tmp_path / "ran"), file := io.BytesIO())
    name, data = "000000000000-9.data", file.getvalue()
    (tmp_path / name).write_bytes(data)
    listed = {"bytes": len(data), "crc32": zlib.crc32(data)}
    forgeries = {
        "only code could restore": {
            "files": content["files"] | {name: listed},
            "objects": content["objects"] | {"extra/0": [name, 0, len(data)]},
        },
        "no name of a data file": {"files": content["files"] | {f"../{name}": listed}},
        "format version 99.*upgrade": {"version": 99},
    }
    for message, changes in forgeries.items():
        manifest.commit(tmp_path, content | changes)
        with pytest.raises(ValueError, match=message):
            so.load(tmp_path, model, opt)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def model_with_dropout(tmp_path_factory):
    from sharded_optim.cli import models

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    model, tokenizer = models.load(models.TINY, torch.float32)
    model.config.attention_dropout = 0.1
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


def results(folder):
    rows = [{**row, "tokens_per_s": None} for row in metrics(folder)]
    return rows, (folder / "model.safetensors").read_bytes()


def start_and_signal(command, folder, step, worker, number):
    with braked(folder, step) as env:
        job = start(command, **env)
        wait_for_step(job, folder, step)
        workers = [p for p in psutil.Process(job.pid).children() if "train" in p.cmdline()]
        workers[worker].send_signal(number)
    return job


def train_until_a_sigterm(flags, step):
    take_step = Trainer.step

    def step_and_signal(trainer):
        if rank() == 1 and trainer.steps_done + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return take_step(trainer)

    with mock.patch.object(Trainer, "step", step_and_signal):
        train_on_these_ranks(flags, status=128 + signal.SIGTERM)


def test_a_sigterm_to_one_rank_saves_and_the_run_resumes(ranks, model_with_dropout, tmp_path):
    straight, broken = (
        ["--model", str(model_with_dropout), "--output", str(tmp_path / name)] for name in "ab"
    )
    ranks(2, train_on_these_ranks, straight)
    ranks(2, train_until_a_sigterm, broken, 3)
    assert len(metrics(tmp_path / "b")) == 3
    ranks(2, train_on_these_ranks, broken)
    assert results(tmp_path / "b") == results(tmp_path / "a")


@pytest.mark.slow
def test_a_job_outlives_a_sigterm_and_a_killed_worker(ranks, model_with_dropout, tmp_path):
    command = [
        BIN / "sharded-optim",
        "train",
        *SHORT,
        "--model",
        model_with_dropout,
        "--nproc",
        "2",
    ]
    command += ["--steps", "40", "--save-every", "7", "--timeout", "60", "--output"]
    ranks(
        2,
        train_on_these_ranks,
        [*map(str, command[2:]), str(tmp_path / "straight"), "--nproc=1"],
        [],
    )

    folder = tmp_path / "broken"
    job = start_and_signal([*command, folder], folder, 3, 1, signal.SIGTERM)
    assert "stopped and saved" in finish(job, code=143)[0]
    stopped, restarting = len(metrics(folder)), [*command, folder, "--max-restarts", "1"]
    report, _ = finish(start_and_signal(restarting, folder, stopped + 16, 0, signal.SIGKILL))
    resumed = [int(line.split()[-1]) for line in report.splitlines() if line.startswith("resuming")]
    assert resumed[0] == stopped and resumed[1] > stopped and resumed[1] % 7 == 0
    assert results(folder) == results(tmp_path / "straight")
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == [
        "step-00000035",
        "step-00000040",
    ]


def test_resuming_passes_over_damage_and_refuses_another_run(tmp_path, capsys):
    command = ["train", *SHORT, "--dtype", "fp16", "--save-every", "3", "--output", str(tmp_path)]
    assert main(command) == 0
    expected = results(tmp_path)
    older, newest = sorted((tmp_path / "checkpoints").iterdir())
    state = json.dumps(manifest.read(newest)["state"])
    next(newest.glob("*.data")).write_bytes(b"")
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert "resuming after step 6" in out and "Trying the checkpoint before" in err
    assert results(tmp_path) == expected and json.dumps(manifest.read(newest)["state"]) == state
    for flags, message in (
        ("--lr 0.1", "another --lr"),
        ("--optimizer lamb", "not of lamb"),
        ("--steps 5", "past"),
    ):
        assert main([*command, *flags.split()]) == 2
        assert message in capsys.readouterr().err
    for folder in (older, newest):
        (folder / "manifest.json").write_text("{}")
    assert main(command) == 2
    assert "cannot resume" in capsys.readouterr().err and results(tmp_path) == expected


def test_other_weights_are_refused_and_pruning_spares_the_users_files(
    model_with_dropout, tmp_path, capsys
):
    checkpoints, archive = tmp_path / "run/checkpoints", tmp_path / "archive"
    command = [
        "train",
        *SHORT,
        "--save-every",
        "1",
        "--keep",
        "1",
        "--output",
        str(tmp_path / "run"),
    ]
    assert main([*command, "--steps", "1", "--model", str(model_with_dropout)]) == 0
    (checkpoints / "step-00000001").rename(archive)
    (checkpoints / "step-00000001").symlink_to(archive)
    (checkpoints / "step-0").mkdir()
    (checkpoints / "step-0/model.pt").touch()
    assert (
        main([*command, "--steps", "3", "--model", str(model_with_dropout), "--dtype", "bf16"]) == 0
    )
    left = sorted(path.name for path in checkpoints.iterdir())
    assert left == ["step-0", "step-00000001", "step-00000003"] and manifest.read(archive)
    trained = shutil.copytree(tmp_path / "run", tmp_path / "trained")
    assert main([*command, "--model", str(trained)]) == 2
    assert "another --model" in capsys.readouterr().err


def a_peer_that_stops_answering():
    build()  # Its groups are left for reuse, and must not lend their long timeout.
    gc.collect()
    dist.barrier()  # The short timeout must not cover the other rank's imports.
    group = dist.new_group(timeout=timedelta(seconds=3))
    model, opt = build(group=group)
    if rank() == 0:
        # By its time, since gloo's words depend on which pending collective notices first.
        started = time.monotonic()
        with pytest.raises(RuntimeError):
            train(model, opt, [0])
        assert 2.9 < time.monotonic() - started < 60
    dist.barrier()


def a_peer_that_drops_out_of_a_step():
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    weight = torch.nn.Parameter(torch.ones(512))
    opt = so.AdamW([weight], sharding=so.Sharding(2, group=group))
    (777 * weight).sum().backward()
    if rank() == 0:
        with pytest.raises(RuntimeError):
            opt.step()
    else:
        failure = mock.patch("sharded_optim.engine.stepper._update", side_effect=OSError)
        with failure, pytest.raises(OSError):
            opt.step()
        with pytest.raises(RuntimeError):
            (777 * weight).sum().backward()
    assert weight.max() <= 1
    dist.barrier()


@pytest.mark.parametrize("peer", [a_peer_that_stops_answering, a_peer_that_drops_out_of_a_step])
def test_a_silent_peer_is_an_error_within_the_timeout(tmp_path, peer):
    pool = RankPool(2, "gloo", tmp_path)  # Of its own, since a timeout spoils the groups.
    try:
        pool.run(peer)
    finally:
        pool.is_usable = False
        pool.close()
