"""What one rank sends is what another gets, also where JSON has no form for it."""

import math

import msgspec
import numpy as np
import pytest
from msgspec import Struct

from wdsproc.core.problems import Problem
from wdsproc.runtime import messages
from wdsproc.runtime.messages import Message
from wdsproc.storage.sources import Source

NOT_UTF8 = b"caf\xe9".decode(errors="surrogateescape")


class Awkward(Struct):
    sources: dict[str, Source]
    problems: tuple[Problem, ...]
    by_rank: dict[int, tuple[str, float]]


def sent(value, kind):
    message = messages.decode(messages.encode(Message(value=value)), Message)
    return messages.restore(message.value, kind)


def test_a_record_arrives_as_it_was_sent():
    record = Awkward(
        sources={NOT_UTF8: Source(f"{NOT_UTF8}.tar", size=1 << 70)},
        problems=(Problem("unsupported_audio", NOT_UTF8, key=NOT_UTF8, tolerated=True),),
        by_rank={3: (NOT_UTF8, -math.inf)},
    )
    assert sent(record, Awkward) == record
    assert math.isnan(sent(math.nan, float))


def test_numpy_floats_and_strings_arrive_as_plain_ones():
    assert sent([(np.str_("a"), np.float64(0.5))], list[tuple[str, float]]) == [("a", 0.5)]


def test_a_value_of_another_type_is_refused():
    with pytest.raises(msgspec.ValidationError, match="size"):
        sent(Source("a.tar", size="large"), Source)
