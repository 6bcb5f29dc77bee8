"""Checks of a whole corpus, which catch what no layout knows: a sound that comes twice, and a wrong text.

The same sound means the same file, span and channel. Where the corpus leaves no doubt, one copy is left out:

- If training data overlaps a held-out utterance, the held-out utterance stays.
- If a sound comes twice with one text, in training data or in one split, the first copy stays.

Any other repeat is refused.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_train, is_watched, plain_split_name
from wdsproc.corpus.tables.text_columns import find_misplaced_text
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.disk_map import DiskMap

_ROWS_TO_JUDGE_COLUMNS = 1000
_TIME_DECIMALS = 5
_MAX_TEXT_SHOWN = 60


class _Span(NamedTuple):
    """A part of a recording, in seconds. None stands for the recording's end, or for all its channels."""

    start: float
    end: float | None
    channels: tuple[int, ...] | None


_WHOLE_RECORDING = _Span(start=0.0, end=None, channels=None)


class _Mention(NamedTuple):
    """One place at which the corpus lists a sound.

    `number` is the utterance's position in the listing. The other fields are those of the `Utterance`.
    """

    number: int
    name: str
    place: str
    split: str
    metadata: dict[str, Any]
    stated: float | None
    span: _Span

    @property
    def text(self) -> str | None:
        return Utterance(name="", audio="", metadata=self.metadata).text

    @property
    def end(self) -> float:
        return self.span.end or self.stated or math.inf

    @property
    def is_training_data(self) -> bool:
        return is_train(plain_split_name(self.split))

    def overlaps(self, other: "_Mention") -> bool:
        """Tell whether half of the shorter span lies in both. Neighbours often share a little padding."""
        channels = self.span.channels
        other_channels = other.span.channels
        if channels is not None and other_channels is not None and set(channels).isdisjoint(other_channels):
            return False
        shorter_seconds = min(self.end - self.span.start, other.end - other.span.start)
        shared_seconds = min(self.end, other.end) - max(self.span.start, other.span.start)
        return shared_seconds >= shorter_seconds / 2


class CorpusChecks:
    """Sees every utterance once, through `add`, and then says in `find_repeats` which ones to leave out."""

    def __init__(self, corpus: CorpusSource) -> None:
        self._corpus = corpus
        self._mentions_by_sound = DiskMap()
        self._first_rows_by_split: dict[str, list[dict[str, object]]] = {}

    def add(self, number: int, utterance: Utterance, sound_id: str) -> None:
        """Remember the `number`th utterance. `sound_id` must be the same for all names of one file."""
        start = round(utterance.start or 0.0, _TIME_DECIMALS)
        end = utterance.end
        if end:
            end = round(end, _TIME_DECIMALS)
        # Plain tuples are quicker to pickle, and only the few sounds that repeat are made into `_Mention`s.
        mention = (
            number,
            utterance.name,
            utterance.place,
            utterance.split,
            utterance.metadata,
            utterance.stated_duration,
            (start, end, utterance.channel),
        )
        self._mentions_by_sound.add(sound_id, mention)
        first_rows = self._first_rows_by_split.setdefault(utterance.split, [])
        if len(first_rows) < _ROWS_TO_JUDGE_COLUMNS:
            first_rows.append(utterance.metadata)

    def find_repeats(self) -> Iterator[int]:
        """Yield the numbers of the utterances to leave out, and record each as left out.

        Raise UsageError if it is in doubt which copy of a sound should stay, or which column is the text.
        """
        self._require_plausible_texts()
        for group in self._mentions_by_sound.repeated_groups():
            mentions = [_Mention._make((*values, _Span(*span))) for *values, span in group]
            yield from self._find_repeats_among(mentions)

    def _find_repeats_among(self, mentions: list[_Mention]) -> Iterator[int]:
        """Yield the numbers to leave out among the mentions of one file."""
        held_out = [mention for mention in mentions if not mention.is_training_data]
        kept_by_span: dict[_Span, _Mention] = {}
        for mention in mentions:
            reason = self._reason_to_leave_out(mention, held_out, kept_by_span)
            if reason:
                noun = "row" if mention.span == _WHOLE_RECORDING else "segment"
                self._corpus.leave_out(f"{mention.name} ({mention.place})", reason, noun)
                yield mention.number

    def _reason_to_leave_out(
        self, mention: _Mention, held_out: list[_Mention], kept_by_span: dict[_Span, _Mention]
    ) -> str | None:
        """Return why a mention must go. If it may stay, add it to `kept_by_span` and return None."""
        if is_watched(mention.split):
            return None  # A watched split is not written anyway.
        if mention.is_training_data:
            for other in held_out:
                if mention.overlaps(other):
                    return f"being in the held-out split {plain_split_name(other.split)} too"
        kept = kept_by_span.setdefault(mention.span, mention)
        if kept is mention:
            return None
        _require_plain_repeat(kept, mention)
        return "being listed before"

    def _require_plausible_texts(self) -> None:
        """Refuse a caption column that holds a few labels while another column holds sentences."""
        if self._corpus.settings.columns:
            return
        for rows in self._first_rows_by_split.values():
            columns = find_misplaced_text(rows)
            if columns:
                label_column, sentence_column = columns
                raise UsageError(
                    f"in {self._corpus.given_path}, the column {label_column} has a few recurring labels, "
                    f"and {sentence_column} has sentences, so it is in doubt which is the text: "
                    "name the columns "
                    "in order with --columns, or leave one out with --drop-columns"
                )


def _require_plain_repeat(kept: _Mention, repeat: _Mention) -> None:
    """Raise UsageError if leaving out the `repeat` would lose a text, or a sample of a held-out split."""
    both = f"{kept.name} ({kept.place}) and {repeat.name} ({repeat.place})"
    if kept.split != repeat.split and not repeat.is_training_data:
        raise UsageError(
            f"{both} are the same sound, in the held-out splits {plain_split_name(kept.split)} and "
            f"{plain_split_name(repeat.split)}: choose one with --split"
        )
    if kept.text == repeat.text:
        return
    kept_text = (kept.text or "")[:_MAX_TEXT_SHOWN]
    repeat_text = (repeat.text or "")[:_MAX_TEXT_SHOWN]
    texts = f"the texts {kept_text!r} and {repeat_text!r}"
    if _file_of(kept.place) != _file_of(repeat.place):
        raise UsageError(
            f"{both} are the same sound, with {texts}: give just one of those folders or files as the "
            "source, or choose one with --split or --kind"
        )
    raise UsageError(
        f"{both} give one recording {texts}. If its rows are parts of it, name the columns of their "
        "times start and end, in the table or with --columns. If they are several captions, list them "
        "in one row"
    )


def _file_of(place: str) -> str:
    """Return `train.csv` for a place such as `train.csv, line 7`."""
    return place.rpartition(", ")[0] or place
