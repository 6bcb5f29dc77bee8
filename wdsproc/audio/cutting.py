"""The stage that replaces a long recording by its pieces, each of which goes on as a sample.

A table may have listed the pieces already. Otherwise `--cut vad` finds them between the pauses. The recording
is decoded once, onto disk, and each piece is then read from there.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from wdsproc.audio.decoding import choose_recordings, read_member
from wdsproc.audio.destinations import DiskRecording, Mix
from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.channels import name_channel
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
from wdsproc.samples.pieces import attach_pieces, put_json
from wdsproc.samples.selection import Selection

FindSpeech = Callable[[DiskRecording, int], list[tuple[int, int]]]
"""A function that takes a recording and its rate, and returns each piece's start and stop, in samples."""

# A piece may end this far past its recording: lengths are rounded, and MP3 decoders differ by a frame or two.
_OVERSHOOT_SECONDS = 0.1


def find_piece_span(piece: Piece, samples: int, rate: int, channels: int) -> tuple[int, int]:
    """Return the samples at which a piece starts and stops in a recording of this shape.

    Raises DataError if the piece is empty, lies outside the recording, or names a channel that it lacks.
    """
    seconds = samples / rate
    end = seconds if piece.end is None else piece.end
    if not 0 <= piece.start < seconds or not 0 <= end <= seconds + _OVERSHOOT_SECONDS:
        detail = f"it is {piece.start:g} to {end:g} s of a recording of {seconds:.3f} s"
        raise DataError("bad_segment", detail)
    start = round(piece.start * rate)
    stop = min(round(end * rate), samples)
    if stop <= start:
        raise DataError("bad_segment", f"it is empty, from {piece.start:g} to {end:g} s")
    if piece.channel and max(piece.channel) >= channels:
        detail = f"it names channel {max(piece.channel)}, but the recording has 0 to {channels - 1}"
        raise DataError("bad_segment", detail)
    return start, stop


def cut_recordings(
    events: Iterable[Event], selection: Selection, find_speech: FindSpeech | None = None
) -> Iterator[Event]:
    """Replace each recording by its pieces. A sample without listed pieces is cut only by `find_speech`.

    Each `ShardEnd` gets a tally of the time in which `find_speech` found no speech.
    """
    dropped_seconds = 0.0
    for event in events:
        if isinstance(event, ShardBegin):
            dropped_seconds = 0.0
        elif isinstance(event, ShardEnd) and find_speech:
            event.tallies[VAD_DROPPED_MS] = round(1000 * dropped_seconds)
        if not isinstance(event, Sample) or not (event.pieces or find_speech):
            yield event
            continue
        sample = event
        if selection.keep_audio:
            raise UsageError(f"{sample.key} is cut into pieces, which have no file: leave out --keep-audio")

        mixes = [piece.channel for piece in sample.pieces] or [None]
        with closing(DiskRecording(mixes, selection.channels_apart)) as recording:
            try:
                field = _choose_field_to_cut(sample, selection)
                warnings = read_member(sample, field, as_audio=True, into=recording)
                yield from warnings
                if find_speech and not sample.pieces:
                    dropped_seconds += _find_pieces(
                        sample, field, recording, selection=selection, find_speech=find_speech
                    )
            except DataError as error:
                if error.code == "no_speech":
                    dropped_seconds += sample.clips[field].seconds
                yield from _drop_recording(sample, error)
                continue
            if sample.pieces:
                yield from _read_pieces(sample, field, recording)
            else:
                yield sample


def _choose_field_to_cut(sample: Sample, selection: Selection) -> str:
    """Return the field of the sample's one chosen recording. Raises DataError if it has none or several."""
    field, *other_fields = choose_recordings(sample, selection)
    if other_fields:
        detail = f"it has {field} and {other_fields[0]}: choose the one to cut with --audio-fields"
        raise DataError("bad_segment", detail)
    return field


def _drop_recording(sample: Sample, error: DataError) -> Iterator[DroppedSample]:
    """Leave out every piece of a recording for this reason, or the sample itself if it has no pieces."""
    keys = [piece.key for piece in sample.pieces] or [sample.key]
    for key in keys:
        problem = Problem(error.code, error.detail, key=key, offset=sample.offset)
        yield DroppedSample(problem, tuple(sample.members))


def _find_pieces(
    sample: Sample, field: str, recording: DiskRecording, selection: Selection, find_speech: FindSpeech
) -> float:
    """Give the sample a piece for each stretch of speech, and return the seconds that lie in no piece.

    A recording that is short enough gets no pieces. It stays whole, and so it keeps its caption.
    """
    clip = sample.clips[field]
    metadata = fields.parse_metadata(sample.members, selection.encoding)
    if clip.seconds <= (selection.max_seconds or 0):
        sample.clips = _read_clips(recording, field, clip, span=(0, clip.samples), channels=None)
        sample.channels_apart = recording.channels_apart
        sample.members = {name: member for name, member in sample.members.items() if name != field}
        if isinstance(metadata, dict):
            put_json(sample, {"recording": sample.key, "start": 0.0, "end": clip.seconds, **metadata})
        return 0.0

    spans = find_speech(recording, clip.rate)
    if not spans:
        raise DataError("no_speech", f"no speech was found in the {clip.seconds:.1f} s of {field}")
    pieces = [
        Piece(key=f"{sample.key}-{number:05d}", start=start / clip.rate, end=stop / clip.rate)
        for number, (start, stop) in enumerate(spans)
    ]
    attach_pieces(sample, pieces, metadata, selection)
    kept_samples = sum(stop - start for start, stop in spans)
    return (clip.samples - kept_samples) / clip.rate


def _read_pieces(sample: Sample, field: str, recording: DiskRecording) -> Iterator[Sample | DroppedSample]:
    """Yield each of the sample's pieces as a sample of its own, with its clips and its JSON."""
    whole = sample.clips[field]
    for piece in sample.pieces:
        try:
            start, stop = find_piece_span(piece, whole.samples, whole.rate, whole.channels)
        except DataError as error:
            yield DroppedSample(Problem(error.code, error.detail, key=piece.key, offset=sample.offset))
            continue
        if piece.end is None or round(piece.end * whole.rate) > whole.samples:
            piece.end = whole.seconds
        source_sample = sample.cut_from or {"key": sample.key}
        piece_sample = Sample(
            key=piece.key,
            offset=sample.offset,
            members={},
            clips=_read_clips(recording, field, whole, span=(start, stop), channels=piece.channel),
            channels_apart=recording.channels_apart,
            remarks=sample.remarks,
            cut_from=source_sample | {"start": start, "channel": piece.channel},
            row=sample.piece_rows.get(piece.key, sample.row),
        )
        sample.remarks = ()  # Only the first piece carries the remarks, so the receipt counts them once.
        put_json(piece_sample, piece.to_metadata())
        yield piece_sample


def _read_clips(
    recording: DiskRecording, field: str, whole: Clip, span: tuple[int, int], channels: Mix
) -> dict[str, Clip]:
    """Read a span of some `channels` of the `whole` recording, and return its clips by field.

    That is one clip with their mix, or a clip for each of them if the recording keeps its channels apart.
    """
    start, stop = span
    numbers = channels or range(whole.channels)
    if not recording.channels_apart:
        wave = recording.read(start, stop, channels)
        return {field: Clip(wave=wave, samples=stop - start, rate=whole.rate, channels=len(numbers))}
    clips = {}
    for number in sorted(numbers):
        wave = recording.read(start, stop, (number,))
        clips[name_channel(field, number)] = Clip(
            wave=wave, samples=stop - start, rate=whole.rate, channels=1
        )
    return clips
