"""The entry point of one rank of `shoal verify`."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.verification.comparison import Comparison
from shoal.strategies.verification.plain_build import build_plainly
from shoal.strategies.verification.runs import Job
from shoal.trainer.config.units import bytes_in
from shoal.trainer.data.loaders import open_data
from shoal.trainer.protocol.events import Send, Verified
from shoal.trainer.protocol.run_spec import RendezvousInfo, RunSpec
from shoal.trainer.worker import rank, reference
from shoal.trainer.worker.lightning_module import build_module
from shoal.trainer.worker.lightning_trainer import build_strategy, build_trainer


class _ConfiguredJob(Job):
    sync_fix = "strategy.sync_bn=true"

    def __init__(self, spec: RunSpec, index: int, folder: Path) -> None:
        self._spec, self._index, self._folder = spec, index, folder
        self.validates = spec.config.trainer.limit_val_batches != 0
        self._scored: list[Any] = []  # data sets that have the reference model's scores
        if reference.is_needed(spec):
            reference.add_scores(
                spec, index, folder, data := open_data(spec.config), lambda _: None
            )
            self._scored = data.datasets()

    def new_strategy(self) -> MicrobatchStrategy:
        return build_strategy(self._spec, self._index)

    def new_module(self) -> LightningModule:
        return build_module(self._spec)[0]

    def new_plain_module(self) -> LightningModule:
        return build_module(self._spec, build_plainly)[0]

    def new_trainer(self, strategy: MicrobatchStrategy, **changes: Any) -> Trainer:
        return build_trainer(self._spec, self._index, self._folder, strategy, [], [], **changes)

    def fit(self, trainer: Trainer, module: LightningModule) -> None:
        data = open_data(self._spec.config)
        for own, scored in zip(data.datasets(), self._scored, strict=False):
            own.reference = scored.reference
        rank.fit(self._spec, trainer, module, data)


def verify_rank(spec: RunSpec, index: int, rendezvous: RendezvousInfo, send: Send) -> None:
    rank.set_up_process(spec, index, rendezvous, send)
    settings, limit = spec.config.verify, spec.config.memory_limit
    job = _ConfiguredJob(spec, index, Path(rendezvous.folder))
    comparison = Comparison(job, settings.steps, settings.tolerance, settings.float64)
    verdict = comparison.verdict(settings.against, None if limit is None else bytes_in(limit))
    if spec.placement.first_rank + index == 0:
        send(Verified(verdict.agrees, str(verdict)))
    rank.end_servers(spec)
