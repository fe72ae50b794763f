"""Whole steps of `Offload(params=True)` beside DeepSpeed's ZeRO-3 offload, or FSDP2's.

Each candidate has a fresh process, so that the host memory it adds is its own.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import socket
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import sharded_optim as so
from benchmarks.common import (
    Llama,
    default_device,
    is_installed,
    memory_mib,
    print_table,
    reset_peak_memory,
    time_in_turn,
)

Step = Callable[[Tensor], None]
_SEQ_LEN = 2048


def be_the_only_rank() -> None:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(holder.getsockname()[1]))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")


def _plain_step(model: Any, optimizer: Any, clip: Callable[[], object] = int) -> Step:
    def step(tokens: Tensor) -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        clip()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _ours(precision: so.Precision, model: Any) -> Step:
    so.prepare(model, so.Sharding(stage=3), so.Offload(params=True))
    return _plain_step(model, so.AdamW(model.parameters(), max_grad_norm=1.0, precision=precision))


def _zero_3(model: Any) -> Step:
    import deepspeed

    be_the_only_rank()
    has_gpu = torch.cuda.is_available()  # A rehearsal does not wait for its kernel to compile.
    on_host = {"device": "cpu", "pin_memory": has_gpu}
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": not has_gpu}},
        "zero_force_ds_cpu_optimizer": has_gpu,
        "zero_optimization": {"stage": 3, "offload_optimizer": on_host, "offload_param": on_host},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(tokens: Tensor) -> None:
        engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()

    return step


def _fsdp2(model: Any) -> Step:
    """Its masters are the fp32 weights, and their norm is summed on the host."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    has_gpu = torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    policies: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(pin_memory=has_gpu),
    }
    for module in (*model.float().model.layers, model):
        fully_shard(module, **policies)
    params = list(model.parameters())
    clip = partial(torch.nn.utils.clip_grad_norm_, params, 1.0)
    return _plain_step(model, torch.optim.AdamW(params, fused=True), clip)


def _measure(make: Callable[[Any], Step], llama: Llama, tokens: int, rounds: int) -> list[float]:
    """Returns the seconds of a step, and the peak MiB on the device and on the host."""
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=llama.vocabulary,
        hidden_size=llama.dim,
        intermediate_size=llama.hidden,
        num_hidden_layers=llama.layers,
        num_attention_heads=llama.heads,
        num_key_value_heads=llama.kv_heads,
        tie_word_embeddings=llama.is_tied,
    )
    device, length = default_device(), min(tokens, _SEQ_LEN)
    batch = torch.randint(llama.vocabulary, (tokens // length, length), device=device)
    build = partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.bfloat16)
    # Imports and CUDA's libraries are not to be counted.
    importlib.import_module("deepspeed" if make is _zero_3 else "torch.distributed.fsdp")
    with torch.device("meta"):
        build()
    torch.ones(8, 8, dtype=torch.bfloat16, device=device).matrix_power(2)
    before = reset_peak_memory()
    step = make(build().train())
    # Each step's time includes what is left of the update before it.
    (times,) = time_in_turn({"step": partial(step, batch)}, rounds, device).values()
    on_device = torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0
    if dist.is_initialized():
        dist.destroy_process_group()
    return [statistics.median(times) / 1e3, on_device, memory_mib("VmHWM") - before]


def compare(llama: Llama, tokens: int, rounds: int) -> None:
    candidates: dict[str, Callable[[Any], Step]] = {
        "ours": partial(_ours, so.Precision()),
        "ours, int8 moments and remainder8": partial(
            _ours, so.Precision("int8", "int8", "remainder8")
        ),
    }
    if is_installed("deepspeed"):
        candidates["DeepSpeed ZeRO-3 offload"] = _zero_3
    else:
        candidates["FSDP2 CPU offload"] = _fsdp2
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        measure = partial(_measure, llama=llama, tokens=tokens, rounds=rounds)
        results = dict(zip(candidates, pool.map(measure, candidates.values()), strict=True))
    their_seconds, _, their_host = list(results.values())[-1]
    rows = []
    for name, (seconds, on_device, on_host) in results.items():
        speed = f"{seconds:.2f}", f"{their_seconds / seconds:.2f}"
        sizes = f"{on_device:.0f}", f"{on_host:.0f}", f"{on_host / their_host:.2f}"
        rows.append([name, *speed, *sizes])
    print_table(
        f"Streamed weights, {tokens:,} tokens a step, with a clip. The targets are 1.2 times "
        "DeepSpeed's speed, and with int8 a third of its host memory",
        ["", "s", "speed over the last", "device MiB", "host MiB", "host over the last"],
        rows,
    )
