"""A folder grows by new shards, and `pack` takes nothing out of it without --redo."""

import json
import os
import shutil

import pytest

import wdsproc
from devkit.shards import audio, read_tar, receipt, tars_of
from tests.support.reruns import clip, corpus, files_of, held, losses_in, texts, tokenize
from tests.support.sources import packed, write_files, write_parquet


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "in", corpus([3, 4, 5, 6, 7]))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack(cli, source, out):
    return lambda *flags: cli("pack", source, "-o", out, "--shard-samples", 2, "--json", *flags)


def refused(pack, out):
    before = files_of(out)
    results = [pack("--dry-run"), pack()]
    assert [result.status for result in results] == [2, 2] and files_of(out) == before
    assert losses_in(results[0]) == losses_in(results[1]) != [] and "--redo changed" in results[1].err
    return results[1].err


def set_table(source, numbers):
    write_files(source, {"metadata.csv": corpus(numbers)["metadata.csv"]})


def parquet(path, numbers):
    return write_parquet(
        path, [{"audio": {"bytes": n and clip(n), "path": None}, "text": f"text {n}"} for n in numbers]
    )


def test_early_files_go_into_new_shards_and_only_those_are_encoded(pack, source, out, tmp_path):
    pack(), tokenize(out, tmp_path / "tokens")
    before = {name: receipt(out, name[:-4]) for name in tars_of(out)}
    for first, shards in ((2, 4), (1, 5)):
        write_files(source, {f"s{first}.wav": clip(first)})
        set_table(source, range(first, 8))
        assert pack().json["run"]["shards"] == 1 and len(tars_of(out)) == shards
        assert tokenize(out, tmp_path / "tokens").run["shards"] == 1
    assert all(receipt(out, name[:-4]) == each for name, each in before.items())
    assert held(out) == held(tmp_path / "tokens") == texts(range(1, 8))


def test_after_growing_a_rerun_with_nothing_to_do_reads_no_recording(pack, source, out, monkeypatch):
    pack()
    write_files(source, corpus(range(1, 8)))  # which also gives the old files new times
    assert pack().json["run"]["shards"] == 1
    monkeypatch.setattr("wdsproc.corpus.reading.content.open", None, raising=False)
    assert pack().json["run"]["shards"] == 0


def test_a_corpus_that_was_moved_or_reordered_changes_no_shard(cli, pack, source, out, tmp_path):
    pack()
    set_table(source, [7, 3, 6, 5, 4])
    assert pack().json["run"]["shards"] == 0
    moved = shutil.copytree(source, tmp_path / "moved", copy_function=shutil.copy)
    assert cli("pack", moved, "-o", out, "--shard-samples", 2, "--json").json["run"]["shards"] == 0


def test_a_renamed_file_keeps_its_shard(tmp_path, out):
    source = write_files(tmp_path / "in", {f"{name}.wav": clip(n) for n, name in enumerate("abc", 1)})
    wdsproc.pack(source, out, shard_samples=1)
    (source / "a.wav").rename(source / "z.wav"), (source / "c.wav").rename(source / "a.wav")
    assert wdsproc.pack(source, out, shard_samples=1).run["shards"] == 2
    assert packed(out) == {"z.wav": clip(1), "b.wav": clip(2), "a.wav": clip(3)}


def test_a_name_that_comes_again_early_leaves_the_first_its_key(tmp_path, out):
    source = write_files(tmp_path / "in", {"a.wav": clip(1)})
    wdsproc.pack(source, out)
    write_files(source, {"a.flac": audio()})
    assert (
        wdsproc.pack(source, out).run["shards"] == 1 and list(read_tar(out / "000001.tar"))[0] == "a~2.flac"
    )


def test_rows_without_ids_keep_their_numbers_when_a_file_comes_before_them(tmp_path, out):
    parquet(tmp_path / "in/b.parquet", [3, 4])
    wdsproc.pack(tmp_path / "in", out)
    parquet(tmp_path / "in/a.parquet", [1, 2]), parquet(tmp_path / "in/c.parquet", [5])
    assert [wdsproc.pack(tmp_path / "in", out).run["shards"] for _ in range(2)] == [1, 0]
    found = {name: data for name, data in packed(out).items() if name.endswith(".wav")}
    assert found == {f"{key}.wav": clip(n) for key, n in enumerate([3, 4, 1, 2, 5])}


def test_the_next_parquet_file_does_not_replace_the_first(cli, tmp_path, out):
    wdsproc.pack(parquet(tmp_path / "part.parquet", [1, 2]), out)
    parquet(tmp_path / "part.parquet", [3, 4, 5])
    message = refused(lambda *flags: cli("pack", tmp_path / "part.parquet", "-o", out, "--json", *flags), out)
    assert "2 samples (0, 1) would get another sound" in message


def test_parquet_files_can_be_packed_in_turn_if_their_shards_are_deleted_too(tmp_path, out):
    for numbers in ([1, None, 2], [3, 4, 5], [6]):
        assert wdsproc.pack(parquet(tmp_path / "part.parquet", numbers), out).exit_code == 0
        assert tokenize(out, tmp_path / "tokens").run["shards"] == 1
        next(out.glob("*.tar")).unlink()
    assert held(tmp_path / "tokens") == texts(range(1, 7))
    assert len({sample["__key__"] for sample in wdsproc.load(tmp_path / "tokens")}) == 6
    assert "not counted: 2 shards deleted with their files" in wdsproc.status(out).notes[0]


def test_the_rest_of_a_deleted_shard_moves_to_a_new_one_and_no_token_is_lost(pack, source, out, tmp_path):
    pack(), tokenize(out, tmp_path / "tokens")
    (out / "000000.tar").unlink(), (source / "s3.wav").unlink()
    assert [pack().json["run"]["shards"] for _ in range(2)] == [1, 0] and wdsproc.status(out).complete
    assert list(read_tar(out / "000003.tar")) == ["s4.wav", "s4.json"]
    with pytest.raises(wdsproc.UsageError, match=r"000000.tar: 1 sample \(s4\) would be written again"):
        tokenize(out, tmp_path / "tokens")
    assert tokenize(out, tmp_path / "tokens", redo="changed").complete
    assert held(tmp_path / "tokens") == texts(range(3, 8))


def test_without_its_table_a_corpus_would_lose_its_text(pack, source, out):
    pack()
    (source / "metadata.csv").unlink()
    assert "000000.tar: 2 samples (s3, s4) would lose the text" in refused(pack, out)
    assert pack("--redo", "changed").status == 0 and held(out) == [(n, "") for n in range(3, 8)]


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 0), os.unlink], ids=["emptied", "deleted"])
def test_recordings_that_are_emptied_or_deleted_stay_packed(pack, source, out, harm):
    pack()
    for path in source.glob("*.wav"):
        harm(path)
    assert "000002.tar: 1 sample (s7) would go" in refused(pack, out)
    assert pack("--redo", "changed").status == 1 and held(out) == texts(range(3, 8))


def test_consent_changes_just_the_shards_concerned(pack, source, out):
    pack()
    first = receipt(out, "000001")
    set_table(source, [3, 5, 6])
    message = refused(pack, out)
    assert "000000.tar: 1 sample (s4) would go" in message and "000002.tar: 1 sample (s7) would go" in message
    assert len(pack("--redo", "changed", "--dry-run").json["run"]["would_lose"]) == 2
    assert pack("--redo", "changed").json["run"]["shards"] == 1 and receipt(out, "000001") == first
    assert held(out) == texts([3, 5, 6]) and wdsproc.status(out).shards["total"] == 2


@pytest.mark.parametrize("redo", [None, "changed", "all"])
@pytest.mark.parametrize("gone", ["train", "test"])
def test_a_split_that_the_source_no_longer_has_stays(tmp_path, out, gone, redo):
    source = write_files(tmp_path / "in", corpus([1], "train/") | corpus([2], "test/"))
    wdsproc.pack(source, out)
    shutil.rmtree(source / gone)
    assert wdsproc.pack(source, out, run=wdsproc.RunSettings(redo=redo)).exit_code == 0
    assert held(out) == texts([1, 2]) and wdsproc.status(out).complete


@pytest.mark.parametrize(
    "others", [{}, {"train/b.wav": clip(2)}], ids=["the last of its split", "among others"]
)
def test_a_file_that_moves_to_another_split_is_never_in_both(cli, tmp_path, out, others):
    source = write_files(tmp_path / "in", {"train/a.wav": clip(1), "test/c.wav": clip(3)} | others)
    wdsproc.pack(source, out)
    (source / "train/a.wav").rename(source / "test/z.wav")

    def pack(*flags):
        return cli("pack", source, "-o", out, "--json", *flags)

    assert "train/000000.tar: 1 sample (train/a)" in refused(pack, out)
    assert pack("--redo", "changed").status == 0
    assert held(out / "test") == [(1, ""), (3, "")] and len(held(out / "train")) == len(others)


def kaldi(folder, recording, segments, text=True):
    files = {"wav.scp": f"r {recording}\n", "segments": "".join(f"{u} r {a} {b}\n" for u, a, b in segments)}
    return write_files(
        folder, files | ({"text": "".join(f"{u} words\n" for u, *_ in segments)} if text else {})
    )


def test_the_pieces_of_a_recording_are_samples(cli, tmp_path, out):
    def pack(*flags):
        return cli("pack", tmp_path / "data", "-o", out, "--json", *flags)

    recording = write_files(tmp_path, {"r.wav": audio(1, format="WAV")}) / "r.wav"
    first, second, third = ("u1", 0, 0.2), ("u2", 0.3, 0.5), ("u3", 0.6, 0.9)
    for segments in ([first], [first, second]):
        kaldi(tmp_path / "data/train", recording, segments), kaldi(tmp_path / "data/test", recording, [third])
        assert pack().status == 0
    kaldi(tmp_path / "data/train", recording, [first])
    assert "1 sample (u2) would go" in refused(pack, out)
    kaldi(tmp_path / "data/train", recording, [first, second])
    (tmp_path / "data/train/text").unlink()
    assert "2 samples (u1, u2) would lose the text" in refused(pack, out)
    shutil.rmtree(tmp_path / "data/train")
    kaldi(tmp_path / "data/test", recording, [second, third])
    assert "train/000000.tar: 1 sample (u2) would be written again" in refused(pack, out)
    assert pack("--redo", "changed").status == 0
    listed = json.loads(read_tar(out / "train/000000.tar")["r.json"])["wdsproc_pieces"]
    assert [piece["key"] for piece in listed] == ["u1"]


def test_a_deleted_tar_is_written_again_with_its_own_rows(pack, source, out):
    pack()
    write_files(source, corpus(range(1, 8)))
    pack()
    before = tars_of(out)
    (out / "000001.tar").unlink()
    assert pack().json["run"]["shards"] == 1 and tars_of(out) == before


@pytest.mark.parametrize("missing", [range(3, 8), [3, 4, 5, 7]], ids=["all", "most"])
def test_small_shards_do_not_hide_that_the_files_are_missing(pack, source, out, missing):
    for number in missing:
        (source / f"s{number}.wav").unlink()
    assert [pack().status, pack().status, wdsproc.status(out).exit_code] == [1, 1, 1] and not tars_of(out)
    write_files(source, corpus(range(3, 8)))
    assert pack().status == 0 and held(out) == texts(range(3, 8))


def test_small_shards_do_not_hide_files_that_fail_only_when_read(tmp_path, out):
    source = write_files(tmp_path / "in", {f"{n}.pt": b"no tensors" for n in range(2)})
    assert wdsproc.pack(source, out, shard_samples=1).exit_code == 1
