"""One corpus in every format, and folders and patterns as people have them."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import os
import tracemalloc
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.data import reading, records
from shoal.trainer.data.files import find_files
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.records import arrow_rows
from shoal.trainer.data.text import load_text
from shoal.trainer.data.text_files import read_pieces

pytestmark = pytest.mark.usefixtures("scratch")

TEXTS = ['"Crème", brûlée; 鮨 | 🐟', "two\nlines\tand a tab", "007", "NA"]
ROWS = [{"id": f"doc-{n}", "text": text} for n, text in enumerate([*TEXTS, None])]
TABLE = pa.Table.from_pylist(ROWS)
BINARY = pa.schema({"id": pa.string(), "text": pa.binary()})
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def text_of(path, part=0, **options):
    tokens = load_text(str(path), seq_len=1, **options)[part].tokens
    return bytes(tokens.read(range(len(tokens)))).decode()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def as_csv(separator=",", names=("id", "text")):
    writer = csv.DictWriter(
        text := io.StringIO(), names, extrasaction="ignore", delimiter=separator
    )
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def written(writer, table=TABLE):
    writer(table, sink := io.BytesIO())
    return sink.getvalue()


def as_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)


LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
FILES = {
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "unpacked.jsonl.gz": LINES,
    "packed.jsonl": gzip.compress(LINES),
    "capitals.jsonl": LINES.replace(b'"text"', b'"Text"'),
    "pandas.jsonl": LINES.replace(b"null", b"NaN"),
    "joined.csv": as_csv().replace("doc-2", "\ufeffid,text\r\ndoc-2"),
    "pandas.csv": as_csv().replace("doc-4,", "doc-4,nan"),
    "binary.parquet": written(parquet.write_table, TABLE.cast(BINARY)),
    "array.json": json.dumps(ROWS),
    "pretty.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "strings.json.gz": gzip.compress(json.dumps(TEXTS).encode()),
    "comma.csv": as_csv(),
    "semicolon.csv": ("sep=;\r\n" + as_csv(";")).encode("utf-8-sig"),
    "titled.csv": "An export,\n\n" + as_csv().replace("text", " Text", 1) + ",\n",
    "titled with a comma.csv": "Reviews, exported 2024\n" + as_csv(),
    "titled as a column.csv": "Text\n" + as_csv(),
    "swapped.csv": as_csv().partition("doc-2")[0] + "text,id\n007,doc-2\nNA,doc-3\n",
    "marked.csv": as_csv(names=("text", "id")).encode("utf-8-sig"),
    "excel.tsv": as_csv("\t").encode("utf-16"),
    "bars.csv.xz": lzma.compress(as_csv("|").encode()),
    "spaced.csv": as_csv().replace("id,", "id, ").replace("0,", "0, ").replace("2,", "2, ")
    + "  \n",
    "column.csv": as_csv(names=("text",)),
    "a.parquet": written(parquet.write_table),
    "a.feather": written(feather.write_feather),
    "stream.arrow": written(as_stream),
}


@pytest.mark.parametrize("block", [1 << 17, 64])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_tokens(name, block, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", block)
    assert text_of(write(name, FILES[name])) == "\n".join(TEXTS)


def test_tabs_need_no_quoting():
    write("a.tsv", 'n\ttext\n1\t"Well", I said\n2\tno "more\n')
    assert text_of("a.tsv") == '"Well", I said\nno "more'


def test_two_stray_quotes_in_a_tsv_do_not_join_the_lines_between_them():
    texts = ["one", '"To be', "three", 'The screen is 15"', "five"]
    write("a.tsv", "n\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert text_of("a.tsv").splitlines() == texts


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.text('\\"{}[],\n a\xe9', max_size=9), max_size=6), st.integers(1, 9), st.booleans()
)
def test_json_is_cut_only_between_records(texts, block, is_array):
    values = [{"text": text, "more": [[text], {text: 1}]} for text in texts] + ["last"]
    write("a.json", json.dumps(values) if is_array else "\n".join(map(json.dumps, values)))
    with mock.patch.object(reading, "BLOCK", block):
        found = records.read_records(Path("a.json"), ["text"], Reading(), limit=200)
        assert [value for _, value in found] == values


@pytest.mark.parametrize("start", ["", "plain\n" * 50_000], ids=["early", "late"])
def test_a_named_encoding_is_only_for_files_that_are_not_unicode(start):
    write("books/a.txt", f"{start}déjà vu, €5".encode())
    write("books/b.txt", f"{start}déjà vu, €5".encode("cp1252"))
    assert text_of("books", encoding="cp1252") == "\n".join([f"{start}déjà vu, €5"] * 2)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"id": "a-long-identifier", "content": "two words"}', "data.field=content."),
        ("a.parquet", written(parquet.write_table, TABLE.rename_columns(["id", "body"])), "=body"),
        ("a.parquet", FILES["a.parquet"][:-9], "is damaged"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-9], "is damaged"),
        ("a.jsonl", '{"messages": []}', "data=chat"),
        ("a.csv", "id,text\n1,one\n2,two, three\n", "Line 3 of a.csv has 3 cells"),
        ("a.csv", 'id,text\n1,one\n2,"two\n3,three\n', "Line 3 of a.csv is not CSV"),
        ("a.csv", 'id,text\n1,"open\n2,middle\n3,5 inch"\n', "takes in whole rows"),
        ("a.json", '{"text": {"0": "one"}}', "has no text"),
        ("a.csv", "text,Text\none,two\n", "two fields called text"),
        ("a.jsonl", '{"text": "one", "text": "two"}', "two fields called text"),
        (
            "a.parquet",
            written(parquet.write_table, TABLE.rename_columns(["TEXT", "text"])),
            "two f",
        ),
        ("a.csv", "id,text\n1,['one' 'two']\n", "has Python lists"),
        ("a.tsv", "id\ttext\n1\tone\nand its second line\n", "Line 3 of a.tsv has 1 cell"),
        *((name, POINTER, "Git LFS pointer") for name in ("a.txt", "a.csv", "a.parquet")),
    ],
    ids=range(18),
)
def test_a_bad_file_is_named_with_its_cause(name, content, words):
    with pytest.raises(ShoalError, match=words):
        text_of(write(name, content))


def test_a_table_without_the_column_is_refused_or_else_plain_text_with_a_notice_every_time():
    write("a.csv", content := "id,review\n1,very good\n2,text\n3,bad\n")
    with pytest.raises(ShoalError, match=r"columns id, review, .*\nTry data\.field=review"):
        text_of("a.csv")
    for _ in range(2):
        with pytest.warns(ShoalWarning, match="is read as plain text"):
            assert text_of("a.csv", strict=False) == content


@pytest.mark.parametrize("name", ["paper.pdf", "b.parquet", "b.docx"])
def test_an_unreadable_file_among_others_stops_the_run(name):
    other = written(parquet.write_table, TABLE.rename_columns(["id", "body"]))
    write("books/a.txt", "words"), write(f"books/{name}", other)
    with pytest.raises(ShoalError, match=name):
        text_of("books")
    with pytest.warns(ShoalWarning, match="it is left out"):
        assert text_of("books", strict=False) == "words"


@pytest.mark.parametrize(
    ("name", "start", "more"),
    [
        ("a.jsonl.gz", '{"text": "', "word "),
        ("a.json.gz", '[{"other": [', "{},\n"),
        ("a.csv.gz", "text\n", "word "),
        ("cells.csv.gz", 'id,text\n1,"', 'word\n","'),
    ],
)
def test_a_record_past_the_limit_is_refused_before_it_is_read(name, start, more):
    write(name, gzip.compress(start.encode()) + gzip.compress(more.encode() * 200_000) * 3000)
    with pytest.raises(ShoalError, match=f"{name} begins a record of more than 1,048,576"):
        list(records.read_records(Path(name), ["text"], Reading(), limit=1 << 20))


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("a.parquet", functools.partial(parquet.write_table, compression="zstd")),
        ("a.feather", functools.partial(feather.write_feather, compression="zstd")),
        ("b.feather", functools.partial(feather.write_feather, compression="lz4")),
        ("a.arrow", as_stream),
    ],
)
def test_a_tables_limits_hold_for_a_row_and_for_its_group(name, writer, monkeypatch):
    write(name, written(writer, pa.table({"text": ["short", "word " * 40_000]})))
    with pytest.raises(ShoalError, match=f"Row 2 of {name} begins a record of more than 150,000"):
        list(records.read_records(Path(name), ["text"], Reading(), limit=150_000))
    for limit in ("MAX_RECORD", "MAX_BATCH"):
        monkeypatch.setattr(arrow_rows, limit, 100_000)
    with pytest.raises(ShoalError, match=r"has a (row group|record batch) that takes 200,"):
        text_of(name)


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_memory_does_not_grow_with_the_file(suffix):
    def peak(count):
        texts = [f"{number} {'word ' * 200}" for number in range(count)]
        content = {".json": json.dumps(texts), ".csv": "\n".join(["text", *texts])}.get(suffix)
        write(
            path := Path(f"{count}{suffix}"),
            content or written(parquet.write_table, pa.table({"text": texts})),
        )
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_pieces(path, Reading(), "text")) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < 2_000_000  # of 10 MB


def test_a_hub_folder_means_its_data_and_its_splits():
    write("set/README.md", "---\nlicense: mit\n---\nAbout it.")
    write("set/dataset_infos.json", "{}")
    for split in ("train", "validation", "test"):
        write(
            f"set/data/{split}-00000-of-00001.parquet",
            written(parquet.write_table, pa.table({"text": [split]})),
        )
    for part, expected in enumerate(["train", "validation"]):
        with pytest.warns(ShoalWarning) as caught:
            assert text_of("set", part) == expected
        assert "README.md" in str(caught[0].message)
        assert "test (1 file) is not trained on" in str(caught[1].message)


def test_books_are_no_splits():
    for name in ("README.md", "The Night Train.txt", "The Turing Test.txt", "Walden.txt"):
        write(f"books/{name}", name[-8:])
    assert len(text_of("books").splitlines()) == 4


def test_a_glob_survives_loops_and_brackets():
    write("links/a/one.txt", "1"), write("[2020] books/two.txt", "2"), write("[b] c.txt", "3")
    for name in "xyz":
        os.symlink("..", f"links/a/{name}")
    patterns = ["links/**/*.txt", "[2020] books/*.txt", "[b] *.txt", "link[rs]/a/*.txt"]
    assert [[file.name for file in find_files(each, "")] for each in patterns] == [
        *(["one.txt"], ["two.txt"], ["[b] c.txt"], ["one.txt"])
    ]
