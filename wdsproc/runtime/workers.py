"""Running a pipeline, or its first stages, in forked loader workers.

torch's DataLoader would do, but it passes tensors through /dev/shm (64 MB in many containers), reports
a dead worker from a signal handler, and gives no turn to its caller while a worker is stalled.
"""

import contextlib
import ctypes
import gc
import os
import selectors
import signal
import traceback
import warnings
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any, NoReturn

import torch
import webdataset as wds

from wdsproc.core.errors import WdsprocError
from wdsproc.runtime.mailbox import Mailbox

_TICK_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1  # With this option of Linux's prctl, a process gets a signal when its parent dies.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}

# A worker's message is a pair: one of these kinds, and the item, the exception or None.
_ITEM = "item"
_ERROR = "error"
_END = "end"


class Pipeline(wds.DataPipeline):
    """A DataPipeline whose stages have names. A stage that is None is skipped.

    However the pipeline ends, its stages are closed at once, and their processes with them.
    """

    def __init__(self, **stages: Any) -> None:
        super().__init__(*stages.values())
        self._stages = stages

    def select(self, items: Iterable[Any], names: Collection[str]) -> "Pipeline":
        """Return a pipeline that takes the `items` through just the named stages, in their usual order."""
        assert all(self._stages[name] for name in names)
        stages = {name: stage for name, stage in self._stages.items() if name in names}
        return Pipeline(items=lambda: items, **stages)

    def iterator(self) -> Iterator[Any]:
        """Go through the pipeline once. This replaces DataPipeline's method, to close the stages after."""
        with contextlib.ExitStack() as self._open_stages:
            yield from self.iterator1()

    def invoke(self, stage: Any, *inputs: Any) -> Any:
        """Start a stage, and note it for closing. DataPipeline gives `inputs` to all stages but the first."""
        results = super().invoke(stage, *inputs)
        if inputs and isinstance(results, Generator):
            self._open_stages.callback(results.close)
        return results


def run_in_workers(pipeline: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    """Yield the items of `workers` forked copies of the pipeline as they come, and None during any pause.

    As a stage, this moves all the stages before it into the workers, since none of them has begun yet. With
    no workers, they run in this process. A worker has two items at most, so their size bounds its memory.
    """
    if workers == 0:
        yield from pipeline
        return
    pids: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_kill_workers, pids)
        selector = stack.enter_context(selectors.DefaultSelector())
        for worker in range(workers):
            mailbox = Mailbox()
            stack.enter_context(mailbox.parent_socket)
            with _stop_signals_blocked():
                pid = _fork_worker(pipeline, mailbox, worker, workers)
                pids.append(pid)
            mailbox.worker_socket.close()
            selector.register(mailbox.parent_socket, selectors.EVENT_READ, data=(mailbox, pid))
        while selector.get_map():
            ready = selector.select(_TICK_SECONDS)
            if not ready:
                yield None
            for key, _ in ready:
                mailbox, pid = key.data
                try:
                    kind, content = mailbox.receive()
                except (EOFError, OSError):
                    raise _reap_dead_worker(pid, pids) from None
                if kind == _ERROR:
                    raise content
                if kind == _END:
                    selector.unregister(mailbox.parent_socket)
                    continue
                yield content
                del content  # The worker gets its shared memory back only when nothing holds the item.


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Hold signals back. Until a worker has its own handlers, one would unwind the parent's stack in it."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def _fork_worker(pipeline: Iterable[Any], mailbox: Mailbox, worker: int, workers: int) -> int:
    """Start worker number `worker` of `workers`, and return its process id."""
    parent_pid = os.getpid()
    with warnings.catch_warnings():
        # Python warns of a fork beside threads, but the other threads hold no lock that a worker needs.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        _run_worker(pipeline, mailbox, worker=worker, workers=workers, parent_pid=parent_pid)
    return pid


def _run_worker(
    pipeline: Iterable[Any], mailbox: Mailbox, worker: int, workers: int, parent_pid: int
) -> NoReturn:
    """Send the pipeline's items to the parent, and exit. This is the whole life of a forked process."""
    try:
        gc.freeze()  # The parent's objects must never be finalized here, as they may hold CUDA memory.
        _die_with_parent(parent_pid)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        torch.set_num_threads(1)
        os.environ.update(WORKER=str(worker), NUM_WORKERS=str(workers))  # `wds.split_by_worker` reads these.
        mailbox.open_for_sending()
        for message in _make_messages(pipeline):
            mailbox.send(message)
            del message
        # The parent's last byte is read too, as closing a socket with unread bytes resets the connection.
        mailbox.wait_for_slot()
    finally:
        os._exit(0)


def _die_with_parent(parent_pid: int) -> None:
    """Have the system kill this process when its parent dies, and exit if that has happened already."""
    with contextlib.suppress(OSError, AttributeError):  # Only Linux has prctl.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def _make_messages(pipeline: Iterable[Any]) -> Generator[tuple[str, Any], None, None]:
    """Yield a message for each item, and then one for the pipeline's end or its exception."""
    try:
        for item in pipeline:
            yield _ITEM, item
    except (WdsprocError, OSError) as error:
        yield _ERROR, error
    except Exception:  # This is a bug, and its traceback would not survive pickling.
        yield _ERROR, RuntimeError(f"a loader worker failed:\n{traceback.format_exc()}")
    else:
        yield _END, None


def _reap_dead_worker(pid: int, pids: list[int]) -> WdsprocError:
    """Collect a dead worker's status, take it out of `pids`, and return the error that reports its death."""
    _, wait_status = os.waitpid(pid, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    pids.remove(pid)
    ending = "ended early"
    if exit_code < 0:
        ending = f"was killed by {signal.Signals(-exit_code).name}"
    return WdsprocError(
        f"a loader worker {ending} (out of memory?); finished shards are kept, so run the command again"
    )


def _kill_workers(pids: list[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)
