"""Turning the manifest rows of NeMo, lhotse and YODAS into utterances.

A corpus and `--metadata` both come here, so that they read such rows alike.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wdsproc.core.errors import DataError
from wdsproc.corpus.tables.records import find_column
from wdsproc.corpus.utterances import Utterance

# Sums of times are rounded to this many decimals, which removes the noise of floating-point addition.
SUM_DECIMALS = 9
_CUT_SLACK_SECONDS = 0.011  # Cuts and their supervisions are often rounded to hundredths.
_RECORDING_SLACK_SECONDS = 1e-4


def parse_seconds(value: Any, column: str) -> float:
    """Return a cell as a finite number of seconds, or raise a DataError that names its `column`."""
    if not isinstance(value, bool):
        try:
            seconds = float(value)
        except (TypeError, ValueError, OverflowError):
            seconds = math.nan
        if math.isfinite(seconds):
            return seconds
    raise DataError("bad_row", f"its {column} is {value!r}, which is no number of seconds")


def parse_channels(value: Any) -> tuple[int, ...] | None:
    """Return the channels in a cell that has one number or a list, or None if the cell asks for all."""
    if value in (None, "", [], "average"):
        return None
    items = value if isinstance(value, list) else [value]
    numbers = [str(item).removesuffix(".0") for item in items]
    if not all(re.fullmatch(r"[0-9]{1,3}", number) for number in numbers):
        raise DataError("bad_row", f"its channel is {value!r}, which is no number from 0")
    return tuple(map(int, numbers))


def make_piece_name(piece: Utterance) -> str:
    """Name a piece that has no id, by its recording, its times in milliseconds, and its channels."""
    parts = [piece.name]
    for seconds in (piece.start, piece.end):
        if seconds is not None:
            parts.append(f"{round(1000 * seconds):08d}")
    for channel in piece.channel or ():
        parts.append(f"c{channel}")
    return "-".join(parts)


# NeMo


def is_nemo_row(row: Mapping[str, Any], audio_column: str) -> bool:
    if "duration" in row:
        return audio_column == "audio_filepath" or "offset" in row
    # A row with an end in place of its duration is read as any other table's.
    return audio_column == "audio_filepath" and not find_column(row, "end", "end_time", "stop")


def parse_nemo_row(row: Mapping[str, Any], audio: str, name: str) -> Utterance:
    """Make a row's utterance, with the span in `offset` and `duration`, and the channel that it selects."""
    utterance = Utterance(name=name, audio=audio, metadata=dict(row))
    try:
        duration = None
        if row.get("duration") not in (None, ""):
            duration = parse_seconds(row["duration"], "duration")
        if row.get("offset") in (None, ""):
            utterance.stated_duration = duration or None
        else:
            utterance.start = parse_seconds(row["offset"], "offset")
            if duration is not None:
                utterance.end = round(utterance.start + duration, SUM_DECIMALS)
        channel = row.get("channel")
        if type(channel) is not int:  # Any other `channel` names a broadcaster.
            channel = None
        utterance.channel = parse_channels(row.get("channel_selector", channel))
    except DataError as error:
        utterance.fault = error.detail
    return utterance


# lhotse


def is_lhotse_cut(row: Mapping[str, Any]) -> bool:
    return str(row.get("type")).endswith("Cut") or {"supervisions", "duration"} <= row.keys()


def parse_lhotse_cut(cut: Mapping[str, Any], in_shar: bool = False) -> list[Utterance]:
    """Return one utterance for each supervision of a cut, or one with a fault if the cut cannot be used.

    `in_shar` is for lhotse's Shar format, whose tars hold each cut's own sound under the cut's id.
    """
    cut_id = str(cut.get("id"))
    try:
        return list(_parse_supervisions(cut, cut_id, in_shar))
    except DataError as error:
        fault = error.detail
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        fault = f"it is not a cut as lhotse writes them ({error!r})"
    return [Utterance(name=cut_id, audio=cut_id, fault=fault)]


def _parse_supervisions(cut: Mapping[str, Any], cut_id: str, in_shar: bool) -> Iterator[Utterance]:
    """Yield a cut's utterances. A single supervision that fills its cut takes the cut's id and span."""
    if cut.get("type", "MonoCut") not in ("MonoCut", "MultiCut", "Cut") or not cut.get("recording"):
        raise DataError("bad_row", f"it is a {cut.get('type')} without one recording: see `cuts.save_audios`")
    recording = cut["recording"]
    transforms = {transform["name"] for transform in recording.get("transforms") or ()} - {"Resample"}
    if transforms and not in_shar:
        raise DataError("bad_row", f"its sound is changed by {min(transforms)}: see `cuts.save_audios`")
    cut_start = 0.0 if in_shar else parse_seconds(cut["start"], "start")
    cut_duration = parse_seconds(cut["duration"], "duration")

    supervisions = cut.get("supervisions") or [{"start": 0, "duration": cut_duration}]
    for supervision in supervisions:
        offset = parse_seconds(supervision["start"], "start")  # This counts from the start of the cut.
        duration = parse_seconds(supervision["duration"], "duration")
        mismatch = max(abs(offset), abs(duration - cut_duration))
        fills_cut = len(supervisions) == 1 and mismatch < _CUT_SLACK_SECONDS
        if fills_cut:
            name = cut_id
            start = cut_start
            duration = cut_duration
        else:
            name = str(supervision.get("id", cut_id))
            start = round(cut_start + offset, SUM_DECIMALS)
        utterance = Utterance(name=name, audio=cut_id, metadata=_supervision_metadata(cut, supervision))

        fills_recording = in_shar or (
            start == 0 and abs(duration - recording["duration"]) < _RECORDING_SLACK_SECONDS
        )
        if not (fills_cut and fills_recording):
            utterance.start = start
            utterance.end = round(start + duration, SUM_DECIMALS)
            utterance.metadata["recording"] = supervision.get("recording_id", recording["id"])

        cut_channels = parse_channels(cut.get("channel")) or (0,)
        channels = parse_channels(supervision.get("channel")) or cut_channels
        if in_shar:
            audio_sources = [{"channels": cut_channels, "source": cut_id, "type": "file"}]
        else:
            audio_sources = recording["sources"]
        _choose_audio_source(utterance, audio_sources, channels)
        yield utterance


def _choose_audio_source(
    utterance: Utterance, audio_sources: Sequence[Mapping[str, Any]], channels: tuple[int, ...]
) -> None:
    """Point the utterance to the one file or command that has all its `channels`, or give it a fault.

    lhotse numbers channels across all files of a recording, while an utterance counts within its own file.
    """
    source = next((source for source in audio_sources if set(channels) <= set(source["channels"])), None)
    if source is not None and source["type"] == "shar":
        utterance.fault = "it is in Shar: give the tars to `wdsproc tokenize`, and the cuts to its --metadata"
        return
    if source is None or source["type"] not in ("file", "command"):
        utterance.fault = f"no one local file holds its channels {list(channels)}"
        return
    # The sum also raises TypeError for a source that is no text, which rejects the cut.
    command_mark = " |" if source["type"] == "command" else ""
    utterance.audio = source["source"] + command_mark
    if len(channels) < len(source["channels"]):
        file_channels = list(source["channels"])
        utterance.channel = tuple(file_channels.index(channel) for channel in channels)


def _supervision_metadata(cut: Mapping[str, Any], supervision: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the custom fields of a cut and its supervision with the supervision's standard fields."""
    metadata = {**(cut.get("custom") or {}), **(supervision.get("custom") or {})}
    # LibriHeavy has two texts: first the book's, and then a recognizer's.
    texts = metadata.get("texts")
    if isinstance(texts, list) and texts:
        metadata["text"] = texts[0]
    for name in ("text", "speaker", "language", "gender"):
        if supervision.get(name) is not None:
            metadata[name] = supervision[name]
    return metadata


# YODAS


def is_yodas_row(row: Mapping[str, Any]) -> bool:
    return "audio_id" in row and isinstance(row.get("text"), dict)


def parse_yodas_row(row: Mapping[str, Any]) -> Iterator[Utterance]:
    """Yield the segments of one recording. Each id ends in a start and an end, in hundredths of a second."""
    for name, text in row["text"].items():
        utterance = Utterance(name=name, audio=str(row["audio_id"]), metadata={"text": text})
        times = re.search(r"-([0-9]{1,12})-([0-9]{1,12})$", name)
        if times:
            utterance.start = int(times[1]) / 100
            utterance.end = int(times[2]) / 100
        else:
            utterance.fault = "its id does not end in a start and an end"
        yield utterance
