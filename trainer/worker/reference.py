"""Scores pairs of answers with the reference model of DPO: the run's model, as it was at the start.

That happens once, before the model that is trained is built, and under the run's own strategy.
Checkpoints keep the scores, so a resumed run needs the reference only for pairs that are new to it.
"""

import gc
import itertools
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.messages.objects import broadcast_object
from shoal.trainer.checkpoints import assets
from shoal.trainer.config.components import locate
from shoal.trainer.data.loaders import Data
from shoal.trainer.protocol.events import Notice, Send
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.tuning import lora_base
from shoal.trainer.tuning.lora import without_wrappers
from shoal.trainer.tuning.narrow_base import narrow
from shoal.trainer.worker import builders
from shoal.trainer.worker.callbacks.saver import Stopped
from shoal.trainer.worker.lightning_module import ConfiguredModule
from shoal.trainer.worker.lightning_trainer import build_strategy, build_trainer

SCORES_FILE = "reference.json"


class _Scorer(ConfiguredModule):
    scores: Tensor  # of the last batch
    found: list[list[float]]

    def loss(self, output: Any, target: Any) -> Tensor:
        self.scores = self.task.log_probabilities(output, target)
        return self.scores.mean()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.found += self.scores.tolist()
        if strategy_of(self.trainer).stop_agreed:
            raise Stopped


def _from_rank0(spec: RunSpec, index: int, make: Any) -> Any:
    value = make() if spec.placement.first_rank + index == 0 else None
    return broadcast_object(value, 0, dist.group.WORLD) if spec.placement.ranks > 1 else value


def _stored(spec: RunSpec) -> str:
    file = spec.checkpoint and assets.file_of(spec.checkpoint, SCORES_FILE)
    return (
        file.read_text("utf-8")
        if file
        else json.dumps({"version": 1, "checksum": None, "scores": {}})
    )


def _needed(spec: RunSpec, data: Data) -> list[tuple[Any, Any]]:
    """Each data set, and the samples that the job will load. A short run does not load all."""
    settings, found = spec.config.trainer, list[tuple[Any, Any]]()
    if spec.trains:
        batches = (spec.total_steps or len(data.train)) * settings.accumulate_grad_batches
        is_short = batches < len(data.train) and settings.limit_train_batches is None
        is_short &= spec.start is None or not spec.start.position.epoch
        some = itertools.islice(data.train.batch_sampler, batches)
        found.append(
            (
                data.train.dataset,
                [*itertools.chain(*some)] if is_short else range(len(data.train.dataset)),
            )
        )
    if data.val is not None and settings.limit_val_batches != 0:
        found.append((data.val.dataset, range(len(data.val.dataset))))
    return found


def _reference(spec: RunSpec) -> nn.Module:
    try:
        model = builders.build_model(spec.config, spec.classes, None)
    except ShoalError as error:
        raise ShoalError(
            f"Some pairs are new to the run, and the model that it began with cannot score them. "
            f"{str(error).splitlines()[0]}\nIf it has moved, add its new model.name or init_from."
        ) from error
    narrow(model, spec.config.trainer.precision)
    return model


def _checksum(model: nn.Module) -> int:
    own = {without_wrappers(k): p for k, p in model.named_parameters() if ".lora_" not in k}
    return lora_base.checksum_of(own[key] for key in sorted(own))


def _score(
    spec: RunSpec, index: int, folder: Path, model: nn.Module, loader: Any
) -> list[list[float]]:
    config = spec.config.model_copy(update={"callbacks": {}, "compile": False}, deep=True)
    config.strategy.reduce, config.trainer.profiler = "allreduce", None
    spec = replace(spec, config=config, start=None, servers=None)
    module: LightningModule = _Scorer(spec, model, builders.build_task(config.task))
    vars(module)["found"] = found = list[list[float]]()
    (strategy := build_strategy(spec, index)).inform = len
    changes = {"logger": False, "limit_val_batches": None, "fast_dev_run": False, "max_time": None}
    build_trainer(spec, index, folder, strategy, [], [], **changes).validate(
        module, loader, verbose=False
    )
    return found


def is_needed(spec: RunSpec) -> bool:
    task = locate(spec.config.task["_target_"], "task")
    return hasattr(task, "needs_reference") and not spec.plan_only


def add_scores(spec: RunSpec, index: int, folder: Path, data: Data, send: Send) -> dict[str, str]:
    """Fills the data's `reference`, if the task needs that. Returns what checkpoints keep."""
    if not is_needed(spec):
        return {}
    stored = json.loads(_from_rank0(spec, index, lambda: _stored(spec)))
    scores = stored["scores"]
    keyed = [(own, {i: own.key_of(i) for i in indices}) for own, indices in _needed(spec, data)]
    new = {key: (own, i) for own, keys in keyed for i, key in keys.items() if key not in scores}
    if new:
        model = _reference(spec)
        checksum = _from_rank0(spec, index, lambda: _checksum(model))
        if stored["checksum"] not in (None, checksum):
            raise ShoalError(
                "Some pairs are new to the run, and the weights that it began with have changed.\n"
                "Put that version back, or add its new model.name or init_from."
            )
        send(
            Notice(
                f"The reference model scores {plural(len(new), 'pair')} first, and is then freed."
            )
        )
        start = time.perf_counter()
        order = sorted(new, key=lambda key: -sum(map(len, new[key][0][new[key][1]][:3])))
        samples = ConcatDataset[Any]([Subset(new[key][0], [new[key][1]]) for key in order])
        size = spec.config.data.val_batch_size or spec.config.data.batch_size
        loader = DataLoader(samples, size, collate_fn=data.train.collate_fn)
        scores |= zip(order, _score(spec, index, folder, model, loader), strict=True)
        stored["checksum"] = checksum
        send(Notice(f"It has scored them in {time.perf_counter() - start:.1f} s."))
        del model
        gc.collect()
        torch.cuda.empty_cache()
    for own, keys in keyed:
        own.reference[list(keys)] = np.array([scores[key] for key in keys.values()])
    return {SCORES_FILE: json.dumps(stored)}
