"""A table that is past a limit is refused by name, and one that is just inside it is read."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devkit.shards import audio, write_tar
from devkit.toy import TOY
from tests.support import corpora
from wdsproc import Transfer, UsageError
from wdsproc.core import limits
from wdsproc.corpus.side_tables.rows import read_side_rows
from wdsproc.corpus.tables.json_lists import json_items


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.flac").write_bytes(audio(0.1))


def save(name, text):
    data = text.encode()
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def rows_of(name, text):
    return list(read_side_rows(save(name, text), None, Transfer()))


def tokenize_with(cli, table):
    shard = write_tar(Path("in.tar"), {"a.flac": audio(0.1)})
    return cli("tokenize", shard, "-o", "out", "--codec", TOY, "--metadata", table)


def test_three_gigabytes_on_one_line_are_refused(cli):
    start = gzip.compress(b'{"audio": "a.flac", "text": "')
    Path("t.jsonl.gz").write_bytes(start + gzip.compress(b"a" * (1 << 20)) * 3000)
    for result in (cli("pack", "t.jsonl.gz", "-o", "packed"), tokenize_with(cli, "t.jsonl.gz")):
        assert result.status == 2
        assert "t.jsonl.gz, line 1: it is longer than the limit of 33,554,432 characters" in result.err


def test_a_deeply_nested_list_is_refused(cli):
    result = tokenize_with(cli, save("t.json", "[" * 200_000 + "]" * 200_000))
    assert result.status == 2
    assert "t.json, item 1: it nests deeper than the limit of 200 levels" in result.err


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("t.csv", "key,text\n", "a,TEXT\n"),
        ("t.tsv", "key\ttext\n", "a\tTEXT\r\n"),
        ("t.jsonl", "\n", '{"key": "a", "text": "TEXT"}\n'),
        ("t.txt", "\n", "a TEXT"),
    ],
)
def test_the_length_of_a_line(monkeypatch, name, header, row, suffix):
    row = row.replace("TEXT", "é" * 100)
    monkeypatch.setattr(limits, "ROW_LENGTH", len(row))
    (found,) = rows_of(name + suffix, header + row)
    assert found.utterances[0].metadata["text"] == "é" * 100
    with pytest.raises(UsageError, match=f"line 2: it is longer than the limit of {len(row)} "):
        rows_of(name + suffix, header + row.replace("é", "éé", 1))


@pytest.mark.parametrize(("limit", "value"), [("ROW_LINES", 10), ("ROW_LENGTH", 41)])
def test_a_quoted_cell_that_goes_on(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    (found,) = rows_of("t.csv", 'key,text\na,"' + "x y\n" * 9 + '"\n')
    assert not found.fault
    with pytest.raises(UsageError, match=r"t\.csv, line 2: a quoted cell makes this row longer"):
        rows_of("t.csv", 'key,text\na,"' + "x y\n" * 11)


def test_blank_lines_count_only_while_they_follow_one_another(monkeypatch):
    monkeypatch.setattr(limits, "BLANK_LINES", 5)
    blank = ",\n" * 5
    assert len(rows_of("t.csv", f"key,text\n{blank}a,x\n{blank}b,y\n{blank}")) == 2
    with pytest.raises(UsageError, match="line 3: more than the limit of 5 blank lines"):
        rows_of("t.csv", f"key,text\na,x\n{blank}\n")


@pytest.mark.parametrize(("name", "form"), [("t.jsonl", "{0}\n{0}\n"), ("t.json", "[{0}, {0}]")])
def test_the_values_of_a_row(monkeypatch, name, form):
    table = form.format(json.dumps({"key": "a", "words": [1] * 8}))
    monkeypatch.setattr(limits, "ROW_VALUES", 11)
    assert len(rows_of(name, table)) == 2
    monkeypatch.setattr(limits, "ROW_VALUES", 9)
    with pytest.raises(UsageError, match="1: it has more than the limit of 9 values"):
        rows_of(name, table)


@pytest.mark.parametrize(("name", "form"), [("t.jsonl.gz", "{}\n"), ("t.json.gz", "[{}]")])
def test_what_a_compressed_table_unpacks_to(monkeypatch, name, form):
    table = form.format(json.dumps({"key": "a", "text": "a" * 100_000}))
    monkeypatch.setattr(limits, "UNPACKED_BYTES", len(table))
    assert len(rows_of(name, table)) == 1
    with pytest.raises(UsageError, match=f"{name} unpacks to more than the limit"):
        rows_of(name, table + " ")


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_a_list_on_one_line_may_be_longer_than_a_row_but_no_item_may(monkeypatch, name):
    monkeypatch.setattr(limits, "ROW_LENGTH", 1 << 20)
    item = {"key": "a", "text": "a" * ((1 << 20) - 100)}
    assert len(rows_of(name, json.dumps([item] * 5))) == 5
    with pytest.raises(UsageError, match="item 2: it is larger than the limit of 1 MiB"):
        rows_of(name, json.dumps([item, [item, item]]))


def test_the_depth_of_a_list():
    text = "[" * limits.JSON_DEPTH + "]" * limits.JSON_DEPTH
    assert list(json_items(save("t.json", text))) == json.loads(text)
    with pytest.raises(UsageError, match="nests deeper"):
        list(json_items(save("t.json", f"[{text}]")))


SCALARS = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e9, 1e9) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@given(items=st.lists(VALUES, max_size=3))
def test_items_are_what_the_json_module_reads(items):
    assert list(json_items(save("t.json", json.dumps(items)))) == items
    document = {"before": {"audios": [1]}, "audios": items, "after": [2]}
    assert list(json_items(save("t.json", json.dumps(document)), key="audios")) == items


@pytest.mark.parametrize("text", ["", "[", '[{"a"', '[{"a": ', "[1] 2", "[1][2]"])
def test_a_document_that_is_cut_or_goes_on_is_refused(text):
    with pytest.raises(UsageError, match=r"t\.json is not readable JSON"):
        list(json_items(save("t.json", text)))


def test_gigaspeech_is_bounded_outside_its_recordings_too(cli):
    corpora.gigaspeech()
    path = Path("gigaspeech/GigaSpeech.json")
    path.write_text(path.read_text().removesuffix("}") + ', "more": ' + "[" * 100_000)
    result = cli("pack", "gigaspeech", "-o", "out")
    assert result.status == 2
    assert "nests deeper than the limit" in result.err


def test_in_a_folder_a_long_document_is_passed_over_but_a_long_manifest_is_not(cli, monkeypatch):
    monkeypatch.setattr(limits, "ROW_LENGTH", 100)
    Path("in").mkdir()
    Path("a.flac").rename("in/a.flac")
    text = json.dumps({"text": "a" * 100})
    save("in/notes.json", text)
    assert cli("pack", "in", "-o", "out").status == 0
    save("in/cuts.jsonl.gz", text)
    result = cli("pack", "in", "-o", "other")
    assert result.status == 2
    assert "cuts.jsonl.gz, line 1" in result.err
