"""Which samples an export has, in which split and in which part."""

import base64
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.holdout import NO_GROUP, Holdout
from wdsproc.exporting.tokens import Part, Tokens, as_marks, bits_of
from wdsproc.folder.bundles import bundles_of
from wdsproc.folder.choosing import Chooser
from wdsproc.folder.members import StoredSample
from wdsproc.folder.stored import IndexRow
from wdsproc.sequences.rows import in_chunks

_Marked = dict[str, tuple[int, str | None]]
"""By shard: how many of its samples, and their marks."""


class Divider:
    """With a condition or a holdout, workers `look` at each of `bundles` before the leader can `divide`."""

    def __init__(self, tokens: Tokens, form: Format, where: str | None, holdout: Holdout | None) -> None:
        self.tokens, self.form, self.holdout, survey = tokens, form, holdout, tokens.survey
        self.where = where
        self.chooser = None if where is None else Chooser(survey, where)
        self.sizes = {name: survey.briefs[name].counts.written for name in tokens.shards}
        self.bundles = bundles_of(survey, self.sizes) if self.chooser or holdout else []
        splits = set(map(tokens.split_of, tokens.shards))
        if holdout and not any(map(is_train, splits)):
            raise UsageError(
                f"--holdout takes its samples from training, but only {', '.join(sorted(splits))} is exported"
            )
        if holdout and form.VALIDATION in splits:
            raise UsageError(
                f"{survey.url} has a split {form.VALIDATION} already, so --holdout cannot make one: "
                "add --split train"
            )

    def digest(self) -> str:
        """Hash all that decides which samples the export has, and in which split."""
        tokens = self.tokens
        shards = [(tokens.split_of(name), tokens.survey.briefs[name].sha256) for name in tokens.shards]
        # The share that is held out counts only the samples that the format keeps.
        holdout = self.holdout and (self.holdout, type(self.form).__name__, self.form.settings())
        return hashlib.sha256(ascii((shards, self.where, holdout)).encode()).hexdigest()[:16]

    def look(self, number: int) -> dict[str, Any]:
        survey, found = self.tokens.survey, {}
        for name, rows in survey.indexes(self.bundles[number], IndexRow):
            groups: list[int] = []
            counted: list[bool] = []
            samples = survey.samples(name)
            if self.holdout and is_train(self.tokens.split_of(name)):
                samples = self._noting(self.holdout, samples, groups, counted)
            kept = self.chooser.passing(name, rows, samples) if self.chooser else [True] * len(rows)
            if self.holdout and is_train(self.tokens.split_of(name)):
                for _ in samples:  # unless the condition has read them
                    pass
            hashes = base64.b64encode(np.array(groups, np.uint64).tobytes()).decode()
            found[name] = [as_marks(kept), hashes, as_marks(counted)]
        return {"shards": found, "absent": sorted(self.chooser.absent) if self.chooser else []}

    def divide(self, looks: Callable[[], Iterator[dict[str, Any]]]) -> tuple[list[Part], int]:
        """The parts, and how many samples the condition has filtered."""
        kept: _Marked = {name: (size, None) for name, size in self.sizes.items()}
        held: _Marked = {}
        counted = (
            groups[chosen & counts] for _, chosen, groups, counts in self._shards(looks()) if len(groups)
        )
        out = self.holdout.choose(counted) if self.holdout else None
        tally = np.zeros(3, np.int64)
        for name, chosen, groups, counts in self._shards(looks()):
            if out is not None and len(groups):
                is_held = out[out.searchsorted(groups).clip(0, len(out) - 1)] == groups
                tally += (np.stack([counts, counts & is_held, counts & (groups == NO_GROUP)]) & chosen).sum(1)
                held[name] = _chosen(chosen & is_held)
                chosen &= ~is_held
            kept[name] = _chosen(chosen)
        filtered = sum(self.sizes.values()) - sum(size for size, _ in (*kept.values(), *held.values()))
        self._remark(filtered, 0 if out is None else len(out), *tally.tolist())
        return self._parts(kept, held), filtered

    def _noting(
        self, holdout: Holdout, samples: Iterator[StoredSample], groups: list[int], counted: list[bool]
    ) -> Iterator[StoredSample]:
        """Only the samples that the format will keep count towards the share."""
        for chunk in in_chunks(samples):
            groups += map(holdout.group_of, chunk)
            counted += self.form.keeps(chunk)
            yield from chunk

    def _shards(self, looks: Iterator[dict[str, Any]]) -> Iterator[tuple[str, Any, Any, Any]]:
        for look in looks:
            if self.chooser:
                self.chooser.absent.intersection_update(look["absent"])
            for name, (marks, hashes, counts) in look["shards"].items():
                groups = np.frombuffer(base64.b64decode(hashes), np.uint64)
                yield name, _flags(marks, self.sizes[name]), groups, _flags(counts, len(groups))

    def _remark(self, filtered: int, groups: int, total: int, held: int, ungrouped: int) -> None:
        note, url = self.tokens.note, self.tokens.survey.url
        if self.chooser:
            if filtered == sum(self.sizes.values()):
                raise UsageError(
                    f"--where keeps no sample of {url}; {self.chooser.remark()}".removesuffix("; ")
                )
            for remark in filter(
                None, [self.chooser.remark(), f"{count(filtered, 'sample')} filtered by --where"]
            ):
                note(remark)
        if self.holdout:
            field = self.holdout.field
            whose = f"all with {count(groups, 'value')} of {field}"
            note(f"{self.form.VALIDATION} has {held / total:.2%} of the samples: {whose}")
            if ungrouped:
                note(f"{count(ungrouped, 'sample')} with no {field} stayed in training")

    def _parts(self, kept: _Marked, held: _Marked) -> list[Part]:
        """Each split's are next to each other, in the order of the shards."""
        splits: dict[str, list[tuple[_Marked, Sequence[str]]]] = {}
        for chosen in (kept, held):
            sizes = {name: size for name, (size, _) in chosen.items()}
            for names in bundles_of(self.tokens.survey, sizes, any_number=chosen is held):
                split = self.form.VALIDATION if chosen is held else self.tokens.split_of(names[0])
                splits.setdefault(split, []).append((chosen, names))
        listed = [(split, *bundle) for split, bundles in splits.items() for bundle in bundles]
        return [
            Part(
                number,
                split,
                {name: chosen[name][1] for name in names},
                sum(chosen[name][0] for name in names),
            )
            for number, (split, chosen, names) in enumerate(listed)
        ]


def _flags(marks: str | None, size: int) -> np.ndarray:
    return np.ones(size, bool) if marks is None else bits_of(marks)[:size].astype(bool)


def _chosen(flags: np.ndarray) -> tuple[int, str | None]:
    return int(flags.sum()), as_marks(flags)
