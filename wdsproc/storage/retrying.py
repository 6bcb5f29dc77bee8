"""The one loop in which a transfer is tried again."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from wdsproc.core.errors import TransferError
from wdsproc.core.notices import notice

T = TypeVar("T")

_MAX_BACKOFF_SECONDS = 60
# These three are about the waits that a server asks for, as with `Retry-After`.
_MAX_WAITS = 12
_LONGEST_WAIT_SECONDS = 900
_ANNOUNCED_WAIT_SECONDS = 30


def pause_before_retry(attempt: int, sleep: Callable[[float], object]) -> None:
    """Wait twice as long after each attempt, times a random factor, so that ranks do not retry together."""
    backoff = min(2**attempt, _MAX_BACKOFF_SECONDS)
    sleep(backoff * random.uniform(0.25, 0.75))


def pause_as_asked(seconds: float, sleep: Callable[[float], object]) -> None:
    """Wait for as long as a server has asked, within a limit. Tell the user about a long wait."""
    seconds = min(max(seconds, 0), _LONGEST_WAIT_SECONDS)
    if seconds >= _ANNOUNCED_WAIT_SECONDS:
        notice(f"waiting {seconds:.0f} s, as a server has asked")
    sleep(seconds + random.random())


def _raise_if_final(error: TransferError, final: bool) -> Iterable[T]:
    if final:
        raise error
    return ()


def stream_with_retries(
    attempt: Callable[[int], Iterable[T]],
    retries: int,
    on_failure: Callable[[TransferError, bool], Iterable[T]] = _raise_if_final,
    sleep: Callable[[float], object] = time.sleep,
) -> Iterator[T]:
    """Yield the items of one attempt after another, until an attempt succeeds or the failure is final.

    `attempt` is called with the number of retries that have been used. After a TransferError, `on_failure`
    is called with the error and with whether it is final, and the items that it returns are yielded too.
    """
    retries_used = 0
    waits = 0
    while True:
        try:
            yield from attempt(retries_used)
            return
        except TransferError as error:
            asked_seconds = error.wait if waits < _MAX_WAITS else None
            final = error.permanent or (retries_used == retries and asked_seconds is None)
            yield from on_failure(error, final)
            if final:
                return
        if asked_seconds is None:
            pause_before_retry(retries_used, sleep)
            retries_used += 1
        else:
            # A server's request to wait is no failure, so it uses up no retry.
            pause_as_asked(asked_seconds, sleep)
            waits += 1


def call_with_retries(
    call: Callable[[], T], retries: int, sleep: Callable[[float], object] = time.sleep
) -> T:
    """Return the result of `call`, which is tried again after a TransferError that is not permanent."""
    results = stream_with_retries(lambda _: [call()], retries, sleep=sleep)
    return next(results)
