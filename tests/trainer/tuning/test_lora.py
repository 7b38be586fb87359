"""Fine-tuning on conversations, from the command line to what peft and transformers make of it."""

import csv
import io
import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from cases import ALL_CASES, assert_same_weights
from chats import CONFIGS, make_model, messages, write_chats
from commands import at_step, finish, shoal, summary_of, train
from configs import run_spec
from torch import nn

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.commands import sampling
from shoal.trainer.commands.options import SamplingOptions
from shoal.trainer.config.schema import LoraConfig
from shoal.trainer.data.tokenizer import Prompt
from shoal.trainer.tuning import lora

pytestmark = pytest.mark.usefixtures("scratch")

JOB = "model=hf_causal_lm model.name=base data=chat data.path=chats.jsonl lora.rank=2"


def loss_on_answers(model, tokenizer, chats):
    total = count = 0
    for chat in chats:
        for end in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:end], add_generation_prompt=True)[
                "input_ids"
            ]
            answer = tokenizer.encode(chat[end]["content"] + "<|im_end|>")
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
            count += len(answer)
    return total / count


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_exports_score_and_answer_as_the_run_does(kind, scratch):
    make_model(kind)
    write_chats("chats.jsonl")
    held_out = write_chats("held.jsonl", 6, seed=1)
    line = f"{JOB} data.val_path=held.jsonl optimizer.lr=0.03 trainer.max_steps=20"
    summary = finish(f"{line} strategy=pipe chunks=2")
    assert sum(w.numel() for w in load_weights("run").values()) == summary["trainable_parameters"]
    assert "trainable" in Path("run/train.log").read_text()
    (scratch / "elsewhere").mkdir()
    os.chdir("elsewhere")  # from which the run's relative paths lead nowhere
    for words in ("../merged", "../adapter adapter=true", "../merged.safetensors"):
        assert shoal(f"export ../run {words}").err == ""
    assert shoal("eval ../run run_dir=../scored").err == ""
    os.chdir(scratch)
    load, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained,
        transformers.AutoTokenizer.from_pretrained("merged"),
    )
    assert loss_on_answers(load("base"), tokenizer, held_out) > summary["val_loss"] + 0.3
    for model in (
        peft.PeftModel.from_pretrained(load("base"), "adapter"),
        merged := load("merged"),
    ):
        assert loss_on_answers(model, tokenizer, held_out) == pytest.approx(
            summary["val_loss"], abs=1e-5
        )
    assert summary_of("scored")["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-5)

    prompt = tokenizer.apply_chat_template(
        messages("why 3"), add_generation_prompt=True, return_tensors="pt"
    )
    tokens = merged.generate(**prompt, max_new_tokens=9, do_sample=False)
    expected = tokenizer.decode(
        tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
    ).lstrip()
    assert shoal("generate run temperature=0 max_tokens=9", "prompt=why 3").out == f"{expected}\n"
    Path("questions.csv").write_text("prompt\nwhy 3\n=1+1\n")
    assert shoal("predict run data.path=questions.csv max_tokens=9 out=a.csv").err == ""
    header, cut = ["input", "answer", "cut_off"], "answer" * (int(tokens[0, -1]) != 258)
    rows = list(csv.reader(io.StringIO(Path("a.csv").read_bytes().decode())))
    assert (rows[:2], rows[2][0]) == ([header, ["why 3", expected, cut]], "'=1+1")

    assert merged.generation_config.eos_token_id == [256, 258]
    os.rename("base", "moved")
    assert shoal("export run again model.name=moved").err == ""
    make_model(kind, seed=1)
    for command in ("generate run", "train resume=run"):
        assert "The base model's weights are not those of" in shoal(command).err


@pytest.mark.slow
def test_every_strategy_gives_one_process_with_packing_and_across_a_resume():
    make_model()
    write_chats("chats.jsonl", 60)
    line = f"{JOB} data.pack=true data.seq_len=128 data.batch_size=5 trainer.max_steps=4"
    line += " trainer.precision=64-true optimizer.lr=0.01 trainer.gradient_clip_val=0.1"
    line += " callbacks=ema callbacks.ema.decay=0.5"
    loss, expected = finish(line, "one")["val_loss"], load_weights("one")
    splits = [
        "pipe chunks=3 checkpoint=always",
        "fsdp chunks=2",
        "ddp_herring strategy.shard=optimizer",
    ]
    for kind, ranks in itertools.product(("all", "optimizer"), (3, 4) if ALL_CASES else ()):
        splits.append(f"ddp strategy.shard={kind} trainer.devices={ranks}")
    for number, split in enumerate(splits):
        assert finish(f"{line} strategy={split}", f"run{number}")["val_loss"] == pytest.approx(
            loss, abs=1e-9
        )
        assert_same_weights([load_weights(f"run{number}")], expected, 1e-9)
    assert train(f"{line} strategy=ddp_syncbn {at_step(2)} run_dir=moved").code == 130
    assert train("resume=moved strategy=pipe chunks=2 schedule=zbv").err == ""
    assert_same_weights([load_weights("moved")], expected, 1e-9)


@pytest.mark.slow
def test_what_is_trained():
    make_model()
    write_chats("chats.jsonl")

    def trained(more):
        return run_spec(f"{JOB} {more}").trainable_parameters

    assert trained("") == 2 * 2 * (4 * (32 + 32) + 3 * (32 + 48))
    assert trained("lora.targets=[q_proj,v_proj] freeze=layers.0") == 2 * 2 * 64
    assert trained("lora.targets=q_proj lora.also_train=model.norm") == 2 * 2 * 64 + 32
    assert run_spec(JOB).config.optimizer["lr"] == 2e-4
    with pytest.raises(ShoalError, match=r"Try lora\.targets=q_proj"):
        trained("lora.targets=q_projj")


@pytest.mark.parametrize("kind", CONFIGS)
def test_generation_gives_a_model_only_each_new_token(kind):
    torch.manual_seed(0)
    model, lengths = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval(), []
    expected = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    )
    model.config.max_position_embeddings, model.generation_config.repetition_penalty = 7, 9.0
    tokenizer = SimpleNamespace(vocab_size=260, decode=lambda ids: "".join(f"{i} " for i in ids))
    options = SamplingOptions(temperature=0, max_tokens=6)
    found = sampling.continuation(model, Prompt([1, 2, 3], tokenizer, set()), None, options, True)
    assert list(map(int, found.text.split()))[:4] == expected[0, 3:].tolist()
    assert lengths == [3, 1, 1, 1, 7, 7]  # the last have outgrown the window
    assert (found.is_cut, found.is_prompt_cut) == (True, False)


@pytest.mark.slow
def test_experts_and_biases_are_trained_alike_in_any_split_and_both_exports_agree():
    make_model("mixtral")
    make_model("qwen2", "biased")
    write_chats("chats.jsonl")
    line = f"{JOB} optimizer.lr=0.03 trainer.max_steps=2 optimizer=sgd"
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(9)[None]
    for name, more, changed in (
        ("base", "", "experts.down_proj"),
        ("biased", "lora.also_train=[bias]", "q_proj.bias"),
    ):
        finish(f"{line} model.name={name} {more} optimizer.lr=3", f"{name}-run")
        assert shoal(f"export {name}-run {name}-merged").err == ""
        assert shoal(f"export {name}-run {name}-adapter adapter=true").err == ""
        before, merged = load(name).state_dict(), load(f"{name}-merged")
        moved = [k for k, w in merged.state_dict().items() if not torch.equal(w, before[k])]
        assert any(key.endswith(changed) for key in moved)
        assert any(key.endswith("q_proj.weight") for key in moved)
        named = peft.PeftConfig.from_pretrained(f"{name}-adapter").base_model_name_or_path
        adapted = peft.PeftModel.from_pretrained(load(named), f"{name}-adapter")
        torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits)
    for split in ("pipe chunks=2 checkpoint=always", "fsdp"):
        finish(f"{line} optimizer.lr=3 strategy={split}", split[:4])
        assert_same_weights([load_weights(split[:4])], load_weights("base-run"), 1e-5)

    config = json.loads((file := Path("base/config.json")).read_text())
    file.write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert "rms_norm_eps was 1e-05, and is 0.1" in shoal("eval base-run").err


@pytest.mark.slow
def test_an_adapter_is_not_exported_for_a_base_that_it_was_not_trained_on():
    make_model()
    make_model(folder="other", seed=1)
    write_chats("chats.jsonl")
    finish(f"{JOB} init_from=other/model.safetensors trainer.max_steps=1")
    assert "trained on init_from=other/model.safetensors" in shoal("export run a adapter=true").err
    assert not Path("a").exists()


def test_frozen_layers_get_no_adapter_unless_only_they_are_named():
    def adapted(**settings):
        teacher = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)
        model = nn.ModuleDict({"student": nn.Sequential(nn.Linear(2, 2)), "teacher": teacher})
        lora.add(model, LoraConfig(rank=1, **settings), set(), 0)
        return [name.partition(".")[0] for name in model.state_dict() if "lora_A" in name]

    with pytest.warns(ShoalWarning, match="1 frozen layer alone, such as teacher.0"):
        assert adapted() == ["student"]
    assert (adapted(targets="0"), adapted(targets="teacher")) == (["student"], ["teacher"])
