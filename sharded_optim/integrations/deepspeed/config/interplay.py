"""The verdicts that depend on more than one key."""

from __future__ import annotations

from sharded_optim.integrations.deepspeed.config.optimizers import LambParams, TorchsParams
from sharded_optim.integrations.deepspeed.config.review import BUCKET_SIZES, Review
from sharded_optim.integrations.deepspeed.config.schedules import OneCycle
from sharded_optim.integrations.deepspeed.config.schema import RANK_COUNTS, SPELLINGS, STAGE_3_KEYS
from sharded_optim.integrations.deepspeed.config.verdicts import Status
from sharded_optim.options import STAGE_3_OPTIONS

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_ZERO = "zero_optimization"
_OWN_SHARDING = "sharded_optim.sharding"
_OWN_OFFLOAD = "sharded_optim.offload"
_WEIGHTS_OFFLOAD = "offload_param", "cpu_offload_param", "cpu_offload_params"
_MUON_CLIP = (
    "DeepSpeed's gradient_clipping, 1.0 if absent, shortens Muon's orthogonalised update, while "
    "ours clips the gradients, so a rate that was tuned there would take longer steps here. Set "
    'gradient_clipping to 0, or add "sharded_optim": {"clip_muon_gradients": true}, and tune the '
    "rate here"
)
_CYCLED_MOMENTUM = [
    f"scheduler.params.{key}"
    for key in ("cycle_momentum", "cycle_min_mom", "cycle_max_mom", "decay_mom_rate")
]


def reconsider(review: Review) -> None:
    for check in (_batch_sizes, _dtypes, _param_dtype, _sharding, _stage_3, _offload, _rule):
        check(review)


def _mute(review: Review, note: str, *paths: str, but: str = "") -> None:
    """These keys, and those within them, turn out to change nothing."""
    for key, verdict in review.verdicts.items():
        is_within = any(key == path or key.startswith(f"{path}.") for path in paths)
        if is_within and key != but and verdict.status in (Status.APPLIED, Status.TO_FILL):
            review.rule(key, Status.NO_EFFECT, note)


def _is_open(review: Review, key: str) -> bool:
    return review.has(key, Status.TO_FILL) or review.has(key, Status.REFUSED)


def _batch_sizes(review: Review) -> None:
    sizes = total, micro, accumulation = [getattr(review.values, key) for key in BATCH_KEYS]
    if sizes.count(None) == 1 and review.has(key := BATCH_KEYS[sizes.index(None)], Status.TO_FILL):
        note = '"auto": to be given by the caller, or else derived from the other two batch sizes'
        review.rule(key, Status.TO_FILL, note)
        review.may_stay_auto.add(key)
    if total and total % ((micro or 1) * (accumulation or 1)):
        factors = " * ".join(
            f"{k} ({n})" for k, n in zip(BATCH_KEYS[1:], sizes[1:], strict=True) if n
        )
        review.rule(BATCH_KEYS[0], Status.REFUSED, f"{total} is not a multiple of {factors}")


def _dtypes(review: Review) -> None:
    values, bf16 = review.values, review.values.bf16_key
    if bf16 == "bf16":
        if values.bfloat16.enabled and not values.bf16.enabled:
            review.rule("bfloat16.enabled", Status.REFUSED, "bf16 says otherwise: keep one block")
        _mute(review, "the bf16 block takes its place", "bfloat16")
    if values.fp16.enabled and getattr(values, bf16).enabled:
        review.rule("fp16.enabled", Status.REFUSED, f"{bf16} is enabled too: choose one")
    is_16_bit = False
    for name in ("fp16", bf16):
        if getattr(values, name).enabled or _is_open(review, f"{name}.enabled"):
            is_16_bit = True
        else:
            _mute(review, f"{name} is off", name, but=f"{name}.enabled")
    if values.fp16.loss_scale:
        dynamic = "initial_scale_power loss_scale_window hysteresis consecutive_hysteresis"
        keys = (f"fp16.{key}" for key in (*dynamic.split(), "min_loss_scale"))
        _mute(review, "the loss scale is fixed", *keys)
    if not is_16_bit:
        _mute(review, "neither fp16 nor bf16 is on", "data_types")
    elif values.data_types.grad_accum_dtype != "fp32":
        key = "data_types.grad_accum_dtype"
        if not _is_open(review, key):
            _mute(review, "unless it is fp32, gradients have the type of their weights", key)


def _param_dtype(review: Review) -> None:
    """DeepSpeed too takes it only as a restatement of the fp16 and bf16 blocks."""
    values, bf16, key = review.values, review.values.bf16_key, "data_types.param_dtype"
    actual = "fp16" if values.fp16.enabled else "bf16" if getattr(values, bf16).enabled else "fp32"
    is_undecided = any(_is_open(review, f"{name}.enabled") for name in ("fp16", bf16))
    if values.data_types.param_dtype not in (None, actual) and not is_undecided:
        note = f"the fp16 and bf16 blocks make the weights {actual}: change those, or remove it"
        review.rule(key, Status.REFUSED, note)
    elif not review.has(key, Status.REFUSED):
        _mute(review, "the fp16 and bf16 blocks choose the type of the weights", key)


def _sharding(review: Review) -> None:
    own = review.values.sharded_optim.sharding.model_fields_set
    overridden = {
        "bucket_mb": BUCKET_SIZES,
        "overlap": (f"{_ZERO}.overlap_comm",),
        "reduce_dtype": ("communication_data_type",),
        "weight_ranks": _in_zero(*RANK_COUNTS),
        "prefetch_mb": _spelt("prefetch_bucket_size") + _spelt("max_live_parameters"),
        "whole_below": _spelt("param_persistence_threshold"),
        "whole_at_most": _spelt("model_persistence_threshold"),
    }
    for option, keys in overridden.items():
        if option in own:
            _mute(review, f"{_OWN_SHARDING}.{option} takes its place", *keys)


def _in_zero(*keys: str) -> tuple[str, ...]:
    return tuple(f"{_ZERO}.{key}" for key in keys)


def _spelt(key: str) -> tuple[str, ...]:
    return _in_zero(key, SPELLINGS[key])


def _stage_3(review: Review) -> None:
    zero = review.values.zero_optimization
    if zero.stage == 3:
        _mute(review, "stage 3 fetches weights as they are used", f"{_OWN_SHARDING}.overlap_gather")
    elif not _is_open(review, f"{_ZERO}.stage"):
        own = (f"{_OWN_SHARDING}.{option}" for option in STAGE_3_OPTIONS)
        offloads = *_in_zero(*_WEIGHTS_OFFLOAD), f"{_OWN_OFFLOAD}.params"
        _mute(review, "it is for stage 3 alone", *_in_zero(*STAGE_3_KEYS), *own, *offloads)
    for key, longer in SPELLINGS.items():
        if getattr(zero, longer) is not None:
            _mute(review, f"{longer} takes its place", *_in_zero(key))
    if zero.size("max_live_parameters") not in (None, zero.prefetched):
        _mute(review, "it only caps the prefetch, which is smaller", *_spelt("max_live_parameters"))
    if zero.size("prefetch_bucket_size") not in (None, zero.prefetched):
        _mute(review, "max_live_parameters is smaller", *_spelt("prefetch_bucket_size"))
    if review.values.offloads_parameters:
        keys = *_in_zero(*RANK_COUNTS), f"{_OWN_SHARDING}.weight_ranks"
        _mute(review, "offloaded weights are divided among all ranks", *keys)
    for name in RANK_COUNTS:
        if review.has(key := f"{_ZERO}.{name}", Status.APPLIED):
            if (count := getattr(zero, name)) == zero.weight_ranks:
                review.rule(key, Status.APPLIED, "if it divides the number of ranks")
            else:
                _mute(review, "the feature is off" if count <= 1 else "the other is smaller", key)


def _offload(review: Review) -> None:
    zero, own = review.values.zero_optimization, review.values.sharded_optim.offload
    state, weights = "offload_optimizer", "offload_param"
    if "params" in own.model_fields_set and not own.params:
        _mute(review, f"{_OWN_OFFLOAD}.params takes its place", *_in_zero(*_WEIGHTS_OFFLOAD))
    for name in (state, weights):
        device = f"{_ZERO}.{name}.device"
        if _is_open(review, device):
            continue
        if getattr(zero, name).device == "none" and not (name == state and zero.cpu_offload):
            _mute(review, "it has no device", f"{_ZERO}.{name}", but=device)
        elif getattr(zero, name).device != "nvme":
            _mute(review, "the device is not nvme", f"{_ZERO}.{name}.nvme_path")
    if zero.offload_optimizer.device != "none":
        _mute(review, f"{state} takes its place", f"{_ZERO}.cpu_offload")
    if review.values.offloads_parameters:
        keys = f"{_ZERO}.{state}.ratio", f"{_OWN_OFFLOAD}.select", f"{_OWN_OFFLOAD}.compute"
        _mute(review, "with the weights, all state is offloaded and updated on the host", *keys)
    _directory(review, (state, weights) if review.values.offloads_parameters else (state,))


def _directory(review: Review, names: tuple[str, ...]) -> None:
    """The `names` are the blocks that count. All that they offload lives in one place."""
    blocks = {f"{_ZERO}.{name}": getattr(review.values.zero_optimization, name) for name in names}
    paths = {f"{key}.nvme_path": b.nvme_path for key, b in blocks.items() if b.device == "nvme"}
    if not paths:
        return
    own = f"{_OWN_OFFLOAD}.directory"
    given = {own: review.values.sharded_optim.offload.directory} | paths
    if first := next(filter(given.get, given), None):
        _mute(review, f"{first} takes its place", *(k for k in paths if paths[k] != given[first]))
    elif not any(_is_open(review, key) for key in paths):
        review.rule(next(iter(paths)), Status.REFUSED, "is missing: name a folder on the drive")
    for key, block in blocks.items():
        if block.device == "cpu" and review.has(f"{key}.device", Status.APPLIED):
            note = "weights and state live together, so both go to the other block's nvme_path"
            review.rule(f"{key}.device", Status.APPLIED, note)


def _refuse_for_foreign_state(review: Review) -> None:
    values, zero = review.values, review.values.zero_optimization
    own = values.sharded_optim
    asked = {
        f"{_ZERO}.offload_optimizer.device": zero.offload_optimizer.device != "none",
        f"{_ZERO}.cpu_offload": zero.cpu_offload,
        "bf16.bf16_optimizer_states": values.bf16.enabled and values.bf16.bf16_optimizer_states,
        **{f"sharded_optim.offload.{key}": True for key in own.offload.given()},
        **{
            f"sharded_optim.precision.{key}": getattr(own.precision, key) != "fp32"
            for key in ("exp_avg", "exp_avg_sq")
        },
    }
    for key, is_asked in asked.items():
        if is_asked and not (values.offloads_parameters and "offload" in key):
            note = "this optimizer keeps its state itself, in fp32 on the device: use AdamW"
            review.rule(key, Status.REFUSED, note)


def _muons_clip(review: Review) -> None:
    values, keys = review.values, ("gradient_clipping", "sharded_optim.clip_muon_gradients")
    is_undecided = any(_is_open(review, key) for key in keys)
    if values.gradient_clipping and not (values.sharded_optim.clip_muon_gradients or is_undecided):
        # On the type, since the clip is harmless if the script brings its own optimizer.
        review.rule("optimizer.type", Status.REFUSED, _MUON_CLIP)


def _rule(review: Review) -> None:
    optimizer, schedule = review.values.optimizer, review.values.scheduler.params
    params = optimizer.params
    if optimizer.type == "adamw":
        _mute(review, "AdamW always decouples its decay", "optimizer.params.adam_w_mode")
    if isinstance(params, LambParams) and params.min_coeff > params.max_coeff:
        review.rule("optimizer.params.min_coeff", Status.REFUSED, "is above max_coeff")
    if optimizer.type == "muon":
        _muons_clip(review)
    if isinstance(params, TorchsParams):
        _refuse_for_foreign_state(review)
    sets_rate = schedule is not None and schedule.sets_rate
    notes = {"lr": "the scheduler sets the rate, whatever it is here"} if sets_rate else {}
    if isinstance(schedule, OneCycle) and schedule.cycle_momentum:
        notes["betas"] = "OneCycle replaces them: it cycles the first, and sets the second to 0.99"
        if optimizer.type == "sgd":
            _mute(review, "as in DeepSpeed, it cycles only betas", *_CYCLED_MOMENTUM)
    for key, note in notes.items():
        if review.has(f"optimizer.params.{key}", Status.APPLIED):
            review.rule(f"optimizer.params.{key}", Status.APPLIED, note)
