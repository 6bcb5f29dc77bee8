"""The reader with a template: which rows there are, and making them as the export does."""

import hashlib
import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from wdsproc.core.errors import DataError, UsageError, WdsprocError
from wdsproc.core.version import VERSION
from wdsproc.folder.bundles import bundles_of
from wdsproc.folder.members import StoredSample
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow, StoredShard
from wdsproc.folder.streams import Stream
from wdsproc.sequences.filling import fill_rows
from wdsproc.sequences.fitting import fit_template, require_length
from wdsproc.sequences.rows import (
    IGNORED_LABEL,
    LEFT_OUT_REASONS,
    describe_left_out,
    encode_samples,
    in_chunks,
    make_row_arrays,
)
from wdsproc.storage.registry import backend_for
from wdsproc.storage.scratch import cache_home, write_atomically
from wdsproc.storage.sources import Transfer
from wdsproc.training.batches import as_tensor
from wdsproc.training.lengths import Lengths
from wdsproc.training.listed import CatalogShard

_CODES = {reason: -number for number, reason in enumerate(LEFT_OUT_REASONS, 1)}


@dataclass(frozen=True)
class RowRequest:
    template: Any
    tokenizer: Any
    length: int | None
    pack: bool
    rank: int
    world_size: int


class IdRows:
    """Ranks can agree on their batch counts only if they know every sample's number of ids beforehand.

    That takes a pass over the shards, so what it finds is kept in the user's cache.
    """

    def __init__(self, request: RowRequest, streams: Sequence[Stream]) -> None:
        require_length(request.length, request.pack)
        self.length, self.pack, self._turn = request.length, request.pack, request.rank / request.world_size
        self.layout, self.stream = fit_template(request.template, request.tokenizer, streams, _warn)
        self.left_out: list[tuple[StoredShard, int, str]] = []
        """A shard, the number of a sample in it, and the reason."""

    @property
    def digest(self) -> str:
        return ascii((self.layout.digest, self.length, self.pack))

    def listed(
        self, folder_state: FolderState, shards: list[CatalogShard], lengths: Lengths
    ) -> list[CatalogShard]:
        """Those shards less the samples that make no row. With `pack`, bundles of them, counted in rows."""
        first = int(self._turn * len(shards))  # so that ranks which share the cache share the work
        for shard in shards[first:] if first else ():
            self._sizes(folder_state, shard)
        usable, before = {}, len(self.left_out)
        for shard in shards:
            sizes, numbers = self._sizes(folder_state, shard), shard.numbers()
            sizes = np.where(sizes > (self.length or np.inf), _CODES["too_long"], sizes)
            self.left_out += [
                (shard.file, n, list(LEFT_OUT_REASONS)[-sizes[n] - 1])
                for n in numbers[sizes[numbers] < 0].tolist()
            ]
            kept = np.isin(np.arange(len(sizes)), numbers) & (sizes > 0)
            usable[shard.name] = replace(
                shard, count=int(kept.sum()), kept=np.packbits(kept).tobytes(), first=len(lengths)
            )
            lengths.append(sizes[kept])
        self._report(folder_state, usable, self.left_out[before:])
        if not self.pack:
            return [shard for shard in usable.values() if shard.count]
        bundles = bundles_of(folder_state, {shard.name: shard.count for shard in shards})
        members = ([usable[name] for name in names if usable[name].count] for names in bundles)
        return [self._bundle(each, lengths) for each in members if each]

    def item(
        self, samples: Sequence[StoredSample], urls: list[str], captions: Sequence[str]
    ) -> dict[str, Any]:
        found = encode_samples(self.layout, self.stream, samples, captions)
        parts = [ids for ids in found if not isinstance(ids, str)]
        if len(parts) < len(found) or sum(map(len, parts)) > (self.length or np.inf):
            raise DataError(
                "count_mismatch", f"{samples[0].key} does not fit its cached length: delete {_home()}"
            )
        keys = [sample.key for sample in samples]
        arrays = make_row_arrays(parts, self.layout.record.pad_id, self.length if self.pack else None)
        row = {name: as_tensor(array) for name, array in arrays.items()}
        if self.pack:
            return {"__key__": keys, "__url__": urls, **row, "seq_lengths": list(map(len, parts))}
        return {"__key__": keys[0], "__url__": urls[0], **row}

    def named(self, transfer: Transfer) -> list[dict[str, str]]:
        named = []
        for file, some in groupby(self.left_out, lambda each: each[0]):
            rows = file.rows(backend_for(file.index_url, transfer).fetch(file.index_url), IndexRow)
            named += [{"shard": file.url, "key": rows[number].key, "reason": why} for _, number, why in some]
        return named

    def _sizes(self, folder_state: FolderState, shard: CatalogShard) -> np.ndarray:
        """Each sample's number of ids, or the code of the reason why it has none."""
        captions = folder_state.recipe.caption_fields

        def sizes() -> Iterator[int]:
            for chunk in in_chunks(folder_state.samples(shard.name)):
                for ids in encode_samples(self.layout, self.stream, chunk, captions):
                    yield _CODES[ids] if isinstance(ids, str) else len(ids)

        key = (self.layout.digest, self.stream.field, tuple(captions), shard.file.sha256)
        return _cached(ascii(key).encode(), lambda: np.fromiter(sizes(), np.int32))

    def _bundle(self, members: list[CatalogShard], lengths: Lengths) -> CatalogShard:
        """Its place in `lengths` has each row's end, and then the numbers of all rows' samples."""
        sizes = np.concatenate([lengths.read(each.first, each.count) for each in members])

        def table() -> np.ndarray:
            rows = fill_rows(sizes.tolist(), self.length or 0)
            return np.concatenate([np.cumsum(list(map(len, rows))), *rows]).astype(np.int32)

        found, first = _cached(f"{self.length} ".encode() + sizes.tobytes(), table), len(lengths)
        lengths.append(found)
        return replace(
            members[0], count=len(found) - len(sizes), kept=None, first=first, members=tuple(members)
        )

    def _report(
        self, folder_state: FolderState, usable: dict[str, CatalogShard], left_out: list[tuple[Any, int, str]]
    ) -> None:
        said = describe_left_out(Counter(reason for *_, reason in left_out)).replace("--length", "length")
        if not any(shard.count for shard in usable.values()):
            raise UsageError(f"no sample of {folder_state.url} makes a row: {said}")
        if left_out:
            _warn(f"{folder_state.url} is read without {said}: the reader's `left_out` names them")


def stacked_rows(
    items: Sequence[dict[str, Any]], pad_id: int, length: int | None, mask: bool = True
) -> dict[str, torch.Tensor]:
    """The tensors of some rows, padded to `length` or to the longest."""
    fill = {"input_ids": pad_id, "labels": IGNORED_LABEL, "attention_mask": 0, "position_ids": 0}
    width = length or max(len(item["input_ids"]) for item in items)
    return {
        name: torch.stack([pad(item[name], (0, width - len(item[name])), value=value) for item in items])
        for name, value in fill.items()
        if name in items[0] and (mask or name != "attention_mask")
    }


def rows_of_bundle(bundle: CatalogShard, lengths: Lengths) -> list[list[tuple[CatalogShard, int]]]:
    """For each row, each of its samples' shard and number in that."""
    samples = [(shard, number) for shard in bundle.members for number in shard.numbers().tolist()]
    table = lengths.read(bundle.first, bundle.count + len(samples))
    return [
        [samples[n] for n in row.tolist()]
        for row in np.split(table[bundle.count :], table[: bundle.count - 1])
    ]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)


def _home() -> Path:
    return cache_home() / "rows"


def _cached(key: bytes, make: Callable[[], np.ndarray]) -> np.ndarray:
    path = _home() / f"{hashlib.sha256(VERSION.encode() + key).hexdigest()[:32]}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    np.save(file := io.BytesIO(), array := make())
    with suppress(WdsprocError):  # without a cache, it is only slower
        write_atomically(path, file.getvalue())
    return array
