"""`--metadata`: each sample gets its own row, and what has no partner is named."""

import gzip
import json
from pathlib import Path

import pyarrow.parquet
import pytest

import wdsproc
from devkit.forked import Job
from devkit.shards import receipt, write_tar
from devkit.toy import TOY
from tests.support.corpora import lines, noise, saved
from tests.support.sources import write_files, write_parquet
from tests.support.web import web  # noqa: F401

SOUND = saved(noise(0, 1))
ROWS = [{"id": "a", "text": "één"}, {"id": "b", "text": "two, too"}]


@pytest.fixture
def tokenize(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tar(Path("in/2.tar"), {"x/a.flac": SOUND, "x/a.json": b'{"text": "old", "own": 1}'})
    write_tar(Path("in/10.tar"), {"b.flac": SOUND})
    return lambda *tables: cli("tokenize", "in", "-o", "out", "--codec", TOY, "--json", "--metadata", *tables)


def texts():
    return {sample["__key__"]: sample["text"] for sample in wdsproc.load("out")}


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("t.jsonl", lines(ROWS)),
        ("t.jsonl.gz", gzip.compress(lines(ROWS).encode(), mtime=0)),
        ("t.json", json.dumps(ROWS, indent=1).encode("utf-8-sig")),
        ("t.json", json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
        ("t.csv", 'sid;path;text_tn\r\na;long.opus;één\r\nb;long.opus;"two, too"\r\n'.encode("utf-16")),
        ("t.tsv", "file_name\ttext\nx/a.flac\téén\n/data/b.wav\ttwo, too\n"),
        ("t.txt", "a één\nb two, too\n"),
        ("t.parquet", None),
    ],
)
def test_one_table_in_any_form_serves_all_shards(tokenize, name, table):
    write_files(Path(), {name: table}) if table else write_parquet(Path(name), ROWS)
    write_tar(Path("in/2.tar"), {"x/a.flac": SOUND, "x/a.json": b'{"own": 1}'})
    result = tokenize(name)
    assert (result.status, result.json["notes"]) == (0, []) and texts() == {"x/a": "één", "b": "two, too"}
    assert next(iter(wdsproc.load("out", shuffle=False)))["json"]["own"] == 1


@pytest.mark.parametrize(
    "given", [["t"], ["t/10.jsonl", "t/2.jsonl"], ["t/{10,2}.jsonl"], ["t/*"], ["all.txt"]]
)
def test_tables_are_paired_in_natural_order_and_a_corrected_one_is_done_again(tokenize, given):
    write_files(Path(), {"t/2.jsonl": lines(ROWS[:1]), "t/10.jsonl": lines(ROWS[1:]), "all.txt": "t/*.jsonl"})
    assert tokenize(*given).status == 0 and texts() == {"x/a": "één", "b": "two, too"}
    write_files(Path("t"), {"2.jsonl": lines(ROWS[:1]), "10.jsonl": lines([{"id": "b", "text": "two, two"}])})
    assert tokenize(*given).json["run"]["shards"] == 1 and texts()["b"] == "two, two"


def test_a_wrong_number_of_tables_is_refused_and_a_wrong_pairing_fails(tokenize):
    write_files(Path("t"), {f"{n}.jsonl": lines([row]) for n, row in enumerate([*ROWS[::-1], ROWS[0]])})
    assert (result := tokenize("t")).status == 2 and "3 tables" in result.err
    assert (
        result := tokenize("t/{0,1}.jsonl")
    ).status == 1 and "no row of the table has its name" in result.err


def test_rows_without_sound_and_sound_without_a_row_are_named(tokenize):
    write_tar(Path("in/10.tar"), {"b.flac": SOUND, "c.flac": SOUND, "d.flac": SOUND})
    odd = [{"id": "ghost"}, {"id": "d", "text": "one"}, {"id": "d", "text": "other"}]
    write_files(Path(), {"t.jsonl": lines(ROWS + odd) + "{broken\n"})
    (note,) = tokenize("t.jsonl").json["notes"]
    assert note.startswith("2 rows of --metadata without a sample: ghost (t.jsonl, row 3), t.jsonl, row 6")
    assert [(p["key"], p["code"]) for p in receipt("out", "10")["problems"]] == [
        (k, "no_metadata") for k in "cd"
    ]


def test_a_paired_table_s_unused_rows_are_in_its_receipt(tokenize):
    write_files(Path("t"), {"2.jsonl": lines(ROWS), "10.jsonl": lines(ROWS[1:])})
    assert "1 row of --metadata without a sample" in tokenize("t").err
    assert [(p["key"], p["code"]) for p in receipt("out", "2")["problems"]] == [("b", "unused_row")]


def test_a_table_that_cannot_be_fetched_fails_only_its_shard(tokenize, web):  # noqa: F811
    web.answer = lambda request: request.reply(lines(ROWS[:1]).encode(), 200 if "2" in request.path else 404)
    result = tokenize(f"{web.url}/{{2,10}}.jsonl")
    assert (result.status, result.json["shards"]["done"]) == (
        1,
        1,
    ) and "10.jsonl: HTTP Error 404" in result.err


def test_the_tasks_of_a_node_share_one_table_and_leave_nothing_behind(tokenize, tmp_path):
    write_files(tmp_path, {"t.jsonl": lines(ROWS), "tmp/.keep": ""})
    words = [
        "tokenize",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--codec",
        TOY,
        "--metadata",
        tmp_path / "t.jsonl",
    ]
    jobs = [Job([*words, "--rank", n, "--world-size", 2], {"TMPDIR": tmp_path / "tmp"}) for n in range(2)]
    assert [job.wait() for job in jobs] == [0, 0] and len(texts()) == 2
    assert not list(tmp_path.glob("tmp/wdsproc-*/*"))


def test_a_row_s_caption_wins_under_any_name_and_a_transcript_is_no_header(tokenize):
    write_files(Path(), {"t.csv": "id,sentence\na,new\nb,two\n", "text": "a well, audio, he said\nb two\n"})
    assert tokenize("t.csv").status == 0 and texts()["x/a"] == "new"
    assert tokenize("text").status == 0 and texts()["x/a"] == "well, audio, he said"


def test_a_row_that_fits_two_samples_of_one_shard_is_refused(tokenize):
    write_tar(Path("in/2.tar"), {"x/a.flac": SOUND, "y/a.flac": SOUND})
    result = tokenize(write_files(Path(), {"t.jsonl": lines(ROWS)}) / "t.jsonl")
    assert result.status == 2 and "fits both x/a" in result.err


def test_names_with_dots_come_apart(cli, tokenize):
    write_tar(Path("in/2.tar"), {f"talk.{n}.flac": saved(noise(n)) for n in range(2)})
    rows = [{"id": f"talk.{n}", "text": str(n)} for n in range(2)] + ROWS[1:]
    assert tokenize(write_files(Path(), {"t.jsonl": lines(rows)}) / "t.jsonl").json["notes"] == []
    found = {each["json"].get("original_key"): each["text"] for each in wdsproc.load("out")}
    assert found == {"talk.0": "0", "talk.1": "1", None: "two, too"}
    assert cli("verify", "out", "--codec", TOY).status == 0


def test_packed_pieces_take_their_own_rows_and_their_recording_s(tmp_path):
    rows = [{"audio_filepath": "r.flac", "id": f"p{n}", "offset": n / 2, "duration": 0.5} for n in range(2)]
    side = [{"id": "r", "dnsmos": 4, "text": "all"}, {"id": "p1", "text": "second"}]
    write_files(tmp_path, {"r.flac": SOUND, "m.json": lines(rows), "t.jsonl": lines(side)})
    wdsproc.pack(tmp_path / "m.json", tmp_path / "p")
    assert not wdsproc.tokenize(tmp_path / "p", tmp_path / "out", TOY, metadata=tmp_path / "t.jsonl").notes
    found = [(each["text"], each["json"]["dnsmos"]) for each in wdsproc.load(tmp_path / "out", shuffle=False)]
    assert found == [("", 4), ("second", 4)]


def test_whatever_pyarrow_raises_names_the_table(cli, tmp_path):
    late = pyarrow.array([2**62], pyarrow.timestamp("ms"))  # past Python's last year
    pyarrow.parquet.write_table(pyarrow.table({"id": ["a"], "when": late}), tmp_path / "t.parquet")
    shard = write_tar(tmp_path / "0.tar", {"a.flac": SOUND})
    result = cli(
        "tokenize", shard, "-o", tmp_path / "out", "--codec", TOY, "--metadata", tmp_path / "t.parquet"
    )
    assert result.status and "t.parquet as parquet" in result.err
