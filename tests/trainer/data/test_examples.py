"""Labelled texts, pairs and preferences, as people save them."""

import warnings
from pathlib import Path

import chats
import pytest
import torch
import transformers
from text_jobs import write

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.data.examples.labelled_text import load_labelled_text
from shoal.trainer.data.examples.preferences import load_preferences
from shoal.trainer.data.examples.text_pairs import load_text_pairs
from shoal.trainer.tasks.embedding import Embedding, Texts

pytestmark = pytest.mark.usefixtures("scratch")


def labelled(cells, **options):
    Path("a.csv").write_text(
        "Text,Label\n" + "".join(f"t{i},{cell}\n" for i, cell in enumerate(cells))
    )
    data = load_labelled_text("a.csv", val_fraction=0, **options)[0]
    return (
        data.label_type,
        data.classes,
        data.collate_fn([*map(data.__getitem__, range(len(data)))])[1].tolist(),
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["pos", " neg", "", "pos"], ("class", ["neg", "pos"], [1, 0, 1])),
        (["10", "9.0", "-1"], ("class", ["-1", "9", "10"], [2, 1, 0])),
        (["0.5", "2"], ("number", None, [0.5, 2.0])),
        (['"0,5"', "2"], ("number", None, [0.5, 2.0])),
        (range(20), ("number", None, list(range(20)))),
        (["\"['a', 'b']\"", "[]", "['b']"], ("classes", ["a", "b"], [[1, 1], [0, 0], [0, 1]])),
        (['"[0, 1, 0]"', '"[1, 1, 0]"'], ("classes", ["0", "1", "2"], [[0, 1, 0], [1, 1, 0]])),
        (['"[True, False]"', '"[false, true]"'], ("classes", ["0", "1"], [[1, 0], [0, 1]])),
        (["a|b", "a", "b", ""], ("classes", ["a", "b"], [[1, 1], [1, 0], [0, 1], [0, 0]])),
        (['"Arts, crafts"', "Arts"], ("class", ["Arts", "Arts, crafts"], [1, 0])),
    ],
)
def test_labels(cells, expected):
    assert labelled(cells) == expected


@pytest.mark.parametrize(
    ("cells", "options", "text"),
    [
        (['"[0.2, 0.8]"'], {}, "probability 0.2"),
        (["a", "a"], {}, "1 class"),
        (["Yes", "yes", "no"], {}, "only in their spelling"),
        (["3", "5", '"3,5"'], {}, "a number, or two classes"),
        (["0.5", "1.5", '"1,234"'], {}, "'1,234' is no number"),
        ([*range(30), "n/a"], {}, "'n/a' is no number"),
        (["a", "b"], {"label_type": "number"}, "is no number"),
        (["a", "c"], {"classes": ["a", "b"]}, "none of the run's classes"),
    ],
)
def test_labels_that_are_refused(cells, options, text):
    with pytest.raises(ShoalError, match=text):
        labelled(cells, **options)


def test_a_runs_classes_tell_numbers_from_marks():
    assert labelled(['"[0, 1]"', '"[1, 0]"'], classes=["0", "1", "2"])[2] == [[1, 1, 0]] * 2


def test_a_missing_field_is_named_with_its_fix():
    Path("a.csv").write_text("id,review,stars\n1,a fine film,5\n2,dull,1\n")
    with pytest.raises(ShoalError, match=r"Try data.field=review data.label_field=stars"):
        load_labelled_text("a.csv")
    assert load_labelled_text("a.csv", field="review", label_field="stars")[0].classes == ["1", "5"]


def test_pairs_may_be_nested_and_must_match():
    write("a.jsonl", [{"translation": {"en": "yes", "de": "ja"}}])
    data = load_text_pairs("a.jsonl", source_field="translation.en", target_field="translation.de")[
        0
    ]
    assert [bytes(tokens.tolist()) for tokens in data[0]] == [b"yes", b"ja", b""]
    write("b.jsonl", [{"query": "a", "positive": "b", "label": 0}])
    with pytest.raises(ShoalError, match="does not match"):
        load_text_pairs("b.jsonl", negative_field="negative")
    assert len(load_text_pairs("b.jsonl", target_field="label")[0]) == 1


def test_copies_and_other_targets_of_a_source_are_no_negatives():
    ids = Texts(*torch.tensor([[1, 2, 2, 3], [5, 5, 6, 7], [5, 5, 6, 8]]))
    loss, _ = Embedding().loss(Texts(*torch.ones(3, 4, 2)), ids)
    assert loss.item() == pytest.approx(torch.tensor([4.0, 3, 3, 5]).log().sum().item())


ASKED, YES, NO = (
    chats.messages("why"),
    *([{"role": "assistant", "content": t}] for t in ("yes", "no")),
)
AS_CHAT = [
    "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n",
    "yes<|im_end|>\n",
    "no<|im_end|>\n",
]
AS_TEXT = ["why", " yes<|endoftext|>", " no<|endoftext|>"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "why", "chosen": " yes", "rejected": " no"}, AS_TEXT),
        ({"chosen": "why yes", "rejected": "why no"}, AS_TEXT),
        ({"prompt": ASKED, "chosen": YES, "rejected": NO}, AS_CHAT),
        ({"chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
        (
            {
                "prompt": "why",
                "chosen": ASKED + YES,
                "rejected": ASKED + NO,
                "messages": ASKED + YES,
            },
            AS_CHAT,
        ),
        ({"question": "why", "system": "", "chosen": "yes", "rejected": "no"}, AS_CHAT),
        ({"prompt": str(ASKED), "chosen": str(YES), "rejected": str(NO)}, AS_CHAT),
    ],
)
def test_forms_of_preferences(record, expected):
    chats.make_tokenizer()
    write("a.jsonl", [record, record | {"rejected": record["chosen"]}])
    data = load_preferences("a.jsonl", tokenizer="base", val_fraction=0)[0]
    decode = transformers.AutoTokenizer.from_pretrained("base").decode
    assert (len(data), list(map(decode, data[0][:3]))) == (1, expected)
    assert "Left out: 1 more" in data.notices()[0]


def test_chat_points_to_preferences():
    write("a.jsonl", [{"prompt": "why", "chosen": "yes", "rejected": "no"}])
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_chat("a.jsonl")
    assert any("data=preferences" in str(each.message) for each in caught)
