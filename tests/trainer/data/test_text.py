import codecs
import gzip
import json
import pickle

import psutil
import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.data import text_files, token_cache
from shoal.trainer.data.sampler import ShuffleSampler, permute
from shoal.trainer.data.text import load_text

TEXT = "Crème brûlée, 鮨 and 🐟 for two.\n\nA second paragraph.\n" * 4
WINDOWS = TEXT.replace("\n", "\r\n")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def tokens_of(path, **options):
    tokens = load_text(str(path), seq_len=4, **options)[0].tokens
    return tokens.read(range(len(tokens))).tolist()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


SAVED_AS = {
    "clean.txt": TEXT.encode(),
    "mark.txt": codecs.BOM_UTF8 + TEXT.encode(),
    "windows.txt": WINDOWS.encode(),
    "old mac.txt": TEXT.replace("\n", "\r").encode(),
    "notepad.TXT": WINDOWS.encode("utf-16"),
    "big-endian.txt": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "unmarked.txt": TEXT.encode("utf-16-le"),
    "wide.txt": TEXT.encode("utf-32"),
    "packed.txt.gz": gzip.compress(WINDOWS.encode("utf-16")),
    "[odd] name": TEXT.encode(),
    "records.jsonl": (json.dumps({"id": 1, "text": WINDOWS}) + "\r\n\r\n").encode("utf-8-sig"),
    "records.jsonl.gz": gzip.compress(json.dumps({"text": TEXT}).encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_any_way_of_saving_gives_the_clean_files_tokens(name, tmp_path):
    write(tmp_path, {name: SAVED_AS[name]})
    assert bytes(tokens_of(name)) == TEXT.encode()


def test_the_corpus_stays_out_of_memory_and_a_loaders_worker_opens_it_anew(tmp_path):
    write(tmp_path, {"a.txt": TEXT})
    windows = load_text("a.txt", seq_len=4)[0]
    first, file = windows[1][0].tolist(), windows.tokens.path
    assert bytes(first) == TEXT.encode()[4:8]
    assert str(file) not in {each.path for each in psutil.Process().memory_maps()}
    copy = pickle.loads(pickle.dumps(windows))
    del windows
    assert str(file) not in {each.path for each in psutil.Process().open_files()}
    assert copy[1][0].tolist() == first
    file.unlink()  # as when the cache is cleared during a run
    assert copy[1][0].tolist() == first


def test_a_named_encoding(tmp_path):
    write(tmp_path, {"a.txt": "déjà vu, déjà lu".encode("cp1252")})
    assert bytes(tokens_of("a.txt", encoding="cp1252")).decode() == "déjà vu, déjà lu"


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(tmp_path):
    files = {"b/z.txt": "second", "a.md": "first", "c.jsonl": '{"text": "third"}\n"fourth"\n'}
    write(tmp_path / "books", files | {".DS_Store": b"\0\1", "cover.png": b"\x89PNG\0"})
    with pytest.warns(ShoalWarning, match=r"cover\.png is not a text file"):
        assert bytes(tokens_of("books")) == b"first\nsecond\nthird\nfourth"
    assert bytes(tokens_of("books/**/*.jsonl")) == b"third\nfourth"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("latin.txt", "déjà vu".encode("cp1252") * 9, "data.encoding=cp1252"),
        ("empty.txt", b"", "is empty"),
        ("blank.txt", codecs.BOM_UTF8 + b"\r\n", "is empty"),
        ("short.txt", b"abcde", "data.seq_len=2"),
        ("paper.pdf", b"%PDF-1.7 and so on", "not a text file"),
        ("cut.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-9], "is damaged"),
        ("other.jsonl", b'{"body": "words"}', "data.field=body"),
        ("broken.jsonl", b'{"text": "words"}\n{"text": ', "Line 2 of"),
    ],
)
def test_a_bad_file_is_named_with_the_fix(name, content, words, tmp_path):
    write(tmp_path, {name: content})
    with pytest.raises(ShoalError) as caught:
        tokens_of(name)
    assert name in str(caught.value)
    assert words in str(caught.value)
    assert not list(tmp_path.glob(".cache/**/*.partial"))


def test_a_file_is_tokenised_once_until_it_changes(tmp_path, monkeypatch):
    write(tmp_path, {"a.txt": "one and the same"})
    first = tokens_of("a.txt")
    with monkeypatch.context() as patch:
        patch.setattr(token_cache, "read_pieces", None)
        assert tokens_of("a.txt") == first
    write(tmp_path, {"a.txt": "one and another"})
    assert bytes(tokens_of("a.txt")) == b"one and another"


def test_a_tokenizer_gives_the_same_tokens_in_blocks_as_on_the_whole(tmp_path, monkeypatch):
    letters = sorted(set("the fish swim") - {" "} | {"Ġ", "Ċ"})
    merges = [["t", "h"], ["th", "e"], ["Ġ", "f"], ["Ċ", "Ċ"], ["Ġ", "s"], ["Ġ", "Ġ"]]
    vocab = {token: n for n, token in enumerate([*letters, *map("".join, merges), "<|endoftext|>"])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": level}
    definition["model"] = {"type": "BPE", "vocab": vocab, "merges": merges}
    text = "the fish  swim\n\n\nthe fish\nswim " * 30
    write(tmp_path, {"tokenizer.json": json.dumps(definition), "a.txt": text, "b.txt": text})
    whole = tokens_of("a.txt", tokenizer="tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    assert whole == list(tokenizer.encode(text).ids)
    monkeypatch.setattr(text_files, "_BLOCK", 23)
    assert tokens_of("*.txt", tokenizer=".") == [*whole, vocab["<|endoftext|>"], *whole]


def test_each_token_is_a_target_once_and_validation_is_apart(tmp_path):
    write(tmp_path, {"a.txt": "abcdefghijklmnopqrstuvwxyz"})
    parts = load_text("a.txt", seq_len=7, val_fraction=0.25)
    targets = [torch.cat([part[i][1] for i in range(len(part))]) for part in parts]
    assert [bytes(t[t != -100].tolist()) for t in targets] == [b"bcdefghijklmnopqrst", b"vwxyz"]
    assert bytes(parts[0][1][0].tolist()) == b"hijklmn"


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.integers(0, 99))
def test_an_order_holds_every_sample_once(size, seed):
    assert sorted(permute(range(size), size, seed)) == list(range(size))


def test_the_order_comes_from_the_seed_and_the_epoch_alone():
    sampler = ShuffleSampler(5000, seed=0)
    first = list(sampler)
    assert first == list(sampler) != list(ShuffleSampler(5000, seed=1))
    sampler.set_epoch(1)
    assert first != list(sampler)


def test_what_a_killed_tokeniser_left_is_removed(tmp_path):
    (folder := tmp_path / "cache/tokens-v2").mkdir(parents=True)
    (folder / ".entry.uint16.0a1b2c3d.partial").touch()
    (tmp_path / "text.txt").write_text(TEXT)
    tokens = load_text("text.txt", seq_len=4, cache_dir=str(tmp_path / "cache"))[0].tokens
    assert list(folder.iterdir()) == [tokens.path]


def test_nobody_else_can_read_the_cache(tmp_path):
    write(tmp_path / "books", {"a.txt": TEXT, "empty.txt": ""})
    with pytest.warns(ShoalWarning):
        folder = load_text("books", seq_len=4, cache_dir="shared")[0].tokens.path.parent
    assert [file.stat().st_mode & 0o777 for file in folder.iterdir()] == [0o600] * 2
