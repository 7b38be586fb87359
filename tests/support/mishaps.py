"""Data and callbacks that make something go wrong in a run."""

import os
from pathlib import Path

import lightning as L
import torch


def _sample(answer):
    tokens = torch.arange(8)
    return tokens, (tokens + 1).masked_fill(tokens < 8 - answer, -100)


def answers(train: str, held: str):
    """Each letter is a sample: y with targets, and n without."""
    return tuple([_sample(3 * (letter == "y")) for letter in part] for part in (train, held))


def from_fixed_file():
    return [(torch.full((3,), float(x)), torch.ones(1)) for x in Path("numbers").read_text()]


class Meanwhile(L.Callback):
    """Writes files of the user's into the run's folder, during the first step."""

    def __init__(self, names: list[str]):
        self.names = names

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for name in self.names if trainer.global_step == 0 else ():
            Path(trainer.default_root_dir, name).write_text("mine")


class LastRankDies(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 2 and trainer.global_rank:
            os._exit(3)
