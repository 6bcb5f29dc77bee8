"""List the shards and samples that a reader reads.

Receipts tell all that a plan needs. Indexes or tars are read only to choose samples, for a template, or for
batches that go by length.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import TRAIN, is_train
from wdsproc.folder.bundles import make_bundles
from wdsproc.folder.index_lengths import read_lengths
from wdsproc.folder.mixing import FolderStreams, keep_codebooks, require_agreement, require_codebooks
from wdsproc.folder.output import open_folder
from wdsproc.folder.overlays.laying import lay_tables_over
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.folder.streams import Stream
from wdsproc.samples.captions import CLIP_FIELD
from wdsproc.sequences.grouping.planner import PassagePlanner
from wdsproc.sequences.outcomes import ShardOutcomes
from wdsproc.storage.registry import make_absolute
from wdsproc.storage.scratch import delete_abandoned_files, get_temporary_folder
from wdsproc.storage.sources import Transfer, make_output_transfer
from wdsproc.training.catalog_shard import CatalogShard
from wdsproc.training.choosing import ChoiceSettings, Chooser
from wdsproc.training.id_rows import IdRows, RowRequest, report_left_out
from wdsproc.training.lengths import Lengths
from wdsproc.training.passage_file import open_passages
from wdsproc.training.samples import narrow_to_wanted_codebooks
from wdsproc.training.settings import SampleSettings


class Catalog:
    """All that a reader knows of its folders before the first epoch. Every rank makes the same catalog.

    Attributes:
        recipes: The recipe of each folder.
        shards: The shards of all folders, one folder after another.
        folders: For each folder, the indexes in `shards` of its shards.
        streams: The streams that are read.
        unread_fields: The fields of the other streams.
        has_clip: Whether all folders have CLIP ids. If only some do, none are read.
        lengths: The frames of each sample if batches go by length, or its number of ids with a template.
        id_rows: What makes the rows, if there is a template.
        warnings: What the user should be told.
    """

    def __init__(
        self,
        urls: Sequence[str],
        *,
        tables: Sequence[str],
        choice: ChoiceSettings,
        content: SampleSettings,
        needs_frames: bool,
        transfer: Transfer,
        row_request: RowRequest | None,
    ) -> None:
        delete_abandoned_files(get_temporary_folder())
        self.transfer = make_output_transfer(transfer)
        self.lengths = Lengths()
        self.shards: list[CatalogShard] = []
        self.folders: list[list[int]] = []
        self.unread_fields: set[str] = set()
        self.id_rows: IdRows | None = None

        overlaid = lay_tables_over([open_folder(url, transfer) for url in urls], tables, transfer)
        folder_states = overlaid.folder_states
        self.warnings = list(overlaid.notes)
        self._urls = [make_absolute(folder_state.url) for folder_state in folder_states]
        self.recipes = [folder_state.recipe for folder_state in folder_states]
        self.has_clip = all(recipe.clip for recipe in self.recipes)
        if not self.has_clip and any(recipe.clip for recipe in self.recipes):
            self.unread_fields.add(CLIP_FIELD)

        folders = [self._open_streams(state, choice.stored_split, content.streams) for state in folder_states]
        self.streams = self._agree_on_streams(folders, content, row_request)

        names_by_folder = [folder.names for folder in folders]
        chooser = Chooser(folder_states, names_by_folder, choice, self.id_rows, self.transfer)
        for number, folder in enumerate(folders):
            shards = _list_whole_shards(folder)
            if chooser.has_work:
                shards = self._choose_samples(shards, folder, number, chooser, choice)
            if needs_frames and not self.id_rows:
                shards = self._record_frames(folder.folder_state, shards)
            first_index = len(self.shards)
            self.folders.append(list(range(first_index, first_index + len(shards))))
            self.shards += shards
        if chooser.has_work:
            chooser.check()
        if not self.shards:
            raise UsageError(f"no sample of the split {choice.split!r} is left. {'. '.join(self.warnings)}")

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
                # Newer text changes the lengths of rows, and so their order. It changes no other order.
                content = shard.file.content_digest if self.id_rows else shard.file.sha256
                digest.update(content.encode() + (shard.kept_bits or b""))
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

    # Streams

    def _open_streams(
        self, folder_state: FolderState, split: str | None, stream_names: Sequence[str] | None
    ) -> FolderStreams:
        """Return a folder's finished shards of the split, and their streams of these names or else all."""
        names, missing = folder_state.choose_shards(split)
        if missing:
            unfinished = f"{count(len(missing), 'unfinished shard')}, such as {min(missing)}"
            self.warnings.append(f"{folder_state.url} is read without {unfinished}: see `wdsproc status`")

        available = folder_state.find_streams(names)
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
        return FolderStreams(folder_state, names, sorted(chosen, key=lambda stream: stream.field))

    def _agree_on_streams(
        self, folders: list[FolderStreams], content: SampleSettings, row_request: RowRequest | None
    ) -> list[Stream]:
        """Return the streams to read, which must mean the same in all folders. This fits any template."""
        streams = list(folders[0].streams)
        if row_request is None:
            require_agreement(folders, [narrow_to_wanted_codebooks(stream, content) for stream in streams])
            return streams
        if content.codebooks is not None:
            streams = keep_codebooks(streams, content.codebooks)
        self.id_rows = IdRows(
            row_request, streams, folders[0].folder_state, lengths=self.lengths, warn=self.warnings.append
        )
        streams = self.id_rows.maker.streams
        if content.codebooks is not None:
            require_codebooks(streams, content.codebooks)
        require_agreement(folders, streams)
        return streams

    # Samples

    def _choose_samples(
        self,
        whole_shards: list[CatalogShard],
        folder: FolderStreams,
        folder_number: int,
        chooser: Chooser,
        choice: ChoiceSettings,
    ) -> list[CatalogShard]:
        """Return those of a folder's shards that have samples to read, or with `pack` bundles of them."""
        id_rows = self.id_rows
        shards = {}
        bulks = {}
        left_out: Counter[str] = Counter()
        for shard, outcomes, found in self._find_outcomes(whole_shards, folder, folder_number, chooser):
            outcomes = np.where(found.is_held == choice.wants_held_out, outcomes, 0)
            bulks[shard.name] = found.count_bulk(outcomes != 0)
            is_read = outcomes > 0
            if id_rows:
                left_out += id_rows.note_left_out(shard.file, outcomes)
                shard = replace(shard, lengths_start=len(self.lengths))
                self.lengths.append(outcomes[is_read])
            if is_read.any():
                kept_bits = np.packbits(is_read).tobytes()
                shards[shard.name] = replace(shard, count=int(is_read.sum()), kept_bits=kept_bits)
        # A small held-out split may well have no row in one folder of several.
        may_be_empty = len(self.recipes) > 1 and not is_train(choice.split or TRAIN)
        url = folder.folder_state.url
        report_left_out(url, left_out, is_fatal=not (shards or may_be_empty), warn=self.warnings.append)
        if not (id_rows and id_rows.pack):
            return list(shards.values())

        # Bundles are cut before any sample is left out, as an export's parts are, so both pack alike.
        bundles = []
        for names in make_bundles(folder.folder_state, bulks):
            bundles.append([shards[name] for name in names if name in shards])
        return list(id_rows.pack_bundles([bundle for bundle in bundles if bundle]))

    def _find_outcomes(
        self, shards: list[CatalogShard], folder: FolderStreams, folder_number: int, chooser: Chooser
    ) -> Iterable[tuple[CatalogShard, np.ndarray, ShardOutcomes]]:
        """Yield each shard with the outcome of each of its stored samples, and the record that led to it."""
        id_rows = self.id_rows
        surveys = chooser.read_and_count(folder_number)
        if id_rows is None or id_rows.grouping is None:
            for shard, survey in zip(shards, surveys, strict=True):
                outcomes = survey.find_lone_outcomes(id_rows.limits) if id_rows else survey.outcomes
                yield shard, outcomes, survey
            return

        for _ in surveys:  # All ranks share the surveys. Only one process for each cache then groups them.
            pass
        planner = PassagePlanner(
            folder.folder_state,
            names=folder.names,
            grouping=id_rows.grouping,
            limits=id_rows.limits,
            stream_fields=self.fields,
        )
        key = chooser.describe(folder_number) + ascii(id_rows.limits).encode()
        stored = open_passages(
            key, len(shards), plan=lambda: planner.plan(chooser.read_surveys(folder_number))
        )
        for shard, stored_passages in zip(shards, stored, strict=True):
            passages = stored_passages.read()
            yield replace(shard, passages=stored_passages), passages.outcomes, passages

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
        for name, frames in read_lengths(folder_state, shards_by_name, self.fields):
            shard = shards_by_name[name]
            measured_shards.append(replace(shard, lengths_start=len(self.lengths)))
            self.lengths.append(frames[shard.sample_numbers()])
        return measured_shards


def _list_whole_shards(folder: FolderStreams) -> list[CatalogShard]:
    files = map(folder.folder_state.shard, folder.names)
    return [CatalogShard(name, file, file.count) for name, file in zip(folder.names, files, strict=True)]
