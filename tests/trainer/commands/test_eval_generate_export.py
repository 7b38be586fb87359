"""eval, generate and export, and a new run from what an earlier one left."""

from pathlib import Path

import pytest
import torch
from cases import assert_same_weights
from commands import TINY, finish, make_photos, shoal, summary_of, train
from safetensors.torch import load_file

from shoal.models import TransformerLM
from shoal.trainer.checkpoints import load_weights

pytestmark = pytest.mark.usefixtures("scratch")

IMAGES = "model._target_=users.convnet task=classification data=image_folder data.image_size=8"


def score(line, folder):
    outcome = shoal(f"eval {line} run_dir={folder}")
    assert (outcome.code, outcome.err) == (0, "")
    return summary_of(folder)


@pytest.mark.slow
def test_a_language_model_is_scored_exported_and_sampled():
    Path("text.txt").write_text("één twee drie vier. " * 300, encoding="utf-8")
    line = f"{TINY} data.path=text.txt model.tie_embeddings=true optimizer.lr=0.03"
    trained = finish(f"{line} trainer.max_steps=100 trainer.precision=64-true")
    files = sorted(Path("run").rglob("*"))
    for way in ("single", "pipe trainer.devices=3", "ddp"):
        scored = score(f"run strategy={way}", way[:3])
        assert scored["val_loss"] == pytest.approx(trained["val_loss"], abs=1e-9)
    assert sorted(Path("run").rglob("*")) == files

    assert shoal("export run out/model.safetensors").code == 0
    assert "not overwritten" in shoal("export run out/model.safetensors").err
    model = TransformerLM(256, 16, layers=2, dim=16, tie_embeddings=True).double()
    model.load_state_dict(load_file("out/model.safetensors"), strict=True)
    Path("text.txt").unlink()
    Path("other.txt").write_text("drie vier.")
    tokens = torch.tensor([list(b"drie vier.")])
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
    assert score("run data.path=other.txt", "other")["val_loss"] == pytest.approx(loss.item())

    text = list(b"drie vier. ")
    for _ in range(22):
        text.append(int(model(torch.tensor([text[-16:]]))[0, -1].argmax()))
    greedy = shoal("generate run temperature=0 max_tokens=22", "prompt=drie vier. ")
    assert greedy.out == bytes(text).decode(errors="replace") + "\n"
    assert "én tw" in greedy.out
    assert shoal("generate run top_k=1 temperature=9 max_tokens=22", "prompt=drie vier. ") == greedy
    wild = [shoal(f"generate run temperature=9 seed={seed} prompt=a=[,").out for seed in (0, 0, 1)]
    assert wild[0] == wild[1] != wild[2]
    assert wild[0].startswith("a=[,")
    assert "Try temperature=1." in shoal("generate run temp=1").err
    assert "0 or more" in shoal("generate run temperature=-1").err


@pytest.mark.slow
def test_a_classifier_is_scored_by_class_names_and_gets_a_new_head():
    make_photos("photos", "abc", 18)
    finish(f"{IMAGES} data.path=photos trainer.max_steps=2")
    make_photos("some", "c", 3)
    make_photos("other", "xyz", 9)
    make_photos("more", "abcd", 12)
    make_photos("split/val", "c", 3)
    some = score("run data.path=some strategy=ddp", "scored")
    assert (some["val_samples"], some["classes"]) == (3, ["a", "b", "c"])
    assert score("run data.path=split", "held")["val_loss"] == pytest.approx(some["val_loss"])
    assert "has classes that the training images do not" in shoal("eval run data.path=other").err
    assert "no tokenizer" in shoal("generate run").err

    assert shoal("export run old.safetensors").code == 0
    old = {k: v for k, v in load_file("old.safetensors").items() if k.endswith(("weight", "bias"))}
    for data, source in (("photos", "run"), ("other", "old.safetensors"), ("more", "run")):
        line = f"{IMAGES} data.path={data} init_from={source} optimizer.lr=0 strategy=pipe"
        outcome = train(f"{line} trainer.max_steps=1 run_dir=from_{data}")
        assert (outcome.code, "starts anew" in outcome.out) == (0, data != "photos")
        new = load_weights(f"from_{data}")
        same = {name for name in old if torch.equal(old[name], new[name])}
        assert old.keys() - same == (set() if data == "photos" else {"10.weight", "10.bias"})
    assert "do not fit the model" in train("init_from=old.safetensors").err


@pytest.mark.slow
def test_weights_start_a_pipeline_as_they_do_one_process():
    finish(f"{TINY} trainer.max_steps=2 model.tie_embeddings=true")
    line = f"{TINY} model.tie_embeddings=true init_from=run trainer.max_steps=1 optimizer.lr=0"
    finish(f"{line} strategy=pipe seed=1", "next")
    assert_same_weights([load_weights("next")], load_weights("run"), tolerance=0)


@pytest.mark.parametrize(
    "line",
    ["eval nope", "generate nope", "export nope a.safetensors", "train resume=nope"],
)
def test_a_run_that_is_not_there_is_named(line):
    outcome = shoal(line)
    assert (outcome.code, outcome.err.startswith("nope does not exist.")) == (1, True)
