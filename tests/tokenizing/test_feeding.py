"""From the loader's stages to the rank's process: workers, bursts, windows and the mailbox."""

import mmap
from operator import itemgetter

import numpy as np
import psutil
import pytest
import torch

from wdsproc.runtime import mailbox
from wdsproc.runtime.windows import cut_windows, join_waves, make_drafts, run_in_bursts
from wdsproc.runtime.workers import run_in_workers
from wdsproc.samples.events import Clip, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.storage.sources import Source
from wdsproc.tokenizing import capacity


def shard(count, seconds=1):
    clip = Clip(np.zeros(16000 * seconds, np.float32), 16000 * seconds, 16000, 1)
    return [ShardBegin(Source("a")), *(Sample(str(n), 0, {}, clips={"wav": clip}) for n in range(count))]


def arrays(number, place=lambda wave: wave):
    odd = np.full(4097, number, np.uint8)
    odd.flags.writeable = False
    waves = [np.arange(length, dtype=np.float32) + number for length in (0, 5, 2000, 300_000, 3000)]
    return [odd, *map(place, waves), waves[3], np.asfortranarray(np.eye(40, 50) * number)]


def sent(count):
    return filter(None, run_in_workers((arrays(number, mailbox.share_wave) for number in range(count)), 1))


def in_shared_memory(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


@pytest.mark.parametrize("capacity", [1 << 12, 1 << 16, 1 << 22, 1 << 62])
def test_arrays_come_whole_and_outlast_later_items(capacity, monkeypatch):
    monkeypatch.setattr(mailbox, "_SLOT_BYTES", capacity)
    monkeypatch.setattr(mailbox, "_KEPT_BYTES", 0)
    items = list(sent(5))
    assert len(items) == 5
    for number, item in enumerate(items):
        for got, expected in zip(item, arrays(number), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert got.flags.aligned and got.flags.writeable == expected.flags.writeable


def test_waves_are_not_copied_unless_an_earlier_one_is_still_held():
    lent, held = [], None
    for number, item in enumerate(sent(6)):
        lent.append(in_shared_memory(item[4]))
        np.testing.assert_array_equal(item[4], arrays(number)[4])
        if number == 1:
            held = torch.from_numpy(item[4][:9])  # as a codec might keep a part of its input
        if number == 3:
            assert held.tolist() == list(range(1, 10))
            held = None
        item.clear()
    assert lent == [True, True, False, False, True, True]


def test_the_pages_of_one_long_clip_are_given_back(monkeypatch):
    def waves():
        for length in (1 << 22, 9, 9, 9):
            yield mailbox.share_wave(np.ones(length, np.float32)), psutil.Process().memory_info().shared

    monkeypatch.setattr(mailbox, "_KEPT_BYTES", 1 << 20)
    resident = list(map(itemgetter(1), filter(None, run_in_workers(waves(), 1))))
    assert resident[0] - resident[-1] > 12 << 20


@pytest.mark.parametrize(
    ("cores", "gigabytes", "gpus", "ranks", "workers"),
    [(208, 2000, 8, 8, 24), (16, 128, 1, 1, 14), (2, 16, 1, 1, 1), (96, 12, 1, 1, 8), (96, 192, 8, 1, 16)]
    + [(192, 2000, 1, 1, 64)],
)
def test_a_gpu_gets_the_workers_that_cores_and_memory_allow(
    cores, gigabytes, gpus, ranks, workers, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(capacity, "usable_memory", lambda: gigabytes << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert capacity.workers_for_gpu(gpus) == workers


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max", "other/memory.max": 7}),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_a_containers_limit_counts_as_the_memory(groups, limits, tmp_path):
    assert capacity.usable_memory(tmp_path) == psutil.virtual_memory().total
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": v for n, v in limits.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert capacity.usable_memory(tmp_path) == 5000


def test_every_attempt_at_a_shard_begins_with_a_short_window():
    events = [*shard(3), ShardAbort(None), *shard(13), ShardEnd(0)]
    assert [window.seconds for window in cut_windows(events, 5, start_short=True)] == [1, 2, 1, 5, 5, 2]


def test_a_long_first_clip_waits_for_a_whole_window():
    assert [window.seconds for window in cut_windows([*shard(4, 10), ShardEnd(0)], 30, start_short=True)] == [
        30,
        10,
    ]


@pytest.mark.parametrize(("length", "expected"), [(11, [22, 22, 11]), (13, [13] * 5), (24, [24] * 5 + [0])])
def test_a_window_ends_before_a_clip_that_would_overfill_it(length, expected):
    events = [*shard(5, length), ShardEnd(0)]
    made = list(cut_windows(events, 24))
    assert [window.seconds for window in made] == expected
    assert [id(event) for window in made for event in window.events] == list(map(id, events))


def test_a_window_under_half_full_takes_a_clip_of_any_length():
    assert [window.seconds for window in cut_windows([*shard(1, 11), shard(1, 30)[1], ShardEnd(0)], 24)] == [
        41,
        0,
    ]


def test_bursts_keep_every_event_in_order():
    events = [*shard(70), ShardAbort(None), *shard(3), ShardEnd(0), *shard(2)]
    assert list(map(id, run_in_bursts(events))) == list(map(id, events))


@pytest.mark.parametrize(
    "first",
    [[*shard(1), ShardEnd(0)], [*shard(1), ShardAbort(None)], shard(1, 100)],
    ids=["end", "abort", "long"],
)
def test_a_burst_holds_back_neither_a_shards_end_nor_a_long_clip(first):
    events = iter([*first, "the next"])
    next(run_in_bursts(events))
    assert list(events) == ["the next"]


@pytest.mark.parametrize(("capacity", "is_shared"), [(1 << 22, True), (100_000, False)])
def test_the_rank_gets_a_window_as_one_wave_and_one_draft(capacity, is_shared, monkeypatch):
    monkeypatch.setattr(mailbox, "_SLOT_BYTES", capacity)
    waves = [np.arange(length, dtype=np.float32) for length in (7, 20_001, 9_003)]
    samples = [Sample("k", 0, {}, clips={"wav": Clip(wave, len(wave), 8000, 1)}) for wave in waves]
    made = make_drafts(join_waves(cut_windows([ShardBegin(Source("a")), *samples, ShardEnd(0)])), ["mimi"])
    (window,) = filter(None, run_in_workers(made, 1))
    assert (list(map(type, window.events)), len(window.draft)) == ([ShardBegin, ShardEnd], 3)
    assert window.waves[1:] == ([7, 20_001, 9_003], [8000] * 3)
    np.testing.assert_array_equal(window.waves.samples, np.concatenate(waves))
    assert in_shared_memory(window.waves.samples) == is_shared
