"""What surrounds the codec in the rank's process: pools of windows before it, and writing after it."""

# ruff: noqa: F811 - fixtures are imported by name

import threading
import weakref

import numpy as np
import pytest

from devkit.forked import LONG_SECONDS
from devkit.seeded import sound
from devkit.shards import speech_members, tars_of, write_tar
from devkit.toy import TOY, Toy
from tests.support.cluster import site  # noqa: F401
from wdsproc import CodecSettings, RunSettings, Selection, WdsprocError, tokenize
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.registry import CODECS, CodecEntry
from wdsproc.folder.sink import ShardSink
from wdsproc.runtime.usage import DeviceMeter
from wdsproc.runtime.windows import Window
from wdsproc.samples.arrays import Waves
from wdsproc.samples.events import ShardEnd
from wdsproc.storage.sources import Source
from wdsproc.tokenizing import capacity, lanes
from wdsproc.tokenizing.lanes import encode_windows

RATE = 24000
NO_CLIP = Selection(clip=False)


@pytest.fixture
def encodec(tiny_weights):
    return CodecSettings("encodec", tiny_weights("encodec"), device="cpu")


@pytest.fixture
def pools(monkeypatch):
    """Pools of 1 s, as a GPU's kernels ask for longer ones. It lists the windows in each call."""
    sizes, encode = [], Encoder.encode
    monkeypatch.setattr(Kernels, "pool_seconds", 1.0)
    monkeypatch.setattr(
        Encoder, "encode", lambda self, sounds: sizes.append(len(sounds)) or encode(self, sounds)
    )
    return sizes


def clips(number):
    """0.3 s, in two clips."""
    return [(sound(length, RATE, number), RATE) for length in (2400 + number, 4800 - number)]


def window(number):
    return Window(Source(str(number)), seconds=0.3, waves=Waves.from_clips(clips(number)))


def without_sound():
    return Window(Source("end"), [ShardEnd(0)], waves=Waves.from_clips([]))


def encoded(windows, encoder):
    return encode_windows(windows, encoder, DeviceMeter())


def test_pooled_windows_keep_their_order_and_their_own_codes(encodec, pools):
    encoder = Encoder([encodec])
    given = [*map(window, range(5)), without_sound(), window(6)]
    done = list(encoded(given, encoder))
    assert pools == [4, 3] and list(map(id, done)) == list(map(id, given))
    for number in (0, 1, 2, 3, 4, 6):
        (alone,), (pooled,) = encoder(clips(number)), done[number].tokens
        for ours, codes in zip(pooled.split_by_clip(), alone, strict=True):
            np.testing.assert_array_equal(ours, codes)


def test_a_pool_goes_when_the_input_stalls_and_a_window_without_sound_does_not_wait(encodec, pools):
    given = [window(0), window(1), None, without_sound(), window(3)]
    assert len(list(filter(None, encoded(given, Encoder([encodec]))))) == 4
    assert pools == [2, 1, 1]


def test_a_pool_is_bounded_by_the_ranks_part_of_the_memory_too(encodec, pools, monkeypatch):
    monkeypatch.setattr(capacity, "usable_memory", lambda: 8 * 16 * 50_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    list(encoded(map(window, range(4)), Encoder([encodec])))
    assert pools == [2, 2]


def test_one_pool_waits_for_a_busy_lane_and_holds_no_wave_of_the_workers(encodec, pools, monkeypatch):
    def incoming():
        for number in range(20):
            made = window(number)
            assert not any(wave() is not None for wave in waves)
            waves.append(weakref.ref(made.waves.samples))
            yield made

    def wait(*arguments, **options):
        taken.append(len(waves))
        gate.set()
        return real_wait(*arguments, **options)

    gate, waves, taken, real_wait, encode = threading.Event(), [], [], lanes.wait, Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: gate.wait(LONG_SECONDS) and encode(*arguments))
    monkeypatch.setattr(lanes, "wait", wait)
    assert len(list(encoded(incoming(), Encoder([encodec])))) == 20
    assert taken[0] == 8, "the pool in the only lane, and the next"


def test_a_job_writes_the_same_with_pools_across_its_workers_shards(encodec, site, request):
    def tars(name):
        tokenize(site.source, site.folder / name, encodec, selection=NO_CLIP, run=RunSettings(workers=2))
        return tars_of(site.folder / name)

    alone, sizes = tars("alone"), request.getfixturevalue("pools")
    assert tars("pooled") == alone and len(alone) == len(site.shards) and max(sizes) > 1


@pytest.fixture
def many_windows(tmp_path, monkeypatch):
    """Runs a job on one shard of eight windows."""
    monkeypatch.setitem(CODECS, "toy", CodecEntry(TOY, cpu_window_seconds=0.1))
    shard = write_tar(tmp_path / "a.tar", speech_members(8))
    return lambda: tokenize(shard, tmp_path / "out", "toy", selection=NO_CLIP)


def test_the_codec_goes_on_while_a_window_is_written(many_windows, monkeypatch):
    def encode(self, clips):
        if len(calls := self.__dict__.setdefault("calls", [])) == 3:
            ahead.set()
        calls.append(clips)
        return real(self, clips)

    ahead, real, add_window = threading.Event(), Toy.encode, ShardSink.add_window
    monkeypatch.setattr(Toy, "encode", encode)
    monkeypatch.setattr(ShardSink, "add_window", lambda *both: ahead.wait(LONG_SECONDS) and add_window(*both))
    assert many_windows().samples["written"] == 8


def test_nothing_is_published_after_a_write_that_failed(many_windows, tmp_path, monkeypatch):
    def add_window(sink, problems, draft, tokens):
        if '"s06"' in draft.index_format:  # so late that the shard's end is queued behind it
            raise OSError("No space left on device")
        real(sink, problems, draft, tokens)

    real = ShardSink.add_window
    monkeypatch.setattr(ShardSink, "add_window", add_window)
    with pytest.raises(WdsprocError, match="No space left"):
        many_windows()
    assert not tars_of(tmp_path / "out") and not list(tmp_path.glob("out/__wdsproc__/tmp/.*"))
