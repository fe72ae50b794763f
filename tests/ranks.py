"""Ranks that start once and are sent test functions."""

import faulthandler
import gc
import io
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

TIMEOUT, MOST_THREADS = 120, 100

# Ranks are forked from one process that has done the slow imports. Some of those start CUDA, which
# no fork survives.
PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
PROCESSES.set_forkserver_preload(
    [
        "hypothesis.strategies",
        "pytest",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "transformers.models.llama.modeling_llama",
        "sharded_optim.cli.train",
    ]
)


def _dumps(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def _serve(rank, world, backend, folder, pipe):
    gc.freeze()  # Or each collection would walk all that was imported.
    torch.set_num_threads(1)
    if backend == "nccl":
        if world > torch.cuda.device_count():
            # NCCL lets ranks share a card if it takes them for separate hosts.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_MAX_NCHANNELS="2")
            os.environ.update(NCCL_NVLS_ENABLE="0", NCCL_MNNVL_ENABLE="0", NCCL_RAS_ENABLE="0")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=TIMEOUT), world_size=world, rank=rank
    )
    linear = torch.nn.functional.linear
    while request := pipe.recv_bytes():
        function, args = _loads(request)
        faulthandler.dump_traceback_later(0.9 * TIMEOUT)  # Shows where a rank hangs.
        try:
            pipe.send_bytes(_dumps((None, function(*args))))
        except BaseException:
            pipe.send_bytes(_dumps((f"rank {rank}:\n{traceback.format_exc()}", None)))
        faulthandler.cancel_dump_traceback_later()
        torch.nn.functional.linear = linear  # DeepSpeed's stage 3 replaces it for good.
        gc.collect()
        gc.freeze()  # What is left was imported or cached by that test.
    dist.destroy_process_group()


class RankPool:
    def __init__(self, world, backend, folder):
        self.pipes, self.processes, self.is_usable = [], [], True
        for rank in range(world):
            ours, theirs = PROCESSES.Pipe()
            arguments = rank, world, backend, folder, theirs
            self.processes.append(PROCESSES.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *args):
        """Each rank's result, in rank order."""
        self.is_usable = False
        for pipe in self.pipes:
            pipe.send_bytes(_dumps((function, args)))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, TIMEOUT)
            error = None if ready else f"{len(waiting)} ranks hang"
            for pipe in ready:
                failure, results[pipe] = _loads(pipe.recv_bytes())
                error = error or failure
            if error:
                self.close()
                pytest.fail(error, pytrace=False)
        self.is_usable = True
        return [results[pipe] for pipe in self.pipes]

    def is_worn(self):
        """Tests leave groups behind, and each one's thread wakes a hundred times a second."""
        return len(os.listdir(f"/proc/{self.processes[0].pid}/task")) > MOST_THREADS

    def close(self):
        for pipe in self.pipes if self.is_usable else []:
            pipe.send_bytes(b"")
        for process in self.processes:
            process.join(10 if self.is_usable else 0)
            process.kill()
        self.is_usable = False
