"""The stages that decode a sample's recordings, parse its other members, and filter it by length.

`tokenize`, `check` and `repair` all read a member through `read_member`, so they agree on what is bad.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from wdsproc.audio.destinations import Destination, Memory
from wdsproc.audio.recordings import decode_audio
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.captions import rewrite_as_utf8
from wdsproc.samples.channels import name_channel
from wdsproc.samples.events import Clip, Event, Sample, apply_to_samples
from wdsproc.samples.selection import Selection
from wdsproc.tar.scanner import MemberState


def read_member(
    sample: Sample,
    field: str,
    as_audio: bool,
    into: Destination | None = None,
    encoding: str | None = None,
    max_seconds: float | None = None,
) -> list[Problem]:
    """Decode a member into `sample.clips`, or parse it into `sample.parsed`, and return its warnings.

    A recording's sound goes `into` that destination, and by default into its clip. Arrays and images are only
    checked. Raises DataError if the member is bad.
    """
    member = sample.members[field]
    extension = fields.extension(field)
    warnings: Sequence[tuple[str, str]] = ()  # Each is a problem code and a detail.
    # A member near damage in the tar is believed only if its content proves itself whole.
    is_proven_whole = False
    try:
        if as_audio:
            decoded = decode_audio(member.data, into, max_seconds)
            sample.clips[field] = decoded.clip
            is_proven_whole = decoded.checksummed
            warnings = decoded.warnings
        elif extension in fields.JSON or extension in fields.TEXT:
            if extension in fields.JSON:
                text = fields.read_text(member.data, "bad_json", encoding)
                sample.parsed[field] = fields.parse_json(text)
                is_proven_whole = True
            else:
                text = fields.read_text(member.data, "bad_text", encoding)
                sample.parsed[field] = text
            if text.encode() != member.data:
                warnings = [("text_encoding", "it is not plain UTF-8")]
        elif extension == "npy":
            fields.npy_layout(member.data)
        elif extension in fields.IMAGE and not fields.check_image(member.data):
            detail = f"it is no JPEG, PNG, WebP, GIF or BMP; it begins {member.data[:16]!r}"
            warnings = [("unknown_image", detail)]
    except DataError as error:
        code = error.code if member.state is MemberState.WHOLE else "broken_member"
        raise DataError(code, f"{member.name}: {error.detail}") from error
    if member.state is MemberState.DOUBTFUL and not is_proven_whole:
        raise DataError("broken_member", f"{member.name}: {member.state.value}")

    first_details: dict[str, str] = {}
    for code, detail in warnings:
        first_details.setdefault(code, detail)
    return [
        Problem(code, f"{member.name}: {detail}", key=sample.key, offset=member.offset)
        for code, detail in sorted(first_details.items())
    ]


def choose_recordings(sample: Sample, selection: Selection) -> list[str]:
    """Return the fields of the recordings to encode. Raises DataError if the sample lacks a wanted one.

    Without `--audio-fields`, these are all of its audio fields. With it, names that share a stem, such as
    `flac` and `wav`, are alternatives, while each stem, such as `en.` and `fr.`, is needed.
    """
    audio_fields = fields.find_audio_fields(sample.members)
    if selection.audio_fields is None:
        if not audio_fields:
            raise _missing_audio_error(sample, "audio")
        return audio_fields

    # `en` is short for `en.flac`, unless the sample has a field named just `en`.
    field_by_name = {fields.stem(field).lower().removesuffix("."): field for field in audio_fields}
    field_by_name |= {field.lower(): field for field in sample.members}

    alternatives_by_stem = defaultdict(list)
    for given_name in selection.audio_fields:
        name = given_name.lower().lstrip(".")
        stem = fields.stem(name) if fields.extension(name) in fields.AUDIO else name
        alternatives_by_stem[stem].append(name)

    chosen_fields = []
    for alternatives in alternatives_by_stem.values():
        present_fields = [field_by_name[name] for name in alternatives if name in field_by_name]
        if not present_fields:
            raise _missing_audio_error(sample, " or ".join(alternatives))
        if present_fields[0] not in chosen_fields:
            chosen_fields.append(present_fields[0])
    return chosen_fields


def _missing_audio_error(sample: Sample, wanted: str) -> DataError:
    return DataError("missing_audio", f"it has no {wanted} field, only {', '.join(sample.members)}")


def decode_members(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Decode each sample's chosen recordings to clips, and parse its other members.

    The warnings about a sample's sound come just before the sample. Its audio members are removed, unless
    `selection.keep_audio` is set.
    """
    audio_warnings: list[Problem] = []

    def decode_sample(sample: Sample) -> None:
        """Read the members of one sample, and put its sound's warnings in `audio_warnings`."""
        # A sample that has been through the cutting stage may have its clip already.
        chosen_fields = [] if sample.clips else choose_recordings(sample, selection)
        unwanted_fields = [
            field for field in fields.find_audio_fields(sample.members) if field not in chosen_fields
        ]
        memories = {field: Memory(selection.channels_apart) for field in chosen_fields}
        for field in list(sample.members):
            if field in unwanted_fields and not selection.keep_audio:
                continue
            warnings = read_member(
                sample,
                field,
                as_audio=field in chosen_fields,
                into=memories.get(field),
                encoding=selection.encoding,
                max_seconds=selection.max_seconds,
            )
            if field in chosen_fields:
                audio_warnings.extend(warnings)
            elif field in sample.parsed and (warnings or selection.encoding):
                rewrite_as_utf8(sample, field, selection.encoding)
        if selection.channels_apart and chosen_fields:
            sample.clips = _separate_channels(sample.clips, memories)
            sample.channels_apart = True
        if not selection.keep_audio:
            for field in {*chosen_fields, *unwanted_fields}:
                del sample.members[field]

    for event in apply_to_samples(events, decode_sample):
        yield from audio_warnings
        audio_warnings.clear()
        yield event


def _separate_channels(recordings: dict[str, Clip], memories: dict[str, Memory]) -> dict[str, Clip]:
    """Return a clip for each channel of each recording, whose sound is in the memory under the same field."""
    clips = {}
    for field, whole in recordings.items():
        for channel in range(whole.channels):
            wave = memories[field].pop_channel(channel)
            clips[name_channel(field, channel)] = whole._replace(wave=wave, channels=1)
    return clips


def filter_by_length(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Leave out each sample that has a clip below `min_seconds` or above `max_seconds`."""

    def check_lengths(sample: Sample) -> None:
        for field, clip in sample.clips.items():
            detail = f"{field} is {clip.seconds:.3f} s long"
            if selection.min_seconds is not None and clip.seconds < selection.min_seconds:
                raise DataError("below_min_seconds", detail)
            if selection.max_seconds is not None and clip.seconds > selection.max_seconds:
                raise DataError("above_max_seconds", detail)

    return apply_to_samples(events, check_lengths)
