"""Tables laid over finished tokens: each row reaches its own sample, or the command stops."""

import copy
import gc
import gzip
import io
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

import wdsproc
from devkit.folders import write_folder
from devkit.shards import audio, tars_of, write_tar
from devkit.toy import TOY
from devkit.web import ranged
from tests.support.spawned import send_first_sample
from tests.support.web import web  # noqa: F401
from wdsproc.core.errors import UsageError
from wdsproc.folder.output import open_folder
from wdsproc.folder.overlays import laying
from wdsproc.samples.captions import find_captions, find_recording_captions, make_clip_ids
from wdsproc.samples.ids import find_sample_id
from wdsproc.samples.metadata import get_speaker
from wdsproc.training.files import OpenShards

TRANSFER = wdsproc.Transfer()
OLD = {"a": "old a", "b": "old b", "c": "old c"}


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def made_up(shards, out="out"):
    """Write a folder in which every sample has other codes. `shards` has each shard's JSON by key."""
    random = np.random.default_rng(list(out.encode()))
    made = {
        name: [(key, own, random.integers(0, 99, (8, 3), np.int16)) for key, own in samples.items()]
        for name, samples in shards.items()
    }
    return write_folder(Path(out), "mimi", made)


@pytest.fixture
def plain():
    samples = {key: {"text": text, "own": 1} for key, text in OLD.items()}
    return made_up({"0": {"a": samples["a"], "b": samples["b"]}, "1": {"c": samples["c"]}})


@pytest.fixture
def tokenize(cli):
    def call(shards, *flags, out="out"):
        for name, members in shards.items():
            write_tar(Path(f"in-{out}/{name}.tar"), members)
        result = cli("tokenize", f"in-{out}", "-o", out, "--codec", TOY, "--workers", 0, *flags)
        assert result.status == 0, result.err

    return call


def table(rows, name="t.jsonl"):
    if isinstance(rows, list):
        rows = "".join(json.dumps(row) + "\n" for row in rows)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(rows.encode() if isinstance(rows, str) else rows)
    return name


def lay(*tables, folders=("out",)):
    return laying.lay_tables_over([open_folder(out, TRANSFER) for out in folders], tables, TRANSFER)


def samples_of(overlaid, folder=0):
    state = overlaid.folder_states[folder]
    return [sample for name in state.finished for sample in state.read_samples(name)]


def texts(overlaid, folder=0):
    return [sample.metadata().get("text") for sample in samples_of(overlaid, folder)]


def texts_of_shard(shard):
    return [sample.metadata()["text"] for sample in shard.read_samples(TRANSFER)]


def as_json(value):
    return json.dumps(value).encode()


# The forms of a table

ROWS = [{"key": "a", "text": "één"}, {"key": "c", "text": "two, too"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", ROWS),
        ("t.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0)),
        ("t.json", json.dumps(ROWS, indent=1).encode("utf-8-sig")),
        ("t.csv", 'My table\r\nID;Text\r\na;één\r\n;\r\nb;\r\nc;"two, too"\r\n'.encode("utf-16")),
        ("t.tsv", "file_name\ttext\n./a.flac\téén\nc.wav\ttwo, too\n"),
        ("text", "a één\nb\nc two, too\n"),
        ("t.txt", "a|één\nc|two, too\n"),
        ("t.parquet", None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_every_form_of_table_amends_the_samples_and_no_file(plain, name, content):
    before = tars_of("out")
    if content is None:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), name)
    else:
        table(content, name)
    overlaid = lay(name)
    assert [sample.metadata() for sample in samples_of(overlaid)] == [
        {"text": text, "own": 1} for text in ("één", "old b", "two, too")
    ]
    assert not overlaid.notes and tars_of("out") == before


def test_without_tables_the_states_are_the_same_objects(plain):
    state = open_folder("out", TRANSFER)
    assert laying.lay_tables_over([state], [], TRANSFER).folder_states[0] is state
    assert state.shard("0").content_digest == state.shard("0").sha256
    assert not Path("cache").exists()


@pytest.mark.parametrize("entry", ["asr/*.jsonl", "asr", "asr/{0..2}.jsonl"])
def test_a_file_for_each_rank_and_then_corrections(plain, entry):
    words = [{"word": "hi", "start": 0.0, "end": 0.1}]
    table([{"key": "a", "text": "asr a", "words": words}, {"key": "c", "text": "asr c"}], "asr/0.jsonl")
    table([{"key": "b", "text": "asr b", "score": 0}], "asr/1.jsonl")
    table("", "asr/2.jsonl")
    overlaid = lay(entry, table("key,sentence,score,own\na,right a,,\nb,,,2\n", "fixes.csv"))
    a, b, c = (sample.metadata() for sample in samples_of(overlaid))
    assert a == {"text": "right a", "sentence": "right a", "own": 1, "words": words}
    assert b == {"text": "asr b", "own": "2", "score": 0}
    assert c["text"] == "asr c"
    assert overlaid.notes == ["asr/2.jsonl has no rows"]


def test_a_table_from_a_command(plain):
    assert texts(lay(f"pipe:cat {table(ROWS)}")) == ["één", "old b", "two, too"]


def test_a_remote_table_is_read_again_when_it_changes(plain, web):  # noqa: F811
    for text in ("one", "two"):
        web.answer = lambda request, text=text: ranged(request, f"key,text\nb,{text}\n".encode())
        assert texts(lay(f"{web.url}/t.csv")) == ["old a", text, "old c"]


def test_rows_in_any_order_over_several_batches():
    made_up({str(shard): {f"{shard}-{n}": {} for n in range(800)} for shard in range(3)})
    keys = [sample.key for sample in samples_of(lay())]
    shuffled = np.random.default_rng(0).permutation(keys).tolist()
    assert texts(lay(table([{"key": key, "text": key} for key in shuffled]))) == keys


def test_a_table_that_is_still_being_written_is_refused(plain, monkeypatch):
    place_table = laying.Placer.place_table

    def place_and_append(placer, table_file):
        place_table(placer, table_file)
        table(ROWS)

    monkeypatch.setattr(laying.Placer, "place_table", place_and_append)
    with pytest.raises(UsageError, match="t.jsonl changed while it was read"):
        lay(table(ROWS[:1]))


def test_odd_values_pass(plain):
    name = table(
        '{"key": "a", "text": "\\ud800", "own": NaN, "n": [1, NaN], "big": 1180591620717411303424}\n'
    )
    assert samples_of(lay(name))[0].metadata() == {"text": "\ud800", "own": 1, "n": [1, None], "big": 2**70}


def test_rows_of_one_table_may_repeat_or_complete_each_other(plain):
    rows = [{"key": "a", "text": "x"}, {"key": "0/a", "score": 2}, {"key": "a", "text": "x"}]
    assert samples_of(lay(table(rows)))[0].metadata() == {"text": "x", "own": 1, "score": 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "key,n\na,1\nb,1\na,2\n", "t.csv: rows 2 and 4 differ on the n of a"),
        ("t.jsonl", [{"key": "a", "text": "x"}, {"key": "0/a", "sentence": "y"}], "differ on the caption"),
        ("t.jsonl", [{"key": "a", "speaker": 1}, {"key": "a", "spk_id": 2}], "differ on the speaker"),
        ("t.csv", "key,text\nx,hello\n", "no row of t.csv fits a sample: its first key is 'x'.*such as 'a'"),
        ("t.csv", "key,text\na,hello, there\n", "t.csv, row 2: it has 3 cells"),
        ("t.csv", "key,text\na,hello\nthere you, are\n", "t.csv, row 2: line 3 is no row"),
        ("t.csv", "name,text\na,hello\n", "t.csv needs a header"),
        ("t.csv", "key\na\n", "t.csv only names samples"),
        ("t.csv", "key,text\n", "no rows"),
        ("t.csv", "key,text\na,één\n".encode("latin-1"), "t.csv, line 2 .*save the table as UTF-8"),
        ("t.jsonl", [{"key": "a", "text": "x"}, {"text": "y"}], "t.jsonl, row 2 names no sample"),
        ("t.jsonl", '{"key": "a", "text": "x"}\n{"key": "b", "te', "t.jsonl, row 2: it is not one JSON"),
    ],
)
def test_bad_tables_are_refused(plain, name, content, message):
    with pytest.raises(UsageError, match=message):
        lay(table(content, name))


def test_rows_without_a_sample_are_counted_and_some_named(plain):
    overlaid = lay(table([{"key": key, "text": "new"} for key in "avwxyz"]))
    assert texts(overlaid) == ["new", "old b", "old c"]
    (note,) = overlaid.notes
    assert "5 of the 6 rows" in note and "v (t.jsonl, row 2)" in note and "z (" not in note
    assert lay("t.jsonl").notes == [note]


# Which sample a row is about


def test_keys_that_restart_need_the_shard(tmp_path):
    made_up({"x/0": {"1": {}, "2": {}}, "x/1": {"1": {}}})
    with pytest.raises(
        UsageError, match="row 1 fits two different sounds, x/0/1 of out and x/1/1.*SHARD/KEY"
    ):
        lay(table([{"key": 1, "text": "new"}]))
    assert texts(lay(table("key,text\nx/1/1,p\n2,q\n", "t.csv"))) == [None, "q", "p"]
    rows = [
        {"__key__": sample["__key__"], "__url__": sample["__url__"], "text": sample["__url__"][-5:]}
        for sample in wdsproc.load("out")
    ]
    assert [sample.metadata() for sample in samples_of(lay(table(rows)))] == [
        {"text": name} for name in ("0.tar", "0.tar", "1.tar")
    ]


def test_a_key_in_two_folders_needs_the_folder(plain):
    made_up({"0": {"a": {}, "d": {}}}, out="more/out2")
    both = ("out", "more/out2")
    with pytest.raises(UsageError, match="two different sounds.*add a column `folder`"):
        lay(table([{"key": "0/a", "text": "new"}]), folders=both)
    name = table("key,folder,text\na,./out/,first\na,out2,second\nd,,third\n", "t.csv")
    overlaid = lay(name, folders=both)
    assert texts(overlaid, 0) == ["first", "old b", "old c"] and texts(overlaid, 1) == ["second", "third"]
    assert "folder" not in samples_of(overlaid)[0].metadata()
    # The other folder's row must not go to this folder's sample when that is read alone.
    assert texts(lay(name)) == ["first", "old b", "old c"]


def test_one_sound_in_two_folders_takes_the_row_in_both(tokenize):
    tokenize({"0": {"a.flac": audio(seed=1)}}, "--no-clip")
    tokenize({"7": {"b.flac": audio(seed=2), "a.flac": audio(seed=1)}}, "--no-clip", out="other")
    overlaid = lay(table([{"key": "a", "text": "new"}]), folders=("out", "other"))
    assert texts(overlaid, 0) == ["new"] and texts(overlaid, 1) == [None, "new"]


def test_a_split_tells_samples_apart_and_moves_none(tokenize):
    tokenize(
        {"test/0": {"a.flac": audio(seed=1)}, "train/0": {"a.flac": audio(seed=2), "b.flac": audio(seed=3)}},
        "--no-clip",
    )
    with pytest.raises(UsageError, match="two different sounds"):
        lay(table("key,text\na,x\n", "t.csv"))
    overlaid = lay(table("key,split,text\na,train,x\na,Test,y\nb,clean,z\n", "t.csv"))
    assert [sample.metadata() for sample in samples_of(overlaid)] == [{"text": text} for text in "yxz"]
    assert "cannot move" in overlaid.notes[0]
    with pytest.raises(UsageError, match="row 2 says test, but train/0/b of out is in train"):
        lay(table("key,split,text\nb,test,x\n", "t.csv"))


def test_ids_with_dots_spaces_and_repeats(cli):
    for number in range(3):
        table(audio(seed=number), f"corpus/{number}.flac")
    table("id,audio,text\nEp. 1,0.flac,p q\nsame,1.flac,r s\nsame,2.flac,t u\n", "corpus/list.csv")
    assert cli("tokenize", "corpus/list.csv", "-o", "out", "--codec", TOY, "--no-clip").status == 0
    overlaid = lay(table("id,text,original_key\nEp. 1,new,other\nsame~2,newer,\n", "t.csv"))
    assert texts(overlaid) == ["new", "r s", "newer"]
    ids = [find_sample_id(sample.key, sample.metadata()) for sample in samples_of(overlaid)]
    assert ids == ["Ep. 1", "same", "same"]
    with pytest.raises(UsageError, match="two different sounds"):
        lay(table("id,text\nsame,new\n", "t.csv"))
    assert texts(lay(table("key,text\nsame,new\n", "t.csv"))) == ["p q", "new", "t u"]


def test_ids_that_a_source_brought_are_found_in_any_shard():
    made_up({"0": {"a": {}}, "1": {"b": {"original_key": "mine"}}})
    assert texts(lay(table([{"id": "mine", "text": "new"}]))) == [None, "new"]
    made_up({"0": {"1": {"original_key": "2"}, "2": {"original_key": "1"}}}, out="swapped")
    with pytest.raises(UsageError, match="two different sounds"):
        lay(table([{"id": 1, "text": "new"}]), folders=["swapped"])


def test_a_column_called_key_may_be_a_plain_field(plain):
    overlaid = lay(table([{"id": "a", "key": "C minor"}]))
    assert samples_of(overlaid)[0].metadata()["key"] == "C minor"


def test_an_id_that_only_counts_the_rows_gives_no_sample_its_neighbours_text():
    made_up({"0": {str(number): {} for number in range(3)}})
    with pytest.raises(UsageError, match="one sample in id and another in file_name"):
        lay(table("id,file_name,text\n1,0.wav,zero\n2,1.wav,one\n3,2.wav,two\n", "t.csv"))
    assert texts(lay(table("id,file_name,text\n0,0.wav,zero\n", "t.csv"))) == ["zero", None, None]


def test_a_stale_file_among_those_of_a_pattern_overrides_nothing(plain):
    files = [table([{"key": "a", "text": text}], f"asr/{n}.jsonl") for n, text in enumerate(["new", "stale"])]
    with pytest.raises(UsageError, match="0.jsonl, row 1 and .*1.jsonl, row 1 differ on the text of a"):
        lay("asr/*.jsonl")
    assert texts(lay(*reversed(files)))[0] == "new"


# Captions and speakers

HOLDERS = {
    "none": {},
    "json": {"json": as_json({"text": "old", "text_normalized": "old", "own": 1})},
    "upper": {"json": as_json({"Text ": "old"})},
    "list": {"json": as_json({"caption": ["old", "older"]})},
    "bare": {"json": as_json(["old", "older"])},
    "segments": {"json": as_json([{"text": "old"}, {"text": "older"}])},
    "nan": {"json": b'{"text": "old", "n": NaN}'},
    "txt": {"txt": b"old"},
    "both": {"txt": b"old", "json": as_json({"sentence": "old"})},
    "metadata": {"metadata.json": as_json({"text": "old", "own": 1})},
    "meta": {"meta.json": as_json({"text": "old"})},
    "two": {"metadata.json": as_json({"text": "old"}), "more.json": as_json({"text": "older"})},
    "own_txt": {"en.txt": b"old"},
    "own_json": {"en.json": as_json({"text": "old"}), "en.txt": b"older"},
}


def test_a_new_caption_wins_wherever_the_old_one_was_and_a_score_hides_none(tokenize):
    members = {}
    for number, (key, own) in enumerate(HOLDERS.items()):
        members[f"{key}.en.flac"] = audio(seed=number)
        members |= {f"{key}.{field}": data for field, data in own.items()}
    tokenize({"0": members})
    names = wdsproc.Selection.caption_fields
    for column, value in [("text", "new"), ("transcription", "new"), ("text_original", ["new", "newer"])]:
        wanted = value if isinstance(value, list) else [value]
        for sample in samples_of(lay(table([{"key": key, column: value} for key in HOLDERS]))):
            documents = sample.documents(names)
            assert find_captions(documents, names) == wanted, (sample.key, column)
            assert find_recording_captions(documents, names, "en") == wanted, (sample.key, column)
            assert np.array_equal(sample.array("clip.npy"), make_clip_ids(wanted)[0])
            assert sample.metadata().get("own") == (1 if sample.key in ("json", "metadata") else None)

    scored = samples_of(lay(table([{"key": key, "score": 3} for key in HOLDERS])))
    for before, after in zip(samples_of(lay()), scored, strict=True):
        assert find_captions(after.documents(), names) == find_captions(before.documents(), names), after.key
        assert after.metadata()["score"] == 3 and after.members["clip.npy"] == before.members["clip.npy"]


def test_a_folder_with_its_own_caption_fields(tokenize):
    members = {
        "a.flac": audio(seed=1),
        "a.json": as_json({"meta": {"title": "old", "year": 1}}),
        "b.flac": audio(seed=2),
        "b.lab": b"old",
        "c.flac": audio(seed=3),
        "c.json": as_json({"meta": {"title": "kept"}, "text": "a transcript"}),
    }
    tokenize({"0": members}, "--no-clip", "--caption-fields", "meta.title,lab")
    names = ("meta.title", "lab")
    for column, last in [("meta.title", "new"), ("lab", "new"), ("text", "kept")]:
        samples = samples_of(lay(table([{"key": key, column: "new"} for key in "abc"])))
        captions = [find_captions(sample.documents(names), names) for sample in samples]
        assert captions == [["new"], ["new"], [last]]
        assert samples[0].metadata()["meta"] == {"title": "new", "year": 1}


def test_recordings_with_their_own_texts_need_a_column_each(tokenize):
    tokenize(
        {"0": {"a.en.flac": audio(), "a.en.txt": b"hi", "a.fr.flac": audio(seed=1), "a.fr.txt": b"salu"}}
    )
    with pytest.raises(UsageError, match="row 1 has one caption.*en.txt and fr.txt"):
        lay(table([{"key": "a", "text": "new"}]))
    (sample,) = samples_of(lay(table([{"key": "a", "fr.txt": "salut"}])))
    assert sample.documents() == {"en.txt": "hi", "fr.txt": "salut", "json": {}}
    assert np.array_equal(sample.array("clip.npy"), make_clip_ids(["hi", "salut"])[0])


def test_the_sides_of_a_call_take_a_text_each(tokenize):
    stereo = io.BytesIO()
    soundfile.write(stereo, np.random.default_rng(0).uniform(-0.5, 0.5, (3200, 2)), 16000, format="FLAC")
    tokenize({"0": {"a.flac": stereo.getvalue()}}, "--channels", "each", "--caption-fields", "said")
    with pytest.raises(UsageError, match="row 1 is about one of the 2 channels of a"):
        lay(table([{"key": "a", "said": "hi", "channel": 1}]))
    (sample,) = samples_of(lay(table([{"key": "a", "ch0.txt": "hi", "ch1.txt": "ho"}])))
    captions = [find_recording_captions(sample.documents(), ["said"], side) for side in ("ch0", "ch1")]
    assert captions == [["hi"], ["ho"]]


@pytest.mark.parametrize("column", ["speaker", "spk_id", "Speaker ID"])
def test_a_new_speaker_wins_under_any_name(column):
    made_up({"0": {"a": {"speaker": "x"}, "b": {"client_id": "x", "spk_id": "x"}, "c": {}}})
    for sample in samples_of(lay(table([{"key": key, column: "new"} for key in "abc"]))):
        assert get_speaker(sample.metadata()) == "new" and "x" not in sample.metadata().values()


def test_a_text_must_be_about_the_whole_sample(tokenize):
    tokenize({"0": {"a.flac": audio(seconds=4)}}, "--no-clip")
    for times in [
        {"start": 0.2, "end": 3.8},
        {"start": 100, "end": 104},
        {"start": 0, "end": 4000},
        {"start": 0, "end": 29.98},
        {"offset": 0, "duration": 4},
        {"start": "May 3", "channel": 0},
    ]:
        (sample,) = samples_of(lay(table([{"key": "a", "text": "new", **times}])))
        assert sample.metadata() == {"text": "new", **times}
    for times in [
        {"start": 0, "end": 2},
        {"start_ms": 2000, "end_ms": 4000},
        {"start": 0, "end": 2000},
        {"offset": 1, "duration": 2},
        {"begin": "0:01", "duration": 2},
    ]:
        with pytest.raises(UsageError, match="row 1 is about 2 s, and not about the 4 s of a"):
            lay(table([{"key": "a", "text": "new", **times}]))
    assert samples_of(lay(table([{"key": "a", "start": 0, "end": 2}])))[0].metadata()["end"] == 2


def test_pieces_keep_their_place_in_the_recording(tokenize):
    cuts = table("key,start,end,text\na,0,1,p\na,1,2,q\n", "cuts.csv")
    tokenize({"0": {"a.flac": audio(seconds=2)}}, "--no-clip", "--metadata", cuts)
    before = samples_of(lay())
    overlaid = lay(table([{"key": sample.key, "text": "new", "start": 0, "end": 1} for sample in before]))
    assert [sample.metadata() for sample in samples_of(overlaid)] == [
        sample.metadata() | {"text": "new"} for sample in before
    ]
    assert "pieces keep" in overlaid.notes[0]


# Shards, copies and the cache


def test_every_way_of_reading_gives_the_new_text(plain):
    (state,) = lay(table([{"key": "b", "text": "new"}])).folder_states
    assert state.read_samples_by_key("0", ["b"])["b"].metadata()["text"] == "new"
    shard = state.shard("0")
    files = OpenShards(TRANSFER)
    files.keep_open([shard])
    assert [files.read_sample(shard, number).metadata()["text"] for number in (1, 0)] == ["new", "old a"]
    files.close()


def test_one_corrected_row_changes_one_digest(plain):
    def digests(rows):
        (state,) = lay(table(rows)).folder_states
        return [state.shard(name).content_digest for name in "01"]

    stored = [open_folder("out", TRANSFER).shard(name).sha256 for name in "01"]
    only_a = digests([{"key": "a", "text": "x"}])
    both = digests([{"key": "c", "text": "y"}, {"key": "a", "text": "x"}])
    corrected = digests([{"key": "a", "text": "x"}, {"key": "c", "text": "z"}])
    assert only_a[1] == stored[1] and stored[0] != only_a[0] == both[0] == corrected[0]
    assert len({stored[1], both[1], corrected[1]}) == 3


def test_copies_outlive_the_original_the_table_and_the_cache(plain):
    shard = lay(table(ROWS)).folder_states[0].shard("0")
    shutil.rmtree("cache")
    Path("t.jsonl").unlink()
    for method in ("fork", "spawn"):
        context = multiprocessing.get_context(method)
        results = context.SimpleQueue()
        child = context.Process(target=send_first_sample, args=(shard, TRANSFER, results))
        child.start()
        child.join()
        assert child.exitcode == 0 and results.get().metadata()["text"] == "één"
    copies = [copy.deepcopy(shard), pickle.loads(pickle.dumps(shard))]
    assert len({shard, *copies}) == 1
    del shard, child
    gc.collect()
    assert [texts_of_shard(one) for one in copies] == [["één", "old b"]] * 2


def test_ranks_resolve_once_and_again_only_after_a_change(plain, monkeypatch):
    calls = []
    resolve = laying._resolve
    monkeypatch.setattr(laying, "_resolve", lambda *arguments: calls.append(1) or resolve(*arguments))
    table(ROWS)
    with ThreadPoolExecutor(4) as pool:
        assert [texts(one)[0] for one in pool.map(lay, ["t.jsonl"] * 4)] == ["één"] * 4
    assert len(calls) == 1

    (entry,) = Path("cache/wdsproc/rows").glob("[!.]*")
    entry.write_bytes(entry.read_bytes().replace(b"two", b"tw0"))
    assert texts(lay("t.jsonl"))[2] == "two, too"
    assert texts(lay(table([{"key": "d", "text": "x"}, *ROWS]))) == ["één", "old b", "two, too"]
    made_up({"2": {"d": {}}})
    assert texts(lay("t.jsonl"))[3] == "x" and len(calls) == 4


def test_a_cache_that_takes_nothing_is_no_error(plain):
    Path("cache").write_text("This file is in the way, even for root.")
    assert texts(lay(table(ROWS))) == ["één", "old b", "two, too"]
