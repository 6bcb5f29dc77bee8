"""Starting wdsproc and torchrun in milliseconds, as forks of a server that has imported torch already.

Each is a real process in a session of its own, which runs the command's own `main`. The tests, the chaos
script and the cluster benchmark start hundreds of them.
"""

import contextlib
import json
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = "127.0.0.1"
LONG_SECONDS = 240  # only a hang takes this long, however busy the machine

_context = multiprocessing.get_context("forkserver")


def preload(*more: str) -> None:
    """The modules that the server imports. It starts with the first job."""
    _context.set_forkserver_preload(
        ["wdsproc.tokenizing.job", "wdsproc.checking.job", "wdsproc.checking.repairing"]
        + ["wdsproc.cli.main", "torch.distributed.run", "psutil", *more]
        + ["pytest"] * ("pytest" in sys.modules)  # each fork imports the main script again
    )


preload()


def wdsproc(words: list[str]) -> None:
    import torch

    from wdsproc.cli.main import main

    torch.set_num_threads(1)
    sys.argv = ["wdsproc", *words]
    main()


def torchrun(words: list[str]) -> None:
    """torch's own agent. Only its servers are changed, to listen on loopback and not on every interface."""
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, static_tcp_rendezvous
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

    from wdsproc.runtime.store_connection import host_store

    def store(host_name: str, port: int, *rest: Any, **options: Any) -> Any:
        options |= dict(zip(("world_size", "is_master", "timeout"), rest, strict=False))
        if options.pop("is_master"):
            return host_store(LOOPBACK, port, wait_for_workers=True, **options)
        return TCPStore(host_name, port, **options)

    c10d_rendezvous_backend.TCPStore = static_tcp_rendezvous.TCPStore = store
    DynamicRendezvousHandler._create_tcp_store_server = lambda _, host, port: host_store(LOOPBACK, port)
    run.main(words)


class Job:
    """`env` is added to our environment. `max_bytes` limits each file, which acts as a full disk."""

    def __init__(
        self,
        words: Sequence[object],
        env: Mapping[str, object] | None = None,
        main: Callable[[list[str]], None] = wdsproc,
        stdin: str | Path = os.devnull,
        max_bytes: int | None = None,
    ) -> None:
        self._logs = tempfile.TemporaryDirectory(prefix="wdsproc-logs-")
        streams = [str(stdin), f"{self._logs.name}/out", f"{self._logs.name}/err"]
        for path in streams[1:]:
            Path(path).touch()
        variables = {**os.environ, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, **(env or {})}
        self._process = _context.Process(
            target=_enter, args=(main, list(map(str, words)), variables, streams, max_bytes)
        )
        self._process.start()
        self.pid: int = self._process.pid or 0

    @property
    def out(self) -> str:
        return Path(self._logs.name, "out").read_text()

    @property
    def err(self) -> str:
        return Path(self._logs.name, "err").read_text()

    @property
    def json(self) -> Any:
        return json.loads(self.out)

    @property
    def running(self) -> bool:
        return self._process.is_alive()

    def wait(self) -> int:
        """The exit status, or minus the signal that killed it."""
        self._process.join(LONG_SECONDS)
        if self._process.exitcode is None:
            self.kill()
            raise TimeoutError(f"the job hangs; it said:\n{self.err[-3000:]}")
        return self._process.exitcode

    def family(self) -> list[psutil.Process]:
        """The process, then all that it has started."""
        with contextlib.suppress(psutil.Error):
            if self.running:
                process = psutil.Process(self.pid)
                return [process, *process.children(recursive=True)]
        return []

    def kill(self) -> None:
        """The whole family at once, as when a machine is taken away."""
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.join()


def _enter(
    main: Callable[[list[str]], None],
    words: list[str],
    env: dict[str, object],
    streams: list[str],
    max_bytes: int | None,
) -> None:
    os.setsid()
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if descriptor else os.O_RDONLY), descriptor)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in env.items()})
    tempfile.tempdir = None  # so that TMPDIR is read anew
    if max_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    main(words)


def rank_variables(rank: int, world_size: int, port: int) -> dict[str, object]:
    """What torchrun tells a rank, given the port of a store that we host in the agent's place."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), world_size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_until(condition: Callable[[], object], what: str, pause: float = 0.02) -> None:
    deadline = time.monotonic() + LONG_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(pause)
