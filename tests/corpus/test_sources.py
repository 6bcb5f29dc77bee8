import datetime
import fractions
import json

import datasets
import fsspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from devkit.shards import array, audio
from tests.support.sources import packed, rejects, write_codes, write_files, write_parquet
from wdsproc.samples.fields import safe_key
from wdsproc.tar.keys import split_name

WAV, FLAC = audio(0.05, 1, format="WAV"), audio(0.05, 2)


def clip(data, path=None):
    return {"bytes": data, "path": path}


@pytest.fixture
def pack(cli, tmp_path):
    return lambda source, *flags: cli("pack", source, "-o", tmp_path / "out", "--json", *flags)


def test_a_tree_is_packed_in_order_with_the_text_beside_each_file(pack, tmp_path):
    files = {"s/10.wav": WAV, "s/2.FLAC": FLAC, "s/2.txt": "é".encode("utf-16"), "s/10.json": '{"a":  1}'}
    junk = {"s/._2.FLAC": b"x", "__MACOSX/s/2.flac": b"x", "s/lonely.txt": "x"}
    source = write_files(tmp_path / "in", files | junk | {"e.wav": b"", "j.wav": WAV, "j.json": "{"})
    (source / "s/loop").symlink_to(source)
    (source / "link.wav").symlink_to("nowhere.wav")
    result = pack(source)
    assert list(packed(tmp_path / "out").items()) == [
        ("s/2.flac", FLAC),
        ("s/2.txt", "é".encode()),
        ("s/10.wav", WAV),
        ("s/10.json", {"a": 1}),
    ]
    codes = {each["key"]: each["code"] for each in result.json["rejected"]}
    assert codes == {"e": "empty_audio", "j": "bad_json", "link": "bad_row"}
    assert "s/lonely.txt" in result.err


def test_names_with_dots_and_repeats_get_keys_of_their_own(cli, pack, tmp_path):
    names = ["u_1.5.wav", "u_1.6.wav", "u_1_5.wav", "u_1_5.flac"]
    pack(write_files(tmp_path / "in", dict.fromkeys(names, WAV) | {"u_1.5.json": '{"text": "t"}'}))
    members = packed(tmp_path / "out")
    originals = {name[:-5]: value for name, value in members.items() if name.endswith(".json")}
    assert list(originals.values()) == [
        {"text": "t", "original_key": "u_1.5"},
        {"original_key": "u_1.6"},
        {"original_key": "u_1_5"},
    ]
    assert "u_1_5.flac" in members and "u_1_5" not in originals
    (shard,) = cli("check", tmp_path / "out", "--json").json["shards"]
    assert (shard["status"], shard["samples"]) == ("ok", 4)


@given(st.text("ab_./\\\n\udc80é ", max_size=12))
def test_any_name_gives_a_key_that_readers_split_off_again(name):
    key = safe_key(name)
    assert split_name(f"{key}.wav") == (key, "wav")
    assert not {"", ".", ".."} & set(key.split("/")) and safe_key(key) == key


def test_split_folders_stay_splits(pack, tmp_path):
    table = "file_name,text\na.wav,x\n"
    files = {
        f"{s}/{n}": data for s in ("train", "test") for n, data in (("a.wav", WAV), ("metadata.csv", table))
    }
    source = write_files(tmp_path / "in", files)
    assert "no split dev, only test, train" in pack(source, "--split", "dev").err
    pack(source)
    for split in ("train", "test"):
        assert packed(tmp_path / "out" / split) == {f"{split}/a.wav": WAV, f"{split}/a.json": {"text": "x"}}


def test_parquet_with_two_recordings_an_image_and_other_columns(pack, tmp_path):
    picture, day = b"\x89PNG....", datetime.date(2024, 2, 1)
    rows = [
        {"id": f"r{n}", "enA.audio": clip(WAV, "x.mp3"), "jaA.audio": clip(FLAC), "cover": clip(picture)}
        | {"enA.url": "u", "enA.duration_start": n / 2, "day": day}
        for n in range(70)
    ]
    rows[40]["jaA.audio"] = None
    path = write_parquet(tmp_path / "p.parquet", rows, {"cover": {"_type": "Image"}}, row_group_size=50)
    result = pack(path, "--drop-columns", "*.url", "--shard-samples", 30)
    members = packed(tmp_path / "out")
    assert rejects(result) == {"r40": f"{path}, row 40: its jaA.audio holds no audio"}
    assert [v["enA.duration_start"] for k, v in members.items() if k.endswith("json")] == [
        n / 2 for n in range(70) if n != 40
    ]
    assert dict(list(members.items())[-4:]) == {
        "r69.enA.audio.wav": WAV,
        "r69.jaA.audio.flac": FLAC,
        "r69.cover.png": picture,
        "r69.json": {"id": "r69", "enA.duration_start": 34.5, "day": "2024-02-01"},
    }
    (tmp_path / "out/000001.tar").unlink()  # its rows start in the middle of a row group
    assert pack(path, "--drop-columns", "*.url", "--shard-samples", 30).json["run"]["shards"] == 1
    assert packed(tmp_path / "out") == members


def test_parquet_rows_are_numbered_across_files_and_a_cut_file_is_damage(pack, tmp_path):
    source = write_files(tmp_path / "in", {"beside.flac": FLAC})
    write_parquet(source / "0.parquet", [{"audio": clip(WAV)}, {"audio": clip(None, "beside.flac")}])
    whole = write_parquet(source / "2.parquet", [{"audio": clip(WAV)}]).read_bytes()
    (source / "1.parquet").write_bytes(whole[:-20])
    result = pack(source)
    assert result.status == 3 and "1.parquet: cannot read it as parquet" in result.err
    assert [data for name, data in packed(tmp_path / "out").items() if "json" not in name] == [WAV, FLAC, WAV]
    assert {"0.wav", "1.flac", "2.wav"} == packed(tmp_path / "out").keys()


def test_parquet_without_audio_is_refused(pack, tmp_path):
    result = pack(write_parquet(tmp_path / "p.parquet", [{"text": "x"}]))
    assert result.status == 2 and "no column of recordings" in result.err


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`datasets` resolves `me/speech` in a local folder, whose files are then read by address."""
    configs = []
    for subset, data in (("en", WAV), ("ja", FLAC)):
        for split in ("train", "test"):
            write_parquet(tmp_path / f"hub/{subset}/{split}-0.parquet", [{"audio": clip(data), "s": split}])
        files = [{"split": split, "path": f"{subset}/{split}-*"} for split in ("train", "test")]
        configs.append({"config_name": subset, "data_files": files})
    write_files(tmp_path / "hub", {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"})
    real = datasets.load_dataset_builder

    def builder(name, subset):
        assert name == "me/speech"
        made = real(str(tmp_path / "hub"), subset, cache_dir=str(tmp_path / "cache"))
        made.config.data_files = {s: [f"file://{p}" for p in ps] for s, ps in made.config.data_files.items()}
        return made

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.chdir(tmp_path)


def test_a_hub_dataset_by_name_and_subset(pack, tmp_path, hub):
    refused = pack("me/speech", "--subset", "fr")
    assert refused.status == 2 and "'en', 'ja'" in refused.err
    assert pack("me/speech", "--subset", "ja", "--split", "test").status == 0
    assert packed(tmp_path / "out") == {"0.flac": FLAC, "0.json": {"s": "test"}}
    assert pack("me/speech", "--subset", "ja").json["run"]["skipped"] == 1
    assert packed(tmp_path / "out/train") == {"0.flac": FLAC, "0.json": {"s": "train"}}


def test_a_lost_connection_is_work_left_and_no_damage(pack, tmp_path, hub, monkeypatch):
    def lost(*_):
        raise ConnectionResetError("reset by peer")

    monkeypatch.setattr(fsspec, "url_to_fs", lost)
    result = pack("hf://datasets/me/speech", "--subset", "en")
    assert result.status == 1 and "reset by peer" in result.err and not packed(tmp_path / "out")


def test_a_mistyped_path_is_not_taken_for_a_hub_name(pack, tmp_path, hub):
    for source in ("hub/missing", "data/train.tsv"):
        result = pack(source)
        assert result.status == 2 and f"{source} does not exist" in result.err


def test_codes_become_arrays_and_nothing_else_is_unpickled(pack, tmp_path):
    source = tmp_path / "in"
    made = write_codes(source, {"a": 5})["a"]
    torch.save({"voice": torch.ones(3, dtype=torch.bfloat16), "text": "hi"}, source / "b.pt")
    torch.save({"codes": torch.ones(1), "ratio": fractions.Fraction(1, 2)}, source / "object.pt")
    (source / "cut.pt").write_bytes((source / "a.pt").read_bytes()[:-100])
    found, members = rejects(pack(source)), packed(tmp_path / "out")
    assert found.keys() == {"object", "cut"} and "fractions.Fraction" in found["object"]
    for name, tensor in made.items():
        assert torch.equal(torch.from_numpy(array(members[f"a.{name}.npy"])), tensor)
    assert array(members["b.voice.npy"]).tolist() == [1, 1, 1] and members["b.json"] == {"text": "hi"}
    index = (tmp_path / "out/__wdsproc__/index/000000.jsonl").read_text().splitlines()
    assert [json.loads(line)["frames"] for line in index] == [{f"{name}.npy": 5 for name in made}, {}]
