"""What is in the reader's samples and batches, and what it refuses."""

# ruff: noqa: F811 - fixtures are imported
import shutil

import numpy as np
import pytest
import torch
import webdataset as wds

from devkit.toy import TOY
from tests.support.tokens import SLOW, clip, corpus, make_tokens, numbered, stored  # noqa: F401
from wdsproc import CodecSettings, DataError, Selection, UsageError, load
from wdsproc.samples.captions import make_clip_ids


def test_samples_hold_what_is_stored_in_its_order(corpus):
    reader, codes = load(corpus, shuffle=False), stored(corpus, pattern="train/*.tar")
    samples = list(reader)
    assert isinstance(reader, wds.DataPipeline) and len(reader) == len(samples) == 83
    assert [s["__key__"] for s in samples][29:33] == [
        "train/0/s29",
        "train/0/s30",
        "train/1/s0",
        "train/1/s1",
    ]
    for sample in samples:
        assert sample["toy"].dtype == torch.int64
        assert np.array_equal(sample["toy"], codes[sample["__key__"]])
        assert sample["text"] == next(iter(sample["json"]["text"]), "")
        assert np.array_equal(sample["clip"], make_clip_ids([sample["text"]])[0][0])
        assert sample["__url__"] == f"{corpus}/{sample['__key__'].rpartition('/')[0]}.tar"
    assert (reader.frame_rate, reader.codebook_size, reader.codebooks) == (50, 1024, 4)
    assert reader.recipe["streams"]["toy"]["semantic_codebooks"] == 1


def test_splits(corpus):
    assert {s["__key__"] for s in load(corpus, split="valid")} == {f"valid/0/s{n}" for n in range(5)}
    assert len(load(corpus, split=None)) == 88


@pytest.mark.parametrize(
    ("asked", "rows"), [(2, [0, 1]), ([3, 1], [3, 1]), ({"toy": range(1, 4)}, [1, 2, 3])]
)
def test_codebooks(corpus, asked, rows):
    reader, codes = load(corpus, codebooks=asked), stored(corpus)
    assert reader.codebooks == len(rows)
    assert all(np.array_equal(s["toy"], codes[s["__key__"]][rows]) for s in reader)


def test_a_captions_text_and_ids_stay_together(corpus):
    for caption, words in ((1, {"second"}), ("random", {"first", "second"})):
        samples = [s for s in load(corpus, caption=caption) if len(s["json"]["text"]) == 2]
        assert {s["text"].split()[0] for s in samples} == words
        assert all(np.array_equal(s["clip"], make_clip_ids([s["text"]])[0][0]) for s in samples)
    (batch,) = load(corpus, split="valid", caption="all", batch_size=5, shuffle=False)
    assert batch["text"] == [metadata["text"] for metadata in batch["json"]]
    assert batch["clip"].shape == (5, 2, 77) and batch["clip.lengths"].tolist() == [1, 2, 0, 1, 2]


def test_batches_are_padded_masked_and_within_the_budget(corpus):
    codes, batches = stored(corpus), list(load(corpus, batch_frames=120, batch_size=12, pad=-1))
    for batch in batches:
        size, codebooks, frames = batch["toy"].shape
        assert size * frames <= 120 and size <= 12 and codebooks == 4 and batch["clip"].shape == (size, 77)
        for n, key in enumerate(batch["__key__"]):
            assert np.array_equal(batch["toy"][n][:, batch["toy.mask"][n]], codes[key])
            assert batch["toy.lengths"][n] == codes[key].shape[1]
            assert (batch["toy"][n][:, ~batch["toy.mask"][n]] == -1).all()
    assert sum(b["toy.mask"].sum() for b in batches) > 0.85 * sum(b["toy.mask"].numel() for b in batches)
    widths = [batch["toy"].shape[2] for batch in batches]
    assert widths != sorted(widths, reverse=True)


def test_a_sample_above_the_budget_is_a_batch_by_itself(corpus):
    batches = list(load(corpus, batch_frames=20))
    assert {len(b["__key__"]) for b in batches if b["toy"].shape[2] > 20} == {1}
    assert sum(len(b["__key__"]) for b in batches) == 83


def test_a_crop_takes_the_same_time_from_each_stream_and_moves_with_the_epoch(tmp_path):
    out = make_tokens(tmp_path, {"0": {"a.en.wav": clip(200), "a.fr.wav": clip(10)}}, [TOY, SLOW])
    whole, reader, starts = stored(out, "en.toy.npy")["a"], load(out, crop_frames=16, codebooks=2), set()
    for epoch in range(8):
        reader.set_epoch(epoch)
        (sample,) = reader
        (start,) = [n for n in range(185) if np.array_equal(whole[:2, n : n + 16], sample["en.toy"])]
        assert torch.equal(sample["en.slow"], sample["en.toy"][:1, ::4]) and sample["fr.toy"].shape == (2, 10)
        starts.add(start)
    assert len(starts) > 4
    with pytest.raises(UsageError, match="differ in frame_rate"):
        print(reader.frame_rate)
    slow = load(out, streams="en.slow", crop_frames=16, crop="start")
    (sample,) = slow
    assert [name for name in sample if name[2] == "."] == ["en.slow"] and slow.frame_rate == 12.5
    assert np.array_equal(sample["en.slow"], whole[:1, :64:4])


def test_the_budget_counts_cropped_frames(corpus):
    batches = list(load(corpus, crop_frames=2, batch_frames=20))
    assert sorted(len(batch["__key__"]) for batch in batches) == [3] + [10] * 8


def test_other_members_and_long_keys_are_carried(tmp_path):
    key, matrix = "ü" * 60 + "/v1.2/a", np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    members = {f"{key}.wav": clip(5), f"{key}.txt": b"hello\n", f"{key}.cls": b"3", "b.wav": clip(3)}
    np.save(tmp_path / "m.npy", matrix)
    members = {f"{key}.json.npy": (tmp_path / "m.npy").read_bytes(), **members}
    out = make_tokens(tmp_path, {"0": members}, selection=Selection(clip=False))
    first, second = load(out, shuffle=False)
    assert (first["__key__"], first["text"], first["cls"], first["json"]) == (key, "hello", b"3", {})
    assert np.array_equal(first["json.npy"], matrix) and "clip" not in first and second["text"] == ""
    (batch,) = load(out, shuffle=False, batch_size=2)
    assert batch["cls"] == [b"3", None] and batch["json.npy"][1] is None


def test_features_are_time_first(tmp_path, tiny_weights):
    hubert = CodecSettings("hubert", str(tiny_weights("hubert")), layer=1)
    out = make_tokens(tmp_path, {"0": {"a.wav": clip(20), "b.wav": clip(6)}}, hubert)
    (batch,) = load(out, batch_size=2, shuffle=False, crop_frames=8, crop="start", pad=7)
    assert batch["hubert"].shape == (2, 8, 64) and batch["hubert.lengths"].tolist() == [8, 5]
    assert np.array_equal(batch["hubert"][0], stored(out, "hubert.npy")["a"][:8])
    assert not batch["hubert"][1, 5:].any()


def test_codes_from_pack(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for n, frames in enumerate((30, 9)):
        codes = {
            "acoustic_codes": torch.arange(12 * frames).view(12, -1),
            "semantic_codes": torch.arange(frames),
        }
        torch.save(codes, tmp_path / "in" / f"{n}.pt")
    assert cli("pack", tmp_path / "in", "-o", tmp_path / "out").status == 0
    reader = load(tmp_path / "out", batch_frames=40, crop_frames=20, codebooks=3, shuffle=False)
    (batch,) = reader
    assert batch["acoustic_codes"].shape == (2, 3, 20) and batch["semantic_codes.lengths"].tolist() == [20, 9]
    assert torch.equal(batch["acoustic_codes"][:, 0], batch["semantic_codes"])
    assert reader.frame_rate is None
    page = cli("report", tmp_path / "out", "-o", tmp_path / "page.html", "--json")
    assert [each["used"] for each in page.json["codebooks"]["semantic_codes"]] == [30]


def test_folders_with_other_recipes_are_not_mixed(corpus, tmp_path):
    out = make_tokens(tmp_path, numbered({"0": 1}), CodecSettings(TOY, codebooks=2))
    with pytest.raises(UsageError, match=f"codebooks is 4 in {corpus} but 2 in {out}"):
        load([corpus, out])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"split": "test"}, "no split 'test', only train, valid"),
        ({"streams": "mimi"}, "no stream 'mimi', only toy"),
        ({"codebooks": 5}, "toy has 0 to 3"),
        ({"codebooks": []}, "codebooks is empty"),
        ({"codebooks": {"mimi": 1}}, "names 'mimi'"),
        ({"caption": "last"}, "caption must be"),
        ({"crop": 100}, "crop_frames is the length"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"weights": [1, 2]}, "one number above 0 for each"),
        ({"rank": 2, "world_size": 2}, "ranks from 0"),
        ({"rank": 0, "world_size": 84, "batch_size": 1}, "cannot give a batch to 84 ranks"),
        ({"where": lambda metadata: False}, "keeps no sample"),
        ({"where": lambda metadata: metadata["speaker"]}, r"KeyError\('speaker'\) for train/0/s0 in .*0.tar"),
    ],
)
def test_a_wrong_call_names_its_cause(corpus, options, words):
    with pytest.raises(UsageError, match=words):
        load(corpus, **options)


def test_damage_is_never_silent(corpus, tmp_path):
    out = shutil.copytree(corpus, tmp_path / "out")
    tar, index = out / "train/1.tar", out / "__wdsproc__/index/train/2.jsonl"
    data = tar.read_bytes()
    tar.write_bytes(bytes(512) + data[512:])
    with pytest.raises(DataError, match="train/1.tar: its SHA-256"):
        list(load(out))
    tar.write_bytes(data[:5000])
    with pytest.raises(DataError, match="train/1.tar has 5000 bytes"):
        load(out)
    tar.unlink()
    with pytest.warns(UserWarning, match="without 1 unfinished shard, such as train/1"):
        assert len(load(out)) == 76
    index.write_text("".join(index.read_text().splitlines(True)[1:]))
    with pytest.raises(DataError, match="2.jsonl has .* bytes, but its receipt says"):
        load(out)
