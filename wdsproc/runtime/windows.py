"""Windows, and the stages that make and change them.

A window is consecutive events of one shard. It is the unit in which work is queued and encoded:

    cut_windows > join_waves > make_drafts      in a worker
    claim_shards > (encode) > (publish)         in the rank's process
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from wdsproc.folder.drafts import Draft, list_member_warnings, make_draft
from wdsproc.folder.streams import token_field
from wdsproc.runtime.mailbox import join_shared, share_wave
from wdsproc.runtime.sharing import RankShare
from wdsproc.samples.arrays import PackedTokens, Waves
from wdsproc.samples.events import Clip, Event, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.storage.sources import Source

_WINDOW_MEMBER_BYTES = 32 << 20
_WINDOW_EVENTS = 4096
_SHORT_WINDOW_SECONDS = 6
_BURST_MEMBER_BYTES = 1 << 20  # This is also the most that waits in a burst while a stream stalls.
_BURST_WAVE_BYTES = 4 << 20
_BURST_EVENTS = 32


class WorkerTimes(NamedTuple):
    """The seconds that a worker has spent on one window."""

    worker: int = 0  # its process id
    reading: float = 0.0  # waiting for its input
    decoding: float = 0.0  # everything else


@dataclass
class Window:
    """Consecutive events of one shard. Each later stage fills in a field.

    Attributes:
        seconds: The length of all its clips that are to be encoded.
        member_bytes: The size of all its samples' members, and of the tokens that they have kept.
        started: The time at which the rank took it up for encoding.
        offset: How many bytes into its source its last sample lies.
        waves: The sound of all its clips, which `join_waves` takes out of the samples.
        draft: Its part of the output tar and index, which `make_drafts` puts in place of the samples.
        tokens: For each codec, the tokens of all its clips.
    """

    source: Source
    events: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    member_bytes: int = 0
    started: float = 0.0
    offset: int | None = None
    waves: Waves | None = None
    draft: Draft | None = None
    tokens: Sequence[PackedTokens] = ()
    worker_times: WorkerTimes = WorkerTimes()


def cut_windows(events: Iterable[Event], seconds: float = inf, start_short: bool = False) -> Iterator[Window]:
    """Group the events into windows of about `seconds` of sound.

    Where a window ends depends only on its shard, so no split of the work can change a token. A window that
    is half full ends before a clip that would overfill it, as a job's last windows leave other cores idle.

    With `start_short`, a shard's first clip goes alone if it is short, which shows much sooner that the job
    works. A long clip does not go alone: an LSTM reads its weights as often for it as for a whole window.
    """
    window = Window(Source(""))
    may_be_short = False
    for event in events:
        if isinstance(event, ShardBegin):
            window = Window(event.source)
            may_be_short = start_short
        if isinstance(event, Sample):
            sample_seconds = sum(clip.seconds for clip in event.clips.values() if clip.wave is not None)
            if window.seconds >= seconds / 2 and window.seconds + sample_seconds > seconds:
                yield window
                window = Window(window.source)
                may_be_short = False
            window.seconds += sample_seconds
            window.offset = event.offset
            window.member_bytes += sum(len(member.data) for member in event.members.values())
            for kept in event.kept_tokens.values():
                window.member_bytes += sum(tokens.whole.nbytes for tokens in kept)
            # Each wave is copied to shared memory now, while it is still in the processor's caches.
            for name, clip in event.clips.items():
                if clip.wave is not None:
                    event.clips[name] = Clip(share_wave(clip.wave), clip.samples, clip.rate, clip.channels)
        window.events.append(event)
        is_full = (
            window.seconds >= seconds
            or window.member_bytes >= _WINDOW_MEMBER_BYTES
            or len(window.events) >= _WINDOW_EVENTS
        )
        is_short_start = may_be_short and 0 < window.seconds <= _SHORT_WINDOW_SECONDS
        if is_full or is_short_start or isinstance(event, (ShardEnd, ShardAbort)):
            yield window
            window = Window(window.source)
            may_be_short = False


def join_waves(windows: Iterable[Window]) -> Iterator[Window]:
    """Move the sound of each window's samples into one array."""
    for window in windows:
        window.waves = _take_waves(window)
        yield window


def make_drafts(windows: Iterable[Window], streams: Sequence[str] = ()) -> Iterator[Window]:
    """Put one draft in place of each window's samples, with holes for the tokens of the codecs in `streams`.

    The rank's process is one for many workers, so it should have only the tokens left to write. Of a sample,
    only its warnings stay among the events.
    """
    for window in windows:
        window.draft = make_draft(_list_samples(window), streams)
        window.events = _replace_samples_by_warnings(window.events)
        yield window


def hand_out_tokens(windows: Iterable[Window | None], streams: Sequence[str]) -> Iterator[Event]:
    """Yield the events of encoded windows, each sample with its own tokens among its `arrays`."""
    for window in windows:
        if window is None:
            continue
        clips = [(sample, name) for sample in _list_samples(window) for name in sample.clips]
        encoded_streams = streams if clips else []  # A window without sound has no tokens.
        for stream, tokens in zip(encoded_streams, window.tokens, strict=True):
            for (sample, name), array in zip(clips, tokens.split_by_clip(), strict=True):
                sample.arrays[token_field(name, stream)] = array
        yield from window.events


def run_in_bursts(events: Iterable[Event]) -> Iterator[Event]:
    """Let the stages before this one run for several samples in a row, and then the stages after it.

    Decoding one recording empties the processor's caches, and Python is several times slower from cold.
    """
    burst: list[Event] = []
    member_bytes = 0
    wave_bytes = 0
    for event in events:
        burst.append(event)
        if isinstance(event, Sample):
            member_bytes += sum(member.size for member in event.members.values())
            wave_bytes += sum(clip.wave.nbytes for clip in event.clips.values())
        is_full = (
            member_bytes >= _BURST_MEMBER_BYTES
            or wave_bytes >= _BURST_WAVE_BYTES
            or len(burst) >= _BURST_EVENTS
        )
        if is_full or isinstance(event, (ShardEnd, ShardAbort)):
            yield from burst
            burst = []
            member_bytes = 0
            wave_bytes = 0
    yield from burst


def claim_shards(windows: Iterable[Window | None], share: RankShare) -> Iterator[Window | None]:
    """Claim each shard as its first window is taken up.

    If another rank has claimed the shard first, None takes the place of each of its windows.
    """
    is_claimed: dict[str, bool] = {}  # by a source's address, whether this rank got it
    for window in windows:
        if window and window.source.url not in is_claimed:
            is_claimed[window.source.url] = share.claim(window.source)
        if window and is_claimed[window.source.url]:
            yield window
        else:
            yield None


def _list_samples(window: Window) -> list[Sample]:
    return [event for event in window.events if isinstance(event, Sample)]


def _replace_samples_by_warnings(events: list[Event]) -> list[Event]:
    """Return the events with each sample's warnings, for the receipt, in the place of that sample."""
    remaining: list[Event] = []
    for event in events:
        if isinstance(event, Sample):
            remaining += list_member_warnings(event)
        else:
            remaining.append(event)
    return remaining


def _take_waves(window: Window) -> Waves:
    """Return the sound of the window's clips to encode, end to end. Each clip keeps all but its wave."""
    clips: list[Clip] = []
    for sample in _list_samples(window):
        clips += [clip for name, clip in sample.clips.items() if name not in sample.kept_tokens]
        sample.clips = {
            name: Clip(None, clip.samples, clip.rate, clip.channels) for name, clip in sample.clips.items()
        }
    return Waves(
        samples=join_shared([clip.wave for clip in clips]),
        lengths=[len(clip.wave) for clip in clips],
        rates=[clip.rate for clip in clips],
    )
