"""A lock with which the lanes share a device's memory, until one of them needs all of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLock:
    """A readers-writer lock: any number of lanes hold it `shared`, or one lane holds it `exclusive`."""

    def __init__(self) -> None:
        # Every lane passes through the entrance. An exclusive holder keeps it shut from when it begins to
        # wait, so that no new lane can overtake it.
        self._entrance = threading.Lock()
        self._lane_left = threading.Condition()
        self._sharing_lanes = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Use the device beside the other lanes."""
        with self._entrance, self._lane_left:
            self._sharing_lanes += 1
        try:
            yield
        finally:
            with self._lane_left:
                self._sharing_lanes -= 1
                self._lane_left.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for the other lanes to leave the device, and let none in until the block ends."""
        with self._entrance:
            with self._lane_left:
                self._lane_left.wait_for(lambda: self._sharing_lanes == 0)
            yield
