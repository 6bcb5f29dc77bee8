"""From the loader's stages to the rank's process: bursts, windows and the mailbox."""

import numpy as np
import pytest

from wdsproc.jobs import mailbox
from wdsproc.jobs.windows import in_bursts, windows
from wdsproc.jobs.workers import in_workers
from wdsproc.shards.events import Abort, Begin, Clip, End, Sample
from wdsproc.shards.sources import Source


def shard(count, seconds=1):
    clip = Clip(np.zeros(16000 * seconds, np.float32), 16000 * seconds, 16000, 1)
    return [Begin(Source("a")), *(Sample(str(n), 0, {}, clips={"wav": clip}) for n in range(count))]


def arrays(number):
    odd = np.full(4097, number, np.uint8)
    odd.flags.writeable = False
    waves = [np.arange(length, dtype=np.float32) + number for length in (0, 5, 2000, 300_000, 3000)]
    return [odd, *waves, np.asfortranarray(np.eye(40, 50) * number)]


@pytest.mark.parametrize("capacity", [1 << 16, 1 << 22, 1 << 62], ids=["small", "large", "refused"])
def test_arrays_come_whole_and_outlast_later_items(capacity, monkeypatch):
    monkeypatch.setattr(mailbox, "_CAPACITY", capacity)
    items = list(filter(None, in_workers(map(arrays, range(5)), 1)))
    assert len(items) == 5
    for number, item in enumerate(items):
        for got, sent in zip(item, arrays(number), strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)
            assert got.flags.aligned and got.flags.writeable == sent.flags.writeable


def test_every_attempt_at_a_shard_begins_with_a_short_window():
    events = [*shard(3), Abort(None), *shard(13), End(0)]
    assert [window.seconds for window in windows(events, 5, start_short=True)] == [1, 2, 1, 5, 5, 2]


def test_a_long_first_clip_waits_for_a_whole_window():
    assert [window.seconds for window in windows([*shard(4, 10), End(0)], 30, start_short=True)] == [30, 10]


@pytest.mark.parametrize(("length", "expected"), [(11, [22, 22, 11]), (13, [13] * 5), (24, [24] * 5 + [0])])
def test_a_window_ends_before_a_clip_that_would_overfill_it(length, expected):
    events = [*shard(5, length), End(0)]
    made = list(windows(events, 24))
    assert [window.seconds for window in made] == expected
    assert [id(event) for window in made for event in window.events] == list(map(id, events))


def test_a_window_under_half_full_takes_a_clip_of_any_length():
    assert [window.seconds for window in windows([*shard(1, 11), shard(1, 30)[1], End(0)], 24)] == [41, 0]


def test_bursts_keep_every_event_in_order():
    events = [*shard(70), Abort(None), *shard(3), End(0), *shard(2)]
    assert list(map(id, in_bursts(events))) == list(map(id, events))


@pytest.mark.parametrize(
    "first", [[*shard(1), End(0)], [*shard(1), Abort(None)], shard(1, 100)], ids=["end", "abort", "long"]
)
def test_a_burst_holds_back_neither_a_shards_end_nor_a_long_clip(first):
    events = iter([*first, "the next"])
    next(in_bursts(events))
    assert list(events) == ["the next"]
