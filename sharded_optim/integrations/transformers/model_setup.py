"""The overrides of `Trainer` that cast, shard and load its models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sharded_optim._torch.fsdp import follow_modules
from sharded_optim.integrations.deepspeed import batches, parameters
from sharded_optim.integrations.deepspeed.config import Config
from sharded_optim.integrations.deepspeed.config.settings import ConfigSource
from sharded_optim.integrations.transformers import arguments
from sharded_optim.model import loading, place, whole_weights
from sharded_optim.model.loading import WeightSource
from sharded_optim.model.placement import Placement
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.prepared import options_for
from sharded_optim.sharding.resharding import put_shards_back


class ModelSetup(transformers.Trainer):
    """Its attributes have defaults, since some subclasses call `Trainer.__init__` themselves."""

    _given_options: Mapping[str, Any] = MappingProxyType({})
    _config_source: ConfigSource | None = None
    _weights: WeightSource | None = None
    _read: tuple[object, Config] | None = None
    _placed: nn.Module | None = None
    _input_dtype: torch.dtype | None = None

    @property
    def _config(self) -> Config | None:
        """Filled afresh if the arguments have changed, as a hyper-parameter search makes them."""
        if self._config_source is None:
            return None
        values = arguments.shared_with_config(self.args)
        if self._read is None or self._read[0] != values:
            self._read = values, arguments.read_config(self._config_source, self.args)
        return self._read[1]

    def _placement_of(self, model: nn.Module) -> Placement:
        """Returns what the script's optimizer, the options, the config or `so.prepare` ask."""
        device = self.args.device
        placement = self._config.placement(device) if self._config else Placement(device)
        _, keywords = getattr(self, "optimizer_cls_and_kwargs", None) or (None, {})
        asked = {**keywords, **self._given_options}
        if isinstance(given := getattr(self, "optimizer", None), ShardedOptimizer):
            asked = vars(Access(given).setup)
        sharding = asked.get("sharding") or (placement.sharding if self._config else None)
        if sharding is not None and placement.sharding.stage == 3:
            sharding = replace(sharding, stage=3)
        offload = asked.get("offload", placement.offload)
        sharding, offload = options_for(model.parameters(), sharding, offload)
        return placement._replace(sharding=sharding or placement.sharding, offload=offload)

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        is_cast = self._input_dtype and isinstance(data, Tensor) and data.is_floating_point()
        return data.to(self._input_dtype) if is_cast else data

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if not self._waits_for_placement(model):
            super()._move_model_to_device(model, device)

    def _waits_for_placement(self, model: nn.Module) -> bool:
        """Whether it may fit the device, or have values, only once it is cast and sharded."""
        is_changed = self._config is not None or self._placement_of(model).sharding.stage == 3
        return is_changed or loading.is_on_meta(model)

    def _lacks_values(self) -> bool:
        """Whether the model gets its weights only when it is placed."""
        is_empty = loading.is_on_meta(self.model) or batches.is_partitioned(self.model)
        return self._placed is not self.model and (is_empty or self._weights is not None)

    def _place_model(self, weights: Path | None = None) -> None:
        model: Any = self.model
        if self._placed is model:
            return
        self.is_distributed_loading_by_transformers = is_split_by_transformers(model)
        if is_split_by_transformers(model):
            arguments.require_supported_split(model, self._placement_of(model))
            if self._weights is not None:
                raise ValueError("Transformers has loaded and split the model: leave out weights=")
            put_shards_back(model)
            follow_modules(model)
            whole_weights.accept_on_load(model)
        else:
            # An older Transformers splits a model into plain tensors, which would be averaged.
            if whole_weights.is_split(model) or (getattr(model, "tp_size", 1) or 1) > 1:
                raise ValueError(
                    f"the model is split already: pass a whole one, and {arguments.STAGE_3}"
                )
            self._place(model, weights or self._weights)
        self._input_dtype, self._placed = self._placement_of(model).dtype, model

    def _place(self, model: nn.Module, weights: WeightSource | None) -> None:
        placement, is_partitioned = self._placement_of(model), batches.is_partitioned(model)
        moves = weights is not None or is_partitioned or self._waits_for_placement(model)
        batches.take_over(model, placement)
        place(model, placement._replace(moves=moves), weights)
        if self._config is not None:
            parameters.add_members(model.parameters(), placement.sharding)

    def _prepare_model(
        self,
        prepare: Any,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        """Stands in for Accelerate's. TRL passes its reference and reward models through it.

        A reference that is not cast as the trained model is would differ from it from the start.
        """
        # Trainer prepares its model again after we have, and Accelerate 1.11 would then add DDP.
        if getattr(model, "_is_accelerate_prepared", False):
            if model not in self.accelerator._models:
                self.accelerator._models.append(model)
            return model
        is_helper = evaluation_mode and model not in set(self.model.modules())
        if is_helper and not whole_weights.is_split(model):
            if loading.is_on_meta(model):
                self._place(model, getattr(model, "name_or_path", None) or None)
            elif self._waits_for_placement(model):
                self._place(model, None)
        is_moved = not whole_weights.is_split(model) and device_placement
        prepared = prepare(model, is_moved, evaluation_mode)
        prepared._is_accelerate_prepared = True
        return prepared

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """The optimizer equalizes and averages what Transformers has not split."""

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """Without a reference model, TRL runs the trained one here, within its constructor."""
        self._place_model()
        return super()._precompute_ref_logps(*args, **kwargs)


def is_split_by_transformers(model: nn.Module) -> bool:
    return getattr(model, "is_distributed_loading_by_transformers", False)
