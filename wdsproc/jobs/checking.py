"""Finding every fault in a list of shards, without a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import webdataset as wds

from wdsproc.core.errors import UsageError
from wdsproc.core.problems import Problem
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.jobs.expectations import expectations
from wdsproc.jobs.inspection import Shape, common_fields, member_problems, missing_audio
from wdsproc.jobs.progress import Progress
from wdsproc.jobs.settings import LEVELS, RunSettings
from wdsproc.jobs.sharing import Share
from wdsproc.jobs.team import Team, open_team
from wdsproc.jobs.workers import in_workers
from wdsproc.samples import fields
from wdsproc.shards.events import Abort, Begin, Dropped, End, Event, Sample
from wdsproc.shards.lists import Shards, expand
from wdsproc.shards.reading import ShardReader
from wdsproc.shards.sources import Source, redact

_WARNINGS_OF_A_KIND = 20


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
            found = expand(shards, run.transfer, keep_missing=True)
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
    return CheckReport(
        tuple(ShardReport(*row[:3], tuple(map(Problem.from_json, row[3]))) for row in rows), strict
    )


def _check_all(
    team: Team, sources: list[Source], expected: Mapping[str, dict[str, Any]], level: str, run: RunSettings
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    share = Share(team, sources, range(len(sources)))
    reader = ShardReader(
        run.transfer, level == "decode", hashed=lambda source: "sha256" in expected[source.url]
    )
    with closing(Progress(team, len(share.expected()), run.progress)) as progress:
        for _ in range(2):  # the second time for what a dead rank had claimed
            pipeline = wds.DataPipeline(
                *share.stages(),
                partial(filter, share.claim),
                reader,
                partial(_reports, expected=expected, decode=level == "decode"),
            )
            workers = min(cores_per_rank() if run.workers is None else run.workers, len(share.expected()))
            mine = {}
            with closing(in_workers(pipeline, workers)) as reports:
                for url, *result in filter(None, reports):
                    mine[url] = result
                    progress.advance(shards=1)
            for theirs in team.gather(mine):
                results.update(theirs)
            missed = [n for n, source in enumerate(sources) if team.together and source.url not in results]
            share = Share(team, sources, team.share(missed.copy))
            if not share.todo:
                break
    return results


def _reports(
    events: Iterable[Event], expected: Mapping[str, dict[str, Any]], decode: bool
) -> Iterator[list[Any]]:
    """For each shard: url, status, samples and problems, as JSON values."""
    findings, url = _Findings([], decode), ""
    retries: list[Problem] = []
    for event in events:
        if isinstance(event, Sample):
            findings.add_sample(event)
        elif isinstance(event, Begin):
            findings, url = _Findings(retries, decode), event.source.url
        elif isinstance(event, Problem):
            findings.add(event)
        elif isinstance(event, Dropped):
            findings.samples += 1
            findings.add(event.problem)
        elif isinstance(event, End):
            problems = findings.finish(event, expected[url])
            status = "damaged" if any(problem.severity == "error" for problem in problems) else "ok"
            yield [url, status, findings.samples, [problem.to_json() for problem in problems]]
            retries = []
        elif isinstance(event, Abort) and event.problem:
            retries.append(event.problem)
            if event.final:
                yield [url, "unreadable", 0, [problem.to_json() for problem in retries]]
                retries = []


class _Findings:
    """One attempt's problems. Every error is listed; of each warning, the first few and a count."""

    def __init__(self, problems: list[Problem], decode: bool) -> None:
        self.problems, self.decode = list(problems), decode
        self.samples = 0
        self.codes: Counter[str] = Counter()
        self.places: dict[Shape, list[tuple[str, int]]] = defaultdict(list)

    def add(self, problem: Problem) -> None:
        self.codes[problem.code] += 1
        if problem.severity == "error" or self.codes[problem.code] <= _WARNINGS_OF_A_KIND:
            self.problems.append(problem)

    def add_sample(self, sample: Sample) -> None:
        self.samples += 1
        self.places[frozenset(sample.members)].append((sample.key, sample.offset))
        for problem in member_problems(sample) if self.decode else ():
            self.add(problem)

    def finish(self, end: End, known: Mapping[str, Any]) -> list[Problem]:
        if not self.codes["scattered_sample"]:  # where every half would be faulted for the other
            self._compare_samples()
        if "sha256" in known and end.sha256 != known["sha256"]:
            self.add(
                Problem("hash_mismatch", f"its SHA-256 is {end.sha256}; its receipt says {known['sha256']}")
            )
        elif known.get("written") == 0:
            self.problems = [problem for problem in self.problems if problem.code != "zeros_only"]
        if known.get("count", self.samples) != self.samples:
            self.add(
                Problem(
                    "count_mismatch", f"it holds {self.samples} samples; sizes.json says {known['count']}"
                )
            )
        if "bad_sizes" in known:
            self.add(Problem("bad_sizes_file", known["bad_sizes"]))
        listed = Counter(problem.code for problem in self.problems)
        more = {code: n - listed[code] for code, n in self.codes.items() if n > listed[code] > 0}
        return self.problems + [Problem(code, f"and {n} more of this kind") for code, n in more.items()]

    def _compare_samples(self) -> None:
        shapes = {shape: len(places) for shape, places in self.places.items()}
        usual = common_fields(shapes)
        lacking = missing_audio(shapes) if self.decode else {}
        for shape, places in self.places.items():
            stems = {field: fields.stem(field) for field in shape}
            dotted = sorted(f for f, stem in stems.items() if stem and (stem[0].isdigit() or f not in usual))
            if shape in lacking:
                code, detail = "missing_audio", lacking[shape]
            elif dotted:
                code, detail = (
                    "dots_in_name",
                    f"its key ends at the first dot, so {', '.join(dotted)} are fields",
                )
            elif shape != usual:
                code, detail = "fields_vary", f"it has {sorted(shape)}; most samples have {sorted(usual)}"
            else:
                continue
            for key, offset in places:
                self.add(Problem(code, detail, key, offset))
