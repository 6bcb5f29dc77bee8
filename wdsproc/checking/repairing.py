"""Writing clean copies of damaged or badly packed shards."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import structs

from wdsproc.checking.inspection import Shape, common_fields, member_problems, missing_audio
from wdsproc.core.errors import UsageError
from wdsproc.core.problems import Problem
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.stored import REDO_ADVICE
from wdsproc.folder.streams import Axes
from wdsproc.folder.summary import Summary
from wdsproc.runtime.driver import Announce
from wdsproc.runtime.publishing import Publisher
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.shard_job import ShardJob
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.team import open_team
from wdsproc.runtime.windows import windows, with_drafts
from wdsproc.runtime.workers import Pipeline, in_workers
from wdsproc.samples.events import DroppedSample, Event, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.samples.grouping import all_fields, judge_sample
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards
from wdsproc.tar.scanner import Member, State


def repair(
    shards: Shards,
    out: str | os.PathLike[str],
    *,
    run: RunSettings = RunSettings(),
    announce: Announce | None = None,
) -> Summary:
    """Copy every whole sample, byte for byte, into `out`. The receipts there list what was lost."""
    run = replace(
        run, accept_damaged=True, max_rejected=1.0 if run.max_rejected is None else run.max_rejected
    )
    with open_team(find_rank(run.rank, run.world_size)) as team:
        job = ShardJob(shards, out, run, team, any_home=True)
        inherited, transposed = team.share(lambda: _inherit(job))
        recipe = Recipe.from_json(inherited)

        def work(share: RankShare, publisher: Publisher) -> Pipeline:
            workers = min(cores_per_rank() if run.workers is None else run.workers, len(share.expected()))
            return Pipeline(
                sources=share.claimed_sources(),
                scan=ShardReader(run.transfer, group=lambda pieces: pieces, hashed=True),
                regroup=partial(_regroup, staging=publisher.staging, axes=Axes(recipe.streams, transposed)),
                windows=windows,
                drafts=with_drafts,
                receive=partial(in_workers, workers=workers),
                write=publisher,
            )

        return job.run(recipe, work, announce, transposed=transposed)


def _inherit(job: ShardJob) -> list[Any]:
    """The recipe, with what the sources' own says of their tokens, and the fields that are turned."""
    folder_states = {folder_state.url: folder_state for folder_state, _ in job.homes.values()}
    recipes = [each.recipe for each in folder_states.values() if each.recipe.streams]
    if job.stored.job == "repair" and not job.stored.streams:  # a folder keeps to the recipe it began with
        recipes = []
    if any(each.streams != recipes[0].streams or each.clip != recipes[0].clip for each in recipes):
        raise UsageError(
            f"{' and '.join(folder_states)} hold different tokens: repair each into a folder of its own"
        )
    recipe = structs.replace(recipes[0], job="repair") if recipes else Recipe("repair")
    return [
        recipe.to_json(),
        sorted({field for each in folder_states.values() for field in each.axes.transposed}),
    ]


def _regroup(events: Iterable[Event], staging: Path, axes: Axes) -> Iterator[Event]:
    """Holds a shard's pieces of samples back until its end, their bytes on disk."""
    staging.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=staging, prefix=".", suffix=".tmp") as file:
        pile = _Pile(file)
        for event in events:
            if isinstance(event, Sample):
                pile.add(event)
                continue
            if isinstance(event, ShardBegin):
                pile = _Pile(file)
            elif isinstance(event, Problem):
                if event.code == "hash_mismatch" and not (pile.damaged or pile.faults):
                    pile.unexplained = event
                pile.damaged = pile.damaged or event.is_damage
            elif isinstance(event, ShardEnd) and pile.unexplained:
                # Any of its samples may be the wrong one, and a new receipt would vouch for it.
                event = ShardAbort(
                    replace(pile.unexplained, detail=f"{pile.unexplained.detail}: {REDO_ADVICE}")
                )
            elif isinstance(event, ShardEnd):
                for whole in pile.whole_samples():
                    if isinstance(whole, Sample):
                        whole.frames = axes.frames(
                            {field: each.data for field, each in whole.members.items()}
                        )
                    yield whole
            yield event


class _Pile:
    """Pieces with one key and different fields are one sample. Pieces that share a field are copies."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        file.truncate(file.seek(0))
        self.copies: dict[str, list[Sample]] = {}
        self.places: dict[int, int] = {}  # in the file, by a member's offset in the tar
        self.faults: dict[int, Problem] = {}  # likewise
        self.damaged = False
        self.unexplained: Problem | None = None  # a wrong hash, with no other fault to account for it
        self.joined: set[str] = set()
        self.scattered: Problem | None = None

    def add(self, piece: Sample) -> None:
        for problem in member_problems(piece):
            if problem.severity == "error" and problem.offset is not None:
                self.faults[problem.offset] = problem
        for member in piece.members.values():
            self.places[member.offset] = self.file.tell()
            self.file.write(member.data)
            member.data = b""
        piece.parsed.clear()
        copies = self.copies.setdefault(piece.key, [])
        sample = next((copy for copy in copies if not copy.members.keys() & piece.members.keys()), None)
        if sample is None:
            copies.append(piece)
            return
        sample.members.update(piece.members)
        sample.clips.update(piece.clips)
        self.joined.add(piece.key)
        detail = "its members lay apart, as may others'; they are together now"
        self.scattered = self.scattered or Problem("scattered_sample", detail, piece.key, piece.offset)

    def whole_samples(self) -> Iterator[Event]:
        if self.scattered:
            yield self.scattered
        samples = [sample for copies in self.copies.values() for sample in copies]
        usual = self._usual_fields(samples)
        lacking = missing_audio(Counter(frozenset(sample.members) for sample in samples))
        for copies in self.copies.values():
            for sample in copies:
                # In a scattered shard any sample may have lost a member to damage elsewhere.
                sample.near_damage |= bool(self.scattered) or len(copies) > 1
            verdicts = [self._judge(sample, usual, lacking) for sample in copies]
            if len(copies) > 1 and usual and not any(isinstance(each, Sample) for each in verdicts):
                verdicts = [self._judge(self._mended(each, copies, usual), usual, lacking) for each in copies]
            kept = next((verdict for verdict in verdicts if isinstance(verdict, Sample)), None)
            for sample, verdict in zip(copies, verdicts, strict=True):
                if verdict is kept:
                    yield self._filled(kept)
                else:
                    yield sample.drop("repeated_key", "another copy was kept") if kept else verdict

    def _usual_fields(self, samples: list[Sample]) -> Shape | None:
        """What a sample beside damage must have to be whole. None if nothing shows that."""
        if self.scattered:
            # Halves may outnumber whole samples, so go by those that were put together.
            joined = Counter(frozenset(sample.members) for sample in samples if sample.key in self.joined)
            return common_fields(joined, 0.25) if self.damaged else frozenset()
        if intact := Counter(frozenset(sample.members) for sample in samples if not sample.near_damage):
            return common_fields(intact)
        return all_fields(samples)

    def _mended(self, sample: Sample, copies: list[Sample], usual: Shape) -> Sample:
        """With its bad members replaced by repeats of them. A whole copy may be another recording."""
        spares = {
            field: member
            for copy in copies
            if not usual <= copy.members.keys()
            for field, member in copy.members.items()
            if self._is_good(member)
        }
        members = {f: m if self._is_good(m) else spares.get(f, m) for f, m in sample.members.items()}
        return replace(sample, members=members)

    def _is_good(self, member: Member) -> bool:
        return member.state is State.WHOLE and member.offset not in self.faults

    def _judge(
        self, sample: Sample, usual: Shape | None, lacking: dict[Shape, str]
    ) -> Sample | DroppedSample:
        verdict = judge_sample(sample, usual)
        fault = next(
            (self.faults[m.offset] for m in sample.members.values() if m.offset in self.faults), None
        )
        if isinstance(verdict, Sample) and fault:
            return sample.drop(fault.code, fault.detail)
        if isinstance(verdict, Sample) and frozenset(sample.members) in lacking:
            return sample.drop("missing_audio", lacking[frozenset(sample.members)])
        return verdict

    def _filled(self, sample: Sample) -> Sample:
        members = {}
        for field, member in sample.members.items():
            self.file.seek(self.places[member.offset])
            members[field] = replace(member, data=self.file.read(member.size))
        return replace(sample, members=members)
