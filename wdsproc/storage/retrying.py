"""The one loop in which a transfer is tried again."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from wdsproc.core.errors import TransferError
from wdsproc.core.notices import notice

T = TypeVar("T")
_MAX_WAITS, _LONGEST_WAIT_SECONDS = 12, 900
_NOTED_WAIT_SECONDS = 30


def pause_before_retry(attempt: int, sleep: Callable[[float], object]) -> None:
    sleep(min(2**attempt, 60) * random.uniform(0.25, 0.75))


def pause_as_asked(seconds: float, sleep: Callable[[float], object]) -> None:
    seconds = min(max(seconds, 0), _LONGEST_WAIT_SECONDS)
    if seconds >= _NOTED_WAIT_SECONDS:
        notice(f"waiting {seconds:.0f} s, as a server has asked")
    sleep(seconds + random.random())


def _raise_if_final(error: TransferError, final: bool) -> Iterable[T]:
    if final:
        raise error
    return ()


def retried_stream(
    attempt: Callable[[int], Iterable[T]],
    retries: int,
    failed: Callable[[TransferError, bool], Iterable[T]] = _raise_if_final,
    sleep: Callable[[float], object] = time.sleep,
) -> Iterator[T]:
    """The items of each attempt, numbered from 0, and after a failure those that `failed` gives for it."""
    number = waits = 0
    while True:
        try:
            yield from attempt(number)
            return
        except TransferError as error:
            asked = error.wait if waits < _MAX_WAITS else None
            final = error.permanent or (number == retries and asked is None)
            yield from failed(error, final)
            if final:
                return
        if asked is None:
            pause_before_retry(number, sleep)
        else:  # which is no failure, and uses up no retry
            pause_as_asked(asked, sleep)
        number, waits = number + (asked is None), waits + (asked is not None)


def retried(call: Callable[[], T], retries: int, sleep: Callable[[float], object] = time.sleep) -> T:
    return next(retried_stream(lambda _: [call()], retries, sleep=sleep))
