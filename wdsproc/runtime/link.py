"""torchrun's own TCPStore, behind calls that cannot hang."""

import contextlib
import os
import queue
import socket
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as TimedOut
from datetime import timedelta
from typing import Any

from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.notices import notice


def patience() -> float:
    """How many seconds of silence mean that a rank or the store is gone."""
    text = os.environ.get("WDSPROC_PATIENCE", "60")
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise UsageError(f"WDSPROC_PATIENCE={text!r} is not a number of seconds above 0")


def host_store(host: str, port: int, **options: Any) -> Any:
    """torch listens on every interface, which a job that stays on one machine has no need of."""
    import torch
    from torch.distributed import TCPStore

    if host in ("127.0.0.1", "localhost"):
        listener = socket.create_server(("127.0.0.1", port))
        host, port = listener.getsockname()
        options["master_listen_fd"] = listener.detach()
        if torch.__version__ < "2.8.0a0":  # the default server, on libuv, could not take over a socket
            options["use_libuv"] = False
    return TCPStore(host, port, is_master=True, **{"wait_for_workers": False, **options})


class ConnectionLost(Exception):
    """The store or rank 0 does not answer. It never will again, as far as this process is concerned."""


class StoreConnection:
    """A host that vanishes sends no reset, and a call to it then blocks whatever its timeout.
    So calls are made on a thread that can be abandoned. A forked process gets its own connection."""

    def __init__(self, host_it: bool) -> None:
        self.lost = False
        self._rank_pid = os.getpid()
        self._start(host_it)

    def call(self, method: str, *arguments: Any) -> Any:
        if self.lost:
            raise ConnectionLost
        if self._pid != os.getpid():
            self._start(host_it=False)
        answer: Future[Any] = Future()
        self._calls.put((answer, method, arguments))
        try:
            return answer.result(patience())
        except (TimedOut, RuntimeError, OSError) as error:
            why = first_line(error) if answer.done() else f"it was silent for {patience():g} s"
            place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            raise ConnectionLost(f"torchrun's store at {place} is lost ({why})") from error

    def give_up(self, cause: ConnectionLost, quietly: bool) -> None:
        """Only the first cause is told, and only by the rank: its workers lose the same store.

        Once the work is over it is no news, as the store's host may leave first.
        """
        already, self.lost = self.lost, True
        if not already and not quietly and os.getpid() == self._rank_pid:
            notice(f"rank {os.environ.get('RANK')} goes on alone, with its own share of the shards: {cause}")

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
                store = store or (host_store if host_it else TCPStore)(
                    os.environ["MASTER_ADDR"],
                    int(os.environ["MASTER_PORT"]),
                    timeout=timedelta(seconds=patience()),
                    wait_for_workers=False,
                )
                answer.set_result(getattr(store, method)(*arguments))
            except Exception as error:  # handed to the caller
                answer.set_exception(error)
