"""Each job from its one line: its figures against plain transformers, its splits and commands."""

import csv
import json
import math
import shutil
from pathlib import Path

import chats
import llamas
import peft
import pytest
import torch
import torch.nn.functional as F
from commands import at_step, finish, scalars, shoal, train
from text_jobs import LINES, load, log_probability, make_all, read, write

from shoal.trainer.checkpoints import load_weights
from shoal.trainer.checkpoints.tensor_store import Reader
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.system.terminal import printable

pytestmark = pytest.mark.slow
SHORT = "trainer.max_steps=3 optimizer.lr=3e-3 data.batch_size=8"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("jobs"))
        make_all()
    return folder


@pytest.fixture(autouse=True)
def with_files(scratch, files):
    shutil.copytree(files, scratch, dirs_exist_ok=True)


def done(line):
    outcome = shoal(line)
    assert outcome.code == 0, outcome.err
    return outcome.out


def trained(name, more=""):
    """It is validated on all of its records, and exported to `out`."""
    shutil.copy(LINES[name].split("data.path=")[1].split()[0], "val.jsonl")
    summary = finish(f"{LINES[name]} {SHORT} data.val_path=val.jsonl {more}")
    done("export run out")
    return summary, read("val.jsonl")


def predictions(path="val.jsonl", more=""):
    done(f"predict run data.path={path} out=out.csv {more}")
    with open("out.csv", newline="") as file:
        return list(csv.DictReader(file))


def assert_figures(summary, **expected):
    found = {name: summary[f"val_{name}"] for name in expected}
    assert found == pytest.approx(
        {name: float(value) for name, value in expected.items()}, rel=1e-4, abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, split) for name in LINES for split in ("pipe chunks=4", "fsdp chunks=2")),
        ("dpo", "pipe lora.rank=2 task.share_prompt=false task.loss_type=ipo checkpoint=always"),
        ("reward", "pipe chunks=4 task.share_prompt=true"),
        ("dpo", "ddp strategy.context_parallel=2"),
        ("distillation", "ddp strategy.tensor_parallel=2"),
        ("embedding", "pipe strategy.stages=2 trainer.devices=4 schedule=zero_bubble lora.rank=2"),
    ],
)
def test_a_split_gives_the_weights_of_one_process(name, split):
    done(
        f"verify {LINES[name]} data.batch_size=8 optimizer=sgd optimizer.lr=0.1 verify.steps=2 "
        f"strategy={split}"
    )


@pytest.mark.parametrize(
    "more",
    [
        "task.share_prompt=true strategy=pipe",
        "task.share_prompt=false task.loss_type=ipo lora.rank=2",
    ],
)
def test_dpo(more):
    summary, records = trained("dpo", more)
    scores = torch.tensor(
        [
            [
                [log_probability(*model, r["prompt"], r[key]) for key in ("chosen", "rejected")]
                for r in records
            ]
            for model in (load("ForCausalLM", "out"), load("ForCausalLM", "base"))
        ]
    )
    ratios, lengths = scores[0, ..., 0] - scores[1, ..., 0], scores[0, ..., 1]
    margins = -0.1 * ratios.diff()
    losses = (-(ratios / lengths).diff() - 5).square() if "ipo" in more else -F.logsigmoid(margins)
    chosen = 0.1 * ratios[:, 0].mean()
    assert_figures(
        summary,
        loss=losses.mean(),
        margin=margins.mean(),
        accuracy=(margins > 0).double().mean(),
        reward_chosen=chosen,
    )
    curves = scalars("run")
    assert curves["train/loss"][1] == pytest.approx(25 if "ipo" in more else math.log(2), rel=1e-5)
    assert (curves["train/margin"][3] > 0, summary["fused_head"], summary["passes"]) == (
        True,
        True,
        1,
    )
    assert len(predictions(more="max_tokens=2")) == len(records)


def test_the_references_scores_are_not_rounded_to_the_runs_precision():
    line = f"{LINES['dpo']} trainer.precision=bf16-true trainer.max_steps=1 data.batch_size=1"
    assert finish(f"{line} data.val_fraction=0")["train_loss"] == pytest.approx(
        math.log(2), abs=1e-6
    )


def test_dpo_resumes_without_its_reference_until_a_pair_is_new():
    line = f"{LINES['dpo']} {SHORT} trainer.max_steps=5"
    finish(line, "whole")
    assert "reference model scores" in train(f"{line} {at_step(4)} run_dir=run").out
    chats.make_model(seed=5)
    assert "reference model" not in done("train resume=run callbacks=none strategy=ddp")
    torch.testing.assert_close(load_weights("run"), load_weights("whole"), atol=1e-4, rtol=1e-3)
    write("new.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert "weights that it began with have changed" in shoal("eval run data.path=new.jsonl").err
    chats.make_model()
    assert "scores 1 pair" in done("eval run data.path=new.jsonl")


@pytest.mark.parametrize("shares", [True, False])
def test_a_reward_model(shares):
    summary, records = trained(
        "reward", f"task.share_prompt={shares} lora.rank={2 * shares or 'null'}"
    )
    model, tokenizer = load("ForSequenceClassification", "out")
    texts = [
        r["prompt"] + r[key] + tokenizer.eos_token
        for r in records
        for key in ("chosen", "rejected")
    ]
    scores = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts])
    margins = scores[::2] - scores[1::2]
    assert_figures(
        summary, loss=-F.logsigmoid(margins).mean(), accuracy=(margins > 0).double().mean()
    )
    assert [float(row["score"].lstrip("'")) for row in predictions()] == pytest.approx(
        scores.tolist(), abs=1e-5
    )


@pytest.mark.parametrize("kind", ["class", "classes", "number"])
def test_a_classifier(kind):
    names, texts = ["a", "b", "c"], [record["text"] for record in read("labelled.jsonl")]
    labels = {
        "class": lambda i: names[i % 3],
        "classes": lambda i: names[i % 2 : i % 4],
        "number": lambda i: i / 8,
    }
    write(
        "labelled.jsonl", [{"text": text, "label": labels[kind](i)} for i, text in enumerate(texts)]
    )
    summary, records = trained("classifier", "lora.rank=2 strategy=ddp" if kind == "class" else "")
    model, tokenizer = load("ForSequenceClassification", "out")
    given = [record["label"] for record in records]
    true = given if kind == "number" else [[float(name in own) for name in names] for own in given]
    inputs, true = tokenizer(texts, padding=True, return_tensors="pt"), torch.tensor(true)
    output, rows = (
        model(**inputs, labels=true.argmax(1) if kind == "class" else true),
        predictions(),
    )
    assert ([row["input"] for row in rows], summary["val_loss"]) == (
        texts,
        pytest.approx(output.loss.item(), rel=1e-5),
    )
    if kind == "number":
        assert [float(row["score"]) for row in rows] == pytest.approx(
            output.logits[:, 0].tolist(), abs=1e-5
        )
        return
    chosen = output.logits > 0 if kind == "classes" else F.one_hot(output.logits.argmax(1), 3) > 0
    f1 = 2 * (chosen * true).sum(0) / (chosen.sum(0) + true.sum(0))
    assert_figures(summary, f1=f1.mean(), accuracy=(chosen == true).all(1).double().mean())
    assert [[name in row["label"] for name in names] for row in rows] == chosen.tolist()
    if kind == "class":
        done("export run adapter adapter=true")
        adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            "adapter", num_labels=3
        )
        torch.testing.assert_close(adapted(**inputs).logits, output.logits)
        assert "writes no text" in shoal("generate run prompt=a").err


def test_sequence_to_sequence():
    summary, records = trained("seq2seq", "data.prefix=say:")
    model, tokenizer = load("ForSeq2SeqLM", "out")
    sources = ["say:" + record["source"] for record in records]
    batch = tokenizer(
        sources, text_target=[r["target"] for r in records], padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    assert_figures(summary, loss=model(**batch).loss)
    tokens = model.generate(
        **tokenizer(sources[0], return_tensors="pt"), max_new_tokens=5, suppress_tokens=[259]
    )
    expected = tokenizer.decode(tokens[0], skip_special_tokens=True).lstrip()
    assert predictions(more="max_tokens=5")[0]["answer"] == expected
    shown = shoal("generate run max_tokens=5", f"prompt={records[0]['source']}").out
    assert shown == printable(expected) + "\n"


def test_embeddings():
    Path("bert/pool").mkdir()
    Path("bert/pool/config.json").write_text('{"pooling_mode_cls_token": true}')
    Path("bert/modules.json").write_text(
        '[{"path": "pool", "type": "sentence_transformers.models.Pooling"}]'
    )
    summary, records = trained("embedding", "strategy=pipe chunks=4 data.val_batch_size=24")
    model, tokenizer = load("", "out")
    columns = (
        tokenizer([r[key] for r in records], padding=True, return_tensors="pt")
        for key in records[0]
    )
    sources, *others = (model(**column).last_hidden_state[:, 0] for column in columns)
    scores = F.normalize(sources) @ F.normalize(torch.cat(others)).T / 0.05
    ranks = (scores >= scores.diagonal()[:, None]).sum(1).double()
    assert_figures(
        summary,
        loss=F.cross_entropy(scores, torch.arange(24)),
        mrr=(1 / ranks).mean(),
        recall_at_1=(ranks == 1).double().mean(),
    )
    vectors = [[float(cell) for cell in list(row.values())[1:]] for row in predictions()]
    torch.testing.assert_close(torch.tensor(vectors), sources, atol=1e-4, rtol=1e-4)
    assert json.loads(Path("out/1_Pooling/config.json").read_text())["pooling_mode_cls_token"]
    write("long.jsonl", [{"source": "a" * 200}])
    assert "first 128 tokens of 1 input" in done("predict run data.path=long.jsonl out=long.csv")
    # It is called three times, and yet each rank holds only its share.
    assert sum(summary["balance"]) == 6


@pytest.mark.parametrize("teacher", ["teacher", "taught"])
def test_distillation(teacher):
    if teacher == "taught":  # a run, and one of LoRA
        finish(
            "model=hf_causal_lm model.name=teacher data=chat data.path=chats.jsonl lora.rank=2 "
            f"{SHORT}",
            "taught",
        )
        done("export taught taught_model")
    more = f"task.teacher={teacher} " + (
        "strategy=pipe callbacks=ema" if teacher == "teacher" else "lora.rank=2"
    )
    summary, _ = trained("distillation", more)
    (student, _), (theirs, _) = (
        load("ForCausalLM", "out"),
        load("ForCausalLM", teacher + "_model" * (teacher == "taught")),
    )
    losses = []
    for tokens, _, targets in load_chat("val.jsonl", tokenizer="base", val_fraction=0)[0]:
        ours, taught = (model(tokens[None]).logits[0, targets >= 0] for model in (student, theirs))
        divergences = F.kl_div(
            (ours / 2).log_softmax(1), (taught / 2).softmax(1), reduction="none"
        ).sum(1)
        losses.append(
            0.75 * 4 * divergences
            + 0.25 * F.cross_entropy(ours, targets[targets >= 0], reduction="none")
        )
    assert_figures(summary, loss=torch.cat(losses).mean())
    assert summary["fused_head"]
    assert [
        key for key in Reader(Path("run/checkpoints/step_3")).meta_tensors if "teacher" in key
    ] == []
    done("train resume=run trainer.max_steps=4")
    if teacher == "teacher":
        chats.make_model("gpt2", "teacher", seed=2)
        assert "have changed" in shoal("eval run").err


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        (
            "model=hf_causal_lm model.name=base data=text_pairs data.path=pairs.jsonl",
            "model=hf_seq2seq",
        ),
        (
            "model=hf_causal_lm model.name=base data=labelled_text data.path=labelled.jsonl",
            "model=hf_text_classifier",
        ),
        (f"{LINES['dpo']} task=language_model", "task=dpo"),
        (f"{LINES['distillation']} task.teacher=null", "task.teacher=NAME"),
        ("task=distillation task.teacher=teacher", "another tokenizer"),
        (f"{LINES['dpo']} model.name=bloom task.share_prompt=true", "task.share_prompt=false"),
        (f"{LINES['dpo']} model.name=window task.share_prompt=true", "task.share_prompt=false"),
    ],
)
def test_what_does_not_fit_is_refused(line, fix):
    chats.make_model("bloom", "bloom")
    llamas.build("mistral", vocab_size=260, sliding_window=12).save_pretrained("window")
    chats.make_tokenizer("window")
    outcome = train(line)
    assert (outcome.code, fix in outcome.err) == (1, True), outcome.err


def test_a_classifier_goes_on_from_its_head_with_some_of_its_classes():
    texts = [record["text"] for record in read("labelled.jsonl")]
    write("labelled.jsonl", [{"text": t, "label": "abc"[i % 3]} for i, t in enumerate(texts)])
    trained("classifier")
    write("labelled.jsonl", [{"text": t, "label": "ac"[i % 2]} for i, t in enumerate(texts)])
    shutil.move("run", "first")
    more = "model.name=out optimizer.lr=0 lora.rank=2 strategy=pipe"
    finish(f"{LINES['classifier']} {SHORT} {more}")
    done("export run again")
    before, after = (load("ForSequenceClassification", name)[0] for name in ("out", "again"))
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(after(tokens).logits, before(tokens).logits[:, [0, 2]])
    refused = train(f"{LINES['dpo']} init_from=first run_dir=other")
    assert "try shoal export RUN FOLDER, and model.name=FOLDER" in refused.err
