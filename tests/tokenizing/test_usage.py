"""What a job says of its device: how busy it was, and what it waited for."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

from devkit.shards import speech_members, write_tar
from devkit.toy import TOY, Toy
from wdsproc import RunSettings, Selection, tokenize
from wdsproc.cli.summaries import describe_summary
from wdsproc.codecs.encoder import Encoder
from wdsproc.runtime import usage
from wdsproc.runtime.usage import WORKERS, DeviceMeter, Usage, WorkerClock, summarize_usage
from wdsproc.runtime.windows import Window, WorkerTimes
from wdsproc.storage.sources import Source


@pytest.fixture
def clock(monkeypatch):
    """Time passes only by `clock.work` and `clock.sleep`."""

    class Clock:
        wall = processor = 0.0

        def sleep(self, seconds):
            self.wall += seconds

        def work(self, seconds):
            self.wall += seconds
            self.processor += seconds

        def perf_counter(self):
            return self.wall

        def thread_time(self):
            return self.processor

    monkeypatch.setattr(usage, "time", Clock())
    return usage.time


def test_idle_time_is_booked_to_what_the_rank_and_its_workers_did(clock):
    meter = DeviceMeter(workers=4)
    meter.start(lanes_needed=1)
    clock.sleep(8)
    meter.set_idle_cause("rank")
    for worker in (1, 2, 3):  # the fourth never had a shard
        meter.note_window(WorkerTimes(worker, reading=1, decoding=2))
    clock.sleep(1)
    with meter.lane_at_work(), meter.lane_at_work():
        meter.set_idle_cause(WORKERS)
        clock.sleep(10)
    meter.set_idle_cause("writing")
    clock.sleep(3)
    waited = {"decoding": 4, "reading": 2, "shards": 2, "writing": 3, "rank": 1}
    assert meter.stop() == Usage(busy=10, waited=waited)


def test_a_cpu_is_half_busy_with_half_of_its_lanes(clock):
    meter = DeviceMeter()
    meter.start(lanes_needed=2)
    meter.set_idle_cause("shards")
    with meter.lane_at_work():
        clock.sleep(4)
    used = meter.stop()
    assert (used.busy, used.waited["shards"]) == (2, 2)


def test_only_waiting_counts_as_reading(clock):
    def read():
        clock.work(1)
        yield "from the page cache"
        clock.sleep(5)
        yield "from far away"

    def decoded(events):
        for _ in events:
            clock.work(2)
            yield Window(Source(""))

    timer = WorkerClock()
    efforts = [window.worker_times[1:] for window in timer.time_windows(decoded(timer.time_reading(read())))]
    assert efforts == [(0, 3), (5, 2)]


def test_a_rank_that_ended_early_had_run_out_of_shards():
    shares = summarize_usage([Usage(8, {"decoding": 2}), Usage(4, {})])
    waited = {"decoding": 0.1, "reading": 0, "shards": 0.3, "writing": 0, "rank": 0}
    assert shares == {"busy": 0.6, "waited_for": waited}
    assert summarize_usage([Usage()]) is None


@pytest.fixture
def job(tmp_path):
    shard = write_tar(tmp_path / "a.tar", speech_members(4))
    run = RunSettings(workers=4)
    return lambda: tokenize(shard, tmp_path / "out", TOY, selection=Selection(clip=False), run=run)


def test_a_summary_says_that_one_shard_is_too_few_for_four_workers(job):
    summary = job()
    device = json.loads(json.dumps(summary.to_json()))["run"]["device"]
    waits = device["waited_for"]
    assert device["busy"] > 0 and device["busy"] + sum(waits.values()) == pytest.approx(1)
    assert waits["shards"] >= 3 * (waits["decoding"] + waits["reading"]) * 0.999 > 0

    summary.run["device"] = {"busy": 0.29, "waited_for": {"decoding": 0.2, "shards": 0.5, "rank": 0.01}}
    assert list(describe_summary(summary))[-3:] == [
        "  device: busy 29% of the time",
        "    50% idle for lack of shards: use more, and smaller ones",
        "    20% idle for decoding: that needs more cores, or more --workers if some are free",
    ]
    assert "device" not in job().run, "a run with nothing to do"


def test_beside_a_gpu_no_thread_of_the_rank_computes_with_torchs_threads(job, monkeypatch):
    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            on_main_thread.add(function.__name__)
            return function(*arguments, **(options or {}))

    def encode(self, clips):
        in_lanes.add(torch.get_num_threads())
        return real(self, clips)

    def take(self, waves):
        with Watcher():
            return real_take(self, waves)

    on_main_thread, in_lanes, real, real_take = set(), set(), Toy.encode, Encoder.take_window
    monkeypatch.setattr(Encoder, "on_gpu", True)
    monkeypatch.setattr(Encoder, "take_window", take)
    monkeypatch.setattr(Toy, "encode", encode)
    torch.set_num_threads(3)
    try:
        assert job().samples["written"] == 4
        with ThreadPoolExecutor(1) as new_thread:
            assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(1)
    assert (on_main_thread, in_lanes) == ({"empty", "numpy"}, {1})
