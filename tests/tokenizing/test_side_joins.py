"""`--metadata`: a row goes to one sound, a piece comes once, and each shard gets its own table."""

import json
from pathlib import Path

import pytest

import wdsproc
from devkit.shards import receipt, write_tar
from devkit.toy import TOY
from tests.support.corpora import lines, noise, saved
from tests.support.reruns import clip
from tests.support.sources import write_files
from wdsproc.corpus.side_tables.matching import RowMatcher
from wdsproc.corpus.side_tables.table import SideTable
from wdsproc.storage import disk_map
from wdsproc.storage.sources import Source, Transfer

TALK = saved(noise(0, 1), "WAV")
PIECES = [
    {"audio_filepath": name, "offset": n / 5, "duration": 0.2, "text": f"part {n}", "shard_id": n // 2}
    for n, name in enumerate(["talk.wav", "talk-sub1.wav"] * 2)
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenize(tables, shards="in", **run):
    selection = wdsproc.Selection(clip=False)
    settings = wdsproc.RunSettings(workers=0, **run)
    return wdsproc.tokenize(shards, "out", TOY, selection=selection, run=settings, metadata=tables)


def write_shards(shards):
    for name, members in shards.items():
        write_tar(Path("in", f"{name}.tar"), members)


def write_table(name, text):
    write_files(Path(), {name: text})
    return name


def texts(split=None):
    return [sample["text"] for sample in wdsproc.load("out", split=split, shuffle=False)]


def forget_tables():
    """Make the folder look like one of release 0.2.0, whose runs name no table."""
    Path("out/__wdsproc__/joins.json").unlink(missing_ok=True)
    for path in Path("out/__wdsproc__/runs").glob("*.json"):
        run = json.loads(path.read_text())
        del run["table"]
        path.write_text(json.dumps(run))


@pytest.mark.parametrize(
    "shards",
    [
        {"0": {"a/001.wav": clip(1)}, "1": {"b/001.wav": clip(2)}},
        {"0": {"001.wav": clip(1)}, "1": {"001.wav": clip(2)}},
        {"train/0": {"001.wav": clip(1)}, "test/0": {"001.wav": clip(2)}},
        {
            "0": {"a/001.wav": clip(1)},
            "1": {f"b/x{n}.wav": clip(n) for n in range(40)} | {"b/001.wav": clip(99)},
        },
    ],
)
def test_a_row_that_fits_two_sounds_is_refused_before_anything_is_written(shards):
    write_shards(shards)
    with pytest.raises(wdsproc.UsageError, match="fits both"):
        tokenize(write_table("t.txt", "001 first\n"))
    assert not Path("out").exists()


def test_a_clip_that_the_corpus_has_twice_may_take_its_row_twice():
    write_shards({"0": {"001.wav": clip(1)}, "1": {"001.wav": clip(1)}})
    assert tokenize(write_table("t.txt", "001 first\n")).exit_code == 0
    assert texts() == ["first", "first"]


def test_what_the_first_look_misses_is_found_by_the_last_task_and_can_be_mended():
    others = {f"x{n}": clip(n) for n in range(40)}
    write_shards({"0": {"001.wav": clip(98)}})
    write_shards({"1": {f"{key}.wav": data for key, data in others.items()} | {"001.wav": clip(99)}})
    other_rows = "".join(f"{key} other\n" for key in others)
    table = write_table("t.txt", f"001 first\n{other_rows}")
    assert tokenize(table, rank=0, world_size=2).exit_code == 0
    for run in ({"rank": 1, "world_size": 2}, {}):
        with pytest.raises(wdsproc.UsageError, match=r"went to both 001 in 0\.tar and 001 in 1\.tar"):
            tokenize(table, **run)
    assert not wdsproc.status("out").complete
    with pytest.raises(wdsproc.UsageError, match="went to both"):
        texts()
    write_files(Path("t"), {"0.txt": "001 first\n", "1.txt": f"001 second\n{other_rows}"})
    assert tokenize("t").run["shards"] == 1
    assert wdsproc.status("out").complete
    assert texts() == ["first", *["other"] * 40, "second"]


def test_a_row_that_an_earlier_run_has_used_is_not_used_again():
    write_shards({"0": {"a/001.wav": clip(1)}, "1": {"b/001.wav": clip(2)}})
    tokenize(write_table("t.txt", "001 first\n"), "in/0.tar")
    with pytest.raises(wdsproc.UsageError, match="went to both a/001"):
        tokenize(write_table("t.txt", "001 first\n002 more\n"), "in/1.tar")
    assert not wdsproc.status("out").complete


def test_runs_with_different_tables_may_have_the_same_keys():
    write_shards({"0": {"001.wav": clip(1)}, "1": {"001.wav": clip(2)}})
    for number in range(2):
        table = write_table(f"{number}.txt", "001 the same prompt\n")
        assert tokenize(table, f"in/{number}.tar").exit_code == 0
    assert wdsproc.status("out").complete


@pytest.mark.parametrize("row", [{"key": "test/001"}, {"key": "001", "split": "test"}])
@pytest.mark.parametrize("split", ["train", "dev"])
def test_a_row_of_another_split_is_not_joined(row, split):
    write_shards({f"{split}/0": {"001.wav": clip(1)}})
    summary = tokenize(write_table("t.jsonl", lines([row])), root="in")
    assert summary.exit_code == 1
    assert f"is about test, but 001 is in {split}" in summary.problems[0]["cause"]


def test_a_split_column_tells_equal_keys_apart():
    write_shards({"train/0": {"001.wav": clip(1)}, "test/0": {"001.wav": clip(2)}})
    rows = [{"key": "001", "split": split, "text": f"of {split}"} for split in ("train", "test")]
    assert tokenize(write_table("t.jsonl", lines(rows))).exit_code == 0
    assert [texts("train"), texts("test")] == [["of train"], ["of test"]]


def test_nemo_s_rows_belong_to_their_shard_and_a_skipped_one_is_named():
    write_shards({f"audio_{n}": {"talk.wav": TALK} for n in range(2)})
    rows = [PIECES[0] | {"_skipme": False}, *PIECES[1:3], PIECES[3] | {"_skipme": True}]
    summary = tokenize(write_table("in/tarred_audio_manifest.json", lines(rows)))
    assert (summary.exit_code, summary.notes) == (0, [])
    assert summary.samples == {"read": 4, "written": 3, "filtered": 1, "rejected": 0}
    assert texts() == ["part 0", "part 1", "part 2"]
    (problem,) = receipt("out", "audio_1")["problems"]
    assert (problem["key"], problem["code"]) == ("talk-sub1", "skipped_row")


def test_a_whole_sample_can_be_skipped_from_a_csv():
    write_shards({"0": {"a.wav": clip(1), "b.wav": clip(2)}})
    summary = tokenize(write_table("t.csv", "key,text,_skipme\na,kept,False\nb,gone,too noisy\n"))
    assert summary.samples["filtered"] == 1
    assert texts() == ["kept"]


@pytest.mark.parametrize("tables", [["t/0.jsonl"], ["t/0.jsonl", "t/1.jsonl"]])
def test_without_a_shard_id_no_piece_is_written_twice(tables):
    write_shards({str(n): {"talk.wav": TALK} for n in range(2)})
    rows = [{"id": "talk", "offset": 0.2, "duration": 0.2, "text": "a part"}]
    with pytest.raises(wdsproc.UsageError, match="cut from both"):
        tokenize([write_table(name, lines(rows)) for name in tables])


def test_tables_are_paired_in_the_order_typed():
    write_shards({"north": {"001.wav": clip(1)}, "east": {"001.wav": clip(2)}})
    tables = [write_table("one.txt", "001 north\n"), write_table("two.txt", "001 east\n")]
    for shards_encoded in (2, 0):
        assert tokenize(tables, ["in/north.tar", "in/east.tar"]).run["shards"] == shards_encoded
    assert texts() == ["east", "north"]


@pytest.mark.parametrize(
    ("shards", "tables"),
    [
        (["audio_01", "audio_02"], ["manifest_2", "manifest_1"]),
        (["train/audio", "dev/audio"], ["text-dev", "text-train"]),
        (["0", "1"], ["1", "2"]),
    ],
)
def test_a_pairing_that_the_names_contradict_is_refused(shards, tables):
    write_shards({name: {"001.wav": clip(number)} for number, name in enumerate(shards)})
    tables = [write_table(f"{name}.txt", f"001 {name}\n") for name in tables]
    with pytest.raises(wdsproc.UsageError, match="is named like"):
        tokenize(tables, [f"in/{name}.tar" for name in shards])
    assert not Path("out").exists()


@pytest.mark.parametrize("names", [["east", "north"], ["one", "two"]])
def test_a_folder_that_was_rightly_paired_by_sorting_goes_on(names):
    write_shards({"east": {"e.wav": clip(1)}, "north": {"n.wav": clip(2)}})
    tables = [write_table(f"{names[0]}.txt", "e east\n"), write_table(f"{names[1]}.txt", "n north\n")]
    tokenize(tables)
    forget_tables()
    summary = tokenize(tables, ["in/north.tar", "in/east.tar"])
    assert (summary.exit_code, summary.run["shards"]) == (0, 0)


def test_a_folder_that_sorting_may_have_swapped_is_paired_anew_only_with_consent():
    write_shards({"east": {"001.wav": clip(1)}, "north": {"001.wav": clip(2)}})
    tables = [write_table("one.txt", "001 north\n"), write_table("two.txt", "001 east\n")]
    tokenize(tables)
    shards = ["in/north.tar", "in/east.tar"]
    with pytest.raises(wdsproc.UsageError, match="--redo changed"):
        tokenize(tables, shards)
    tokenize(tables, shards, redo="changed")
    assert texts() == ["east", "north"]


@pytest.mark.parametrize(
    ("members", "row", "text"),
    [
        ({"a.json": b'{"sentence": "own"}'}, {"text": ""}, "own"),
        ({"a.json": b'{"text": "own"}'}, {"text": None}, "own"),
        ({"a.json": b'"own"'}, {}, "own"),
        ({"a.meta.json": b'{"text": "own"}'}, {}, "own"),
        ({"a.txt": b"own"}, {}, "own"),
        ({"a.txt": b"own"}, {"offset": 0, "duration": 1.0}, "own"),
        ({"a.json": b'{"text": "own"}'}, {"offset": 0, "duration": 1.0}, "own"),
        ({"a.json": b'{"text": "own"}'}, {"offset": 0, "duration": 0.5}, ""),
        ({"a.txt": b"own"}, {"transcription": "the row's"}, "the row's"),
    ],
)
def test_a_sample_keeps_its_text_unless_the_row_has_one(members, row, text):
    write_shards({"0": {"a.wav": TALK, **members}})
    tokenize(write_table("t.jsonl", lines([{"key": "a", "dnsmos": 4, **row}])))
    assert texts() == [text]


@pytest.mark.parametrize("times", [{}, {"offset": 0.2, "duration": 0.2}])
def test_an_empty_cell_replaces_no_field(times):
    write_shards({"0": {"a.wav": TALK, "a.json": b'{"speaker": "ann", "age": 30}'}})
    tokenize(write_table("t.jsonl", lines([{"key": "a", "speaker": "", "age": 0, **times}])))
    (sample,) = wdsproc.load("out")
    assert (sample["json"]["speaker"], sample["json"]["age"]) == ("ann", 0)


@pytest.mark.parametrize("top", ["", "/data/"])
def test_a_look_up_reads_few_rows_however_often_a_file_name_repeats(top, monkeypatch):
    rows = "".join(f"{top}speaker{n}/001 text\n" for n in range(300))
    table = SideTable.read(write_table("t.txt", rows), None, Transfer())
    loads = disk_map.pickle.loads
    rows_read = []
    monkeypatch.setattr(disk_map.pickle, "loads", lambda data: rows_read.append(data) or loads(data))
    (row,) = RowMatcher(table, Source("0.tar", name="0")).find_rows("speaker7/001")
    assert row.audio == f"{top}speaker7/001"
    assert len(rows_read) <= 3


def test_a_folder_that_an_earlier_release_joined_wrongly_is_refused(monkeypatch):
    write_shards({"0": {"a/001.wav": clip(1)}, "1": {"b/001.wav": clip(2)}})
    table = write_table("t.txt", "001 first\n")
    with monkeypatch.context() as unchecked:
        unchecked.setattr("wdsproc.tokenizing.job.preview_join", lambda *arguments: None)
        unchecked.setattr("wdsproc.runtime.driver.confirm_joins", lambda *arguments: None)
        tokenize(table)
    assert not wdsproc.status("out").complete  # as after a kill before the last check
    forget_tables()
    assert len(texts()) == 2
    with pytest.raises(wdsproc.UsageError, match="fits both"):
        tokenize(table)
