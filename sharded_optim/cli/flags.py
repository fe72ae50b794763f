"""The command line."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from sharded_optim.cli.errors import UsageError
from sharded_optim.cli.trackers import TRACKERS
from sharded_optim.kernels import BACKENDS
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.options import MASTER_FORMATS, MOMENT_FORMATS
from sharded_optim.quant.schemes import KINDS

# Far past any real job. Larger values would overflow, or fill the memory before an error came.
_LIMITS = {
    **dict.fromkeys(("batch_size", "grad_accum", "group_size", "hadamard"), 2**16),
    **dict.fromkeys(("gpus", "tensor_parallel"), 2**14),
    **dict.fromkeys(("steps", "show_data", "eval_sequences", "seq_len", "timeout"), 10**9),
    **dict.fromkeys(("gpu_memory", "host_memory", "activations", "bucket_mb"), 10**9),
    **{"epochs": 10**6, "lora_alpha": 10**6, "lora_rank": 2**12, "nproc": 2**8},
}


class _Store(argparse.Action):
    """Also notes the flag in `given`, since its value may equal the default."""

    def __call__(self, parser: Any, flags: Any, value: Any, option: Any = None) -> None:
        setattr(flags, self.dest, True if self.nargs == 0 else value)
        flags.given = flags.given | {self.dest}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def parse_args(self, *arguments: Any, **options: Any) -> Any:
        flags = super().parse_args(*arguments, **options)
        for name, limit in _LIMITS.items():
            value = getattr(flags, name, None)
            if isinstance(value, int | float) and value > limit:
                raise UsageError(f"--{name.replace('_', '-')} is over its limit of {limit:,}")
        return flags


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not accepts(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


_count = _number(int, "a whole number from 1", lambda x: x >= 1)
_natural = _number(int, "a whole number from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63)
_length = _number(int, "a whole number from 2", lambda x: x >= 2)
_amount = _number(float, "a finite number from 0", lambda x: 0 <= x < math.inf)
_size = _number(float, "a finite number above 0", lambda x: 0 < x < math.inf)
_beta = _number(float, "at least 0 and below 1", lambda x: 0 <= x < 1)
_share = _number(float, "above 0 and below 1", lambda x: 0 < x < 1)
_fraction = _number(float, "from 0 to 1", lambda x: 0 <= x <= 1)


def _ranks(text: str) -> object:
    return text if text == "auto" else _count(text)


def _group_size(text: str) -> object:
    words = {"auto": "auto", "none": None}
    return words[text] if text in words else _count(text)


def _default_by_rule(option: str) -> str:
    takers = (rule for rule in RULES.values() if option in rule.defaults)
    return "for " + ", ".join(f"{rule.name} {rule.defaults[option]}" for rule in takers)


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a flag added later would break scripts that used one.
    parser = _Parser(prog="sharded-optim", allow_abbrev=False)
    _add_local_rank(parser)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_flags in (
        ("train", "fine-tune a causal language model", _add_train_flags),
        (
            "plan",
            "estimate the memory and time of each set-up, without loading weights",
            _add_plan_flags,
        ),
        ("run", "run a command, with sharded_optim standing in for DeepSpeed", _add_run_flags),
        ("check", "say what becomes of each key of a DeepSpeed config", _add_check_flags),
        ("inspect", "summarise a checkpoint and verify its checksums", _add_inspect_flags),
        ("export", "write a checkpoint's fp32 weights, or a run's model", _add_export_flags),
    ):
        add_flags(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _add_local_rank(parser: argparse.ArgumentParser) -> None:
    """DeepSpeed's launcher puts it before the command. It also sets LOCAL_RANK, which we read."""
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def _add_run_flags(run: argparse.ArgumentParser) -> None:
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its flags")


def _add_check_flags(check: argparse.ArgumentParser) -> None:
    check.add_argument("files", nargs="+", metavar="FILE")
    check.add_argument("--json", action="store_true", help="print a line of JSON for each file")


def _add_inspect_flags(inspect: argparse.ArgumentParser) -> None:
    inspect.add_argument(
        "path", type=Path, help="a checkpoint, or the output of train for its last"
    )


def _add_export_flags(export: argparse.ArgumentParser) -> None:
    _add_inspect_flags(export)
    add = export.add_argument
    add("out", type=Path, help="a .safetensors file, or a folder for the model or adapter")
    add("--optimizer", type=Path, metavar="FILE", help="also write a torch.optim.AdamW state dict")
    add("--ema", action="store_true", help="write the average that ema_decay has kept")
    add("--merge", action="store_true", help="add a run's adapter to its base, and write that")
    add("--model", help="the run's --model, if it has moved or the run did not record it")


def _add_plan_flags(plan: argparse.ArgumentParser) -> None:
    add = plan.add_argument
    add("--model", required=True, help="hub name, folder with a config.json, or 'tiny'")
    add("--gpus", type=_count, required=True, help="number of ranks")
    add("--gpu-memory", type=_size, required=True, metavar="GB", help="of each GPU")
    add("--host-memory", type=_amount, metavar="GB", help="for each rank (default: enough)")
    aside = "of each GPU, for CUDA's and NCCL's own use (1.5, or 4 with several GPUs)"
    add("--cuda-memory", type=_amount, metavar="GB", help=aside)
    add("--json", action="store_true", help="print one JSON object instead")

    add = plan.add_argument_group("each rank's rates, from which times are estimated").add_argument
    add("--tflops", type=_size, default=150, help="that a GPU reaches in training (%(default)s)")
    for name, default, meaning in (
        ("gpu", 900, "in a GPU's memory"),
        ("peer", 100, "to the other GPUs"),
        ("bus", 25, "between a GPU and the host, each way"),
        ("host", 50, "in the host's memory"),
        ("disk", 3, "read or written"),
    ):
        text = f"{meaning} (%(default)s)"
        add(f"--{name}-bandwidth", type=_size, default=default, metavar="GB/S", help=text)

    add = plan.add_argument_group("what is trained, as in train").add_argument
    add("--dtype", choices=("fp32", "bf16", "fp16"), default="bf16", help="of weights (bf16)")
    add("--optimizer", choices=list(RULES), help="adamw, with --lora-moments lora-pro")
    add("--lora-rank", type=_count, help="of the factors of every linear layer but the head")
    add("--lora-moments", choices=("full", "factor"), help="LoRA-Pro's (full)")
    add("--quantize", choices=list(KINDS), help="of the linear layers' weights")
    power_of_two = _number(int, "a power of two from 2", lambda x: x >= 2 and math.log2(x) % 1 == 0)
    add("--group-size", type=power_of_two, help="weights that share a scale (32, or less to fit)")

    add = plan.add_argument_group("activations").add_argument
    add("--batch-size", type=_count, help="sequences a step over all ranks (4, or 1 a rank)")
    add("--seq-len", type=_length, help="tokens a sequence (128)")
    add("--grad-accum", type=_count, help="pieces to run a rank's share in (default: as needed)")
    add("--activation-checkpointing", action="store_true", help="even where it is not needed")
    add("--activations", type=_amount, metavar="GB", help="to set aside, in place of the estimate")


def _add_train_flags(train: argparse.ArgumentParser) -> None:
    _add_local_rank(train)
    train.register("action", None, _Store)
    train.set_defaults(given=frozenset(), settings={}, defaults={})
    add = train.add_argument_group("job").add_argument
    add("--model", default="tiny", help="hub name or folder of a model or adapter (tiny)")
    add("--output", type=Path, help="folder for the results (default: a new one under runs/)")
    add("--config", type=Path, metavar="FILE", help='a DeepSpeed config; flags fill its "auto"')
    add("--nproc", type=_ranks, help="ranks to start here; 'auto' is all GPUs, or 2 CPU ranks")
    add("--seed", type=_natural, default=0, help="of data order, dropout and rounding (0)")
    add("--report-to", nargs="+", choices=list(TRACKERS), default=[], help="also log to these")
    add("--tensorboard", action="store_true", help="short for --report-to tensorboard")

    add = train.add_argument_group("data").add_argument
    kinds = "text, JSON, CSV, TSV or Parquet files, or a data set as NAME[[:SUBSET]:SPLIT]"
    add("--data", nargs="+", help=f"{kinds} (default: Python's reference manual)")
    add("--eval-data", nargs="+", metavar="DATA", help="to score, in place of a part of --data")
    add("--text-field", default="text", help="key or column of the text or messages (%(default)s)")
    add("--show-data", type=_count, metavar="N", help="print N examples as JSON lines, and exit")

    add = train.add_argument_group("training").add_argument
    add("--steps", type=_count, help="optimizer steps (default: one epoch, or without --data 30)")
    add("--epochs", type=_size, help="passes over the data, in place of --steps")
    add("--batch-size", type=_count, help="sequences a step over all ranks (4, or 1 a rank)")
    add("--grad-accum", type=_count, default=1, help="pieces to run a rank's share in (1)")
    add("--seq-len", type=_length, default=128, help="tokens a sequence (128; chats stay whole)")
    add("--activation-checkpointing", action="store_true", help="recompute each layer in backward")
    types = "of weights; auto is bf16 on GPUs that have it, or else fp32; fp16 scales the loss"
    add("--dtype", choices=("auto", "fp32", "bf16", "fp16"), default="auto", help=types)
    add("--quantize", choices=list(KINDS), help="keep the linear layers' weights as codes")
    sharing = "with --quantize, neighbours that share a scale, or none (32, or less to fit a layer)"
    add("--group-size", type=_group_size, default="auto", metavar="SIZE", help=sharing)
    add("--hadamard", type=_count, metavar="SIZE", help="with --quantize, rotate blocks this long")
    add("--keep-wide", nargs="+", metavar="NAME", help="layers not to quantize, as in down_proj")
    add("--held-out", type=_share, default=0.1, help="share of the data to hold out and score")
    add("--eval-sequences", type=_count, default=32, help="most held-out sequences scored (32)")
    add("--eval-every", type=_count, metavar="STEPS", help="default: before and after the run")

    add = train.add_argument_group("checkpoints, from which the same command resumes").add_argument
    add("--save-every", type=_natural, metavar="STEPS", help="0: only on SIGTERM or Ctrl-C (100)")
    add("--keep", type=_count, default=2, help="checkpoints to keep (%(default)s)")
    add("--max-restarts", type=_natural, default=0, help="of the ranks that --nproc starts (0)")
    add("--timeout", type=_size, metavar="SECONDS", help="to wait for another rank (torch's)")

    add = train.add_argument_group("LoRA, which trains and saves an adapter").add_argument
    add("--lora-rank", type=_count, help="of the factors of every linear layer but the head")
    add("--lora-alpha", type=_size, help="the scale times the rank (default: twice the rank)")
    sizes = "LoRA-Pro's, which it selects: full is nearly full fine-tuning's state, factor is small"
    add("--lora-moments", choices=("full", "factor"), default="full", help=sizes)

    add = train.add_argument_group("optimizer").add_argument
    add("--optimizer", choices=list(RULES), default="adamw", help="the rule (%(default)s)")
    rates = ", ".join(
        f"{name} {rule.rates.weights:g} or {rule.rates.factors:g}" for name, rule in RULES.items()
    )
    add("--lr", type=_amount, help=f"peak rate of whole weights or of LoRA's factors ({rates})")
    shapes = "cosine", "linear", "constant"
    add("--schedule", choices=shapes, default="cosine", help="of the rate after warm-up (cosine)")
    add("--warmup-steps", type=_natural, help="default: a tenth of the steps")
    pair: dict[str, Any] = {"nargs": 2, "metavar": ("BETA1", "BETA2")}
    add("--betas", type=_beta, default=[0.9, 0.999], help=_default_by_rule("betas"), **pair)
    add("--momentum", type=_beta, default=0.9, help=_default_by_rule("momentum"))
    add("--eps", type=_amount, help=_default_by_rule("eps"))
    add("--weight-decay", type=_amount, default=0.01, help="on matrices only (%(default)s)")
    add("--max-grad-norm", type=_amount, default=1.0, help="0 turns clipping off (%(default)s)")
    add("--stage", type=int, choices=(0, 1, 2, 3), default=2, help="ZeRO stage (2)")
    add("--tensor-parallel", type=_count, default=1, help="ranks that share each layer (1)")
    add(
        "--bucket-mb",
        type=_size,
        help="size of a bucket in MiB (25; on NCCL more, for large models and many ranks)",
    )
    add("--backend", choices=BACKENDS, default="auto", help="the code that makes the update (auto)")

    add = train.add_argument_group("precision of the optimizer's state").add_argument
    add("--exp-avg", choices=MOMENT_FORMATS, default="fp32", help="first moment (fp32)")
    add("--exp-avg-sq", choices=MOMENT_FORMATS, default="fp32", help="second moment (fp32)")
    add("--master", choices=MASTER_FORMATS, default="auto", help="kept beside 16-bit weights")
    narrow = "of values that are stored in fewer bits (stochastic)"
    add("--rounding", choices=("stochastic", "nearest"), default="stochastic", help=narrow)

    add = train.add_argument_group(
        "offload of the optimizer's state; any of these turns it on"
    ).add_argument
    add("--offload", choices=("device", "cpu"), help="where offloaded state is updated (device)")
    add("--offload-fraction", type=_fraction, help="share of the parameters to offload (1)")
    add("--offload-params", nargs=0, help="keep weights and gradients with it, at stage 3")
    add("--offload-dir", type=Path, help="keep it in scratch files here, not in host memory")
