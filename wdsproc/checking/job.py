"""`check`, which finds every fault in a list of shards without loading a codec."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import Struct

from wdsproc.checking.expectations import Expectation, find_expectations
from wdsproc.checking.findings import Findings
from wdsproc.checking.inspection import inspect_samples
from wdsproc.checking.settings import LEVELS
from wdsproc.core.errors import UsageError
from wdsproc.core.problems import Problem
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import RankShare, ShardsLeft
from wdsproc.runtime.team import Team, open_team
from wdsproc.runtime.workers import run_in_workers
from wdsproc.samples.events import DroppedSample, Event, Sample, ShardBegin, ShardEnd
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.sources import Source, Transfer, redact

_ROUNDS = 2  # The second round is for the shards that a dead rank had claimed.
_MAX_THREADS = 4  # More threads would only wait for the GIL.


@dataclass(frozen=True)
class ShardReport:
    """What `check` has found in one shard.

    Attributes:
        url: The address as it was given, with any secrets in it. `to_json` takes those out.
        status: `ok`, `damaged` or `unreadable`.
    """

    url: str
    status: str
    samples: int
    problems: tuple[Problem, ...]

    def to_json(self) -> dict[str, Any]:
        problems = [problem.to_json() | {"advice": problem.advice} for problem in self.problems]
        return {"url": redact(self.url), "status": self.status, "samples": self.samples, "problems": problems}


@dataclass(frozen=True)
class CheckReport:
    """The reports of all shards, in the order given. If `strict`, a warning fails a shard too."""

    shards: tuple[ShardReport, ...]
    strict: bool

    def passes(self, shard: ShardReport) -> bool:
        """Tell whether a shard passes. A retried transfer is no fault of the shard, even if `strict`."""
        if self.strict and any(problem.code != "transfer_retried" for problem in shard.problems):
            return False
        return shard.status == "ok"

    @property
    def exit_code(self) -> int:
        return 0 if all(map(self.passes, self.shards)) else 1

    def to_json(self) -> dict[str, Any]:
        return {"shards": [shard.to_json() for shard in self.shards]}


class _CheckInputs(Struct, frozen=True):
    """The shards that the leader has listed, and by address, what each of them should hold."""

    sources: list[Source]
    expectations: dict[str, Expectation]


class _Reports(Struct, frozen=True):
    """The reports that one rank has made, or those of the whole job."""

    shards: tuple[ShardReport, ...]


def check(
    shards: Shards,
    *,
    level: str = "decode",
    strict: bool = False,
    run: RunSettings = RunSettings(),
    announce: Callable[[CheckReport], None] | None = None,
) -> CheckReport:
    """Read the shards, and report the problems of each.

    `level="structure"` reads tar headers and checksums, and `"decode"` also reads what the members hold.
    Under torchrun every rank returns the whole job's report, and only the leader calls `announce`.
    """
    if level not in LEVELS:
        raise UsageError(f"--level must be one of {', '.join(LEVELS)}")
    with open_team(find_rank(run.rank, run.world_size)) as team:
        inputs = team.share(partial(_find_inputs, shards, run.transfer), _CheckInputs)
        report_by_url = _check_on_all_ranks(team, inputs, decode=level == "decode", run=run)

        def conclude_on_leader() -> _Reports:
            covered = team.select_covered(inputs.sources)
            reports = tuple(report_by_url.get(source.url) or _report_unread(source) for source in covered)
            if announce:
                announce(CheckReport(reports, strict))
            return _Reports(reports)

        return CheckReport(team.share(conclude_on_leader, _Reports).shards, strict)


def _find_inputs(shards: Shards, transfer: Transfer) -> _CheckInputs:
    """List the shards, missing ones too, and read what the files beside them say."""
    listed = expand_shards(shards, transfer, keep_missing=True, packed_codes=True)
    urls = [source.url for source in listed]
    return _CheckInputs(
        sources=[Source(source.url, source.size) for source in listed],
        expectations=dict(zip(urls, find_expectations(listed, transfer), strict=True)),
    )


def _report_unread(source: Source) -> ShardReport:
    problem = Problem("transfer_failed", "no rank lived to read it")
    return ShardReport(url=source.url, status="unreadable", samples=0, problems=(problem,))


def _check_on_all_ranks(
    team: Team, inputs: _CheckInputs, decode: bool, run: RunSettings
) -> dict[str, ShardReport]:
    """Share the shards among the ranks, and return on the leader the reports of all of them, by address."""
    sources = inputs.sources
    report_by_url: dict[str, ShardReport] = {}

    def find_shards_left() -> ShardsLeft:
        if not team.is_connected:  # A rank that is alone does not take over the shards of others.
            return ShardsLeft([])
        return ShardsLeft(
            [number for number, source in enumerate(sources) if source.url not in report_by_url]
        )

    share = RankShare(team, sources, todo=range(len(sources)))
    with closing(Progress(team, len(share.list_expected()), run.progress)) as progress:
        for _ in range(_ROUNDS):
            own_reports = _check_share(share, inputs.expectations, decode=decode, run=run, progress=progress)
            for reports in team.gather(own_reports, _Reports):
                for report in reports.shards:
                    report_by_url[report.url] = report
            share = RankShare(team, sources, todo=team.share(find_shards_left, ShardsLeft).numbers)
            if not share.todo:
                break
    return report_by_url


def _check_share(
    share: RankShare,
    expectations: Mapping[str, Expectation],
    decode: bool,
    run: RunSettings,
    progress: Progress,
) -> _Reports:
    """Check the shards that this rank's workers can claim. Each worker takes whole shards."""
    cores = cores_per_rank() if run.workers is None else run.workers
    workers = min(cores, len(share.list_expected()))
    threads = min(cores // max(workers, 1), _MAX_THREADS)  # Threads use the cores that have no shard.
    check_shards = partial(
        _check_shards, expectations=expectations, decode=decode, transfer=run.transfer, threads=threads
    )
    pipeline = share.make_claiming_pipeline().compose(check_shards)
    reports = []
    with closing(run_in_workers(pipeline, workers)) as results:
        for report in results:
            if report is not None:
                reports.append(report)
                progress.advance(shards=1)
    return _Reports(tuple(reports))


def _check_shards(
    sources: Iterable[Source],
    expectations: Mapping[str, Expectation],
    decode: bool,
    transfer: Transfer,
    threads: int,
) -> Iterator[ShardReport]:
    """Read each source, and yield its report. The reader checks the hash of a source that has one."""
    read_samples = ShardReader(transfer, content=decode)
    for source in sources:
        expectation = expectations[source.url]
        events = read_samples([replace(source, sha256=expectation.sha256)])
        if decode:
            events = inspect_samples(events, threads)
        report = _make_report(source.url, events, expectation, decode)
        del events  # This closes the shard and ends the threads before the report is sent.
        yield report


def _make_report(url: str, events: Iterable[Event], expectation: Expectation, decode: bool) -> ShardReport:
    """Report on the first attempt at a shard that comes to its end. If none does, the shard is unreadable."""
    failed_attempts: list[Problem] = []
    findings = Findings(failed_attempts, decode)
    for event in events:
        if isinstance(event, Sample):
            findings.add_sample(event)
        elif isinstance(event, ShardBegin):
            findings = Findings(failed_attempts, decode)
        elif isinstance(event, Problem):
            findings.add_problem(event)
        elif isinstance(event, DroppedSample):
            findings.samples += 1
            findings.add_problem(event.problem)
        elif isinstance(event, ShardEnd):
            problems = findings.finish(expectation)
            has_errors = any(problem.severity == "error" for problem in problems)
            status = "damaged" if has_errors else "ok"
            return ShardReport(url=url, status=status, samples=findings.samples, problems=tuple(problems))
        elif event.problem:  # The event is a ShardAbort.
            failed_attempts.append(event.problem)
    return ShardReport(url=url, status="unreadable", samples=0, problems=tuple(failed_attempts))
