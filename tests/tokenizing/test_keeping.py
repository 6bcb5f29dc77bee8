"""A sound meets a codec once: what a rerun encodes, decodes and rewrites after a change to its source."""

# ruff: noqa: F811 - fixtures are imported by name

import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import wdsproc
from devkit.recordings import flipped
from devkit.s3 import s3  # noqa: F401
from devkit.shards import receipt, tars_of, write_tar
from devkit.toy import TOY, Toy
from tests.support.corpora import lines, noise, saved
from tests.support.reruns import clip, corpus, held, killed_at, members, texts
from tests.support.sources import write_files
from tests.support.tokens import SLOW, rewrite_tokens, stored, upload
from wdsproc import CorpusSettings, RunSettings, Selection, Transfer
from wdsproc.audio import decoding
from wdsproc.folder.stored_tokens import Sound, open_stored_tokens
from wdsproc.storage.registry import open_store


@dataclass
class Work:
    """The clips that the toy codec has encoded, and the recordings that were decoded in this process."""

    encoded: int = 0
    decoded: int = 0


class Job:
    """A job from `folder/in` to `folder/out`, with the options of `wdsproc.tokenize` that a test sets."""

    def __init__(self, folder):
        self.folder = folder
        self.source = folder / "in"
        self.out = folder / "out"
        self.options = {"codecs": TOY}
        self.work = Work()
        self.rewritten = []

    def run(self, **run):
        """Run the job, and note its work and the shards of which it has rewritten any file."""
        self.work = Work()
        before = self._stat_shard_files()
        settings = RunSettings(**{"workers": 0, "max_rejected": 1, **run})
        summary = wdsproc.tokenize(self.source, self.out, run=settings, **self.options)
        assert summary.exit_code == 0
        after = self._stat_shard_files()
        self.rewritten = sorted({path.stem for path in after if after[path] != before.get(path)})
        return summary

    def assert_as_fresh(self):
        """Check that the tars and the indexes have the bytes that a first run would give them now."""
        fresh = self.folder / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        self.work = Work()
        wdsproc.tokenize(self.source, fresh, run=RunSettings(workers=0, max_rejected=1), **self.options)
        assert tars_of(self.out) == tars_of(fresh)
        for name in (tar.removesuffix(".tar") for tar in tars_of(fresh)):
            for fact in ("index_xxh3", "fields", "audio_seconds", "counts", "text"):
                assert receipt(self.out, name).get(fact) == receipt(fresh, name).get(fact)

    def _stat_shard_files(self):
        paths = [path for path in self.out.rglob("*") if path.is_file() and path.stem.isdecimal()]
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@pytest.fixture
def job(tmp_path, monkeypatch):
    job = Job(tmp_path)
    encode = Toy.encode
    decode_audio = decoding.decode_audio

    def count_encoded(codec, clips):
        job.work.encoded += len(clips)
        return encode(codec, clips)

    def count_decoded(*arguments):
        job.work.decoded += 1
        return decode_audio(*arguments)

    monkeypatch.setattr(Toy, "encode", count_encoded)
    monkeypatch.setattr(decoding, "decode_audio", count_decoded)
    return job


def write_shards(job, count=3):
    for shard in range(count):
        write_tar(job.source / f"{shard}.tar", members(range(4 * shard, 4 * shard + 4)))


def correct_text(job):
    write_tar(job.source / "1.tar", members(range(4, 8)) | members([5], "corrected"))


def use_table(job, rows):
    job.options["metadata"] = write_files(job.folder, {"table.jsonl": lines(rows)}) / "table.jsonl"


def rows_of(numbers):
    return [{"key": f"s{number}", "text": f"text {number}"} for number in numbers]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_corrected_text_in_a_tar_rewrites_its_shard_and_runs_no_codec(job, workers):
    job.options["codecs"] = [wdsproc.CodecSettings(TOY, codebooks=2), SLOW]
    write_shards(job)
    assert job.run().run["kept_tokens"] == 0 and job.work.encoded >= 24
    correct_text(job)
    summary = job.run(workers=workers)
    assert (job.work.encoded, job.rewritten) == (0, ["1"])
    assert (summary.run["samples"], summary.run["kept_tokens"]) == (4, 4)
    assert (5, "corrected") in held(job.out)
    job.assert_as_fresh()


def test_the_summary_counts_the_samples_that_kept_their_tokens(job, cli):
    write_shards(job, 1)
    job.run()
    write_tar(job.source / "0.tar", members(range(5), "other {}"))
    result = cli("tokenize", job.source, "-o", job.out, "--codec", TOY)
    assert "tokens: kept for 4 samples, and encoded for 1\n" in result.err


def test_tokens_follow_the_sound_and_not_its_key_or_length_or_format(job):
    waves = [noise(seed) for seed in range(5)]
    write_tar(job.source / "0.tar", {f"{key}.flac": saved(waves[n]) for n, key in enumerate("abcd")})
    job.run()
    changed = {
        "a.flac": saved(waves[1]),
        "b.flac": saved(waves[4]),  # This is a new sound of the same length.
        "c.wav": saved(waves[2], "WAV"),
        "d.flac": saved(waves[3], rate=8000),  # These are the same values at another rate.
        "e.flac": saved(waves[0]),
    }
    write_tar(job.source / "0.tar", changed)
    assert job.run(redo="changed").run["kept_tokens"] == 3
    assert job.work.encoded == 2
    job.assert_as_fresh()


def test_a_corrected_rate_alone_is_not_taken_for_the_stored_shard(job):
    for rate in (16000, 8000):
        write_tar(job.source / "0.tar", {"a.wav": saved(noise(0), "WAV", rate)})
        job.run()
    job.assert_as_fresh()


def test_only_the_side_that_has_changed_is_encoded(job):
    job.options |= {"selection": Selection(channels="each"), "codecs": [TOY, SLOW]}
    call = noise(0, channels=2)
    write_tar(job.source / "0.tar", {"a.flac": saved(call), "b.flac": saved(noise(1, 0.3, 2))})
    job.run()
    call[:, 0] = noise(2)[:, 0]
    write_tar(job.source / "0.tar", {"a.flac": saved(call), "b.flac": saved(noise(1, 0.3, 2))})
    assert job.run(redo="changed").run["kept_tokens"] == 1
    assert job.work.encoded == 2  # That is one clip, by each of the two codecs.
    job.assert_as_fresh()


def test_a_piece_keeps_its_tokens_unless_its_span_or_channel_has_changed(job):
    write_tar(job.source / "0.tar", {"r.flac": saved(noise(0, 2, 2))})
    row = {"audio_filepath": "r.flac", "duration": 0.5, "channel_selector": 0, "text": "first"}
    use_table(job, [row | {"offset": offset} for offset in (0, 0.5, 1)])
    job.run()
    changes = [{"offset": 0, "text": "new"}, {"offset": 0.5, "channel_selector": 1}, {"offset": 1.25}]
    use_table(job, [row | change for change in changes])
    assert job.run(redo="changed").run["kept_tokens"] == 1
    assert job.work.encoded == 2
    job.assert_as_fresh()


@pytest.mark.parametrize("name", ["mimi", "hubert"])
def test_real_codes_and_features_are_kept_byte_for_byte(job, tiny_weights, name):
    job.options["codecs"] = wdsproc.CodecSettings(name, str(tiny_weights(name)))
    for text in ("first", "second"):
        write_tar(job.source / "0.tar", {"a.flac": saved(noise(0, 0.5)), "a.txt": text.encode()})
        summary = job.run(workers=1)
    assert summary.run["kept_tokens"] == 1
    job.assert_as_fresh()


@pytest.mark.parametrize("redo", ["all", "corrupt"])
def test_redo_all_and_corrupt_trust_no_stored_token(job, redo):
    write_shards(job, 2)
    job.run()
    rewrite_tokens(job.out, "1", lambda codes: np.add(codes[1], 1, out=codes[1]))
    correct_text(job)
    assert job.run(redo=redo).run["kept_tokens"] == 0
    job.assert_as_fresh()


def spoil_tar(out):
    (out / "1.tar").write_bytes(flipped((out / "1.tar").read_bytes(), 1024 + 512 + 130))


def spoil_index(out):
    """Give two samples each other's hashes, which leaves the size of the index as it is."""
    path = out / "__wdsproc__/index/1.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows[0]["source"], rows[1]["source"] = rows[1]["source"], rows[0]["source"]
    path.write_text(lines(rows))


def lose_receipt(out):
    (out / "__wdsproc__/receipts/1.json").unlink()


@pytest.mark.parametrize("spoil", [spoil_tar, spoil_index, lose_receipt])
def test_no_token_is_kept_unless_a_receipt_vouches_for_its_tar_and_index(job, spoil):
    write_shards(job, 2)
    job.run()
    spoil(job.out)
    correct_text(job)
    job.run(redo="changed")
    assert job.work.encoded == 4
    job.assert_as_fresh()


def test_a_shard_whose_index_has_no_hashes_is_encoded_again(job):
    write_shards(job, 2)
    job.run()
    path = job.out / "__wdsproc__/index/1.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows:
        del row["source"]["wav"]["xxh3"]
    path.write_text(lines(rows))
    as_of_first_release = receipt(job.out, "1") | {"index_size": path.stat().st_size, "index_xxh3": None}
    (job.out / "__wdsproc__/receipts/1.json").write_text(json.dumps(as_of_first_release))
    correct_text(job)
    job.run()
    assert job.work.encoded == 4
    job.assert_as_fresh()


def test_a_kill_at_any_step_leaves_a_readable_folder_and_costs_no_encoding(job):
    job.options["selection"] = Selection(clip=False)
    write_shards(job, 1)
    use_table(job, rows_of(range(4)))
    job.run()
    first = shutil.copytree(job.out, job.folder / "first")
    use_table(job, [*rows_of(range(3)), {"key": "s3", "text": "corrected"}])
    for step in itertools.count(1):
        shutil.rmtree(job.out)
        shutil.copytree(first, job.out)
        if not killed_at(step, job.run):
            break
        assert len(list(wdsproc.load(job.out))) == 4
        job.run()
        assert job.work.encoded == 0 and held(job.out) == [*texts(range(3)), (3, "corrected")]
    assert step > 8


def test_tokens_are_found_in_a_folder_on_s3(job, s3):
    write_tar(job.source / "0.tar", members([7]))
    job.run()
    facts = json.loads((job.out / "__wdsproc__/index/0.jsonl").read_text())["source"]["wav"]
    store = open_store(str(upload(job.out, s3)), Transfer())
    with open_stored_tokens(store, "0", [Toy(4).info]) as stored_tokens:
        (tokens,) = stored_tokens.find(Sound(facts["xxh3"], facts["samples"], facts["rate"]))
    assert np.array_equal(tokens.whole, stored(job.out)["s7"])


def test_one_row_of_a_shared_table_has_only_its_own_shard_read_and_rewritten(job, monkeypatch):
    write_shards(job)
    rows = rows_of(range(1, 12))  # The first shard has a sample without a row.
    use_table(job, rows)
    job.run()
    rows[4] |= {"speaker": "new", "score": 3.5}
    use_table(job, [{"key": "of no shard"}, *rows])
    job.run()
    assert (job.work, job.rewritten) == (Work(encoded=0, decoded=2 * 4), ["1"])
    job.assert_as_fresh()

    use_table(job, [*rows, *rows_of([0])])
    job.run()
    assert (job.work.encoded, job.rewritten) == (1, ["0"])
    job.assert_as_fresh()

    monkeypatch.setattr("wdsproc.tokenizing.job.share_table", None)  # An idle run does not open the table.
    job.run()
    assert (job.work, job.rewritten) == (Work(), [])


def test_a_source_that_changes_along_with_the_table_is_noticed(job):
    write_shards(job, 2)
    use_table(job, rows_of(range(8)))
    job.run()
    use_table(job, [{"key": "s0", "text": "corrected"}, *rows_of(range(1, 8))])
    write_tar(job.source / "1.tar", members(range(4, 8)) | {"s5.json": b'{"speaker": "new"}'})
    job.run()
    assert (job.work.encoded, job.rewritten) == (0, ["0", "1"])
    job.assert_as_fresh()


PIECES = {"wdsproc_pieces": [{"key": "p", "start": 0, "end": 0.01, "json": {"original_key": "p.1"}}]}


@pytest.mark.parametrize(
    ("sample", "old_names", "new_name"),
    [
        ({"folder/a.wav": clip(1)}, ["a"], "a"),
        ({"folder/a.wav": clip(1)}, ["a"], "folder/a"),
        ({"a.wav": clip(1)}, [], "outer/a"),
        ({"talk.0.wav": clip(1)}, ["talk.0"], "talk.0"),
        ({"talk.0.wav": clip(1), "talk.1.wav": clip(2)}, ["talk.0"], "talk.1"),
        ({"r.wav": clip(1), "r.json": json.dumps(PIECES).encode()}, ["r"], "p.1"),
    ],
)
def test_a_row_reaches_its_shard_under_any_name_that_the_join_knows(job, sample, old_names, new_name):
    write_tar(job.source / "0.tar", sample | {"s8.wav": clip(8)})
    write_tar(job.source / "1.tar", members([9]))
    rows = {name: {"key": name, "text": "old"} for name in ["s8", "s9", *old_names]}
    use_table(job, rows.values())
    job.run()
    use_table(job, (rows | {new_name: {"key": new_name, "text": "new"}}).values())
    job.run()
    assert job.rewritten == ["0"] and "new" in [text for _, text in held(job.out)]
    job.assert_as_fresh()


def test_a_sample_that_was_left_out_under_another_name_gets_its_row_later(job):
    write_tar(job.source / "1.tar", members([9]))
    use_table(job, rows_of([0, 9]))
    for left_out in (1, 2):
        write_tar(job.source / "0.tar", members([0, left_out]))
        job.run()
    assert [problem["key"] for problem in receipt(job.out, "0")["problems"]] == ["s2"]
    use_table(job, rows_of([0, 2, 9]))
    job.run()
    assert held(job.out) == texts([0, 2, 9])


def test_another_command_is_noticed_after_a_table_has_changed(job):
    for name in ("first", "second"):
        write_tar(
            job.folder / f"{name}.tar", {"s0.wav": clip(0), "s0.json": json.dumps({"take": name}).encode()}
        )
    for name, numbers in (("first", [0]), ("first", [0, 1]), ("second", [0, 1])):
        job.source = f"pipe:cat {job.folder / name}.tar"
        use_table(job, rows_of(numbers))
        job.run(name="0")
    assert [sample["json"]["take"] for sample in wdsproc.load(job.out)] == ["second"]


@pytest.mark.parametrize("table", ["in/metadata.csv", "table.jsonl"])
def test_one_row_of_a_corpus_or_of_its_side_table_has_only_its_own_shard_decoded(job, table):
    write_files(job.source, corpus(range(12)))
    job.options["corpus"] = CorpusSettings(shard_samples=4)
    if table == "table.jsonl":
        use_table(job, rows_of(range(1, 12)))
    job.run()
    path = Path(job.folder, table)
    path.write_text(path.read_text().replace("text 5", "a much longer text"))
    job.run()
    assert (job.work, job.rewritten) == (Work(encoded=0, decoded=2 * 4), ["000001"])
    job.assert_as_fresh()
    job.run()
    assert (job.work, job.rewritten) == (Work(), [])
