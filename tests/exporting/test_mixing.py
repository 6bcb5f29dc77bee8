"""Several folders in one export or reader: their shares, and which folders may be mixed."""

# ruff: noqa: F811 - fixtures are imported by name
import json
from collections import Counter

import numpy as np
import pytest

import wdsproc
from devkit.folders import write_folder
from devkit.toy import TOY
from tests.support.rows import parquet_rows, small, small_parts, spoken  # noqa: F401
from tests.support.tokens import SLOW, clip, make_tokens, numbered, stored


@pytest.fixture
def pair(tmp_path):
    """A folder with `u0` to `u89` and five held-out samples, and one with `u1000` to `u1009`."""
    shards = {f"train/{n}": spoken("mimi", 30, 30 * n) for n in range(3)} | {"test/0": spoken("mimi", 5, 500)}
    large = write_folder(tmp_path / "large", "mimi", shards)
    return [large, write_folder(tmp_path / "little", "mimi", {"train/0": spoken("mimi", 10, 1000)})]


def count_by_folder(names):
    """Return how often each sample of the large and of the little folder comes."""
    large = Counter(name for name in names if int(name[1:]) < 1000)
    return large, Counter(names) - large


def test_without_mix_each_sample_of_each_folder_comes_once(cli, pair, tmp_path):
    assert cli("export", *pair, "-o", tmp_path / "out", "--format", "parquet").status == 0
    rows = parquet_rows(tmp_path / "out")
    assert [row["id"] for row in rows] == [f"u{n}" for n in (*range(90), *range(1000, 1010))]
    # Both folders have a shard `train/0`, and each row has the codes of its own.
    assert rows[90]["mimi_tokens"] == spoken("mimi", 1, 1000)[0][2].T.tolist()
    assert len(parquet_rows(tmp_path / "out", "test")) == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_mix_has_the_shares_that_an_epoch_of_load_has(cli, pair, small_parts, tmp_path, workers):
    flags = ["--format", "parquet", "--mix", "13,7", "--workers", workers, "--json"]
    result = json.loads(cli("export", *pair, "-o", tmp_path / "out", *flags).out)
    names = [row["id"] for row in parquet_rows(tmp_path / "out")]
    large, little = count_by_folder(names)
    assert (large.total(), set(large.values())) == (65, {1})
    assert (little.total(), set(little.values()), len(little)) == (35, {3, 4}, 10)
    read = count_by_folder([sample["__key__"] for sample in wdsproc.load(pair, weights=[13, 7])])
    assert [counts.total() for counts in read] == [65, 35]
    assert [(share["available"], share["given"]) for share in result["mix"]] == [(90, 65), (10, 35)]
    assert result["splits"] == {"train": 100, "test": 5}
    assert all(count_by_folder(names[:50])) and all(count_by_folder(names[50:]))


def test_shares_count_only_the_samples_that_make_a_row(pair, small, tmp_path):
    samples = spoken("mimi", 40, 1000)
    for _, metadata, _ in samples[10:]:
        del metadata["text"]
    folders = [pair[0], write_folder(tmp_path / "untranscribed", "mimi", {"0": samples})]
    result = wdsproc.export(folders, tmp_path / "out", template="tts", tokenizer=small, mix=[1, 1])
    large, little = count_by_folder([row["id"] for row in parquet_rows(tmp_path / "out")])
    assert (large.total(), little.total(), result["left_out"]) == (50, 50, {"no_text": 30})
    listed = [json.loads(line) for line in (tmp_path / "out/left_out.jsonl").read_text().splitlines()]
    assert [(line["shard"], line["key"]) for line in listed] == [
        (f"{folders[1]}/0", f"u{n}") for n in range(1010, 1040)
    ]
    assert len(list((tmp_path / "out/data").glob("train-*"))) == 3  # The laps after the first share a file.


def test_the_shares_of_packed_rows_are_shares_of_the_ids(pair, small, tmp_path):
    long = write_folder(tmp_path / "long", "mimi", {"0": spoken("mimi", 30, 1000, seconds=(3, 4))})
    options = {"template": "tts", "tokenizer": small, "length": 2000, "pack": True, "mix": [1, 1]}
    wdsproc.export([pair[0], long], tmp_path / "out", **options)
    ids = Counter()
    for row in parquet_rows(tmp_path / "out"):
        ids[int(row["id"][0][1:]) < 1000] += sum(row["seq_lengths"])
    assert 0.9 < ids[True] / ids[False] < 1.1


def test_held_out_samples_are_neither_repeated_nor_dropped(pair, tmp_path):
    options = {"format": "parquet", "holdout": "speaker=0.4"}
    wdsproc.export(pair, tmp_path / "plain", **options)
    wdsproc.export(pair, tmp_path / "mixed", mix=[1, 4], **options)
    held_out = parquet_rows(tmp_path / "mixed", "validation")
    assert held_out == parquet_rows(tmp_path / "plain", "validation")
    training_speakers = {row["speaker"] for row in parquet_rows(tmp_path / "mixed")}
    assert not training_speakers & {row["speaker"] for row in held_out}


def test_each_repeat_of_a_sample_has_its_own_npy_file(pair, tmp_path):
    wdsproc.export(pair, tmp_path / "out", format="npy", mix=[1, 1], split="train")
    files = sorted((tmp_path / "out").glob("u1000*.npy"))
    assert [file.stem for file in files] == ["u1000", "u1000~2", "u1000~3", "u1000~4", "u1000~5"]
    assert all(np.array_equal(np.load(file), spoken("mimi", 1, 1000)[0][2]) for file in files)
    assert len(list((tmp_path / "out").glob("*.npy"))) == 100


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--mix", "1"], "one number above 0 for each"),
        (["--mix", "1,0"], "one number above 0 for each"),
        (["--mix", "1:2"], "not a number for each folder"),
        (["--codebooks", "9"], "more than the 8 of mimi"),
        (["--codebooks", "0"], "1 or more"),
        (["--where", "key == 'u1'"], "keeps no sample of"),
    ],
)
def test_a_wrong_mix_is_refused(cli, pair, tmp_path, flags, said):
    result = cli("export", *pair, "-o", tmp_path / "out", "--format", "parquet", *flags)
    assert result.status == 2 and said in result.err and not (tmp_path / "out").exists()


def test_a_folder_that_is_given_twice_is_refused(pair, tmp_path):
    (tmp_path / "link").symlink_to(pair[0])
    with pytest.raises(wdsproc.UsageError, match="given twice"):
        wdsproc.export([pair[0], tmp_path / "link"], tmp_path / "out", format="parquet")


def test_the_rows_of_a_codec_that_is_not_residual_are_never_cut(tmp_path):
    tokens = write_folder(tmp_path / "snac", "snac", {"0": spoken("snac", 2)})
    with pytest.raises(wdsproc.UsageError, match="cannot cut snac"):
        wdsproc.export(tokens, tmp_path / "out", format="parquet", codebooks=3)


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    """A folder with 2 codebooks and no CLIP ids, and one with 4 codebooks, CLIP ids and a second stream."""
    base = tmp_path_factory.mktemp("unlike")
    without_clip = wdsproc.Selection(clip=False)
    few = make_tokens(
        base / "few",
        numbered({"0": 3}, "few/"),
        wdsproc.CodecSettings(TOY, codebooks=2),
        selection=without_clip,
    )
    codecs = [wdsproc.CodecSettings(TOY, codebooks=4), wdsproc.CodecSettings(SLOW)]
    return [few, make_tokens(base / "many", numbered({"0": 4}, "many/"), codecs)]


@pytest.mark.parametrize("order", [1, -1])
def test_folders_mix_if_the_codebooks_and_streams_that_are_used_agree(unlike, tmp_path, order):
    folders = unlike[::order]
    wanted = {key: codes[:2].tolist() for folder in unlike for key, codes in stored(folder).items()}
    options = {"streams": "toy", "codebooks": 2}
    wdsproc.export(folders, tmp_path / "codes", format="parquet", codebook_first=True, **options)
    assert {row["id"]: row["toy_tokens"] for row in parquet_rows(tmp_path / "codes")} == wanted

    (batch,) = wdsproc.load(folders, batch_size=7, **options)
    assert "clip" not in batch
    for key, codes, frames in zip(batch["__key__"], batch["toy"], batch["toy.lengths"], strict=True):
        assert codes[:, :frames].tolist() == wanted[key]

    wdsproc.export(folders, tmp_path / "rows", template="audio", **options)
    template = wdsproc.Template.open(tmp_path / "rows")
    rows = parquet_rows(tmp_path / "rows")
    assert {row["id"]: template.codes(row["input_ids"]).tolist() for row in rows} == wanted
    items = wdsproc.load(folders, template="audio", shuffle=False, **options)
    assert [item["input_ids"].tolist() for item in items] == [row["input_ids"] for row in rows]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("options", "said"), [({}, "--streams"), ({"streams": "toy"}, "--codebooks 2")])
def test_folders_that_disagree_are_refused_with_the_option_that_helps(unlike, tmp_path, order, options, said):
    with pytest.raises(wdsproc.UsageError, match=said):
        wdsproc.export(unlike[::order], tmp_path / "out", format="parquet", **options)
    with pytest.raises(wdsproc.UsageError, match=said):
        wdsproc.load(unlike[::order], **options)


def test_repeated_sound_holds_across_folders(tmp_path):
    first = make_tokens(
        tmp_path / "first", {"train/0": {"a.wav": clip(5), "b.wav": clip(6), "c.wav": clip(7)}}
    )
    shards = {"train/0": {"a2.wav": clip(5), "d.wav": clip(8)}, "test/0": {"b2.wav": clip(6)}}
    folders = [first, make_tokens(tmp_path / "second", shards)]
    # The first folder's result must not be taken from the cache for the mix.
    assert len(wdsproc.load(first, where="not repeated_sound")) == 3
    wdsproc.export(folders, tmp_path / "out", format="parquet", where="not repeated_sound")
    assert [row["id"] for row in parquet_rows(tmp_path / "out")] == ["a", "c", "d"]
    samples = wdsproc.load(folders, where="not repeated_sound")
    assert sorted(sample["__key__"] for sample in samples) == ["a", "c", "d"]
