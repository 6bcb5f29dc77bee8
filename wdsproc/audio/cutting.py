"""The stages that turn a long recording into its pieces, each of which goes on as a sample."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from wdsproc.audio.decoding import chosen_recordings, read_member
from wdsproc.audio.destinations import DiskRecording
from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.events import (
    VAD_DROPPED_MS,
    Clip,
    DroppedSample,
    Event,
    Piece,
    Sample,
    ShardBegin,
    ShardEnd,
)
from wdsproc.samples.pieces import give_pieces, put_json
from wdsproc.samples.selection import Selection

FindSpeech = Callable[[DiskRecording, int], list[tuple[int, int]]]
_OVERSHOOT_SECONDS = 0.1  # lengths are rounded, and decoders differ by a frame or two of an MP3


def span_of(piece: Piece, samples: int, rate: int, channels: int) -> tuple[int, int]:
    """Raises DataError unless the recording has it."""
    seconds = samples / rate
    end = seconds if piece.end is None else piece.end
    if not 0 <= piece.start < seconds or not 0 <= end <= seconds + _OVERSHOOT_SECONDS:
        detail = f"it is {piece.start:g} to {end:g} s of a recording of {seconds:.3f} s"
        raise DataError("bad_segment", detail)
    start, stop = round(piece.start * rate), min(round(end * rate), samples)
    if stop <= start:
        raise DataError("bad_segment", f"it is empty, from {piece.start:g} to {end:g} s")
    if piece.channel and max(piece.channel) >= channels:
        detail = f"it names channel {max(piece.channel)}, but the recording has 0 to {channels - 1}"
        raise DataError("bad_segment", detail)
    return start, stop


def cut_recordings(
    events: Iterable[Event], selection: Selection, find_speech: FindSpeech | None = None
) -> Iterator[Event]:
    """Replace each recording by its pieces, and tally the time in which `find_speech` finds none."""
    dropped_seconds = 0.0
    for event in events:
        if isinstance(event, ShardBegin):
            dropped_seconds = 0.0
        elif isinstance(event, ShardEnd) and find_speech:
            event.tallies[VAD_DROPPED_MS] = round(1000 * dropped_seconds)
        if not isinstance(event, Sample) or not (event.pieces or find_speech):
            yield event
            continue
        if selection.keep_audio:
            raise UsageError(f"{event.key} is cut into pieces, which have no file: leave out --keep-audio")
        with closing(DiskRecording([piece.channel for piece in event.pieces] or [None])) as tape:
            try:
                field, *others = chosen_recordings(event, selection)
                if others:
                    detail = f"it has {field} and {others[0]}: choose the one to cut with --audio-fields"
                    raise DataError("bad_segment", detail)
                yield from read_member(event, field, as_audio=True, into=tape)
                if find_speech and not event.pieces:
                    dropped_seconds += _find_pieces(event, field, tape, selection, find_speech)
            except DataError as error:
                if error.code == "no_speech":
                    dropped_seconds += event.clips[field].seconds
                for key in [piece.key for piece in event.pieces] or [event.key]:
                    yield DroppedSample(
                        Problem(error.code, error.detail, key, event.offset), tuple(event.members)
                    )
                continue
            yield from _pieces(event, field, tape) if event.pieces else [event]


def _find_pieces(
    sample: Sample, field: str, tape: DiskRecording, selection: Selection, find_speech: FindSpeech
) -> float:
    """Give a recording its pieces, and return the seconds that lie in none of them.

    One that is short enough stays whole, with its caption.
    """
    clip, metadata = sample.clips[field], fields.metadata_of(sample.members, selection.encoding)
    if clip.seconds > (selection.max_seconds or 0):
        if not (spans := find_speech(tape, clip.rate)):
            raise DataError("no_speech", f"no speech was found in the {clip.seconds:.1f} s of {field}")
        pieces = [
            Piece(f"{sample.key}-{n:05d}", a / clip.rate, b / clip.rate) for n, (a, b) in enumerate(spans)
        ]
        give_pieces(sample, pieces, metadata, selection)
        kept_samples = sum(stop - start for start, stop in spans)
        return (clip.samples - kept_samples) / clip.rate
    sample.clips[field] = clip._replace(wave=tape.read(0, clip.samples))
    sample.members = {f: each for f, each in sample.members.items() if f != field}
    if isinstance(metadata, dict):
        put_json(sample, {"recording": sample.key, "start": 0.0, "end": clip.seconds, **metadata})
    return 0.0


def _pieces(recording: Sample, field: str, tape: DiskRecording) -> Iterator[Sample | DroppedSample]:
    _, samples, rate, channels = recording.clips[field]
    for piece in recording.pieces:
        try:
            start, stop = span_of(piece, samples, rate, channels)
        except DataError as error:
            yield DroppedSample(Problem(error.code, error.detail, piece.key, recording.offset))
            continue
        if piece.end is None or round(piece.end * rate) > samples:
            piece.end = samples / rate
        clip = Clip(
            tape.read(start, stop, piece.channel), stop - start, rate, len(piece.channel or ()) or channels
        )
        sample = Sample(piece.key, recording.offset, {}, clips={field: clip}, remarks=recording.remarks)
        origin = recording.cut_from or {"key": recording.key}
        sample.cut_from, recording.remarks = origin | {"start": start, "channel": piece.channel}, ()
        sample.row = recording.piece_rows.get(piece.key, recording.row)
        put_json(sample, piece.described())
        yield sample
