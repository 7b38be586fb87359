"""Runs of `HFCausalLM` that were stored when it was a Sequential, with other names for its layers.

Release 01f22cb wrote `stored_01f22cb_sequential`, so never make it anew. Each run was stopped after
two steps in float64. Beside it is what that release exported, generated and trained next.

    ema    a subclass of GPT-2 in a pipeline, with callbacks=ema, freeze and param_groups
    lora   Llama on conversations, with lora.targets and lora.also_train
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from cases import assert_same_weights
from commands import shoal, summary_of
from configs import run_spec
from safetensors.torch import load_file, save_file
from stored_subclass import Scaled
from torch import nn

from shoal.models import HFCausalLM
from shoal.trainer.checkpoints import load_weights, weights
from shoal.trainer.tuning.patterns import parameters_matching

FINAL_LOSS = {"ema": 1.7486598869192664, "lora": 6.0725762435667745}
# transformers computes Llama's norms and rotations in float32, whatever the model's type.
TOLERANCE = {"ema": 1e-9, "lora": 1e-6}
BUILD = {"ema": Scaled, "lora": lambda: HFCausalLM("llama")}


@pytest.fixture(autouse=True)
def _stored_runs(scratch):
    stored = Path(__file__).with_name("stored_01f22cb_sequential")
    shutil.copytree(stored, scratch, dirs_exist_ok=True)


def weights_in(file, run):
    """The file's weights, under today's names."""
    stored = load_file(file)
    model = BUILD[run]().to(next(iter(stored.values())).dtype)
    model.load_state_dict(stored)
    return model.state_dict()


def succeed(line):
    outcome = shoal(line)
    assert (outcome.code, outcome.err) == (0, "")
    return outcome.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "split"),
    [
        ("ema", ""),
        ("ema", "strategy=single"),
        ("ema", "strategy=fsdp"),
        ("lora", ""),
        ("lora", "strategy=pipe chunks=2"),
        ("lora", "strategy=fsdp"),
    ],
)
def test_it_resumes_to_its_recorded_weights(run, split):
    for steps in (3, 4) if not split else (4,):  # the second from a save with today's names
        assert "has changed" not in succeed(f"train resume={run} trainer.max_steps={steps} {split}")
    assert summary_of(run)["val_loss"] == pytest.approx(FINAL_LOSS[run], abs=TOLERANCE[run])
    succeed(f"export {run} now.safetensors")
    expected = weights_in(f"{run}_after_4_steps.safetensors", run)
    assert_same_weights([load_file("now.safetensors")], expected, TOLERANCE[run])


@pytest.mark.slow
@pytest.mark.parametrize("run", BUILD)
def test_it_is_scored_and_exported_and_generates_as_it_did(run):
    succeed(f"eval {run} run_dir=scored")
    assert summary_of("scored")["val_loss"] == pytest.approx(summary_of(run)["val_loss"], abs=1e-6)
    succeed(f"export {run} now.safetensors")
    now, then = (weights_in(f"{name}.safetensors", run) for name in ("now", f"{run}_exported"))
    assert_same_weights([now], then, tolerance=0)
    text = shoal(f"generate {run} temperature=0 max_tokens=6", "prompt=one two").out
    assert text == Path(f"{run}_generated.txt").read_text("utf-8")


def test_an_adapter_predicts_as_it_did():
    assert shoal("predict lora data.path=questions.jsonl out=now.csv max_tokens=4").code == 0
    rows = [row.rpartition(",")[0] for row in Path("now.csv").read_text().splitlines()]
    assert rows == Path("lora_predicted.csv").read_text().splitlines()  # which has no `cut_off`


def test_an_adapter_is_exported_for_transformers_own_class():
    import peft

    succeed("export lora merged")
    succeed("export lora adapter adapter=true")
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(8)[None]
    expected = HFCausalLM("llama")
    expected.load_state_dict(load_file("lora_exported.safetensors"))
    for model in (load("merged"), peft.PeftModel.from_pretrained(load("llama"), "adapter")):
        torch.testing.assert_close(model(tokens).logits, expected(tokens))


def test_an_adapter_on_another_base_is_still_refused():
    base = transformers.AutoModelForCausalLM.from_pretrained("llama")
    base.lm_head.weight.data += 1
    base.save_pretrained("llama")
    assert "weights are not those of llama" in shoal("export lora now.safetensors").err


@pytest.mark.slow
@pytest.mark.parametrize("source", ["ema", "ema_exported.safetensors"])
def test_it_starts_a_new_run(source):
    line = "train model._target_=stored_subclass.Scaled data.path=text.txt data.seq_len=4"
    succeed(f"{line} optimizer.lr=0 trainer.max_steps=1 init_from={source} run_dir=next")
    expected = {k: w.float() for k, w in weights_in("ema_exported.safetensors", "ema").items()}
    assert_same_weights([load_weights("next")], expected, tolerance=0)


def test_a_module_that_holds_the_model_takes_its_stored_weights():
    stored = {f"lm.{k}": w for k, w in load_file("lora_exported.safetensors").items()}
    save_file(stored, "held.safetensors")
    started, loaded = (nn.ModuleDict({"lm": HFCausalLM("llama")}).double() for _ in range(2))
    weights.initialise(started, "held.safetensors", None)
    loaded.load_state_dict(stored)
    for model in (started, loaded):
        assert torch.equal(model["lm"].lm_head.weight, stored["lm.head.out.weight"])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_parameters_keep_their_order_by_which_torch_stores_an_optimizer(name):
    model = HFCausalLM(name)
    layers = [model.former_name(key).split(".")[:2] for key, _ in model.named_parameters()]
    expected = {
        "gpt2": "embed.tokens embed.positions block0.inner block1.inner head.norm",
        "llama": "embed.tokens block0.inner block1.inner head.norm head.out",
    }
    assert list(dict.fromkeys(map(".".join, layers))) == expected[name].split()


@pytest.mark.parametrize(
    ("former", "today"),
    [("embed", "embed_tokens"), ("block1", "layers.1"), ("*head*", ["model.norm", "lm_head"])],
)
def test_a_pattern_matches_by_either_name(former, today):
    model = HFCausalLM("llama")
    assert parameters_matching(model, former, "freeze") == parameters_matching(model, today, "key")


@pytest.mark.parametrize(
    ("name", "former", "today"),
    [("gpt2", [1, 3], [2, 4]), ("llama", [2, 2], [2, 3]), ("gpt2", [3, 3], [3, 3])],
)
def test_a_balance_that_counts_the_former_layers_cuts_where_it_did(name, former, today):
    line = f"model._target_=shoal.models.HFCausalLM +model.name={name} data.path=text.txt"
    balance = json.dumps(former, separators=(",", ":"))
    spec = run_spec(f"{line} data.seq_len=4 strategy=pipe strategy.balance={balance}")
    assert spec.config.strategy.balance == today


def test_a_subclass_says_where_its_own_parameter_used_to_be():
    class Moved(Scaled):
        def former_name(self, name):
            return "head.gain" if name == "gain" else super().former_name(name)

    stored = load_file("ema_exported.safetensors")
    stored["head.gain"] = stored.pop("gain")
    save_file(stored, "moved.safetensors")
    weights.initialise(model := Moved().double(), "moved.safetensors", None)
    assert torch.equal(model.gain, stored["head.gain"])
