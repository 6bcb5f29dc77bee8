"""The stage of `repair` that puts a shard's samples together again, and keeps the whole ones.

The scanner gives fragments: runs of adjacent members that have one key. In a good shard each fragment is a
whole sample. Fragments with one key and different fields are parts of one sample that was scattered, and
fragments with one key that share a field are copies.
"""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from wdsproc.checking.inspection import FieldSet, find_common_fields, find_member_problems, find_missing_audio
from wdsproc.core.problems import Problem
from wdsproc.folder.stored_shards import REDO_ADVICE
from wdsproc.folder.streams import Axes
from wdsproc.samples.events import DroppedSample, Event, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.samples.grouping import guess_usual_fields, judge_sample
from wdsproc.tar.scanner import Member, MemberState

_USUAL_SHARE_OF_JOINED = 0.25  # A field is usual if more than this share of the joined samples have it.


def regroup(events: Iterable[Event], staging: Path, axes: Axes) -> Iterator[Event]:
    """Hold each shard's fragments back until its end, and then yield its samples, whole or dropped.

    Meanwhile the members' bytes wait in a temporary file in the folder `staging`.
    """
    staging.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=staging, prefix=".", suffix=".tmp") as file:
        fragments = _ShardFragments(file)
        for event in events:
            if isinstance(event, Sample):
                fragments.add(event)
                continue
            if isinstance(event, ShardBegin):
                fragments = _ShardFragments(file)
            elif isinstance(event, Problem):
                fragments.note_problem(event)
            elif isinstance(event, ShardEnd) and fragments.unexplained_mismatch:
                # Any of the shard's samples may be the wrong one, and a new receipt would vouch for it.
                mismatch = fragments.unexplained_mismatch
                event = ShardAbort(replace(mismatch, detail=f"{mismatch.detail}: {REDO_ADVICE}"))
            elif isinstance(event, ShardEnd):
                for result in fragments.release_samples():
                    if isinstance(result, Sample):
                        result.frames = axes.count_frames(
                            {field: member.data for field, member in result.members.items()}
                        )
                    yield result
            yield event


class _ShardFragments:
    """The fragments of one attempt at a shard, with their members' bytes in `file`, which is emptied first.

    Attributes:
        unexplained_mismatch: The problem of a wrong hash, if no other fault of the shard accounts for it.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.unexplained_mismatch: Problem | None = None
        self._file = file
        file.seek(0)
        file.truncate(0)
        self._copies: dict[str, list[Sample]] = {}  # by key
        self._file_positions: dict[int, int] = {}  # by a member's offset in the tar
        self._member_errors: dict[int, Problem] = {}  # by a member's offset in the tar
        self._is_damaged = False
        self._joined_keys: set[str] = set()  # of the samples that were put together from several fragments
        self._scattering: Problem | None = None  # about the first such sample

    def note_problem(self, problem: Problem) -> None:
        """Note a problem that the reader has found in the tar."""
        if problem.code == "hash_mismatch" and not self._is_damaged and not self._member_errors:
            self.unexplained_mismatch = problem
        if problem.is_damage:
            self._is_damaged = True

    def add(self, fragment: Sample) -> None:
        """Inspect a fragment, move its bytes to the file, and join it to the first copy that it fits."""
        for problem in find_member_problems(fragment):
            if problem.severity == "error" and problem.offset is not None:
                self._member_errors[problem.offset] = problem
        for member in fragment.members.values():
            self._file_positions[member.offset] = self._file.tell()
            self._file.write(member.data)
            member.data = b""
        fragment.parsed.clear()
        copies = self._copies.setdefault(fragment.key, [])
        for sample in copies:
            if sample.members.keys().isdisjoint(fragment.members):
                self._join(sample, fragment)
                return
        copies.append(fragment)

    def release_samples(self) -> Iterator[Event]:
        """Yield the first whole copy of each key with its bytes, and every other copy as dropped."""
        if self._scattering:
            yield self._scattering
        samples = [sample for copies in self._copies.values() for sample in copies]
        usual_fields = self._find_usual_fields(samples)
        missing_audio = find_missing_audio(Counter(frozenset(sample.members) for sample in samples))
        for copies in self._copies.values():
            # In a scattered shard, any sample may have lost a member to damage elsewhere.
            if self._scattering or len(copies) > 1:
                for sample in copies:
                    sample.near_damage = True
            verdicts = [self._judge(sample, usual_fields, missing_audio) for sample in copies]
            if len(copies) > 1 and usual_fields and _first_whole(verdicts) is None:
                mended = [self._mend(sample, copies, usual_fields) for sample in copies]
                verdicts = [self._judge(sample, usual_fields, missing_audio) for sample in mended]
            kept = _first_whole(verdicts)
            for sample, verdict in zip(copies, verdicts, strict=True):
                if kept is None:
                    yield verdict
                elif verdict is kept:
                    yield self._read_back(kept)
                else:
                    yield sample.drop("repeated_key", "another copy was kept")

    def _join(self, sample: Sample, fragment: Sample) -> None:
        """Add the fragment's members to the sample, and note that the shard is scattered."""
        sample.members.update(fragment.members)
        sample.clips.update(fragment.clips)
        self._joined_keys.add(fragment.key)
        if self._scattering is None:
            detail = "its members lay apart, as may others'; they are together now"
            self._scattering = Problem("scattered_sample", detail, key=fragment.key, offset=fragment.offset)

    def _find_usual_fields(self, samples: list[Sample]) -> FieldSet | None:
        """Return the fields that a sample beside damage must have to be whole, or None if nothing tells."""
        if self._scattering:
            if not self._is_damaged:  # Nothing was lost, so every sample is as whole as it ever was.
                return frozenset()
            # Halves may outnumber whole samples, so only the samples that were put together count.
            joined = Counter(
                frozenset(sample.members) for sample in samples if sample.key in self._joined_keys
            )
            return find_common_fields(joined, _USUAL_SHARE_OF_JOINED)
        intact = Counter(frozenset(sample.members) for sample in samples if not sample.near_damage)
        if intact:
            return find_common_fields(intact)
        return guess_usual_fields(samples)

    def _mend(self, sample: Sample, copies: list[Sample], usual_fields: FieldSet) -> Sample:
        """Return the sample with each bad member replaced by a good repeat of that member, if there is one.

        A copy that has all the usual fields gives no members, as it may be another recording under this key.
        """
        spare_members = {}
        for copy in copies:
            if not usual_fields <= copy.members.keys():
                for field, member in copy.members.items():
                    if self._is_good(member):
                        spare_members[field] = member
        members = dict(sample.members)
        for field, member in sample.members.items():
            if not self._is_good(member) and field in spare_members:
                members[field] = spare_members[field]
        return replace(sample, members=members)

    def _is_good(self, member: Member) -> bool:
        return member.state is MemberState.WHOLE and member.offset not in self._member_errors

    def _judge(
        self, sample: Sample, usual_fields: FieldSet | None, missing_audio: dict[FieldSet, str]
    ) -> Sample | DroppedSample:
        """Return the sample if it is whole, has no bad member and has its recordings. Otherwise drop it."""
        verdict = judge_sample(sample, usual_fields)
        if not isinstance(verdict, Sample):
            return verdict
        for member in sample.members.values():
            if member.offset in self._member_errors:
                error = self._member_errors[member.offset]
                return sample.drop(error.code, error.detail)
        field_set = frozenset(sample.members)
        if field_set in missing_audio:
            return sample.drop("missing_audio", missing_audio[field_set])
        return verdict

    def _read_back(self, sample: Sample) -> Sample:
        """Return a copy of the sample whose members have their bytes again."""
        members = {}
        for field, member in sample.members.items():
            self._file.seek(self._file_positions[member.offset])
            members[field] = replace(member, data=self._file.read(member.size))
        return replace(sample, members=members)


def _first_whole(verdicts: list[Sample | DroppedSample]) -> Sample | None:
    for verdict in verdicts:
        if isinstance(verdict, Sample):
            return verdict
    return None
