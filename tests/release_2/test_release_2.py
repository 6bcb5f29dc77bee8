"""What release 0.2.0 stored opens whole, and is guarded. `make.py` says where the folders come from."""

import json
import shutil
import tarfile

import pytest
from torch.utils.data import DataLoader

import wdsproc
from devkit.shards import tars_of, write_tar
from devkit.toy import TOY
from tests.release_1.make import gist, reader
from tests.release_2.make import ARCHIVE, EXPORTS, HOME, READERS, write_rows
from tests.support.reruns import clip, corpus, files_of, held, members, texts
from tests.support.sources import load_dataset, write_files


@pytest.fixture
def old(tmp_path):
    """The folders, with records that name their new place."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.glob("*/__wdsproc__/r*s/**/*.json"):
        path.write_text(path.read_text().replace(str(HOME), str(tmp_path)))
    return tmp_path


def pack(old, source="corpus", out="packed"):
    return wdsproc.pack(old / source, old / out, shard_samples=2).run["shards"]


def tokenize(old):
    return wdsproc.tokenize(old / "packed", old / "tokens", TOY).run["shards"]


def test_the_same_commands_have_nothing_to_do(old, monkeypatch):
    before = tars_of(old)
    assert [pack(old), pack(old, "rows", "packed-rows"), tokenize(old)] == [0, 0, 0]
    # Only the first run has to read the recordings, to find the rows that the earlier release packed.
    monkeypatch.setattr("wdsproc.corpus.reading.content.open", None, raising=False)
    assert [pack(old), pack(old, "rows", "packed-rows")] == [0, 0]
    assert wdsproc.tokenize(old / "in", old / "joined", TOY, metadata=old / "table.txt").run["shards"] == 0
    assert wdsproc.repair(old / "in", old / "repaired").run["shards"] == 0 and tars_of(old) == before


def test_it_resumes_with_the_same_bytes(old):
    before = tars_of(old)
    for folder in ("packed", "tokens"):
        (old / folder / "train/000001.tar").unlink()
        (old / folder / "__wdsproc__/receipts/train/000001.json").unlink()
    assert [pack(old), tokenize(old)] == [1, 1] and tars_of(old) == before


@pytest.mark.parametrize("number", range(len(READERS)))
def test_it_gives_the_same_batches_and_goes_on_from_a_saved_position(old, number):
    read = json.loads((old / "read.json").read_text())
    items = read["items"][number]
    assert [gist(item) for item in reader(old / "tokens", READERS[number])] == items
    data = wdsproc.load(old / "tokens", split=None, **READERS[number])
    data.load_state_dict(read["states"][number])
    assert [gist(item) for item in data] == items[1:] != []


def test_a_position_that_may_have_counted_the_loaders_batches_is_not_resumed_in_silence(old):
    data = wdsproc.load(old / "tokens", split=None)
    data.load_state_dict(json.loads((old / "read.json").read_text())["states"][0])
    with pytest.warns(UserWarning, match="samples will repeat"):
        next(iter(DataLoader(data, batch_size=2, collate_fn=list)))


def test_it_grows_by_new_shards_and_its_card_follows(old):
    before = tars_of(old)
    write_files(old / "corpus", corpus([1, 3, 4, 5, 6, 7], "train/") | corpus([10], "test/"))
    write_rows(old / "rows/a.parquet", [11])
    assert [pack(old), tokenize(old), pack(old, "rows", "packed-rows")] == [2, 2, 1]
    assert before.items() < tars_of(old).items()
    assert held(old / "tokens") == texts([1, *range(3, 11)]) and held(old / "packed-rows") == texts(
        [11, 13, 14, 15]
    )
    assert load_dataset(old / "tokens").num_rows == {"train": 6, "dev": 2, "test": 1}


def test_its_card_is_kept_if_the_user_has_edited_it(old):
    card = old / "tokens/README.md"
    card.write_text(edited := card.read_text().replace("tags:\n", "tags:\n- speech\n"))
    assert tokenize(old) == 0 and card.read_text() == edited


def test_its_samples_and_their_text_are_guarded(old):
    before = tars_of(old / "packed"), tars_of(old / "joined"), tars_of(old / "repaired")
    (old / "corpus/dev/metadata.csv").write_text("file_name\ns8.wav\ns9.wav\n")
    with pytest.raises(wdsproc.UsageError, match=r"2 samples \(dev/s8, dev/s9\) would lose the text"):
        pack(old)
    (old / "corpus/dev").rename(old / "corpus/test")
    with pytest.raises(wdsproc.UsageError, match=r"2 samples \(dev/s8, dev/s9\) would be written again"):
        pack(old)
    write_tar(old / "in/0.tar", members([21, 22]) | {"s22.wav": clip(23)})
    with pytest.raises(wdsproc.UsageError, match=r"1 sample \(s22\) would get another sound"):
        wdsproc.tokenize(old / "in", old / "joined", TOY, metadata=old / "table.txt")
    with pytest.raises(wdsproc.UsageError, match=r"1 sample \(s22\) would get another sound"):
        wdsproc.repair(old / "in", old / "repaired")
    assert (tars_of(old / "packed"), tars_of(old / "joined"), tars_of(old / "repaired")) == before


def test_its_mixed_npy_export_is_refused_until_the_held_out_files_are_moved(old):
    before = files_of(old / "npy")
    with pytest.raises(wdsproc.UsageError, match="would pass for a part of this export"):
        wdsproc.export(old / "tokens", old / "npy", format="npy", where="text == 'text 3'", overwrite=True)
    for split in (None, "train", "dev"):
        with pytest.raises(wdsproc.UsageError, match=r"4 files \(acoustic/dev/s8.npy"):
            wdsproc.export(old / "tokens", old / "npy", format="npy", split=split, overwrite=True)
    assert files_of(old / "npy") == before
    for kind in ("semantic", "acoustic"):
        (old / "npy/dev" / kind).mkdir(parents=True)
        (old / "npy" / kind / "dev").rename(old / "npy/dev" / kind / "dev")
    before = files_of(old / "npy")
    wdsproc.export(old / "tokens", old / "npy", **EXPORTS["npy"])
    assert before.items() < files_of(old / "npy").items()
    wdsproc.export(old / "tokens", old / "npy", format="npy", where="text == 'text 3'", overwrite=True)
    assert [path.name for path in (old / "npy").rglob("*.npy")] == ["s3.npy", "s3.npy"]


def test_its_parquet_export_loads_and_is_made_again_with_the_same_rows(old):
    def loaded():
        shutil.rmtree(old / ".cache", ignore_errors=True)
        return {split: rows.to_dict() for split, rows in load_dataset(old / "parquet").items()}

    before = loaded()
    wdsproc.export(old / "tokens", old / "parquet", overwrite=True, **EXPORTS["parquet"])
    assert loaded() == before and {split: len(rows["id"]) for split, rows in before.items()} == {
        "train": 4,
        "validation": 1,
        "dev": 2,
    }


def test_rows_without_ids_get_new_shards_once_the_old_ones_are_deleted(old):
    for path in [*old.glob("packed-rows/*.tar"), old / "rows/b.parquet"]:
        path.unlink()
    write_rows(old / "rows/c.parquet", [16])
    assert pack(old, "rows", "packed-rows") == 1 and list(tars_of(old / "packed-rows")) == ["000002.tar"]
