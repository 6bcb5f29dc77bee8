"""Runs of one shard's events: the unit in which work is queued and encoded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from wdsproc.folder.drafts import Draft, draft_of, warnings_of
from wdsproc.folder.streams import token_field
from wdsproc.runtime.mailbox import joined, shared
from wdsproc.runtime.sharing import RankShare
from wdsproc.samples.arrays import PackedTokens, Waves
from wdsproc.samples.events import Clip, Event, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.storage.sources import Source

_MAX_BYTES = 32 << 20
_MAX_EVENTS = 4096
_FIRST_SECONDS = 6
_BURST_BYTES = 1 << 20  # of members; also the most that waits here while a stream stalls
_BURST_WAVE_BYTES = 4 << 20
_BURST_EVENTS = 32


class WorkerTimes(NamedTuple):
    """The seconds that the process `worker` spent on a window: waiting for its input, and on all else."""

    worker: int = 0
    reading: float = 0.0
    decoding: float = 0.0


@dataclass
class Window:
    """Later stages move the samples' sound to `waves` and the rest of them to `draft`, and add `tokens`.

    `offset` is how far into its source the last sample lies.
    """

    source: Source
    events: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    size: int = 0
    started: float = 0.0
    offset: int | None = None
    waves: Waves | None = None
    draft: Draft | None = None
    tokens: Sequence[PackedTokens] = ()
    effort: WorkerTimes = WorkerTimes()


def windows(events: Iterable[Event], seconds: float = inf, start_short: bool = False) -> Iterator[Window]:
    """Where a window ends depends only on its shard, so no split of the work can change a token.

    A window that is half full ends before a clip that would overfill it, as a job's last windows leave
    the other cores idle. One short clip goes first, which shows much sooner that the job works. A long clip
    does not go alone: an LSTM would read its weights as often for it as for a whole window.
    """
    window, first = Window(Source("")), False
    for event in events:
        if isinstance(event, ShardBegin):
            window, first = Window(event.source), start_short
        if isinstance(event, Sample):
            length = sum(clip.seconds for clip in event.clips.values() if clip.wave is not None)
            if window.seconds >= seconds / 2 and window.seconds + length > seconds:
                yield window
                window, first = Window(window.source), False
            window.seconds += length
            window.offset = event.offset
            window.size += sum(len(member.data) for member in event.members.values())
            for name, (wave, *about) in event.clips.items():
                if wave is not None:  # now, while it is still in the processor's caches
                    event.clips[name] = Clip(shared(wave), *about)
        window.events.append(event)
        full = window.seconds >= seconds or window.size >= _MAX_BYTES or len(window.events) >= _MAX_EVENTS
        if (
            full
            or (first and 0 < window.seconds <= _FIRST_SECONDS)
            or isinstance(event, (ShardEnd, ShardAbort))
        ):
            yield window
            window, first = Window(window.source), False


def join_waves(incoming: Iterable[Window]) -> Iterator[Window]:
    """Move the sound of each window's samples into one array."""
    for window in incoming:
        window.waves = _take_waves(window)
        yield window


def with_drafts(incoming: Iterable[Window], streams: Sequence[str] = ()) -> Iterator[Window]:
    """Put one draft in place of each window's samples, with holes for the tokens of the codecs `streams`.

    The rank's process is one for many workers, so it should have only the tokens left to write.
    """
    for window in incoming:
        window.draft = draft_of(_samples(window), streams)
        window.events = [
            kept
            for event in window.events
            for kept in (warnings_of(event) if isinstance(event, Sample) else [event])
        ]
        yield window


def hand_out_tokens(incoming: Iterable[Window | None], streams: Sequence[str]) -> Iterator[Event]:
    """Give the events of encoded windows, each sample with its own tokens among its `arrays`."""
    for window in filter(None, incoming):
        clips = [(sample, name) for sample in _samples(window) for name in sample.clips]
        encoded_streams = streams if clips else []  # a window without sound has no tokens
        for stream, tokens in zip(encoded_streams, window.tokens, strict=True):
            for (sample, name), array in zip(clips, tokens.of_each_clip(), strict=True):
                sample.arrays[token_field(name, stream)] = array
        yield from window.events


def in_bursts(events: Iterable[Event]) -> Iterator[Event]:
    """Let the stages before this one run for several samples in a row, and then those after it.

    Decoding one recording empties the processor's caches, and Python is several times slower from cold.
    """
    burst: list[Event] = []
    size = wave_size = 0
    for event in events:
        burst.append(event)
        if isinstance(event, Sample):
            size += sum(member.size for member in event.members.values())
            wave_size += sum(clip.wave.nbytes for clip in event.clips.values())
        full = size >= _BURST_BYTES or wave_size >= _BURST_WAVE_BYTES or len(burst) >= _BURST_EVENTS
        if full or isinstance(event, (ShardEnd, ShardAbort)):
            yield from burst
            burst = []
            size = wave_size = 0
    yield from burst


def claimed(incoming: Iterable[Window | None], share: RankShare) -> Iterator[Window | None]:
    """Claim each shard as its first window is taken up, and drop the shards that others got first."""
    ours: dict[str, bool] = {}
    for window in incoming:
        if window and window.source.url not in ours:
            ours[window.source.url] = share.claim(window.source)
        yield window if window and ours[window.source.url] else None


def _samples(window: Window) -> list[Sample]:
    return [event for event in window.events if isinstance(event, Sample)]


def _take_waves(window: Window) -> Waves:
    clips: list[Clip] = []
    for sample in _samples(window):
        clips += sample.clips.values()
        sample.clips = {name: Clip(None, *about) for name, (_, *about) in sample.clips.items()}
    return Waves(
        samples=joined([clip.wave for clip in clips]),
        lengths=[len(clip.wave) for clip in clips],
        rates=[clip.rate for clip in clips],
    )
