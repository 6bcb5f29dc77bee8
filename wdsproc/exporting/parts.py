"""A part is the share of an export's samples that one worker writes in one task."""

import base64
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
SampleMask = str | None
"""Which of a shard's samples are meant: a bit for each in base64, so that it fits in JSON. None means all."""


class Part(NamedTuple):
    """Some samples of one split, from one or more shards.

    Attributes:
        number: The part's place among the parts of all splits, from 0.
        shards: The samples that it has of each shard, by the shard's name.
        samples: The number of its samples.
    """

    number: int
    split: str
    shards: dict[str, SampleMask]
    samples: int


def encode_mask(is_chosen: np.ndarray) -> SampleMask:
    """Encode a shard's bool `[samples]`."""
    if is_chosen.all():
        return None
    return base64.b64encode(np.packbits(is_chosen).data).decode()


def apply_mask(items: Iterable[T], mask: SampleMask) -> Iterator[T]:
    """Yield the items that the mask means. There must be one item for each sample of the shard."""
    if mask is None:
        return iter(items)
    bits = np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8))
    return compress(items, bits.tolist())
