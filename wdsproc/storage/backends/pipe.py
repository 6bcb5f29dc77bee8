"""The backends of `pipe:COMMAND`, and of `-` for standard input."""

import os
import shlex
from contextlib import AbstractContextManager, nullcontext

from wdsproc.storage.backend import Backend, Download
from wdsproc.storage.children import ChildProcess
from wdsproc.storage.sources import Source


class Pipe(Backend):
    """Reads what a shell command prints."""

    def open(self, source: Source) -> AbstractContextManager[Download]:
        shell = ["/bin/sh"]
        if os.path.exists("/bin/bash"):
            # In `curl ... | cat`, a failing curl must count, which it does only with pipefail.
            shell = ["/bin/bash", "-o", "pipefail"]
        command = source.url.removeprefix("pipe:")
        child = ChildProcess([*shell, "-c", command], self.transfer.stall_seconds)
        return child.open_output("the command", size=source.size)

    def size(self, url: str) -> tuple[None, None]:
        return None, None

    def list_arguments(self, url: str) -> list[str]:
        """List the command's words that could be addresses. If it cannot be parsed, there are none."""
        try:
            words = shlex.split(url.removeprefix("pipe:"))
        except ValueError:
            return []
        return [word.rstrip(";") for word in words if not word.startswith(("-", "pipe:"))]


class Stdin(Pipe):
    """Reads standard input, which can be done only once."""

    remote = False

    def open(self, source: Source) -> AbstractContextManager[Download]:
        return nullcontext(Download(lambda size: os.read(0, size)))

    def can_reread(self, url: str) -> bool:
        return False
