"""A user's model and data, whose arguments have the names of Shoal's own and other defaults."""

from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        return self.head(self.embed(tokens).mean(1))


def net():
    return Net()


def data(tokenizer="mine", seq_len=5, batch_size=4, seed=7):
    assert tokenizer == "mine"
    return torch.utils.data.TensorDataset(torch.randint(9, (40, seq_len)), torch.randint(2, (40,)))


def _to_predict(path):
    """`path` lists lengths, and files to write meanwhile."""
    for item in path.split(","):
        if item.isdigit():
            yield item, {"tokens": torch.arange(int(item))}
        else:
            Path(item).write_text("mine")


data.for_predicting = _to_predict
