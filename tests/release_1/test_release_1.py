"""What release 1 stored opens whole. `make.py` says where the folders come from."""

import json
import tarfile
from functools import partial

import pytest

import wdsproc
from devkit.shards import audio, read_tar, tars_of, write_tar
from devkit.toy import TOY
from tests.release_1.make import ARCHIVE, HOME, READERS, gist, hashes, reader
from tests.support.plugins import WIDE

CAPTIONS = ("text", "caption", "sentence", "transcript", "txt")
CAPTION_FLAG = ("--caption-fields", ",".join(CAPTIONS))


@pytest.fixture
def old(tmp_path):
    """The folders, with records that name their new place."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.glob("*/__wdsproc__/r*s/**/*.json"):
        path.write_text(path.read_text().replace(str(HOME), str(tmp_path)))
    return tmp_path


def read(old):
    return json.loads((old / "read.json").read_text())


def test_it_resumes_with_the_same_bytes_once_given_the_flag_that_it_asks_for(old, cli, notices):
    before = tars_of(old / "tokens")
    (old / "tokens/train/1.tar").unlink()
    (old / "tokens/__wdsproc__/receipts/train/1.json").unlink()
    assert cli("status", old / "tokens", "--json").json["shards"]["left"] == 1
    words = "tokenize", old / "in", "-o", old / "tokens", "--codec", TOY, "--json"
    refused = cli(*words)
    assert refused.status == 2 and f"with {' '.join(CAPTION_FLAG)}, or another folder" in refused.err
    result = cli(*words, *CAPTION_FLAG)
    assert (result.status, result.json["run"]["shards"], result.json["run"]["skipped"]) == (0, 1, 3)
    assert tars_of(old / "tokens") == before and not notices()
    assert cli("verify", old / "tokens", "--codec", TOY).status == 0


@pytest.mark.parametrize("number", range(len(READERS)))
def test_it_gives_the_same_batches_and_goes_on_from_a_saved_position(old, number):
    items, data = read(old)["items"][number], reader(old / "tokens", READERS[number])
    assert [gist(item) for item in data] == items
    data = wdsproc.load(old / "tokens", split=None, **READERS[number])
    data.load_state_dict(read(old)["states"][number])
    assert [gist(item) for item in data] == items[1:] != []


def test_a_position_in_other_shards_is_refused(old):
    state = read(old)["states"][0]
    state["settings"]["data"] = "0" * 16
    with pytest.raises(wdsproc.UsageError, match="cannot resume: data"):
        reader(old / "tokens", {}).load_state_dict(state)


def test_it_exports_the_same_files_and_its_held_out_split_is_now_apart(old):
    made = wdsproc.export(old / "tokens", old / "npy", format="npy")
    exported = {name: digest for name, digest in hashes(old / "npy").items() if not name.startswith(".")}
    held_out = [name for name in exported if name.startswith("dev-other/")]
    assert len(held_out) == 4
    assert {name.removeprefix("dev-other/"): digest for name, digest in exported.items()} == read(old)["npy"]
    assert made["splits"] == {"dev-other": 2, "train": 16}
    assert len(wdsproc.load(old / "tokens")) == 16
    assert wdsproc.report(old / "tokens", old / "page.html")["samples"]["written"] == 18


def test_an_index_without_a_hash_is_still_noticed_when_cut(old):
    index = old / "tokens/__wdsproc__/index/train/0.jsonl"
    lines = index.read_bytes().splitlines(True)
    index.write_bytes(b"".join(lines[:-1]) + b" " * len(lines[-1]))
    with pytest.raises(wdsproc.DataError, match="0.jsonl does not fit its receipt"):
        list(wdsproc.load(old / "tokens"))


def test_its_wrapped_codes_are_read_as_they_were_meant(old, cli):
    assert [sample["fixed"].tolist() for sample in wdsproc.load(old / "wide")] == [WIDE] * 3
    words = "tokenize", old / "in/train/1.tar", "-o", old / "wide", "--codec", "tests.support.plugins:Fixed"
    assert cli(*words, *CAPTION_FLAG).status == 0


def test_its_repaired_tokens_load(old):
    assert [gist(sample) for sample in reader(old / "repaired", {})] == read(old)["items"][0]


@pytest.mark.parametrize(("redo", "training"), [("changed", "000000.tar"), ("all", "train/000000.tar")])
def test_its_packed_folder_of_mixed_splits_is_taken_apart_only_when_asked(old, cli, redo, training):
    before, words = tars_of(old / "packed"), ("pack", old / "corpus", "-o", old / "packed", "--json")
    result = cli(*words)
    assert result.status == 2 and "--redo changed" in result.err and tars_of(old / "packed") == before
    assert cli(*words, "--redo", redo).status == 0
    assert tars_of(old / "packed").keys() == {"test/000000.tar", training}
    assert list(read_tar(old / "packed/test/000000.tar")) == ["test/b.wav"]
    tokenizing = "tokenize", old / "packed", "-o", old / "packed-tokens", "--codec", TOY, *CAPTION_FLAG
    assert cli(*tokenizing).status == 2 and cli(*tokenizing, "--redo", "changed").status == 0
    assert [sample["__key__"] for sample in wdsproc.load(old / "packed-tokens")] == ["train/a"]


def test_its_packed_splits_stay_when_a_stray_file_comes(old, cli):
    (old / "corpus/extra/c.wav").rename(old / "splits/c.wav")
    result = cli("pack", old / "splits", "-o", old / "packed-splits", "--json")
    assert (result.status, result.json["run"]["shards"]) == (0, 0) and "c.wav" in result.err


def test_its_tokens_are_guarded_although_its_index_has_no_hash(old):
    shard, tokens = old / "in/train/1.tar", old / "tokens"
    selection = wdsproc.Selection(caption_fields=CAPTIONS)
    tokenize = partial(wdsproc.tokenize, old / "in", tokens, TOY, selection=selection)
    members = read_tar(shard) | {"train/1/s0.json": b'{"text": "corrected"}', "new.wav": audio(1)}
    other_sound = audio(4 / 50, 99, format="WAV")
    assert len(other_sound) == len(members["train/1/s0.wav"])
    write_tar(shard, members | {"train/1/s0.wav": other_sound})
    with pytest.raises(wdsproc.UsageError, match=r"1 sample \(train/1/s0\) would get another sound"):
        tokenize()
    write_tar(shard, members)
    assert tokenize().run["shards"] == 1
    assert "corrected" in [sample["text"] for sample in wdsproc.load(tokens)]
    (old / "in/train/2.tar").rename(old / "in/train/3.tar")
    with pytest.raises(wdsproc.UsageError, match="train/2.tar: 6 samples .* would be written again"):
        tokenize()
    assert tokenize(run=wdsproc.RunSettings(redo="changed")).complete
    assert "train/2.tar" not in tars_of(tokens) and len(wdsproc.load(tokens)) == 17
