"""A strategy and a pretrained model that Shoal does not know, as its users would write them."""

import json
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shoal.models import HFCausalLM
from shoal.strategies import DataParallelStrategy, SingleStrategy
from shoal.trainer.parallelism import StrategySpec


def scaled_mean(factor, bucket):
    values = bucket.buffer().mul_(factor / dist.get_world_size())
    return dist.all_reduce(values, async_op=True).get_future().then(lambda done: done.value()[0])


class Scaled(StrategySpec):
    """DDP whose gradients are multiplied by `factor`, so that a test can tell that it ran."""

    def __init__(self, factor: float = 1.0):
        self.factor = factor

    def build(self, run, **arguments):
        hook = {"ddp_comm_hook": scaled_mean, "ddp_comm_state": self.factor}
        return DataParallelStrategy(**hook, **arguments)


class Alone(StrategySpec):
    distributed = False

    def build(self, run, **arguments):
        return SingleStrategy(**arguments)


class Pretrained(nn.Sequential):
    """Its `folder` has its width in `shape.json`, and its embedding in `table.pt`."""

    def __init__(self, folder: str, vocab_size: int = 256):
        self.folder = Path(folder)
        self.shape = (self.folder / "shape.json").read_text()
        width = json.loads(self.shape)["width"]
        super().__init__(nn.Embedding(vocab_size, width), nn.Tanh(), nn.Linear(width, vocab_size))

    @classmethod
    def from_assets(cls, saved, folder, **arguments):
        return cls(str(saved), **arguments)

    def config_defaults(self):
        return {"optimizer.lr": 0.0, "data.seq_len": 4, "optimizer.amsgrad": True}

    def pretrained_weights(self):
        return {"0.weight": partial(torch.load, self.folder / "table.pt")}

    def assets(self):
        return {"shape.json": self.shape}

    def export_folder(self, folder, read):
        (folder / "shape.json").write_text(self.shape)
        torch.save(read("0.weight"), folder / "table.pt")


class SameArguments(HFCausalLM):
    pass


class OwnArguments(HFCausalLM):
    """It fixes the name, adds a parameter, and keeps a plain tensor, so it cannot be deferred."""

    def __init__(self, gain: float = 1.0):
        super().__init__("base", dropout=0.0)
        self.lm_head.gain = nn.Parameter(torch.full((1,), gain))
        self.mask = torch.ones(2)


def from_a_function(name: str):
    return HFCausalLM(name)


def counting(form="shifted"):
    """Samples of the tokens 0 to 6, in one of the forms that language models' data has."""
    tokens = torch.arange(7)
    padded = {"input_ids": tokens, "attention_mask": (tokens < 5).long()}
    forms = {
        "shifted": (tokens[:-1], tokens[1:]),
        "aligned": padded | {"labels": torch.where(tokens < 5, tokens, -100)},
        "unlabelled": padded,
        "shifted_dict": {"input_ids": tokens[:4], "labels": tokens[1:5]},
    }
    return [forms[form]] * 40


class WithAux(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 7)

    def forward(self, tokens):
        return (logits := self.embed(tokens)), logits.square().mean()


class TakesTargetsForNothing(WithAux):
    def forward(self, tokens, targets=None):
        return self.embed(tokens) * (1 if targets is None else float("nan"))
