"""The reader with a template: it finds which rows there are, and makes them just as the export does."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsproc.core.errors import DataError, UsageError
from wdsproc.folder.bundles import make_bundles
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow, StoredShard
from wdsproc.folder.streams import Stream
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.filling import fill_rows
from wdsproc.sequences.fitting import fit_template, require_fit, require_length
from wdsproc.sequences.rows import (
    LEFT_OUT_REASONS,
    Passage,
    describe_left_out,
    in_chunks,
)
from wdsproc.sequences.stacking import CacheOff
from wdsproc.sequences.vocabulary import TokenizerSource
from wdsproc.storage.registry import backend_for
from wdsproc.storage.sources import Transfer
from wdsproc.training.batches import as_tensor
from wdsproc.training.catalog_shard import CatalogShard
from wdsproc.training.lengths import Lengths
from wdsproc.training.row_cache import load_or_compute, row_cache_folder

PackedRow = list[tuple[StoredShard, int]]
"""The samples of one row, each as its shard and its number in that shard's tar."""

# In an array of lengths, a sample that makes no row has the negative code of its reason.
_CODE_BY_REASON = {reason: -number for number, reason in enumerate(LEFT_OUT_REASONS, 1)}
_REASON_BY_CODE = {code: reason for reason, code in _CODE_BY_REASON.items()}
_STACKLEVEL_OF_USER = 6  # A warning of `_report_left_out` points at the line that has called `load`.


@dataclass(frozen=True)
class RowRequest:
    """The arguments of `load` that are about rows. The rank only decides which shards are measured first."""

    template: str | os.PathLike[str]
    tokenizer: TokenizerSource | None
    length: int | None
    pack: bool
    rank: int
    world_size: int


class _LeftOutSample(NamedTuple):
    """A sample that makes no row. `number` counts in the shard's tar."""

    file: StoredShard
    number: int
    reason: str


class IdRows:
    """Measures a reader's samples in ids before the first epoch, and makes their rows as they are read.

    Ranks can agree on their batch counts only if they know every sample's number of ids beforehand. That
    takes a pass over the shards, so the result is kept in the user's cache.
    """

    def __init__(self, request: RowRequest, streams: Sequence[Stream], first_folder: FolderState) -> None:
        require_length(request.length, request.pack)
        self.length = request.length
        self.pack = request.pack
        self._rank_fraction = request.rank / request.world_size
        self.maker = fit_template(request.template, request.tokenizer, streams, warn=_warn)
        require_fit(self.maker, pack=request.pack, joins_samples=False)
        self.codec_record = CodecRecord.from_folder(first_folder, self.maker.streams[0])
        self._left_out: list[_LeftOutSample] = []

    @property
    def digest(self) -> str:
        """A description of all that decides the rows, beside the samples."""
        return ascii((self.maker.digest, self.length, self.pack))

    def list_shards(
        self, folder_state: FolderState, shards: list[CatalogShard], lengths: Lengths
    ) -> list[CatalogShard]:
        """Return a folder's shards without the samples that make no row, and add the others to `lengths`.

        With `pack`, return bundles of those shards, which count rows in place of samples.
        """
        # Each rank begins to measure at another shard, so ranks that share the cache share the work.
        first_own_shard = int(self._rank_fraction * len(shards))
        if first_own_shard:
            for shard in shards[first_own_shard:]:
                self._measure_samples(folder_state, shard)

        left_out: list[_LeftOutSample] = []
        usable_shards = {}
        for shard in shards:
            usable_shard = self._drop_unusable_samples(folder_state, shard, lengths, left_out)
            if usable_shard.count:
                usable_shards[shard.name] = usable_shard
        self._left_out += left_out
        _report_left_out(folder_state.url, left_out, has_rows=bool(usable_shards))
        if not self.pack:
            return list(usable_shards.values())

        # Bundles are cut before any sample is left out, as an export's parts are, so both pack alike.
        bundles = []
        for names in make_bundles(folder_state, {shard.name: shard.count for shard in shards}):
            bundled = [usable_shards[name] for name in names if name in usable_shards]
            if bundled:
                bundles.append(self._pack_bundle(bundled, lengths))
        return bundles

    def build_row(
        self, samples: Sequence[StoredSample], urls: list[str], caption_fields: Sequence[str]
    ) -> dict[str, Any]:
        """Return the row that these samples make, with tensors of `[ids]`. `urls` name their shards."""
        results = self.maker.encode([Passage([sample]) for sample in samples], caption_fields)
        sample_ids = [ids for ids in results if not isinstance(ids, str)]
        sample_lengths = [passage.length for passage in sample_ids]
        if len(sample_ids) < len(samples) or sum(sample_lengths) > (self.length or math.inf):
            detail = f"{samples[0].key} does not fit its cached length: delete {row_cache_folder()}"
            raise DataError("count_mismatch", detail)

        packed_length = self.length if self.pack else None
        arrays = self.maker.make_row(sample_ids, packed_length)
        tensors = {name: as_tensor(array) for name, array in arrays.items()}
        if self.pack:
            keys = [sample.key for sample in samples]
            return {"__key__": keys, "__url__": urls, **tensors, "seq_lengths": sample_lengths}
        return {"__key__": samples[0].key, "__url__": urls[0], **tensors}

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
        for file, samples in groupby(self._left_out, lambda sample: sample.file):
            index = backend_for(file.index_url, transfer).fetch(file.index_url)
            rows = file.parse_index(index, IndexRow)
            for sample in samples:
                entries.append({"shard": file.url, "key": rows[sample.number].key, "reason": sample.reason})
        return entries

    def _measure_samples(self, folder_state: FolderState, shard: CatalogShard) -> np.ndarray:
        """Return, as int32 `[stored samples]`, each sample's number of ids or the code of its reason."""
        caption_fields = folder_state.recipe.caption_fields

        def measure() -> Iterator[int]:
            for chunk in in_chunks(folder_state.read_samples(shard.name)):
                for ids_or_reason in self.maker.measure(chunk, caption_fields):
                    if isinstance(ids_or_reason, str):
                        yield _CODE_BY_REASON[ids_or_reason]
                    else:
                        yield ids_or_reason.length + self.maker.limits.overhead

        key = (self.maker.digest, self.maker.streams[0].field, tuple(caption_fields), shard.file.sha256)
        return load_or_compute(ascii(key).encode(), lambda: np.fromiter(measure(), np.int32))

    def _drop_unusable_samples(
        self, folder_state: FolderState, shard: CatalogShard, lengths: Lengths, left_out: list[_LeftOutSample]
    ) -> CatalogShard:
        """Return the shard with only those samples that make a row, and add the others to `left_out`."""
        id_counts = self._measure_samples(folder_state, shard)
        is_too_long = id_counts > (self.length or math.inf)
        id_counts = np.where(is_too_long, _CODE_BY_REASON["too_long"], id_counts)

        chosen = shard.sample_numbers()
        unusable = chosen[id_counts[chosen] < 0]
        for number in unusable.tolist():
            left_out.append(_LeftOutSample(shard.file, number, reason=_REASON_BY_CODE[id_counts[number]]))

        is_kept = np.isin(np.arange(len(id_counts)), chosen) & (id_counts > 0)
        lengths_start = len(lengths)
        lengths.append(id_counts[is_kept])
        kept_bits = np.packbits(is_kept).tobytes()
        return replace(shard, count=int(is_kept.sum()), kept_bits=kept_bits, lengths_start=lengths_start)

    def _pack_bundle(self, shards: list[CatalogShard], lengths: Lengths) -> CatalogShard:
        """Fill rows with the samples of these shards, and add the table of those rows to `lengths`.

        Samples are numbered through the whole bundle. The table has each row's end, and then the samples of
        all rows in turn. So the rows `[0, 2]` and `[1]` give `2, 3, 0, 2, 1`.
        """
        id_counts = np.concatenate([lengths.read(shard.lengths_start, shard.count) for shard in shards])

        def make_table() -> np.ndarray:
            rows = fill_rows(id_counts.tolist(), self.length or 0)
            row_ends = np.cumsum([len(row) for row in rows])
            return np.concatenate([row_ends, *rows]).astype(np.int32)

        table = load_or_compute(f"{self.length} ".encode() + id_counts.tobytes(), make_table)
        table_start = len(lengths)
        lengths.append(table)
        row_count = len(table) - len(id_counts)
        return replace(
            shards[0], count=row_count, kept_bits=None, lengths_start=table_start, bundled=tuple(shards)
        )


def read_packed_rows(bundle: CatalogShard, lengths: Lengths) -> list[PackedRow]:
    """Return the rows of a bundle, from the table that `IdRows._pack_bundle` has stored."""
    addresses = []
    for shard in bundle.bundled:
        addresses += [(shard.file, number) for number in shard.sample_numbers().tolist()]
    table = lengths.read(bundle.lengths_start, bundle.count + len(addresses))
    row_ends = table[: bundle.count]
    samples_by_row = np.split(table[bundle.count :], row_ends[:-1])
    return [[addresses[sample] for sample in row.tolist()] for row in samples_by_row]


def _report_left_out(url: str, left_out: list[_LeftOutSample], has_rows: bool) -> None:
    """Warn of a folder's samples that make no row, or refuse the folder if none makes one."""
    counts = Counter(sample.reason for sample in left_out)
    summary = describe_left_out(counts).replace("--length", "length")  # `load` has arguments, not flags.
    if not has_rows:
        raise UsageError(f"no sample of {url} makes a row: {summary}")
    if left_out:
        _warn(f"{url} is read without {summary}: the reader's `left_out` names them")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=_STACKLEVEL_OF_USER)
