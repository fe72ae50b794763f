"""The shell command and the Python that run a job under a set-up."""

from __future__ import annotations

import json
import shlex
from typing import Any

from sharded_optim.cli import models
from sharded_optim.cli.plan.choices import PRECISIONS, Job, Strategy
from sharded_optim.integrations.deepspeed.config.optimizers import optimizer_types
from sharded_optim.integrations.deepspeed.config.review import type_name
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.options import DTYPES, Precision

_CONFIG_FILE = "plan-offload-param.json"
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


def command(job: Job, setup: Strategy, saves_checkpoints: bool = True) -> str:
    flags = {"model": job.model, "nproc": job.gpus > 1 and job.gpus, **job_flags(job)}
    flags |= {"batch_size": job.batch_size, "seq_len": job.seq_len}
    flags |= {"grad_accum": setup.grad_accum > 1 and setup.grad_accum}
    flags |= {"activation_checkpointing": setup.activation_checkpointing}
    flags |= {"save_every": not saves_checkpoints and "0"}
    if setup.offloads_weights:  # It has no flag, and beside a config the other flags are refused.
        flags |= {"batch_size": batch_size(job, setup), "config": _CONFIG_FILE}
        config = shlex.quote(json.dumps(_config(job, setup)))
        return f"echo {config} > {_CONFIG_FILE}\nsharded-optim train {as_words(flags)}"
    offload = _offload(setup)
    flags |= {"dtype": job.dtype, "stage": str(setup.stage), **_precision(setup)}
    flags |= {"offload": offload.get("compute"), "offload_dir": offload.get("directory")}
    return f"sharded-optim train {as_words(flags)}"


def batch_size(job: Job, setup: Strategy) -> int:
    """A config's batch is made of equal pieces, so it may have to be rounded up."""
    pieces = job.gpus * setup.grad_accum if setup.offloads_weights else 1
    return ceil_div(job.batch_size, pieces) * pieces


def python(job: Job, setup: Strategy) -> str:
    """A script that lacks only `batches`."""
    sequences = job.sequences_a_piece(setup.grad_accum)
    lines = [
        f"# `batches` yields this rank's token ids, {sequences} x {job.seq_len} at a time.",
        f"import {'peft, ' if job.lora_rank else ''}torch, transformers",
        "import sharded_optim as so",
        *(["from sharded_optim.cli import models"] if job.model == models.TINY else []),
        "from sharded_optim.cli.loss import chunked_loss",
        "device = so.init_distributed()",
        *_model_lines(job, setup),
        *(_engine_lines(job, setup, sequences) if setup.stage == 3 else _plain_lines(job, setup)),
    ]
    return "\n".join(lines)


def _model_lines(job: Job, setup: Strategy) -> list[str]:
    source = f"{json.dumps(job.model, ensure_ascii=False)}, dtype={DTYPES[job.dtype]}"
    lines = [f"model = transformers.AutoModelForCausalLM.from_pretrained({source})"]
    if job.model == models.TINY:
        lines = [f"model, tokenizer = models.load({source})"]
    if job.quantize:
        group = f", group_size={job.group_size}" if job.group_size else ""
        lines.append(f'so.quantize_linears(model, "{job.quantize}"{group})')
    if rank := job.lora_rank:
        adapter = _keywords({"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"})
        lines.append(f'lora = peft.LoraConfig(task_type="CAUSAL_LM", {adapter})')
        lines.append("model = peft.get_peft_model(model, lora)")
    if setup.activation_checkpointing:
        lines.append(f"model.{models.ENABLE_CHECKPOINTING}()")
    return lines


def _plain_lines(job: Job, setup: Strategy) -> list[str]:
    rule = RULES[job.optimizer]
    options = rule.keywords_for(**job.rule_options, max_grad_norm=1.0)
    arguments = ["model" if rule.takes_model else "model.named_parameters()", _keywords(options)]
    objects: dict[str, Any] = {"sharding": {"stage": setup.stage}, "precision": _precision(setup)}
    for name, keywords in (objects | {"offload": _offload(setup)}).items():
        arguments += [f"{name}=so.{name.title()}({_keywords(keywords)})"] if keywords else []
    lines = ["model.to(device).train()", f"optimizer = so.{rule.optimizer.__name__}("]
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


def _engine_lines(job: Job, setup: Strategy, sequences: int) -> list[str]:
    rule, keys = RULES[job.optimizer], optimizer_types()[type_name(job.optimizer)].model_fields
    options = job.rule_options | rule.keywords_for(**job.rule_options)
    params = {key: value for key, value in options.items() if key in keys}
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": sequences,
        "gradient_accumulation_steps": setup.grad_accum,
        "optimizer": {"type": rule.name, "params": params},
        **_config(job, setup),
    }
    if job.optimizer == "muon":
        config["sharded_optim"] = {**config.get("sharded_optim", {}), "clip_muon_gradients": True}
    return [
        "config = {",
        *(f"    {key!r}: {value!r},".replace("'", '"') for key, value in config.items()),
        "}",
        "model, optimizer, *_ = so.initialize(model=model.train(), config=config)",
        *_loop("tokens in batches", "model.backward(loss)", "model.step()"),
    ]


def _loop(header: str, *after_loss: str) -> list[str]:
    body = [
        "tokens = tokens.to(device)",
        "loss = chunked_loss(model, input_ids=tokens, labels=tokens)",
        *after_loss,
    ]
    return [f"for {header}:", *(f"    {line}" for line in body)]


def _config(job: Job, setup: Strategy) -> dict[str, Any]:
    """Returns a stage-3 config without its optimizer and its batch sizes."""
    zero: dict[str, Any] = {"stage": 3}
    if setup.offloads_weights:
        # torch would round each pinned tensor up to a power of two, which the plan does not count.
        zero["offload_param"] = {"device": "cpu", "pin_memory": False}
    ours = {"precision": _precision(setup), "offload": _offload(setup)}
    config = {
        job.dtype: job.dtype != "fp32" and {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "sharded_optim": {key: block for key, block in ours.items() if block},
    }
    return {key: block for key, block in config.items() if block}


def _precision(setup: Strategy) -> dict[str, str]:
    chosen, default = vars(PRECISIONS[setup.precision]), vars(Precision())
    return {name: value for name, value in chosen.items() if value != default[name]}


def _offload(setup: Strategy) -> dict[str, str]:
    if setup.uses_disk:
        return {"directory": _DIRECTORY}
    return {"compute": setup.offload} if setup.offload in ("cpu", "device") else {}


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in values.items())
