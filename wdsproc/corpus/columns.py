"""Telling which column of a list without a header is the text, and noticing a text that is none."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from statistics import mean
from typing import Any

from wdsproc.samples.selection import Selection

# Two words, or a few characters of a script that has no spaces between its words.
_SENTENCE = re.compile(r"\S\s+\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{4}")
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?")
_DECIMAL = re.compile(r"\d+[.,]\d+")
_FEWEST_ROWS = 4
_MAX_LABELS = 50


def name_columns(rows: Sequence[Sequence[str]]) -> list[str] | None:
    """Name the columns of a list whose first column is the audio. Return None if that is in doubt.

    LJSpeech has the written and the spoken text, StyleTTS2 the text and the speaker, VITS the speaker and
    the text, and GPT-SoVITS the speaker, the language and the text.
    """
    widths = [len(row) for row in rows]
    width = max(set(widths), key=lambda each: (widths.count(each), each))
    columns = list(zip(*(row[1:] for row in rows if len(row) == width), strict=True))
    if len(columns) == 1:
        return ["audio", "text"]
    if len(columns) == 2:
        first, second = columns
        if mean(map(_is_respelling, first, second)) >= 0.5:
            return ["audio", "text_original", "text"]
        if _is_text_beside(first, second):
            return ["audio", "text", "speaker"]
        if _is_text_beside(second, first):
            return ["audio", "speaker", "text"]
    if (
        len(columns) == 3
        and all(map(_LANGUAGE.fullmatch, columns[1]))
        and _is_text_beside(columns[2], columns[0])
    ):
        return ["audio", "speaker", "language", "text"]
    return None


def misplaced_text(rows: Sequence[Mapping[str, Any]]) -> tuple[str, str] | None:
    """Find a caption column of a few recurring labels that stands beside a column of sentences.

    Returns the names of the two.
    """
    strings: dict[str, list[str]] = {}
    for row in rows:
        for name, value in row.items():
            if type(value) in (str, int):
                strings.setdefault(name, []).append(str(value))
    full = {
        name: values for name, values in strings.items() if len(values) >= max(len(rows) / 2, _FEWEST_ROWS)
    }
    caption = next((name for name in Selection.caption_fields if any(full.get(name, ()))), None)
    if caption is None:
        return None
    labels = set(full[caption])
    if len(labels) > min(len(full[caption]) / 2, _MAX_LABELS) or _share_of_sentences(full[caption]) >= 0.5:
        return None
    for name, values in full.items():
        is_varied = len(set(values)) > 0.7 * len(values)
        has_words = mean(len(re.findall(r"[^\W\d_]{2,}\s", f"{value} ")) for value in values) >= 2
        if is_varied and has_words and _share_of_sentences(values) >= 0.7:
            return caption, name
    return None


def _share_of_sentences(cells: Sequence[str]) -> float:
    return mean(bool(_SENTENCE.search(cell)) for cell in cells)


def _is_respelling(written: str, spoken: str) -> bool:
    return (
        SequenceMatcher(None, written[:200].casefold(), spoken[:200].casefold(), autojunk=False).ratio() > 0.6
    )


def _is_text_beside(text: Sequence[str], other: Sequence[str]) -> bool:
    """Tell whether `text` holds sentences, and `other` only short labels that are single words or recur."""
    is_label = _share_of_sentences(other) < 0.5 or len(set(other)) <= len(other) / 2 < len(set(text))
    is_label = is_label and not any(map(_DECIMAL.fullmatch, other))  # durations and scores are no speakers
    is_longer = mean(map(len, text)) >= 1.5 * mean(map(len, other))
    return _share_of_sentences(text) >= 0.5 and is_label and is_longer
