"""The services that `train --report-to` sends its figures to."""

from __future__ import annotations

import secrets
from argparse import Namespace
from collections.abc import Mapping


class TensorBoard:
    def __init__(self, flags: Namespace, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_repeated = steps_done + 1 if steps_done else 0
        self._writer = SummaryWriter(flags.output / "tensorboard", purge_step=first_repeated)

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A resumed run goes on under the id that it began with."""

    def __init__(self, flags: Namespace, steps_done: int) -> None:
        import wandb

        id_file = flags.output / "wandb/run-id"
        if not (steps_done and id_file.exists()):
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(8))
        settings = {"model": flags.model, **flags.defaults, **flags.settings}
        self._run = wandb.init(
            dir=flags.output, id=id_file.read_text(), resume="allow", config=settings
        )

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log(dict(figures), step=step)

    def close(self) -> None:
        self._run.finish()


# By the name of the package that each needs, which is also that of our extra.
TRACKERS: dict[str, type[TensorBoard | WeightsAndBiases]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}
