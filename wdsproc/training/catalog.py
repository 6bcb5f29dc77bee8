"""List the shards and samples that a reader reads.

Receipts tell all that a plan needs. Indexes or tars are read only for a condition, a template, or batches
that go by length.
"""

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
from wdsproc.folder.filtering import StoredSampleFilter, require_fields
from wdsproc.folder.output import open_folder
from wdsproc.folder.recipe import Recipe, list_differences
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.storage.registry import make_absolute
from wdsproc.storage.scratch import delete_abandoned_files, get_temporary_folder
from wdsproc.storage.sources import Transfer, make_output_transfer
from wdsproc.training.catalog_shard import CatalogShard
from wdsproc.training.files import OpenShards
from wdsproc.training.id_rows import IdRows, RowRequest
from wdsproc.training.lengths import Lengths

Predicate = Callable[[Any], object]
"""Takes a sample's JSON, and returns a true value if the sample is to be read."""
_SHARDS_FETCHED_AHEAD = 4
_MAX_NAMED_DIFFERENCES = 4
_STACKLEVEL_OF_USER = 5  # A warning of `_list_shard_names` points at the line that has called `load`.


class Catalog:
    """All that a reader knows of its folders before the first epoch. Every rank makes the same catalog.

    Attributes:
        recipes: The recipe of each folder.
        shards: The shards of all folders, one folder after another.
        folders: For each folder, the indexes in `shards` of its shards.
        streams: The streams that are read.
        unread_fields: The fields of the other streams.
        lengths: The frames of each sample if batches go by length, or its number of ids with a template.
        id_rows: What makes the rows, if there is a template.
    """

    def __init__(
        self,
        urls: Sequence[str],
        *,
        split: str | None,
        stream_names: Sequence[str] | None,
        where: Predicate | str | None,
        needs_frames: bool,
        transfer: Transfer,
        row_request: RowRequest | None,
    ) -> None:
        delete_abandoned_files(get_temporary_folder())
        self.transfer = make_output_transfer(transfer)
        self.lengths = Lengths()
        self.shards: list[CatalogShard] = []
        self.folders: list[list[int]] = []
        self.streams: list[Stream] = []
        self.unread_fields: set[str] = set()
        self.id_rows: IdRows | None = None

        folder_states = [open_folder(url, transfer) for url in urls]
        self._urls = [make_absolute(folder_state.url) for folder_state in folder_states]
        self.recipes = [folder_state.recipe for folder_state in folder_states]
        first_meaning = _describe_meaning(self.recipes[0], stream_names)
        for folder_state in folder_states:
            meaning = _describe_meaning(folder_state.recipe, stream_names)
            _require_match(first_meaning, meaning, urls[0], folder_state.url)

        names_by_folder = self._choose_shards_and_streams(folder_states, split, stream_names, urls[0])
        shards_by_folder = self._choose_samples(folder_states, names_by_folder, where)
        if row_request:
            self.id_rows = IdRows(row_request, self.streams, first_folder=folder_states[0])
            self.streams = self.id_rows.maker.streams

        for folder_state, shards in zip(folder_states, shards_by_folder, strict=True):
            if self.id_rows:
                shards = self.id_rows.list_shards(folder_state, shards, self.lengths)
            elif needs_frames:
                shards = self._record_frames(folder_state, shards)
            first_index = len(self.shards)
            self.folders.append(list(range(first_index, first_index + len(shards))))
            self.shards += shards

    @property
    def fields(self) -> list[str]:
        """The fields of the streams that are read."""
        return [stream.field for stream in self.streams]

    @cached_property
    def digest(self) -> str:
        """A hash of all that is read. A saved position is valid only for the same digest."""
        rows_digest = self.id_rows.digest if self.id_rows else ""
        digest = hashlib.sha256((ascii(self.fields) + rows_digest).encode())
        for entry in self.shards:
            for shard in entry.plain_shards:
                digest.update(shard.file.sha256.encode() + (shard.kept_bits or b""))
        return digest.hexdigest()[:16]

    def count_samples(self, folder: int) -> int:
        return sum(self.shards[index].count for index in self.folders[folder])

    def read_lengths(self, shard: CatalogShard) -> np.ndarray:
        """Return the length of each sample that is read from the shard, as int32 `[count]`."""
        return self.lengths.read(shard.lengths_start, shard.count)

    def read_indexes(self) -> Iterator[tuple[str, list[IndexRow]]]:
        """Yield the SHA-256 of each shard, and the rows of its index for the samples that are read."""
        for url, indexes in zip(self._urls, self.folders, strict=True):
            shards = {shard.name: shard for index in indexes for shard in self.shards[index].plain_shards}
            for name, rows in open_folder(url, self.transfer).read_indexes(shards, IndexRow):
                shard = shards[name]
                yield shard.file.sha256, [rows[number] for number in shard.sample_numbers()]

    def _choose_shards_and_streams(
        self,
        folder_states: list[FolderState],
        split: str | None,
        stream_names: Sequence[str] | None,
        first_url: str,
    ) -> list[list[str]]:
        """Return the names of each folder's shards. Set `streams`, whose axes must agree in all folders."""
        names_by_folder = []
        axes_by_folder = []
        for folder_state in folder_states:
            shard_names = _list_shard_names(folder_state, split)
            names_by_folder.append(shard_names)
            self.streams = self._choose_streams(folder_state, shard_names, stream_names)
            axes = _describe_axes(folder_state, shard_names, self.streams)
            axes_by_folder.append(axes)
            _require_match(axes_by_folder[0], axes, first_url, folder_state.url)
        return names_by_folder

    def _choose_streams(
        self, folder_state: FolderState, shard_names: Sequence[str], stream_names: Sequence[str] | None
    ) -> list[Stream]:
        """Return a folder's streams of these names, or all of them, and add the others to `unread_fields`."""
        available = folder_state.find_streams(shard_names)
        for name in stream_names or ():
            if not any(stream.is_named([name]) for stream in available):
                known = ", ".join(stream.field.removesuffix(".npy") for stream in available)
                raise UsageError(f"{folder_state.url} has no stream {name!r}, only {known}")
        chosen = []
        for stream in available:
            if stream.is_named(stream_names):
                chosen.append(stream)
            else:
                self.unread_fields.add(stream.field)
        return sorted(chosen, key=lambda stream: stream.field)

    def _choose_samples(
        self,
        folder_states: list[FolderState],
        names_by_folder: list[list[str]],
        where: Predicate | str | None,
    ) -> list[list[CatalogShard]]:
        """List each folder's shards, with just the samples that meet the condition.

        This is done before any epoch, as ranks can agree on batch counts only if they know what is left.
        """
        shards_by_folder = []
        filters_with_names = []
        for folder_state, names in zip(folder_states, names_by_folder, strict=True):
            shards = []
            for name in names:
                samples = folder_state.receipt_summaries[name].counts.written
                shards.append(CatalogShard(name=name, file=folder_state.shard(name), count=samples))
            if isinstance(where, str):
                sample_filter = StoredSampleFilter(folder_state, where)
                filters_with_names.append((sample_filter, names))
                shards = self._apply_condition(folder_state, shards, sample_filter)
            elif where is not None:
                shards = self._apply_condition(folder_state, shards, where)
            shards_by_folder.append(shards)

        if filters_with_names:
            require_fields(filters_with_names)
        for folder_state, shards in zip(folder_states, shards_by_folder, strict=True):
            if not shards:
                raise UsageError(f"`where` keeps no sample of {folder_state.url}")
        return shards_by_folder

    def _apply_condition(
        self, folder_state: FolderState, shards: list[CatalogShard], condition: Predicate | StoredSampleFilter
    ) -> list[CatalogShard]:
        """Mark the samples that meet the condition in each shard, and drop the shards that have none."""
        reads_samples = not isinstance(condition, StoredSampleFilter) or condition.reads_samples
        indexes = folder_state.read_indexes([shard.name for shard in shards], IndexRow)
        kept_shards = []
        with closing(OpenShards(self.transfer)) as files:
            for number, shard in enumerate(shards):
                if reads_samples:
                    upcoming = shards[number : number + _SHARDS_FETCHED_AHEAD]
                    files.keep_open(upcoming_shard.file for upcoming_shard in upcoming)
                # Indexes and samples are both read lazily, so each kind of condition reads only what it uses.
                samples = map(partial(files.read_sample, shard.file), range(shard.count))
                if isinstance(condition, StoredSampleFilter):
                    name, rows = next(indexes)
                    passes = condition.evaluate_shard(name, rows, samples)
                else:
                    passes = [_call_predicate(condition, sample, shard.file.url) for sample in samples]
                if any(passes):
                    kept_bits = np.packbits(passes).tobytes()
                    kept_shards.append(replace(shard, count=passes.count(True), kept_bits=kept_bits))
        return kept_shards

    def _record_frames(self, folder_state: FolderState, shards: list[CatalogShard]) -> list[CatalogShard]:
        """Copy the samples' frames from the indexes to `lengths`, and tell each shard where its own begin."""
        shards_by_name = {shard.name: shard for shard in shards}
        miscounted_fields = folder_state.find_misjudged_fields(list(shards_by_name)).intersection(self.fields)
        if miscounted_fields:
            raise UsageError(
                f"the index of {folder_state.url} has not counted {min(miscounted_fields)} along time: "
                "use batch_size, or pack it again into a folder of its own"
            )
        measured_shards = []
        for name, frames in folder_state.read_lengths(shards_by_name, self.fields):
            shard = shards_by_name[name]
            measured_shards.append(replace(shard, lengths_start=len(self.lengths)))
            self.lengths.append(frames[shard.sample_numbers()])
        return measured_shards


def _list_shard_names(folder_state: FolderState, split: str | None) -> list[str]:
    """Return the finished shards of the split, and warn if others are not finished."""
    names, missing = folder_state.choose_shards(split)
    if missing:
        unfinished = f"{count(len(missing), 'unfinished shard')}, such as {min(missing)}"
        warnings.warn(
            f"{folder_state.url} is read without {unfinished}: see `wdsproc status`",
            stacklevel=_STACKLEVEL_OF_USER,
        )
    return names


def _call_predicate(predicate: Predicate, sample: StoredSample, url: str) -> bool:
    metadata = sample.metadata()
    try:
        return bool(predicate(metadata))
    except Exception as error:
        raise UsageError(f"`where` raised {error!r} for {sample.key} in {url}") from error


def _describe_meaning(recipe: Recipe, stream_names: Sequence[str] | None) -> dict[str, Any]:
    """Return the part of a recipe that gives tokens their meaning. Filters and source fields may differ."""
    streams = dict(recipe.streams)
    if stream_names is not None:
        wanted_kinds = {fields.extension(name) for name in stream_names}
        streams = {kind: facts for kind, facts in streams.items() if kind in wanted_kinds}
    return {"streams": streams, "clip": recipe.clip}


def _describe_axes(
    folder_state: FolderState, shard_names: Sequence[str], streams: Sequence[Stream]
) -> dict[str, str]:
    """Say for each stream how many axes it has and which is time. Packed codes have no recipe to say that."""
    field_types: dict[str, str] = {}
    for name in shard_names:
        field_types.update(folder_state.receipt_summaries[name].fields)
    descriptions = {}
    for stream in streams:
        ndim = field_types[stream.field].count("[]")  # A receipt's type has a pair of brackets for each axis.
        descriptions[stream.field] = f"{ndim}-dimensional, time on axis {stream.frame_axis}"
    return descriptions


def _require_match(first: dict[str, Any], other: dict[str, Any], first_url: str, other_url: str) -> None:
    mismatches = list_differences(first, other, (f"in {first_url}", f"in {other_url}"))
    if mismatches:
        named = "; ".join(mismatches[:_MAX_NAMED_DIFFERENCES])
        raise UsageError(f"folders can be mixed only if their recipes match: {named}")
