"""The rows of NeMo, lhotse and YODAS, as utterances. A corpus and `--metadata` read them alike."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from wdsproc.core.errors import DataError
from wdsproc.corpus.tables import find_column
from wdsproc.corpus.utterances import Utterance

_SLACK_SECONDS = 0.011  # cuts and their supervisions are often rounded to hundredths


def seconds_of(value: Any, what: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(seconds := float(value)):
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError("bad_row", f"its {what} is {value!r}, which is no number of seconds")


def channels_of(value: Any) -> tuple[int, ...] | None:
    if value in (None, "", [], "average"):
        return None
    numbers = [str(each).removesuffix(".0") for each in (value if isinstance(value, list) else [value])]
    if not all(re.fullmatch(r"[0-9]{1,3}", each) for each in numbers):
        raise DataError("bad_row", f"its channel is {value!r}, which is no number from 0")
    return tuple(map(int, numbers))


def is_nemo(row: Mapping[str, Any], audio_column: str) -> bool:
    if "duration" not in row:  # with an `end` in its place, the row is read as any other table's
        return audio_column == "audio_filepath" and not find_column(row, "end", "end_time", "stop")
    return audio_column == "audio_filepath" or "offset" in row


def from_nemo(row: Mapping[str, Any], audio: str, name: str) -> Utterance:
    """`offset` and `duration` cut, and `channel_selector` or a number in `channel` chooses."""
    utterance = Utterance(name, audio, dict(row))
    try:
        length = None if row.get("duration") in (None, "") else seconds_of(row["duration"], "duration")
        if row.get("offset") in (None, ""):
            utterance.stated = length or None
        else:
            utterance.start = seconds_of(row["offset"], "offset")
            utterance.end = None if length is None else round(utterance.start + length, 9)
        plain = row.get("channel") if type(row.get("channel")) is int else None  # or it is a broadcaster's
        utterance.channel = channels_of(row.get("channel_selector", plain))
    except DataError as error:
        utterance.fault = error.detail
    return utterance


def is_cut(row: Mapping[str, Any]) -> bool:
    return str(row.get("type")).endswith("Cut") or {"supervisions", "duration"} <= row.keys()


def from_lhotse(cut: Mapping[str, Any], in_shar: bool = False) -> list[Utterance]:
    """One for each supervision. In Shar the cut's own sound is stored, under the cut's id."""
    name = str(cut.get("id"))
    try:
        return list(_supervised(cut, name, in_shar))
    except DataError as error:
        return [Utterance(name, name, fault=error.detail)]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        return [Utterance(name, name, fault=f"it is not a cut as lhotse writes them ({error!r})")]


def _supervised(cut: Mapping[str, Any], name: str, in_shar: bool) -> Iterator[Utterance]:
    if cut.get("type", "MonoCut") not in ("MonoCut", "MultiCut", "Cut") or not cut.get("recording"):
        raise DataError("bad_row", f"it is a {cut.get('type')} without one recording: see `cuts.save_audios`")
    recording = cut["recording"]
    changes = {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}
    if changes and not in_shar:
        raise DataError("bad_row", f"its sound is changed by {min(changes)}: see `cuts.save_audios`")
    begins, length = (
        0.0 if in_shar else seconds_of(cut["start"], "start"),
        seconds_of(cut["duration"], "duration"),
    )
    supervisions = cut.get("supervisions") or [{"start": 0, "duration": length}]
    for each in supervisions:
        start, seconds = seconds_of(each["start"], "start"), seconds_of(each["duration"], "duration")
        fills = len(supervisions) == 1 and max(abs(start), abs(seconds - length)) < _SLACK_SECONDS
        start, seconds = (begins, length) if fills else (round(begins + start, 9), seconds)
        utterance = Utterance(name if fills else str(each.get("id", name)), name, _about(cut, each))
        whole = in_shar or (start == 0 and abs(seconds - recording["duration"]) < 1e-4)
        if not (fills and whole):
            utterance.start, utterance.end = start, round(start + seconds, 9)
            utterance.metadata["recording"] = each.get("recording_id", recording["id"])
        own = channels_of(cut.get("channel")) or (0,)
        wanted = channels_of(each.get("channel")) or own
        sources: Any = (
            [{"channels": own, "source": name, "type": "file"}] if in_shar else recording["sources"]
        )
        source = next((s for s in sources if set(wanted) <= set(s["channels"])), None)
        if source is None or source["type"] not in ("file", "command"):
            fault = f"no one local file holds its channels {list(wanted)}"
            shar = "it is in Shar: give the tars to `wdsproc tokenize`, and the cuts to its --metadata"
            yield replace(utterance, fault=shar if source and source["type"] == "shar" else fault)
            continue
        utterance.audio = source["source"] + " |" * (source["type"] == "command")
        if len(wanted) < len(source["channels"]):
            utterance.channel = tuple(map(list(source["channels"]).index, wanted))
        yield utterance


def _about(cut: Mapping[str, Any], supervision: Mapping[str, Any]) -> dict[str, Any]:
    about = {**(cut.get("custom") or {}), **(supervision.get("custom") or {})}
    if (
        isinstance(about.get("texts"), list) and about["texts"]
    ):  # LibriHeavy's: the book's, then a recognizer's
        about["text"] = about["texts"][0]
    known = ("text", "speaker", "language", "gender")
    return about | {name: supervision[name] for name in known if supervision.get(name) is not None}


def is_yodas(row: Mapping[str, Any]) -> bool:
    return "audio_id" in row and isinstance(row.get("text"), dict)


def from_yodas(row: Mapping[str, Any]) -> Iterator[Utterance]:
    """A segment's id ends in its start and end, in hundredths of a second."""
    for name, text in row["text"].items():
        utterance = Utterance(name, str(row["audio_id"]), {"text": text})
        if times := re.search(r"-([0-9]{1,12})-([0-9]{1,12})$", name):
            utterance.start, utterance.end = int(times[1]) / 100, int(times[2]) / 100
        else:
            utterance.fault = "its id does not end in a start and an end"
        yield utterance


def piece_name(piece: Utterance) -> str:
    """Name a piece that has no id: its recording's name, with its start and end in milliseconds."""
    times = (f"{round(1000 * seconds):08d}" for seconds in (piece.start, piece.end) if seconds is not None)
    return "-".join([piece.name, *times, *(f"c{each}" for each in piece.channel or ())])
