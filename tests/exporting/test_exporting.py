# ruff: noqa: F811 - fixtures are imported by name
import json
from collections import Counter
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
import torch

import wdsproc
from devkit.shards import array, audio, read_tar, speech_members, write_tar
from devkit.toy import TOY
from tests.support.rows import small, small_parts  # noqa: F401
from tests.support.sources import load_dataset, write_codes
from wdsproc.exporting.formats import parquet
from wdsproc.exporting.formats.npy import _take_free_name
from wdsproc.sequences.decoding import CodecRecord

CLIP = audio(0.1)


def tokenize(folder, shards, clip=False):
    for name, members in shards.items():
        write_tar(folder / "in" / name, members)
    run, selection = wdsproc.RunSettings(workers=0), wdsproc.Selection(clip=clip)
    wdsproc.tokenize(
        [str(folder / "in" / name) for name in shards], folder / "tokens", TOY, run=run, selection=selection
    )
    return folder / "tokens"


def pack(folder, dicts):
    (folder / "pt").mkdir()
    for name, tensors in dicts.items():
        torch.save(tensors, folder / "pt" / f"{name}.pt")
    wdsproc.pack(folder / "pt", folder / "tokens", shard_samples=2)
    return folder / "tokens"


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    shards = {"train/0.tar": speech_members(3), "train/1.tar": speech_members(2, 1)}
    return tokenize(tmp_path_factory.mktemp("toy"), shards | {"test/0.tar": speech_members(1, 2)}, clip=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def export(cli, out):
    return lambda source, *flags: cli("export", source, "-o", out, "--json", "--format", *flags)


def test_npy_splits_off_the_semantic_codebook_and_keeps_repeated_keys_apart(export, tokens, out):
    assert export(tokens, "npy", "--split", "train").json["samples"] == 5
    renamed = [json.loads(line) for line in (out / "renamed.jsonl").read_text().splitlines()]
    assert renamed == [{"shard": "train/1", "key": f"s0{n}", "name": f"s0{n}~2"} for n in range(2)]
    for shard, name in (("0", "s01"), ("1", "s01~2")):
        stored = array(read_tar(tokens / f"train/{shard}.tar")["s01.toy.npy"])
        semantic, acoustic = (np.load(out / part / f"{name}.npy") for part in ("semantic", "acoustic"))
        assert semantic.dtype == acoustic.dtype == np.int64
        assert semantic.tolist() == stored[0].tolist() and acoustic.tolist() == stored[1:].tolist()
    assert len(files(out)) == 11 + len(files(out / ".wdsproc-files"))


def test_npy_gives_each_held_out_split_a_folder_in_which_keys_start_afresh(export, tokens, out):
    assert export(tokens, "npy").status == 0
    assert {path.stem for path in out.glob("semantic/*")} == {"s00", "s01", "s02", "s00~2", "s01~2"}
    stored = array(read_tar(tokens / "test/0.tar")["s00.toy.npy"])
    assert np.load(out / "test/semantic/s00.npy").tolist() == stored[0].tolist()


@pytest.mark.parametrize("shard", ["0.tar", "en/0.tar"])
def test_shards_in_no_split_are_exported_only_as_training_data(export, tmp_path, out, shard):
    source = tokenize(tmp_path, {shard: speech_members(1), "1.tar": speech_members(1, 1)})
    refused = export(source, "npy", "--split", "test")
    assert refused.status == 2 and "tokenize or pack them with --split test" in refused.err
    assert not out.exists()
    assert export(source, "npy", "--split", "train").json["splits"] == {"train": 2}


def test_asking_for_a_folder_does_not_merge_the_splits_in_it(export, tmp_path):
    names = ["en/train/0.tar", "en/test/0.tar", "fr/train/0.tar"]
    source = tokenize(tmp_path, {name: speech_members(1, n) for n, name in enumerate(names)})
    assert export(source, "parquet", "--split", "en").json["splits"] == {"train": 1, "test": 1}


def test_npy_keys_stay_inside_the_folder(export, tmp_path, out):
    keys = ["../../up", f"{tmp_path}/absolute", "a", "A", "a.npy/b", "./a"]
    source = tokenize(tmp_path, {"0.tar": {f"{key}.flac": CLIP for key in keys}})
    assert export(source, "npy").status == 0
    written = [path for path in tmp_path.rglob("*.npy") if path.is_file()]
    assert len(written) == 2 * len(keys) and all(path.is_relative_to(out) for path in written)


def test_npy_of_packed_codes(export, tmp_path, out):
    made = write_codes(tmp_path / "pt", {"a": 5})["a"]
    wdsproc.pack(tmp_path / "pt", tmp_path / "tokens")
    export(tmp_path / "tokens", "npy")
    for name, folder in (("acoustic", "acoustic"), ("semantic", "semantic"), ("flame", "flame_codes")):
        assert np.load(out / folder / "a.npy").tolist() == made[f"{name}_codes"].tolist()
    export(tmp_path / "tokens", "npy", "--streams", "flame_codes")
    assert np.load(out / "a.npy").tolist() == made["flame_codes"].tolist()


@pytest.mark.parametrize("least_bytes", [1, 1 << 20])
def test_fairseq_parts_follow_its_formula_and_ids_follow_the_clips(
    export, tmp_path, out, least_bytes, monkeypatch
):
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", least_bytes)
    clips = {f"u.{n}": {"features": torch.randn(n + 1, 3), "units": torch.arange(n + 1)} for n in range(8)}
    source = pack(tmp_path, clips | {"u.3": {"units": torch.arange(2)}, "u.5": "rejected"})
    assert "--streams" in export(source, "fairseq").err
    result = export(source, "fairseq", "--split", "train", "--parts", 4, "--streams", "features")
    assert result.json["splits"] == {"train": 6} and "1 sample of train left out" in result.err
    for rank, names in enumerate((["u.0", "u.1"], ["u.2"], ["u.4"], ["u.6", "u.7"])):
        stem, wanted = f"train_{rank}_4", [clips[name]["features"] for name in names]
        assert (out / f"{stem}.ids").read_text().splitlines() == names
        assert (out / f"{stem}.len").read_text().split() == [str(len(each)) for each in wanted]
        assert np.array_equal(np.load(out / f"{stem}.npy", mmap_mode="r"), torch.cat(wanted).numpy())
    export(source, "fairseq", "--split", "train", "--streams", "units")
    assert (out / "train_0_1.km").read_text().splitlines()[:4] == ["0", "0 1", "0 1 2", "0 1"]
    assert (out / "dict.km.txt").read_text().splitlines() == [f"{unit} 1" for unit in range(8)]


@pytest.mark.parametrize("flags", [(), ("--codebook-first",)])
def test_parquet_loads_with_values_unchanged(export, tokens, out, flags, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 2)
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", 1)
    assert export(tokens, "parquet", *flags).status == 0
    dataset, stored = load_dataset(out), read_tar(tokens / "train/1.tar")
    codes = array(stored["s01.toy.npy"])
    assert dataset.num_rows == {"test": 1, "train": 5} and len(list(out.glob("data/train-*"))) == 2
    assert dataset["train"][4] == {
        "id": "s01",
        "length": codes.shape[1],
        "text": "caption 1",
        "n": 1,
        "toy_tokens": (codes if flags else codes.T).tolist(),
        "clip_tokens": array(stored["s01.clip.npy"]).tolist(),
    }
    features = dataset["train"].features
    assert [features[f"{name}_tokens"].feature.feature.dtype for name in ("toy", "clip")] == [
        "int16",
        "int32",
    ]
    axes = "[codebooks, frames]" if flags else "[frames, codebooks]"
    assert f"| `toy_tokens` | int16 | {axes} |" in (out / "README.md").read_text()


def test_parquet_keeps_json_that_varies_between_parts(export, tmp_path, out, small_parts):
    documents = [
        {"text": "one", "n": 1, "mixed": 1, "id": "a", "length": 2.5, "deep": {"x": 1}, "none": {}},
        {"text": ["two", "2"], "n": 1.5, "mixed": "x", "deep": {"y": [True]}, "late": 2**60, "txt": "j"},
    ]
    shards = {
        f"{key}.tar": {f"{key}.flac": CLIP, f"{key}.json": json.dumps(document).encode(), f"{key}.txt": b"t"}
        for key, document in zip("ab", documents, strict=True)
    }
    export(tokenize(tmp_path, shards), "parquet")
    assert load_dataset(out)["train"].remove_columns("toy_tokens").to_dict() == {
        "id": ["a", "b"],
        "length": [5, 5],
        "text": [["one"], ["two", "2"]],
        "n": [1.0, 1.5],
        "mixed": ["1", '"x"'],
        "json_length": [2.5, None],
        "deep": [{"x": 1, "y": None}, {"x": None, "y": [True]}],
        "none": ["{}", None],
        "late": [None, 2**60],
        "txt": ["t", "j"],
        "member_txt": [None, "t"],
    }


def test_parquet_widens_a_column_rather_than_change_a_value(export, tmp_path, out):
    first = {"codes": torch.tensor([[[1, 2], [3, 4]]]), "voice": torch.tensor([0.5]), "n": torch.tensor(3)}
    result = export(pack(tmp_path, {"a": first, "b": {"codes": torch.tensor([40000])}}), "parquet")
    assert "tokens is int32" in result.err
    assert load_dataset(out)["train"].to_list() == [
        {"id": "a", "length": 2, "tokens": [[1, 3], [2, 4]], "voice": [0.5], "n": 3},
        {"id": "b", "length": 1, "tokens": [[40000]], "voice": None, "n": None},
    ]


@pytest.fixture
def hub(monkeypatch):
    """Whether each repository is private."""
    private = {"me/public": False}
    calls = {
        "whoami": lambda _: {"name": "me"},
        "repo_exists": lambda _, name, repo_type: name in private,
        "repo_info": lambda _, name, repo_type: SimpleNamespace(private=private[name]),
        "create_repo": lambda _, name, **options: private.setdefault(name, options["private"]),
    }
    for name, call in calls.items():
        monkeypatch.setattr(huggingface_hub.HfApi, name, call)
    return private


@pytest.fixture
def uploads(monkeypatch, hub):
    calls = []

    def push(dataset, repository, **options):
        calls.append((repository, options, dataset.num_rows))

    monkeypatch.setattr(datasets.DatasetDict, "push_to_hub", push)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_file", lambda _, **options: calls.append(options))
    return calls


def test_push_hands_the_dataset_and_its_card_to_the_client(export, tokens, out, uploads):
    assert export(tokens, "parquet", "--push", "me/tokens", "--subset", "en", "--private").status == 0
    assert uploads[0] == ("me/tokens", {"config_name": "en", "private": True}, {"test": 1, "train": 5})
    assert (
        uploads[1]["path_in_repo"] == "en/README.md"
        and b"[frames, codebooks]" in uploads[1]["path_or_fileobj"]
    )
    assert sorted(path.name for path in out.iterdir()) == [".wdsproc-files", "README.md", "data"]


def test_private_data_never_goes_to_a_public_repository(export, tokens, out, uploads, hub, monkeypatch):
    for name in ("public", "me/public"):
        result = export(tokens, "parquet", "--push", name, "--private")
        assert result.status == 2 and "me/public is public" in result.err and not out.exists()
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_exists", lambda *_, **__: False)  # made in the meantime
    assert export(tokens, "parquet", "--push", "public", "--private").status == 2 and not uploads
    assert export(tokens, "parquet", "--push", "public").json["pushed"] == uploads[0][0] == "me/public"


@pytest.mark.parametrize(("weights", "pushed"), [("/home/ann/mimi", None), ("kyutai/mimi", "kyutai/mimi")])
def test_a_local_path_to_the_weights_is_not_pushed(
    export, tokens, out, uploads, monkeypatch, weights, pushed
):
    monkeypatch.setattr(CodecRecord, "from_folder", lambda *_: CodecRecord(weights=weights))
    assert export(tokens, "parquet", "--template", "audio", "--push", "rows").status == 0
    (upload,) = (call for call in uploads[1:] if call["path_in_repo"].endswith("template.json"))
    assert json.loads(upload["path_or_fileobj"])["weights"] == pushed
    assert json.loads((out / "template.json").read_text())["weights"] == weights


def test_rows_are_pushed_with_their_tokenizer_and_template(export, tokens, small, uploads, hub):
    flags = ["--template", "tts", "--tokenizer", small, "--push", "rows", "--private"]
    assert export(tokens, "parquet", *flags).json["pushed"] == "me/rows" and hub["me/rows"]
    assert {"data/template.json", "data/tokenizer/tokenizer.json"} <= {
        call["path_in_repo"] for call in uploads[1:]
    }


def test_a_failed_push_keeps_the_export(export, tokens, out, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("401 Unauthorized")

    monkeypatch.setattr(datasets.DatasetDict, "push_to_hub", refuse)
    result = export(tokens, "parquet", "--push", "me/tokens")
    assert result.status == 1 and "401" in result.err and (out / "README.md").exists()


def test_an_incomplete_folder_is_exported_as_such_and_not_pushed(export, tmp_path, out, uploads):
    source = pack(tmp_path, {name: {"codes": torch.arange(3)} for name in "abc"})
    (source / "000001.tar").unlink()
    result = export(source, "parquet", "--push", "me/tokens")
    assert (result.status, result.json["samples"], result.json["missing_shards"]) == (1, 2, ["000001"])
    assert "incomplete" in result.err and "incomplete" in (out / "README.md").read_text() and not uploads
    wdsproc.pack(tmp_path / "pt", source, shard_samples=2)
    before = files(out)
    assert export(source, "parquet").status == 2 and files(out) == before
    assert export(source, "parquet", "--overwrite").status == 0 and files(out) != before
    assert export(source, "parquet").status == 0


@pytest.mark.parametrize("name", ["npy", "fairseq", "parquet"])
def test_a_damaged_token_shard_leaves_nothing_behind(export, tmp_path, out, name):
    source = pack(tmp_path, {name: {"codes": torch.arange(3)} for name in "abcd"})
    data = (source / "000001.tar").read_bytes()
    (source / "000001.tar").write_bytes(data[:1024].ljust(len(data), b"\0"))
    result = export(source, name)
    assert result.status == 1 and "000001.tar" in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pt", "tokens"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("csv",), "one of npy, fairseq, parquet"),
        (("npy", "--parts", 2), "--parts does not apply"),
        (("npy", "--split", "dev"), "only test, train"),
        (("npy", "--streams", "mimi"), "no stream mimi, only toy"),
        (("fairseq",), "has 4 codebooks"),
        (("fairseq", "--split", "../x"), "cannot name a file"),
        (("npy", "--push", "me/tokens"), "--format parquet"),
        (("parquet", "--push", "a/b/c"), "OWNER/NAME"),
    ],
)
def test_a_wrong_call_is_refused(export, tokens, out, flags, cause):
    result = export(tokens, *flags)
    assert result.status == 2 and cause in result.err and not out.exists()


@pytest.mark.parametrize(("odd", "text"), [("NaN", None), ("null", None), ("1984", "1984"), ("true", None)])
def test_one_odd_transcript_changes_no_other(export, tmp_path, out, odd, text):
    members = {}
    for key, value in zip("abc", ['"hello"', odd, '"goodbye"'], strict=True):
        speaker = "NaN" if key == "b" else '"s"'
        members |= {f"{key}.flac": CLIP, f"{key}.json": f'{{"text": {value}, "who": {speaker}}}'.encode()}
    assert export(tokenize(tmp_path, {"0.tar": members}), "parquet").status == 0
    rows = load_dataset(out)["train"][:]
    assert (rows["text"], rows["who"]) == (["hello", text, "goodbye"], ["s", None, "s"])


def test_any_key_takes_one_line_of_the_ids_and_reads_back(export, tmp_path, out):
    names = ["a\nb", '"c"', " d", "e\u2028f", "g#{1}"]
    assert export(pack(tmp_path, dict.fromkeys(names, torch.arange(3))), "fairseq").status == 0
    lines = (out / "train_0_1.ids").read_text().splitlines()
    assert sorted(json.loads(line) if line[0] == '"' else line for line in lines) == sorted(names)


def test_a_repeated_key_finds_its_name_without_going_through_the_earlier_ones():
    class Counted(Counter):
        looks = 0

        def __getitem__(self, name):
            self.looks += 1
            return super().__getitem__(name)

    taken = Counted()
    names = [_take_free_name(key, taken) for key in ["a~3", *["a"] * 999]]
    assert names[:4] == ["a~3", "a", "a~2", "a~4"] and len(set(names)) == 1000 and taken.looks < 5000


@pytest.mark.parametrize("transposed", [False, True])
def test_packed_arrays_are_cropped_and_exported_along_time(export, tmp_path, out, transposed):
    def arrays(frames):
        made = {"features": torch.rand(frames, 768), "codes": torch.randint(9, (4, frames))}
        return {name: each.T for name, each in made.items()} if transposed else made

    tokens = pack(tmp_path, {"a": arrays(20), "b": arrays(30)})
    for sample in wdsproc.load(tokens, crop_frames=10):
        assert all(sample[name].shape == each.shape for name, each in arrays(10).items())
    assert export(tokens, "parquet").status == 0
    row = load_dataset(out)["train"][0]
    assert (row["length"], np.shape(row["features"]), np.shape(row["tokens"])) == (20, (20, 768), (20, 4))


def test_an_axis_that_pack_could_not_tell_is_found_when_reading(tmp_path):
    for split, lengths in {"test": [20], "train": [20, 30]}.items():
        (tmp_path / split).mkdir()
        for frames in lengths:
            torch.save({"features": torch.rand(768, frames)}, tmp_path / split / f"{frames}.pt")
        wdsproc.pack(tmp_path / split, tmp_path / "out", split=split)
    assert [s["features"].shape for s in wdsproc.load(tmp_path / "out", crop_frames=10)] == [(768, 10)] * 2
    with pytest.raises(wdsproc.UsageError, match="has not counted features.npy along time"):
        wdsproc.load(tmp_path / "out", batch_frames=100)
