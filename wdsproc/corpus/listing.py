"""Listing all rows of a corpus, checking them as a whole, and cutting them into shards.

    layout > utterances > `gather_rows` > rows > `batches.py` > one batch for each shard > `BatchFile`

A row is an utterance that is ready to be stored: either a whole sample, or a recording with the list of its
pieces. The shards are those that a first job would write. `folder/growth.py` adjusts them where the output
folder holds an earlier job.
"""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice

import xxhash

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus import utterances
from wdsproc.corpus.archives import unpack_if_archive
from wdsproc.corpus.batch_file import BatchFile
from wdsproc.corpus.batches import Batch, cut_into_batches
from wdsproc.corpus.checks import CorpusChecks
from wdsproc.corpus.gathering import gather_rows
from wdsproc.corpus.keys import KeyAllocator
from wdsproc.corpus.reading.loader import Loader
from wdsproc.corpus.registry import LAYOUTS, recognize_layout
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import TRAIN
from wdsproc.corpus.utterances import FileLocation, Utterance
from wdsproc.storage.sources import Source

_MAX_ROWS_SEARCHED = 1000
_FINGERPRINT_DIGITS = 16


@contextmanager
def open_corpus(corpus: CorpusSource) -> Iterator["CorpusListing"]:
    """List the corpus. An archive stays unpacked for as long as the listing is in use."""
    with unpack_if_archive(corpus.given_path) as path, closing(BatchFile()) as batch_file:
        corpus.path = path
        try:
            listing = CorpusListing(corpus, batch_file)
        except UsageError as error:
            raise UsageError(corpus.with_given_path(str(error))) from error
        yield listing


class CorpusListing:
    """All rows of a corpus. Listing them first shows a fault of the whole before anything is written.

    Attributes:
        corpus: The corpus that is listed.
        kind: The name of its layout.
        initial_shards: The shards that a first job would write, by name.
        batches: The rows of each shard, by the shard's name. They wait on disk.
        sample_counts: The number of samples in each shard. A recording that has pieces counts once for each
            piece.
        bad_row_counts: The number of rows in each shard that have no bytes, and so will be rejected.
    """

    def __init__(self, corpus: CorpusSource, batch_file: BatchFile) -> None:
        self.corpus = corpus
        self.batches = batch_file
        self.kind = recognize_layout(corpus)
        self.bad_row_counts: dict[str, int] = {}
        self.sample_counts: dict[str, int] = {}
        # These options change what a row's files turn into, so they are part of each row's version.
        options = (*corpus.settings.audio_columns, corpus.encoding)
        self._options = "".join(f" {option}" for option in options if option)

        checks = CorpusChecks(corpus)
        self.initial_shards = self._list_shards(checks=checks, repeats=set())
        # Repeats are known only once all rows have been seen, so leaving them out takes a second pass.
        repeats = set(checks.find_repeats())
        if repeats:
            corpus.is_listed_again = True
            self.initial_shards = self._list_shards(checks=None, repeats=repeats)
            corpus.is_listed_again = False
        if not self.initial_shards:
            reasons = "".join(f"; {note}" for note in corpus.list_notes(full_list="the source"))
            raise UsageError(f"{corpus.path} has no rows{reasons}")
        corpus.leave_out_unused_files()

    def _list_shards(self, checks: CorpusChecks | None, repeats: set[int]) -> dict[str, Source]:
        """Go through the corpus once, keep its batches, and return its shards by name."""
        corpus = self.corpus
        listed = LAYOUTS[self.kind].utterances(corpus)
        rows = gather_rows(corpus, listed, checks=checks, repeats=repeats)
        batches = cut_into_batches(rows, corpus.settings.shard_size, KeyAllocator())
        return {batch.name: self.add_batch(batch) for batch in batches}

    def add_batch(self, batch: Batch) -> Source:
        """Keep a shard's rows, and return the source that stands for those rows in receipts.

        The source's address ends in a fingerprint of the rows, so the address changes if any row does.
        """
        self.batches.add(batch)
        self.sample_counts[batch.name] = sum(len(row.pieces) or 1 for row in batch.rows.values())
        self.bad_row_counts[batch.name] = sum(1 for row in batch.rows.values() if not row.size)
        versions = "\0".join(f"{key}\0{row.name}\0{row.version}" for key, row in batch.rows.items())
        digest = hashlib.sha256(_to_bytes(self.corpus.with_given_path(versions)))
        fingerprint = digest.hexdigest()[:_FINGERPRINT_DIGITS]
        address = f"{self.corpus.recorded_name}{self._options}, shard {batch.name} [{fingerprint}]"
        return self.make_shard_source(address, batch.size, batch.name)

    def make_shard_source(self, address: str, size: int | None, name: str) -> Source:
        """Make the record of the shard `name` of this corpus. The folder in that name is the split."""
        return Source(
            address, size, name, split=posixpath.dirname(name) or None, corpus=self.corpus.recorded_name
        )

    def version_of(self, row: Utterance) -> str:
        """Hash all that tells whether a row has changed.

        A row's number shifts when rows are added before it, so a numbered row is known by its place.
        """
        name = row.place if row.is_numbered else row.name
        description = self.corpus.with_given_path(f"{self._options}\0{name}\0{row.version}")
        return xxhash.xxh3_64_hexdigest(_to_bytes(description))

    def samples_by_split(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name in self.initial_shards:
            counts[posixpath.dirname(name) or TRAIN] += self.sample_counts[name]
        return counts

    def require_dropped_columns(self) -> None:
        """Refuse a name in `--drop-columns` that matches nothing, since the column meant would be stored.

        The keys in a recording's own JSON, and inside a parquet cell or a tensor file, show only on reading.
        So files are read until every name has matched.
        """
        dropper = self.corpus.dropper
        loader = Loader(self.corpus)
        json_files = self._files_of_form(utterances.JSON_MEMBER)
        costly_files = self._files_of_form(utterances.IN_PARQUET, utterances.TENSORS)
        locations = chain(json_files, islice(costly_files, _MAX_ROWS_SEARCHED))
        while dropper.unmatched:
            location = next(locations, None)
            if location is None:
                raise UsageError(
                    f"{self.corpus.given_path} has no column {dropper.unmatched[0]}, "
                    "which --drop-columns names"
                )
            with suppress(DataError):
                loader.load_files([location], metadata={})

    def _files_of_form(self, *forms: str) -> Iterator[FileLocation]:
        for name in self.initial_shards:
            for row in self.batches[name].rows.values():
                for location in row.files:
                    if location.form in forms:
                        yield location


def _to_bytes(text: str) -> bytes:
    """Encode text that may hold a file's name, whose bytes need not be valid UTF-8."""
    return text.encode(errors="backslashreplace")
