"""Decide which samples an export has, in which split and in which part."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.holdout import GroupCounts, Holdout
from wdsproc.exporting.parts import Part, SampleMask, encode_mask
from wdsproc.exporting.tokens import TokenFolder
from wdsproc.folder.bundles import make_bundles
from wdsproc.folder.filtering import StoredSampleFilter, require_fields
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow


class ShardChoice(NamedTuple):
    """How many samples of one shard are chosen, and which."""

    samples: int
    mask: SampleMask


class BundleChoice(Struct):
    """What the condition and the holdout make of the samples of one bundle of shards.

    Attributes:
        kept: The samples that stay in their split, by shard.
        held: The samples that are held out for validation, by shard.
        groups: What the holdout has counted.
        absent: The fields of the condition that no sample has had so far.
    """

    kept: dict[str, ShardChoice]
    held: dict[str, ShardChoice]
    groups: GroupCounts
    absent: list[str]


class Division(NamedTuple):
    """The parts of an export, and the number of samples that the condition has filtered."""

    parts: list[Part]
    filtered: int


class Divider:
    """Applies `--where` and `--holdout`, and cuts the samples that remain into parts.

    Workers first `choose_samples` in each of `bundles`, which are runs of shards. The leader can then
    `divide`. Without a condition and a holdout there is nothing to choose, and `bundles` is empty.
    """

    def __init__(
        self, tokens: TokenFolder, export_format: Format[Any], where: str | None, holdout: Holdout | None
    ) -> None:
        folder_state = tokens.folder_state
        self._tokens = tokens
        self._validation_split = export_format.VALIDATION
        self._where = where
        self._holdout = holdout
        self._filter: StoredSampleFilter | None = None
        if where is not None:
            self._filter = StoredSampleFilter(folder_state, where)
        self._sample_counts = {
            shard: folder_state.receipt_summaries[shard].counts.written for shard in tokens.shards
        }
        self.bundles: list[list[str]] = []
        if self._filter or holdout:
            self.bundles = make_bundles(folder_state, self._sample_counts)
        if holdout:
            self._require_splits_for_holdout()

    def digest(self) -> str:
        """Hash all that decides which samples the export has, and in which split."""
        tokens = self._tokens
        summaries = tokens.folder_state.receipt_summaries
        shards = [(tokens.split_of(shard), summaries[shard].sha256) for shard in tokens.shards]
        return hashlib.sha256(ascii((shards, self._where, self._holdout)).encode()).hexdigest()[:16]

    def choose_samples(self, bundle_number: int) -> BundleChoice:
        """Find which samples of one bundle stay in their split, and which are held out."""
        folder_state = self._tokens.folder_state
        choice = BundleChoice(kept={}, held={}, groups=GroupCounts(), absent=[])
        for shard, rows in folder_state.read_indexes(self.bundles[bundle_number], IndexRow):
            self._choose_in_shard(shard, rows, choice)
        if self._filter:
            choice.absent = sorted(self._filter.absent_fields)
        return choice

    def divide(self, choices: Iterable[BundleChoice]) -> Division:
        """Put the choices of all bundles together, check them, and cut the samples into parts."""
        kept = {shard: ShardChoice(samples, mask=None) for shard, samples in self._sample_counts.items()}
        held_out: dict[str, ShardChoice] = {}
        group_counts = GroupCounts()
        for choice in choices:
            kept.update(choice.kept)
            held_out.update(choice.held)
            group_counts.add(choice.groups)
            if self._filter:
                self._filter.absent_fields.intersection_update(choice.absent)

        exported = sum(chosen.samples for chosen in (*kept.values(), *held_out.values()))
        filtered = sum(self._sample_counts.values()) - exported
        if self._filter:
            require_fields([(self._filter, self._tokens.shards)])
            if not exported:
                raise UsageError(f"--where keeps no sample of {self._tokens.folder_state.url}")
            self._tokens.note(f"{count(filtered, 'sample')} filtered by --where")
        if self._holdout:
            self._holdout.require_both_sides(group_counts)
            self._describe_holdout(self._holdout.field, group_counts)
        return Division(parts=self._cut_into_parts(kept, held_out), filtered=filtered)

    def require_both_sides(self, written_splits: Sequence[str]) -> None:
        """Refuse a holdout if the format has left out every sample on one of its sides."""
        if not self._holdout:
            return
        if self._validation_split not in written_splits:
            side = self._validation_split
            advice = "larger"
        elif not any(map(is_train, written_splits)):
            side = "training"
            advice = "smaller"
        else:
            return
        raise UsageError(
            f"this format leaves out every sample that --holdout gives to {side}, as too long or without "
            f"text: choose a {advice} share than {self._holdout.share:g}"
        )

    def _require_splits_for_holdout(self) -> None:
        splits = set(map(self._tokens.split_of, self._tokens.shards))
        if not any(map(is_train, splits)):
            raise UsageError(
                f"--holdout takes its samples from training, but only {', '.join(sorted(splits))} is exported"
            )
        if self._validation_split in splits:
            raise UsageError(
                f"{self._tokens.folder_state.url} has a split {self._validation_split} already, "
                "so --holdout cannot make one: add --split train"
            )

    def _choose_in_shard(self, shard: str, rows: list[IndexRow], choice: BundleChoice) -> None:
        """Apply the condition and then the holdout to one shard, and add the outcome to `choice`."""
        holdout = self._holdout if is_train(self._tokens.split_of(shard)) else None
        groups: list[object] = []
        samples = self._tokens.folder_state.read_samples(shard)
        if holdout:
            samples = _collect_groups(samples, holdout, groups)

        is_kept = np.ones(len(rows), bool)
        if self._filter:
            is_kept[:] = self._filter.evaluate_shard(shard, rows, samples)
        if holdout:
            for _ in samples:  # This fills `groups`, unless the condition has read the samples already.
                pass
            is_held_out = np.zeros(len(rows), bool)
            is_held_out[is_kept] = holdout.holds_out(compress(groups, is_kept), choice.groups)
            choice.held[shard] = _make_shard_choice(is_held_out)
            is_kept &= ~is_held_out
        choice.kept[shard] = _make_shard_choice(is_kept)

    def _describe_holdout(self, field: str, counts: GroupCounts) -> None:
        share = counts.held / counts.samples
        groups = f"all with {count(len(counts.held_groups), 'value')} of {field}"
        self._tokens.note(f"{self._validation_split} has {share:.2%} of the samples: {groups}")
        if counts.ungrouped:
            self._tokens.note(f"{count(counts.ungrouped, 'sample')} with no {field} stayed in training")

    def _cut_into_parts(self, kept: dict[str, ShardChoice], held_out: dict[str, ShardChoice]) -> list[Part]:
        """Make a part of each bundle. A split's parts are next to each other, in the order of the shards."""
        bundles_by_split: dict[str, list[dict[str, ShardChoice]]] = {}
        for bundle in self._bundle_shards(kept, any_number=False):
            first_shard = next(iter(bundle))
            bundles_by_split.setdefault(self._tokens.split_of(first_shard), []).append(bundle)
        # Each shard has few held-out samples, so such a bundle may draw on any number of shards.
        for bundle in self._bundle_shards(held_out, any_number=True):
            bundles_by_split.setdefault(self._validation_split, []).append(bundle)

        parts: list[Part] = []
        for split, bundles in bundles_by_split.items():
            for bundle in bundles:
                masks = {shard: chosen.mask for shard, chosen in bundle.items()}
                samples = sum(chosen.samples for chosen in bundle.values())
                parts.append(Part(number=len(parts), split=split, shards=masks, samples=samples))
        return parts

    def _bundle_shards(
        self, choices: dict[str, ShardChoice], any_number: bool
    ) -> Iterator[dict[str, ShardChoice]]:
        """Yield the choices in runs of shards that have enough chosen samples for a part."""
        sample_counts = {shard: chosen.samples for shard, chosen in choices.items()}
        for shards in make_bundles(self._tokens.folder_state, sample_counts, any_number=any_number):
            yield {shard: choices[shard] for shard in shards}


def _collect_groups(
    samples: Iterator[StoredSample], holdout: Holdout, groups: list[object]
) -> Iterator[StoredSample]:
    """Add each sample's group to `groups` as it passes, so that a condition and a holdout share one read."""
    for sample in samples:
        groups.append(holdout.group_of(sample))
        yield sample


def _make_shard_choice(is_chosen: np.ndarray) -> ShardChoice:
    return ShardChoice(samples=int(is_chosen.sum()), mask=encode_mask(is_chosen))
