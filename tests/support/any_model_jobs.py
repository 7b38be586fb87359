"""Runs the modules of `any_models` under a strategy, or under stock Lightning."""

import random

import lightning as L
import numpy as np
import torch
from any_models import MODULES
from cases import even_balance, held_weights, make_trainer
from torch.utils.data import DataLoader

from shoal.strategies import ShoalError


class Record(L.Callback):
    def __init__(self):
        self.outputs, self.logged, self.bar = [], [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append(
            {k: v.detach() if torch.is_tensor(v) else v for k, v in outputs.items()}
        )
        self.logged.append({name: value.item() for name, value in trainer.callback_metrics.items()})
        self.bar.append(dict(trainer.progress_bar_metrics))

    def on_train_end(self, trainer, module):
        self.logged.append({name: value.item() for name, value in trainer.callback_metrics.items()})


def run(name, strategy=None, **options):
    """Fits, tests and predicts. With no `strategy`, none of Shoal is involved."""
    torch.manual_seed(0), random.seed(7), np.random.seed(0)
    module, record = MODULES[name](), Record()
    train, val = (DataLoader(list(module.batches(seed)), batch_size=None) for seed in (0, 1))
    options["enable_model_summary"] = name == "reporting"
    trainer = make_trainer(strategy, [record], stock=strategy is None, **options)
    trainer.fit(module, train, val)
    result = {
        "weights": held_weights(trainer),
        "table": getattr(trainer.strategy, "stage_table", 0),
    }
    if name == "reporting":
        result["tested"] = trainer.test(module, val, verbose=False)
        result["predicted"] = trainer.predict(module, val)
    return result | {key: getattr(record, key) for key in ("outputs", "logged", "bar")}


def run_all(jobs):
    results = []
    with even_balance():
        for name, strategy, options in jobs:
            try:
                results.append(run(name, strategy, **options))
            except ShoalError as error:
                if not name.startswith(("gradient", "one_")) and "balance" not in strategy:
                    raise
                results.append(str(error))
    return results


def compare_zoo(jobs):
    from bench import zoo

    with even_balance():
        return [zoo.compare(*job) for job in jobs]
