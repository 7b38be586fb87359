"""A strategy from outside Shoal needs one class and one config file."""

from pathlib import Path

import pytest
from cases import assert_same_weights
from commands import TINY, finish, shoal, summary_of, train
from configs import run_spec

from shoal.strategies import ShoalError
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.config import built_in
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.parallelism import registry

PLAIN_SGD = f"{TINY} optimizer=sgd scheduler=constant trainer.precision=64-true trainer.max_steps=2"


@pytest.fixture(autouse=True)
def registered(scratch):
    Path("conf/strategy").mkdir(parents=True)
    Path("conf/strategy/scaled.yaml").write_text("name: scaled\n_target_: toys.Scaled\nfactor: 1.0")
    Path("conf/strategy/alone.yaml").write_text("name: alone\n_target_: toys.Alone")


def test_a_strategy_from_outside_trains_and_resumes():
    finish(f"{PLAIN_SGD} optimizer.lr=0.05 trainer.max_steps=3", "expected")
    summary = finish(f"{PLAIN_SGD} strategy=scaled strategy.factor=0.5 chunks=2 trainer.devices=3")
    assert (summary["strategy"], summary["hardware"]["ranks"]) == ("scaled", 3)
    assert train("resume=run trainer.max_steps=3").code == 0
    assert summary_of("run")["strategy"] == "scaled"
    assert_same_weights([load_weights("run")], load_weights("expected"))


def test_one_that_is_not_distributed_gets_one_rank():
    outcome = train(f"{PLAIN_SGD} strategy=alone trainer.devices=2 run_dir=run")
    assert "trainer.devices=2 has no effect under strategy=alone." in outcome.out
    assert (outcome.code, summary_of("run")["hardware"]["ranks"]) == (0, 1)


def test_the_checks_and_the_advice_go_by_its_spec():
    notices = []
    spec = run_spec("strategy=scaled strategy.sync_bn=false", notices)
    assert notices == ["strategy.sync_bn=false has no effect under strategy=scaled."]
    assert spec.memory_hints.for_activations[:2] == ("chunks=2", "checkpoint=always")
    assert spec.memory_hints.for_weights[:2] == ("strategy=fsdp", "strategy=pipe")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("strategy=scaled chunks=17", "Try chunks=16"),
        ("strategy=scaled strategy.factor=half", "must be a number"),
        ("strategy=scaled +strategy.facter=2", "Try strategy.factor=2"),
        ("strategy=ddp +strategy.factor=2", "strategy.factor is not a config key"),
        ("strategy=scaled strategy.name=ddp", "cannot take the built-in name"),
        ("strategy=alone strategy._target_=users.Talker", "Name a subclass of"),
        ("strategy.name=pip", "Try strategy.name=pipe."),
    ],
)
def test_a_mistake_in_it_is_refused(line, words):
    with pytest.raises(ShoalError, match=words):
        run_spec(line)


def test_the_planner_does_not_guess_at_a_strategy_without_a_cost_model():
    with pytest.raises(ShoalError, match="no cost model of strategy=scaled") as caught:
        run_spec("strategy=scaled chunks=auto memory_limit=1GiB")
    assert "Try chunks=1 memory_limit=null" in str(caught.value)
    outcome = shoal(f"plan {TINY} strategy=scaled")
    assert (outcome.code, "no cost model of strategy=scaled" in outcome.err) == (1, True)


@pytest.mark.parametrize("option", sorted(built_in.options("strategy").keys() - {"auto"}))
def test_every_built_in_option_has_a_spec_with_a_cost_model(option):
    settings = StrategyConfig(**built_in.options("strategy")[option])
    model = registry.find(settings).cost_model(settings)
    assert (model.strategy, model.pipelined) == (option, option == "pipe")
    assert model.hierarchical == ("herring" in option)


@pytest.mark.parametrize(
    ("line", "hints"),
    [
        (
            "strategy=pipe trainer.devices=4 strategy.stages=2",
            "strategy.shard=optimizer strategy.stages=4",
        ),
        ("strategy=ddp", "strategy.shard=optimizer strategy=fsdp strategy=pipe"),
        ("model._target_=users.TwoInputs", ""),  # whose one block cannot be cut
    ],
)
def test_every_hint_on_memory_is_accepted(line, hints):
    found = run_spec(line).memory_hints
    assert found.for_weights == (*hints.split(), "trainer.precision=bf16-true")
    assert found.for_activations[1] == "checkpoint=always"
    for kind in ("for_activations", "for_weights"):
        taken = getattr(found, kind)
        assert not set(taken) & set(
            getattr(run_spec([*line.split(), *taken]).memory_hints, kind)
        ) - {"strategy=fsdp"}
