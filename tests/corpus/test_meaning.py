"""Each utterance gets its own text, sound and split, once, or else the job stops and says why."""

import json
import tarfile
from pathlib import Path

import pytest

import wdsproc
from devkit.shards import read_tar, write_tar
from devkit.toy import TOY
from tests.support.corpora import lines, noise, saved
from tests.support.sources import packed, write_files, write_parquet, write_zip
from wdsproc import CorpusSettings, Selection, UsageError

pytestmark = pytest.mark.usefixtures("in_tmp_path")
WAVS = [saved(noise(seed), "WAV") for seed in range(6)]
TALK = noise(9, seconds=2, channels=2)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def clips(*names):
    return dict(zip(names, WAVS, strict=False))


def stored(out="out"):
    """Return each sample's JSON and text, with its `split`, its `key` and the `seconds` of its sound."""
    samples = []
    for tar in sorted(Path(out).rglob("*.tar")):
        members = dict(read_tar(tar))
        shard = tar.relative_to(out).with_suffix("")
        for row in map(json.loads, Path(out, "__wdsproc__/index", f"{shard}.jsonl").read_text().splitlines()):
            (clip,) = row["source"].values()
            sample = json.loads(members.get(f"{row['key']}.json", "{}"))
            if f"{row['key']}.txt" in members:
                sample.setdefault("text", members[f"{row['key']}.txt"].decode().strip())
            facts = {"split": shard.parent.name, "key": row["key"], "seconds": clip["samples"] / clip["rate"]}
            samples.append(sample | facts)
    return samples


def tokenized(source, *columns, split=None, metadata=None, **settings):
    """Tokenize the source, and return those columns of its samples."""
    summary = wdsproc.tokenize(
        source,
        "out",
        TOY,
        selection=Selection(clip=False),
        run=wdsproc.RunSettings(workers=0),
        corpus=CorpusSettings(**settings),
        split=split,
        metadata=metadata,
    )
    assert summary.exit_code == 0 and not summary.rejects
    return sorted(tuple(sample.get(name) for name in columns) for sample in stored())


def refusal(source, **settings):
    with pytest.raises(UsageError) as raised:
        wdsproc.pack(source, "out", **settings)
    assert not list(Path().glob("out/**/*.tar"))
    return str(raised.value)


# The text


@pytest.mark.parametrize(
    "rows",
    [
        [("the kettle is on", "0"), ("Quite.", "1"), ("shut the gate", "0")],
        [
            ("the kettle is on", "Mary Ann"),
            ("it is quite late", "Mary Ann"),
            ("shut the gate now", "Mary Ann"),
        ],
    ],
)
@pytest.mark.parametrize("form", ["{0}|{1}", "{1}|{0}", "{1}|EN|{0}"])
def test_a_list_s_text_and_speaker_are_told_apart(rows, form):
    table = "".join(f"{n}.wav|{form.format(*row)}\n" for n, row in enumerate(rows))
    write_files(Path("in"), clips("wavs/0.wav", "wavs/1.wav", "wavs/2.wav") | {"metadata.csv": table})
    assert tokenized("in", "text", "speaker") == sorted(rows)


def test_an_order_in_doubt_is_refused_until_columns_names_it():
    write_files(Path("in"), clips("0.wav", "1.wav") | {"a.list": "0.wav|yes|ann\n1.wav|no|ben\n"})
    assert "--columns" in refusal("in/a.list")
    found = tokenized("in/a.list", "text", "speaker", columns=("audio", "text", "speaker"))
    assert found == [("no", "ben"), ("yes", "ann")]


def test_a_header_that_calls_labels_the_text_is_refused():
    rows = "".join(f"{n}.wav,{n % 2},this is sentence number {n}\n" for n in range(30))
    files = {f"{n}.wav": saved(noise(n, 0.01), "WAV") for n in range(30)}
    write_files(Path("in"), files | {"metadata.csv": "file_name,text,speaker\n" + rows})
    assert "in doubt which is the text" in refusal("in")


def test_a_table_keeps_the_text_and_the_json_beside_each_recording():
    beside = {"a.txt": "beside a", "b.json": '{"text": "beside b", "mood": "calm", "age": 1}'}
    write_files(
        Path("in"), clips("a.wav", "b.wav") | beside | {"metadata.csv": "file_name,age\na.wav,7\nb.wav,8\n"}
    )
    assert tokenized("in", "text", "age", "mood") == [("beside a", "7", None), ("beside b", "8", "calm")]


def test_a_row_s_text_takes_the_place_of_that_in_its_recording_s_json():
    files = {
        "a.json": '{"text": "old", "mood": "calm"}',
        "m.jsonl": lines([{"audio": "a.wav", "sentence": "new"}]),
    }
    write_files(Path("in"), clips("a.wav") | files)
    assert tokenized("in/m.jsonl", "text", "sentence", "mood") == [(None, "new", "calm")]


def test_a_row_s_text_comes_before_a_text_file_s_under_any_name():
    write_files(
        Path("in"), clips("a.wav") | {"a.txt": "old", "metadata.csv": "file_name,transcription\na.wav,new"}
    )
    wdsproc.tokenize("in", "out", TOY)
    assert [sample["text"] for sample in wdsproc.load("out")] == ["new"]


def test_a_piece_keeps_the_texts_that_are_its_own():
    rows = [
        {"audio_filepath": "talk.wav", "offset": 0, "duration": 2, "channel_selector": 0},
        {"audio_filepath": "talk.wav", "offset": 0.5, "duration": 0.5, "text_filepath": "part.txt"},
        {"audio_filepath": "talk.wav", "offset": 1.5, "duration": 0.25},
    ]
    files = {"talk.txt": "all of it", "talk.json": '{"speaker": "ann"}', "part.txt": "a part"}
    write_files(Path("in"), files | {"talk.wav": saved(TALK, "WAV"), "m.jsonl": lines(rows)})
    found = tokenized("in/m.jsonl", "seconds", "text", "speaker")
    assert found == [(0.25, None, "ann"), (0.5, "a part", "ann"), (2.0, "all of it", "ann")]


def test_a_column_of_durations_is_not_taken_for_the_speaker():
    write_files(Path("in"), clips("wavs/a.wav") | {"metadata.csv": "a|hello there you|1.01\n"})
    assert "--columns" in refusal("in")


# The sound


@pytest.mark.parametrize(
    "table",
    [
        "file_name,start,end,text\ntalk.wav,0.0,0.5,early\ntalk.wav,1.5,1.7,late\n",
        "file_name;start;end;text\ntalk.wav;0,0;0,5;early\ntalk.wav;1,5;1,7;late\n",
        "file_name,begin_time,end_time,text\ntalk.wav,00:00.0,00:00.5,early\ntalk.wav,0:01.5,0:01.7,late\n",
        "file_name,start_ms,end_ms,text\ntalk.wav,0,500,early\ntalk.wav,1500,1700,late\n",
        "file_name,Start (s),End (s),text\ntalk.wav,0,0.5,early\ntalk.wav,1.5,1.7,late\n",
        "file_name,start_ms,duration_ms,text\ntalk.wav,0,500,early\ntalk.wav,1500,200,late\n",
        "audio_filepath,offset,end,text\ntalk.wav,0,0.5,early\ntalk.wav,1.5,1.7,late\n",
        "file_name,start,duration,text\ntalk.wav,0,0.5,early\ntalk.wav,1.5,0.2,late\n",
        "ID,duration,wav,start,stop,text\na,0.5,talk.wav,0,8000,early\nb,0.2,talk.wav,24000,27200,late\n",
    ],
)
@pytest.mark.parametrize("as_metadata", [False, True])
def test_times_cut_the_recording(table, as_metadata):
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV"), "rows.csv": table})
    write_tar(Path("0.tar"), [("talk.wav", saved(TALK, "WAV"))])
    source, metadata = ("0.tar", "in/rows.csv") if as_metadata else ("in/rows.csv", None)
    found = tokenized(source, "text", "start", "seconds", metadata=metadata)
    assert found == [("early", 0.0, 0.5), ("late", 1.5, 0.2)]


@pytest.mark.parametrize("as_metadata", [False, True])
def test_a_lone_channel_chooses_it(as_metadata):
    table = "file_name,channel,text\ntalk.wav,0,left\ntalk.wav,1,right\n"
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV"), "rows.csv": table})
    write_tar(Path("0.tar"), [("talk.wav", saved(TALK, "WAV"))])
    source, metadata = ("0.tar", "in/rows.csv") if as_metadata else ("in/rows.csv", None)
    assert tokenized(source, "text", "channel", metadata=metadata) == [("left", 0), ("right", 1)]
    assert len({data for name, data in packed("out").items() if name.endswith("npy")}) == 2


@pytest.mark.parametrize("channel", ["1", "B"])
def test_a_channel_chooses_beside_an_offset(channel):
    table = f"file_name,offset,duration,channel\ntalk.wav,0.5,0.25,{channel}\n"
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV"), "rows.csv": table})
    assert tokenized("in/rows.csv", "seconds", "channel") == [(0.25, 1)]


def test_a_list_s_times_cut_once_columns_names_them():
    write_files(Path("in"), {"wavs/talk.wav": saved(TALK, "WAV"), "metadata.csv": "talk|1.0|1.5|hi there\n"})
    assert tokenized("in", "text", "seconds", columns=("audio", "start", "end", "text")) == [
        ("hi there", 0.5)
    ]


def test_a_part_is_cut_however_many_whole_clips_come_first():
    files = {f"{n}.wav": saved(noise(n, 0.05), "WAV") for n in range(45)}
    table = "file_name,start,end\n" + "".join(f"{name},0,0.05\n" for name in files) + "talk.wav,0,1.5\n"
    write_files(Path("in"), files | {"talk.wav": saved(TALK, "WAV"), "metadata.csv": table})
    assert tokenized("in", "seconds") == [(0.05,)] * 45 + [(1.5,)]


def test_a_row_with_only_one_of_its_times_is_rejected():
    table = "path,start,end\ntalk.wav,0.5,1.0\ntalk.wav,,1.5\ntalk.wav,1.5,\ntalk.wav,1.0,1.25\n"
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV"), "a.csv": table})
    assert wdsproc.pack("in/a.csv", "out", run=wdsproc.RunSettings(max_rejected=1)).rejects == {"bad_row": 2}


def test_a_start_whose_end_is_under_another_name_stops_the_job():
    write_files(
        Path("in"), {"talk.wav": saved(TALK, "WAV"), "a.csv": "path,start,length\ntalk.wav,0.5,0.25\n"}
    )
    assert "start has no end, unless that is in length" in refusal("in/a.csv")


def test_times_in_a_longer_recording_do_not_cut_clips_again():
    table = "file_name,start,end,text\na.wav,10.0,10.2,one\nb.wav,71.5,71.7,two\n"
    write_files(Path("in"), clips("a.wav", "b.wav") | {"metadata.csv": table})
    assert tokenized("in", "text", "seconds") == [("one", 0.2), ("two", 0.2)]


def test_times_under_names_that_we_do_not_know_stop_the_job():
    table = "file_name,t0,t1,text\ntalk.wav,0,0.5,early\ntalk.wav,1.5,1.7,late\n"
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV"), "rows.csv": table})
    assert "name the columns of their times" in refusal("in/rows.csv")
    found = tokenized("in/rows.csv", "text", "seconds", columns=("audio", "start", "end", "text"))
    assert found == [("early", 0.5), ("late", 0.2)]


# Splits, and samples twice


def kaldi_folders(**utterances):
    """Each folder lists the utterances that its letters name."""
    files = clips(*(f"wavs/{name}.wav" for name in "abcd"))
    for folder, names in utterances.items():
        files[f"data/{folder}/wav.scp"] = "".join(f"{name} wavs/{name}.wav\n" for name in names)
        files[f"data/{folder}/text"] = "".join(f"{name} said {name}\n" for name in names)
    write_files(Path(), files)


@pytest.mark.parametrize("held_out", ["train_dev", "eval2000", "dev", "testing"])
def test_what_a_held_out_folder_lists_is_not_in_train(held_out):
    kaldi_folders(train="abc", **{held_out: "c"})
    assert tokenized("data", "key", "split") == [("a", "train"), ("b", "train"), ("c", held_out)]


def test_that_holds_also_where_only_train_is_asked_for():
    kaldi_folders(train="abc", dev="c")
    assert tokenized("data", "key", split="train") == [("a",), ("b",)]


def test_overlapping_training_folders_give_each_utterance_once_and_say_so():
    kaldi_folders(train="abc", train_nodup="ab", train_960="cd")
    assert tokenized("data", "key") == [("a",), ("b",), ("c",), ("d",)]
    assert any(
        "3 rows not packed, being listed before" in note for note in wdsproc.pack("data", "p").run["notes"]
    )


def test_one_sound_in_two_held_out_splits_is_refused():
    kaldi_folders(dev="ab", test="b")
    assert "held-out splits dev and test" in refusal("data")


def test_one_sound_with_two_texts_is_refused():
    kaldi_folders(train="a", train_clean="a")
    Path("data/train_clean/text").write_text("a other words\n")
    assert "'said a' and 'other words'" in refusal("data")


def test_nemo_s_skipme_leaves_a_row_out():
    rows = [
        {"audio_filepath": f"{n}.wav", "text": str(n), "_skipme": skip}
        for n, skip in enumerate([0, 1, "noisy"])
    ]
    write_files(Path("in"), clips("0.wav", "1.wav", "2.wav") | {"manifest.json": lines(rows)})
    assert tokenized("in", "text") == [("0",)]


def test_an_archive_s_name_gives_its_split():
    write_files(Path("clips"), clips("a.wav"))
    with tarfile.open("test.tar.gz", "w:gz") as archive:
        archive.add("clips")
    wdsproc.pack("test.tar.gz", "packed")
    assert list(packed("packed/test")) == ["a.wav"]
    wdsproc.tokenize("test.tar.gz", "out", TOY)
    assert len(wdsproc.load("out", split="test")) == 1


def test_a_zip_from_windows_has_its_splits_and_its_names():
    write_zip(Path("a.zip"), clips("train\\a.wav", "test\\caf\u00e9.wav"))
    data = bytearray(Path("a.zip").read_bytes())
    for mark, flags in ((b"PK\x03\x04", 7), (b"PK\x01\x02", 9)):  # no member says that its name is UTF-8
        data[data.rindex(mark) + flags] &= ~0x08
    Path("a.zip").write_bytes(data)
    assert tokenized("a.zip", "split", "key") == [("test", "test/caf\u00e9"), ("train", "train/a")]


def test_common_voice_s_validated_list_keeps_the_held_out_clips_out_of_train():
    def table(*names):
        return "client_id\tpath\tsentence\n" + "".join(f"c\t{name}.wav\tsaid {name}\n" for name in names)

    files = {"validated.tsv": table("a", "b", "c"), "test.tsv": table("c"), "train.tsv": table("a")}
    write_files(Path("en"), clips("clips/a.wav", "clips/b.wav", "clips/c.wav") | files)
    found = tokenized("en/validated.tsv", "sentence", "split")
    assert {text for text, split in found if split != "test"} == {"said a", "said b"}


def two_rows(form, header=""):
    return header + form.format("a", "train") + form.format("b", "test")


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": two_rows("{1}/{0}.wav|said {0}\n")},
        {"metadata.csv": two_rows("wavs/{0}.wav,said {0},{1}\n", "file_name,text,split\n")},
        {"metadata.csv": "a|said a\nb|said b\n", "test.txt": "b|said b\n"},
        {"train.csv": "wav,wrd\nwavs/a.wav,said a\n", "test.csv": "wav,wrd\nwavs/b.wav,said b\n"},
        {
            "metadata_train.csv": "audio_file|text\nwavs/a.wav|said a\n",
            "metadata_test.csv": "audio_file|text\nwavs/b.wav|said b\n",
        },
        {
            "metadata.csv": two_rows("wavs/{0}.wav,said {0}\n", "file_name,text\n"),
            "test.csv": "file_name,text\nwavs/b.wav,said b\n",
        },
        {
            "train/a.txt": "said a",
            "en/metadata.csv": "file_name,text\n../train/a.wav,said a\n",
            "de/metadata.csv": "file_name,text\n../test/b.wav,said b\n",
        },
    ],
)
@pytest.mark.parametrize("split", [None, "train"])
def test_a_row_is_held_out_by_its_table_its_column_or_its_folder(files, split):
    write_files(Path("in"), clips("wavs/a.wav", "wavs/b.wav", "train/a.wav", "test/b.wav") | files)
    found = tokenized("in", "text", "split", split=split)
    assert found[0] in [("said a", ""), ("said a", "train")]
    assert found[1:] == ([] if split else [("said b", "test")])


@pytest.mark.parametrize(("split", "wanted"), [(None, [("a", ""), ("b", "test")]), ("test", [("b", "test")])])
def test_a_parquet_row_is_held_out_by_its_column(split, wanted):
    rows = [{"id": key, "audio": {"bytes": data, "path": "x.wav"}} for key, data in clips("a", "b").items()]
    write_parquet(Path("all.parquet"), [rows[0] | {"split": "train"}, rows[1] | {"split": "test"}])
    assert tokenized("all.parquet", "key", "split", split=split) == wanted


@pytest.mark.parametrize(
    ("header", "row", "kind"), [("", "{0}|said {0}\n", "txt"), ("path\n", "wavs/{0}.wav\n", "csv")]
)
def test_a_training_table_that_is_given_alone_loses_what_a_held_out_one_beside_it_lists(header, row, kind):
    tables = {
        f"train.{kind}": header + row.format("a") + row.format("b"),
        f"val.{kind}": header + row.format("b"),
    }
    write_files(Path("in"), clips("wavs/a.wav", "wavs/b.wav") | tables | {f"test_notes.{kind}": "no table"})
    assert tokenized(f"in/train.{kind}", "key") in ([("a",)], [("wavs/a",)])


def test_a_list_of_files_holds_them_out():
    write_files(Path("in"), clips("yes/a.wav", "yes/b.wav") | {"testing_list.txt": "yes/b.wav\n"})
    assert tokenized("in", "key", "split") == [("yes/a", ""), ("yes/b", "testing")]


def test_training_data_that_overlaps_a_held_out_utterance_is_left_out():
    def rows(*spans):
        return lines(
            {"audio_filepath": "talk.wav", "offset": a, "duration": b, "text": f"{a}"} for a, b in spans
        )

    manifests = {"train.json": rows((0, 0.55), (0.6, 0.3), (1.5, 0.5)), "test.json": rows((0.5, 0.5))}
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV")} | manifests)
    assert tokenized("in", "split", "start") == [("test", 0.5), ("train", 0.0), ("train", 1.5)]


# Columns to drop


def test_a_dropped_column_stays_under_no_other_name():
    write_files(
        Path("in"),
        clips("wavs/a.wav") | {"metadata.csv": "a|the secret\n", "b.csv": "path,spk\nwavs/a.wav,x"},
    )
    assert "has no column speaker" in refusal("in/b.csv", drop_columns=["speaker"])
    wdsproc.pack("in/metadata.csv", "out", drop_columns=["text"])
    assert list(packed("out")) == ["a.wav"]


def test_dropping_the_duration_changes_no_span():
    row = {"audio_filepath": "talk.wav", "offset": 0.5, "duration": 0.25}
    write_files(Path("in"), {"talk.wav": saved(TALK, "WAV"), "m.jsonl": lines([row])})
    assert tokenized("in/m.jsonl", "seconds", "duration", drop_columns=("duration",)) == [(0.25, None)]


def test_drop_columns_reaches_nested_keys_everywhere():
    row = {"audio": "a.wav", "text": "hi", "meta": {"email": "x@y", "age": 3}, "more": [{"email": "z"}]}
    write_files(Path("in"), clips("a.wav") | {"m.jsonl": lines([row]), "a.json": '{"deep": {"phone": 1}}'})
    found = tokenized("in/m.jsonl", "meta", "more", "deep", drop_columns=("email", "deep.phone"))
    assert found == [({"age": 3}, [{}], {})]


def test_drop_columns_reaches_into_parquet_cells():
    write_parquet(
        Path("a.parquet"), [{"audio": {"bytes": WAVS[0], "path": "a.wav"}, "meta": {"email": "x", "n": 1}}]
    )
    assert "has no column emial" in refusal("a.parquet", drop_columns=["emial"])
    assert tokenized("a.parquet", "meta", drop_columns=("email",)) == [({"n": 1},)]


def test_a_name_to_drop_that_matches_nothing_is_refused():
    write_files(Path("in"), clips("a.wav") | {"a.json": '{"email": "x"}'})
    assert "in has no column emial" in refusal("in", drop_columns=["email", "emial"])


# Ordinary corpora


def test_lists_of_training_and_validation_data():
    lists = {"train_list.txt": "a.wav|the first one|0\n", "val_list.txt": "b.wav|the second one|1\n"}
    write_files(Path("in"), clips("wavs/a.wav", "wavs/b.wav") | lists)
    found = tokenized("in", "text", "speaker", "split")
    assert found == [("the first one", "0", "train"), ("the second one", "1", "val")]


def test_wenet_s_list():
    write_files(
        Path("in"), clips("a.wav") | {"data.list": lines([{"key": "u", "wav": "a.wav", "txt": "hi"}])}
    )
    assert tokenized("in/data.list", "txt") == [("hi",)]


@pytest.mark.parametrize("text", ["{0}/{1}.lab", "{0}/{1}.txt"])
def test_speaker_folders(text):
    texts = {text.format(speaker, 1): f"{speaker} speaks" for speaker in ("anna", "ben")}
    write_files(Path("in"), clips("anna/1.wav", "ben/1.wav") | texts)
    found = tokenized("in", "speaker", "text", speaker_from="folder")
    assert found == [("anna", "anna speaks"), ("ben", "ben speaks")]


def test_vctk_s_parallel_trees():
    sounds = clips("wav48/p225/p225_001_mic1.wav", "wav48/p226/p226_001_mic1.wav")
    write_files(Path("in"), sounds | {"txt/p225/p225_001.txt": "one\n", "txt/p226/p226_001.txt": "two\n"})
    assert tokenized("in", "speaker", "text", speaker_from="folder") == [("p225", "one"), ("p226", "two")]


def test_the_manifests_of_lhotse_prepare():
    from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet

    write_files(Path("in"), {"train.wav": saved(TALK, "WAV"), "dev.wav": saved(TALK[::-1], "WAV")})
    for split in ("train", "dev"):
        recordings = RecordingSet.from_recordings([Recording.from_file(Path(f"in/{split}.wav").resolve())])
        said = SupervisionSegment(f"{split}-1", split, 0.5, 0.25, channel=1, text=f"in {split}", speaker="s")
        recordings.to_file(f"in/talks_recordings_{split}.jsonl.gz")
        SupervisionSet.from_segments([said]).to_file(f"in/talks_supervisions_{split}.jsonl.gz")
    found = tokenized("in", "split", "text", "seconds", "channel")
    assert found == [("dev", "in dev", 0.25, 1), ("train", "in train", 0.25, 1)]


@pytest.mark.parametrize("subset", [None, "XS"])
def test_a_subset_of_gigaspeech_with_the_json_of_all(subset):
    def recording(name, *subsets):
        marks = [f"{{{each}}}" for each in subsets]
        said = {"sid": f"{name}_S0", "begin_time": 0.5, "end_time": 1.0, "text_tn": name, "subsets": marks}
        return {"aid": name, "path": f"audio/{name}.wav", "subsets": marks, "segments": [said]}

    audios = [recording("SMALL", "XL", "XS"), *(recording(f"LARGE{n}", "XL") for n in range(5))]
    files = {"GigaSpeech.json": json.dumps({"dataset": "GigaSpeech", "audios": audios})}
    write_files(Path("in"), files | {"audio/SMALL.wav": saved(TALK, "WAV")})
    assert tokenized("in", "text", "seconds", subset=subset) == [("SMALL", 0.5)]
