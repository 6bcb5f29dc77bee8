"""All rows of a corpus: listed, checked as a whole, and cut into shards as a first job would cut them."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice

import xxhash

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus import utterances
from wdsproc.corpus.archives import unpacked
from wdsproc.corpus.batches import Batch, cut
from wdsproc.corpus.checks import WholeChecks
from wdsproc.corpus.gathering import gathered
from wdsproc.corpus.keys import Keys
from wdsproc.corpus.loading import Loader
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.registry import LAYOUTS, recognize
from wdsproc.corpus.splits import TRAIN
from wdsproc.corpus.spool import BatchFile
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.sources import Source

_MAX_ROWS_SEARCHED = 1000


@contextmanager
def open_corpus(origin: CorpusSource) -> Iterator["CorpusListing"]:
    """List the corpus. An archive stays unpacked for as long as the listing is in use."""
    with unpacked(origin.given) as origin.path, closing(BatchFile()) as spool:
        try:
            listing = CorpusListing(origin, spool)
        except UsageError as error:
            raise UsageError(origin.shown(str(error))) from error
        yield listing


class CorpusListing:
    """Going through all rows first shows a fault of the whole corpus before anything is written.

    `first_cut` has the shards by name, and `spool` their rows. By shard, `samples` counts whole rows and
    pieces, and `known_bad` the rows that have no bytes.
    """

    def __init__(self, origin: CorpusSource, spool: BatchFile) -> None:
        self.origin = origin
        self.spool = spool
        self.kind = recognize(origin)
        self.known_bad: dict[str, int] = {}
        self.samples: dict[str, int] = {}
        options = (*origin.settings.audio_columns, origin.encoding)
        self._options = "".join(f" {each}" for each in options if each)

        checks = WholeChecks(origin)
        self.first_cut = self._cut(checks, set())
        repeats = set(checks.repeats())
        if repeats:
            origin.is_quiet = True
            self.first_cut = self._cut(None, repeats)
            origin.is_quiet = False
        if not self.first_cut:
            raise UsageError(f"{origin.path} has no rows")
        origin.leave_out_the_unused()

    def add(self, batch: Batch) -> Source:
        """Keep a shard's rows. Return what stands for its source in receipts, which changes with any row."""
        self.spool.add(batch)
        self.samples[batch.name] = sum(len(row.pieces) or 1 for row in batch.rows.values())
        self.known_bad[batch.name] = sum(not row.size for row in batch.rows.values())
        versions = "\0".join(f"{key}\0{row.name}\0{row.version}" for key, row in batch.rows.items())
        fingerprint = hashlib.sha256(_to_bytes(self.origin.shown(versions))).hexdigest()[:16]
        address = f"{self.origin.known_as}{self._options}, shard {batch.name} [{fingerprint}]"
        return self.source(address, batch.size, batch.name)

    def source(self, address: str, size: int | None, name: str) -> Source:
        return Source(address, size, name, split=posixpath.dirname(name) or None, corpus=self.origin.known_as)

    def version_of(self, row: Utterance) -> str:
        """Hash all that tells whether a row has changed. A number can shift, so the row's place stands in."""
        name = row.place if row.is_numbered else row.name
        return xxhash.xxh3_64_hexdigest(
            _to_bytes(self.origin.shown(f"{self._options}\0{name}\0{row.version}"))
        )

    def samples_by_split(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name in self.first_cut:
            counts[posixpath.dirname(name) or TRAIN] += self.samples[name]
        return counts

    def require_dropped_columns(self) -> None:
        """Refuse a name in `--drop-columns` that matches nothing, as what it stands for would be stored.

        The keys in a recording's own JSON, and inside a parquet cell or a tensor file, show only on reading.
        """
        dropper = self.origin.dropper
        loader = Loader(self.origin)
        costly = (utterances.IN_PARQUET, utterances.TENSORS)
        reads = chain(
            self._files_of_form(utterances.JSON_MEMBER),
            islice(self._files_of_form(*costly), _MAX_ROWS_SEARCHED),
        )
        while dropper.unmatched:
            stored = next(reads, None)
            if stored is None:
                raise UsageError(
                    f"{self.origin.given} has no column {dropper.unmatched[0]}, which --drop-columns names"
                )
            with suppress(DataError):
                loader.load_files([stored], {})

    def _files_of_form(self, *forms: str) -> Iterator[utterances.FileLocation]:
        for name in self.first_cut:
            for row in self.spool[name].rows.values():
                yield from (stored for stored in row.files if stored.form in forms)

    def _cut(self, checks: WholeChecks | None, left_out: set[int]) -> dict[str, Source]:
        origin = self.origin
        rows = gathered(origin, LAYOUTS[self.kind].utterances(origin), checks, left_out)
        return {batch.name: self.add(batch) for batch in cut(rows, origin.settings.shard_size, Keys())}


def _to_bytes(text: str) -> bytes:
    """A file's name may hold bytes that are no text."""
    return text.encode(errors="backslashreplace")
