"""The one pass over a shard that settles which of its samples become rows, and on which side of a holdout.

    stored samples > where > holdout > measure > facts for grouping

`export` and `load` both make this pass, so they choose the same samples. Its result is small, so it can be
passed between ranks and kept in a cache.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import msgspec
import numpy as np

from wdsproc.corpus.splits import is_train
from wdsproc.folder.filtering import StoredSampleFilter
from wdsproc.folder.holdout import GroupCounts, Holdout
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.sequences.grouping.members import Grouping, Member
from wdsproc.sequences.outcomes import ShardOutcomes, code_of_reason
from wdsproc.sequences.rows import PassageLimits, SampleSize, in_chunks

Measure = Callable[[Sequence[StoredSample], Sequence[str]], list[SampleSize | str]]
"""Takes samples and caption fields, as `RowMaker.measure` does."""


class ShardSurvey(ShardOutcomes):
    """What the pass has found in one shard. Its outcomes count each sample alone, with no overhead.

    Attributes:
        groups: What the holdout has counted.
        absent_fields: The fields of the condition that no sample of the shard has.
        members: What grouping must know of each usable sample.
    """

    groups: GroupCounts
    absent_fields: set[str]
    members: list[Member]

    def find_lone_outcomes(self, limits: PassageLimits) -> np.ndarray:
        """Return the outcomes `[stored samples]` if each sample is a passage by itself."""
        outcomes = np.where(self.outcomes > 0, self.outcomes + limits.overhead, self.outcomes)
        if limits.max_length is not None:
            outcomes[outcomes > limits.max_length] = code_of_reason("too_long")
        return outcomes

    def keep_only(self, is_kept: np.ndarray) -> "ShardSurvey":
        """Return the survey as if a condition had also filtered the samples that are not kept."""
        outcomes = np.where(is_kept, self.outcomes, 0)
        members = [member for member in self.members if is_kept[member.number]]
        return msgspec.structs.replace(self, outcome_bytes=outcomes.tobytes(), members=members)

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), level=1)

    @classmethod
    def decode(cls, data: bytes) -> "ShardSurvey":
        return msgspec.msgpack.decode(zlib.decompress(data), type=cls)


class _Candidate(NamedTuple):
    """A sample that has met the condition. `number` counts in the shard's tar."""

    number: int
    row: IndexRow
    sample: StoredSample


@dataclass(frozen=True)
class Surveyor:
    """Surveys the shards of one folder. Each step is skipped if its attribute is None.

    Attributes:
        limits: Those of the model. A sample whose text alone is past them is too long.
    """

    folder_state: FolderState
    sample_filter: StoredSampleFilter | None = None
    holdout: Holdout | None = None
    measure: Measure | None = None
    limits: PassageLimits = PassageLimits()
    grouping: Grouping | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.sample_filter or self.holdout or self.measure)

    def reads_samples(self, name: str) -> bool:
        """Tell whether the survey of this shard needs its tar, and not only its index."""
        filter_reads_samples = self.sample_filter and self.sample_filter.reads_samples
        return bool(filter_reads_samples or self._find_holdout(name) or self.measure)

    def describe(self, name: str) -> object:
        """Return all that decides the survey of this shard, apart from what `measure` does."""
        shard = self.folder_state.shard(name)
        condition = self.sample_filter.digest if self.sample_filter else None
        caption_fields = tuple(self.folder_state.recipe.caption_fields)
        settings = (condition, self._find_holdout(name), self.grouping, caption_fields)
        return shard.content_digest, shard.index_xxh3, self._locate_for_condition(name), settings

    def survey(self, name: str, rows: list[IndexRow], samples: Iterable[StoredSample]) -> ShardSurvey:
        """Survey a shard. `samples` is not touched unless `reads_samples`, so a lazy one costs nothing."""
        outcomes = np.zeros(len(rows), np.int32)
        is_held = np.zeros(len(rows), bool)
        groups = GroupCounts()
        absent_fields = set(self.sample_filter.where.fields if self.sample_filter else ())
        members: list[Member] = []
        if not self.reads_samples(name):
            samples = repeat(StoredSample(key="", offset=0, members={}), len(rows))

        candidates = self._apply_condition(name, rows, samples, absent_fields)
        holdout = self._find_holdout(name)
        if holdout:
            candidates = _mark_held_out(candidates, holdout, is_held, groups)
        for candidate, size in self._measure(candidates):
            if isinstance(size, str):
                outcomes[candidate.number] = code_of_reason(size)
                continue
            outcomes[candidate.number] = size.length
            if self.grouping:
                members.append(self.grouping.describe(*candidate, size))

        return ShardSurvey(
            outcome_bytes=outcomes.tobytes(),
            held_bits=np.packbits(is_held).tobytes(),
            groups=groups,
            absent_fields=absent_fields,
            members=members,
        )

    def _find_holdout(self, name: str) -> Holdout | None:
        """Return the holdout if it applies to this shard. It takes samples only from training data."""
        if is_train(self.folder_state.split_of(name)):
            return self.holdout
        return None

    def _locate_for_condition(self, name: str) -> str:
        """Return the shard's name if a condition can tell it from a shard with the same bytes."""
        if self.sample_filter and self.sample_filter.asks_for_repeats:
            return name
        return ""

    def _apply_condition(
        self, name: str, rows: list[IndexRow], samples: Iterable[StoredSample], absent_fields: set[str]
    ) -> Iterator[_Candidate]:
        """Yield the samples that meet the condition, and strike the fields that any sample has."""
        sample_filter = self.sample_filter
        for number, (row, sample) in enumerate(zip(rows, samples, strict=True)):
            if sample_filter and absent_fields:
                absent_fields.difference_update(sample_filter.where.find_present_fields(sample.metadata()))
            if not sample_filter or sample_filter.passes(name, number, row, sample):
                yield _Candidate(number, row, sample)

    def _measure(self, candidates: Iterable[_Candidate]) -> Iterator[tuple[_Candidate, SampleSize | str]]:
        if self.measure is None:
            yield from zip(candidates, repeat(SampleSize(length=1)))
            return
        max_text_length = self.limits.max_text_length
        for chunk in in_chunks(candidates):
            samples = [candidate.sample for candidate in chunk]
            sizes = self.measure(samples, self.folder_state.recipe.caption_fields)
            for candidate, size in zip(chunk, sizes, strict=True):
                if max_text_length and not isinstance(size, str) and size.text_length > max_text_length:
                    size = "too_long"
                yield candidate, size


def limit_length(limits: PassageLimits, length: int | None) -> PassageLimits:
    """Return the limits with this `max_length`, unless it is None or they have a lower one."""
    if length is None:
        return limits
    return replace(limits, max_length=min(int(length), limits.max_length or length))


def _mark_held_out(
    candidates: Iterable[_Candidate], holdout: Holdout, is_held: np.ndarray, groups: GroupCounts
) -> Iterator[_Candidate]:
    """Set each sample's place in `is_held` as the sample passes, and count it in `groups`."""
    for candidate in candidates:
        is_held[candidate.number] = holdout.holds_out(candidate.sample, groups)
        yield candidate
