"""Which rank and worker gets which sample when, and resuming."""

# ruff: noqa: F811 - fixtures are imported
import copy
import gc
import json
import os
import pickle
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from devkit.s3 import s3  # noqa: F401
from tests.support.tokens import corpus, make_tokens, numbered, stored, upload  # noqa: F401
from wdsproc import DataError, Selection, Transfer, TransferError, UsageError, load
from wdsproc.folder.stored_shards import StoredShard
from wdsproc.storage import retrying
from wdsproc.storage.registry import open_source
from wdsproc.storage.scratch import get_temporary_folder, scratch_path

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def keys(items):
    return [item["__key__"] for item in items]


def flat(batches):
    return [key for batch in batches for key in batch]


def contents(batches):
    return [(batch["__key__"], batch["toy"].tolist(), batch["text"]) for batch in batches]


def test_the_order_follows_seed_and_epoch_and_interleaves_shards(corpus):
    reader = load(corpus, interleave=3)
    first = keys(reader)
    assert (
        first == keys(reader) == keys(load(corpus, interleave=3)) != keys(load(corpus, interleave=3, seed=1))
    )
    reader.set_epoch(1)
    second = keys(reader)
    assert second != first and sorted(second) == sorted(first)
    shards = [key.split("/")[1] for key in first]
    assert sum(a != b for a, b in zip(shards, shards[1:], strict=False)) > 20
    reader.set_epoch(0)
    assert keys(reader.repeat(2)) == first + second


@settings(max_examples=25)
@given(
    world_size=st.integers(1, 7),
    batch_size=st.none() | st.integers(2, 20),
    batch_frames=st.none() | st.integers(90, 400),
    interleave=st.integers(1, 6),
    shuffle=st.booleans(),
    epoch=st.integers(0, 3),
    skipped=st.sampled_from([None, 3]),
)
def test_each_sample_once_and_equal_batch_counts(corpus, world_size, epoch, skipped, **options):
    where = (lambda metadata: metadata["n"] % skipped) if skipped else None
    ranks = []
    for rank in range(world_size):
        reader = load(corpus, rank=rank, world_size=world_size, where=where, **options)
        reader.set_epoch(epoch)
        items = list(reader)
        assert len(items) == len(reader)
        ranks.append([key if isinstance(key, list) else [key] for key in keys(items)])
        if options["batch_frames"]:
            assert all(item["toy.mask"].numel() <= options["batch_frames"] for item in items)
        elif options["batch_size"]:
            assert sum(len(batch) != options["batch_size"] for batch in ranks[-1]) <= 2
    wanted = [k for k in stored(corpus, pattern="train/*.tar") if not skipped or int(k.split("s")[-1]) % 3]
    assert sorted(flat(flat(ranks))) == sorted(wanted)
    assert max(len(flat(rank)) for rank in ranks) - min(len(flat(rank)) for rank in ranks) <= 1
    if options["batch_size"] or options["batch_frames"]:
        assert len({len(rank) for rank in ranks}) == 1


def test_batches_of_one_cannot_be_both_equal_and_complete(corpus):
    for equal, lengths in ((True, [2, 2]), (False, [3, 2])):
        options = {"split": "valid", "batch_size": 1, "world_size": 2, "equal_batches": equal}
        assert [len(list(load(corpus, rank=rank, **options))) for rank in (0, 1)] == lengths


def test_ranks_come_from_torchrun_unless_given(corpus, monkeypatch):
    expected = keys(load(corpus, rank=2, world_size=3))
    for name, value in {"RANK": "2", "WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "x"}.items():
        monkeypatch.setenv(name, value)
    assert keys(load(corpus)) == expected
    assert len(load(corpus, rank=0, world_size=1)) == 83


def test_folders_mix_by_weight_and_all_of_a_light_one_comes_in_time(corpus, tmp_path):
    small = make_tokens(tmp_path, numbered({"0": 9, "1": 8}, "small"), selection=Selection(min_seconds=0.01))
    assert sorted(Counter(keys(load([corpus, small]))).values()) == [1] * 100
    seen = Counter()
    for rank in (0, 1):
        reader = load([corpus, small], weights=[1, 3], rank=rank, world_size=2, batch_size=10, interleave=1)
        for epoch in range(3):
            reader.set_epoch(epoch)
            got = flat(keys(reader))
            assert len(got) == 50 and sum(key.startswith("small") for key in got) in (37, 38)
            seen.update(got)
    assert {n for key, n in seen.items() if key.startswith("small")} == {13, 14}
    assert [n for key, n in seen.items() if key.startswith("train")] == [1] * 75


RANDOM = {
    "batch_frames": 60,
    "crop_frames": 12,
    "caption": "random",
    "interleave": 2,
    "rank": 1,
    "world_size": 2,
}


def test_resuming_gives_the_rest_with_the_same_crops_and_captions(corpus):
    reader = load(corpus, **RANDOM)
    reader.set_epoch(3)
    whole = contents(reader)
    for stop in range(1, len(whole) + 1):
        assert contents(islice(reader, stop)) == whole[:stop]
        resumed = load(corpus, **RANDOM)
        resumed.load_state_dict(json.loads(json.dumps(reader.state_dict())))
        resumed.set_epoch(resumed.epoch)
        assert contents(resumed) == whole[stop:]
        assert contents(resumed) == whole


def test_a_state_from_other_settings_or_data_is_refused(corpus):
    state = load(corpus, seed=1).state_dict()
    with pytest.raises(UsageError, match="seed is 1 in the state but 2 now"):
        load(corpus, seed=2).load_state_dict(state)
    with pytest.raises(UsageError, match="data is"):
        load(corpus, seed=1, where=lambda metadata: metadata["n"]).load_state_dict(state)


def test_workers_give_the_same_order_and_resume_twice_with_another_number_of_them(corpus):
    plain, reader = load(corpus, **RANDOM), load(corpus, **RANDOM)
    whole = contents(plain)
    assert contents(islice(DataLoader(reader, batch_size=None, num_workers=3), 2)) == whole[:2]
    with pytest.raises(UsageError, match=r"state_dict\(done=N\)"):
        reader.state_dict()
    resumed = load(corpus, **RANDOM)
    resumed.load_state_dict(reader.state_dict(done=2))
    loader = DataLoader(resumed, batch_size=None, num_workers=2, persistent_workers=True)
    assert contents(loader) == whole[2:]
    reader.load_state_dict(resumed.state_dict(done=3))
    assert contents(reader) == whole[5:] != []
    assert contents(loader) == whole
    for each in (plain, resumed):
        each.set_epoch(1)
    assert contents(loader) == contents(plain) != whole


def test_spawned_workers_need_no_picklable_predicate(corpus):
    reader = load(corpus, where=lambda metadata: metadata["n"] < 3, batch_size=4)
    loader = DataLoader(reader, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert contents(loader) == contents(reader) != []


def test_few_shards_are_open_at_once_and_nothing_is_left_behind(tmp_path, monkeypatch):
    out = make_tokens(tmp_path, numbered(dict.fromkeys(map(str, range(30)), 2)))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    abandoned = scratch_path(get_temporary_folder(), "killed")
    abandoned.touch()
    reader = load(out, interleave=2)
    before = len(os.listdir("/dev/fd"))
    # Four are open, and each that is being checked takes three for a moment.
    assert max(len(os.listdir("/dev/fd")) for _ in reader) <= before + 12
    assert not list(abandoned.parent.iterdir())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore")
def test_torchdatas_loader_resumes_by_itself(corpus, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (stateful(load(corpus, **RANDOM), batch_size=None, num_workers=workers) for _ in "12")
    before = contents(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert before + contents(second) == contents(load(corpus, **RANDOM))


def test_on_s3_workers_share_downloads_which_are_checked(s3, tmp_path, monkeypatch):
    def noting(source, transfer):
        if source.url.startswith("s3:"):
            (tmp_path / f"fetched-{os.getpid()}-{os.path.basename(source.url)}").touch()
        return open_source(source, transfer)

    monkeypatch.setattr("wdsproc.folder.stored_shards.open_source", noting)
    out = make_tokens(tmp_path, numbered({"train/0": 12, "train/1": 11}))
    options = {"batch_size": 2, "interleave": 1, "shuffle": False}
    reader = load(upload(out, s3), **options)
    assert contents(DataLoader(reader, batch_size=None, num_workers=2)) == contents(load(out, **options))
    assert len(list(tmp_path.glob("fetched-*"))) == 2
    data = s3.get("out/train/0.tar")
    s3.put("out/train/0.tar", data[:700] + bytes([data[700] ^ 1]) + data[701:])
    with pytest.raises(DataError, match="train/0.tar: its SHA-256"):
        list(reader)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_a_copy_stands_alone_and_its_persistent_workers_follow_its_epoch(corpus, copier):
    original, twin = load(corpus, batch_frames=200), load(corpus, batch_frames=200)
    data = copier(original)
    data.set_epoch(7)
    assert original.epoch == 0
    del original
    gc.collect()
    loader, orders = DataLoader(data, batch_size=None, num_workers=1, persistent_workers=True), []
    for epoch in range(2):
        for reader in (data, twin):
            reader.set_epoch(epoch)
        orders.append(keys(loader))
        assert orders[-1] == keys(twin)
    assert orders[0] != orders[1]


def test_opening_reads_one_index_however_many_shards(corpus, monkeypatch):
    parsed, real = [], StoredShard.parse_index
    monkeypatch.setattr(
        StoredShard, "parse_index", lambda shard, *rest: parsed.append(shard) or real(shard, *rest)
    )
    assert len(load(corpus, batch_size=4, rank=0, world_size=2)) == 11 and len(parsed) == 1


@pytest.mark.parametrize("retries", [3, 0])
def test_it_rides_out_an_outage_of_minutes_unless_told_not_to_retry(corpus, monkeypatch, notices, retries):
    data, waited = load(corpus, split="valid", transfer=Transfer(retries)), []

    def flaky(source, transfer):
        if sum(waited) < 300:
            raise TransferError("Could not connect to the endpoint")
        return open_source(source, transfer)

    monkeypatch.setattr("wdsproc.folder.stored_shards.open_source", flaky)
    pause = retrying.pause_before_retry
    monkeypatch.setattr(retrying, "pause_before_retry", lambda attempt, _: pause(attempt, waited.append))
    if retries:
        assert len(list(data)) == 5 and ["waiting for the storage" in each for each in notices()] == [True]
    else:
        with pytest.raises(TransferError, match="valid/0.tar: Could not connect"):
            list(data)
