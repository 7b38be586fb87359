"""What is stored stays readable, and opening someone else's checkpoint runs none of their code."""

import io
import math
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import shell, shoal, summary_of

from shoal.trainer.checkpoints import catalog, json_codec, load_weights

pytestmark = pytest.mark.usefixtures("scratch")

# Never make it anew: it stands for what users have. A new format gets a folder beside it.
STORED = Path(__file__).with_name("stored_v1")
SAVED = Path("run/checkpoints/step_2")


@pytest.fixture(autouse=True)
def stored_run(scratch):
    shutil.copytree(STORED, "run")


def reseal(change=lambda metadata: None):
    """As someone would who changes a checkpoint on purpose."""
    metadata = catalog.read(SAVED).metadata
    metadata.files = {name: catalog.size_and_crc(SAVED / name) for name in metadata.files}
    change(metadata)
    catalog.write_metadata(SAVED, metadata)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


def test_a_stored_run_opens_and_goes_on_to_its_recorded_result():
    assert shoal("generate run prompt=a max_tokens=3").code == 0
    assert shoal("train resume=run strategy=ddp data.path=run/text.txt").code == 0
    assert summary_of("run")["steps"] == 4
    assert summary_of("run")["val_loss"] == pytest.approx(5.780779760192, abs=1e-9)


def test_a_newer_format_is_refused():
    reseal(lambda metadata: setattr(metadata, "format_version", 2))
    assert "Upgrade Shoal" in shoal("train resume=auto run_dir=run").err


def test_an_index_that_names_other_code_is_not_run():
    (SAVED / "tensors/.metadata").write_bytes(pickle.dumps(Touches()))
    reseal()
    assert "is not an index of tensors" in shoal("export run out.safetensors").err
    assert not Path("touched").exists()


def test_a_tensor_that_is_another_object_is_not_run():
    torch.save(Touches(), stream := io.BytesIO())
    for shard in SAVED.glob("tensors/*.distcp"):
        shard.write_bytes(stream.getvalue().ljust(shard.stat().st_size, b"\0"))
    reseal()
    with pytest.raises(catalog.CheckpointDamaged, match="cannot be read as a tensor"):
        load_weights("run")
    assert not Path("touched").exists()


@pytest.mark.parametrize("command", ["generate run", "eval run", "train resume=run"])
@pytest.mark.parametrize("target", ["os.mkdir", "users.os.mkdir", "run.theirs.make"])
def test_a_config_that_names_other_code_is_refused(command, target):
    Path("run/__init__.py").touch()
    Path("run/theirs.py").write_text("import os\ndef make(path):\n    os.mkdir(path)\n")
    node = {"_target_": target, "_args_": ["touched"]}
    reseal(lambda metadata: metadata.config["model"].update(dropout=node))
    assert f"wants to call {target}" in shoal(command).err
    assert not Path("touched").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "line"), [(SAVED, "export . out.safetensors"), ("run", "eval . data.path=text.txt")]
)
def test_python_files_that_came_with_a_checkpoint_are_not_imported(folder, line):
    for name in ("safetensors", "torch", "psutil", "tensorboard", "multiprocessing"):
        Path(folder, f"{name}.py").write_text(f"open({str(Path('touched').absolute())!r}, 'w')")
    outcome = shell(Path(sys.executable).with_name("shoal"), *line.split(), cwd=folder)
    assert (outcome.code, outcome.err, Path("touched").exists()) == (0, "", False)


def test_plain_values_come_back_as_they_were():
    value = {1: (0.9, [None, True, "x"]), "inf": -math.inf, ("a",): {"float": "text"}}
    assert json_codec.unpack(json_codec.pack(value)) == value
    tensor = torch.tensor([[1.5, math.inf]], dtype=torch.bfloat16)
    torch.testing.assert_close(json_codec.unpack(json_codec.pack(tensor)), tensor)
    with pytest.raises(TypeError):
        json_codec.pack([iter([])])
    array, seen = json_codec.unpack(json_codec.pack([np.arange(3), {"a"}]))
    assert (array.tolist(), seen) == ([0, 1, 2], {"a"})
