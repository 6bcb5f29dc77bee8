"""A process that asks for shared results, notes each computation, and can be held or made to fail in one.

Its arguments are a folder for signals, its name, a mode, and the keys. In the folder:

    log           has a line for each computation: the process's name and the key
    ready-NAME    shows that the process is about to ask
    hold-NAME     keeps the process in its computation for as long as it exists
    fail-NAME     makes the computation raise
"""

import os
import sys
from pathlib import Path

from devkit.forked import LOOPBACK, wait_until
from wdsproc.runtime import store_results
from wdsproc.runtime.shared_results import gather_results
from wdsproc.storage.cached_files import open_cached_file


def result_of(key: str) -> bytes:
    return f"the result of {key}".encode() * 100


def gather(words: list[str]) -> None:
    folder, name, mode, *keys = words
    signals = Path(folder)

    def compute(number: int) -> bytes:
        with (signals / "log").open("a") as log:
            log.write(f"{name} {keys[number]}\n")
        wait_until(lambda: not (signals / f"hold-{name}").exists(), "the end of the hold")
        if (signals / f"fail-{name}").exists():
            raise LookupError("the computation has failed")
        return result_of(keys[number])

    if mode == "group":
        import torch.distributed

        store = torch.distributed.TCPStore(LOOPBACK, int(os.environ["STORE_PORT"]))
        torch.distributed.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    if "LIMIT" in os.environ:
        setattr(store_results, os.environ["LIMIT"], 10)

    (signals / f"ready-{name}").touch()
    if mode == "file":
        file = open_cached_file(keys[0].encode(), lambda file: file.write(compute(0)))
        results = [file.read(0, file.size)]
    else:
        results = list(gather_results([key.encode() for key in keys], compute))
    assert results == [result_of(key) for key in keys]


if __name__ == "__main__":
    gather(sys.argv[1:])
