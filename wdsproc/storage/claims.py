"""Claims, by which a process tells others that it is computing a result, so that they need not.

A claim only saves work. If two processes both believe that they hold it, both compute the same bytes. So a
claim may be taken over on mere suspicion, and nobody has to wait for ever.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from wdsproc.core.patience import read_patience
from wdsproc.core.processes import ProcessId, is_running, own_process

# These times are multiples of WDSPROC_PATIENCE, which is 60 s by default.
_HEARTBEAT = 1 / 60
_MAX_SILENCE = 1 / 4
_MAX_WAIT = 10  # A holder may be alive and yet stuck.
# Holders that leave no result have failed or have a full disk. The rest should not queue up to do the same.
_MAX_HOLDERS = 2
_MIN_PAUSE_SECONDS = 0.005
_MAX_PAUSE_SECONDS = 0.5


def pause(waiting_since: float) -> None:
    """Sleep for a tenth of the wait so far, so that short waits end promptly and long ones cost little."""
    seconds = (time.monotonic() - waiting_since) / 10
    time.sleep(min(max(seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS))


def read_max_silence() -> float:
    """Return how many seconds without a heartbeat mean that a claim's holder is gone."""
    return _MAX_SILENCE * read_patience()


class Holder(msgspec.Struct, frozen=True):
    """Who holds a claim. `token` tells apart the callers in one process, and those of unknown processes."""

    token: str
    process: ProcessId | None

    @classmethod
    def for_this_process(cls) -> "Holder":
        return cls(token=uuid.uuid4().hex, process=own_process())


@dataclass
class _Sighting:
    """What a waiting process has seen of a claim. The times are on its own clock, as nodes' clocks differ."""

    holder: Holder | None
    heartbeat: int
    holder_since: float
    heartbeat_since: float
    earlier_holders: int = 0


class ClaimWatch:
    """Follows the claims of others over time, to tell which are still worth waiting for."""

    def __init__(self) -> None:
        self._sightings: dict[str, _Sighting] = {}

    def is_worth_waiting(self, name: str, holder: Holder | None, heartbeat: int) -> bool:
        """Note a claim's present state, and tell whether its holder is likely to deliver.

        `holder` is None if it is not known. `heartbeat` is any number that the holder keeps changing.
        """
        now = time.monotonic()
        first = _Sighting(holder=holder, heartbeat=heartbeat, holder_since=now, heartbeat_since=now)
        seen = self._sightings.setdefault(name, first)
        if holder is not None and holder != seen.holder:
            if seen.holder is not None:
                seen.earlier_holders += 1
            seen.holder = holder
            seen.holder_since = now
            seen.heartbeat_since = now
        if heartbeat != seen.heartbeat:
            seen.heartbeat = heartbeat
            seen.heartbeat_since = now

        is_dead = holder is not None and is_running(holder.process) is False
        is_silent = now - seen.heartbeat_since > read_max_silence()
        is_stuck = now - seen.holder_since > _MAX_WAIT * read_patience()
        return not (is_dead or is_silent or is_stuck or seen.earlier_holders >= _MAX_HOLDERS)


@contextmanager
def keep_beating(beat: Callable[[], None]) -> Iterator[None]:
    """Call `beat` now and then on a thread, for as long as the block lasts."""
    interval = _HEARTBEAT * read_patience()
    stop = threading.Event()

    def run() -> None:
        while not stop.wait(interval):
            beat()

    thread = threading.Thread(target=run, name="wdsproc-claim", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class FolderClaims:
    """Claims among the processes that share a folder. Each is a file that names its holder, who touches it.

    File locks would not do. Some cluster file systems lack them, and a suspended process keeps its own.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._holder = Holder.for_this_process()
        self._watch = ClaimWatch()

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Tell whether this process should compute the result, and if so hold the claim during the block."""
        path = self._folder / f"{name}.claim"
        if not self._take(path):
            yield False
            return

        def touch() -> None:
            with suppress(OSError):
                os.utime(path)

        try:
            with keep_beating(touch):
                yield True
        finally:
            with suppress(OSError):
                if _parse_holder(path.read_bytes()) in (self._holder, None):  # It may have been taken over.
                    path.unlink()

    def _take(self, path: Path) -> bool:
        """Make the claim's file, unless another's is worth waiting for. An unusable folder stops nobody."""
        try:
            with suppress(FileNotFoundError):
                with path.open("rb") as file:
                    heartbeat = os.fstat(file.fileno()).st_mtime_ns
                    other = _parse_holder(file.read())
                if self._watch.is_worth_waiting(path.name, other, heartbeat):
                    return False
                if _parse_holder(path.read_bytes()) == other:  # Another waiter may have been quicker.
                    path.unlink()
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return True
        try:
            with path.open("xb") as new_file:
                new_file.write(msgspec.json.encode(self._holder))
        except FileExistsError:
            return False
        except OSError:
            return True
        return True


def _parse_holder(data: bytes) -> Holder | None:
    """Return None for a claim that is not written yet, or that a full disk has left empty."""
    with suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(data, type=Holder)
    return None
