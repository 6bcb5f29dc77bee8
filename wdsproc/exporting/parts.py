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
    """Some samples of one split, from one or more shards of one folder.

    Attributes:
        number: The part's place among the parts of all splits, from 0.
        shards: The samples that it has of each shard, by the shard's label.
        samples: The number of its samples, with all copies.
        copies: How many times each sample comes, which is more than once only in a mix.
    """

    number: int
    split: str
    shards: dict[str, SampleMask]
    samples: int
    copies: int = 1


def encode_mask(is_chosen: np.ndarray) -> SampleMask:
    """Encode a shard's bool `[samples]`."""
    if is_chosen.all():
        return None
    return base64.b64encode(np.packbits(is_chosen).data).decode()


def decode_mask(mask: SampleMask, samples: int) -> np.ndarray:
    """Return the bool `[samples]` that `encode_mask` was given."""
    if mask is None:
        return np.ones(samples, bool)
    return np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8), count=samples).astype(bool)


def apply_mask(items: Iterable[T], mask: SampleMask) -> Iterator[T]:
    """Yield the items that the mask means. There must be one item for each sample of the shard."""
    if mask is None:
        return iter(items)
    bits = np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8))
    return compress(items, bits.tolist())
