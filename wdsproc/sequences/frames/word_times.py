"""Read the times of one speaker's words from a sample's JSON, in the forms that aligners and ASR write.

    alignments                 [["Hi", [0.5, 0.8], "SPEAKER_MAIN"], ...]          moshi-finetune
    words, word_segments       [{"word": "Hi", "start": 0.5, "end": 0.8}, ...]    Whisper, WhisperX
    segments                   [{"words": [...]}, ...]                            Whisper, WhisperX
    chunks                     [{"text": "Hi", "timestamp": [0.5, 0.8]}, ...]     transformers

A word in the wrong place would teach a model nonsense without any sign. So whatever is in doubt raises
`UnusableWords`, and the sample is left out by name.
"""

import math
from typing import Any, NamedTuple

from wdsproc.core.errors import DataError
from wdsproc.core.text import is_unicode
from wdsproc.samples import fields
from wdsproc.samples.metadata import get_field, tidy_label
from wdsproc.sequences.frames.spec import MoshiSpec

_WORD_LISTS = ("alignments", "words", "word_segments", "segments", "chunks")
_SLACK_SECONDS = 0.5  # A word may begin this far outside the sound, since aligners are not exact.
_WHISPER_WINDOW_SECONDS = 30  # Whisper pads a piece to this length, and may hear words in the padding.
_MAX_WORD_SECONDS = 30  # A longer word shows that the times are in another unit.
_MAX_PARTS_OF_WORD = 2  # French sets punctuation apart. An entry with more parts is a phrase.
_MIN_OVERLAP_SECONDS = 0.2  # `--cut vad` keeps this much of a pause, and ASR often begins a word in a pause.


class UnusableWords(Exception):
    """The sample's words cannot be placed. `reason` is a key in `LEFT_OUT_REASONS`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Word(NamedTuple):
    """A word with its times in seconds. `end` is None where transformers has left a last word open."""

    text: str
    start: float
    end: float | None
    speaker: str | None = None
    channel: str | None = None


class _Piece(NamedTuple):
    """The times in a recording between which a sample was cut."""

    start: float
    end: float


def read_words(metadata: Any, seconds: float, spec: MoshiSpec) -> list[Word]:
    """Return the main speaker's words in order, timed from the start of a sample that lasts `seconds`."""
    name, entries = _find_entries(metadata)
    words = [_parse_entry(entry) for entry in entries]
    own_words = _keep_main_speaker(words, spec, needs_label=name == "alignments")
    overrun = max((word.start for word in words), default=0) - seconds
    piece = _find_piece(metadata, seconds)
    times_from = get_field(metadata, "times_from") or spec.times_from
    if times_from not in (None, "piece", "recording"):
        raise UnusableWords("unclear_times")

    if piece is None or times_from == "piece":
        if overrun > _SLACK_SECONDS:
            raise UnusableWords("bad_word_times")
    else:
        # Times that fit in the piece may be its own. They may also be its recording's, which a piece
        # inherits, if the speaker falls silent early.
        could_be_own = overrun <= (_SLACK_SECONDS if name == "alignments" else _WHISPER_WINDOW_SECONDS)
        if times_from is None and could_be_own and own_words and piece.start > 0:
            raise UnusableWords("unclear_times")
        own_words = _cut_out_piece(own_words, piece)
    return sorted(own_words, key=lambda word: word.start)


def _find_entries(metadata: Any) -> tuple[str, list[Any]]:
    """Return the name of the first list of words that the JSON has, and its entries."""
    for name in _WORD_LISTS:
        entries = get_field(metadata, name)
        if isinstance(entries, str):  # A cell of a CSV table can hold a list only as JSON.
            try:
                entries = fields.parse_json(entries)
            except DataError:
                continue
        if not isinstance(entries, list):
            continue
        if name != "segments":
            return name, entries
        word_lists = [get_field(segment, "words") for segment in entries]
        if all(isinstance(words, list) for words in word_lists):
            return name, [word for words in word_lists for word in words]
    raise UnusableWords("no_word_times")


def _parse_entry(entry: Any) -> Word:
    """Return the word in one entry of a list, whichever form that has."""
    text: Any
    match entry:
        case [text, [start, end], speaker]:
            word = Word(text, start, end, speaker=_name_label(speaker))
        case dict():
            times = entry.get("timestamp") or [entry.get("start"), entry.get("end")]
            if not isinstance(times, list) or len(times) != 2:
                raise UnusableWords("bad_word_times")
            text = entry.get("word", entry.get("text"))
            word = Word(
                text=text,
                start=times[0],
                end=times[1],
                speaker=_name_label(entry.get("speaker")),
                channel=_name_label(entry.get("channel")),
            )
            if isinstance(word.text, str) and len(word.text.split()) > _MAX_PARTS_OF_WORD:
                raise UnusableWords("no_word_times")
        case _:
            raise UnusableWords("bad_word_times")

    if not isinstance(word.text, str) or not _is_number(word.start) or word.start < -_SLACK_SECONDS:
        raise UnusableWords("bad_word_times")
    if word.end is not None and not (_is_number(word.end) and word.end - word.start <= _MAX_WORD_SECONDS):
        raise UnusableWords("bad_word_times")
    if not is_unicode(word.text):
        raise UnusableWords("bad_text")
    return word._replace(text=word.text.strip())


def _keep_main_speaker(words: list[Word], spec: MoshiSpec, needs_label: bool) -> list[Word]:
    """Return the words of the side that the model learns to speak.

    Unless the list `needs_label`, the words of a single speaker are taken to be that side's.
    """
    if words and all(word.channel is not None and word.channel.isdecimal() for word in words):
        return [word for word in words if word.channel == str(spec.channels[0])]
    speakers = {word.speaker for word in words}
    if spec.main_speaker in speakers and None not in speakers:
        return [word for word in words if word.speaker == spec.main_speaker]
    # WhisperX gives some words no speaker.
    is_one_speaker = len(speakers - {None}) <= 1 and len({word.channel for word in words}) <= 1
    if words and (needs_label or not is_one_speaker):
        raise UnusableWords("unclear_speaker")
    return words


def _find_piece(metadata: Any, seconds: float) -> _Piece | None:
    """Return where the sample lies in a longer recording, or None if its JSON does not say so.

    A corpus that is cut already may give such times too, but in another unit, or of something else.
    """
    start = get_field(metadata, "start")
    end = get_field(metadata, "end")
    if not _is_number(start):
        return None
    if _is_number(end) and abs(end - start - seconds) <= _SLACK_SECONDS:
        return _Piece(start, end)
    if end is None and get_field(metadata, "recording") is not None:  # It lasts to its recording's end.
        return _Piece(start, start + seconds)
    return None


def _cut_out_piece(words: list[Word], piece: _Piece) -> list[Word]:
    """Return the words of a recording that belong to one of its pieces, timed from the start of that."""
    kept = []
    for word in words:
        end = None
        if word.end is not None:
            end = word.end - piece.start
        reaches_in = end is not None and end > _MIN_OVERLAP_SECONDS
        if word.start < piece.end and (word.start >= piece.start or reaches_in):
            kept.append(word._replace(start=word.start - piece.start, end=end))
    return kept


def _name_label(label: Any) -> str | None:
    if label is None:
        return None
    return str(tidy_label(label))


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
