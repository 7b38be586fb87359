"""Turns the strategy's recorder on for a few steps, and writes the timeline files."""

import io
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image

from shoal.strategies.lightning.base import strategy_of
from shoal.trainer.protocol.events import Measured, Notice, Send
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system import own_files
from shoal.trainer.timeline import idle, trace
from shoal.trainer.worker.callbacks.meters import WARMUP_STEPS, Meters


def _draw(*arguments: Any) -> bytes:
    """Draws the picture. A subprocess runs it, so matplotlib adds nothing to a rank's memory."""
    from shoal.trainer.timeline.picture import draw

    return draw(*arguments)


class Timeline(Callback):
    """Records `timeline_steps` steps after the warm-up, then has rank 0 write them out."""

    def __init__(self, spec: RunSpec, meters: Meters, send: Send) -> None:
        self._spec, self._meters, self._send = spec, meters, send
        first = (spec.start.position.step if spec.start else 0) + WARMUP_STEPS + 1
        last = first + spec.config.timeline_steps - 1
        last = min(last, spec.total_steps or last)
        self._steps = range(min(first, last), last + 1)
        self._is_over = False

    def _set_recording(self, trainer: Trainer) -> None:
        """Turns the recorder on if the next step is to be recorded, and otherwise off."""
        strategy, step = strategy_of(trainer), trainer.global_step + 1
        strategy.recorder.step = step if step in self._steps and not self._is_over else None
        strategy.loading_since = strategy.recorder.mark()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._set_recording(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        strategy_of(trainer).recorder.step = None

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._set_recording(trainer)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if trainer.global_step >= self._steps[-1]:
            self._finish(trainer)
        self._set_recording(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        if self._is_over:
            return
        self._is_over, start, strategy = True, time.perf_counter(), strategy_of(trainer)
        spans = strategy.recorder.take(getattr(strategy, "host_group", None))
        ranks = strategy.gather_objects(spans)
        if not any(span.kind in idle.PASSES for spans in ranks for span in spans):
            self._send(Notice(f"There is no timeline: step {self._steps[0]} was not run."))
        elif trainer.is_global_zero:
            try:
                self._write(trainer, ranks)
            except Exception as error:  # a timeline that fails must not end the run
                self._send(Notice(f"Cannot write the timeline: {error}"))
        strategy.gather_objects(None)  # a barrier, to keep the write out of every rank's next step
        self._meters.exclude(time.perf_counter() - start)

    def _publish(self, name: str, content: str | bytes) -> None:
        path = Path(self._spec.config.run_dir, name)
        for text in own_files.detour_notices(path, own_files.publish(path, content)):
            self._send(Notice(text))

    def _write(self, trainer: Trainer, ranks: idle.Recording) -> None:
        config, layout = self._spec.config, getattr(trainer.strategy, "layout", None)
        shares, theory = idle.idle_shares(ranks), idle.bubble_share(ranks, layout)
        self._send(Measured({"idle_share": shares, "idle_share_in_theory": theory}))
        ranks = idle.with_waiting(ranks)
        self._publish("timeline.json", trace.as_json(ranks))
        title = f"{self._spec.model_name}   strategy={config.strategy.name} chunks={config.chunks}"
        title += f" checkpoint={config.checkpoint}"
        for key, size in config.strategy.axes().items():
            title += f" {key.removeprefix('strategy.')}={size}"
        if layout is not None:
            title += f" schedule={layout.schedule}   ({theory:.0%} idle in theory)"
        with ProcessPoolExecutor(1) as pool:
            picture = pool.submit(_draw, ranks, shares, title).result()
        self._publish("timeline.png", picture)
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                with Image.open(io.BytesIO(picture)) as image:
                    pixels = np.asarray(image.convert("RGB"))
                step = trainer.global_step
                logger.experiment.add_image("timeline", pixels, step, dataformats="HWC")
