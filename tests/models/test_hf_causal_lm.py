"""Hugging Face models, made small here. scripts/check_pretrained.py tries real ones."""

import copy
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import finish, shell, shoal, train
from configs import run_spec

from shoal.models import AutoCausalLM, HFCausalLM
from shoal.models.huggingface import export
from shoal.strategies import build_deferred
from shoal.strategies.model import pretrained
from shoal.strategies.model.deferred_init import materialize
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.token_cache import TokenCache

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
# transformers stores Mixtral's experts one by one, and renames GPT-NeoX's head.
OTHERS = {
    "mixtral": lambda: transformers.MixtralConfig(
        **LLAMA, num_local_experts=3, output_router_logits=True, router_aux_loss_coef=0.05
    ),
    "gpt_neox": lambda: transformers.GPTNeoXConfig(**SIZES, intermediate_size=24),
    "gemma2": lambda: transformers.Gemma2Config(**LLAMA, head_dim=4, final_logit_softcapping=1.0),
}


def make(kind):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config((CONFIGS | OTHERS)[kind]()).eval()
    model.save_pretrained("base", max_shard_size="5KB" if kind == "llama" else "1GB")
    coder = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=coder).save_pretrained("base")
    return model


@pytest.mark.parametrize("kind", [*CONFIGS, "gpt_neox"])
def test_the_class_to_subclass_has_transformers_logits_and_names(kind):
    expected, tokens = make(kind), torch.randint(7, (3, 11))
    model = HFCausalLM("base").eval()
    torch.testing.assert_close(model(tokens), expected(tokens).logits)
    assert list(model.state_dict()) == list(expected.state_dict())
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == (kind in ("gpt2", "tied_llama"))


def test_a_replaced_layer_is_used_in_a_copy_too():
    make("gpt2")
    model = HFCausalLM("base")
    changed, tokens = copy.deepcopy(model), torch.randint(7, (2, 5))
    changed.lm_head = torch.nn.Linear(16, 3)
    assert (model(tokens).shape[-1], changed(tokens).shape[-1]) == (7, 3)


def test_a_layer_that_only_a_sequential_would_call_is_refused():
    make("gpt2")
    model = HFCausalLM("base")
    model.squash = torch.nn.Tanh()
    with pytest.raises(ValueError, match=r"never calls its layer squash.*Try a forward method"):
        model(torch.randint(7, (2, 5)))


def test_the_class_to_subclass_refuses_to_drop_a_balancing_loss():
    make("mixtral")
    with pytest.raises(ValueError, match=r"balancing loss.*shoal.models.AutoCausalLM"):
        HFCausalLM("base")


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_layer_reads_only_its_own_weights(kind, monkeypatch):
    make(kind)
    read, keys = pretrained.read_tensor, []
    monkeypatch.setattr(pretrained, "read_tensor", lambda p, key: keys.append(key) or read(p, key))
    model = build_deferred(lambda: HFCausalLM("base"))
    layer = materialize(
        model.get_submodule("transformer.h.1" if kind == "gpt2" else "model.layers.1")
    )
    assert len(keys) == len(list(layer.parameters()))
    assert all(".1." in key for key in keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "strategy"), [("gpt2", "ddp"), ("tied_llama", "pipe"), ("mixtral", "pipe")]
)
def test_fine_tunes_and_exports_a_folder_that_transformers_opens(kind, strategy):
    make(kind)
    Path("text.txt").write_text("one two three four " * 200)
    line = "model=hf_causal_lm model.name=base data.path=text.txt data.seq_len=8 data.batch_size=8"
    line += " chunks=2"
    summary = finish(f"{line} strategy={strategy} trainer.max_steps=40 optimizer.lr=0.02")
    assert summary["val_loss"] < 0.2
    shutil.rmtree("base")
    if strategy == "ddp":
        assert train("resume=run strategy=single trainer.max_steps=41").code == 0
        assert "name: base" in Path("run/config.yaml").read_text()
    generated = shoal("generate run temperature=0 max_tokens=3", "prompt=one two")
    assert generated.out == "one two three four one\n"
    with mock.patch.object(export, "FILE_BYTES", 1 if kind != "gpt2" else 1 << 30):
        assert shoal("export run tuned").code == 0
    assert (len(list(Path("tuned").glob("*.safetensors"))) > 3) == (kind != "gpt2")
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
    torch.testing.assert_close(weights["lm_head.weight"], expected, rtol=0, atol=1e-3)
    assert weights["lm_head.gain"].tolist() == [3]
    assert shoal("generate run max_tokens=1", "prompt=one two").out.startswith("one two")
    assert "has no place for lm_head.gain" in shoal("export run tuned").err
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


@pytest.mark.parametrize("kind", CONFIGS | OTHERS)
def test_any_family_is_transformers_own_class_with_its_weights(kind, monkeypatch):
    expected, tokens = make(kind), torch.randint(7, (3, 11))
    read, keys = pretrained.read_tensor, []
    monkeypatch.setattr(pretrained, "read_tensor", lambda p, key: keys.append(key) or read(p, key))
    model = build_deferred(lambda: AutoCausalLM("base"))
    assert (type(model), model.training) == (type(expected), True)
    assert all(parameter.is_meta for parameter in model.parameters())
    materialize(next(m for name, m in model.named_modules() if name.endswith(".1")))
    assert keys
    assert all(".1." in key for key in keys)
    for built in (materialize(model), AutoCausalLM("base")):
        torch.testing.assert_close(built.eval()(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize("load", [AutoCausalLM, HFCausalLM])
def test_a_stored_head_is_kept_although_the_config_ties_it(load):
    expected, config = make("llama"), Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    model, tokens = load("base").eval(), torch.randint(7, (2, 5))
    output = model(tokens)
    torch.testing.assert_close(getattr(output, "logits", output), expected(tokens).logits)
    assert json.loads(model.assets()["config.json"])["tie_word_embeddings"] is False


def test_weights_from_torch_save_are_read():
    expected, tokens = make("gpt2"), torch.randint(7, (2, 5))
    Path("base/model.safetensors").unlink()
    torch.save(expected.state_dict(), "base/pytorch_model.bin")
    torch.testing.assert_close(AutoCausalLM("base").eval()(tokens).logits, expected(tokens).logits)


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def refuse(*args, **kwargs):
        raise OSError from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(transformers.utils.hub, "cached_files", refuse)
    with pytest.raises(ValueError, match=r"is gated.*huggingface.co/some/model.*hf auth login"):
        AutoCausalLM("some/model")


def test_documents_begin_and_end_with_the_tokens_that_the_files_name():
    vocabulary = {word: i for i, word in enumerate(["<s>", "</s>", "<|im_end|>", "a", "b"])}
    coder = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    coder.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=coder, eos_token="<|im_end|>")
    fast.save_pretrained("base")
    Path("texts.jsonl").write_text('{"text": "a b"}\n{"text": "b"}\n')
    cache = TokenCache(Path("cache"), "base", "text", Reading())
    tokens, _ = cache.of([Path("texts.jsonl")])
    expected = [*fast("a b").input_ids, fast.eos_token_id, *fast("b").input_ids]
    assert tokens.read(range(len(tokens))).tolist() == expected == [0, 3, 4, 2, 0, 4]


@pytest.mark.slow
def test_a_mixture_of_experts_keeps_its_auxiliary_loss():
    model = make("mixtral")
    line = "model=hf_causal_lm model.name=base data._target_=toys.counting data.shuffle=false"
    line += " data.batch_size=4 trainer.max_steps=1 trainer.limit_val_batches=0"
    tokens = torch.arange(7).expand(4, 7)
    output = model(tokens[:, :-1])
    entropy = torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), tokens[:, 1:])
    summary = finish(f"{line} strategy=pipe chunks=2")
    assert summary["train_loss"] == pytest.approx(
        (entropy + 0.05 * output.aux_loss).item(), abs=1e-5
    )


def test_attention_is_transformers_choice_unless_one_is_given(tmp_path):
    transformers.LlamaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=9).save_pretrained(
        tmp_path
    )
    for chosen, expected in [(None, "sdpa"), ("eager", "eager")]:
        model = HFCausalLM(str(tmp_path), pretrained=False, attention=chosen)
        assert model.config._attn_implementation == expected
    with pytest.raises(ValueError, match="is not one of sdpa"):  # which would be code from the hub
        HFCausalLM(str(tmp_path), attention="kernels-community/flash-attn")
