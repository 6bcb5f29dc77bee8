"""Finding the tokens that a finished shard holds for a sound, so that a rerun need not encode it again.

Within one folder the recipe is fixed, so a clip's tokens depend only on its decoded sound and its rate. The
index has a hash of each clip as the codec got it: after any cut, and after the choice or mix of channels.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from wdsproc.codecs.protocol import StreamInfo
from wdsproc.core.errors import DataError
from wdsproc.core.hashing import file_sha256
from wdsproc.folder.contents import open_locally, parse_index_if_intact
from wdsproc.folder.receipts import parse_finished_receipt
from wdsproc.folder.records import index_path, receipt_path, tar_path
from wdsproc.folder.stored_samples import read_stored_samples
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.folder.streams import token_field
from wdsproc.samples.arrays import PackedTokens
from wdsproc.storage.stores import Store


class Sound(NamedTuple):
    """All that a codec can know of a clip: the hash of its decoded sound, its length and its rate."""

    xxh3: str
    samples: int
    rate: int


class _Place(NamedTuple):
    """The stored sample that has a sound, and the audio field under which it has it."""

    row: IndexRow
    audio_field: str


class StoredTokens:
    """The tokens in one open tar, by sound. Only the index is in memory: a sample is read on request."""

    def __init__(self, tar: BinaryIO, rows: Sequence[IndexRow], infos: Sequence[StreamInfo]) -> None:
        self._tar = tar
        self._infos = infos
        self._places: dict[Sound, _Place] = {}
        for row in rows:
            for audio_field, recording in row.source.items():
                if recording.xxh3:  # Release 0.1.0 stored no hashes.
                    sound = Sound(xxh3=recording.xxh3, samples=recording.samples, rate=recording.rate)
                    self._places.setdefault(sound, _Place(row, audio_field))

    def find(self, sound: Sound) -> list[PackedTokens] | None:
        """Return each codec's tokens for this sound, or None if the shard does not have the sound."""
        place = self._places.get(sound)
        if place is None:
            return None
        self._tar.seek(place.row.offset)
        (sample,) = read_stored_samples(io.BytesIO(self._tar.read(place.row.size)))
        tokens_by_codec = []
        for info in self._infos:
            array = sample.array(token_field(place.audio_field, info.name))
            axis = info.axes.index("frames")
            tokens_by_codec.append(PackedTokens(whole=array, frames=[array.shape[axis]], axis=axis))
        return tokens_by_codec


@contextmanager
def open_stored_tokens(store: Store, name: str, infos: Sequence[StreamInfo]) -> Iterator[StoredTokens | None]:
    """Open the tokens of the shard `name`, or yield None if it lacks a finished receipt, an index or a tar.

    Raise DataError if the tar does not fit its receipt. The very file that was hashed stays open, so it does
    not matter if another job replaces the shard meanwhile. A remote tar is copied to the local disk.
    """
    receipt = parse_finished_receipt(store.read(receipt_path(name)))
    if receipt is None or receipt.index_xxh3 is None:
        yield None
        return
    rows = parse_index_if_intact(store.read(index_path(name)), receipt)
    if not rows:
        yield None
        return
    with open_locally(store, tar_path(name)) as tar:
        if tar is None:
            yield None
            return
        if file_sha256(tar) != receipt.sha256:  # type: ignore[arg-type]
            raise DataError("hash_mismatch", "its SHA-256 is not the one in its receipt")
        yield StoredTokens(tar, rows, infos)
