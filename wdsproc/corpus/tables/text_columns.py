"""Telling from the cells alone which column holds the text.

That names the columns of a list without a header, and notices a column called `text` that holds no text.
"""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from statistics import mean
from typing import Any

from wdsproc.samples.selection import Selection

# A sentence has two words, or a few characters of a script that has no spaces between its words.
_SENTENCE = re.compile(r"\S\s+\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{4}")
_WORD_AND_SPACE = re.compile(r"[^\W\d_]{2,}\s")
_LANGUAGE_CODE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?")
_DECIMAL_NUMBER = re.compile(r"\d+[.,]\d+")
_FEWEST_ROWS = 4
_MAX_LABELS = 50
_HALF = 0.5
_CLEAR_MAJORITY = 0.7
_MIN_MEAN_WORDS = 2
_CHARACTERS_COMPARED = 200
_RESPELLING_SIMILARITY = 0.6
_MIN_TEXT_TO_LABEL_LENGTH = 1.5


def guess_column_names(rows: Sequence[Sequence[str]]) -> list[str] | None:
    """Name the columns of a list whose first column is the audio. Return None if the names are in doubt."""
    widths = [len(row) for row in rows]
    usual_width = max(set(widths), key=lambda width: (widths.count(width), width))
    rows_without_audio = [row[1:] for row in rows if len(row) == usual_width]
    columns = list(zip(*rows_without_audio, strict=True))
    if len(columns) == 1:
        return ["audio", "text"]
    if len(columns) == 2:
        first, second = columns
        if mean(map(_is_respelling, first, second)) >= _HALF:
            return ["audio", "text_original", "text"]  # LJSpeech has the written and the spoken text.
        if _are_texts_and_labels(texts=first, labels=second):
            return ["audio", "text", "speaker"]  # StyleTTS2 has this order.
        if _are_texts_and_labels(texts=second, labels=first):
            return ["audio", "speaker", "text"]  # VITS has this order.
    if len(columns) == 3:
        speakers, languages, texts = columns
        if all(map(_LANGUAGE_CODE.fullmatch, languages)) and _are_texts_and_labels(texts, labels=speakers):
            return ["audio", "speaker", "language", "text"]  # GPT-SoVITS has this order.
    return None


def find_misplaced_text(rows: Sequence[Mapping[str, Any]]) -> tuple[str, str] | None:
    """Find a caption column of a few recurring labels that stands beside a column of sentences.

    Return the names of the caption column and of the column of sentences, or None if all looks right.
    """
    columns = _collect_filled_columns(rows)
    caption_column = next((name for name in Selection.caption_fields if any(columns.get(name, ()))), None)
    if caption_column is None:
        return None
    captions = columns[caption_column]
    has_few_values = len(set(captions)) <= min(len(captions) / 2, _MAX_LABELS)
    if not has_few_values or _share_of_sentences(captions) >= _HALF:
        return None
    for name, cells in columns.items():
        is_varied = len(set(cells)) > _CLEAR_MAJORITY * len(cells)
        mean_words = mean(len(_WORD_AND_SPACE.findall(f"{cell} ")) for cell in cells)
        if is_varied and mean_words >= _MIN_MEAN_WORDS and _share_of_sentences(cells) >= _CLEAR_MAJORITY:
            return caption_column, name
    return None


def _collect_filled_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return the cells, as text, of each column in which enough rows have a string or an integer."""
    columns: dict[str, list[str]] = {}
    for row in rows:
        for name, value in row.items():
            if type(value) in (str, int):
                columns.setdefault(name, []).append(str(value))
    fewest_cells = max(len(rows) / 2, _FEWEST_ROWS)
    return {name: cells for name, cells in columns.items() if len(cells) >= fewest_cells}


def _share_of_sentences(cells: Sequence[str]) -> float:
    return mean(bool(_SENTENCE.search(cell)) for cell in cells)


def _is_respelling(written: str, spoken: str) -> bool:
    """Tell whether two cells are much the same text, as `Dr. Lee came` and `Doctor Lee came` are."""
    written = written[:_CHARACTERS_COMPARED].casefold()
    spoken = spoken[:_CHARACTERS_COMPARED].casefold()
    return SequenceMatcher(None, written, spoken, autojunk=False).ratio() > _RESPELLING_SIMILARITY


def _are_texts_and_labels(texts: Sequence[str], labels: Sequence[str]) -> bool:
    """Tell whether `texts` are sentences, and `labels` are shorter, and are single words or recur."""
    if any(map(_DECIMAL_NUMBER.fullmatch, labels)):  # Durations and scores are no speakers.
        return False
    labels_are_words = _share_of_sentences(labels) < _HALF
    only_labels_recur = len(set(labels)) <= len(labels) / 2 < len(set(texts))
    texts_are_longer = mean(map(len, texts)) >= _MIN_TEXT_TO_LABEL_LENGTH * mean(map(len, labels))
    return (
        _share_of_sentences(texts) >= _HALF and (labels_are_words or only_labels_recur) and texts_are_longer
    )
