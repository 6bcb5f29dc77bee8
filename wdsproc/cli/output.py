"""Printing a command's result: text for people on standard error, and JSON for scripts on standard output."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from wdsproc.core.text import printable

MAX_LINES = 20
EXIT_WORK_LEFT = 1
EXIT_DAMAGED_SOURCES = 3


def print_lines(lines: Iterable[str]) -> None:
    """Write the lines to standard error in one call, with their control characters made harmless."""
    sys.stderr.write("".join(printable(line) + "\n" for line in lines))
    sys.stderr.flush()


def print_result(arguments: Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Print the `lines` for people, and with `--json` also the `result` for scripts."""
    print_lines(lines)
    arguments.result_printed = True  # An error after this must not print a second JSON object.
    if arguments.json:
        print(json.dumps(result), file=arguments.stdout, flush=True)


def limit_lines(lines: list[str], max_lines: int = MAX_LINES) -> list[str]:
    """Return the first `max_lines` lines, and one that counts the rest if there are more."""
    if len(lines) <= max_lines:
        return lines
    return [*lines[:max_lines], f"  and {len(lines) - max_lines:,} more (see --json)"]
