"""A sample has one caption, one speaker and one id, whichever command asks."""

import json

import numpy as np
import pytest

import wdsproc
from tests.support.corpora import noise, saved
from tests.support.rows import parquet_rows
from tests.support.tokens import make_tokens
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.samples.captions import make_clip_ids
from wdsproc.samples.fields import safe_key
from wdsproc.samples.ids import find_sample_id
from wdsproc.samples.metadata import SPEAKER_KEYS
from wdsproc.samples.selection import Selection
from wdsproc.sequences.rows import read_transcript

EPISODE = safe_key("Ep. 1")


def as_json(**document):
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("texts", "stream", "wanted"),
    [
        ({"json": as_json(text=["", "second"])}, "en", "second"),
        ({"en.txt": b"yes", "fr.txt": b"oui"}, "fr", "oui"),
        ({"json": as_json(text="both"), "fr.txt": b"oui"}, "fr", "oui"),
        ({"json": as_json(text="both"), "fr.txt": b"oui"}, "en", "both"),
    ],
)
def test_the_reader_and_templates_choose_the_same_caption(tmp_path, texts, stream, wanted):
    members = {"en.flac": saved(noise(0)), "fr.flac": saved(noise(1))} | texts
    tokens = make_tokens(tmp_path, {"0": {f"a.{field}": data for field, data in members.items()}})
    (sample,) = wdsproc.load(tokens, streams=f"{stream}.toy")
    text, _ = read_transcript(StoredSample("a", 0, texts), Selection.caption_fields, stream)
    assert sample["text"] == text == wanted
    assert np.array_equal(sample["clip"], make_clip_ids([wanted])[0][0])


def test_a_condition_measures_that_caption_too(tmp_path):
    members = {"a.flac": saved(noise(0)), "a.json": as_json(text=["", "second"])}
    where = "chars_per_second > 0"
    tokens = make_tokens(tmp_path, {"0": members}, selection=Selection(where=where))
    assert len(wdsproc.load(tokens, where=where)) == 1


def test_a_speaker_is_the_same_under_each_of_its_names(tmp_path):
    members = {"other.flac": saved(noise(9)), "other.json": as_json(speaker=8)}
    for number, (key, value) in enumerate(zip(SPEAKER_KEYS, [7, "7", 7.0, " 7"], strict=True)):
        members[f"{key}.flac"] = saved(noise(number))
        members[f"{key}.json"] = as_json(**{"speaker": "", key: value})
    tokens = make_tokens(tmp_path, {"0": members})
    assert {each["__key__"] for each in wdsproc.load(tokens, where="speaker == '7'")} == set(SPEAKER_KEYS)
    wdsproc.export(tokens, tmp_path / "e", format="parquet", holdout="speaker=0.1")
    assert {row["id"] for row in parquet_rows(tmp_path / "e", "validation")} == set(SPEAKER_KEYS)
    assert wdsproc.report(tokens, tmp_path / "page.html")["hours"]["speaker"].keys() == {"7", "8"}


@pytest.mark.parametrize(
    ("key", "original", "wanted"),
    [
        (EPISODE, "Ep. 1", "Ep. 1"),
        (f"{EPISODE}-00001", "Ep. 1", "Ep. 1-00001"),
        ("greeting", "Ep. 1", "greeting"),
        (safe_key("part 1.5"), "part 1.5", "part 1.5"),
        (safe_key("part 1.5") + "~2", "part 1.5", "part 1.5~2"),
    ],
)
def test_each_piece_has_an_id_of_its_own(key, original, wanted):
    assert find_sample_id(key, {"recording": EPISODE, "start": 0.0, "original_key": original}) == wanted


def test_the_pieces_of_a_renamed_recording_export_under_their_own_ids(tmp_path):
    table = tmp_path / "table.jsonl"
    rows = [{"audio_filepath": f"{EPISODE}.flac", "offset": n, "duration": 0.5} for n in range(2)]
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    members = {f"{EPISODE}.flac": saved(noise(0, 2)), f"{EPISODE}.json": as_json(original_key="Ep. 1")}
    tokens = make_tokens(tmp_path, {"0": members}, metadata=table)
    wdsproc.export(tokens, tmp_path / "e", format="parquet")
    assert len({row["id"] for row in parquet_rows(tmp_path / "e")}) == 2
