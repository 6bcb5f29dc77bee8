"""A job that is killed at any of its writes leaves each finished shard whole: the old one, or the new."""

import itertools
import shutil

import wdsproc
from devkit.shards import tars_of, write_tar
from tests.support.reruns import clip, corpus, held, killed_at, members, texts, tokenize
from tests.support.sources import write_files


def loaded(out):
    return sorted((int(sample["toy"][0, 0]), sample["text"]) for sample in wdsproc.load(out))


def test_a_replaced_shard_can_be_read_after_every_kill_without_its_source(tmp_path):
    shard = write_tar(tmp_path / "in/0.tar", members([1, 2]))
    tokenize(shard, tmp_path / "first")
    write_tar(shard, members([2, 1], "new {}") | {"s2.wav": clip(2)})
    old, new, seen = texts([1, 2]), [(1, "new 1"), (2, "new 2")], []
    for step in itertools.count(1):
        out = shutil.copytree(tmp_path / "first", tmp_path / f"out{step}")
        if not killed_at(step, lambda: tokenize(shard, out)):  # noqa: B023
            break
        seen.append((loaded(out) == new, wdsproc.status(out).complete))
        assert loaded(out) == held(out) in (old, new) and wdsproc.check(out).exit_code == 0
        assert tokenize(shard, out).exit_code == 0 and loaded(out) == new
        assert not [*out.glob("__wdsproc__/replacing/*"), *out.glob("__wdsproc__/runs/*.lease")]
    # Once the run is recorded, the status says that work is left, until the new tar is there.
    assert [state for state, _ in itertools.groupby(seen)] == [(False, True), (False, False), (True, True)]


def test_a_growing_pack_gives_the_same_bytes_after_every_kill(tmp_path):
    source = write_files(tmp_path / "in", corpus([5, 6, 7]))
    wdsproc.pack(source, tmp_path / "first", shard_samples=2)
    write_files(source, corpus([1, 2, 3, 5, 6, 7]))
    write_files(source, {"metadata.csv": (source / "metadata.csv").read_text().replace("text 6", "six")})
    undisturbed = shutil.copytree(tmp_path / "first", tmp_path / "undisturbed")
    assert wdsproc.pack(source, undisturbed, shard_samples=2).run["shards"] == 3
    alone = wdsproc.RunSettings(workers=0)  # so that one process counts all the writes
    for step in itertools.count(1):
        out = shutil.copytree(tmp_path / "first", tmp_path / f"out{step}")
        if not killed_at(step, lambda: wdsproc.pack(source, out, shard_samples=2, run=alone)):  # noqa: B023
            break
        numbers = [number for number, _ in held(out)]
        assert {5, 6, 7} <= set(numbers) and len(set(numbers)) == len(numbers)
        assert wdsproc.pack(source, out, shard_samples=2).exit_code == 0 and tars_of(out) == tars_of(
            undisturbed
        )
    assert step > 15
