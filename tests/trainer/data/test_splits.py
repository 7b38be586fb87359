"""What is trained on, what is held out, and what is no data at all."""

import json
import warnings
from pathlib import Path

import pytest
from commands import make_photos
from configs import checked
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.data import holdout, token_cache
from shoal.trainer.data.chat.source import chat_to_predict, chat_to_score, load_chat
from shoal.trainer.data.files import find_files
from shoal.trainer.data.image_folder import load_image_folder
from shoal.trainer.data.loaders import _hold_out
from shoal.trainer.data.text import load_text, text_to_score

pytestmark = pytest.mark.usefixtures("scratch")


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_records(name, numbers):
    records = ({"text": f"<{n}>", "prompt": f"<{n}>", "completion": "a"} for n in numbers)
    write(name, "".join(json.dumps(record) + "\n" for record in records))


def text_in(windows):
    return bytes(windows.read(windows.span)).decode() if windows.span else ""


def records_in(samples):
    if hasattr(samples, "span"):
        return set(text_in(samples).split())
    return {bytes(tokens.tolist()).decode().split()[1] for tokens, _, _ in samples}


@pytest.mark.parametrize("load", [lambda: load_text("d", seq_len=2), lambda: load_chat("d")])
def test_added_records_move_no_trained_one_into_validation(load):
    write_records("d/b.jsonl", range(200))
    train, val = map(records_in, load())
    assert (len(train | val), 10 <= len(val) <= 30) == (200, True)
    write_records("d/a.jsonl", range(300, 400))
    write_records("d/b.jsonl", reversed(range(300)))
    more_train, more_val = map(records_in, load())
    assert (more_train & (train | val), len(more_train | more_val)) == (train, 400)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 99), st.integers(3, 60), st.integers(0, 60), st.integers(1, 9))
def test_more_data_only_ever_takes_records_out_of_validation(seed, count, more, limit):
    hashes = [holdout.hash_of(b"%d %d" % (seed, n)) for n in range(count + more)]
    before, after = (holdout.held_out(h, 0.1, limit) for h in (hashes[:count], hashes))
    assert 0 < before.sum() < count
    assert after.sum() <= limit
    assert not (after[:count] & ~before).any()


def test_copies_stay_together_and_training_is_never_empty():
    assert holdout.held_out([1, 1, 1], 0.9).tolist() == [False] * 3
    assert holdout.held_out([1, 2, 1], 0.9).tolist() == [True, False, True]


def test_every_long_document_is_trained_on_and_held_out_in_pieces(monkeypatch):
    monkeypatch.setattr(token_cache, "_PIECE", 100)
    write("d/a.txt", "a" * 90 + "A" * 10 + "b" * 45 + "B" * 5)
    write("d/c.txt", "c" * 17 + "C" * 2)
    train, val = map(text_in, load_text("d", seq_len=2))
    assert (train, val) == ("a" * 90 + "b" * 45 + "\n" + "c" * 17, "A" * 10 + "B" * 5 + "CC")
    write("d/a.txt", "a" * 90 + "A" * 10 + "b" * 90 + "D" * 10)
    assert text_in(load_text("d", seq_len=2)[1]) == "A" * 10 + "D" * 10 + "CC"
    assert text_in(load_text("d", seq_len=2, hold_out_by="position")[1]).endswith("c" * 17 + "CC")


def test_added_or_renamed_images_move_no_trained_one_into_validation():
    def split():
        parts = load_image_folder("d", val_fraction=0.2, check=False)
        return [{Path(path.decode()).read_bytes() for path in part.paths} for part in parts]

    make_photos("d", count=30)
    train, val = split()
    assert 2 <= len(val) < 15
    make_photos("d", count=60)
    for file in list(Path("d").rglob("*.png")):
        file.rename(file.with_stem(f"new {file.stem}"))
    assert train <= split()[0]


def test_samples_that_are_appended_to_a_users_data_set_move_none_into_validation():
    config, trained = checked(), set()
    for count in range(2, 60):
        train, val = (set(part) for part in _hold_out(range(count), config))
        assert (trained <= train, len(train | val)) == (True, count)
        assert 0 < len(val) <= count // 10 + 1
        trained = train


@pytest.mark.parametrize("stray", ["overview.png", "notes.txt", "stats.json", "make.py"])
def test_a_stray_file_does_not_turn_the_splits_off(stray):
    for number, split in enumerate(("train", "validation", "test")):
        write_records(f"d/{split}.jsonl", [number])
    write(f"d/{stray}", '{"text": "stray"}')
    with pytest.warns(ShoalWarning) as caught:
        assert list(map(text_in, load_text("d", seq_len=1))) == ["<0>", "<1>"]
    assert any(stray in str(warning.message) for warning in caught)


@pytest.mark.parametrize("names", [("train", "test", "more"), ("all", "test")])
def test_data_beside_splits_is_refused(names):
    for name in names:
        write_records(f"d/{name}.jsonl", [0, 1])
    with pytest.raises(ShoalError, match=r"(more|all)\.jsonl is in none"):
        load_text("d", seq_len=1)


@pytest.mark.parametrize(
    "names",
    [
        ("training_data/train", "training_data/val", "training_data/test"),
        ("train_test_split/my_train", "train_test_split/my_dev", "train_test_split/my_test"),
        ("dev_docs_train", "dev_docs_val", "dev_docs_test"),
        ("trainset", "devset", "testset"),
        ("TrainData", "holdout", "TestData"),
        ("train/test_tubes", "val/train_times", "test/a"),
    ],
)
def test_splits_are_known_by_the_names_that_people_give_them(names):
    for number, name in enumerate(names):
        write_records(f"d/{name}.jsonl", [number])
    with pytest.warns(ShoalWarning, match="has splits"):
        assert list(map(text_in, load_text("d", seq_len=1))) == ["<0>", "<1>"]


def test_eval_and_predict_take_every_file_of_a_folder_with_splits():
    for number, split in enumerate(("train", "dev", "test")):
        write_records(f"d/{split}.jsonl", [number])
    every = {"<0>", "<1>", "<2>"}
    assert records_in(text_to_score("d")[1]) == records_in(chat_to_score("d")[1]) == every
    assert {name for name, _ in chat_to_predict("d", None, None)} == every
    assert records_in(text_to_score("d", val_path="d")[1]) == {"<1>"}


def test_validation_data_that_covers_the_training_data_is_refused():
    write_records("d/a.jsonl", range(3))
    with pytest.raises(ShoalError, match=r"covers all of data\.path"):
        load_text("d/a.jsonl", "d", seq_len=1)


@pytest.mark.parametrize("pattern", [".", "**", "**/*.*"])
def test_a_runs_files_and_the_cache_are_never_data(pattern):
    for folder in (".", "runs/first"):
        for name in (".lock", "config.yaml", "summary.json", "checkpoints/step_1/checkpoint.json"):
            write(f"{folder}/{name}")
    for name in ("a.txt", "books/config.yaml", "books/logs/b.txt", "cache/tokens-v2/c.uint8"):
        write(name)
    found = sorted(map(str, find_files(pattern, "data.path")))
    assert found == ["a.txt", "books/config.yaml", "books/logs/b.txt"]


def test_folders_that_hold_the_same_classes_are_splits_whatever_their_names():
    make_photos("d/a_train/a_train", ["oak", "ash"], 6)
    make_photos("d/a_holdout/a_holdout", ["oak", "ash"], 2)
    write("d/runs/first/.lock"), write("d/runs/first/config.yaml")
    with warnings.catch_warnings(action="error"):
        train, val = load_image_folder("d")
    assert (train.classes, len(train), len(val)) == (["ash", "oak"], 6, 2)
    Path("d/a_train/a_train").rename("d/first")
    Path("d/a_train").rmdir()
    with pytest.raises(ShoalError, match="each hold ash, oak, so they look like splits"):
        load_image_folder("d")
