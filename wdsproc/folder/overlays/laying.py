"""Resolving tables into the corrections of each shard, and keeping the result in the user's cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import msgspec
import xxhash

from wdsproc.core.errors import UsageError
from wdsproc.corpus.side_tables.late_rows import TableFile, fetch_tables
from wdsproc.folder.overlays.corrections import ShardCorrections
from wdsproc.folder.overlays.placing import Placer
from wdsproc.folder.overlays.sample_names import SampleNames
from wdsproc.folder.records import dump_record, parse_record
from wdsproc.folder.state import FolderState
from wdsproc.storage.cached_files import open_cached_file
from wdsproc.storage.lists import Shards
from wdsproc.storage.registry import make_absolute
from wdsproc.storage.scratch import get_temporary_folder, translate_disk_errors
from wdsproc.storage.shared_file import SharedFile
from wdsproc.storage.sources import Transfer

_SIZE_BYTES = 8


@dataclass(frozen=True)
class Overlaid:
    """Folders with tables laid over them.

    Attributes:
        folder_states: The folders, in the order given. The samples that they read are amended.
        notes: What the user should know, such as that some rows fit no sample.
    """

    folder_states: list[FolderState]
    notes: list[str]


class _ShardPlace(msgspec.Struct, array_like=True):
    """Where one shard's corrections lie in the resolved file. `folder` is the folder's position."""

    folder: int
    name: str
    offset: int
    size: int
    digest: str


class _Contents(msgspec.Struct):
    """The end of a resolved file. The shards' corrections come before it, and its own size comes after it."""

    shards: list[_ShardPlace]
    notes: list[str]


def lay_tables_over(folder_states: Sequence[FolderState], tables: Shards, transfer: Transfer) -> Overlaid:
    """Return the folders with the rows of the tables applied to their samples.

    Every table applies to all folders, and a later table wins over an earlier one. Raise UsageError if a row
    is bad, if it is in doubt which sound a row is about, or if no row of some table fits a sample.
    """
    if not tables:
        return Overlaid(folder_states=list(folder_states), notes=[])
    with translate_disk_errors(str(get_temporary_folder())), fetch_tables(tables, transfer) as table_files:
        key = _make_key(folder_states, table_files)
        resolved = open_cached_file(key, lambda file: _resolve(folder_states, table_files, file))
    contents = _read_contents(resolved)

    corrections_by_folder: list[dict[str, ShardCorrections]] = [{} for _ in folder_states]
    for place in contents.shards:
        recipe = folder_states[place.folder].recipe
        corrections_by_folder[place.folder][place.name] = ShardCorrections(
            digest=place.digest,
            caption_fields=tuple(recipe.caption_fields),
            file=resolved,
            offset=place.offset,
            size=place.size,
        )
    shown_tables = tuple(table.shown for table in table_files)
    amended_states = []
    for folder_state, corrections in zip(folder_states, corrections_by_folder, strict=True):
        amended_states.append(replace(folder_state, corrections=corrections, tables=shown_tables))
    return Overlaid(folder_states=amended_states, notes=contents.notes)


def _make_key(folder_states: Sequence[FolderState], tables: Sequence[TableFile]) -> bytes:
    """Return a key that changes with anything that decides the corrections or the notes."""
    digest = xxhash.xxh3_128()
    for table in tables:
        digest.update(ascii((table.shown, table.content_hash, table.entry)).encode())
    for folder_state in folder_states:
        digest.update(ascii((make_absolute(folder_state.url), folder_state.recipe.fields)).encode())
        for name, receipt in folder_state.finished.items():
            split = folder_state.split_of(name)
            digest.update(ascii((name, split, receipt.sha256, receipt.index_xxh3)).encode())
    return b"tables " + digest.digest()


def _resolve(folder_states: Sequence[FolderState], tables: Sequence[TableFile], file: BinaryIO) -> None:
    """Give each row to its samples, and write the corrections of one shard after another."""
    with SampleNames(folder_states) as names:
        placer = Placer(names)
        for table in tables:
            placer.place_table(table)
            table.require_unchanged()
    if not placer.row_count:
        raise UsageError(f"{', '.join(table.shown for table in tables)}: there are no rows in --metadata")

    places = []
    for shard, corrections in placer.make_corrections():
        place = _ShardPlace(
            folder=shard.folder,
            name=shard.name,
            offset=file.tell(),
            size=len(corrections),
            digest=xxhash.xxh3_128_hexdigest(corrections),
        )
        places.append(place)
        file.write(corrections)
    contents = dump_record(_Contents(shards=places, notes=placer.list_notes()), indent=None)
    file.write(contents + len(contents).to_bytes(_SIZE_BYTES, "little"))


def _read_contents(resolved: SharedFile) -> _Contents:
    end = resolved.size - _SIZE_BYTES
    size = int.from_bytes(resolved.read(end, _SIZE_BYTES), "little")
    return parse_record(resolved.read(end - size, size), _Contents)
