"""`load`, the card, the exports and `pack` agree on what a split is."""

import json

import pytest

import wdsproc
from devkit.shards import audio, tars_of, write_tar
from devkit.toy import TOY
from tests.support.sources import load_dataset, packed, write_files, write_parquet
from tests.support.tokens import make_tokens, numbered
from wdsproc.corpus.splits import is_train, split_of_folders, split_of_shard

WAV = audio(0.05, format="WAV")
SIZES = {"train-other-500/0": 1, "train.clean/0": 2, "extra/0": 4, "dev-other/0": 8, "test.clean/0": 16}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return make_tokens(tmp_path_factory.mktemp("splits"), numbered(SIZES))


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("train-other-500/0", "train-other-500"),
        ("en/dev_other/0", "dev_other"),
        ("Test/0", "test"),
        ("eval.2/more/0", "eval.2"),
        ("train/valid/0", "valid"),
        ("test/train/0", "test"),
        ("training/0", "training"),
        ("testing/0", "testing"),
        ("train_dev/0", "train_dev"),
        ("eval2000/0", "eval2000"),
        ("tr_no_dev/0", "tr_no_dev"),
        ("contest/0", None),
        ("devices/0", None),
        ("test-0", None),
    ],
)
def test_a_split_is_known_by_any_of_its_words(path, split):
    assert split_of_folders(path) == split


@pytest.mark.parametrize(
    ("split", "samples"),
    [("train", 7), ("train-other-500", 1), ("dev-other", 8), ("test.clean", 16), (None, 31)],
)
def test_load_and_export_give_the_same_samples(tokens, tmp_path, split, samples):
    assert len(list(wdsproc.load(tokens, split=split))) == samples
    assert wdsproc.export(tokens, tmp_path, format="npy", split=split)["samples"] == samples


def test_the_card_and_a_parquet_export_hold_nothing_out_as_train(tokens, tmp_path):
    wdsproc.export(tokens, tmp_path / "parquet", format="parquet")
    expected = {"train": 7, "train_other_500": 1, "train.clean": 2, "dev_other": 8, "test.clean": 16}
    assert load_dataset(tokens).num_rows == load_dataset(tmp_path / "parquet").num_rows == expected


def test_an_unknown_split_is_refused_with_those_that_there_are(tokens):
    with pytest.raises(wdsproc.UsageError, match="no split 'dev', only dev-other, test.clean, train"):
        wdsproc.load(tokens, split="dev")


def test_the_card_takes_a_folder_s_name_as_text(tmp_path):
    sizes = {"a[1]/0": 1, "a1/0": 2, "test-*/0": 4, "test-x/0": 8, "b: #c {d}/0": 16}
    rows = load_dataset(make_tokens(tmp_path, numbered(sizes))).num_rows
    assert rows == {"train": 19, "test__": 4, "test_x": 8}


@pytest.mark.parametrize("stray", ["extra/d.wav", "d.wav"])
def test_pack_keeps_splits_apart_and_names_the_rest(cli, tmp_path, stray):
    write_files(tmp_path / "in", dict.fromkeys(["train/a.wav", "validation/b.wav", "test/c.wav", stray], WAV))
    result = cli("pack", tmp_path / "in", "-o", tmp_path / "out", "--json")
    assert list(tars_of(tmp_path / "out")) == [f"{s}/000000.tar" for s in ("test", "train", "validation")]
    (note,) = result.json["run"]["notes"]
    assert result.status == 0 and "not packed" in note and stray in note


@pytest.mark.parametrize(
    ("source", "name"), [("", "metadata.csv"), ("t.csv", "t.csv"), ("", "d/metadata.csv")]
)
def test_one_table_for_several_splits_keeps_them_apart(tmp_path, source, name):
    table = "file_name,text\n@train/a.wav,one\n@test/b.wav,two\n@train/c.wav,three\n"
    files = dict.fromkeys(["train/a.wav", "test/b.wav", "train/c.wav"], WAV)
    write_files(tmp_path / "in", files | {name: table.replace("@", "../" * name.count("/"))})
    wdsproc.pack(tmp_path / "in" / source, tmp_path / "out")
    assert [each["text"] for each in packed(tmp_path / "out/test").values() if each != WAV] == ["two"]
    assert len(packed(tmp_path / "out/train")) == 4


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "all/{}/0000.parquet", "{}.parquet"])
def test_parquet_files_have_the_same_splits(tmp_path, pattern):
    splits = ["dev-other", "test.clean", "train.clean.100"]
    for split in splits:
        write_parquet(
            tmp_path / "in" / pattern.format(split), [{"audio": {"bytes": WAV, "path": f"{split}.wav"}}]
        )
    wdsproc.pack(tmp_path / "in", tmp_path / "out")
    assert list(tars_of(tmp_path / "out")) == [f"{split}/000000.tar" for split in splits]


def test_a_split_that_pack_named_stays_one_through_tokenize_and_repair(tmp_path):
    for split in ("train", "heldout"):
        source = write_files(tmp_path / f"{split} clips", {f"{split}.wav": WAV})
        wdsproc.pack(source, tmp_path / "packed", split=split)
    wdsproc.tokenize(tmp_path / "packed", tmp_path / "tokens", TOY)
    wdsproc.repair(tmp_path / "tokens", tmp_path / "repaired")
    for folder in ("tokens", "repaired"):
        for split in ("train", "heldout"):
            assert [each["__key__"] for each in wdsproc.load(tmp_path / folder, split=split)] == [split]


@pytest.mark.parametrize(("split", "said"), [("train", True), ("dev", False)])
def test_clips_that_seem_held_out_are_not_renamed_to_train_in_silence(tmp_path, split, said):
    clips = ["a.wav", "test/b.wav"]
    write_files(tmp_path, dict.fromkeys(clips, WAV) | {"a.csv": "\n".join(["path", *clips])})
    summary = wdsproc.pack(tmp_path / "a.csv", tmp_path / "out", split=split)
    assert summary.samples["written"] == len(clips)
    assert any("test clips, which will load as train" in note for note in summary.run["notes"]) == said


def test_a_table_s_own_name_gives_its_split(tmp_path):
    write_files(tmp_path, {"a.wav": WAV, "test_1.csv": "path\na.wav"})
    wdsproc.pack(tmp_path / "test_1.csv", tmp_path / "out")
    assert list(tars_of(tmp_path / "out")) == ["test/000000.tar"]


def test_a_split_that_pack_named_stays_held_out_when_its_folder_is_tokenized_alone(tmp_path):
    wdsproc.pack(write_files(tmp_path / "in", {"a.wav": WAV}), tmp_path / "packed", split="unseen")
    wdsproc.tokenize(tmp_path / "packed/unseen", tmp_path / "out", TOY)
    assert keys_by_split(tmp_path / "out") == {"unseen": ["a"]}


@pytest.mark.parametrize(
    ("name", "root", "split"),
    [
        ("test-000000", "/data/", "test"),
        ("librispeech-dev-clean-000012", "/data/", "dev-clean"),
        ("000000", "/data/test/", "test"),
        ("000000", "s3://bucket/librispeech_test_clean/", "librispeech_test_clean"),
        ("train/test-000000", "/data/", "test"),
        ("train-000000", "/data/test/", None),
        ("000000", "/test/data/", None),
        ("000000", "/test_clean_flac_shards/", "test_clean_flac_shards"),
        ("latest-000000", "/data/", None),
    ],
)
def test_a_shard_s_split_is_in_its_name_or_its_folder_s(name, root, split):
    assert split_of_shard(name, root) == split


@pytest.mark.parametrize(
    "name", ["train_dev", "trainDev", "eval2000", "testing", "valid_1", "rt03", "cv_test"]
)
def test_these_are_no_training_data(name):
    assert split_of_folders(f"{name}/a") == name and not is_train(name)


def keys_by_split(folder):
    """Ask `load` for each split that the card names, and check that `datasets` finds as many samples."""
    counts = load_dataset(folder).num_rows
    found = {split: sorted(each["__key__"] for each in wdsproc.load(folder, split=split)) for split in counts}
    assert counts == {split: len(keys) for split, keys in found.items()}
    return found


def shard_of(path, key, seed):
    return write_tar(path, {f"{key}.wav": audio(0.05, seed, format="WAV")}.items())


def test_shards_of_two_splits_in_one_folder_stay_apart(cli, tmp_path):
    shard_of(tmp_path / "in/train-000000.tar", "a", 1)
    shard_of(tmp_path / "in/test-000000.tar", "b", 2)
    wdsproc.tokenize(tmp_path / "in", tmp_path / "out", TOY)
    assert keys_by_split(tmp_path / "out") == {"train": ["a"], "test": ["b"]}
    wdsproc.repair(tmp_path / "out", tmp_path / "repaired")
    assert keys_by_split(tmp_path / "repaired") == {"train": ["a"], "test": ["b"]}
    wdsproc.tokenize(tmp_path / "in", tmp_path / "one", TOY, split="test")
    assert keys_by_split(tmp_path / "one") == {"test": ["b"]}
    with pytest.raises(wdsproc.UsageError, match="no split dev, only test, train"):
        wdsproc.tokenize(tmp_path / "in", tmp_path / "none", TOY, split="dev")


def test_a_folder_of_an_earlier_release_gets_its_splits_from_the_names(tmp_path):
    shard_of(tmp_path / "in/train-000000.tar", "a", 1)
    shard_of(tmp_path / "in/test-000000.tar", "b", 2)
    wdsproc.tokenize(tmp_path / "in", tmp_path / "out", TOY)
    (path,) = tmp_path.glob("out/__wdsproc__/runs/*.json")
    record = json.loads(path.read_text())
    assert [shard.pop("split") for shard in record["shards"]] == ["test", "train"]
    path.write_text(json.dumps(record))
    assert keys_by_split(tmp_path / "out") == {"train": ["a"], "test": ["b"]}


def test_a_held_out_folder_of_shards_stays_held_out(tmp_path):
    shard_of(tmp_path / "data/test/0.tar", "b", 2)
    wdsproc.tokenize(tmp_path / "data/test", tmp_path / "out", TOY)
    assert keys_by_split(tmp_path / "out") == {"test": ["b"]}
    with pytest.raises(wdsproc.UsageError, match="no split 'train', only test"):
        wdsproc.load(tmp_path / "out")


def test_split_names_shards_and_the_name_outlasts_a_rerun_without_it(tmp_path):
    out = tmp_path / "out"
    shard_of(tmp_path / "many/0.tar", "a", 1)
    shard_of(tmp_path / "few/0.tar", "b", 2)
    wdsproc.tokenize(tmp_path / "many", out, TOY, split="train")
    wdsproc.tokenize(tmp_path / "few", out, TOY, split="unseen")
    assert wdsproc.tokenize(tmp_path / "few", out, TOY).run["shards"] == 0
    assert list(tars_of(out)) == ["train/0.tar", "unseen/0.tar"]
    assert keys_by_split(out) == {"train": ["a"], "unseen": ["b"]}
    assert wdsproc.tokenize(tmp_path / "few", out, TOY, split="dev").run["shards"] == 0
    assert keys_by_split(out) == {"train": ["a"], "dev": ["b"]}
