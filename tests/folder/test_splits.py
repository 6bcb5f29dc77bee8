"""`load`, the card, the exports and `pack` agree on what a split is."""

import pytest

import wdsproc
from devkit.shards import audio, tars_of
from devkit.toy import TOY
from tests.support.sources import load_dataset, packed, write_files, write_parquet
from tests.support.tokens import make_tokens, numbered
from wdsproc.corpus.splits import split_in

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
        ("training/0", None),
        ("devices/0", None),
        ("test-0", None),
    ],
)
def test_a_split_is_known_by_its_first_word(path, split):
    assert split_in(path) == split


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
        write_parquet(tmp_path / "in" / pattern.format(split), [{"audio": {"bytes": WAV, "path": "a.wav"}}])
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


@pytest.mark.parametrize(
    ("name", "split", "said"), [("test_1.csv", None, True), ("a.csv", "train", True), ("a.csv", "dev", False)]
)
def test_a_table_that_seems_held_out_is_not_packed_as_train_in_silence(tmp_path, name, split, said):
    clips = ["a.wav", "test/b.wav"][: 1 + bool(split)]
    write_files(tmp_path, dict.fromkeys(clips, WAV) | {name: "\n".join(["path", *clips])})
    summary = wdsproc.pack(tmp_path / name, tmp_path / "out", split=split)
    assert summary.samples["written"] == len(clips)
    assert any("test clips, which will load as train" in note for note in summary.run["notes"]) == said


def test_tokenizing_a_held_out_folder_by_itself_says_how_to_keep_its_split(tmp_path, notices):
    wdsproc.pack(write_files(tmp_path / "in", {"a.wav": WAV}), packed := tmp_path / "p", split="heldout")
    wdsproc.tokenize(packed / "heldout", tmp_path / "flat", TOY)
    wdsproc.tokenize(packed / "heldout", tmp_path / "out", TOY, run=wdsproc.RunSettings(root=str(packed)))
    assert len(notices()) == 1 and f"will load as train; --root {packed} keeps heldout" in notices()[0]
    assert len(wdsproc.load(tmp_path / "out", split="heldout")) == 1
