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
    """Hash the rest of the file. Raise InterruptedError as soon as `cancelled` says so."""
    digest = hashlib.sha256()
    block = memoryview(bytearray(_BLOCK_BYTES))
    while size := file.readinto(block):
        if cancelled():
            raise InterruptedError("the hash is no longer wanted")
        digest.update(block[:size])
    return digest.hexdigest()


class BackgroundHash:
    """A file's SHA-256. It is begun at once, on a thread that does not keep the program from ending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = _version(path)
        self._digest: Future[str] = Future()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="wdsproc-hash", daemon=True).start()

    def is_current(self) -> bool:
        """Tell whether the file is unchanged since hashing began."""
        return self._version == _version(self.path)

    def result(self) -> str:
        """Wait for the hash, and return it in hexadecimal."""
        return self._digest.result()

    def close(self) -> None:
        """Stop hashing, if that is still under way."""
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
