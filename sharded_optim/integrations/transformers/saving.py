"""The overrides of `Trainer` that save and resume."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from sharded_optim.checkpoint.deepspeed.engine_state import ENGINE_STATE, load_schedule
from sharded_optim.checkpoint.deepspeed.folder import is_deepspeeds
from sharded_optim.checkpoint.safetensors_source import safetensors_files
from sharded_optim.checkpoint.tags import latest_in
from sharded_optim.integrations.overriding import overriding
from sharded_optim.integrations.transformers.model_setup import ModelSetup, is_split_by_transformers
from sharded_optim.model import loading, pretrained, whole_weights
from sharded_optim.sharding.communicator import Communicator

_FOLDER = "sharded_optim"


class SavingTrainer(ModelSetup):
    _gathered: dict[str, Tensor] | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        model, gathered = self.model, None
        is_divided = whole_weights.has_divided_weights(model)
        needs_gathering = is_divided or whole_weights.is_quantized(model)
        if needs_gathering and not is_split_by_transformers(model):  # That one gathers itself.
            base = whole_weights.frozen_base(model)
            gathered = whole_weights.gather(model, self.args.should_save, without=base)
        with overriding(self, _gathered=gathered):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, self._gathered or state_dict)

    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        loads_with_optimizer = _ran_on_deepspeed(folder) and not Path(folder, _FOLDER).exists()
        if not (self._load_parts(Path(folder)) or loads_with_optimizer):
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        if not self._load_parts(Path(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_parts(self, folder: Path) -> bool:
        """Loads the model's files. Returns False where that is left to Trainer."""
        model, has_model = self.model, bool(safetensors_files(folder))
        is_read = has_model and self._lacks_values()
        if is_split_by_transformers(model) or self._lacks_values():
            self._place_model(folder if is_read else None)
        if is_read:
            return True
        if has_model and (
            whole_weights.is_split(model) or whole_weights.has_divided_weights(model)
        ):
            with loading.matched(model, folder) as found:
                loading.fill(model, found, self.args.device)
        elif has_model and isinstance(model, transformers.PreTrainedModel):
            # Trainer would pass over what was saved under other names, such as experts.
            with loading.opened(folder, Communicator()) as saved:
                renamed = pretrained.in_models_names(model, saved)
                entries = {name: tensor.read(()) for name, tensor in renamed.items()}
            self._issue_warnings_after_load(model.load_state_dict(entries, strict=False))
        elif pretrained.has_own_adapter(model) and (folder / "adapter_config.json").exists():
            pretrained.reload_own_adapter(model, folder)  # Trainer knows only PEFT's wrappers.
        else:
            return False
        return True

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict(), "batch": self._batch_of_a_step()}
        self.optimizer.loop.save(Path(output_dir, _FOLDER), extra, only="optimizer")

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is None:
            return
        optimizer, ours = self.optimizer.optimizer, Path(folder, _FOLDER)
        if ours.exists():
            extra = self.optimizer.loop.load(ours, only="optimizer")
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self._require_same_batch(extra.get("batch"))
        elif _ran_on_deepspeed(folder):
            self._resume_from_deepspeed(Path(folder))
        elif Path(folder, OPTIMIZER_NAME).exists():
            # The stock Trainer wrote it, and would put the whole state on every rank's device.
            for target, name in ((optimizer, OPTIMIZER_NAME), (self.lr_scheduler, SCHEDULER_NAME)):
                state = torch.load(Path(folder, name), "cpu", weights_only=True, mmap=True)
                target.load_state_dict(state)
        else:
            raise FileNotFoundError(
                f"{folder} has neither {_FOLDER}/ nor {OPTIMIZER_NAME}, so the optimizer and the "
                "schedule would start again. To train on from its weights, use from_pretrained"
            )

    def _resume_from_deepspeed(self, folder: Path) -> None:
        """Collective. It loads the weights too."""
        loop, own_file = self.optimizer.loop, folder / SCHEDULER_NAME
        is_whole = not hasattr(self.model, "peft_config")  # Trainer leaves out an adapter's base.
        state = loop.load(folder, strict=is_whole)[ENGINE_STATE]
        if own_file.exists():  # Trainer saves the scheduler unless DeepSpeed's engine stepped it.
            state["scheduler"] = torch.load(own_file, "cpu", weights_only=True)
        if state["scheduler"] is None:
            raise FileNotFoundError(f"{own_file} is missing, so the schedule would start again")
        load_schedule(state, self.lr_scheduler, self.optimizer.optimizer)
        if loop.scaler is not None and state["scaler"]:
            loop.scaler.load_state_dict(loop.scaler.state_dict() | state["scaler"])

    def _batch_of_a_step(self) -> int:
        if self.accelerator.split_batches:
            return self._train_batch_size * self.args.gradient_accumulation_steps
        return self.get_total_train_batch_size(self.args)

    def _require_same_batch(self, saved: int | None) -> None:
        """Trainer finds its place in the data by multiplying the step by today's batch."""
        may_change = self.args.ignore_data_skip or self.args.auto_find_batch_size
        if not may_change and saved not in (None, batch := self._batch_of_a_step()):
            raise ValueError(
                f"the batch over all ranks was {saved} and is now {batch}, so the run would repeat "
                "or skip data: restore it with gradient_accumulation_steps, or set "
                "ignore_data_skip=True to start the epoch anew"
            )


def _ran_on_deepspeed(folder: str) -> bool:
    """Whether a `Trainer` on DeepSpeed wrote it. At stage 3 it may have no whole weights."""
    tags = Path(folder).glob("global_step*")
    return latest_in(Path(folder)) is not None and any(map(is_deepspeeds, tags))
