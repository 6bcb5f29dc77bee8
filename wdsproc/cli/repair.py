"""Write clean copies of shards, with every whole sample, to another folder."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from wdsproc.cli import options
from wdsproc.cli.output import at_most, emit, summary_lines

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder_flags(parser)
    options.add_launch_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.checking.repairing import repair

    settings = options.run_settings(arguments)
    return repair(
        arguments.shards, arguments.out, run=settings, announce=partial(_announce, arguments)
    ).exit_code


def _announce(arguments: Namespace, summary: Summary) -> None:
    from wdsproc.folder.output import open_folder

    folder_state = open_folder(summary.out, options.transfer(arguments)) if summary.rejects else None
    lost = folder_state.rejected(folder_state.finished) if folder_state else []
    lines = [f"  lost from {each['shard']}: {each['key']}: {each['code']}: {each['detail']}" for each in lost]
    emit(arguments, summary.to_json() | {"lost": lost}, [*summary_lines(summary), *at_most(lines)])
