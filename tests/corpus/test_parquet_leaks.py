"""A recording that a parquet dataset has in training data and in a held-out split stays held out."""

from pathlib import Path

import pyarrow
import pytest

import wdsproc
from devkit.toy import TOY
from tests.support.corpora import noise, saved
from tests.support.sources import packed, write_files, write_parquet
from wdsproc import Selection
from wdsproc.corpus.layouts.parquet import list_rows
from wdsproc.corpus.listing import open_corpus
from wdsproc.corpus.reading.parquet_files import ParquetReader
from wdsproc.corpus.source import CorpusSource

WAVS = [saved(noise(seed), "WAV") for seed in range(12)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(sound, path, **cells):
    return {"audio": {"bytes": WAVS[sound], "path": path}, "text": f"sound {sound}", **cells}


def write_splits(**rows_by_split):
    for split, rows in rows_by_split.items():
        write_parquet(Path(f"data/{split}-00000-of-00001.parquet"), rows)


def listed(split=None):
    """Return the names of the rows that are listed, by split."""
    names = {}
    with open_corpus(CorpusSource("data", "data", split=split)) as listing:
        for shard in listing.initial_shards:
            for utterance in listing.batches[shard].rows.values():
                names.setdefault(utterance.split, []).append(utterance.name)
    return names


@pytest.fixture
def rows_read(monkeypatch):
    """Record the file and the position of each row whose sound is read."""
    reads = []
    read_content = ParquetReader.read_content

    def recording(reader, group, position, known_cells):
        reads.append((Path(reader.url).name.partition("-")[0], position))
        return read_content(reader, group, position, known_cells)

    monkeypatch.setattr(ParquetReader, "read_content", recording)
    return reads


def test_held_out_sound_is_not_loaded_or_exported_as_train():
    write_splits(train=[row(0, "a.wav"), row(1, "b.wav")], test=[row(1, "b.wav"), row(2, "c.wav")])
    summary = wdsproc.tokenize(
        "data", "out", TOY, selection=Selection(clip=False), run=wdsproc.RunSettings(workers=0)
    )
    assert summary.exit_code == 0
    loaded = [sample["__key__"] for sample in wdsproc.load("out", split="train")]
    wdsproc.export("out", "exported", format="parquet")
    exported = [
        text
        for path in Path("exported").rglob("*.parquet")
        if "train" in str(path)
        for text in pyarrow.parquet.read_table(path).column("text").to_pylist()
    ]
    assert (sorted(loaded), exported) == (["0"], ["sound 0"])
    assert any("being in the held-out split test too" in note for note in summary.run["notes"])


@pytest.mark.parametrize("split", [None, "train"])
def test_a_leak_is_left_out_and_the_other_rows_keep_their_numbers(split):
    write_splits(train=[row(0, "a.wav"), row(1, "x/b.wav"), row(2, "c.wav")], test=[row(1, "y/b.wav")])
    held_out = {} if split else {"test": ["0"]}
    assert listed(split) == {"train": ["0", "2"], **held_out}


@pytest.mark.parametrize("split", [None, "train"])
def test_a_leak_between_the_splits_of_a_column(split):
    rows = [row(0, "a.wav", split="train"), row(1, "b.wav", split="train"), row(0, "a.wav", split="dev")]
    write_splits(train=rows)
    assert listed(split) == ({"train": ["1"]} if split else {"": ["1"], "dev": ["0"]})


def test_one_file_under_several_splits_loses_only_its_training_copy():
    write_splits(all=[row(0, "a.wav"), row(1, None)])
    url = "data/all-00000-of-00001.parquet"
    rows = list_rows(CorpusSource("data", "data"), [(split, url) for split in ("train", "test", "all")])
    assert [utterance.split for utterance in rows] == ["test", "test", "all", "all"]


def test_training_data_that_is_all_held_out_is_refused_with_the_reason():
    write_splits(train=[row(0, "a.wav")], test=[row(0, "a.wav")])
    with pytest.raises(wdsproc.UsageError, match="has no rows; .*being in the held-out split test too"):
        listed("train")


def test_cells_that_name_one_file_on_disk():
    write_files(Path("data"), {"a.wav": WAVS[0], "b.wav": WAVS[1]})
    cells = {name: {"audio": {"bytes": None, "path": f"{name}.wav"}} for name in "ab"}
    write_splits(train=[cells["a"], cells["b"]], test=[cells["b"]])
    wdsproc.pack("data", "out")
    assert list(packed("out/train").values()) == [WAVS[0]]
    assert list(packed("out/test").values()) == [WAVS[1]]


def test_an_id_stands_in_for_a_missing_path():
    write_splits(train=[row(0, None, id="a"), row(1, None, id="b")], test=[row(1, None, id="b")])
    assert listed() == {"train": ["a"], "test": ["b"]}


def test_an_arrow_dataset():
    datasets = pytest.importorskip("datasets")
    rows = {"train": [row(0, "a.wav"), row(1, "b.wav")], "test": [row(1, "b.wav")]}
    splits = {name: datasets.Dataset(pyarrow.Table.from_pylist(rows[name])) for name in rows}
    datasets.DatasetDict(splits).save_to_disk("data")
    assert listed() == {"train": ["0"], "test": ["0"]}


def test_different_sounds_under_one_name_all_stay_and_only_those_are_read(rows_read):
    write_splits(train=[row(0, "0.wav"), row(1, "1.wav")], test=[row(2, "0.wav"), row(3, "z.wav")])
    assert listed() == {"train": ["0", "1"], "test": ["0", "1"]}
    assert sorted(rows_read) == [("test", 0), ("train", 0)]


def test_a_name_that_every_row_has_does_not_make_the_listing_read_the_training_data(rows_read):
    test_rows = [row(sound, "audio.wav") for sound in range(2, 12)]
    write_splits(train=[row(0, "audio.wav"), row(1, "audio.wav")], test=test_rows)
    assert listed()["train"] == ["0", "1"]
    assert {split for split, _ in rows_read} == {"test"}


def test_one_recording_with_several_captions_in_training_data_keeps_them_all(rows_read):
    write_splits(train=[row(0, "a.wav"), row(0, "a.wav", text="another")], test=[row(1, "b.wav")])
    assert listed() == {"train": ["0", "1"], "test": ["0"]}
    assert not rows_read


def test_a_split_of_all_rows_takes_nothing_out_of_training_data():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset(pyarrow.Table.from_pylist([row(0, "a.wav")]))
    datasets.DatasetDict(train=dataset, validated=dataset).save_to_disk("data")
    assert listed() == {"train": ["0"], "validated": ["0"]}
