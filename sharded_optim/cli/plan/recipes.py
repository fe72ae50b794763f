"""The shell command and the Python that run a job under a set-up."""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import Any

from sharded_optim.cli import models
from sharded_optim.cli.plan.choices import PRECISIONS, Job, Strategy
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.options import DTYPES, Precision

_DIRECTORY = "offload"


def job_flags(job: Job) -> dict[str, Any]:
    """Returns the flags in which the jobs of one plan differ."""
    names = "optimizer", "lora_rank", "lora_moments", "quantize", "group_size"
    return {name: getattr(job, name) for name in names}


def as_words(flags: dict[str, Any]) -> str:
    words = []
    for name, value in flags.items():
        if value:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def command(job: Job, setup: Strategy) -> str:
    flags = {"model": job.model, "nproc": job.gpus > 1 and job.gpus, **job_flags(job)}
    flags |= {"batch_size": job.batch_size, "seq_len": job.seq_len}
    flags |= {"grad_accum": setup.grad_accum > 1 and setup.grad_accum}
    flags |= {"activation_checkpointing": setup.activation_checkpointing}
    offload = _offload(setup)
    flags |= {"dtype": job.dtype, "stage": str(setup.stage), **_precision(setup)}
    flags |= {"offload": offload.get("compute"), "offload_params": offload.get("params")}
    flags |= {"offload_dir": offload.get("directory")}
    return f"sharded-optim train {as_words(flags)}"


def python(job: Job, setup: Strategy) -> str:
    """A script that lacks only `batches`."""
    sequences = job.sequences_a_piece(setup.grad_accum)
    packages = ["peft", "torch", "transformers"] if job.lora_rank else ["torch", "transformers"]
    if _reads_own_part(job, setup) and not Path(job.model).is_dir():
        packages.insert(0, "huggingface_hub")
    lines = [
        f"# `batches` yields this rank's token ids, {sequences} x {job.seq_len} at a time.",
        f"import {', '.join(packages)}",
        "import sharded_optim as so",
        *(["from sharded_optim.cli import models"] if job.model == models.TINY else []),
        "from sharded_optim.cli.loss import chunked_loss",
        "device = so.init_distributed()",
        *_model_lines(job, setup),
        *_training_lines(job, setup),
    ]
    return "\n".join(lines)


def _reads_own_part(job: Job, setup: Strategy) -> bool:
    """Whether the model is built without values, since no rank may have room for all of them."""
    return setup.divides(job) and job.model != models.TINY


def _model_lines(job: Job, setup: Strategy) -> list[str]:
    name, dtype = json.dumps(job.model, ensure_ascii=False), f"dtype={DTYPES[job.dtype]}"
    load, files = "model = transformers.AutoModelForCausalLM.from_pretrained", ""
    if job.model == models.TINY:
        lines = [f"model, tokenizer = models.load({name}, {dtype})"]
    elif _reads_own_part(job, setup):
        folder = name if Path(job.model).is_dir() else f"huggingface_hub.snapshot_download({name})"
        options, files = f'{dtype}, device_map="meta", use_kernels=False', ", weights=folder"
        lines = [f"folder = {folder}", f"{load}(", f"    folder, {options}", ")"]
    else:
        lines = [f"{load}({name}, {dtype})"]
    if job.quantize:
        group = f", group_size={job.group_size}" if job.group_size else ""
        lines.append(f'so.quantize_linears(model, "{job.quantize}"{group}{files})')
    if rank := job.lora_rank:
        adapter = _keywords({"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"})
        lines.append(f'lora = peft.LoraConfig(task_type="CAUSAL_LM", {adapter})')
        lines.append("model = peft.get_peft_model(model, lora)")
    if setup.activation_checkpointing:
        offload = 'offload=device.type != "cpu"' if setup.offloads_layer_inputs else ""
        lines.append(f"model.{models.ENABLE_CHECKPOINTING}({offload})")
    return lines


def _training_lines(job: Job, setup: Strategy) -> list[str]:
    rule = RULES[job.optimizer]
    options = rule.keywords_for(**job.rule_options, max_grad_norm=1.0)
    arguments = ["model" if rule.takes_model else "model.named_parameters()", _keywords(options)]
    arguments.append("decay_filter=lambda name: model.get_parameter(name).ndim > 1")  # As `train`.
    arguments += _option_objects(precision=_precision(setup))
    placement = _option_objects(sharding={"stage": setup.stage}, offload=_offload(setup))
    if setup.stage == 3:  # The optimizer takes the model's.
        placement += ["weights=folder"] if _reads_own_part(job, setup) else []
        lines = [f"so.prepare(model.train(), {', '.join(placement)})"]
    else:
        lines, arguments = ["model.to(device).train()"], arguments + placement
    lines.append(f"optimizer = so.{rule.optimizer.__name__}(")
    lines += [*(f"    {argument}," for argument in arguments), ")"]

    loss, step = "loss", ["optimizer.step()", "optimizer.zero_grad()"]
    if job.dtype == "fp16":
        lines.append("scaler = so.GradScaler(device.type)")
        loss, step[:1] = "scaler.scale(loss)", ["scaler.step(optimizer)", "scaler.update()"]
    if (pieces := setup.grad_accum) == 1:
        return [*lines, *_loop("tokens in batches", f"{loss}.backward()", *step)]
    step = [f"if number % {pieces} == 0:", *(f"    {line}" for line in step)]
    header = "number, tokens in enumerate(batches, 1)"
    return [*lines, *_loop(header, f"({loss} / {pieces}).backward()", *step)]


def _option_objects(**objects: dict[str, Any]) -> list[str]:
    return [f"{name}=so.{name.title()}({_keywords(kw)})" for name, kw in objects.items() if kw]


def _loop(header: str, *after_loss: str) -> list[str]:
    body = [
        "tokens = tokens.to(device)",
        "loss = chunked_loss(model, input_ids=tokens, labels=tokens)",
        *after_loss,
    ]
    return [f"for {header}:", *(f"    {line}" for line in body)]


def _precision(setup: Strategy) -> dict[str, str]:
    chosen, default = vars(PRECISIONS[setup.precision]), vars(Precision())
    return {name: value for name, value in chosen.items() if value != default[name]}


def _offload(setup: Strategy) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if setup.offloads_weights:
        options["params"] = True
    elif setup.offload not in ("none", "disk"):
        options["compute"] = "cpu" if setup.updates_on_host else "device"
    return options | {"directory": _DIRECTORY} if setup.uses_disk else options


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in values.items())
