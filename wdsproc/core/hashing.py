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
    """A file's SHA-256. It is begun at once, on a thread that does not keep the program from ending.

    The hash of several files is the SHA-256 of their hashes, each in hexadecimal on a line of its own.
    """

    def __init__(self, *paths: Path) -> None:
        self.paths = list(paths)
        self._versions = [_version(path) for path in paths]
        self._digest: Future[str] = Future()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="wdsproc-hash", daemon=True).start()

    def is_current(self) -> bool:
        """Tell whether the files are unchanged since hashing began."""
        return self._versions == [_version(path) for path in self.paths]

    def result(self) -> str:
        """Wait for the hash, and return it in hexadecimal."""
        return self._digest.result()

    def close(self) -> None:
        """Stop hashing, if that is still under way."""
        self._closed.set()

    def _run(self) -> None:
        try:
            self._digest.set_result(self._compute())
        except Exception as error:  # `result` raises it
            self._digest.set_exception(error)

    def _compute(self) -> str:
        digests = []
        for path in self.paths:
            with path.open("rb") as file:
                digests.append(file_sha256(file, self._closed.is_set))
        if len(digests) == 1:
            return digests[0]
        lines = "".join(f"{digest}\n" for digest in digests)
        return hashlib.sha256(lines.encode()).hexdigest()


def _version(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
