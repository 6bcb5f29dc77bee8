"""The command with a part for each shard. It is killed in the task that DIE_AT names, such as `write 4`."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from devkit import forked
from wdsproc.exporting.delivery import Delivery
from wdsproc.folder import bundles


def main(words):
    task = Delivery.task

    @contextlib.contextmanager
    def watched(self, stage, number):
        with task(self, stage, number) as made:
            yield made
            if os.environ.get("DIE_AT") in (stage, f"{stage} {number}"):
                Path(os.environ.get("LEAVE", os.devnull)).write_bytes(b"")
                os.kill(os.getpid(), signal.SIGKILL)
            if path := os.environ.get("WAIT_FOR"):
                forked.wait_until(Path(path).exists, "the other rank to die")

    bundles.LEAST_BYTES, Delivery.task = 1, watched
    forked.wdsproc(words)


if __name__ == "__main__":
    main(sys.argv[1:])
