"""`--format omnivoice`, read as OmniVoice's trainer reads it (`omnivoice/data/dataset.py` at 468e927)."""

# ruff: noqa: F811 - fixtures are imported by name
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds

import wdsproc
from devkit.folders import write_folder
from devkit.s3 import s3  # noqa: F401
from devkit.seeded import make
from devkit.shapes import SMALL
from devkit.shards import speech_members, write_tar
from tests.support.cluster import site  # noqa: F401
from tests.support.listed import assert_ranks_give_the_same_bytes, left_out
from tests.support.rows import small_parts, spoken  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_parts")
CODES = np.arange(8 * 60, dtype=np.int16).reshape(8, 60)


def make_folder(path, shards, **settings):
    return write_folder(path, "higgs", shards, settings={"peak": 0.9} | settings)


def export(tokens, out, **options):
    return wdsproc.export(tokens, out, format="omnivoice", workers=0, **options)


def read_as_trainer(list_path):
    """Return each sample's label and codes. Labels are found by key, among those of the sample's own tar."""
    samples = []
    for line in Path(list_path).read_text().splitlines():
        tar_path, labels_path, sample_count, seconds = line.split()
        labels = {label["id"]: label for label in map(json.loads, Path(labels_path).read_text().splitlines())}
        stored = list(wds.WebDataset([tar_path], shardshuffle=False).decode())
        assert len(stored) == len(labels) == int(sample_count)
        assert float(seconds) == pytest.approx(sum(label["audio_duration"] for label in labels.values()))
        samples += [(labels[sample["__key__"]], sample["npy"]) for sample in stored]
    return samples


def count_tars(list_path):
    return len(list_path.read_text().splitlines())


def test_each_sample_has_its_own_text_and_codes_from_any_working_folder(tmp_path, monkeypatch):
    shards = {f"train/{n}": spoken("higgs", 35, 35 * n) for n in range(2)} | {"dev/0": spoken("higgs", 3, 99)}
    monkeypatch.chdir(tmp_path)
    result = export(make_folder(tmp_path / "tokens", shards), "out")
    monkeypatch.chdir(tmp_path / "tokens")
    assert result["splits"] == {"train": 70, "dev": 3}
    for split in ("train", "dev"):
        wanted = [sample for name in shards if name.startswith(split) for sample in shards[name]]
        found = read_as_trainer(tmp_path / "out" / split / "data.lst")
        for (label, codes), (key, metadata, stored) in zip(found, wanted, strict=True):
            frames = stored.shape[1]
            assert label == {
                "id": key,
                "text": metadata["text"],
                "audio_duration": frames / 25,
                "num_tokens": frames,
            }
            assert codes.dtype == np.int16 and np.array_equal(codes, stored)
    assert (
        count_tars(tmp_path / "out/train/data.lst") >= 32 and count_tars(tmp_path / "out/dev/data.lst") == 3
    )
    assert any("dev has 3 tars" in note for note in result["notes"])
    assert any("min_sample_tokens" in note for note in result["notes"])

    export(tmp_path / "tokens", tmp_path / "more", parts=64)
    assert count_tars(tmp_path / "more/train/data.lst") >= 64


def test_the_codec_itself_gives_what_the_format_takes_if_it_scales_the_peak(cli, tmp_path):
    weights = make("higgs", tmp_path / "weights", **SMALL["higgs"] | {"target_bandwidths": [1, 2.5]})
    shard = write_tar(tmp_path / "0.tar", speech_members(2, seconds=0.5))
    words = ["tokenize", shard, "--codec", "higgs", "--weights", weights, "--workers", 0]
    assert cli(*words, "-o", tmp_path / "unscaled").status == 0
    with pytest.raises(wdsproc.UsageError, match="--normalize yes"):
        export(tmp_path / "unscaled", tmp_path / "out", codebooks=8)

    assert cli(*words, "-o", tmp_path / "tokens", "--normalize", "yes", "--whole-frames").status == 0
    export(tmp_path / "tokens", tmp_path / "out", codebooks=8)
    stored = {sample["__key__"]: sample["higgs"] for sample in wdsproc.load(tmp_path / "tokens")}
    found = read_as_trainer(tmp_path / "out/train/data.lst")
    assert [label["audio_duration"] for label, _ in found] == [0.5, 0.513]
    for label, codes in found:
        assert len(stored[label["id"]]) == 10 and np.array_equal(codes, stored[label["id"]][:8])


def test_keys_that_webdataset_would_skip_or_merge_keep_their_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", 1 << 20)
    monkeypatch.setattr("wdsproc.exporting.formats.omnivoice.OmniVoice.MIN_FILES", 1)
    keys = {"0": ["v1.2/a", "__meta__/b", "./c", "é" * 120, "same~2", "same"], "1": ["same"], "2": ["same"]}
    shards = {}
    for name in keys:
        shards[name] = [(key, {"text": f"{name} {key}"}, CODES + int(name)) for key in keys[name]]
    export(make_folder(tmp_path / "tokens", shards), tmp_path / "out")
    found = read_as_trainer(tmp_path / "out/train/data.lst")
    assert len(found) == 8 and count_tars(tmp_path / "out/train/data.lst") == 1
    for label, codes in found:
        assert label["text"] == f"{codes[0, 0]} {label.get('original_id', label['id'])}"


def test_a_mix_counts_only_usable_samples_and_its_repeats_are_all_read(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", 1 << 20)
    unusable = [("mute", {}, CODES), ("long", {"text": "Long."}, np.zeros((8, 8190), np.int16))]
    large = make_folder(tmp_path / "large", {"0": spoken("higgs", 127)})
    single = make_folder(tmp_path / "single", {"0": [("one", {"text": "One."}, CODES), *unusable]})
    export([large, single], tmp_path / "out", mix=[1, 1])
    texts = Counter(label["text"] for label, _ in read_as_trainer(tmp_path / "out/train/data.lst"))
    assert texts["One."] == 64 and texts.total() == 128
    assert left_out(tmp_path / "out") == {"mute": "no_text", "long": "too_long_for_trainer"}


def test_labels_have_a_language_code_and_no_field_that_the_trainer_would_misread(tmp_path):
    cases = [
        ({"language": "EN"}, {"language_id": "en"}),
        ({"language": "pt_BR"}, {"language_id": "pt"}),
        ({"language": "Chinese", "language_id": "yue"}, {"language_id": "yue"}),
        ({"language": "English"}, {}),
        ({"language": "eng"}, {}),
        ({"language": "jp"}, {}),
        ({"language": "yue"}, {"language_id": "yue"}),
        ({"language_id": "tlh"}, {"language_id": "tlh"}),
        ({"language": "zh-HK"}, {}),
        ({"instruct": "whisper", "text_pinyin": None, "clean_start_token_idx": 3}, {"instruct": "whisper"}),
    ]
    samples = [(f"u{n}", {"text": "Hi.", "id": 7} | given, CODES) for n, (given, _) in enumerate(cases)]
    result = export(make_folder(tmp_path / "tokens", {"0": samples}), tmp_path / "out")
    for number, (label, _) in enumerate(read_as_trainer(tmp_path / "out/train/data.lst")):
        assert label == dict(
            id=f"u{number}", text="Hi.", audio_duration=2.4, num_tokens=60, **cases[number][1]
        )
    assert any("train without a language" in note for note in result["notes"])
    assert any("does not know the language_id tlh" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("settings", "fields", "out", "advice"),
    [
        ({"peak": None}, {}, "out", "with --normalize yes"),
        ({"codebooks": 4}, {}, "out", "tokenize into a new folder with --codebooks 8"),
        ({"codebooks": 16}, {}, "out", "export with --codebooks 8"),
        ({}, {"language_id": "English"}, "out", "correct it with --metadata"),
        ({}, {}, "my out", "choose another folder"),
        ({}, {}, "out#2", "choose another folder"),
    ],
)
def test_what_the_trainer_would_misread_is_refused(settings, fields, out, advice, tmp_path):
    tokens = make_folder(tmp_path / "tokens", {"0": [("a", {"text": "Hi."} | fields, CODES)]}, **settings)
    with pytest.raises(wdsproc.UsageError, match=advice):
        export(tokens, tmp_path / out)
    assert list(tmp_path.iterdir()) == [tokens]


def test_exporting_again_leaves_no_old_tar_and_stops_at_a_strange_one(tmp_path):
    tokens = make_folder(tmp_path / "tokens", {"0": spoken("higgs", 14)})
    out = tmp_path / "out"
    export(tokens, out)
    export(tokens, out, holdout="speaker=0.4", overwrite=True)
    train = {label["id"] for label, _ in read_as_trainer(out / "train/data.lst")}
    held = {label["id"] for label, _ in read_as_trainer(out / "validation/data.lst")}
    assert held and not train & held and len(train | held) == len(list(out.rglob("*.tar"))) == 14
    (out / "train/audios/shard-000099.tar").touch()
    with pytest.raises(wdsproc.UsageError, match="shard-000099.tar"):
        export(tokens, out, overwrite=True)


def test_ranks_give_the_same_bytes(cli, site, tmp_path):
    tokens = make_folder(tmp_path / "tokens", {str(n): spoken("higgs", 9, 9 * n) for n in range(4)})
    words = ["export", tokens, "--format", "omnivoice", "--holdout", "speaker=0.4"]
    assert_ranks_give_the_same_bytes(cli, site, words)


def test_a_copy_of_an_export_on_s3_is_read_from_its_own_folder(s3, tmp_path, monkeypatch):
    result = export(make_folder(tmp_path / "tokens", {"0": spoken("higgs", 2)}), s3 / "out")
    for key in s3.keys():  # noqa: SIM118
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(s3.get(key))
    monkeypatch.chdir(tmp_path / "out")
    assert [label["id"] for label, _ in read_as_trainer("train/data.lst")] == ["u0", "u1"]
    assert any("relative paths" in note for note in result["notes"])


def test_a_text_that_might_have_a_token_for_each_byte_must_still_fit_a_batch(tmp_path):
    samples = [("fits", {"text": "One."}, CODES), ("doubtful", {"text": "x" * 8190}, CODES)]
    export(make_folder(tmp_path / "tokens", {"0": samples}), tmp_path / "out")
    assert left_out(tmp_path / "out") == {"doubtful": "too_long_for_trainer"}
