"""All rows of a source, listed once and cut into shards as a first `pack` would cut them."""

import hashlib
from collections.abc import Iterable

import xxhash

from wdsproc.core.errors import UsageError
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row
from wdsproc.packing.cutting import Batch, ShardSize, cut
from wdsproc.packing.keys import Keys
from wdsproc.packing.spooling import Spool
from wdsproc.storage.sources import Source


class SourceListing:
    """Going through all rows first shows a fault of the whole table before anything is written.

    `first_cut` has the shards by name, and `spool` their rows. `known_as` is what the folder's records call
    the source. By shard, `samples` counts rows and pieces, and `known_bad` the rows that have no bytes.
    """

    def __init__(self, rows: Iterable[Row], limit: ShardSize, origin: Origin, known_as: str) -> None:
        self.origin = origin
        self.known_as = known_as
        self.spool = Spool()
        self.first_cut: dict[str, Source] = {}
        self.known_bad: dict[str, int] = {}
        self.samples: dict[str, int] = {}
        self._options = "".join(f" {each}" for each in (*origin.audio_columns, origin.encoding) if each)
        for batch in cut(rows, limit, Keys()):
            self.first_cut[batch.name] = self.add(batch)
        if not self.first_cut:
            raise UsageError(f"{origin.path} has no rows")
        origin.leave_out_the_unused()

    def add(self, batch: Batch) -> Source:
        """Keep a shard's rows. Return what stands for its source in receipts, which changes with any row."""
        self.spool.add(batch)
        self.samples[batch.name] = sum(len(row.pieces) or 1 for row in batch.rows.values())
        self.known_bad[batch.name] = sum(not row.size for row in batch.rows.values())
        versions = [(key, row.name, row.version) for key, row in batch.rows.items()]
        fingerprint = hashlib.sha256(self.origin.shown(ascii(versions)).encode()).hexdigest()[:16]
        address = f"{self.known_as}{self._options}, shard {batch.name} [{fingerprint}]"
        return Source(address, batch.size, batch.name)

    def version_of(self, row: Row) -> str:
        """Hash all that tells whether a row has changed. A number can shift, so the row's place stands in."""
        name = row.place if row.is_numbered else row.name
        return xxhash.xxh3_64_hexdigest(self.origin.shown(ascii((self._options, name, row.version))).encode())
