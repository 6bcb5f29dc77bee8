"""A finished shard's two files, which nothing reads without checking them against its receipt."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

import msgspec
import xxhash

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.members import StoredSample, samples_in
from wdsproc.folder.records import parse_record
from wdsproc.storage.registry import is_local, open_source
from wdsproc.storage.retrying import retried
from wdsproc.storage.scratch import temporary_home
from wdsproc.storage.sources import Source, Transfer

T = TypeVar("T")
REDO_ADVICE = "run the job that wrote it again, with --redo corrupt"


class Recording(msgspec.Struct, gc=False):
    """As it was in the source. Only `tokenize` notes its levels and its hash, so those may be absent."""

    samples: int
    rate: int
    channels: int
    peak_db: float | None = None
    rms_db: float | None = None
    clipped: float | None = None
    xxh3: str | None = None


class CutFrom(msgspec.Struct, gc=False):
    """The source's sample, and the piece's first sample in its recording."""

    key: str
    start: int
    channel: tuple[int, ...] | None
    field: str | None = None  # there, if dots in its name made it part of another sample


class IndexRow(msgspec.Struct, gc=False):
    """A sample's place in the tar. `frames` is by token field, and `source` by audio field.

    `xxh3` is the hash of the members that hold the sound, which `pack` and `repair` note. `row` names the
    row of `--metadata` that it took, unless that is just the key of the source's sample.
    """

    key: str
    offset: int
    size: int
    frames: dict[str, int]
    source: dict[str, Recording]
    piece: CutFrom | None = None
    xxh3: str | None = None
    row: str | None = None


class FramesRow(msgspec.Struct, gc=False):
    frames: dict[str, int]


class PlaceRow(msgspec.Struct, gc=False):
    offset: int
    size: int


def index_hash(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@dataclass(frozen=True, slots=True)
class StoredShard:
    """As its receipt describes it."""

    url: str
    size: int
    sha256: str
    count: int
    index_url: str
    index_xxh3: str | None

    def rows(self, index: bytes | None, kind: type[T]) -> list[T]:
        """`kind` is `IndexRow`, or a row with only some of its fields, which is much quicker to read."""
        with contextlib.suppress(ValueError):
            if index is not None and self.index_xxh3 in (None, index_hash(index)):
                try:
                    rows = msgspec.json.Decoder(kind).decode_lines(index)
                except msgspec.DecodeError:
                    rows = [parse_record(line, kind) for line in index.splitlines()]
                if len(rows) == self.count:
                    return rows
        state = "is missing" if index is None else "does not fit its receipt"
        raise DataError("hash_mismatch", f"{self.index_url} {state}: {REDO_ADVICE}")

    def check(self, transfer: Transfer, take: Callable[[bytes], object] = len) -> None:
        """One attempt at reading the tar. `take` is given each block."""
        digest = hashlib.sha256()
        try:
            with open_source(Source(self.url, self.size), transfer) as incoming:
                for block in incoming.blocks():
                    digest.update(block)
                    take(block)
        except TransferError as error:
            raise TransferError(f"{self.url}: {error}", error.permanent, error.missing) from error
        if digest.hexdigest() != self.sha256:
            raise DataError(
                "hash_mismatch", f"{self.url}: its SHA-256 is not the one in its receipt: {REDO_ADVICE}"
            )

    def samples(self, transfer: Transfer) -> Iterator[StoredSample]:
        """None comes before the whole tar has been checked."""
        local = is_local(self.url)

        def attempt(file: BinaryIO) -> None:
            if not local:
                file.truncate(file.seek(0))
            self.check(transfer, len if local else file.write)

        try:
            with open(self.url, "rb") if local else tempfile.TemporaryFile(dir=temporary_home()) as file:
                retried(lambda: attempt(file), transfer.retries)
                file.seek(0)
                yield from samples_in(file)
        except OSError as error:
            raise TransferError(f"{self.url}: {error.strerror}") from error
