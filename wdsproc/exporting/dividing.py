"""Which samples an export has, in which split and in which part."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.holdout import GroupCounts, Holdout
from wdsproc.exporting.tokens import Part, TokenFolder, as_marks
from wdsproc.folder.bundles import bundles_of
from wdsproc.folder.choosing import StoredSampleFilter, require_fields
from wdsproc.folder.members import StoredSample
from wdsproc.folder.stored import IndexRow

_Marked = dict[str, tuple[int, str | None]]
"""By shard: how many of its samples, and their marks."""


class Divider:
    """With a condition or a holdout, workers `look` at each of `bundles` before the leader can `divide`."""

    def __init__(self, tokens: TokenFolder, form: Format, where: str | None, holdout: Holdout | None) -> None:
        self.tokens, self.form, self.holdout, folder_state = tokens, form, holdout, tokens.folder_state
        self.where = where
        self.chooser = None if where is None else StoredSampleFilter(folder_state, where)
        self.sizes = {name: folder_state.receipt_summaries[name].counts.written for name in tokens.shards}
        self.bundles = bundles_of(folder_state, self.sizes) if self.chooser or holdout else []
        splits = set(map(tokens.split_of, tokens.shards))
        if holdout and not any(map(is_train, splits)):
            raise UsageError(
                f"--holdout takes its samples from training, but only {', '.join(sorted(splits))} is exported"
            )
        if holdout and form.VALIDATION in splits:
            raise UsageError(
                f"{folder_state.url} has a split {form.VALIDATION} already, so --holdout cannot make one: "
                "add --split train"
            )

    def digest(self) -> str:
        """Hash all that decides which samples the export has, and in which split."""
        tokens = self.tokens
        shards = [
            (tokens.split_of(name), tokens.folder_state.receipt_summaries[name].sha256)
            for name in tokens.shards
        ]
        return hashlib.sha256(ascii((shards, self.where, self.holdout)).encode()).hexdigest()[:16]

    def look(self, number: int) -> dict[str, Any]:
        """Find which samples of one bundle stay in their split, and which are held out."""
        folder_state = self.tokens.folder_state
        kept: _Marked = {}
        held: _Marked = {}
        counts = GroupCounts()
        for name, rows in folder_state.indexes(self.bundles[number], IndexRow):
            holdout = self.holdout if is_train(self.tokens.split_of(name)) else None
            groups: list[object] = []
            samples = folder_state.samples(name)
            if holdout:
                samples = _noting_groups(samples, holdout, groups)
            chosen = np.ones(len(rows), bool)
            if self.chooser:
                chosen[:] = self.chooser.passing(name, rows, samples)
            if holdout:
                for _ in samples:  # unless the condition has read them
                    pass
                is_held = np.zeros(len(rows), bool)
                is_held[chosen] = holdout.holds_out(compress(groups, chosen), counts)
                held[name] = _chosen(is_held)
                chosen &= ~is_held
            kept[name] = _chosen(chosen)
        absent = sorted(self.chooser.absent) if self.chooser else []
        return {"kept": kept, "held": held, "groups": msgspec.to_builtins(counts), "absent": absent}

    def divide(self, looks: Iterable[dict[str, Any]]) -> tuple[list[Part], int]:
        """Return the parts, and how many samples the condition has filtered."""
        kept: _Marked = {name: (size, None) for name, size in self.sizes.items()}
        held: _Marked = {}
        counts = GroupCounts()
        for look in looks:
            kept.update(look["kept"])
            held.update(look["held"])
            counts.add(msgspec.convert(look["groups"], GroupCounts))
            if self.chooser:
                self.chooser.absent.intersection_update(look["absent"])
        exported = sum(size for size, _ in (*kept.values(), *held.values()))
        filtered = sum(self.sizes.values()) - exported
        if self.chooser:
            require_fields([(self.chooser, self.tokens.shards)])
            if not exported:
                raise UsageError(f"--where keeps no sample of {self.tokens.folder_state.url}")
            self.tokens.note(f"{count(filtered, 'sample')} filtered by --where")
        if self.holdout:
            self.holdout.require_both_sides(counts)
            self._describe_holdout(self.holdout.field, counts)
        return self._parts(kept, held), filtered

    def require_both_sides(self, written_splits: Sequence[str]) -> None:
        """Refuse a holdout if the format has left out every sample on one of its sides."""
        if not self.holdout:
            return
        if self.form.VALIDATION not in written_splits:
            side, advice = self.form.VALIDATION, "larger"
        elif not any(map(is_train, written_splits)):
            side, advice = "training", "smaller"
        else:
            return
        raise UsageError(
            f"this format leaves out every sample that --holdout gives to {side}, as too long or without "
            f"text: choose a {advice} share than {self.holdout.share:g}"
        )

    def _describe_holdout(self, field: str, counts: GroupCounts) -> None:
        share = counts.held / counts.samples
        whose = f"all with {count(len(counts.held_groups), 'value')} of {field}"
        self.tokens.note(f"{self.form.VALIDATION} has {share:.2%} of the samples: {whose}")
        if counts.ungrouped:
            self.tokens.note(f"{count(counts.ungrouped, 'sample')} with no {field} stayed in training")

    def _parts(self, kept: _Marked, held: _Marked) -> list[Part]:
        """Each split's are next to each other, in the order of the shards."""
        splits: dict[str, list[tuple[_Marked, Sequence[str]]]] = {}
        for chosen in (kept, held):
            sizes = {name: size for name, (size, _) in chosen.items()}
            for names in bundles_of(self.tokens.folder_state, sizes, any_number=chosen is held):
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


def _noting_groups(
    samples: Iterator[StoredSample], holdout: Holdout, groups: list[object]
) -> Iterator[StoredSample]:
    """Add each sample's group to `groups` as it passes, so that a condition and a holdout share one read."""
    for sample in samples:
        groups.append(holdout.group_of(sample))
        yield sample


def _chosen(flags: np.ndarray) -> tuple[int, str | None]:
    return int(flags.sum()), as_marks(flags)
