"""Finding every fault in a list of shards, without a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from wdsproc.checking.expectations import expectations
from wdsproc.checking.findings import Findings
from wdsproc.checking.inspection import with_member_problems
from wdsproc.checking.settings import LEVELS
from wdsproc.core.errors import UsageError
from wdsproc.core.problems import Problem
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.team import Team, open_team
from wdsproc.runtime.workers import in_workers
from wdsproc.samples.events import DroppedSample, Event, Sample, ShardBegin, ShardEnd
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards, expand
from wdsproc.storage.sources import Source, Transfer, redact

Expected = Mapping[str, dict[str, Any]]
_MAX_THREADS = 4  # more only wait for the GIL


@dataclass(frozen=True)
class ShardReport:
    """`status` is ok, damaged or unreadable. `url` is as given, secrets included."""

    url: str
    status: str
    samples: int
    problems: tuple[Problem, ...]

    def to_json(self) -> dict[str, Any]:
        problems = [problem.to_json() | {"advice": problem.advice} for problem in self.problems]
        return {"url": redact(self.url), "status": self.status, "samples": self.samples, "problems": problems}


@dataclass(frozen=True)
class CheckReport:
    shards: tuple[ShardReport, ...]
    strict: bool

    def passes(self, shard: ShardReport) -> bool:
        faulted = self.strict and any(problem.code != "transfer_retried" for problem in shard.problems)
        return shard.status == "ok" and not faulted

    @property
    def exit_code(self) -> int:
        return 0 if all(map(self.passes, self.shards)) else 1

    def to_json(self) -> dict[str, Any]:
        return {"shards": [shard.to_json() for shard in self.shards]}


def check(
    shards: Shards,
    *,
    level: str = "decode",
    strict: bool = False,
    run: RunSettings = RunSettings(),
    announce: Callable[[CheckReport], None] | None = None,
) -> CheckReport:
    """`level="structure"` reads tar headers and checksums; `"decode"` also reads what members hold."""
    if level not in LEVELS:
        raise UsageError(f"--level must be one of {', '.join(LEVELS)}")
    with open_team(find_rank(run.rank, run.world_size)) as team:

        def look() -> list[Any]:
            found = expand(shards, run.transfer, keep_missing=True, packed_codes=True)
            return [[(source.url, source.size) for source in found], expectations(found, run.transfer)]

        rows, known = team.share(look)
        sources = [Source(*row) for row in rows]
        expected = {source.url: facts for source, facts in zip(sources, known, strict=True)}
        results = _check_all(team, sources, expected, level, run)

        def conclude() -> list[Any]:
            missed = ["unreadable", 0, [Problem("transfer_failed", "no rank lived to read it").to_json()]]
            rows = [[source.url, *results.get(source.url, missed)] for source in team.answers_for(sources)]
            if announce:
                announce(_report(rows, strict))
            return rows

        return _report(team.share(conclude), strict)


def _report(rows: list[Any], strict: bool) -> CheckReport:
    shards = (
        ShardReport(url, status, samples, tuple(map(Problem.from_json, problems)))
        for url, status, samples, problems in rows
    )
    return CheckReport(tuple(shards), strict)


def _check_all(
    team: Team, sources: list[Source], expected: Expected, level: str, run: RunSettings
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    share = RankShare(team, sources, range(len(sources)))
    cores = cores_per_rank() if run.workers is None else run.workers
    with closing(Progress(team, len(share.expected()), run.progress)) as progress:
        for _ in range(2):  # the second time for what a dead rank had claimed
            workers = min(cores, len(share.expected()))
            threads = min(cores // max(workers, 1), _MAX_THREADS)  # for the cores that have no shard
            pipeline = share.claimed_sources().compose(
                partial(
                    _reports,
                    expected=expected,
                    decode=level == "decode",
                    transfer=run.transfer,
                    threads=threads,
                )
            )
            mine = {}
            with closing(in_workers(pipeline, workers)) as reports:
                for url, *result in filter(None, reports):
                    mine[url] = result
                    progress.advance(shards=1)
            for theirs in team.gather(mine):
                results.update(theirs)
            missed = [n for n, source in enumerate(sources) if team.together and source.url not in results]
            share = RankShare(team, sources, team.share(missed.copy))
            if not share.todo:
                break
    return results


def _reports(
    sources: Iterable[Source], expected: Expected, decode: bool, transfer: Transfer, threads: int
) -> Iterator[list[Any]]:
    """For each shard: url, status, samples and problems, as JSON values."""
    for source in sources:
        known = expected[source.url]
        events = ShardReader(transfer, decode)([replace(source, sha256=known.get("sha256"))])
        yield [source.url, *_read(with_member_problems(events, threads) if decode else events, known, decode)]


def _read(events: Iterable[Event], known: Mapping[str, Any], decode: bool) -> list[Any]:
    findings = Findings([], decode)
    retries: list[Problem] = []
    for event in events:
        if isinstance(event, Sample):
            findings.add_sample(event)
        elif isinstance(event, ShardBegin):
            findings = Findings(retries, decode)
        elif isinstance(event, Problem):
            findings.add(event)
        elif isinstance(event, DroppedSample):
            findings.samples += 1
            findings.add(event.problem)
        elif isinstance(event, ShardEnd):
            return _verdict(findings, known)
        elif event.problem:
            retries.append(event.problem)
    return ["unreadable", 0, [problem.to_json() for problem in retries]]


def _verdict(findings: Findings, known: Mapping[str, Any]) -> list[Any]:
    problems = findings.finish(known)
    status = "damaged" if any(problem.severity == "error" for problem in problems) else "ok"
    return [status, findings.samples, [problem.to_json() for problem in problems]]
