"""Hugging Face models, made small here. scripts/check_pretrained.py tries real ones."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from commands import finish, shell, shoal, train
from configs import run_spec

from shoal.models import HFCausalLM, hf_files
from shoal.strategies import build_deferred
from shoal.strategies.model.deferred_init import materialize, set_initial_weights
from shoal.trainer.checkpoints import load_weights

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = pytest.mark.usefixtures("scratch")

WORDS = ["<|endoftext|>", "one", "two", "three", "four"]
SIZES = {"vocab_size": 7, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 0}
SIZES |= {"initializer_range": 0.3}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES),
    "llama": lambda: transformers.LlamaConfig(**LLAMA),
    "tied_llama": lambda: transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True),
}


def make(kind):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
    model.save_pretrained("base", max_shard_size="5KB" if kind == "llama" else "1GB")
    coder = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=coder).save_pretrained("base")
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_gives_transformers_logits(kind):
    expected, tokens = make(kind), torch.randint(7, (3, 11))
    model = HFCausalLM("base").eval()
    torch.testing.assert_close(model(tokens), expected(tokens).logits)
    assert (model.head.out.weight is model.embed.tokens.weight) == (kind != "llama")


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_layer_reads_only_its_own_weights(kind, monkeypatch):
    make(kind)
    read, keys = hf_files.read_tensor, []
    monkeypatch.setattr(hf_files, "read_tensor", lambda p, key: keys.append(key) or read(p, key))
    model = build_deferred(lambda: HFCausalLM("base"))
    set_initial_weights(model, model.pretrained_weights())
    materialize(model.block1)
    assert len(keys) == len(list(model.block1.parameters()))
    assert all(".1." in key for key in keys)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "strategy"), [("gpt2", "ddp"), ("tied_llama", "pipe")])
def test_fine_tunes_and_exports_a_folder_that_transformers_opens(kind, strategy):
    make(kind)
    Path("text.txt").write_text("one two three four " * 200)
    line = "model=hf_causal_lm model.name=base data.path=text.txt data.seq_len=8 data.batch_size=8"
    summary = finish(f"{line} strategy={strategy} trainer.max_steps=40 optimizer.lr=0.02")
    assert summary["val_loss"] < 0.2
    shutil.rmtree("base")
    if strategy == "ddp":
        assert train("resume=run strategy=single trainer.max_steps=41").code == 0
        assert "name: base" in Path("run/config.yaml").read_text()
    generated = shoal("generate run temperature=0 max_tokens=3", "prompt=one two")
    assert generated.out == "one two three four one\n"
    assert shoal("export run tuned").code == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        "tuned", output_loading_info=True
    )
    assert not any(report.values())
    prompt = transformers.AutoTokenizer.from_pretrained("tuned")("one two", return_tensors="pt")
    assert model.generate(prompt.input_ids, max_new_tokens=3)[0].tolist() == [1, 2, 3, 4, 1]


@pytest.mark.parametrize(
    "model",
    [
        "model=hf_causal_lm model.name=base",
        "model=hf_causal_lm model.name=base model._target_=toys.SameArguments",
        "model._target_=toys.OwnArguments",
        "model._target_=toys.from_a_function +model.name=base",
    ],
)
def test_a_subclass_or_a_wrapper_gets_the_tokenizer_and_the_rate_too(model):
    make("gpt2")
    Path("text.txt").write_text("one two three four " * 20)
    config = run_spec(f"{model} data.path=text.txt data.seq_len=8").config
    assert (config.data.node["tokenizer"], config.optimizer["lr"]) == ("base", 5e-5)


def test_a_model_without_its_pretrained_weights_keeps_the_usual_rate():
    make("gpt2")
    line = "model=hf_causal_lm model.name=base model.pretrained=false data.seq_len=8"
    Path("text.txt").write_text("one two three four " * 20)
    config = run_spec(f"{line} data.path=text.txt").config
    assert (config.data.node["tokenizer"], config.optimizer["lr"]) == ("base", 0.003)


@pytest.mark.slow
def test_a_subclass_with_a_parameter_of_its_own_trains_and_outlives_its_base():
    expected = make("gpt2").lm_head.weight
    Path("text.txt").write_text("one two three four " * 20)
    line = "model._target_=toys.OwnArguments +model.gain=3 data.path=text.txt data.seq_len=8"
    finish(f"{line} trainer.max_steps=1")
    shutil.rmtree("base")
    assert train("resume=run trainer.max_steps=2").code == 0
    weights = load_weights("run")
    torch.testing.assert_close(weights["head.out.weight"], expected, rtol=0, atol=1e-3)
    assert weights["head.gain"].tolist() == [3]
    assert shoal("generate run max_tokens=1", "prompt=one two").out.startswith("one two")
    assert "has no place for head.gain" in shoal("export run tuned").err
    assert not Path("tuned").exists()


@pytest.mark.slow
def test_it_is_deferred_in_a_process_that_has_yet_to_import_transformers():
    make("llama")
    script = "from shoal import models, strategies\n"
    script += "model = strategies.build_deferred(lambda: models.HFCausalLM('base'))\n"
    script += "assert all(parameter.is_meta for parameter in model.parameters())"
    outcome = shell(sys.executable, "-c", script)
    assert outcome.code == 0, outcome.err


def test_another_architecture_is_refused_by_name():
    Path("base").mkdir()
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    Path("base/config.json").write_text(json.dumps(config))
    outcome = train("model=hf_causal_lm model.name=base")
    assert outcome.code == 1
    assert outcome.err.startswith("model.name=base is T5ForConditionalGeneration (t5), which")
