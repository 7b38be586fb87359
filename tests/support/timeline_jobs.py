"""Records the second step of a case, on each rank."""

import time
from unittest import mock

import lightning as L
import torch.distributed as dist
from cases import Module, loaders, make_trainer

from shoal.strategies.profiling import layer_timing


class Record(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        recorder = trainer.strategy.recorder
        if trainer.global_step == 1:
            assert recorder.take() == []  # it was off
            recorder.step = 2
        elif trainer.global_step == 2:
            self.spans = recorder.take(trainer.strategy.host_group)


@mock.patch.object(layer_timing, "MAX_ROUNDS", 1)
def record(case):
    make_trainer(case.strategy, [callback := Record()]).fit(Module(case), loaders(case)[0])
    return callback.spans


def record_all(cases):
    return [record(case) for case in cases]


def with_clocks_apart(case):
    true, lead = time.perf_counter, (7200, -3600, 0)[dist.get_rank()]
    with mock.patch.object(time, "perf_counter", side_effect=lambda: true() + lead):
        return record(case)
