"""Checks of a whole corpus, which catch what no layout knows: a sound that comes twice, and a wrong text.

The same sound is the same file, span and channel. Where the source leaves no doubt, one copy is left out:

- Of a held-out utterance and training data that overlaps it, the held-out one stays.
- With one text twice in training data, or twice in one split, the first stays.

Anything else is refused.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus.columns import misplaced_text
from wdsproc.corpus.origin import CorpusSource, is_watched, named_split
from wdsproc.corpus.splits import is_train
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.disk_map import DiskMap

_ROWS_FOR_COLUMNS = 1000
_Span = tuple[float, float | None, tuple[int, ...] | None]  # a start, an end and channels
_WHOLE: _Span = (0.0, None, None)


class _Use(NamedTuple):
    """One place at which a sound is listed. `number` counts the utterances of the source."""

    number: int
    name: str
    place: str
    split: str
    metadata: dict[str, Any]
    span: _Span
    stated: float | None

    @property
    def text(self) -> str | None:
        return Utterance("", "", self.metadata).text

    def overlaps(self, other: "_Use") -> bool:
        """Tell whether half of the shorter one is in both. Neighbours often share a little padding."""
        starts, ends = zip(self._times(), other._times(), strict=True)
        shortest = min(end - start for start, end in zip(starts, ends, strict=True))
        ours, theirs = self.span[2], other.span[2]
        shares_channel = ours is None or theirs is None or not set(ours).isdisjoint(theirs)
        return shares_channel and min(ends) - max(starts) >= shortest / 2

    def _times(self) -> tuple[float, float]:
        start, end, _ = self.span
        return start, end or self.stated or math.inf


class WholeChecks:
    """Is shown every utterance once, and then says which to leave out."""

    def __init__(self, origin: CorpusSource) -> None:
        self.origin = origin
        self._uses = DiskMap()
        self._first_rows: dict[str, list[dict[str, object]]] = {}

    def add(self, number: int, utterance: Utterance, sound: str) -> None:
        """`sound` is the same for all names of one file."""
        start, end = (seconds and round(seconds, 5) for seconds in (utterance.start, utterance.end))
        span = (start or 0.0, end, utterance.channel)
        self._uses.add(
            sound,
            (
                number,
                utterance.name,
                utterance.place,
                utterance.split,
                utterance.metadata,
                span,
                utterance.stated,
            ),
        )
        rows = self._first_rows.setdefault(utterance.split, [])
        if len(rows) < _ROWS_FOR_COLUMNS:
            rows.append(utterance.metadata)

    def repeats(self) -> Iterator[int]:
        """Yield the numbers of the utterances to leave out. Raise UsageError where that is open."""
        self._require_texts()
        for group in self._uses.repeated_groups():
            uses = list(map(_Use._make, group))
            held_out = [use for use in uses if not is_train(named_split(use.split))]
            firsts: dict[_Span, _Use] = {}
            for use in uses:
                why = self._why_left_out(use, held_out, firsts)
                if why:
                    noun = "row" if use.span == _WHOLE else "segment"
                    self.origin.leave_out(f"{use.name} ({use.place})", why, noun)
                    yield use.number

    def _why_left_out(self, use: _Use, held_out: list[_Use], firsts: dict[_Span, _Use]) -> str | None:
        """`held_out` are uses of the same file, and `firsts` has those that stay so far."""
        if is_watched(use.split):
            return None
        if is_train(named_split(use.split)):
            leak = next(filter(use.overlaps, held_out), None)
            if leak:
                return f"being in the held-out split {named_split(leak.split)} too"
        first = firsts.setdefault(use.span, use)
        if first is use:
            return None
        self._require_same(first, use)
        return "being listed before"

    def _require_same(self, kept: _Use, use: _Use) -> None:
        both = f"{kept.name} ({kept.place}) and {use.name} ({use.place})"
        if kept.split != use.split and not is_train(named_split(use.split)):
            raise UsageError(
                f"{both} are the same sound, in the held-out splits {named_split(kept.split)} and "
                f"{named_split(use.split)}: choose one with --split"
            )
        if kept.text == use.text:
            return
        texts = f"the texts {(kept.text or '')[:60]!r} and {(use.text or '')[:60]!r}"
        if _table_of(kept.place) != _table_of(use.place):
            raise UsageError(
                f"{both} are the same sound, with {texts}: give just one of those folders or files as the "
                "source, or choose one with --split or --kind"
            )
        raise UsageError(
            f"{both} give one recording {texts}. If its rows are parts of it, name the columns of their "
            "times start and end, in the table or with --columns. If they are several captions, list them "
            "in one row"
        )

    def _require_texts(self) -> None:
        if self.origin.settings.columns:
            return
        for rows in self._first_rows.values():
            found = misplaced_text(rows)
            if found:
                labels, sentences = found
                raise UsageError(
                    f"in {self.origin.given}, the column {labels} has a few recurring labels, and "
                    f"{sentences} has sentences, so it is in doubt which is the text: name the columns in "
                    "order with --columns, or leave one out with --drop-columns"
                )


def _table_of(place: str) -> str:
    return place.rpartition(", ")[0] or place
