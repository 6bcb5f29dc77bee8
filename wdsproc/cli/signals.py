"""Stopping a command on SIGTERM and Ctrl-C: cleanly if possible, and in any case soon."""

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

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLEAN_UP_SECONDS = 10  # torchrun and SLURM send SIGKILL after 30 seconds.
_PARENT_POLL_SECONDS = 0.2


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """Raise Stopped in the main thread if SIGINT or SIGTERM arrives during the block.

    After the block, a signal simply ends the process, unless the process is already stopping.
    """
    stop: Stopped | None = None

    def raise_stopped(signal_number: int, _frame: FrameType | None) -> None:
        nonlocal stop
        if stop is not None:  # A second signal must not interrupt the clean-up.
            return
        stop = Stopped(signal_number)
        # A library may swallow the exception. Being killed is safe at any moment, so that is the last resort.
        kill_timer = threading.Timer(_CLEAN_UP_SECONDS, os._exit, [stop.exit_code])
        kill_timer.daemon = True
        kill_timer.start()
        raise stop

    sys.unraisablehook = _exit_if_stop_was_swallowed
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, raise_stopped)
    try:
        yield
    except Exception:
        if stop is not None:  # Some code, such as an import, turns Stopped into an error of its own.
            raise stop from None
        raise
    finally:
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL if stop is None else signal.SIG_IGN)


def _exit_if_stop_was_swallowed(unraisable: Any) -> None:
    """Exit if the signal came during a finalizer, where Python would only print Stopped and go on."""
    if isinstance(unraisable.exc_value, Stopped):
        os._exit(unraisable.exc_value.exit_code)
    sys.__unraisablehook__(unraisable)


def stop_with_parent() -> None:
    """Have SIGTERM sent to the calling thread once this process's parent is gone.

    A killed torchrun would otherwise leave its ranks running, holding GPUs that the next launch needs.
    """
    parent_pid = os.getppid()
    main_thread_id = threading.get_ident()

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        signal.pthread_kill(main_thread_id, signal.SIGTERM)

    threading.Thread(target=watch_parent, daemon=True).start()
