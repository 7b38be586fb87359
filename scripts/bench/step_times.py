"""A callback that notes when each step begins, by the wall clock, saves and all."""

import json
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer


class StepTimes(Callback):
    reads_only_totals = True

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "starts.json").write_text(json.dumps(self.starts))
