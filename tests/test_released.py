"""Programs and command lines that were written from a release's manual keep working."""

import inspect
import pkgutil
from pathlib import Path

import pytest
import yaml
from commands import shoal
from configs import composed_keys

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
    added = (now[name] for name in now.keys() - then.keys())
    assert all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added
    )


def test_every_released_key_has_its_default():
    now = composed_keys()
    assert {key: now.get(key, "gone") for key in RELEASED["keys"]} == RELEASED["keys"]


@pytest.mark.parametrize("option", RELEASED["options"])
def test_a_released_option_sets_what_it_did(option):
    now, then = composed_keys(option), dict(RELEASED["options"][option])
    if option == "callbacks=ema":  # now a subclass of Lightning's, which takes the same arguments
        targets = [each.pop("callbacks.ema._target_") for each in (now, then)]
        assert issubclass(*map(pkgutil.resolve_name, targets))
    assert {key: now.get(key, "gone") for key in then} == then


@pytest.mark.parametrize(
    "command", ["train", "plan", "verify", "report", "eval", "generate", "predict", "export"]
)
def test_a_released_command_has_its_help(command):
    outcome = shoal(command, "--help")
    assert (outcome.code, f"shoal {command}" in outcome.out) == (0, True)
