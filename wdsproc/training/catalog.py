"""The reader's shards. Receipts tell all that a plan needs, unless batches go by length."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.folder.choosing import StoredSampleFilter, require_fields
from wdsproc.folder.members import StoredSample
from wdsproc.folder.output import open_folder
from wdsproc.folder.recipe import Recipe, differences
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.storage.registry import absolute
from wdsproc.storage.scratch import sweep, temporary_home
from wdsproc.storage.sources import Transfer, for_output
from wdsproc.training.files import OpenShards
from wdsproc.training.id_rows import IdRows, RowRequest
from wdsproc.training.lengths import Lengths
from wdsproc.training.listed import CatalogShard

Predicate = Callable[[Any], object]
_FETCHED_AHEAD = 4


class Catalog:
    """`folders` has the numbers in `shards` of each folder's shards.

    Of the fields that have frames, `streams` are the chosen ones and `left_out` the others.
    """

    def __init__(
        self,
        urls: Sequence[str],
        split: str | None,
        streams: Sequence[str] | None,
        where: Predicate | str | None,
        by_length: bool,
        transfer: Transfer,
        rows: RowRequest | None = None,
    ) -> None:
        self.rows: IdRows | None = None
        sweep(temporary_home())
        self.transfer, self.lengths = for_output(transfer), Lengths()
        self.shards: list[CatalogShard] = []
        self.folders: list[list[int]] = []
        self.left_out: set[str] = set()
        folder_states = [open_folder(url, transfer) for url in urls]
        self.urls, self.recipes = (
            [absolute(each.url) for each in folder_states],
            [s.recipe for s in folder_states],
        )
        layouts = []
        for folder_state in folder_states:
            _require_match(
                _deciding(self.recipes[0], streams),
                _deciding(folder_state.recipe, streams),
                urls[0],
                folder_state,
            )
        names_by_folder = []
        for folder_state in folder_states:
            names = _shards_of(folder_state, split)
            names_by_folder.append(names)
            self.streams = self._choose(folder_state, names, streams)
            types = {
                field: kind
                for name in names
                for field, kind in folder_state.receipt_summaries[name].fields.items()
            }
            layouts.append(
                {
                    s.field: f"{types[s.field].count('[]')}-dimensional, time on axis {s.frame_axis}"
                    for s in self.streams
                }
            )
            _require_match(layouts[0], layouts[-1], urls[0], folder_state)
        chosen = self._chosen_shards(folder_states, names_by_folder, where)
        for folder_state, shards in zip(folder_states, chosen, strict=True):
            if rows:
                self.rows = self.rows or IdRows(rows, self.streams)
                self.streams, shards = (
                    [self.rows.stream],
                    self.rows.listed(folder_state, shards, self.lengths),
                )
            self.folders.append(list(range(len(self.shards), len(self.shards) + len(shards))))
            self.shards += self._measured(folder_state, shards) if by_length and not rows else shards

    def frames(self, shard: CatalogShard) -> np.ndarray:
        return self.lengths.read(shard.first, shard.count)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256((ascii(self.fields) + (self.rows.digest if self.rows else "")).encode())
        for shard in (each for listed in self.shards for each in listed.members or (listed,)):
            digest.update(shard.file.sha256.encode() + (shard.kept or b""))
        return digest.hexdigest()[:16]

    def indexes(self) -> Iterator[tuple[str, list[IndexRow]]]:
        """Yield the SHA-256 of each shard, and the rows of its index for the samples that are read."""
        for url, numbers in zip(self.urls, self.folders, strict=True):
            listed = [self.shards[number] for number in numbers]
            shards = {shard.name: shard for each in listed for shard in each.members or (each,)}
            for name, rows in open_folder(url, self.transfer).indexes(shards, IndexRow):
                shard = shards[name]
                yield shard.file.sha256, [rows[number] for number in shard.numbers()]

    def _choose(
        self, folder_state: FolderState, names: Sequence[str], wanted: Sequence[str] | None
    ) -> list[Stream]:
        found = folder_state.streams(names)
        for name in wanted or ():
            if not any(stream.is_named([name]) for stream in found):
                known = ", ".join(stream.field.removesuffix(".npy") for stream in found)
                raise UsageError(f"{folder_state.url} has no stream {name!r}, only {known}")
        self.left_out.update(stream.field for stream in found if not stream.is_named(wanted))
        return sorted(
            (stream for stream in found if stream.is_named(wanted)), key=lambda stream: stream.field
        )

    @property
    def fields(self) -> list[str]:
        return [stream.field for stream in self.streams]

    def _measured(self, folder_state: FolderState, shards: list[CatalogShard]) -> Iterator[CatalogShard]:
        by_name = {shard.name: shard for shard in shards}
        if wrong := folder_state.misjudged(list(by_name)).intersection(self.fields):
            raise UsageError(
                f"the index of {folder_state.url} has not counted {min(wrong)} along time: "
                "use batch_size, or pack it again into a folder of its own"
            )
        for name, frames in folder_state.lengths(by_name, self.fields):
            yield replace(by_name[name], first=len(self.lengths))
            self.lengths.append(frames[by_name[name].numbers()])

    def _chosen_shards(
        self,
        folder_states: list[FolderState],
        names_by_folder: list[list[str]],
        where: Predicate | str | None,
    ) -> list[list[CatalogShard]]:
        """List each folder's shards, with just the samples that meet the condition."""
        chosen = []
        choosers = []
        for folder_state, names in zip(folder_states, names_by_folder, strict=True):
            shards = [
                CatalogShard(
                    name, folder_state.shard(name), folder_state.receipt_summaries[name].counts.written
                )
                for name in names
            ]
            if isinstance(where, str):
                chooser = StoredSampleFilter(folder_state, where)
                choosers.append((chooser, names))
                shards = self._filter(folder_state, shards, chooser)
            elif where is not None:
                shards = self._filter(folder_state, shards, where)
            chosen.append(shards)
        if choosers:
            require_fields(choosers)
        for folder_state, shards in zip(folder_states, chosen, strict=True):
            if not shards:
                raise UsageError(f"`where` keeps no sample of {folder_state.url}")
        return chosen

    def _filter(
        self, folder_state: FolderState, shards: list[CatalogShard], where: Predicate | StoredSampleFilter
    ) -> list[CatalogShard]:
        """Done before any epoch, as ranks can agree on their batch counts only if they know what is left."""
        kept = []
        chooser = where if isinstance(where, StoredSampleFilter) else None
        indexes = folder_state.indexes([shard.name for shard in shards], IndexRow)
        with closing(OpenShards(self.transfer)) as files:
            for number, shard in enumerate(shards):
                if not chooser or chooser.reads_samples:
                    files.keep(each.file for each in shards[number : number + _FETCHED_AHEAD])
                samples = map(partial(files.sample, shard.file), range(shard.count))
                if chooser:
                    passed = chooser.passing(*next(indexes), samples)
                else:
                    passed = [_passes(where, sample, shard.file.url) for sample in samples]
                if any(passed):
                    kept.append(replace(shard, count=sum(passed), kept=np.packbits(passed).tobytes()))
        return kept


def _shards_of(folder_state: FolderState, split: str | None) -> list[str]:
    names, missing = folder_state.choose(split)
    if missing:
        left = f"{count(len(missing), 'unfinished shard')}, such as {min(missing)}"
        warnings.warn(f"{folder_state.url} is read without {left}: see `wdsproc status`", stacklevel=4)
    return names


def _passes(where: Any, sample: StoredSample, url: str) -> bool:
    metadata = sample.metadata()
    try:
        return bool(where(metadata))
    except Exception as error:
        raise UsageError(f"`where` raised {error!r} for {sample.key} in {url}") from error


def _deciding(recipe: Recipe, streams: Sequence[str] | None) -> dict[str, Any]:
    """The part of a recipe that gives tokens their meaning. Filters and source fields may differ."""
    wanted = recipe.streams if streams is None else [fields.extension(name) for name in streams]
    return {
        "streams": {name: facts for name, facts in recipe.streams.items() if name in wanted},
        "clip": recipe.clip,
    }


def _require_match(first: Any, other: Any, first_url: str, folder_state: FolderState) -> None:
    if found := differences(first, other, (f"in {first_url}", f"in {folder_state.url}")):
        raise UsageError(f"folders can be mixed only if their recipes match: {'; '.join(found[:4])}")
