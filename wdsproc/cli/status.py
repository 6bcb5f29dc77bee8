"""Show how far an output folder is, during a run or after it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from wdsproc.cli import options
from wdsproc.cli.output import limit_lines, print_result
from wdsproc.cli.summaries import describe_summary
from wdsproc.core.text import count, duration

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary

_MAX_PROGRESS_LINES = 64


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the output folder, local or s3://")
    parser.add_argument("--accept-damaged", action="store_true", help="exit 0 although a source was damaged")
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.inspecting.statuses import status

    summary = status(
        arguments.out, accept_damaged=arguments.accept_damaged, transfer=options.make_transfer(arguments)
    )
    headline, *details = describe_summary(summary)
    progress = limit_lines(_describe_progress(summary), _MAX_PROGRESS_LINES)
    print_result(arguments, summary.to_json(), [headline, *progress, *details])
    return summary.exit_code


def _describe_progress(summary: Summary) -> list[str]:
    """Return the time that is left, if any shards are, and then the speed of each rank."""
    lines = []
    if summary.shards["left"]:
        if summary.seconds_left:
            lines.append(f"  time left: {duration(summary.seconds_left)}")
        else:
            lines.append("  time left: unknown, as no shard has finished lately")
    for rank in summary.ranks:
        lines.append(
            f"  rank {rank['rank']}: {count(rank['shards'], 'shard')}, {rank['speed']:.1f}x real time"
        )
    return lines
