import json

import pytest

import wdsproc
from devkit.s3 import s3  # noqa: F401
from devkit.shards import audio, tars_of
from tests.support.sources import packed, rejects, write_files

WAV = audio(0.1, format="WAV")


@pytest.fixture
def source(tmp_path):
    table = "file_name,text\n" + "".join(f"{n}.wav,word {n}\n" for n in range(7))
    return write_files(tmp_path / "in", {f"{n}.wav": WAV for n in range(7)} | {"metadata.csv": table})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack(cli, source, out):
    return lambda *flags: cli("pack", source, "-o", out, "--shard-samples", 3, "--json", *flags)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_shards_of_a_chosen_size_make_a_folder_like_any_other(cli, pack, out):
    result = pack()
    assert (result.status, result.json["samples"]["written"]) == (0, 7)
    assert json.loads((out / "sizes.json").read_text()) == {"000000.tar": 3, "000001.tar": 3, "000002.tar": 1}
    assert [name for name in packed(out) if name.endswith(".wav")] == [f"{n}.wav" for n in range(7)]
    assert cli("status", out).status == 0 and cli("check", out, "--strict").status == 0


def test_shards_can_be_limited_in_bytes(cli, source, out):
    assert cli("pack", source, "-o", out, "--shard-bytes", "12kB").status == 0
    assert list(json.loads((out / "sizes.json").read_text()).values()) == [2, 2, 2, 1]
    assert "shard.bytes is 12000" in cli("pack", source, "-o", out, "--shard-bytes", "1MiB").err


def test_a_stopped_run_leaves_whole_shards_and_the_same_command_finishes(cli, pack, source, out, tmp_path):
    (source / "4.wav").unlink()
    with pytest.raises(wdsproc.WdsprocError, match="line 6"):
        wdsproc.pack(source, out, shard_samples=3, run=wdsproc.RunSettings(handler=lambda error: False))
    assert list(tars_of(out)) == ["000000.tar"] and not list(out.rglob("*.tmp"))
    assert cli("status", out, "--json").json["shards"]["left"] == 2
    assert pack().json["run"]["skipped"] == 1
    wdsproc.pack(source, tmp_path / "at-once", shard_samples=3)
    assert tars_of(out) == tars_of(tmp_path / "at-once")


def test_a_rerun_writes_only_the_shards_whose_rows_changed(pack, source, out):
    (source / "1.wav").unlink()
    assert list(rejects(pack())) == ["1"]
    assert pack().json["run"]["shards"] == 0
    write_files(source, {"1.wav": WAV})
    edit(source / "metadata.csv", "word 6", "ward 6")
    result = pack()
    assert (result.json["run"]["shards"], rejects(result)) == (2, {})
    assert packed(out)["6.json"] == {"text": "ward 6"} and packed(out)["1.wav"] == WAV


def test_a_rerun_does_not_lose_samples_that_the_source_has_lost(cli, pack, source, out):
    pack()
    before = tars_of(out)
    edit(source / "metadata.csv", "2.wav,word 2\n", "")
    refused = pack()
    assert (
        refused.status == 2 and "000000.tar: 1 sample (2) would go" in refused.err and tars_of(out) == before
    )
    assert pack("--redo", "all").status == 0
    assert list(tars_of(out)) == ["000000.tar", "000001.tar"] and "2.wav" not in packed(out)
    assert cli("status", out, "--json").json["shards"]["total"] == 2


def test_a_source_that_gains_a_split_is_not_packed_twice(cli, out, tmp_path):
    words = ("pack", write_files(tmp_path / "tree", {"train/a.wav": WAV}), "-o", out)
    cli(*words)
    write_files(tmp_path / "tree", {"test/b.wav": WAV})
    assert cli(*words).status == 0 and list(tars_of(out)) == ["000000.tar", "test/000000.tar"]
    assert cli(*words, "--redo", "all").status == 0
    assert list(tars_of(out)) == ["test/000000.tar", "train/000000.tar"] and not (out / "sizes.json").exists()
    assert cli("status", out, "--json").json["shards"]["total"] == 2


def test_another_source_needs_another_split(cli, pack, source, out, tmp_path):
    other = write_files(tmp_path / "other", {f"{n}.wav": audio(0.1, 5) for n in range(7)})
    pack("--split", "train")
    again = ("pack", other, "-o", out, "--shard-samples", 3, "--split")
    assert f"came from {source}" in cli(*again, "train").err
    assert cli(*again, "dev").status == 0
    assert packed(out / "train")["0.wav"] == WAV
    assert cli("status", out, "--json").json["samples"]["written"] == 14


def test_too_many_rejects_fail_the_shard_but_a_bad_last_row_does_not(cli, pack, source, out, tmp_path):
    (source / "6.wav").unlink()
    assert pack().status == 0
    for n in range(4):
        (source / f"{n}.wav").unlink()
    words = ("pack", source, "-o", tmp_path / "whole", "--json")
    failed = cli(*words)
    assert failed.status == 1 and list(rejects(failed)) == list("01236") and not tars_of(tmp_path / "whole")
    assert cli(*words, "--max-rejected", 0.8).status == 0


def test_a_dry_run_writes_nothing_and_other_files_are_not_overwritten(pack, out):
    assert len(pack("--dry-run").json["run"]["would_write"]) == 3 and not out.exists()
    write_files(out, {"README.md": "mine"})
    assert pack().status == 2 and (out / "README.md").read_text() == "mine"


def test_packing_to_s3(source, out, s3):  # noqa: F811
    assert wdsproc.pack(source, s3 / "packed").complete
    wdsproc.pack(source, out)
    assert s3.tars("packed") == tars_of(out)
    assert json.loads(s3.get("packed/sizes.json")) == {"000000.tar": 7}
