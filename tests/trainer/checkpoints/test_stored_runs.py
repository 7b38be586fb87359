"""What the releases stored still opens, resumes and exports.

The `stored_*` folders stand for what users have, so never make them anew. Each run was stopped
after two steps in float64. Beside it are that version's export, and its weights after two more.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import stored_code
import torch
import yaml
from cases import assert_same_weights, held_weights, make_trainer
from commands import shoal, summary_of
from safetensors import safe_open
from safetensors.torch import load_file

from shoal.models import HFCausalLM
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.data import cache as caching
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.text import load_text
from shoal.trainer.data.token_cache import TokenCache

pytestmark = pytest.mark.usefixtures("scratch")

HERE = Path(__file__).parent
FINAL_LOSS = {
    "gpt2": 2.024471768180107,
    "llama": 2.348049033048627,
    "subclass": 4.844207340022663,
    "batchnorm": 2.0513961192866703,
}
# transformers computes Llama's norms and rotations in float32, whatever the model's type.
TOLERANCE = {"llama": 1e-6}


def stored(name):
    return Path(shutil.copytree(HERE / f"stored_v1_{name}", "run"))


def final_weights(run):
    """What the run's release trained next. Those of `HFCausalLM` get transformers' names."""
    stored = load_file(run / "after_4_steps.safetensors")
    if not (assets := run / "checkpoints/step_2/assets").exists():
        return stored
    model = HFCausalLM(str(assets), pretrained=False).double()
    model.load_state_dict(stored)
    return model.state_dict()


@pytest.mark.parametrize("split", ["", pytest.param("strategy=fsdp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FINAL_LOSS)
def test_a_stored_run_resumes_to_its_recorded_weights(name, split):
    run, tolerance = stored(name), TOLERANCE.get(name, 1e-9)
    if split and name == "batchnorm":  # so that BatchNorm sees the samples that it saw
        chunks = yaml.safe_load((run / "config.yaml").read_text())["chunks"]
        split += f" strategy.sync_bn=true chunks={chunks}"
    outcome = shoal(f"train resume=run trainer.max_steps=4 {split}")
    assert (outcome.code, outcome.err) == (0, "")
    assert_same_weights([load_weights(run)], final_weights(run), tolerance)
    assert summary_of(run)["val_loss"] == pytest.approx(FINAL_LOSS[name], abs=tolerance)
    assert "has changed" not in outcome.out
    if name == "batchnorm":
        assert "counted 4 (1, 'one') [4.0, 2.0]" in outcome.out


@pytest.mark.parametrize("name", FINAL_LOSS)
def test_a_stored_run_exports_what_it_did_and_is_reported(name):
    run = stored(name)
    assert shoal("export run now.safetensors").code == 0
    files = ("now.safetensors", run / "exported.safetensors")
    assert_same_weights([load_file(files[0])], load_file(files[1]), tolerance=0)
    now, then = (safe_open(file, "pt").metadata() for file in files)
    assert now == then
    assert f"{summary_of(run)['val_loss']:.4f}" in shoal("report run").out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_stored_hugging_face_run_is_scored_and_exports_a_folder(name):
    import transformers

    run = stored(name)
    assert shoal("eval run run_dir=scored").code == 0
    assert summary_of("scored")["val_loss"] == pytest.approx(summary_of(run)["val_loss"], abs=1e-6)
    assert shoal("export run tuned").code == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert torch.equal(model.lm_head.weight, load_weights(run)["head.out.weight"])
    assert transformers.AutoTokenizer.from_pretrained("tuned")("two four").input_ids == [2, 4]


def test_stored_exported_weights_start_a_run():
    file = stored("batchnorm") / "exported.safetensors"
    line = "model._target_=stored_code.convnet task=classification data=shapes data.image_size=8"
    line += " trainer.precision=64-true trainer.max_steps=1 optimizer.lr=0 run_dir=next"
    assert shoal(f"train {line} init_from={file}").code == 0
    torch.testing.assert_close(load_weights("next")["0.weight"], load_file(file)["0.weight"])


def test_a_stock_trainers_checkpoint_of_a_pipeline_resumes():
    run = stored("lightning")
    trainer = make_trainer({"chunks": 2}, max_epochs=2, limit_val_batches=0)
    data = stored_code.regressor_data()
    trainer.fit(stored_code.Regressor(), data, ckpt_path=run / "epoch_1.ckpt")
    assert_same_weights([held_weights(trainer)], load_file(run / "after_2_epochs.safetensors"))


def test_a_stored_token_cache_is_found_and_read():
    cache = stored("token_cache")
    before = sorted(cache.rglob("*"))
    words = HERE / "stored_v1_gpt2/checkpoints/step_2/assets/tokenizer.json"
    for tokenizer, expected in (("bytes", list(b"one two four")), (str(words), [1, 2, 4])):
        tokens = TokenCache(cache, tokenizer, "text", Reading(is_older=True)).of("one two four")[0]
        assert tokens.read(range(len(tokens))).tolist() == expected
    assert sorted(cache.rglob("*")) == before


def test_a_summary_has_every_key_that_a_stored_one_has():
    then = json.loads((stored("batchnorm") / "summary.json").read_text())
    assert shoal("train resume=run trainer.max_steps=3").code == 0
    assert then.keys() <= summary_of("run").keys()


@pytest.mark.slow
def test_a_stored_hugging_face_run_resumes_under_the_command_that_made_it():
    run = stored("gpt2")
    name = yaml.safe_load((run / "config.yaml").read_text())["model"]["name"]
    line = f"train model=hf_causal_lm model.name={name} model.dropout=0 trainer.max_steps=4"
    outcome = shoal(f"{line} resume=run")
    assert (outcome.code, outcome.err) == (0, "")
    assert_same_weights([load_weights(run)], final_weights(run))


def test_transformers_own_class_starts_from_a_stored_hugging_face_run():
    run = stored("llama")
    assets, old = run / "checkpoints/step_2/assets", load_weights(run)
    old = {name: weight.float().double() for name, weight in old.items()}  # as it is built
    line = f"model=hf_causal_lm model.name={assets} model.pretrained=false data=synthetic_tokens"
    line += " data.vocab_size=5 data.seq_len=4 trainer.precision=64-true optimizer.lr=0"
    assert shoal(f"train {line} trainer.max_steps=1 init_from=run run_dir=next").code == 0
    assert torch.equal(load_weights("next")["lm_head.weight"], old["head.out.weight"])
    model = HFCausalLM(str(assets), pretrained=False).double()
    model.load_state_dict(old)
    assert_same_weights([load_weights("next")], model.state_dict(), tolerance=0)


LATER_LOSS = {"text": 5.695386771051536, "chat": 5.474510150434205}


def with_its_data(name):
    """Copies a run of release 01f22cb here, with the data, the base model and the cache it had."""
    shutil.copytree(HERE / f"stored_01f22cb_{name}", ".", dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", LATER_LOSS)
def test_a_run_on_text_or_chat_resumes_on_the_split_that_it_had(name):
    with_its_data(name)
    for steps, split in ((3, ""), (4, "strategy=pipe chunks=2")):  # the second from a new save
        outcome = shoal(f"train resume=run trainer.max_steps={steps} {split}")
        assert (outcome.code, outcome.err) == (0, "")
        assert "has changed" not in outcome.out
    assert summary_of("run")["val_loss"] == pytest.approx(LATER_LOSS[name], abs=1e-7)
    assert shoal("export run now.safetensors").err == ""
    assert_same_weights(
        [load_file("now.safetensors")], load_file("after_4_steps.safetensors"), 1e-7
    )


@pytest.mark.slow
def test_a_stored_adapter_is_scored_and_exported_as_it_was():
    with_its_data("chat")
    assert shoal("eval run run_dir=scored").err == ""
    assert summary_of("scored")["val_loss"] == pytest.approx(
        summary_of("run")["val_loss"], abs=1e-9
    )
    assert shoal("export run again adapter=true").err == ""
    now, then = (load_file(f"{name}/adapter_model.safetensors") for name in ("again", "adapter"))
    assert_same_weights([now], then, tolerance=0)


@pytest.mark.parametrize("name", LATER_LOSS)
def test_a_stored_runs_cache_entry_is_used_and_has_the_tokens_of_a_new_one(name, monkeypatch):
    with_its_data(name)
    stamps = json.loads(Path("cache/stamps.json").read_text())  # a copy has other file times
    monkeypatch.setattr(caching, "stamps_of", lambda files: stamps)
    load, options = (
        partial(load_text, "books", seq_len=16),
        {"hold_out_by": "position", "strict": False},
    )
    if name == "chat":
        load = partial(
            load_chat, "chats.jsonl", None, "run/checkpoints/step_2/assets/tokenizer.json"
        )
    found = [part.fingerprint() for part in load(cache_dir="cache", **options)]
    assert not list(Path("cache").glob("*-v2"))
    assert found == [part.fingerprint() for part in load(cache_dir="new", **options)]
