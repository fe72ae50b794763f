"""LoRA-Pro."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.optimizers.adam.rule import ADAMS_DEFAULTS, EXP_AVG, EXP_AVG_SQ
from sharded_optim.optimizers.base import Footprint, ShardedOptimizer
from sharded_optim.optimizers.lora_pro import pairs
from sharded_optim.optimizers.lora_pro.algebra import X_MODES, XMode
from sharded_optim.optimizers.lora_pro.products import STATE_DICT_KEY
from sharded_optim.optimizers.lora_pro.rule import LoRAProRule, Method
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.options import require_choice
from sharded_optim.sharding.resharding import put_shards_back
from sharded_optim.sharding.slot import Slot, Treatment


class LoRAPro(ShardedOptimizer):
    """LoRA-Pro (Wang et al., 2025): LoRA's factors move so that their product follows AdamW.

    >>> import torch, sharded_optim as so
    >>> a, b = torch.nn.Parameter(torch.randn(2, 16)), torch.nn.Parameter(torch.zeros(24, 2))
    >>> opt = so.LoRAPro([(a, b, 2.0)], lr=1e-4)
    >>> (b @ a).sum().backward()
    >>> opt.step(); opt.state_bytes() == 2 * 4 * 24 * 16
    True

    Args:
        model: a PEFT model, or `(A, B, scale)` triples with A `[rank, in]` and B `[out, rank]`.
        params: the parameters or groups to train. The default is all of the model's, or the
            factors. Those that are in no pair get AdamW.
        x_mode: how a change is divided between the factors: "sylvester", "symmetry", "zero" or
            "zero_in".
        moments: "full" keeps Adam's moments for each product, which takes as much state as full
            fine-tuning. "factor" runs AdamW on the factors' adjusted gradients.

    The other keywords are `AdamW`'s, without `l2` and `amsgrad`.

    Full moments follow the betas and eps of B's group, take every `Precision` and `Offload`, and
    are not in `state`. The product's gradient exists a tile at a time: 4 MiB on a CPU and 64 MiB on
    a GPU. `Offload("cpu")` forms the tiles on the host, which on a GPU changes their rounding. With
    factor moments, a factor whose partner has no gradient gets plain AdamW.

    Clipping applies to the raw gradients, which saturate at 2**40. A pair's factors and gradients,
    8 bytes an element, go only to the ranks that work on it. The algebra is in float64, from the
    masters, and drops directions whose eigenvalue is under 1e-6 of the largest, so B may be zero.
    Its eigensolver waits for a GPU, which is why no CUDA graph can capture the step.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[tuple[Tensor, Tensor, float]],
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        params: ParamsT | None = None,
        x_mode: XMode = "sylvester",
        moments: Literal["full", "factor"] = "full",
        bias_correction: bool = True,
        eps_mode: str = "corrected",
        **options: Any,
    ) -> None:
        require_choice("x_mode", x_mode, X_MODES)
        require_choice("moments", moments, ("full", "factor"))
        self._method = Method(x_mode, moments == "full", [])
        every: list[Tensor]
        if isinstance(model, nn.Module):
            put_shards_back(model)
            self._module, self._listed, every = model, [], list(model.parameters())
        else:
            self._listed = pairs.as_listed(model)
            every = list(dict.fromkeys(factor for a, b, *_ in self._listed for factor in (a, b)))
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "bias_correction": bias_correction}
        defaults |= {"eps_mode": eps_mode, "l2": options.pop("l2", 0.0)}
        defaults |= {"amsgrad": options.pop("amsgrad", False)}
        super().__init__([{"params": every}] if params is None else params, defaults, **options)

    def _rule(self, group: Group) -> Rule:
        return LoRAProRule(group, self._method)

    def _characterize(self, slots: Sequence[Slot]) -> None:
        everyone, method = self._engine.everyone, self._method
        admitted = set(self._engine.slots)
        method.pairs[:] = [pair for pair in method.pairs if pair.b in admitted]
        triples = self._listed if self._module is None else pairs.in_model(self._module)
        with everyone.failing_together(ValueError):
            found = pairs.among(slots, triples)
            facts: dict[str, object] = {"x_mode": method.x_mode, "moments": method.has_full_moments}
            facts |= {f"the pair of parameter {p.b.index}": (p.a.index, p.scale()) for p in found}
        has_pairs = bool(method.pairs) or any(pair.b.param.requires_grad for pair in found)
        if not self._is_built and not any(self._from_all_ranks(has_pairs)):
            raise ValueError(
                "LoRAPro found no pair of trainable LoRA factors among the parameters: pass a "
                "PEFT model with an active LoRA adapter, or (A, B, scale) triples"
            )
        everyone.require_equal(facts, "Build the same model and optimizer on each")
        method.pairs.extend(found)
        if method.has_full_moments:
            for a, b, _ in found:
                a.treat(fields=())
                b.treat(fields=())

    def _footprint(self, slots: Sequence[Slot]) -> Footprint:
        """Factors and gradients are kept in fp32 as fragments, in transit and whole, and full
        moments add four more such copies. A step has factors, gradients and results in float64.
        """
        products, copies, moments = [], 2 * 3, Treatment((EXP_AVG, EXP_AVG_SQ))
        if self._method.has_full_moments and self._module is not None:
            copies += 4
            for a, b, _ in pairs.among(slots, pairs.in_model(self._module)):
                a.treat(fields=())
                b.treat(fields=())
                product = torch.empty(b.shape[0], a.shape[1:].numel(), device="meta").float()
                products.append(Slot(0, 0, product, None, moments, has_weight=False))
        elements = sum(slot.numel for slot in slots)
        return Footprint(products, lasting=4 * copies * elements, in_step=8 * 3 * elements)

    def _forget_slots(self) -> None:
        self._method = self._method._replace(pairs=[])

    def _read_state_dict(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        if (STATE_DICT_KEY in state_dict) != self._method.has_full_moments:
            saved = "with" if STATE_DICT_KEY in state_dict else "without"
            raise ValueError(
                f'this state dict was saved {saved} moments="full": load it into an optimizer '
                "with the moments that saved it"
            )
        return super()._read_state_dict(state_dict)


LORA_PRO = RuleRecord(
    "lora-pro",
    LoRAPro,
    Rates(3e-4, 1e-3, 3e-3),
    ADAMS_DEFAULTS | {"moments": "full"},
    takes_model=True,
    needs_adapter=True,
    why_not_flat="needs both factors of a pair at once",
)
