"""Translates DeepSpeed's record of the training: the rule, its options, and the engine's state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sharded_optim.checkpoint.deepspeed.folder import Folder
from sharded_optim.checkpoint.deepspeed.unpickling import restored, stateful_objects, without_code
from sharded_optim.engine.rule import Rule
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.optimizers.lamb.rule import DEEPSPEED_OPTIONS, LambRule
from sharded_optim.optimizers.lion.rule import LionRule
from sharded_optim.optimizers.sgd.rule import SGDRule
from sharded_optim.state.keys import HEADER

# In `extra`, beside the script's own entries, the engine keeps its state under this key.
ENGINE_STATE = "sharded_optim.engine"

_DEEPSPEEDS_OWN = (
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names"),
    *("data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config"),
    *("ds_version", "universal_checkpoint_info"),
)
_NOT_OPTIONS = (
    *("params", "param_names", "step", "max_grad_norm"),
    *("foreach", "fused", "capturable", "differentiable"),
)


def rule_of(folder: Folder) -> type[Rule] | None:
    """The files do not name the optimizer, so its state and options must tell."""
    state = folder.optimizer.state_keys - {"step"}
    options = {key for group in folder.optimizer.groups for key in group}
    rule: type[Rule]
    if "exp_avg_sq" in state or (not state and {"betas", "eps"} <= options):
        is_lamb = "max_coeff" in options or _configured(folder, "type") == "lamb"
        rule = LambRule if is_lamb else AdamRule
    elif "exp_avg" in state or (not state and "betas" in options):
        rule = LionRule
    elif "momentum_buffer" in state or "nesterov" in options:
        rule = SGDRule
    else:
        return None
    return rule if state <= {field.name for field in rule.fields} else None


def why_unreadable(folder: Folder) -> str | None:
    """Says why the optimizer's state cannot be read, if it cannot."""
    if rule_of(folder) is not None:
        options = [{**group, "params": None} for group in folder.optimizer.groups]
        if objects := [name for name in stateful_objects(options) if name != "functools.partial"]:
            return f"its groups hold a {objects[0]}, which only code could restore"
        return None
    if HEADER in (keys := folder.optimizer.state_keys):
        return "sharded_optim.integrations.deepspeed wrote it, and only that can resume it"
    return f"its optimizer kept {sorted(keys) or 'nothing'}, which fits no rule of sharded_optim's"


def group_options(folder: Folder) -> list[dict[str, Any]]:
    groups = []
    for number, group in enumerate(folder.optimizer.groups):
        kept = {DEEPSPEED_OPTIONS.get(k, k): v for k, v in group.items() if k not in _NOT_OPTIONS}
        # elastic_checkpoint saves no options, and torch's schedulers go on from the groups' rates.
        rates = (folder.model.get("lr_scheduler") or {}).get("_last_lr", ())
        if not group and len(rates) == len(folder.optimizer.groups):
            kept["lr"] = rates[number]
        groups.append(without_code(restored(kept, f"param_groups[{number}]")))
    return groups


def adams_defaults(folder: Folder) -> dict[str, Any]:
    """The options of our Adam that DeepSpeed's keep outside their groups, or lack."""
    params = _configured(folder, "params") or {}
    is_coupled = _configured(folder, "type") == "adam" and not params.get("adam_w_mode", True)
    plain = {"amsgrad": False, "bias_correction": True, "l2": 0, "eps_mode": "corrected"}
    return {**plain, "decoupled_weight_decay": not is_coupled}


def extra(folder: Folder, rank: int) -> dict[str, Any]:
    """What our engine would have saved beside the model and the optimizer."""
    model = folder.model_of(rank)
    scheduler = model.get("lr_scheduler")
    state = {
        "global_steps": model["global_steps"],
        "global_samples": model.get("global_samples", 0),
        "scheduler": without_code(restored(scheduler, "lr_scheduler")),
        # A function that is left out is still in the script. An object's state would be lost.
        "scheduler_lacks": stateful_objects(scheduler),
        "scaler": _scaler_state(getattr(folder.optimizer.scaler, "state", None) or {}),
    }
    clients = {key: value for key, value in model.items() if key not in _DEEPSPEEDS_OWN}
    return {**restored(clients, "client_state"), ENGINE_STATE: state}


def load_schedule(state: dict[str, Any], scheduler: Any, optimizer: Any) -> None:
    """Loads a scheduler from the `state` that an engine saved, ours or DeepSpeed's.

    A scheduler's lists have an item for each group, and DeepSpeed drops empty groups. Those keep
    the items that the scheduler has now.
    """
    if lacked := state.get("scheduler_lacks"):
        raise ValueError(
            f"the saved scheduler holds a {lacked[0]}, which only code could restore: load with "
            "load_lr_scheduler_states=False, and step the scheduler to where it was"
        )
    groups, own, saved = optimizer.param_groups, scheduler.state_dict(), dict(state["scheduler"])
    filled = [n for n, g in enumerate(groups) if any(p.requires_grad for p in g["params"])]
    for key in saved.keys() & own.keys():
        theirs, ours = saved[key], own[key]
        are_lists = isinstance(theirs, list) and isinstance(ours, list)
        if are_lists and (len(theirs), len(ours)) == (len(filled), len(groups)):
            items = dict(enumerate(ours)) | dict(zip(filled, theirs, strict=True))
            saved[key] = list(items.values())
    scheduler.load_state_dict(saved)


def _scaler_state(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """A fixed scale has no state."""
    if "cur_hysteresis" not in saved:
        return None
    return {
        "scale": float(saved["cur_scale"]),
        "patience": saved["cur_hysteresis"],
        "clean_steps": saved["cur_iter"] - saved["last_overflow_iter"] - 1,
    }


def _configured(folder: Folder, key: str) -> Any:
    config = folder.model.get("ds_config")
    value = (config.get("optimizer") or {}).get(key) if isinstance(config, dict) else None
    return value.lower() if isinstance(value, str) else value
