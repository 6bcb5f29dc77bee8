"""The `wdsproc` command. Nothing that it imports before parsing may import torch."""

import argparse
import contextlib
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from wdsproc.cli.output import say
from wdsproc.core.errors import Stopped, UsageError, WdsprocError
from wdsproc.core.ranks import under_torchrun
from wdsproc.core.version import VERSION

COMMANDS = ("demo", "tokenize", "status", "verify", "listen", "kmeans", "check", "repair")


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


def run(argv: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    argv = list(argv[1:] if argv[:1] == ["--"] else argv)
    try:
        arguments = build_parser().parse_args(argv)
        arguments.argv, arguments.stdout = argv, sys.stdout
        with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
            return arguments.run(arguments)
    except (WdsprocError, Stopped) as error:
        if not getattr(error, "reported", False):
            say(f"wdsproc: {error}")
            if "--json" in argv:
                print(json.dumps({"error": str(error), "exit_code": error.exit_code}), flush=True)
        return error.exit_code


def stop_on_signals() -> None:
    def stop(number: int, _frame: FrameType | None) -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_IGN)  # so that a second one cannot interrupt the clean-up
        raise Stopped(number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)


def main() -> NoReturn:
    stop_on_signals()
    status = run(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # No rerun can mend a damaged source, so it must not cost torchrun's restarts.
    status = 0 if status == 3 and under_torchrun() else status
    if status not in (0, 2, 3):
        os._exit(status)  # without waiting for a thread that is deep in a long clip
    sys.exit(status)
