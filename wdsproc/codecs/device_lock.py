"""Lanes share a device's memory, until one of them needs it all."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLock:
    def __init__(self) -> None:
        self._door, self._changed = threading.Lock(), threading.Condition()
        self._inside = 0

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._door, self._changed:
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Waits for the others to leave, and lets none in."""
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._inside)
            yield
