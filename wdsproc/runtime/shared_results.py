"""Work whose results many processes need. Each part is done about once, and is kept for later runs.

A result goes by a key that describes all that decides it, such as a condition and the hash of a shard. A
process gets it from the first of these places that has it:

1. The user's cache (`storage/result_cache.py`).
2. Another process with the same cache that has claimed it (`storage/claims.py`).
3. Another node of the job that has claimed or posted it (`store_results.py`).
4. Its own computation.

Nothing here is a collective. Any processes may call at any time with any keys, and may die meanwhile.

A lone process computes on one core. A user's script may hold CUDA and threads, which makes forking unsafe,
and may lack a `__main__` guard, which makes spawning unsafe.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import Rank, find_rank
from wdsproc.runtime.store_results import StoreResults
from wdsproc.storage.claims import FolderClaims, pause
from wdsproc.storage.result_cache import ResultCache, name_entry
from wdsproc.storage.shared_file import SharedFile


def gather_results(keys: Sequence[bytes], compute: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield the result for each key in order, holding one at a time. `compute(i)` makes that of `keys[i]`.

    While the next result is another process's work, this one works on later ones. So `compute` is called
    in any order, and must not wait for other ranks. Its exceptions reach the caller.
    """
    results = _Results(keys, compute)
    rank = _find_own_rank()
    own_share = iter(range(rank.index, len(keys), rank.world_size))
    any_share = iter(range(len(keys)))
    for number in range(len(keys)):
        # A rank does all of its own share before it takes another's, so ranks seldom want the same key.
        if number % rank.world_size != rank.index and not results.is_at_hand(number):
            while results.prepare_next(own_share, after=number):
                pass
        waiting_since = time.monotonic()
        result = results.try_to_get(number)
        while result is None:
            if not results.prepare_next(chain(own_share, any_share), after=number):
                pause(waiting_since)
            result = results.try_to_get(number)
        yield result


class _Results:
    """The results of one call of `gather_results`, by their keys' numbers. No method waits for others."""

    def __init__(self, keys: Sequence[bytes], compute: Callable[[int], bytes]) -> None:
        self._keys = keys
        self._compute = compute
        self._cache = ResultCache()
        self._claims = FolderClaims(self._cache.folder)
        self._store = StoreResults()
        # Results that are made ahead of their turn, and that the cache refuses, wait in a temporary file.
        self._overflow: SharedFile | None = None
        self._overflow_places: dict[str, tuple[int, int]] = {}  # an offset and a size, by name

    def is_at_hand(self, number: int) -> bool:
        name = self._name(number)
        return name in self._overflow_places or self._cache.has(name)

    def try_to_get(self, number: int) -> bytes | None:
        """Return a result, and compute it if need be. Return None while another process is at work on it."""
        name = self._name(number)
        if self._overflow is not None and name in self._overflow_places:
            return self._overflow.read(*self._overflow_places[name])
        result = self._cache.read(name)
        if result is not None:
            return result
        with self._claims.claim(name) as is_mine:
            if not is_mine:
                return None
            result = self._cache.read(name)  # The last holder may have finished just now.
            if result is None:
                result = self._store.fetch_or_compute(name, partial(self._compute, number))
                if result is not None:
                    self._cache.write(name, [result])
            return result

    def prepare_next(self, numbers: Iterator[int], after: int) -> bool:
        """Prepare the next of `numbers` that is above `after` and not at hand. Tell whether there was one."""
        for number in numbers:
            if number > after and not self.is_at_hand(number):
                self._prepare(number)
                return True
        return False

    def _prepare(self, number: int) -> None:
        """Get a result ahead of its turn and keep it on disk, unless another process is at work on it."""
        result = self.try_to_get(number)
        if result is None or self.is_at_hand(number):
            return
        with suppress(OSError):  # With no room here either, the result is made again in its turn.
            if self._overflow is None:
                self._overflow = SharedFile.from_bytes()
            offset = self._overflow.size
            self._overflow.append(result)
            self._overflow_places[self._name(number)] = (offset, len(result))

    def _name(self, number: int) -> str:
        return name_entry(b"result " + self._keys[number])


def _find_own_rank() -> Rank:
    with suppress(UsageError):  # `load` may have been told its rank because the variables are wrong.
        return find_rank()
    return Rank()
