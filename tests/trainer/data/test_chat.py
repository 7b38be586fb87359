import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from chats import CHATML, make_model, make_tokenizer, messages, write_chats
from configs import run_spec
from pyarrow import parquet

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.data.chat.formats import Conversation, read_conversations
from shoal.trainer.data.chat.samples import pack
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.data.chat.template import ChatTemplate
from shoal.trainer.data.sampler import LengthGroupedSampler

pytestmark = pytest.mark.usefixtures("scratch")

CHAT = messages("Add\n\n2 and 2", "Four, é")
FORMS = {
    "messages": {"messages": CHAT},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    },
    "sharegpt": {
        "conversations": [
            {"from": who, "value": m["content"]}
            for who, m in zip(("human", "gpt"), CHAT, strict=True)
        ]
    },
    "completion": {"prompt": CHAT[0]["content"], "completion": "Four, é"},
    "lists": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "alpaca": {"instruction": "Add", "input": "2 and 2", "output": "Four, é"},
}
# Like Qwen3's, it keeps only the last answer's reasoning. The next is like Llama 2's.
REASONING = CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)


def samples_of(path, **options):
    return load_chat(path, tokenizer="base", val_fraction=0, **options)[0]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_transformers_tokens_and_trains_the_answer(form):
    make_tokenizer()
    Path("a.jsonl").write_text(json.dumps(record := FORMS[form]))
    parquet.write_table(pa.Table.from_pylist([record]), "a.parquet")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    expected = tokenizer.apply_chat_template(CHAT)["input_ids"]
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        cells = [v if isinstance(v, str) else json.dumps(v) for v in record.values()]
        csv.writer(file).writerows([record, cells])
    for path in ("a.jsonl", "a.parquet", "a.csv"):
        tokens, _, targets = samples_of(path)[0]
        assert tokens.tolist() == expected[:-2]  # the last line end is no target
        assert tokenizer.decode(targets[targets != -100]) == "Four, é<|im_end|>"


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (CHATML, "<think>hm</think>a<|im_end|> b<|im_end|>"),
        (REASONING, "a<|im_end|> b<|im_end|>"),
        (BRACKETS, " <think>hm</think>a <|endoftext|> b <|endoftext|>"),
        (None, " <think>hm</think>a<|endoftext|>  b<|endoftext|>"),
    ],
    ids=["chatml", "reasoning", "brackets", "none"],
)
def test_the_answers_are_found_under_any_template(template, trained):
    make_tokenizer(template=template)
    chat = ChatTemplate("base", None)
    tokens, mask = chat.encode(
        Conversation(messages("a b", "<think>hm</think>a", "a", " b"), [1, 3])
    )
    assert chat.tokenizer.decode(tokens[mask].tolist(), with_special=True) == trained
    assert tokens[mask][-1] in chat.ends()


def test_what_is_cut_short_or_left_out_is_counted_and_an_example_is_shown():
    make_tokenizer()
    chats = [
        messages("q\x1b", "a"),
        messages("q", "a" * 50),
        messages("q" * 50, "a"),
        messages("q"),
    ]
    Path("a.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    counts, example = samples_of("a.json", seq_len=32).notices()
    assert counts.startswith(
        "2 conversations, of which 1 cut short at data.seq_len=32. Left out: 2"
    )
    assert example.endswith("q\ufffd<|im_end|>\n<|im_start|>assistant\n[[a<|im_end|>]]")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "words"}, "Line 1 of a.jsonl is not a conversation: it has text"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "from 'narrator'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "without a content"),
        ({"messages": messages("only a question")}, "No conversation in a.jsonl has an answer"),
        ({"messages": messages(*"ab" * 600)}, "more than 1,000 messages"),
    ],
)
def test_a_bad_record_is_named(record, words):
    Path("a.jsonl").write_text(json.dumps(record))
    with pytest.raises(ShoalError, match=words):
        load_chat("a.jsonl")


def test_grouping_and_packing_keep_every_sample_and_waste_little():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.7, 3003).astype(int).clip(1, 1024)
    order = list(LengthGroupedSampler(lengths, 8, seed=0))
    rows = pack(lengths.tolist(), 1024)
    assert sorted(order) == sorted(i for row in rows for i in row) == list(range(3003))
    batches = [lengths[order[start : start + 8]] for start in range(0, 3003, 8)]
    assert lengths.sum() / sum(batch.max() * len(batch) for batch in batches) > 0.92
    assert max(lengths[row].sum() for row in rows) <= 1024
    assert lengths.sum() / (1024 * len(rows)) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_conversations_have_the_loss_that_they_have_alone(kind):
    make_model(kind)
    write_chats("a.jsonl", 9)
    assert run_spec("model=hf_causal_lm model.name=base data=chat data.path=a.jsonl data.pack=true")
    assert torch.is_grad_enabled()
    model = transformers.AutoModelForCausalLM.from_pretrained("base").double()

    def loss(samples):
        input, target = samples.collate_fn(list(samples))
        logits = model(
            **input if samples.is_packed else {"input_ids": input}, use_cache=False
        ).logits
        return torch.nn.functional.cross_entropy(logits.mT, target, reduction="sum").item()

    packed = samples_of("a.jsonl", pack=True, seq_len=200)
    assert len(packed) < 5
    assert loss(packed) == pytest.approx(loss(samples_of("a.jsonl")), rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["model=hf_causal_lm model.name=base", "model.layers=1"])
def test_a_model_that_would_mix_packed_conversations_is_refused(model):
    make_model("bloom")
    write_chats("a.jsonl")
    with pytest.raises(ShoalError, match=r"Try data\.pack=false"):
        run_spec(f"{model} data=chat data.path=a.jsonl data.pack=true")
    assert torch.is_grad_enabled()


CALLING = CHATML.replace(
    "{{ m.content }}<|im_end|>",
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|endoftext|>"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}",
).replace("\n{% endfor %}", "{% endfor %}")


def test_tool_calls_are_trained_as_the_template_writes_them_or_refused():
    def record(arguments):
        call = {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }
        return {"messages": [*messages("q"), call, {"role": "tool", "content": "0"}]}

    shared = [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": (call := '{"name": "f", "arguments": {"x": 1}}')},
    ]
    Path("a.jsonl").write_text(json.dumps([record('{"x": 1}'), {"conversations": shared}]))
    parquet.write_table(pa.Table.from_pylist([record({"x": 1}), record({"y": 2})]), "a.parquet")
    make_tokenizer(template=CALLING)
    decode = transformers.AutoTokenizer.from_pretrained("base").decode
    for _, _, targets in (*samples_of("a.jsonl"), samples_of("a.parquet")[0]):
        trained = decode(targets[targets != -100])
        assert json.loads(trained.removesuffix("<|endoftext|>")) == json.loads(call)
    make_tokenizer()
    with pytest.raises(ShoalError, match="leaves tool calls out"):
        samples_of("a.jsonl")


def test_no_part_of_a_record_goes_missing_unsaid():
    record = {"system_prompt": "S", "instruction": "I", "question": "Q", "response": 0}
    Path("a.jsonl").write_text(json.dumps(record))
    [(_, conversation)] = read_conversations(Path("a.jsonl"), None, lambda _: None)
    assert [message["content"] for message in conversation.messages] == ["S", "I\n\nQ", "0"]
    make_tokenizer(template=REASONING.replace("<|im_end|>", "<end>"))
    Path("a.jsonl").write_text(
        json.dumps({"messages": messages("q", "<think>a</think>b", "q", "c")})
    )
    with pytest.warns(ShoalWarning, match="leaves out some text of 1 conversation"):
        assert "does not learn to stop" in samples_of("a.jsonl").notices()[0]
