"""Child processes that cannot stall unnoticed, and cannot outlive this process."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from wdsproc.core.errors import TransferError
from wdsproc.storage.backend import Download
from wdsproc.storage.failures import PLAIN_AWS_ENVIRONMENT, classify_failure
from wdsproc.storage.sources import redact

# The guard is a shell that reads the child's process group from a pipe, and then waits for the pipe to close.
# Only this process holds the pipe. So however this process ends, even by SIGKILL, the guard kills the child.
_GUARD_SCRIPT = 'read group || exit; read _; kill -s KILL -- "-$group" 2>/dev/null'
_MAX_READ_BYTES = 1 << 16
_STDERR_BYTES_READ = 2000
_STDERR_CHARACTERS_SHOWN = 600


class ChildProcess:
    """A command that runs in a process group of its own, and whose standard output this process reads.

    Waiting for the command fails after `stall_seconds`, unless that is None.
    """

    def __init__(
        self, argv: Sequence[str], stall_seconds: float | None, env: Mapping[str, str] | None = None
    ) -> None:
        self.command = " ".join(argv)
        self.stall_seconds = stall_seconds
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        # The guard starts first, so that the child is never without it.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env={**os.environ, **PLAIN_AWS_ENVIRONMENT, **(env or {})},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._guard.communicate()
            self._stderr.close()
            permanent = isinstance(error, (FileNotFoundError, PermissionError, ValueError))
            raise TransferError(f"cannot start {argv[0]}: {error}", permanent=permanent) from error
        assert self._guard.stdin and self._process.stdout
        self._guard.stdin.write(b"%d\n" % self._process.pid)
        self._stdout = self._process.stdout
        self._poll = select.poll()
        self._poll.register(self._stdout, select.POLLIN)

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes of output, or no bytes at its end. Raise TransferError on a stall."""
        timeout_ms = None
        if self.stall_seconds is not None:
            timeout_ms = 1000 * self.stall_seconds
        if not self._poll.poll(timeout_ms):
            raise TransferError(f"no data came for {self.stall_seconds:g} s")
        return os.read(self._stdout.fileno(), min(size, _MAX_READ_BYTES))

    @contextlib.contextmanager
    def open_output(self, tool: str, size: int | None = None, stamp: str | None = None) -> Iterator[Download]:
        """Open the output as a download, which reaches its end only if the command succeeds.

        `tool` is what an error calls the command. Leaving the context ends the command.
        """
        with contextlib.closing(self):
            yield Download(self.read, size=size, stamp=stamp, check_end=lambda: self._check_exit(tool))

    def wait(self) -> tuple[int, str]:
        """Wait for the command. Return its exit status, and the end of its standard error as one line."""
        try:
            status = self._process.wait(self.stall_seconds)
        except subprocess.TimeoutExpired as error:
            raise TransferError("the command closed its output but did not exit") from error
        stderr_size = self._stderr.seek(0, os.SEEK_END)
        self._stderr.seek(max(0, stderr_size - _STDERR_BYTES_READ))
        words = self._stderr.read().decode(errors="replace").split()
        line = redact(" ".join(words))
        return status, line[-_STDERR_CHARACTERS_SHOWN:]

    def _check_exit(self, tool: str) -> None:
        status, stderr = self.wait()
        failure = classify_failure(self.command, tool, status, stderr)
        if failure:
            raise failure

    def close(self) -> None:
        """Kill the command, whatever it has started, and the guard."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._process.wait()
        self._stdout.close()
        self._stderr.close()
