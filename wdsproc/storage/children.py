"""Child processes that cannot stall unnoticed, nor outlive us."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from wdsproc.core.errors import TransferError
from wdsproc.storage.backend import Download
from wdsproc.storage.failures import PLAIN_AWS, failure_of
from wdsproc.storage.sources import redact

# The guard waits on a pipe that only we hold. However we end, even by SIGKILL, it then ends the child.
_GUARD = 'read group || exit; read _; kill -s KILL -- "-$group" 2>/dev/null'


class ChildProcess:
    """A command in a process group of its own, whose standard output we read."""

    def __init__(
        self, argv: Sequence[str], stall_seconds: float | None, env: Mapping[str, str] | None = None
    ) -> None:
        self.command, self.stall_seconds = " ".join(argv), stall_seconds
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        self._guard = subprocess.Popen(  # first, so that the child is never without it
            ["/bin/sh", "-c", _GUARD],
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
                stderr=self._errors,
                env={**os.environ, **PLAIN_AWS, **(env or {})},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._guard.communicate()
            self._errors.close()
            lasting = isinstance(error, (FileNotFoundError, PermissionError, ValueError))
            raise TransferError(f"cannot start {argv[0]}: {error}", lasting) from error
        assert self._guard.stdin and self._process.stdout
        self._guard.stdin.write(b"%d\n" % self._process.pid)
        self._output = self._process.stdout
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)

    def read(self, size: int) -> bytes:
        if not self._poll.poll(None if self.stall_seconds is None else 1000 * self.stall_seconds):
            raise TransferError(f"no data came for {self.stall_seconds:g} s")
        return os.read(self._output.fileno(), min(size, 1 << 16))

    @contextlib.contextmanager
    def incoming(self, tool: str, size: int | None = None, stamp: str | None = None) -> Iterator[Download]:
        """Its output, which ends only if the command succeeds."""
        with contextlib.closing(self):
            yield Download(self.read, size, stamp, lambda: self._check_exit(tool))

    def wait(self) -> tuple[int, str]:
        """The exit status, and the end of what the command said on standard error."""
        try:
            status = self._process.wait(self.stall_seconds)
        except subprocess.TimeoutExpired as error:
            raise TransferError("the command closed its output but did not exit") from error
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 2000))
        return status, redact(" ".join(self._errors.read().decode(errors="replace").split()))[-600:]

    def _check_exit(self, tool: str) -> None:
        if failure := failure_of(self.command, tool, *self.wait()):
            raise failure

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._process.wait()
        self._output.close()
        self._errors.close()
