"""Write clean copies of shards, with every whole sample, to another folder."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from wdsproc.cli import options
from wdsproc.cli.output import limit_lines, print_result
from wdsproc.cli.summaries import describe_summary

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder_flags(parser)
    options.add_launch_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.checking.repairing import repair

    summary = repair(
        arguments.shards,
        arguments.out,
        run=options.make_run_settings(arguments),
        announce=partial(_print_summary_and_losses, arguments),
    )
    return summary.exit_code


def _print_summary_and_losses(arguments: Namespace, summary: Summary) -> None:
    """Print the summary, and then the samples that the clean copies lack."""
    from wdsproc.folder.output import open_folder

    lost_samples = []
    if summary.rejects:
        folder_state = open_folder(summary.out, options.make_transfer(arguments))
        lost_samples = folder_state.list_rejected(folder_state.finished)
    lost_lines = [
        f"  lost from {sample['shard']}: {sample['key']}: {sample['code']}: {sample['detail']}"
        for sample in lost_samples
    ]
    lines = [*describe_summary(summary), *limit_lines(lost_lines)]
    print_result(arguments, summary.to_json() | {"lost": lost_samples}, lines)
