"""torchrun's own TCPStore, behind calls that cannot hang."""

import os
import queue
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as TimedOut
from datetime import timedelta
from typing import Any


def patience() -> float:
    """How many seconds of silence mean that a rank or the store is gone."""
    return float(os.environ.get("WDSPROC_PATIENCE", "60"))


class LinkLost(Exception):
    """The store does not answer. It never will again, as far as this process is concerned."""


class Link:
    """A host that vanishes sends no reset, and a call to it then blocks whatever its timeout.
    So calls are made on a thread that can be abandoned. A forked process gets its own connection."""

    def __init__(self, host_it: bool) -> None:
        self.lost = False
        self._start(host_it)

    def call(self, method: str, *arguments: Any) -> Any:
        if self.lost:
            raise LinkLost
        if self._pid != os.getpid():
            self._start(host_it=False)
        answer: Future[Any] = Future()
        self._calls.put((answer, method, arguments))
        try:
            return answer.result(patience())
        except (TimedOut, RuntimeError) as error:
            self.lost = True
            raise LinkLost from error

    def close(self) -> None:
        self._calls.put(None)
        if not self.lost:
            self._thread.join(1)

    def _start(self, host_it: bool) -> None:
        self._pid = os.getpid()
        self._calls: queue.SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(host_it,), daemon=True)
        self._thread.start()

    def _serve(self, host_it: bool) -> None:
        from torch.distributed import TCPStore

        store = None
        while call := self._calls.get():
            answer, method, arguments = call
            try:
                store = store or TCPStore(
                    os.environ["MASTER_ADDR"],
                    int(os.environ["MASTER_PORT"]),
                    is_master=host_it,
                    timeout=timedelta(seconds=patience()),
                    wait_for_workers=False,
                )
                answer.set_result(getattr(store, method)(*arguments))
            except Exception as error:  # handed to the caller
                answer.set_exception(error)
