"""The reader with a template: it packs rows, and makes them just as the export does."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsproc.core.errors import DataError, UsageError
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow, StoredShard
from wdsproc.folder.streams import Stream
from wdsproc.runtime.shared_results import gather_results
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.filling import fill_rows
from wdsproc.sequences.fitting import fit_template, require_fit, require_length
from wdsproc.sequences.grouping.members import Grouping
from wdsproc.sequences.outcomes import name_reason
from wdsproc.sequences.rows import Passage, describe_left_out
from wdsproc.sequences.stacking import CacheOff
from wdsproc.sequences.survey import Surveyor, limit_length
from wdsproc.sequences.vocabulary import TokenizerSource
from wdsproc.storage.registry import backend_for
from wdsproc.storage.scratch import get_cache_folder
from wdsproc.storage.sources import Transfer
from wdsproc.training.batches import as_tensor
from wdsproc.training.catalog_shard import CatalogShard
from wdsproc.training.lengths import Lengths

PackedRow = list[tuple[CatalogShard, int]]
"""The passages of one row, each as a plain shard and the number in its tar of the sample that begins it."""


@dataclass(frozen=True)
class RowRequest:
    """The arguments of `load` that are about rows."""

    template: str | os.PathLike[str]
    tokenizer: TokenizerSource | None
    length: int | None
    pack: bool
    grouping: Grouping | None


class _LeftOutSamples(NamedTuple):
    """The samples of a shard that make no row. From `start`, `Lengths` has numbers, then outcomes."""

    file: StoredShard
    start: int
    samples: int


class IdRows:
    """Holds a reader's fitted template, and makes its rows as they are read.

    Attributes:
        limits: What a passage may hold, by the template and by `length`.
    """

    def __init__(
        self,
        request: RowRequest,
        streams: Sequence[Stream],
        first_folder: FolderState,
        lengths: Lengths,
        warn: Callable[[str], None],
    ) -> None:
        require_length(request.length, request.pack)
        self.length = request.length
        self.pack = request.pack
        self.grouping = request.grouping
        self.maker = fit_template(request.template, request.tokenizer, streams, warn=warn)
        require_fit(self.maker, pack=request.pack, joins_samples=bool(request.grouping))
        self.limits = limit_length(self.maker.limits, request.length)
        self.codec_record = CodecRecord.from_folder(first_folder, self.maker.streams[0])
        self._lengths = lengths
        self._left_out: list[_LeftOutSamples] = []

    @property
    def digest(self) -> str:
        """A description of all that decides the rows, beside the samples."""
        digest = ascii((self.maker.digest, self.length, self.pack))
        if self.grouping:
            digest += self.grouping.flag
        return digest

    # Before the first epoch

    def add_measuring(self, surveyor: Surveyor) -> Surveyor:
        """Return a surveyor that also measures the samples. No `length` comes into what it finds."""
        return replace(surveyor, measure=self.maker.measure, limits=self.maker.limits, grouping=self.grouping)

    def describe_measuring(self) -> object:
        return self.maker.digest, [stream.field for stream in self.maker.streams]

    def note_left_out(self, file: StoredShard, outcomes: np.ndarray) -> Counter[str]:
        """Remember the samples of a shard that make no row, and return how many there are for each reason."""
        numbers = np.flatnonzero(outcomes < 0)
        if len(numbers):
            self._left_out.append(_LeftOutSamples(file, start=len(self._lengths), samples=len(numbers)))
            self._lengths.append(np.concatenate([numbers, outcomes[numbers]]))
        return Counter(map(name_reason, outcomes[numbers].tolist()))

    def pack_bundles(self, bundles: Sequence[Sequence[CatalogShard]]) -> Iterable[CatalogShard]:
        """Fill rows with the passages of each bundle of shards, and add the table of its rows to `Lengths`.

        Passages are numbered through the whole bundle. The table has each row's end, and then the passages
        of all rows in turn. So the rows `[0, 2]` and `[1]` give `2, 3, 0, 2, 1`.
        """

        def read_lengths(number: int) -> np.ndarray:
            shards = bundles[number]
            return np.concatenate([self._lengths.read(shard.lengths_start, shard.count) for shard in shards])

        def make_table(number: int) -> bytes:
            rows = fill_rows(read_lengths(number).tolist(), self.length or 0)
            row_ends = np.cumsum([len(row) for row in rows])
            return np.concatenate([row_ends, *rows]).astype(np.int32).tobytes()

        hashes = [hashlib.sha256(read_lengths(number).data).hexdigest() for number in range(len(bundles))]
        keys = [f"packed rows {self.length} {lengths_hash}".encode() for lengths_hash in hashes]
        for shards, data in zip(bundles, gather_results(keys, make_table), strict=True):
            table = np.frombuffer(data, np.int32)
            table_start = len(self._lengths)
            self._lengths.append(table)
            row_count = len(table) - sum(shard.count for shard in shards)
            yield replace(
                shards[0], count=row_count, kept_bits=None, lengths_start=table_start, bundled=tuple(shards)
            )

    # While reading

    def build_row(
        self, passages: Sequence[Passage], urls: list[str], caption_fields: Sequence[str]
    ) -> dict[str, Any]:
        """Return the row that these passages make, with tensors. `urls` name the shards they begin in."""
        keys = [passage.samples[passage.context].key for passage in passages]
        results = self.maker.encode(passages, caption_fields)
        encoded = [result for result in results if not isinstance(result, str)]
        lengths = [passage.length for passage in encoded]
        if len(encoded) < len(passages) or sum(lengths) > (self.length or math.inf):
            detail = f"{keys[0]} does not fit its cached length: delete {get_cache_folder()}"
            raise DataError("count_mismatch", detail)

        arrays = self.maker.make_row(encoded, packed_length=self.length if self.pack else None)
        tensors = {name: as_tensor(array) for name, array in arrays.items()}
        row: dict[str, Any] = {"__key__": keys[0], "__url__": urls[0], **tensors}
        if self.pack:
            row |= {"__key__": keys, "__url__": urls, "seq_lengths": lengths}
        if self.grouping:
            row["samples"] = [sample.key for each in passages for sample in each.samples[each.context :]]
            row["context"] = [sample.key for each in passages for sample in each.samples[: each.context]]
        return row

    def stack(
        self, rows: Sequence[dict[str, Any]], length: int | None, is_divided: bool = False
    ) -> dict[str, Any]:
        """Make a batch of rows. `is_divided` says that Accelerate will divide the batch between ranks."""
        batch: dict[str, Any] = self.maker.stack(rows, length)
        if self.pack:
            # The batch stays all tensors where it can, but Accelerate cannot divide a tensor without axes.
            batch["use_cache"] = CacheOff() if is_divided else torch.tensor(False)
        return batch

    def name_left_out(self, transfer: Transfer) -> list[dict[str, str]]:
        """Return the `shard`, `key` and `reason` of each sample that makes no row, using the indexes."""
        entries = []
        for file, start, samples in self._left_out:
            index = backend_for(file.index_url, transfer).fetch(file.index_url)
            rows = file.parse_index(index, IndexRow)
            numbers, outcomes = self._lengths.read(start, 2 * samples).reshape(2, samples).tolist()
            for number, outcome in zip(numbers, outcomes, strict=True):
                entries.append({"shard": file.url, "key": rows[number].key, "reason": name_reason(outcome)})
        return entries


def read_packed_rows(bundle: CatalogShard, lengths: Lengths) -> list[PackedRow]:
    """Return the rows of a bundle, from the table that `IdRows.pack_bundles` has stored."""
    addresses = []
    for shard in bundle.bundled:
        addresses += [(shard, number) for number in shard.sample_numbers().tolist()]
    table = lengths.read(bundle.lengths_start, bundle.count + len(addresses))
    row_ends = table[: bundle.count]
    passages_by_row = np.split(table[bundle.count :], row_ends[:-1])
    return [[addresses[passage] for passage in row.tolist()] for row in passages_by_row]


def report_left_out(url: str, counts: Counter[str], is_fatal: bool, warn: Callable[[str], None]) -> None:
    """Warn of a folder's samples that make no row, or refuse the folder if that `is_fatal`."""
    summary = describe_left_out(counts).replace("--length", "length")  # `load` has arguments, not flags.
    if counts and is_fatal:
        raise UsageError(f"no sample of {url} makes a row: {summary}")
    if counts:
        warn(f"{url} is read without {summary}: the reader's `left_out` names them")
