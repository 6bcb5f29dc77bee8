"""The `wdsproc` command. Nothing that it imports before parsing may import torch.

`main` is the process: it handles signals and exits. It calls `run_command`, which reports errors, and that
calls `execute`, which parses the flags and runs the command's module.
"""

import argparse
import contextlib
import importlib
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from wdsproc.cli.output import EXIT_DAMAGED_SOURCES, print_lines
from wdsproc.cli.signals import stop_on_signals, stop_with_parent
from wdsproc.core.errors import ReportedByOtherRank, Stopped, UsageError, WdsprocError, WouldLoseWork
from wdsproc.core.ranks import under_torchrun
from wdsproc.core.version import VERSION

# Each is a module of this package. `--help` lists them in this order.
COMMANDS = (
    "demo",
    "tokenize",
    "status",
    "verify",
    "listen",
    "kmeans",
    "check",
    "repair",
    "pack",
    "export",
    "report",
)
_EXIT_BROKEN_PIPE = 141  # A shell gives this status for a process that SIGPIPE has killed.


class _Parser(argparse.ArgumentParser):
    """A parser that raises UsageError where argparse would exit, so that all errors are reported alike."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. It sets `run` to the chosen command's function."""
    parser = _Parser(prog="wdsproc", description="Turn WebDataset shards of audio into shards of tokens.")
    parser.add_argument("--version", action="version", version=f"wdsproc {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"wdsproc.cli.{name}")
        # Abbreviations are off, because a script that used one would break when a flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object to standard output")
        command.set_defaults(run=module.run)
    return parser


def execute(argv: Sequence[str], arguments: argparse.Namespace) -> int:
    """Parse `argv` into `arguments`, run the command, and return its exit status.

    Beside the flags, the command finds its words in `arguments.argv`, and the true standard output in
    `arguments.stdout`.
    """
    if argv[:1] == ["--"]:  # This may come from `torchrun -m wdsproc -- COMMAND`.
        argv = argv[1:]
    words = list(argv)
    build_parser().parse_args(words, arguments)
    _refuse_negative_numbers(arguments)
    arguments.argv = words
    arguments.stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints must not spoil the JSON.
        return arguments.run(arguments)


def _refuse_negative_numbers(arguments: argparse.Namespace) -> None:
    """Raise UsageError if any flag but `--seed` has a negative number, or NaN."""
    for name, value in vars(arguments).items():
        if name == "seed":
            continue
        values = value if isinstance(value, list) else [value]
        for number in values:
            if isinstance(number, (int, float)) and not number >= 0:
                raise UsageError(f"--{name.replace('_', '-')} must be 0 or more, not {number:g}")


def run_command(argv: Sequence[str]) -> int:
    """Run one command and return its exit status. An expected error is printed without a traceback."""
    arguments = argparse.Namespace(result_printed=False)
    try:
        return execute(argv, arguments)
    except (WdsprocError, Stopped) as error:
        message = f"wdsproc: {error}"
        if isinstance(error, WouldLoseWork):  # Only this error's line breaks are known to be safe to print.
            print_lines(message.split("\n"))
        elif not isinstance(error, ReportedByOtherRank):
            print_lines([message])
        # Standard output gets one JSON object in all, from the leader. The flags may not have been parsed.
        is_follower = under_torchrun() and os.environ.get("RANK", "0") != "0"
        if "--json" in argv and not arguments.result_printed and not is_follower:
            print(json.dumps({"error": str(error), "exit_code": error.exit_code}), flush=True)
        return error.exit_code


def main() -> NoReturn:
    """Run the command that this process was started with, and exit with its status."""
    try:
        with stop_on_signals():
            if under_torchrun():
                stop_with_parent()
            status = run_command(sys.argv[1:])
            sys.stdout.flush()
            sys.stderr.flush()
    except Stopped as stop:
        status = stop.exit_code
    except BrokenPipeError:  # The reader has gone, as with `| head`.
        os._exit(_EXIT_BROKEN_PIPE)
    _exit_process(status)


def _exit_process(status: int) -> NoReturn:
    """End the process. Where a thread could hold up a normal exit, `os._exit` ends it without waiting."""
    if under_torchrun():
        # No rerun can mend a damaged source, so it must not use up torchrun's restarts.
        if status == EXIT_DAMAGED_SOURCES:
            status = 0
        os._exit(status)  # A thread may be in a call to a rendezvous store that is gone.
    may_be_interrupted = status not in (0, UsageError.exit_code, EXIT_DAMAGED_SOURCES)
    non_daemon_threads = [thread for thread in threading.enumerate() if not thread.daemon]
    if may_be_interrupted and len(non_daemon_threads) > 1:
        os._exit(status)  # A thread may be deep in a long clip.
    sys.exit(status)
