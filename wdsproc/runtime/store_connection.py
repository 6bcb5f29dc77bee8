"""The connection to torchrun's own key-value store, a TCPStore, through calls that cannot hang."""

import os
import queue
import socket
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as TimedOut
from datetime import timedelta
from typing import Any, NamedTuple

from wdsproc.core.errors import first_line
from wdsproc.core.notices import notice
from wdsproc.core.patience import read_patience


def host_store(host: str, port: int, **options: Any) -> Any:
    """Start the server of a TCPStore in this process, and return the store.

    torch would listen on every interface. A job that stays on one machine has no need of that, so its store
    is given a socket that listens on the loopback interface alone.
    """
    import torch
    from torch.distributed import TCPStore

    if host in ("127.0.0.1", "localhost"):
        listener = socket.create_server(("127.0.0.1", port))
        host, port = listener.getsockname()
        options["master_listen_fd"] = listener.detach()
        # Before torch 2.8, the default server, which runs on libuv, cannot take over a socket.
        if torch.__version__ < "2.8.0a0":
            options["use_libuv"] = False
    options.setdefault("wait_for_workers", False)
    return TCPStore(host, port, is_master=True, **options)


class ConnectionLost(Exception):
    """The store or rank 0 does not answer. It never will again, as far as this process is concerned."""


class _Call(NamedTuple):
    """A call of one of the TCPStore's methods, whose result or exception goes to `answer`."""

    answer: Future[Any]
    method: str
    arguments: tuple[Any, ...]


class StoreConnection:
    """Calls the TCPStore on a thread that can be abandoned.

    A host that vanishes sends no reset, and a call to it then blocks whatever its timeout.
    A forked process gets a thread and a connection of its own at its first call.
    """

    def __init__(
        self, is_host: bool, address: tuple[str, int] | None = None, patience: float | None = None
    ) -> None:
        """Connect to the store. If `is_host`, this process runs the store's server too.

        `address` is a host and a port, by default torchrun's. `patience` is the seconds that a call may take.
        """
        self._address = address
        self._patience = patience
        self.is_lost = False
        self._rank_pid = os.getpid()
        self._start_thread(is_host)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the TCPStore. Raise ConnectionLost if the call fails or takes too long."""
        if self.is_lost:
            raise ConnectionLost
        if self._thread_pid != os.getpid():
            self._start_thread(is_host=False)
        answer: Future[Any] = Future()
        self._calls.put(_Call(answer, method, arguments))
        patience = self._patience or read_patience()
        try:
            return answer.result(timeout=patience)
        except (TimedOut, RuntimeError, OSError) as error:
            cause = first_line(error) if answer.done() else f"it was silent for {patience:g} s"
            host, port = self._address or (os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
            raise ConnectionLost(f"torchrun's store at {host}:{port} is lost ({cause})") from error

    def give_up(self, cause: ConnectionLost, quietly: bool) -> None:
        """Make all later calls fail at once, and tell the user why, unless it is to be done `quietly`.

        Only the first cause is told, and only by the rank's own process, as its workers lose the same store.
        """
        was_lost = self.is_lost
        self.is_lost = True
        if not was_lost and not quietly and os.getpid() == self._rank_pid:
            notice(f"rank {os.environ.get('RANK')} goes on alone, with its own share of the shards: {cause}")

    def close(self) -> None:
        self._calls.put(None)
        if not self.is_lost:
            self._thread.join(timeout=1)

    def _start_thread(self, is_host: bool) -> None:
        self._thread_pid = os.getpid()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._answer_calls, args=(is_host,), daemon=True)
        self._thread.start()

    def _answer_calls(self, is_host: bool) -> None:
        """Make each call in the queue, until None ends the queue. The first call opens the store."""
        from torch.distributed import TCPStore

        open_store = host_store if is_host else TCPStore
        store = None
        while True:
            call = self._calls.get()
            if call is None:
                return
            try:
                if store is None:
                    host, port = self._address or (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
                    store = open_store(
                        host,
                        port,
                        timeout=timedelta(seconds=read_patience()),
                        wait_for_workers=False,
                    )
                method = getattr(store, call.method)
                call.answer.set_result(method(*call.arguments))
            except Exception as error:  # The caller's thread raises it.
                call.answer.set_exception(error)
