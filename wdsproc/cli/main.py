"""The `wdsproc` command. Nothing that it imports before parsing may import torch."""

import argparse
import contextlib
import importlib
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from wdsproc.cli.output import say
from wdsproc.cli.signals import stop_on_signals, stop_with_parent
from wdsproc.core.errors import ReportedByOtherRank, Stopped, UsageError, WdsprocError, WouldLoseWork
from wdsproc.core.ranks import under_torchrun
from wdsproc.core.version import VERSION

COMMANDS = (
    *("demo", "tokenize", "status", "verify", "listen", "kmeans"),
    *("check", "repair", "pack", "export", "report"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="wdsproc", description="Turn WebDataset shards of audio into shards of tokens.")
    parser.add_argument("--version", action="version", version=f"wdsproc {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"wdsproc.cli.{name}")
        # No abbreviations: a script that used one would break when a flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object to standard output")
        command.set_defaults(run=module.run)
    return parser


def execute(argv: Sequence[str], arguments: argparse.Namespace) -> int:
    """Parse `argv` into `arguments`, and run the command."""
    argv = list(argv[1:] if argv[:1] == ["--"] else argv)
    build_parser().parse_args(argv, arguments)
    for name, value in vars(arguments).items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, (int, float)) and not number >= 0 and name != "seed":
                raise UsageError(f"--{name.replace('_', '-')} must be 0 or more, not {number:g}")
    arguments.argv, arguments.stdout = argv, sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
        return arguments.run(arguments)


def run_command(argv: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    arguments = argparse.Namespace(answered=False)
    try:
        return execute(argv, arguments)
    except (WdsprocError, Stopped) as error:
        if isinstance(error, WouldLoseWork):
            say(*f"wdsproc: {error}".split("\n"))
        elif not isinstance(error, ReportedByOtherRank):
            say(f"wdsproc: {error}")
        follower = under_torchrun() and os.environ.get("RANK", "0") != "0"
        if "--json" in argv and not arguments.answered and not follower:
            print(json.dumps({"error": str(error), "exit_code": error.exit_code}), flush=True)
        return error.exit_code


def main() -> NoReturn:
    try:
        with stop_on_signals():
            if under_torchrun():
                stop_with_parent()
            status = run_command(sys.argv[1:])
            sys.stdout.flush()
            sys.stderr.flush()
    except Stopped as stop:
        status = stop.exit_code
    except BrokenPipeError:  # as after `| head`
        os._exit(141)
    if under_torchrun():
        # No rerun can mend a damaged source, so it must not cost torchrun's restarts.
        os._exit(0 if status == 3 else status)  # without waiting for a call to a store that is gone
    if status not in (0, 2, 3) and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        os._exit(status)  # without waiting for a thread that is deep in a long clip
    sys.exit(status)
