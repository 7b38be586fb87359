"""Every key is declared once, and takes its own default from the command line."""

import inspect
import pkgutil
from pathlib import Path

import pytest
import yaml
from configs import checked, composed_keys

from shoal.trainer.config import built_in
from shoal.trainer.config.hydra_defaults import composed_defaults
from shoal.trainer.config.schema import KEYS
from shoal.trainer.config.values import as_text, dotted

pytestmark = pytest.mark.usefixtures("scratch")

OPTIONS = [f"{file.parent.name}={file.stem}" for file in sorted(built_in.CONF_DIR.glob("*/*.yaml"))]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_key_accepts_its_own_default_from_the_command_line(option):
    defaults = composed_keys(option) | {"run_dir": "run"}
    if option != "strategy=single":  # which is the default, and so covers all the other keys
        usual = composed_keys()
        defaults = {
            k: v
            for k, v in defaults.items()
            if usual.get(k, ...) != v or option.startswith(k.split(".")[0])
        }
    words = [f"{key}={as_text(value)}" for key, value in defaults.items()]
    assert checked([option, *words]) == checked([option, "run_dir=run"])


def test_no_yaml_file_repeats_a_default_of_the_schema():
    primary = yaml.safe_load((built_in.CONF_DIR / "config.yaml").read_text())
    assert primary.keys() == {"defaults", "hydra"}
    assert built_in.options("trainer")["default"].keys() == {"defaults"}
    assert composed_defaults().items() <= composed_keys().items()


@pytest.mark.parametrize("group", ["model", "data", "task", "scheduler"])
def test_an_options_values_are_its_targets_own_defaults(group):
    for node in built_in.options(group).values():
        parameters = inspect.signature(pkgutil.resolve_name(node["_target_"])).parameters
        own = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        listed = {name: value for name, value in dotted(node) if name in own}
        assert listed == {name: own[name] for name in listed}


def test_every_key_has_a_description():
    assert [name for name, key in KEYS.items() if not key.description.endswith(".")] == []


@pytest.mark.parametrize(
    ("line", "key", "expected"),
    [
        ("model=efficientnet model.drop_path=0", "model.drop_path", 0),
        ("model=mobilenet_v2 model.drop_path=0.10", "model.drop_path", 0.1),
        ("model=efficientnet model.drop_path=0.5", "model.drop_path", 0.5),  # though a file is too
        ("model._target_=users.with_paths +model.drop_path=0", "model.drop_path", 0),
        ("model._target_=users.with_paths +model.skip_path=0.5", "model.skip_path", 0.5),
        ("model._target_=users.with_paths +model.table_path=0.5", "model.table_path", "0.5"),
        ("data.path=1.10", "data.path", "1.10"),
        ("data.cache_dir=007", "data.cache_dir", "007"),
        ("run_dir=1e5", "run_dir", "1e5"),
        ("plan.file=2.50", "plan.file", "2.50"),
    ],
)
def test_a_number_is_text_only_where_its_key_takes_text(line, key, expected):
    Path("0.5").touch()
    assert dict(dotted(checked(line).model_dump()))[key] == expected


def test_another_built_in_target_does_not_get_the_options_null_keys():
    target = "shoal.trainer.tasks.Classification"
    assert checked(f"task._target_={target}").task == {"_target_": target}
    assert (
        checked(f"task._target_={target} task.label_smoothing=0.1").task["label_smoothing"] == 0.1
    )
