"""Work that many processes need the results of: each part is done about once, and kept for later runs."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from wdsproc.runtime.claims import FolderClaims
from wdsproc.storage.result_cache import ResultCache, get_results_folder, name_entry
from wdsproc.storage.shared_file import SharedFile

__all__ = ["SharedFile", "gather_results", "get_results_folder", "open_cached_file"]


def gather_results(keys: Sequence[bytes], compute: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield the result for each key in order. `compute(i)` makes that of `keys[i]`."""
    cache = ResultCache()
    claims = FolderClaims(cache.folder)

    def obtain(number: int) -> bytes | None:
        name = name_entry(keys[number])
        result = cache.read(name)
        if result is None:
            with claims.claim(name) as is_mine:
                result = cache.read(name)
                if is_mine and result is None:
                    result = compute(number)
                    cache.write(name, [result])
        return result

    ahead = 0
    for number in range(len(keys)):
        result = obtain(number)
        while result is None:
            ahead = max(ahead, number) + 1
            if ahead < len(keys):
                obtain(ahead)
            else:
                time.sleep(0.02)
            result = obtain(number)
        yield result


def open_cached_file(key: bytes, write: Callable[[BinaryIO], None]) -> SharedFile:
    """Return the file that `key` describes. If nobody has made it yet, `write` is called once to fill it."""
    cache = ResultCache()
    claims = FolderClaims(cache.folder)
    name = name_entry(b"file " + key)
    while True:
        cached = cache.open(name)
        if cached:
            return cached
        with claims.claim(name) as is_mine:
            if is_mine:
                cached = cache.open(name)
                if cached:
                    return cached
                file = tempfile.TemporaryFile()  # noqa: SIM115
                write(file)
                file.flush()
                written = SharedFile(file, size=file.seek(0, 2))
                cache.write(name, written.blocks())
                return cache.open(name) or written
        time.sleep(0.05)
