"""What a user's own `_target_` says, and what their stream gives, is not replaced or repeated."""

from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from commands import finish, shoal
from configs import run_spec
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shoal.trainer.worker import streams

pytestmark = pytest.mark.usefixtures("scratch")

OWN = "model._target_=own_defaults.net data._target_=own_defaults.data task=classification"


def test_the_defaults_of_a_users_signatures_are_kept():
    config = run_spec(f"{OWN} optimizer._target_=torch.optim.RMSprop").config
    assert config.data.node.keys().isdisjoint(("tokenizer", "seq_len"))
    assert (config.data.batch_size, config.data.node["seed"]) == (4, 7)
    assert config.optimizer.keys().isdisjoint(("lr", "weight_decay"))


def test_a_typed_value_wins_even_if_it_is_shoals_default():
    config = run_spec(f"{OWN} data.seq_len=128 data.batch_size=32 seed=0").config
    assert [config.data.node[key] for key in ("seq_len", "batch_size", "seed")] == [128, 32, 0]


@pytest.mark.slow
def test_a_value_in_a_users_file_wins_too_and_prediction_takes_inputs_of_any_length():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("data: {seq_len: 128, batch_size: 32}")
    finish(f"{OWN} experiment=mine trainer.max_steps=1")
    data = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert (data["seq_len"], data["batch_size"], "tokenizer" in data) == (128, 32, False)

    predict = "predict run trust_checkpoint=true data.path"
    assert shoal(f"{predict}=2,3,3,1 out=a.csv").err == ""
    assert [line.split(",")[0] for line in Path("a.csv").read_text().split()] == ["input", *"2331"]
    assert "b.csv has appeared" in shoal(f"{predict}=2,b.csv out=b.csv").err
    assert Path("b.csv").read_text() == "mine"


class Whole(IterableDataset):
    def __init__(self):
        self.numbers = range(12)

    def __iter__(self):
        return iter(self.numbers)


class SplitsItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        yield from range(info.id, 12, info.num_workers)


def split_in_worker(worker):
    get_worker_info().dataset.numbers = range(worker, 12, 3)


@pytest.mark.parametrize(
    ("stream", "init"),
    [(Whole, None), (Whole, torch.manual_seed), (Whole, split_in_worker), (SplitsItself, None)],
)
def test_several_workers_give_each_sample_of_a_stream_once(stream, init):
    init = partial(streams.init_worker, init)
    loader = DataLoader(stream(), 2, num_workers=3, worker_init_fn=init, timeout=60)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(12))
