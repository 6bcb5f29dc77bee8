"""`tokenize CORPUS` gives what `pack` and then `tokenize` give, on the runtime that shards have."""

import os
import shutil
from pathlib import Path

import pytest

import wdsproc
from devkit.shards import audio, speech_shards, tars_of
from devkit.toy import TOY
from tests.support import corpora
from tests.support.cluster import site, statuses  # noqa: F401
from tests.support.sources import write_files
from wdsproc import CodecSettings, CorpusSettings, RunSettings, Selection, UsageError
from wdsproc.corpus.detection import find_corpus
from wdsproc.runtime import sealed_job
from wdsproc.storage.sources import Transfer

IN_THREES = CorpusSettings(shard_samples=3)


def write_corpus(folder, numbers):
    clips = {f"{n:02d}.flac": audio(0.1, n) for n in numbers}
    return write_files(folder, clips | {f"{n:02d}.txt": f"clip {n}" for n in numbers})


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "clips", range(0, 20, 2))


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (corpora.librispeech, "LibriSpeech"),
        (corpora.librispeech_archive, "dev-other.tar.gz"),
        (corpora.libritts, "LibriTTS"),
        (corpora.ljspeech, "LJSpeech-1.1.tar.bz2"),
        (corpora.common_voice, "cv-corpus/en"),
        (corpora.mls, "mls_german_opus"),
        (corpora.kaldi, "data"),
        (corpora.nemo, "nemo/dev_manifest.json"),
        (corpora.lhotse, "manifests"),
    ],
)
def test_it_gives_the_bytes_that_two_commands_give(make, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wanted = make()
    wdsproc.pack(source, "packed")
    two = wdsproc.tokenize("packed", "two", TOY, run=RunSettings(root="packed"))
    one = wdsproc.tokenize(source, "one", TOY)
    assert one.exit_code == 0 and one.samples == two.samples and one.samples["written"] == len(wanted)
    assert tars_of("one") == tars_of("two")
    assert wdsproc.verify("one", codecs=[CodecSettings(TOY)]).exit_code == 0


def test_it_says_what_it_understood_before_it_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpora.kaldi()
    result = cli("tokenize", "data", "-o", "out", "--codec", TOY, "--dry-run")
    assert result.status == 0 and not Path("out").exists()
    first, *examples = result.err.splitlines()[:3]
    assert first == "data was read as kaldi: 4 utterances (test_eval92 1, train 3)"
    assert examples[0].endswith("u.flac, whole, speaker cy, text 'held out'")
    assert examples[1].endswith("call.wav, 0.1 to 0.55 s of channel 0, speaker ann, text 'hello there'")


def test_a_rerun_does_only_what_has_changed(corpus, tmp_path):
    def run(**settings):
        return wdsproc.tokenize(corpus, tmp_path / "out", TOY, corpus=IN_THREES, run=RunSettings(**settings))

    assert run().run["shards"] == 4
    before = tars_of(tmp_path / "out")
    assert run().run["shards"] == 0
    os.utime(corpus / "04.flac", (1, 1))
    assert run().run["shards"] == 0
    write_corpus(corpus, [1])
    assert run().run["shards"] == 1 and before.items() < tars_of(tmp_path / "out").items()
    (corpus / "02.txt").write_text("mended")
    assert run().run["shards"] == 1
    assert "mended" in {sample["text"] for sample in wdsproc.load(tmp_path / "out")}

    (corpus / "06.flac").unlink()
    before = tars_of(tmp_path / "out")
    with pytest.raises(UsageError, match=r"000001.tar: 1 sample \(06\) would go"):
        run()
    assert tars_of(tmp_path / "out") == before
    assert run(redo="changed").samples["written"] == 10


@pytest.fixture
def listings(monkeypatch):
    """Has an item for each time that a corpus has been listed."""
    listed, real = [], sealed_job.open_corpus
    monkeypatch.setattr(sealed_job, "open_corpus", lambda origin: listed.append(origin) or real(origin))
    return listed


@pytest.mark.parametrize("as_archive", [False, True])
def test_an_idle_rerun_lists_no_row_and_says_the_same(corpus, tmp_path, listings, as_archive):
    write_files(corpus, {"stray.txt": "no sound"})
    source = shutil.make_archive(corpus, "zip", corpus) if as_archive else corpus
    first, *again = (wdsproc.tokenize(source, tmp_path / "out", TOY) for _ in range(3))
    assert len(listings) == 1 and "stray.txt" in first.run["notes"][0]
    for each in again:
        assert (each.exit_code, each.samples, each.run["notes"]) == (0, first.samples, first.run["notes"])
    assert wdsproc.verify(tmp_path / "out", codecs=[CodecSettings(TOY)]).exit_code == 0
    (tmp_path / "out/000000.tar").unlink()
    assert wdsproc.tokenize(source, tmp_path / "out", TOY).run["shards"] == 1


@pytest.mark.parametrize("place", ["../elsewhere", ".hidden"])
def test_a_rerun_sees_a_change_in_a_file_that_is_not_among_the_folder_s_own(tmp_path, place):
    source = write_files(tmp_path / "in", {"metadata.csv": f"file_name\n{place}/a.flac\n"})
    for text in ("old", "newer"):
        write_files(source / place, {"a.txt": text} | ({"a.flac": audio()} if text == "old" else {}))
        wdsproc.tokenize(source, tmp_path / "out", TOY)
        assert [sample["text"] for sample in wdsproc.load(tmp_path / "out")] == [text]


def test_one_task_of_a_job_array_does_not_vouch_for_the_others(corpus, tmp_path):
    wdsproc.pack(corpus, tmp_path / "out", shard_samples=5)
    write_files(corpus, {"00.txt": "mended", "18.txt": "mended"})
    for rank in range(2):
        task = RunSettings(rank=rank, world_size=2)
        assert wdsproc.pack(corpus, tmp_path / "out", shard_samples=5, run=task).run["shards"] == 1


def test_the_tokens_may_lie_in_the_corpus_s_folder(corpus):
    assert wdsproc.tokenize(corpus, corpus / "tokens", TOY).samples["written"] == 10
    again = wdsproc.tokenize(corpus, corpus / "tokens", TOY)
    assert again.samples["written"] == 10 and again.run["shards"] == 0


def test_metadata_and_where_apply_to_a_corpus(corpus, tmp_path):
    def keys(ages):
        table = "key,age\n" + "".join(f"{n:02d},{ages.get(n, 1)}\n" for n in range(0, 20, 2))
        (tmp_path / "ages.csv").write_text(table)
        options = {"selection": Selection(where="age > 5"), "metadata": tmp_path / "ages.csv"}
        wdsproc.tokenize(corpus, tmp_path / "out", TOY, corpus=IN_THREES, **options)
        return sorted(sample["__key__"] for sample in wdsproc.load(tmp_path / "out"))

    assert keys({4: 9}) == ["04"]
    assert keys({4: 9, 12: 9}) == ["04", "12"]
    with pytest.raises(UsageError, match="agee"):
        wdsproc.tokenize(corpus, tmp_path / "other", TOY, selection=Selection(where="agee > 5"))


def test_many_rejects_are_no_success_however_small_the_shards(corpus, tmp_path):
    write_files(corpus, {f"{n:02d}.flac": b"fLaC and no more" for n in range(0, 12, 2)})
    for _ in range(2):
        summary = wdsproc.tokenize(corpus, tmp_path / "out", TOY, corpus=CorpusSettings(shard_samples=1))
        assert summary.exit_code == 1 and "6 of 10 samples were rejected" in summary.notes[-1]


def test_verify_finds_a_corpus_that_has_moved(corpus, tmp_path):
    wdsproc.tokenize(corpus, tmp_path / "out", TOY, corpus=IN_THREES)
    shutil.copytree(corpus, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(corpus)
    assert "--sources" in wdsproc.verify(tmp_path / "out", codecs=[CodecSettings(TOY)]).errors[0]
    assert (
        wdsproc.verify(tmp_path / "out", codecs=[CodecSettings(TOY)], sources=tmp_path / "moved").exit_code
        == 0
    )


def test_a_killed_job_resumes_at_another_world_size(site, corpus):  # noqa: F811
    words = site.words("--shard-samples", 1, shards=[corpus])
    site.hold(0, after=3)
    first = site.start(words)
    process = site.held(0)
    site.wait_for_receipts(1)
    process.kill()
    first.wait()
    site.release(0)
    assert 0 < len(site.receipts()) < 10
    assert statuses(site.ranks(2, words)) == [0, 0]
    plain = {"corpus": CorpusSettings(shard_samples=1), "selection": Selection(clip=False)}
    wdsproc.tokenize(corpus, site.folder / "plain", TOY, **plain)
    assert tars_of(site.out) == tars_of(site.folder / "plain")


def test_pack_gives_the_same_shards_with_any_ranks_and_workers(site, corpus):  # noqa: F811
    wdsproc.pack(corpus, site.folder / "alone", shard_samples=1, run=RunSettings(workers=0))
    words = ["pack", corpus, "-o", site.out, "--shard-samples", 1, "--workers", 2]
    assert statuses(site.ranks(2, words)) == [0, 0]
    assert tars_of(site.out) == tars_of(site.folder / "alone") and len(site.receipts()) == 10


def test_ranks_that_see_different_corpora_stop(site, corpus, tmp_path):  # noqa: F811
    other = write_corpus(tmp_path / "other", range(3))
    jobs = [
        site.rank(rank, 2, ["pack", folder, "-o", site.out]) for rank, folder in enumerate([corpus, other])
    ]
    assert statuses(jobs) == [2, 2] and "do not find the same files" in jobs[0].err + jobs[1].err
    assert not tars_of(site.out)


def test_the_tasks_of_a_job_array_agree_on_a_grown_corpus(tmp_path):
    """New rows differ in size, so a task that cut only what is left anew would cut it otherwise."""

    def run(out, **rank):
        wdsproc.pack(tmp_path / "in", tmp_path / out, shard_bytes=30_000, run=RunSettings(**rank))

    write_files(tmp_path / "in", {"z.wav": audio(0.1, 99, format="WAV")})
    run("array"), run("alone")
    lengths = [0.3, 0.7, 0.1, 0.6, 0.5, 0.1, 0.8, 0.2]
    write_files(tmp_path / "in", {f"{n}.wav": audio(each, n, format="WAV") for n, each in enumerate(lengths)})
    run("array", rank=0, world_size=2), run("array", rank=1, world_size=2), run("alone")
    assert tars_of(tmp_path / "array") == tars_of(tmp_path / "alone")


@pytest.mark.parametrize(
    ("name", "text", "is_corpus"),
    [
        ("shards.txt", "# all\nin/000.tar\n", False),
        ("shards.csv", "s3://bucket/{0..9}.tar\n", False),
        ("shards.txt", "pipe:curl -s URL | zstd -d\n", False),
        ("shards.list", "in\n", False),
        ("train.txt", "a.wav|hello|0\n", True),
        ("data.list", '{"wav": "a.wav"}\n', True),
        ("rows.csv", "file_name,text\n", True),
    ],
)
def test_a_table_is_told_from_a_list_of_shards(tmp_path, name, text, is_corpus):
    (tmp_path / name).write_text(text)
    assert bool(find_corpus([tmp_path / name], CorpusSettings(), Transfer())) == is_corpus


def test_recordings_beside_tars_are_not_passed_over_in_silence(corpus, tmp_path, notices, monkeypatch):
    speech_shards(corpus)
    assert wdsproc.tokenize(corpus, tmp_path / "out", TOY).samples["written"] == 8
    assert "only the shards" in notices()[0]
    monkeypatch.chdir(corpus)
    corpora.librispeech_archive()
    with pytest.raises(UsageError, match="give the archive itself"):
        wdsproc.tokenize(corpus, tmp_path / "other", TOY)


def test_a_folder_that_read_an_archive_as_a_shard_goes_on_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpora.librispeech_archive()
    lenient = RunSettings(max_rejected=1)
    wdsproc.tokenize("dev-*.tar.gz", "out", TOY, run=lenient)
    assert wdsproc.tokenize("dev-other.tar.gz", "out", TOY, run=lenient).run["skipped"] == 1
