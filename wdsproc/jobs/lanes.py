"""Encoding several windows at once, each on a thread of its own.

On a CPU each lane has one core, which scales better than splitting every small product. On a GPU
there are two, each with a CUDA stream, so that one's copies and host work overlap the other's compute.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import torch

from wdsproc.codecs.devices import keep_freed_memory
from wdsproc.codecs.encoder import Encoder
from wdsproc.jobs.windows import Window
from wdsproc.samples import fields
from wdsproc.shards.events import Sample

_GPU_LANES = 2
_CPU_SECONDS_PER_LANE = 500  # in flight; very long clips then take turns, which bounds memory
_WAITING_PER_LANE = 8  # finished windows that wait for an earlier one


def encode_windows(
    incoming: Iterable[Window | None], encoder: Encoder
) -> Generator[Window | None, None, None]:
    """The windows in their order, their samples now holding arrays. None passes through."""
    threads, on_gpu = torch.get_num_threads(), encoder.device.type == "cuda"
    lanes = 1 if not encoder.thread_safe else _GPU_LANES if on_gpu else threads
    budget = float("inf") if on_gpu else lanes * _CPU_SECONDS_PER_LANE
    keep_freed_memory()

    def begin_lane() -> None:
        torch.set_num_threads(1 if encoder.thread_safe else threads)
        torch.set_flush_denormal(encoder.thread_safe)  # subnormals slow an Intel CPU many times over
        if on_gpu:
            torch.cuda.set_device(encoder.device)
            torch.cuda.synchronize()  # the weights were copied on another stream
            torch.cuda.set_stream(torch.cuda.Stream())

    pool = ThreadPoolExecutor(lanes, "wdsproc-lane", begin_lane)
    pending: deque[tuple[Future[None], Window]] = deque()
    try:
        for window in incoming:
            if window:
                window.started = time.time()
                pending.append((pool.submit(encode_window, window, encoder), window))
            else:
                yield None
            while True:
                while pending and pending[0][0].done():
                    yield _finished(*pending.popleft())
                running = {future: each.seconds for future, each in pending if not future.done()}
                busy = len(running) >= lanes or sum(running.values()) >= budget
                if not busy and len(pending) < _WAITING_PER_LANE * lanes:
                    break
                wait(running, return_when=FIRST_COMPLETED)
        while pending:
            yield _finished(*pending.popleft())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(threads)


def encode_window(window: Window, encoder: Encoder) -> None:
    places = [(event, field) for event in window.events if isinstance(event, Sample) for field in event.clips]
    if not places:
        return
    results = encoder([(sample.clips[field].wave, sample.clips[field].rate) for sample, field in places])
    for info, arrays in zip(encoder.infos, results, strict=True):
        for (sample, field), array in zip(places, arrays, strict=True):
            name = token_field(field, info.name)
            sample.arrays[name], sample.frames[name] = array, array.shape[info.axes.index("frames")]
    for sample, field in places:
        sample.clips[field] = sample.clips[field]._replace(wave=None)


def token_field(audio_field: str, stream: str) -> str:
    return f"{fields.stem(audio_field)}{stream}.npy"


def _finished(future: Future[None], window: Window) -> Window:
    future.result()
    return window
