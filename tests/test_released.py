"""Programs and command lines that were written against a release keep working."""

import inspect
import pkgutil
from pathlib import Path

import pytest
import yaml
from commands import shoal
from configs import compose, composed_keys

from shoal.trainer.config.validation import resolve
from shoal.trainer.config.values import dotted

RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_text())


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_name_imports_and_takes_the_same_arguments(name):
    target = pkgutil.resolve_name(name)
    assert callable(target)
    if not (text := RELEASED["signatures"][name]):  # an exception, which has no signature
        return
    then = inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters
    now = inspect.signature(target).parameters
    for place, old in enumerate(then.values()):
        default = old.empty if old.default is old.empty else now[old.name].default  # may be new
        assert now[old.name].replace(annotation=old.empty, default=default) == old
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[place] == old.name
    assert all(now[added].default is not now[added].empty for added in now.keys() - then.keys())


def test_every_released_key_has_its_default():
    now = composed_keys()
    assert {key: now.get(key, "gone") for key in RELEASED["keys"]} == RELEASED["keys"]


@pytest.mark.parametrize("option", RELEASED["options"])
def test_a_released_option_sets_what_it_did(option):
    now, then = composed_keys(option), RELEASED["options"][option]
    if option == "model=hf_causal_lm":  # its model has transformers' own class, and the same keys
        then = then | {"model._target_": "shoal.models.AutoCausalLM"}
    if option == "callbacks=early_stopping":  # it follows `monitor`, whose default is the same
        now = dict(dotted(resolve(compose(option))))
    assert {key: now.get(key, "gone") for key in then} == then


@pytest.mark.parametrize("command", ["train", "plan", "report", "eval", "generate", "export"])
def test_a_released_command_has_its_help(command):
    outcome = shoal(command, "--help")
    assert (outcome.code, f"shoal {command}" in outcome.out) == (0, True)
