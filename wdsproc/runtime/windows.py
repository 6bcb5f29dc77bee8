"""Runs of one shard's events: the unit in which work is queued and encoded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf

from wdsproc.folder.drafts import drafted
from wdsproc.runtime.mailbox import shared
from wdsproc.runtime.sharing import Share
from wdsproc.samples.events import Abort, Begin, Clip, End, Event, Sample
from wdsproc.storage.sources import Source

_MOST_BYTES = 32 << 20
_MOST_EVENTS = 4096
_FIRST_SECONDS = 6
_BURST_BYTES = 1 << 20  # also the most that waits here while a stream stalls
_BURST_EVENTS = 32


@dataclass
class Window:
    source: Source
    events: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    size: int = 0
    started: float = 0.0


def windows(events: Iterable[Event], seconds: float = inf, start_short: bool = False) -> Iterator[Window]:
    """Where a window ends depends only on its shard, so no split of the work can change a token.

    A window that is half full ends before a clip that would overfill it, as a job's last windows leave
    the other cores idle. One short clip goes first, which shows much sooner that the job works. A long clip
    does not go alone: an LSTM would read its weights as often for it as for a whole window.
    """
    window, first = Window(Source("")), False
    for event in events:
        if isinstance(event, Begin):
            window, first = Window(event.source), start_short
        if isinstance(event, Sample):
            length = sum(clip.seconds for clip in event.clips.values() if clip.wave is not None)
            if window.seconds >= seconds / 2 and window.seconds + length > seconds:
                yield window
                window, first = Window(window.source), False
            window.seconds += length
            window.size += sum(len(member.data) for member in event.members.values())
            for name, (wave, *about) in event.clips.items():
                if wave is not None:  # now, while it is still in the processor's caches
                    event.clips[name] = Clip(shared(wave), *about)
        window.events.append(event)
        full = window.seconds >= seconds or window.size >= _MOST_BYTES or len(window.events) >= _MOST_EVENTS
        if full or (first and 0 < window.seconds <= _FIRST_SECONDS) or isinstance(event, (End, Abort)):
            yield window
            window, first = Window(window.source), False


def with_drafts(incoming: Iterable[Window]) -> Iterator[Window]:
    """The rank's process is one for many workers, so it should have only the tokens left to write."""
    for window in incoming:
        window.events = [drafted(event) if isinstance(event, Sample) else event for event in window.events]
        yield window


def in_bursts(events: Iterable[Event]) -> Iterator[Event]:
    """Let the stages before this one run for several samples in a row, and then those after it.

    Decoding one recording empties the processor's caches, and Python is several times slower from cold.
    """
    burst: list[Event] = []
    size = 0
    for event in events:
        burst.append(event)
        if isinstance(event, Sample):
            size += sum(member.size for member in event.members.values())
            size += sum(clip.wave.nbytes for clip in event.clips.values())
        if size >= _BURST_BYTES or len(burst) >= _BURST_EVENTS or isinstance(event, (End, Abort)):
            yield from burst
            burst, size = [], 0
    yield from burst


def claimed(incoming: Iterable[Window | None], share: Share) -> Iterator[Window | None]:
    """Claim each shard as its first window is taken up, and drop the shards that others got first."""
    ours: dict[str, bool] = {}
    for window in incoming:
        if window and window.source.url not in ours:
            ours[window.source.url] = share.claim(window.source)
        yield window if window and ours[window.source.url] else None
