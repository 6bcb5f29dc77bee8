"""`pipe:COMMAND`, and `-` for standard input."""

import os
import shlex
from contextlib import AbstractContextManager, nullcontext

from wdsproc.storage.backend import Backend, Download
from wdsproc.storage.children import ChildProcess
from wdsproc.storage.sources import Source


class Pipe(Backend):
    def open(self, source: Source) -> AbstractContextManager[Download]:
        # pipefail, where there is bash: in `curl … | cat`, a failing curl must count.
        shell = ["/bin/bash", "-o", "pipefail"] if os.path.exists("/bin/bash") else ["/bin/sh"]
        child = ChildProcess([*shell, "-c", source.url.removeprefix("pipe:")], self.transfer.stall_seconds)
        return child.incoming("the command", source.size)

    def size(self, url: str) -> tuple[None, None]:
        return None, None

    def arguments(self, url: str) -> list[str]:
        """List the command's words that could be addresses. If it cannot be parsed, there are none."""
        try:
            words = shlex.split(url.removeprefix("pipe:"))
        except ValueError:
            return []
        return [word.rstrip(";") for word in words if not word.startswith(("-", "pipe:"))]


class Stdin(Pipe):
    remote = False

    def open(self, source: Source) -> AbstractContextManager[Download]:
        return nullcontext(Download(lambda size: os.read(0, size)))

    def rereads(self, url: str) -> bool:
        return False
