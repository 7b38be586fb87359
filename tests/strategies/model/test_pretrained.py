"""Plain `from_pretrained` in a constructor gives what it gives without Shoal, but later."""

import copy
import json
import sys
from pathlib import Path

import llamas
import peft
import pytest
import safetensors.torch
import torch
import transformers
from chats import CONFIGS, make_model
from commands import shell
from torch import nn

from shoal.models import AutoCausalLM
from shoal.strategies import ShoalError, build_deferred
from shoal.strategies.errors import ShoalWarning
from shoal.strategies.model import pretrained
from shoal.strategies.model.deferred_init import materialize, named_tensors
from shoal.strategies.profiling.meta_weights import MetaWeights

pytestmark = pytest.mark.usefixtures("scratch")

load = transformers.AutoModelForCausalLM.from_pretrained
LOADERS = {"plain": lambda: load("base"), "shoal": lambda: AutoCausalLM("base")}


def deferred(factory):
    model = build_deferred(factory)
    assert all(parameter.is_meta for parameter in model.parameters())
    return model


def edit_weights(change):
    weights = safetensors.torch.load(Path(file := "base/model.safetensors").read_bytes())
    safetensors.torch.save_file(change(weights), file, {"format": "pt"})


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=["stored", "bfloat16"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_every_parameter_and_buffer_is_that_of_transformers(kind, options):
    make_model(kind)
    model, expected = deferred(lambda: load("base", **options)), load("base", **options)
    found = dict(named_tensors(materialize(model)))
    torch.testing.assert_close(found, dict(named_tensors(expected)), rtol=0, atol=0)
    assert pretrained.pretrained_parameters(model) == set(model.parameters())


def test_a_measurement_draws_a_large_matrix_on_the_device_and_reads_none(monkeypatch):
    llamas.build(vocab_size=1024).save_pretrained("base")
    monkeypatch.setattr(pretrained, "read_tensor", lambda *_: pytest.fail("It was read."))
    model = deferred(lambda: load("base"))
    with llamas.Operators() as seen:
        drawn = MetaWeights(model, torch.device("cpu"), None).copy_of(model.lm_head.weight)
    assert drawn.std().item() == pytest.approx(0.02, rel=0.1)
    assert {"aten::_to_copy", "aten::copy_"}.isdisjoint(seen.counts())


def test_a_new_head_is_drawn_as_transformers_draws_it():
    sizes = {"dim": 32, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 9}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained("base")
    classifier = transformers.AutoModelForSequenceClassification
    with pytest.warns(ShoalWarning, match="base has no classifier, pre_classifier, which starts"):
        model = materialize(deferred(lambda: classifier.from_pretrained("base")))
    assert model.pre_classifier.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert model.distilbert.embeddings.position_ids[0].tolist() == list(range(512))
    assert pretrained.pretrained_parameters(model) == set(model.distilbert.parameters())


def with_new_tokens(model):
    model.resize_token_embeddings(270)
    return model


def halved(model):
    model.model.norm.weight.data /= 2
    return model


CHANGES = {
    "peft": lambda m: peft.get_peft_model(m, peft.LoraConfig(r=2, target_modules=["q_proj"])),
    "resized": with_new_tokens,
    "part": lambda model: model.model,
    "edited": halved,
    "copied": copy.deepcopy,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("loader", LOADERS)
def test_the_model_is_an_ordinary_one_afterwards(loader, change):
    make_model()
    model = materialize(deferred(lambda: CHANGES[change](LOADERS[loader]()))).eval()
    tokens, expected = torch.arange(9)[None], CHANGES[change](load("base"))
    assert torch.equal(model(tokens)[0][..., :260], expected(tokens)[0][..., :260])
    if (loader, change) == ("shoal", "resized"):
        assert json.loads(model.assets()["config.json"])["vocab_size"] == 270


@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_missing_weight_is_refused(loader, key):
    make_model()
    edit_weights(lambda weights: {name: w for name, w in weights.items() if name != key})
    with pytest.raises(ValueError, match=f"weight {key}"):
        build_deferred(LOADERS[loader])
    assert deferred(lambda: load("base", output_loading_info=True)[0])


@pytest.mark.parametrize("place", [None, "text_config"])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_quantised_model_is_refused_wherever_its_config_says_so(loader, place):
    make_model()
    fp8, file = {"quantization_config": {"quant_method": "fp8"}}, Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | ({place: fp8} if place else fp8)))
    with pytest.raises((ShoalError, ValueError), match="base is quantised"):
        build_deferred(LOADERS[loader])


def test_an_adapters_folder_is_deferred_too():
    make_model()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (expected := peft.get_peft_model(load("base"), config)).save_pretrained("adapter")
    model, tokens = materialize(deferred(lambda: load("adapter"))), torch.arange(9)[None]
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


def test_an_encoder_that_is_made_a_decoder_gets_new_cross_attention():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained("base")
    join = transformers.EncoderDecoderModel.from_encoder_decoder_pretrained
    layer = materialize(deferred(lambda: join("base", "base"))).decoder.bert.encoder.layer[0]
    assert layer.crossattention.self.query.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_weights_from_a_file_count_as_pretrained_and_a_copy_of_random_ones_does_not():
    torch.save(nn.Linear(2, 2).state_dict(), "weights.pt")

    def three():
        layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
        layers[0].load_state_dict(torch.load("weights.pt"))
        layers[2].load_state_dict(layers[1].state_dict())
        return layers

    model = materialize(build_deferred(three))
    assert pretrained.pretrained_parameters(model) == set(model[0].parameters())
    assert torch.equal(model[0].weight, torch.load("weights.pt")["weight"])


@pytest.mark.slow
def test_a_constructor_may_be_the_first_to_import_transformers():
    make_model()
    script = """
from shoal.strategies import build_deferred
def make():
    from transformers import AutoModelForCausalLM
    return AutoModelForCausalLM.from_pretrained("base")
assert all(parameter.is_meta for parameter in build_deferred(make).parameters())
assert not any(parameter.is_meta for parameter in make().parameters())
"""
    outcome = shell(sys.executable, "-c", script)
    assert outcome.code == 0, outcome.err
