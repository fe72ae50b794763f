"""The overrides of `Trainer` that cast, shard and load its models."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sharded_optim._torch.fsdp_patches import follow_modules
from sharded_optim.config import Config
from sharded_optim.config.settings import ConfigSource
from sharded_optim.integrations import whole_weights
from sharded_optim.integrations.loading import filling, sources
from sharded_optim.integrations.placement import place
from sharded_optim.integrations.replicas import Replicas
from sharded_optim.integrations.transformers import arguments, takeover
from sharded_optim.sharding.gathered import put_shards_back


class PlacingTrainer(transformers.Trainer):
    _config_source: ConfigSource | None = None
    _weights: sources.WeightSource | None = None
    _read: tuple[object, Config] | None = None
    _placed: nn.Module | None = None
    _successors: Mapping[Tensor, Tensor] = MappingProxyType({})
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

    def _validate_args(self) -> None:
        super()._validate_args()
        # Until __init__ ends, where Trainer would refuse to save such a model's optimizer state.
        self.is_distributed_loading_by_transformers = False

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        is_cast = self._input_dtype and isinstance(data, Tensor) and data.is_floating_point()
        return data.to(self._input_dtype) if is_cast else data

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        # Otherwise it may fit, or have values, only once it is cast and sharded.
        if self._config is None and not filling.is_on_meta(model):
            super()._move_model_to_device(model, device)

    def _lacks_values(self) -> bool:
        """Whether the model gets its weights only when it is placed."""
        is_empty = filling.is_on_meta(self.model) or takeover.is_partitioned(self.model)
        return self._placed is not self.model and (is_empty or self._weights is not None)

    def _place_model(self, weights: Path | None = None) -> None:
        if self._placed is self.model:
            return
        if is_split_by_transformers(self.model):
            arguments.require_supported_split(self.model, self._config)
            if self._weights is not None:
                raise ValueError("Transformers has loaded and split the model: leave out weights=")
            put_shards_back(self.model)
            follow_modules(self.model)
            whole_weights.accept_on_load(self.model)
        elif whole_weights.is_split(self.model) or (getattr(self.model, "tp_size", 1) or 1) > 1:
            # An older Transformers splits a model into plain tensors, which would be averaged.
            raise ValueError(
                f"the model is split already: pass a whole one, and {arguments.STAGE_3}"
            )
        elif self._config is None and not self._lacks_values():
            Replicas(None).equalize_model(self.model, self.args.device)
        else:
            self._successors = self._place(self.model, weights or self._weights)
        self._input_dtype = self._config.dtype if self._config else None
        self._placed = self.model

    def _place(
        self, model: nn.Module, weights: sources.WeightSource | None
    ) -> dict[Tensor, Tensor]:
        partitioned = takeover.take_weights(model) or None
        config = self._config or Config({})
        return place(model, config, self.args.device, Replicas(None), weights or partitioned)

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
            if filling.is_on_meta(model):
                self._place(model, getattr(model, "name_or_path", None) or None)
            elif self._config is not None:
                self._place(model, None)
        # Accelerate would move offloaded shards to the device.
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
