"""The records that carry values between ranks, and their form as bytes.

msgspec turns a record into plain values, and checks the types when it builds the record again. The JSON in
between is Python's own, because msgspec's refuses the lone surrogates that a file name can hold, and writes
NaN and infinity as null.
"""

import json
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Tally(Struct, frozen=True, order=True):
    """How far one rank has come. Tallies are ordered, and the leader keeps the greatest of each rank."""

    shards: float = 0.0  # that are finished
    seconds: float = 0.0  # of audio
    open_share: float = 0.0  # how much of the shards that are being written is done, counted in shards


class Heartbeat(Struct, frozen=True):
    """A rank's sign of life. The time at which it was `sent` makes each one differ from the last."""

    sent: float
    tally: Tally


class Failure(Struct, frozen=True):
    """The WdsprocError that the leader has raised, which the other ranks raise in turn."""

    message: str
    exit_code: int


class Message(Struct, frozen=True):
    """One step of `Team.share` or `Team.gather`.

    Attributes:
        value: The caller's record. It arrives as plain values, and `restore` gives it back its type.
        failure: What the leader has raised in place of returning a value.
        tally: The progress of a rank that sends its value to the leader.
    """

    value: Any = None
    failure: Failure | None = None
    tally: Tally = Tally()


def encode(record: Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(record, enc_hook=_to_base_type)).encode()


def decode(data: bytes, kind: type[T]) -> T:
    return restore(json.loads(data), kind)


def restore(plain: Any, kind: type[T]) -> T:
    """Build a `kind` from the plain values of JSON. Raise msgspec.ValidationError if they do not fit it.

    JSON makes lists of tuples and strings of integer keys, and the annotations of `kind` undo both.
    """
    return msgspec.convert(plain, kind, str_keys=True)


def _to_base_type(value: object) -> float | int | str:
    """Convert an instance of a subclass, such as numpy's float64, which msgspec does not know."""
    for base_type in (float, int, str):
        if isinstance(value, base_type):
            return base_type(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to another rank")
