"""The stages that read a sample's members. `tokenize`, `check` and `repair` all use `read_member`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from wdsproc.audio.containers.parts import Doubt
from wdsproc.audio.destinations import Destination
from wdsproc.audio.recordings import decode_audio
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.captions import to_utf8
from wdsproc.samples.events import Event, Sample, each_sample
from wdsproc.samples.selection import Selection
from wdsproc.tar.scanner import State


def read_member(
    sample: Sample,
    field: str,
    as_audio: bool,
    into: Destination | None = None,
    encoding: str | None = None,
    max_seconds: float | None = None,
) -> list[Problem]:
    """Fill in `sample.clips` or `sample.parsed`, and return the member's warnings. Raises DataError.

    A recording's sound goes `into` that destination, and by default into its clip.
    """
    member, kind = sample.members[field], fields.extension(field)
    doubts, vouched = list[Doubt](), False
    try:
        if as_audio:
            sample.clips[field], vouched, doubts = decode_audio(member.data, into, max_seconds)
        elif kind in fields.JSON or kind in fields.TEXT:
            vouched = kind in fields.JSON
            text = fields.read_text(member.data, "bad_json" if vouched else "bad_text", encoding)
            sample.parsed[field] = fields.parse_json(text) if vouched else text
            doubts = [("text_encoding", "it is not plain UTF-8")] if text.encode() != member.data else []
        elif kind == "npy":
            fields.npy_layout(member.data)
        elif kind in fields.IMAGE and not fields.check_image(member.data):
            doubts = [
                ("unknown_image", f"it is no JPEG, PNG, WebP, GIF or BMP; it begins {member.data[:16]!r}")
            ]
    except DataError as error:
        code = error.code if member.state is State.WHOLE else "broken_member"
        raise DataError(code, f"{member.name}: {error.detail}") from error
    if member.state is State.DOUBTFUL and not vouched:
        raise DataError("broken_member", f"{member.name}: {member.state.value}")
    first = dict(reversed(doubts))  # of each kind
    return [
        Problem(code, f"{member.name}: {first[code]}", sample.key, member.offset) for code in sorted(first)
    ]


def chosen_recordings(sample: Sample, selection: Selection) -> list[str]:
    """Wanted fields with one stem (`flac`, `wav`) are alternatives; each stem (`en.`, `fr.`) is needed."""
    audio = fields.audio_among(sample.members)
    if selection.audio_fields is None:
        found, missing = audio, [] if audio else ["audio"]
    else:
        # `en` is short for `en.flac`.
        known = {fields.stem(f).lower()[:-1]: f for f in audio} | {f.lower(): f for f in sample.members}
        groups = defaultdict(list)
        for name in (name.lower().lstrip(".") for name in selection.audio_fields):
            groups[fields.stem(name) if fields.extension(name) in fields.AUDIO else name].append(name)
        present = {" or ".join(names): [known[n] for n in names if n in known] for names in groups.values()}
        found = list(dict.fromkeys(choices[0] for choices in present.values() if choices))
        missing = [wanted for wanted, choices in present.items() if not choices]
    if missing:
        raise DataError("missing_audio", f"it has no {missing[0]} field, only {', '.join(sample.members)}")
    return found


def decode_members(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Decode the chosen recordings to mono and parse the rest. Audio members go unless they are kept."""
    cautions: list[Problem] = []

    def change(sample: Sample) -> None:
        chosen = [] if sample.clips else chosen_recordings(sample, selection)  # cutting has decoded it
        unwanted = [field for field in fields.audio_among(sample.members) if field not in chosen]
        for field in list(sample.members):
            if field in unwanted and not selection.keep_audio:
                continue
            warnings = read_member(
                sample,
                field,
                as_audio=field in chosen,
                encoding=selection.encoding,
                max_seconds=selection.max_seconds,
            )
            if field in chosen:
                cautions.extend(warnings)
            elif field in sample.parsed and (warnings or selection.encoding):
                to_utf8(sample, field, selection.encoding)
        if not selection.keep_audio:
            for field in {*chosen, *unwanted}:
                del sample.members[field]

    for event in each_sample(events, change):
        yield from cautions
        cautions.clear()
        yield event


def filter_by_length(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    def change(sample: Sample) -> None:
        for field, clip in sample.clips.items():
            length = f"{field} is {clip.seconds:.3f} s long"
            if selection.min_seconds is not None and clip.seconds < selection.min_seconds:
                raise DataError("below_min_seconds", length)
            if selection.max_seconds is not None and clip.seconds > selection.max_seconds:
                raise DataError("above_max_seconds", length)

    return each_sample(events, change)
