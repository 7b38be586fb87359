"""`--config-path RUN` trusts a run's config no more than `resume` does."""

import shutil
from pathlib import Path

import pytest
import yaml
from commands import train

from shoal.trainer.config import import_path

pytestmark = pytest.mark.usefixtures("scratch")

STORED = Path(__file__).parents[1] / "checkpoints" / "stored_v1"
TOUCH = {"_target_": "os.mkdir", "path": "touched"}


def their_run(**changes):
    shutil.copytree(STORED, "run")
    config = yaml.safe_load(Path("run/config.yaml").read_text()) | changes
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    Path("run/__init__.py").touch()
    Path("run/theirs.py").write_text("open('touched', 'w')\ndef make(): pass\n")


@pytest.mark.parametrize("flag", ["--config-path run", "-cp=run", "-cp . -cn run/config"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"callbacks": {"a": TOUCH}}, "wants to call os.mkdir"),
        ({"callbacks": {"a": TOUCH}, "trust_checkpoint": True}, "wants to call os.mkdir"),
        ({"task": {"_target_": "run.theirs.make"}}, "wants to call run.theirs.make"),
        ({"hydra": {"callbacks": {"a": TOUCH}}}, "the key hydra"),
        ({"defaults": ["other"]}, "the key defaults"),
        ({"task": "${oc.create:{_target_:os.mkdir}}"}, "an interpolation in task"),
        ({"freeze": ["${oc.env:HOME}"]}, "an interpolation in freeze"),
    ],
)
def test_a_runs_config_that_reaches_code_is_refused(flag, changes, cause):
    their_run(**changes)
    outcome = train(f"{flag} run_dir=new")
    assert (outcome.code, cause in outcome.err, "trust_checkpoint=true" in outcome.err) == (1, 1, 1)
    assert sorted(path.name for path in Path().iterdir()) == ["run"]


def test_the_config_alone_is_still_a_runs():
    their_run(callbacks={"a": TOUCH})
    shutil.rmtree("run/checkpoints")
    assert "wants to call os.mkdir" in train("--config-path run run_dir=new").err


@pytest.mark.parametrize("word", ["trust_checkpoint=true", "callbacks.a._target_=os.mkdir"])
def test_the_command_line_can_trust_it(word):
    their_run(callbacks={"a": TOUCH}, trust_checkpoint=False)
    assert "_target_: os.mkdir" in train(f"--config-path run {word} --cfg job").out


@pytest.mark.parametrize(("here", "planted"), [(".", "run"), ("run", "run/conf")])
def test_hydra_and_python_never_look_in_the_runs_folder(here, planted, monkeypatch):
    their_run()
    (file := Path(planted, "hydra/launcher/basic.yaml")).parent.mkdir(parents=True)
    file.write_text(yaml.safe_dump(TOUCH))
    assert "Try --config-path" in train("--config-dir run").err
    words = ["--config-path", str(Path("run").absolute())]
    monkeypatch.chdir(here)
    shown = train("--cfg hydra", *words).out
    assert ("BasicLauncher" in shown, "os.mkdir" in shown) == (True, False)
    assert import_path.opens_saved_files(words)


def test_the_users_own_folder_is_not_restricted():
    Path("mine").mkdir()
    own = {"defaults": ["shoal_defaults", "_self_"], "callbacks": {"a": TOUCH}, "seed": "${top}"}
    Path("mine/config.yaml").write_text(yaml.safe_dump(own | {"top": 7}))
    shown = yaml.safe_load(train("--config-path mine --cfg job --resolve").out)
    assert (shown["seed"], shown["callbacks"]) == (7, {"a": TOUCH})
