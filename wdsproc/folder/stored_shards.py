"""A finished shard's tar and index, and the rows of that index.

`StoredShard` checks both files against the shard's receipt. `folder/contents.py` can read them without one.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

import msgspec
import xxhash

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.overlays.corrections import ShardCorrections
from wdsproc.folder.records import parse_record
from wdsproc.folder.stored_samples import StoredSample, read_stored_samples
from wdsproc.storage.registry import is_local, open_source
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.scratch import get_temporary_folder
from wdsproc.storage.sources import Source, Transfer

T = TypeVar("T")
REDO_ADVICE = "run the job that wrote it again, with --redo corrupt"
SILENCE_DB = -200
"""The level that an index gives digital silence."""


class RecordingInfo(msgspec.Struct, gc=False):
    """A sample's sound as it was in the source. Only `tokenize` notes the levels and the hash.

    Attributes:
        samples: The length, at the source's rate.
        rate: The source's sample rate.
        channels: The source's number of channels. A piece of chosen channels counts only those.
        peak_db: The peak of the decoded mono sound, in dB of full scale.
        rms_db: Its root mean square, in dB of full scale.
        clipped: The share of its values that are at full scale.
        xxh3: The hash of the decoded mono sound.
    """

    samples: int
    rate: int
    channels: int
    peak_db: float | None = None
    rms_db: float | None = None
    clipped: float | None = None
    xxh3: str | None = None


class CutFrom(msgspec.Struct, gc=False):
    """Where in the source a piece was cut from.

    Attributes:
        key: The key of the source's sample that has the recording.
        start: The piece's start in the recording, in samples.
        channel: The channels that were mixed, counted from 0. None stands for all of them.
        field: The recording's field in that sample, if dots in its name made it part of another sample.
    """

    key: str
    start: int
    channel: tuple[int, ...] | None
    field: str | None = None


class IndexRow(msgspec.Struct, gc=False):
    """One line of a shard's index, which describes one sample of the tar.

    Attributes:
        key: The sample's key.
        offset: Where its first header begins in the tar, in bytes.
        size: The bytes that its members take in the tar, with their headers and padding.
        frames: The number of frames, by token field.
        source: The sound as it was in the source, by audio field.
        piece: Where the sample was cut from, if it is a piece.
        xxh3: The hash of the members that hold the sound, which `pack` and `repair` note.
        row: The name of the row of `--metadata` that the sample took, unless that is just the key of the
            source's sample.
    """

    key: str
    offset: int
    size: int
    frames: dict[str, int]
    source: dict[str, RecordingInfo]
    piece: CutFrom | None = None
    xxh3: str | None = None
    row: str | None = None


class FramesRow(msgspec.Struct, gc=False):
    """Only the `frames` of an `IndexRow`, which is much quicker to parse than the whole row."""

    frames: dict[str, int]


class PlaceRow(msgspec.Struct, gc=False):
    """Only the `offset` and `size` of an `IndexRow`, which are much quicker to parse than the whole row."""

    offset: int
    size: int


def hash_index(index: bytes) -> str:
    """Return the hash that a receipt stores as `index_xxh3`."""
    return xxhash.xxh3_64_hexdigest(index)


@dataclass(frozen=True, slots=True)
class StoredShard:
    """A finished shard as its receipt describes it. That is all it takes to read and check the shard.

    Attributes:
        url: The address of the tar.
        size: The tar's size in bytes.
        sha256: The tar's hash.
        count: The number of samples.
        index_url: The address of the index.
        index_xxh3: The hash of the index, or None if the receipt has none.
        corrections: What the tables that lie over the folder say about this shard's samples, if anything.
    """

    url: str
    size: int
    sha256: str
    count: int
    index_url: str
    index_xxh3: str | None
    corrections: ShardCorrections | None = None

    @property
    def content_digest(self) -> str:
        """Return a hash of what `read_samples` yields. It is `sha256` unless rows apply to this shard."""
        if self.corrections is None:
            return self.sha256
        return hashlib.sha256(f"{self.sha256} {self.corrections.digest}".encode()).hexdigest()

    def parse_index(self, index: bytes | None, kind: type[T]) -> list[T]:
        """Parse the bytes of this shard's index. Raise DataError if they are None or do not fit the receipt.

        `kind` is `IndexRow`, or a record with only some of its fields, which is much quicker to parse.
        """
        if index is None:
            raise DataError("hash_mismatch", f"{self.index_url} is missing: {REDO_ADVICE}")
        if self.index_xxh3 in (None, hash_index(index)):
            with contextlib.suppress(ValueError):
                rows = _parse_lines(index, kind)
                if len(rows) == self.count:
                    return rows
        raise DataError("hash_mismatch", f"{self.index_url} does not fit its receipt: {REDO_ADVICE}")

    def check(self, transfer: Transfer, take: Callable[[bytes], object] = len) -> None:
        """Read the tar once, without retrying, and raise DataError if its hash is not the receipt's.

        `take` is given each block, as to copy it. The default does nothing with the blocks.
        """
        digest = hashlib.sha256()
        try:
            with open_source(Source(self.url, self.size), transfer) as download:
                for block in download.blocks():
                    digest.update(block)
                    take(block)
        except TransferError as error:
            raise TransferError(f"{self.url}: {error}", error.permanent, error.missing) from error
        if digest.hexdigest() != self.sha256:
            raise DataError(
                "hash_mismatch", f"{self.url}: its SHA-256 is not the one in its receipt: {REDO_ADVICE}"
            )

    def read_samples(self, transfer: Transfer) -> Iterator[StoredSample]:
        """Yield the tar's samples, with any corrections. The whole tar is checked before the first comes."""
        samples = self._read_tar(transfer)
        if self.corrections is None:
            return samples
        return self.corrections.amend_all(samples)

    def _read_tar(self, transfer: Transfer) -> Iterator[StoredSample]:
        try:
            if is_local(self.url):
                with open(self.url, "rb") as tar:
                    call_with_retries(lambda: self.check(transfer), transfer.retries)
                    yield from read_stored_samples(tar)
            else:
                with tempfile.TemporaryFile(dir=get_temporary_folder()) as copy:
                    call_with_retries(lambda: self._download(transfer, copy), transfer.retries)
                    copy.seek(0)
                    yield from read_stored_samples(copy)
        except OSError as error:
            raise TransferError(f"{self.url}: {error.strerror}") from error

    def _download(self, transfer: Transfer, copy: BinaryIO) -> None:
        """Check the tar while copying it into `copy`, in place of what a failed attempt has left there."""
        copy.seek(0)
        copy.truncate(0)
        self.check(transfer, copy.write)


def _parse_lines(index: bytes, row_type: type[T]) -> list[T]:
    """Parse all lines in one call, or one by one where a key needs the fallback of `parse_record`."""
    try:
        return msgspec.json.Decoder(row_type).decode_lines(index)
    except msgspec.DecodeError:
        return [parse_record(line, row_type) for line in index.splitlines()]
