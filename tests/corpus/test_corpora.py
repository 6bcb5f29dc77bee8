"""What is odd or broken in a corpus is packed rightly, or named. tests/test_recipes.py has the sound ones."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import wdsproc
from devkit.shards import tars_of
from devkit.toy import TOY
from tests.support import corpora
from tests.support.corpora import lines, noise, saved
from tests.support.sources import load_dataset, packed, rejects, write_files, write_parquet
from wdsproc.corpus.commands import file_read_by
from wdsproc.corpus.files import _natural_sort_key
from wdsproc.storage.lists import natural_sort_key

WAV = saved(noise(0, 1), "WAV")


@pytest.fixture
def pack(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source, *flags: cli("pack", source, "-o", "out", "--json", "--max-rejected=1", *flags)


def notes(result):
    return "\n".join(result.json["run"]["notes"])


@pytest.mark.parametrize(
    ("command", "read"),
    [
        ("flac -cds 'a b.flac' |", ("a b.flac", None)),
        ("/usr/bin/sox -t wav a.wav -r 16k -b 16 -c 1 -t wav - |", ("a.wav", None)),
        ("sox a.wav -t wav - remix 2 |", ("a.wav", (1,))),
        ("sph2pipe -f wav -p -c 1 a.sph |", ("a.sph", (0,))),
        ("ffmpeg -i a.mp3 -f wav -ar 16000 -ab 16 -ac 1 - |", ("a.mp3", None)),
        ("sox a.wav -t wav - speed 0.9 |", None),
        ("sox a.wav -t wav - trim 1 2 |", None),
        ("sox -r 8000 a.wav -t wav - |", None),
        ("sox a.wav b.wav -t wav - |", None),
        ("flac -cds --skip=9 a.flac |", None),
        ("flac -cds a.flac | sox - -t wav - vol 2 |", None),
        ("cat $HOME/a.wav |", None),
        ("ffmpeg -ss 3 -i a.mp3 -f wav - |", None),
    ],
)
def test_a_command_is_understood_only_if_it_does_no_more_than_read_a_file(command, read):
    assert file_read_by(command) == read


def test_another_command_is_run_only_when_asked(pack):
    write_files(Path(), {"a.wav": WAV, "data/wav.scp": "u touch ran; cat a.wav |\n", "data/text": "u hi\n"})
    assert "pass --run-commands" in rejects(pack("data"))["u"] and not os.path.exists("ran")
    assert not rejects(pack("data", "--run-commands")) and os.path.exists("ran")
    assert packed("out") == {"u.wav": WAV, "u.json": {"text": "hi"}}


def test_each_row_of_a_kaldi_folder_is_packed_or_named(pack):
    segments = "ok r 0 .5\nempty r .5 .5\nlate r .9 1.5\nodd r x 1\nstereo r 0 1 1\nlost q 0 1\nnone m 0 1\n"
    data = {
        "wav.scp": "r a.wav\nidle a.wav\nm gone.wav\n",
        "segments": segments,
        "text": "ok hi\nghost boo\n",
    }
    result = pack(write_files(Path("data"), data | {"a.wav": WAV, "b.wav": WAV, "feats.scp": ""}))
    assert rejects(result).keys() == {"empty", "late", "odd", "stereo", "lost", "none"}
    assert "0.9 to 1.5 s of a recording of 1.000 s" in rejects(result)["late"]
    for name in ("idle (wav.scp, line 2)", "ghost (text, line 2)", "b.wav", "feats.scp"):
        assert name in notes(result)
    assert list(packed("out")) == ["r.wav", "r.json"] and "hold 1 piece" in result.err


def test_the_advice_for_a_recording_that_is_not_found_works(pack):
    write_files(Path(), {"disk/x/y/a.wav": WAV, "data/wav.scp": "u /mnt/old/y/a.wav\n"})
    assert "pass --root" in rejects(pack("data"))["u"]
    assert not rejects(pack("data", "--root", "disk/x")) and packed("out")["u.wav"] == WAV


def test_files_and_rows_of_a_tree_that_are_left_out_are_all_named(pack):
    strays = ["a.lab", "b.spx", "c.m4b", *(f"{n}.txt" for n in range(5))]
    files = dict.fromkeys(strays, "x") | {"1-2-0.wav": WAV, "1-2.trans.txt": "1-2-0 HI\n1-2-1 LOST\n"}
    said = notes(pack(write_files(Path("in"), files)))
    (full,) = Path("out/__wdsproc__/left-out").iterdir()
    named = [json.loads(line) for line in full.read_text().splitlines()]
    assert {each.get("file") for each in named} == {None, *strays} and f"and more (see {full})" in said
    assert "1 row not packed, having no packed sound: 1-2-1 (1-2.trans.txt, line 2)" in said


def test_a_recording_is_stored_once_wherever_its_pieces_are_listed(pack):
    rows = [{"audio_filepath": f"{n % 2}.wav", "offset": n / 10, "duration": 0.1} for n in range(6)]
    pack(write_files(Path(), {"0.wav": WAV, "1.wav": WAV, "m.json": lines(rows)}) / "m.json")
    assert list(packed("out")) == ["0.wav", "0.json", "1.wav", "1.json"]
    assert wdsproc.check("out", strict=True).exit_code == 0


def test_transcripts_that_do_not_line_up_with_their_manifest_are_refused(pack):
    corpora.fairseq()
    Path("manifest/train.wrd").write_text("only one\n")
    result = pack("manifest")
    assert result.status == 2 and "train.wrd has fewer lines" in result.err and not os.path.exists("out")


def test_a_cut_whose_sound_lhotse_would_change_is_rejected(pack):
    cuts, _ = corpora._cuts()
    (cuts + cuts.perturb_speed(1.1)).to_file("cuts.jsonl.gz")
    assert ["changed by Speed" in why for why in rejects(pack("cuts.jsonl.gz")).values()] == [True] * 2


@pytest.mark.parametrize("format", ["zip", "gztar", "tar", "xztar"])
def test_an_archive_gives_the_shards_of_its_folder(pack, format):
    corpora.librispeech("in/LibriSpeech")
    wdsproc.pack("in/LibriSpeech", "plain")
    archive = shutil.make_archive("corpus", format, "in")
    assert [pack(archive).json["run"]["shards"] for _ in "12"] == [2, 0] and tars_of("out") == tars_of(
        "plain"
    )


@pytest.mark.parametrize(("format", "kept"), [("zip", 9000), ("gztar", 9000), ("gztar", -4), ("tar", 1024)])
def test_a_cut_archive_is_refused(pack, format, kept):
    corpora.librispeech("in/LibriSpeech")
    archive = Path(shutil.make_archive("corpus", format, "in"))
    archive.write_bytes(archive.read_bytes()[:kept])
    result = pack(archive)
    assert result.status == 2 and f"cannot unpack {archive}" in result.err and not os.path.exists("out")


def test_an_archive_writes_nothing_outside_its_scratch_folder(pack, tmp_path):
    with tarfile.open("corpus.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(f"{'../' * 12}{tmp_path}/outside.wav"))
    assert pack("corpus.tar").status == 2 and not os.path.exists("outside.wav")


def test_nested_recordings_become_members(pack):
    clip = {"bytes": WAV, "path": None}
    write_parquet(
        Path("a.parquet"), [{"audio": clip, "replies": [clip, clip], "prompt": {"voice": clip, "n": 1}}]
    )
    pack("a.parquet")
    sounds = ["0.wav", "0.replies.0.wav", "0.replies.1.wav", "0.prompt.voice.wav"]
    about = {"replies": ["replies.0.wav", "replies.1.wav"], "prompt": {"voice": "prompt.voice.wav", "n": 1}}
    assert packed("out") == dict.fromkeys(sounds, WAV) | {"0.json": about}


def test_a_list_of_turns_gives_each_its_own_text(pack):
    turns = [{"audio": {"bytes": WAV, "path": None}, "text": text} for text in ("hi", "bye")]
    for _ in range(2):  # the second time over changed rows, of which none is lost
        assert (
            pack(
                write_parquet(
                    Path("a.parquet"), [{"id": "talk", "topic": "t", "sentence": "all", "turns": turns}]
                )
            ).status
            == 0
        )
    assert (
        packed("out")["talk-1.json"] == {"id": "talk", "topic": "t", "text": "bye"}
        and len(packed("out")) == 4
    )


@pytest.mark.parametrize("wave", [noise(0)[:, 0], noise(0)[:, 0] / 32768, noise(0, channels=2).T / 32768])
def test_an_array_beside_its_rate_keeps_every_value(pack, wave):
    pack(write_parquet(Path("a.parquet"), [{"audio": wave.tolist(), "sampling_rate": 8000}]))
    found, rate = soundfile.read(io.BytesIO(packed("out")["0.wav"]), dtype=wave.dtype.name)
    assert rate == 8000 and np.array_equal(found.T, wave)


def test_class_names_survive_pack_and_export(pack):
    label = {"_type": "ClassLabel", "names": ["cat", "dog"]}
    features = {"label": label, "tags": {"_type": "List", "feature": label}}
    rows = [{"audio": {"bytes": WAV, "path": None}, "label": n, "tags": [1, 0]} for n in (1, -1)]
    assert datasets.Features.from_dict(features)["label"].int2str(1) == "dog"
    pack(write_parquet(Path("a.parquet"), rows, features))
    wdsproc.tokenize("out", "tokens", TOY)
    wdsproc.export("tokens", "export", format="parquet")
    found = load_dataset(Path("export").absolute())["train"][:]
    assert (found["label"], found["label_name"], found["tags_name"][0]) == (
        [1, -1],
        ["dog", None],
        ["dog", "cat"],
    )


@given(st.lists(st.text("a/._-é09\udce9\U0001f600", max_size=6), max_size=6))
def test_paths_sort_on_disk_as_they_do_in_memory(paths):
    assert sorted(paths, key=_natural_sort_key) == sorted(paths, key=natural_sort_key)


def pieces():
    return [
        piece
        for name, each in packed("out").items()
        if name.endswith("json")
        for piece in each["wdsproc_pieces"]
    ]


def test_a_missing_file_is_not_taken_for_another_of_its_name(pack):
    scp = "a /old/s1/1.wav\nb /old/s2/1.wav\nc /old/1.wav\n"
    write_files(Path(), {"new/s1/1.wav": WAV, "new/1.wav": WAV, "data/wav.scp": scp})
    assert rejects(pack("data", "--root", "new")).keys() == {"b"}


def test_offset_and_duration_cut_in_any_table(pack):
    pack(write_files(Path(), {"a.wav": WAV, "t.csv": "audio,offset,duration\na.wav,0.25,0.5\n"}) / "t.csv")
    assert [(each["start"], each["end"]) for each in pieces()] == [(0.25, 0.75)]


def test_a_supervision_in_several_cuts_is_packed_once(pack):
    corpora._cuts()[0].filter(lambda cut: cut.duration > 1).cut_into_windows(0.5).to_file("cuts.jsonl")
    assert "being listed before" in notes(pack("cuts.jsonl"))
    assert [each["json"]["text"] for each in pieces()] == ["right", "left"]


def test_kaldi_s_own_ways_to_name_a_channel(pack):
    command = "ffmpeg -threads 1 -i t.wav -ar 16000 -map_channel 0.0.1 -f wav -threads 1 pipe:1 |"
    files = {"wav.scp": f"rA s.wav\nrB s.wav\nf {command}\n", "reco2file_and_channel": "rA s A\nrB s B\n"}
    sounds = {name: saved(noise(n, channels=2), "WAV") for n, name in enumerate(["s.wav", "t.wav"])}
    pack(write_files(Path("data"), files | sounds | {"text": "f hi\n"}))
    assert {each["key"]: each["channel"] for each in pieces()} == {"rA": [0], "rB": [1], "f": [1]}


def test_a_speaker_in_the_third_column_is_not_taken_for_the_text(pack):
    result = pack(write_files(Path("in"), {"wavs/a.wav": WAV, "metadata.csv": "a|Hello there|spk1|\n"}))
    assert packed("out")["a.json"] == {"text": "Hello there", "speaker": "spk1"}
    assert "speaker spk1, text 'Hello there'" in result.err


def test_a_recording_s_own_json_is_no_manifest(pack):
    files = {"test_1.wav": WAV, "test_1.json": '{"audio_filepath": "test_1.wav"}', "x.wav": WAV}
    assert pack(write_files(Path("in"), files)).json["run"]["kind"] == "audio" and len(packed("out")) == 3


def test_a_held_out_folder_that_is_the_source_stays_held_out(pack):
    corpora.librispeech()
    assert not notes(pack("LibriSpeech/dev-other")) and list(tars_of("out")) == ["dev-other/000000.tar"]
    pack(write_files(Path("test"), {"a.wav": WAV}))
    assert list(tars_of("out")) == ["dev-other/000000.tar", "test/000000.tar"]
