"""Find damaged shards and bad samples. It needs no model."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from wdsproc.checking.settings import LEVELS
from wdsproc.cli import options
from wdsproc.cli.output import limit_lines, print_result
from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.storage.lists import format_list_line
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import TAR_SUFFIX, redact

if TYPE_CHECKING:
    from wdsproc.checking.job import CheckReport


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shards", nargs="*", metavar="SHARDS", help=options.SHARDS_HELP)
    parser.add_argument(
        "--level",
        choices=LEVELS,
        default="decode",
        help="the tar alone, or also what its members hold (default %(default)s)",
    )
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--good-list", metavar="FILE", help="write the shards that pass, as SHARDS takes them"
    )
    parser.add_argument("--bad-list", metavar="FILE", help="write the others")

    laion = parser.add_argument_group("the flags of LAION's check_tars.py, in place of SHARDS")
    laion.add_argument("--tar-path", metavar="P", help="a folder, s3:// prefix or 'pipe:aws s3 cp s3://...'")
    laion.add_argument("--start", type=int, default=0, metavar="A", help="the first is P/A.tar (default 0)")
    laion.add_argument(
        "--end", type=int, metavar="B", help="the last is P/(B-1).tar (default: all that exist)"
    )
    laion.add_argument("--exclude", type=int, nargs="+", default=[], metavar="N", help="numbers to leave out")
    laion.add_argument("--order", action="store_true", help="no effect: the report is always in order")
    laion.add_argument("--batch-size", type=int, metavar="N", help="no effect")
    options.add_launch_flags(parser)


def run(arguments: Namespace) -> int:
    _require_one_kind_of_input(arguments)
    _require_free_list_paths(arguments)
    run_settings = options.make_run_settings(arguments)

    from wdsproc.checking.job import check
    from wdsproc.checking.numbered import list_numbered_shards

    shards = arguments.shards
    if arguments.tar_path:
        shards, transfer = list_numbered_shards(
            arguments.tar_path,
            start=arguments.start,
            end=arguments.end,
            exclude=arguments.exclude,
            transfer=run_settings.transfer,
        )
        run_settings = replace(run_settings, transfer=transfer)
    report = check(
        shards,
        level=arguments.level,
        strict=arguments.strict,
        run=run_settings,
        announce=partial(_publish_report, arguments),
    )
    return report.exit_code


def _require_one_kind_of_input(arguments: Namespace) -> None:
    if bool(arguments.shards) == bool(arguments.tar_path):
        raise UsageError("give either SHARDS or --tar-path")
    if arguments.shards and (arguments.start or arguments.end is not None or arguments.exclude):
        raise UsageError("--start, --end and --exclude go with --tar-path")


def _require_free_list_paths(arguments: Namespace) -> None:
    """Raise UsageError if `--good-list` or `--bad-list` would overwrite a tar, an input or the other list."""
    paths_in_use = {os.path.realpath(shard) for shard in arguments.shards}
    for path in (arguments.good_list, arguments.bad_list):
        if not path:
            continue
        if TAR_SUFFIX.search(path) or os.path.isdir(path) or os.path.realpath(path) in paths_in_use:
            raise UsageError(f"{path} is a tar, a folder or in use: write the list to another file")
        paths_in_use.add(os.path.realpath(path))


def _publish_report(arguments: Namespace, report: CheckReport) -> None:
    """Print the report, and write the lists of shards that the user asked for."""
    print_result(arguments, report.to_json(), _describe_report(report))
    if arguments.good_list:
        _write_list(arguments.good_list, [shard.url for shard in report.shards if report.passes(shard)])
    if arguments.bad_list:
        _write_list(arguments.bad_list, [shard.url for shard in report.shards if not report.passes(shard)])


def _write_list(path: str, urls: list[str]) -> None:
    text = "".join(f"{format_list_line(url)}\n" for url in urls)
    write_atomically(Path(path), text.encode())


def _describe_report(report: CheckReport) -> Iterator[str]:
    """Yield each shard's problems with what to do about them, and then the totals."""
    for shard in report.shards:
        if not shard.problems:
            continue
        yield f"{redact(shard.url)}: {shard.status}, {count(shard.samples, 'sample')}"
        errors_first = sorted(shard.problems, key=lambda problem: problem.severity != "error")
        yield from limit_lines([f"  {problem.severity}: {problem}" for problem in errors_first])
        distinct_advice = dict.fromkeys(problem.advice for problem in errors_first)
        for advice in distinct_advice:
            yield f"  To do: {advice}"
    yield _describe_totals(report)


def _describe_totals(report: CheckReport) -> str:
    """Return a line such as `3 shards, 90 samples: 2 ok (1 with warnings), 1 damaged, 0 unreadable`."""
    shards_by_status = Counter(shard.status for shard in report.shards)
    warned_shards = sum(1 for shard in report.shards if shard.status == "ok" and shard.problems)
    samples = sum(shard.samples for shard in report.shards)
    line = f"{count(len(report.shards), 'shard')}, {count(samples, 'sample')}: {shards_by_status['ok']:,} ok"
    if warned_shards:
        line += f" ({warned_shards:,} with warnings)"
    line += f", {shards_by_status['damaged']:,} damaged, {shards_by_status['unreadable']:,} unreadable"
    return line
