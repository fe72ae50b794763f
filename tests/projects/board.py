"""Copies the losses from OpenRLHF's TensorBoard log to `losses.json`, in the run's folder."""

import json
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

output = Path(sys.argv[1])
(folder,) = (output / "board").iterdir()
events = EventAccumulator(str(folder)).Reload().Scalars("train/loss_mean")
(output / "losses.json").write_text(json.dumps({event.step: event.value for event in events}))
