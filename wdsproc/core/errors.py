"""The errors that wdsproc raises on purpose. Any other exception is a bug, and stops the job."""

import importlib
import signal
from numbers import Integral
from types import ModuleType
from typing import Any


class WdsprocError(Exception):
    """Something outside the program kept it from finishing. The message says what to do."""

    exit_code = 1


class ReportedByOtherRank(WdsprocError):
    """Another rank has failed and said why. This one only leaves with the same status."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message, exit_code)
        self.exit_code = exit_code

    def __str__(self) -> str:
        return str(self.args[0])


class UsageError(WdsprocError):
    """The call itself is wrong, so running it again unchanged cannot help."""

    exit_code = 2


class WouldLoseWork(UsageError):
    """A run would lose finished work. The message has a line for each loss, each of them safe to print."""


class NoShards(UsageError):
    """A folder or a pattern has no shard. It may be a corpus."""


class OverLimitError(UsageError):
    """A whole file is past one of the bounds in `wdsproc.core.limits`."""


class TransferError(WdsprocError):
    """Bytes could not be fetched or stored. This says nothing about the bytes themselves.

    If `permanent`, trying again cannot help. If `missing`, there surely is no such file.
    `wait` is how many seconds the server has asked to be left alone.
    """

    wait: float | None = None

    def __init__(self, message: str, permanent: bool = False, missing: bool = False) -> None:
        super().__init__(message)
        self.permanent = permanent or missing
        self.missing = missing


class DataError(WdsprocError):
    """The data is bad. `code` is one of `wdsproc.core.problems.KINDS`."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class Stopped(BaseException):
    """A signal asked the job to stop. Like KeyboardInterrupt, no handler may swallow it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


def require_whole(name: str, value: Any, minimum: int) -> None:
    """Refuse a setting unless it is an integer of `minimum` or more. A bool does not count as one."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise UsageError(f"{name} must be a whole number of {minimum} or more, not {value!r}")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs the {extra} extra ({error}); "
            f"in a clone of wdsproc, run: pip install '.[{extra}]'"
        ) from error
    except (OSError, RuntimeError) as error:  # as from a native library that was built for another torch
        raise UsageError(f"{purpose} needs {module}, which does not load: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    """Shorten a library's exception for a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
