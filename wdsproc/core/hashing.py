"""The SHA-256 of a file, now or while other work goes on."""

import hashlib
import io
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

# Large, as a thread waits for the interpreter lock twice a block.
_BLOCK_BYTES = 16 << 20


def file_sha256(file: io.BufferedIOBase, cancelled: Callable[[], bool] = lambda: False) -> str:
    digest, block = hashlib.sha256(), memoryview(bytearray(_BLOCK_BYTES))
    while size := file.readinto(block):
        if cancelled():
            raise InterruptedError("the hash is no longer wanted")
        digest.update(block[:size])
    return digest.hexdigest()


class BackgroundHash:
    """Begins at once, on a thread that nobody has to wait for."""

    def __init__(self, path: Path) -> None:
        self.path, self._version = path, _version(path)
        self._digest: Future[str] = Future()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="wdsproc-hash", daemon=True).start()

    def is_current(self) -> bool:
        """Whether the file is still the one that was begun."""
        return self._version == _version(self.path)

    def result(self) -> str:
        return self._digest.result()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        try:
            with self.path.open("rb") as file:
                self._digest.set_result(file_sha256(file, self._closed.is_set))
        except Exception as error:  # `result` raises it
            self._digest.set_exception(error)


def _version(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
