"""Runs that start from pretrained weights: their defaults, revision, precision and padding."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from chats import SIZES, make_model, make_tokenizer, write_chats
from commands import finish, shoal
from configs import parsed, run_spec
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model import deferred_init
from shoal.strategies.model.deferred_init import materialize, materialized_copy, record_constructor
from shoal.strategies.verification.plain_build import build_plainly
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.worker.builders import build_model
from shoal.trainer.worker.packing_check import check_packing

pytestmark = pytest.mark.usefixtures("scratch")

load = transformers.AutoModelForCausalLM.from_pretrained
CHAT = "model=hf_causal_lm model.name=base data=chat data.path=chats.jsonl"
OWN = "model._target_=fine_tuners.WithHead data._target_=toys.counting"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (CHAT, (5e-5, 1, None, 1.0)),
        (OWN, (5e-5, 1, None, 1.0)),
        (f"{OWN} lora.rank=2 optimizer=sgd", (4e-3, 1, None, 1.0)),
        (f"{OWN} freeze=body trainer.max_steps=7", (3e-3, None, 7, 1.0)),
        (f"{OWN} optimizer.lr=0.003 trainer.gradient_clip_val=null", (3e-3, 1, None, None)),
        (f"{CHAT} model.pretrained=false", (3e-3, None, 150, None)),
        ("model=hf_causal_lm model.name=base", (5e-5, None, 150, None)),
    ],
)
def test_fine_tuning_has_defaults_of_its_own(line, expected):
    make_model()
    write_chats("chats.jsonl")
    config = run_spec(line).config
    limits = config.trainer.max_epochs, config.trainer.max_steps
    assert (config.optimizer["lr"], *limits, config.trainer.gradient_clip_val) == expected


def test_lora_trains_a_users_own_new_head_in_full():
    make_model()
    model = build_model(
        parsed(f"{OWN} lora.rank=2").model_copy(
            update={"model": {"_target_": "fine_tuners.WithHead"}}
        ),
        None,
        None,
    )
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    assert [name for name in trained if "lora_" not in name] == ["head.weight", "head.bias"]


def test_lora_on_a_frozen_body_asks_for_its_targets_and_still_trains_the_head_in_full():
    make_model()
    line = f"{OWN} model._target_=fine_tuners.frozen_body lora.rank=2"
    with pytest.raises(ShoalError, match=r"Try lora\.targets=body\."):
        run_spec(line)
    adapter = 2 * 2 * (4 * (32 + 32) + 3 * (32 + 48))
    assert run_spec(f"{line} lora.targets=body").trainable_parameters == adapter + 33 * 7


def test_a_hub_model_keeps_its_revision_when_the_branch_moves(monkeypatch):
    def publish(commit, seed):
        make_model(folder=f"hub/models--some--model/snapshots/{commit}", seed=seed)
        Path("hub/models--some--model/refs").mkdir(exist_ok=True)
        Path("hub/models--some--model/refs/main").write_text(commit)
        return load(f"hub/models--some--model/snapshots/{commit}").lm_head.weight

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    first = publish("a" * 40, seed=0)
    lines = ("model=hf_causal_lm model.name=some/model", f"{OWN} +model.name=some/model")
    configs = [run_spec(line).config for line in lines]
    assert not torch.equal(publish("b" * 40, seed=1), first)
    for config in configs:
        assert config.revisions == [f"some/model@main:{'a' * 40}"]
        embedding = next(build_model(config, None, None).parameters())
        assert torch.equal(materialized_copy(embedding), first)
    assert run_spec(lines[0]).config.revisions == [f"some/model@main:{'b' * 40}"]


def test_only_a_token_that_is_in_the_data_needs_an_embedding():
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES | {"vocab_size": 258})
    ).save_pretrained("base")
    make_tokenizer()
    Path("a.txt").write_text("words " * 50)
    line = "model=hf_causal_lm model.name=base data.path=a.txt data.seq_len=8"
    assert run_spec(line).total_steps == 2
    Path("a.txt").write_text("words " * 50 + "<|im_end|>")
    with pytest.raises(ShoalError, match="The data has the token 258, and base has only 258"):
        run_spec(line)


def test_packing_is_refused_where_positions_do_not_start_at_zero():
    config = transformers.RobertaConfig(**SIZES, intermediate_size=8, is_decoder=True)
    with pytest.raises(ShoalError, match="as if it were alone"):
        check_packing(transformers.RobertaForCausalLM(config))


@pytest.mark.slow
def test_padding_and_packing_do_not_change_a_balancing_loss():
    make_model("mixtral")
    config = json.loads((file := Path("base/config.json")).read_text())
    file.write_text(
        json.dumps(config | {"output_router_logits": True, "router_aux_loss_coef": 1.0})
    )
    write_chats("chats.jsonl", 6)
    rows = list(load_chat("chats.jsonl", tokenizer="base", val_fraction=0)[0])
    tokens, _, targets = (nn.utils.rnn.pad_sequence(p, True, -100) for p in zip(*rows, strict=True))
    output = load("base")(tokens.clamp(min=0), attention_mask=(tokens >= 0).long())
    expected = nn.functional.cross_entropy(output.logits.mT, targets) + output.aux_loss
    line = f"{CHAT} data.val_fraction=0 trainer.max_steps=1 keep_checkpoints=0"
    for number, more in enumerate(("", "data.pack=true data.seq_len=256 strategy=pipe chunks=1")):
        loss = finish(f"{line} {more}", f"run{number}")["train_loss"]
        assert loss == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["single", "pipe", "fsdp"])
def test_bfloat16_leaves_in_float32_what_transformers_does(strategy):
    make_model()
    line = "model._target_=fine_tuners.Particular data._target_=toys.counting data.batch_size=2"
    finish(f"{line} trainer.precision=bf16-true trainer.max_steps=1 strategy={strategy}")
    kept = {"inv_freq": "torch.float32", "norm": "torch.float32", "up_proj": "torch.bfloat16"}
    assert {file.stem: file.read_text() for file in Path().glob("*.dtype")} == kept


def test_the_reference_of_verify_takes_only_the_random_values_of_a_deferred_model(monkeypatch):
    def make():
        layer = nn.Linear(32, 32)
        layer.register_buffer("table", torch.arange(3.0))
        layer.order = torch.randperm(9).tolist()
        return layer

    plain, deferred = build_plainly(make, 0), materialize(record_constructor(make, 0))
    torch.testing.assert_close(plain.state_dict(), deferred.state_dict(), rtol=0, atol=0)
    assert plain.order == deferred.order
    monkeypatch.setattr(deferred_init, "like", lambda tensor, values: values * 0)
    plain = build_plainly(make, 0)
    assert (plain.table.tolist(), bool(plain.weight.all())) == ([0, 1, 2], True)


@pytest.mark.slow
def test_verify_blames_a_model_that_is_built_differently_when_it_is_deferred():
    make_model()
    line = "verify data._target_=toys.counting data.batch_size=2 verify.steps=1"
    assert shoal(f"{line} model._target_=fine_tuners.WithHead").code == 0
    assert "Cause: initialisation." in shoal(f"{line} model._target_=fine_tuners.Peeking").out


@pytest.mark.slow
def test_a_module_without_a_forward_generates_with_the_model_that_it_trains():
    make_model()
    Path("a.txt").write_text("words " * 50)
    line = "model._target_=fine_tuners.FineTuner data.path=a.txt data.seq_len=8"
    finish(f"{line} trainer.max_steps=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokens = load("base").generate(**tokenizer("wo", return_tensors="pt"), max_new_tokens=4)
    assert (
        shoal("generate run prompt=wo temperature=0 max_tokens=4").out
        == f"{tokenizer.decode(tokens[0])}\n"
    )


def test_a_module_with_a_loader_of_its_own_is_not_trained_on_the_built_in_text():
    make_model()
    with pytest.raises(ShoalError, match=r"does not call WithLoader\.train_dataloader"):
        run_spec("model._target_=fine_tuners.WithLoader")
