"""Stopping on SIGTERM and Ctrl-C: cleanly where we can, and in any case soon."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from wdsproc.core.errors import Stopped

_STOPS = (signal.SIGINT, signal.SIGTERM)
_CLEAN_UP_SECONDS = 10  # torchrun and SLURM send SIGKILL after 30


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """Raises Stopped in the main thread. Afterwards a signal simply ends the process."""
    stops: list[Stopped] = []

    def stop(number: int, _frame: FrameType | None) -> None:
        if not stops:  # a second signal must not interrupt the clean-up
            stops.append(Stopped(number))
            # A library may swallow the exception. Being killed is safe at any moment, so that will do.
            last_resort = threading.Timer(_CLEAN_UP_SECONDS, os._exit, [stops[0].exit_code])
            last_resort.daemon = True
            last_resort.start()
            raise stops[0]

    def swallowed(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, Stopped):  # the signal came during a finalizer
            os._exit(unraisable.exc_value.exit_code)
        sys.__unraisablehook__(unraisable)

    sys.unraisablehook = swallowed
    for number in _STOPS:
        signal.signal(number, stop)
    try:
        yield
    except Exception:
        if stops:  # an interrupted import, for one, turns it into an error of its own
            raise stops[0] from None
        raise
    finally:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN if stops else signal.SIG_DFL)


def stop_with_parent() -> None:
    """A killed torchrun leaves its ranks running, holding GPUs that the next launch needs."""
    parent, main = os.getppid(), threading.get_ident()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        signal.pthread_kill(main, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
