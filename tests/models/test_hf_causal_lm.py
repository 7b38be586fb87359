"""Hugging Face models, made small here. scripts/check_pretrained.py tries real ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import finish, shoal, train

from shoal.models import HFCausalLM, hf_files
from shoal.strategies import build_deferred
from shoal.strategies.model.deferred_init import materialize, set_initial_weights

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


def test_another_architecture_is_refused_by_name():
    Path("base").mkdir()
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    Path("base/config.json").write_text(json.dumps(config))
    outcome = train("model=hf_causal_lm model.name=base")
    assert outcome.code == 1
    assert outcome.err.startswith("model.name=base is T5ForConditionalGeneration (t5), which")
