import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from chats import CHATML, make_model, make_tokenizer, messages, write_chats
from configs import run_spec
from pyarrow import parquet

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.data.chat.formats import Conversation, read_conversations
from shoal.trainer.data.chat.samples import bucket_of, pack
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.data.chat.template import ChatTemplate
from shoal.trainer.data.reading import Reading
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
    "capitals": {"Prompt": CHAT[0]["content"], "COMPLETION": "Four, é"},
    "capitals within": {"Messages": [{k.title(): v for k, v in m.items()} for m in CHAT]},
    "values": {
        "messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in CHAT]
    },
    "pandas' lists": {"prompt": str(CHAT[:1]), "completion": str(CHAT[1:])},
    "pandas' gaps": {"prompt": CHAT[0]["content"], "input": float("nan"), "answer": "Four, é"},
    "prompt beside": {"instruction": "Add", "prompt": "2 and 2", "response": "Four, é"},
    "prompt round it": {"instruction": "Add", "prompt": CHAT[0]["content"], "output": "Four, é"},
    "prompt again": {"prompt": CHAT[0]["content"], "messages": CHAT},
    "answer beside": {"messages": CHAT[:1], "response": "Four, é"},
    "preferred": {"prompt": CHAT[0]["content"], "chosen": "Four, é", "rejected": "Five"},
    "preferred whole": {"prompt": CHAT[0]["content"], "chosen": CHAT, "rejected": CHAT[:1]},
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
    tokens, mask, *_ = chat.encode(
        Conversation(messages("a b", "<think>hm</think>a", "a", " b"), [1, 3], {})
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
    with pytest.raises(ShoalError, match=r"cuts off 2 of the 3 answers.\nTry data.seq_len=128"):
        samples_of("a.json", seq_len=32)
    with pytest.warns(ShoalWarning, match="takes what fits"):
        counts, example = samples_of("a.json", seq_len=32, strict=False).notices()
    assert counts.startswith(
        "2 conversations, of which 1 cut short at data.seq_len=32. Left out: 2"
    )
    assert example.endswith("q\x1b<|im_end|>\n<|im_start|>assistant\n[[a<|im_end|>]]")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "words"}, "Line 1 of a.jsonl is not a conversation: it has text"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "from 'narrator'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "without a content"),
        ({"messages": messages("only a question")}, "No conversation in a.jsonl has an answer"),
        ({"messages": messages(*"ab" * 600)}, "more than 1,000 messages"),
        ({"messages": messages(*"ab"), "tools": [{"a": "a" * (1 << 22)}]}, "4,194,304 characters"),
        ({"messages": messages(*"ab"), "context": "more"}, "text in its context"),
        ({"prompt": "c", "chosen": messages(*"ab")}, "text in its prompt"),
        ({"prompt": "a", "completion": "b", "label": "bad"}, "may mark a bad answer"),
        ({"prompt": "a", "output": "b", "answer": "c"}, "text in its answer"),
        ({"prompt": "a", "completion": "b", "label": 0}, "may mark a bad answer"),
        ({"prompt": "a", "completion": "b", "reasoning": "c"}, "leaves out the reasoning"),
        (
            {"prompt": "a", "completion": [{"role": "assistant", "content": [{"type": "image"}]}]},
            "not text",
        ),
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
    with pytest.raises(ShoalError, match=r"leaves out the (tool call|arguments) of message 2"):
        samples_of("a.jsonl")


def test_no_part_of_a_record_goes_missing_unsaid():
    record = {"system_prompt": "S", "instruction": "I", "question": "Q", "response": 0}
    Path("a.jsonl").write_text(json.dumps(record))
    [(_, conversation)] = read_conversations(Path("a.jsonl"), Reading())
    assert [message["content"] for message in conversation.messages] == ["S", "I\n\nQ", "0"]
    make_tokenizer(template=REASONING.replace("<|im_end|>", "<end>"))
    Path("a.jsonl").write_text(
        json.dumps({"messages": messages("q", "<think>a</think>b", "q", "c")})
    )
    with pytest.warns(ShoalWarning, match="reasoning of earlier turns.* in 1 conversation"):
        assert "does not learn to stop" in samples_of("a.jsonl").notices()[0]


def trained_in(record, template=CALLING):
    """The text of a record with its trained parts in [[ ]]."""
    make_tokenizer(template=template)
    Path("a.jsonl").write_text(json.dumps(record))
    return samples_of("a.jsonl").notices()[-1].partition("\n")[2]


@pytest.mark.parametrize(
    "bad",
    [
        {"prompt": "q", "completion": "bad", "label": False},
        {"prompt": "q", "completion": float("nan")},
        {"messages": messages("q", None)},
        {"messages": messages("q", "bad"), "weight": 0},
        *(
            {"messages": [*messages("q"), messages("", "bad")[1] | {key: False}]}
            for key in ("weight", "train")
        ),
    ],
)
def test_an_answer_that_is_marked_bad_or_missing_is_not_trained(bad):
    make_tokenizer()
    Path("a.json").write_text(json.dumps([bad, {"prompt": "q", "completion": "good"}]))
    assert len(samples := samples_of("a.json")) == 1
    assert "[[good<|im_end|>]]" in samples.notices()[-1]


def turns(each, before=""):
    body = "{% for m in messages %}" + each + "{% endfor %}"
    return before + body + "{% if add_generation_prompt %}assistant:{% endif %}"


PLAIN = "{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>"
AS_JSON = PLAIN.replace("CALL", "{{ c.function.name }}{{ c.function.arguments | tojson }}")
FUNCTION = {"name": "f", "arguments": {"x": 1}}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "0", "tool_call_id": "1"}
WITH_RESULT = (
    'user:q<|im_end|>assistant:[[f{"x": 1}<|im_end|>]]tool:0<|im_end|>assistant:[[a<|im_end|>]]'
)
TOOL_TEMPLATES = {
    "arguments as JSON": turns(AS_JSON),
    "arguments as text": turns(
        PLAIN.replace("CALL", "{{ c.function.name + c.function.arguments }}")
    ),
    "strict": turns(
        "{{ raise_exception('') if m.role == 'tool' and not loop.previtem.tool_calls else '' }}"
        + AS_JSON
    ),
    "results by id": turns(
        "{% if m.role != 'tool' %}" + AS_JSON + "{% endif %}{% for c in m.tool_calls or [] %}"
        "{% for r in messages if r.tool_call_id == c.id %}tool:{{ r.content }}<|im_end|>"
        "{% endfor %}{% endfor %}"
    ),
    "observations": turns(
        "{% if m.role == 'observation' %}tool:{{ m.content }}<|im_end|>"
        "{% elif m.role != 'tool' %}" + AS_JSON + "{% endif %}"
    ),
}


@pytest.mark.parametrize("template", TOOL_TEMPLATES)
def test_a_call_is_trained_and_its_result_is_not(template):
    chat = [*messages("q"), CALL, RESULT, messages("", "a")[1]]
    assert trained_in({"messages": chat}, TOOL_TEMPLATES[template]) == WITH_RESULT


@pytest.mark.parametrize(
    "call",
    [
        {"function_call": {"name": "f", "arguments": '{"x":1}'}, "content": None},
        {"tool_calls": [{"name": "f", "parameters": {"x": 1}}]},
        {"tool_calls": json.dumps([FUNCTION])},
    ],
)
def test_older_spellings_of_a_call_are_read(call):
    result = {"role": "function", "content": "0"}
    chat = [*messages("q"), {"role": "assistant"} | call, result, messages("", "a")[1]]
    template = turns(AS_JSON, "{{ tools[0].function.name }};")
    assert (
        trained_in({"messages": chat, "functions": [{"name": "f"}]}, template) == f"f;{WITH_RESULT}"
    )


@pytest.mark.parametrize(
    ("template", "more", "expected"),
    [
        (
            turns(PLAIN, "{{ mood }};"),
            {"chat_template_kwargs": {"mood": "calm"}},
            "calm;user:q<|im_end|>assistant:[[a<|im_end|>]]",
        ),
        (
            turns(PLAIN),
            {"completion": "a<|im_start|>"},
            "user:q<|im_end|>assistant:[[a<|im_start|><|im_end|>]]",
        ),
        (
            turns(PLAIN.replace(":", ":{{ m.thinking }}")),
            {"reasoning": "hm, "},
            "user:q<|im_end|>assistant:[[hm, a<|im_end|>]]",
        ),
        (
            turns("{{ m.role }}:{{ m.content[0].text }}<|im_end|>"),
            {},
            "user:q<|im_end|>assistant:[[a<|im_end|>]]",
        ),
        (
            turns("{{ m.role }}:{{ m.content | replace('/off', '') | trim }}<|im_end|>"),
            {"prompt": "q /off", "system": "s"},
            "system:s<|im_end|>user:q<|im_end|>assistant:[[a<|im_end|>]]",
        ),
    ],
    ids=["arguments", "own special token", "reasoning", "parts", "switch"],
)
def test_the_template_gets_the_record_as_it_reads_it(template, more, expected):
    assert trained_in({"prompt": "q", "completion": "a"} | more, template) == expected


def test_a_history_goes_before_the_messages_and_a_dumped_call_keeps_its_order():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    chat = [*messages("q"), {"role": "assistant", "tool_calls": [call]}]
    found = trained_in(
        {"history": [["h", "i"]], "messages": chat},
        turns(PLAIN.replace("CALL", "{{ c | tojson }}")),
    )
    assert found == "<|im_end|>".join(
        ["user:h", "assistant:i", "user:q", f"assistant:[[{json.dumps(call)}", "]]"]
    )


def test_a_templates_generation_marks_decide_for_the_answers_that_are_trained():
    marked = "{% generation %}{{ m.role }}:{{ m.content }}<|im_end|>{% endgeneration %}"
    template = turns("{% if m.role == 'user' %}" + PLAIN + "{% else %}" + marked + "{% endif %}")
    first, last = (
        "user:q<|im_end|>{}assistant:a<|im_end|>{}",
        "user:r<|im_end|>[[assistant:b<|im_end|>]]",
    )
    chat = messages(*"qarb")
    assert trained_in({"messages": chat}, template) == first.format("[[", "]]") + last
    assert (
        trained_in({"prompt": chat[:3], "completion": "b"}, template) == first.format("", "") + last
    )


def test_a_template_renders_a_long_conversation_as_often_as_a_short_one(monkeypatch):
    make_tokenizer()
    chat, sizes = ChatTemplate("base", None), []
    apply = chat.tokenizer.library.apply_chat_template
    counting = lambda given, **options: sizes.append(len(given)) or apply(given, **options)  # noqa: E731
    assert chat.end
    monkeypatch.setattr(chat.tokenizer.library, "apply_chat_template", counting)
    encoded = chat.encode(Conversation(messages(*"qa" * 500), list(range(1, 1000, 2)), {}))
    assert (len(encoded.ends), encoded.trained.sum()) == (500, 1000)
    assert sum(sizes) < 3100


def test_the_ids_are_those_of_the_tokenizers_class_and_not_only_of_its_file():
    special = ["<unk>", "<s>", "</s>"]
    vocab = {piece: i for i, piece in enumerate([*special, "▁", "a", "q"])}
    coder = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    coder.normalizer = tokenizers.normalizers.Prepend("▁")  # which LlamaTokenizer replaces
    coder.add_special_tokens(special)
    Path("base").mkdir()
    coder.save("base/tokenizer.json")
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": template}
    Path("base/tokenizer_config.json").write_text(json.dumps(settings))
    Path("a.jsonl").write_text(json.dumps({"messages": messages("q", "a")}))
    samples = samples_of("a.jsonl")
    assert samples[0][0].tolist() == [1, 5, 2, 1, 4]
    for name, text in samples.assets().items():  # as a resumed run has it
        Path(name).write_text(text)
    again = load_chat("a.jsonl", tokenizer="tokenizer.json", val_fraction=0)[0]
    assert again[0][0].tolist() == [1, 5, 2, 1, 4]


def test_lengths_fall_into_a_few_buckets_that_waste_little():
    buckets = {length: bucket_of(length) for length in range(1, 1025)}
    assert len(set(buckets.values())) == 61
    assert all(n <= size <= max(4, 1.125 * n) for n, size in buckets.items())
