"""The passages that begin in one shard, in a form that can be stored.

A passage may need samples of other shards. Those are copied here as guests, so that whoever reads a shard
needs no other one.
"""

from collections.abc import Callable, Collection, Sequence

import msgspec
import numpy as np

from wdsproc.folder.stored_samples import StoredSample
from wdsproc.sequences.outcomes import ShardOutcomes
from wdsproc.sequences.rows import Passage


class Guest(msgspec.Struct, array_like=True):
    """A copy of a sample. Its key and fields are bytes, as they need not be valid Unicode."""

    key: bytes
    members: dict[bytes, bytes]

    @classmethod
    def copy(
        cls, sample: StoredSample, stream_fields: Collection[str], caption_fields: Sequence[str]
    ) -> "Guest":
        """Copy what a template can use of a sample: its text, its JSON, and the codes of these streams.

        Its other members stay as empty ones, since their names show which recordings it has.
        """
        wanted = {*stream_fields, *sample.documents(caption_fields)}
        members = {}
        for field, data in sample.members.items():
            members[field.encode(errors="surrogatepass")] = data if field in wanted else b""
        return cls(key=sample.key.encode(errors="surrogatepass"), members=members)

    def to_sample(self) -> StoredSample:
        members = {field.decode(errors="surrogatepass"): data for field, data in self.members.items()}
        return StoredSample(key=self.key.decode(errors="surrogatepass"), offset=0, members=members)


class StoredPassage(msgspec.Struct, array_like=True, gc=False):
    """A `Passage`. Each sample is its number in the shard's tar, or -1 less its place among the guests."""

    samples: list[int]
    context: int


class ShardPassages(ShardOutcomes):
    """The passages of one shard.

    Attributes:
        passages: Each passage, by the number of its first sample that bears a loss.
    """

    passages: dict[int, StoredPassage]
    guests: list[Guest]

    def count_bulk(self, is_chosen: np.ndarray) -> int:
        chosen = [self.passages.get(number) for number in np.flatnonzero(is_chosen).tolist()]
        return sum(len(passage.samples) if passage else 1 for passage in chosen)

    def read_passage(self, number: int, read_sample: Callable[[int], StoredSample]) -> Passage:
        """Return the passage of the sample with this number. `read_sample` reads the shard's own samples."""
        stored = self.passages[number]
        samples = []
        for address in stored.samples:
            if address < 0:
                samples.append(self.guests[-1 - address].to_sample())
            else:
                samples.append(read_sample(address))
        return Passage(samples, stored.context)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "ShardPassages":
        return msgspec.msgpack.decode(data, type=cls)
