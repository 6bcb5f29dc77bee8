"""Deciding which side table (`--metadata`) belongs to which shard.

Three things can tell: the order in which the two lists were typed, the names of the files, and the tables
with which the folder's finished shards were made. A wrong pairing would give samples the wrong text, so the
job is refused where these disagree and nothing shows which is right.
"""

import os
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.side_tables.rows import read_side_rows
from wdsproc.folder.guard import CONSENTING_REDO_VALUES
from wdsproc.folder.source_changes import hash_source
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.table_labels import FileLabels
from wdsproc.storage.lists import Shards, expand_shards, natural_sort_key
from wdsproc.storage.registry import can_reread, is_local
from wdsproc.storage.sources import Source, Transfer, redact


class TableFile(Struct, frozen=True):
    """A side table's address, and a `version` that changes with its content, if that can be known."""

    url: str
    version: str | None


TablePairs = dict[str, TableFile]
"""Each shard's table, by the shard's address."""


class TablePairing(NamedTuple):
    """The table of each shard, and whether one table serves them all."""

    tables: TablePairs
    is_shared: bool = False


def pair_tables(
    sources: Sequence[Source],
    shards: Shards,
    tables: Shards | None,
    folder_state: FolderState,
    settings: RunSettings,
) -> TablePairing:
    """Pair the `sources`, which the user gave as `shards`, with the `tables`.

    The two lists are paired in the order in which they were typed. Raises UsageError if the names, or the
    shards that the folder holds, speak for another pairing.
    """
    if tables is None:
        return TablePairing({})
    shard_urls = [source.url for source in sources]
    listed = expand_shards(tables, settings.transfer, earlier=shard_urls, tables=True)
    if len(listed) not in (1, len(shard_urls)):
        raise UsageError(
            f"--metadata names {len(listed)} tables, such as {listed[0].shown}, "
            f"for {count(len(shard_urls), 'shard')}: give one for all shards, or one for each"
        )
    table_files = [_describe_table(table, settings.transfer) for table in listed]
    if len(table_files) == 1:
        return TablePairing(dict.fromkeys(shard_urls, table_files[0]), is_shared=True)

    as_typed = dict(zip(shard_urls, table_files, strict=True))
    by_name, contradiction = _pair_by_name(as_typed)
    if not contradiction:
        return TablePairing(by_name or _choose_typed_or_sorted(as_typed, sources, folder_state, settings))

    # The names contradict the typed order. Another pairing holds if nobody has chosen that order, or if the
    # folder was made with the other pairing.
    table_urls = [table.url for table in table_files]
    has_no_order = _is_one_listing(shards, shard_urls) or _is_one_listing(tables, table_urls)
    if by_name:
        if has_no_order or _select_made_with(by_name, sources, folder_state):
            return TablePairing(by_name)
    else:
        as_sorted = _pair_sorted(as_typed)
        if _select_made_with(as_sorted, sources, folder_state):
            return TablePairing(as_sorted)
    raise UsageError(
        f"--metadata is paired with the shards in the order given, but {contradiction}: "
        "give both lists in the same order, or name each table like its shard"
    )


def find_corpus_table(tables: Shards, transfer: Transfer) -> TableFile:
    """Return the table for a corpus, all of whose shards share one."""
    listed = expand_shards(tables, transfer, tables=True)
    if len(listed) > 1:
        raise UsageError(f"--metadata names {len(listed)} tables, but a corpus takes just one")
    return _describe_table(listed[0], transfer)


def _describe_table(table: Source, transfer: Transfer) -> TableFile:
    """Give a local file its hash as its version: a copy has another stamp, and must not redo every shard."""
    if is_local(table.url) and table.size:
        return TableFile(url=table.url, version=hash_source(table, transfer))
    return TableFile(url=table.url, version=table.stamp)


def _is_one_listing(given: Shards, urls: list[str]) -> bool:
    """Tell whether these files came from one folder or pattern, so that nobody has typed their order."""
    is_one = isinstance(given, (str, os.PathLike)) or (isinstance(given, Sequence) and len(given) == 1)
    return is_one and urls == sorted(urls, key=natural_sort_key)


def _pair_by_name(as_typed: TablePairs) -> tuple[TablePairs | None, str | None]:
    """Return the pairing that the names give, if any, and how the names contradict the typed one, if so."""
    tables = list(as_typed.values())
    labels = FileLabels(list(as_typed), [table.url for table in tables])
    positions = labels.match()
    by_name = None
    if positions is not None:
        by_name = {url: tables[position] for url, position in zip(as_typed, positions, strict=True)}
    return by_name, labels.find_contradiction()


def _pair_sorted(as_typed: TablePairs) -> TablePairs:
    """Pair both lists in natural order, which is how release 0.2.0 made its folders."""
    shard_urls = sorted(as_typed, key=natural_sort_key)
    tables = sorted(as_typed.values(), key=lambda table: natural_sort_key(table.url))
    return dict(zip(shard_urls, tables, strict=True))


def _select_made_with(
    pairs: TablePairs, sources: Sequence[Source], folder_state: FolderState
) -> list[Source]:
    """Select the sources whose finished shards were made with the table that `pairs` gives them."""
    selected = []
    for source in sources:
        receipt = folder_state.finished.get(source.name)
        if receipt is not None and receipt.source_table_version == pairs[source.url].version:
            selected.append(source)
    return selected


def _choose_typed_or_sorted(
    as_typed: TablePairs, sources: Sequence[Source], folder_state: FolderState, settings: RunSettings
) -> TablePairs:
    """Return the typed pairing, unless the folder was rightly made with both lists sorted.

    The sorted pairing surely is right if the typed table does not even name a finished shard's samples.
    If both tables name them, only the user knows which is right.
    """
    as_sorted = _pair_sorted(as_typed)
    differing = [
        source for source in sources if as_typed[source.url].version != as_sorted[source.url].version
    ]
    disputed = _select_made_with(as_sorted, differing, folder_state)
    if not disputed:
        return as_typed
    shard = disputed[0]
    typed_table = as_typed[shard.url].url
    if not _has_row_for_shard(typed_table, shard.name, folder_state, settings.transfer):
        return as_sorted
    if settings.redo in CONSENTING_REDO_VALUES:
        return as_typed
    raise UsageError(
        f"{shard.name}.tar was made with {redact(as_sorted[shard.url].url)}, but the order given pairs it "
        f"with {redact(typed_table)}: type the lists as they were paired, or pass --redo changed to pair "
        "them anew"
    )


def _has_row_for_shard(table_url: str, shard: str, folder_state: FolderState, transfer: Transfer) -> bool:
    """Tell whether a table has a row for any sample of a finished shard. In doubt, say that it has."""
    if not can_reread(Source(table_url)):
        return True
    index = dict(folder_state.read_indexes([shard], IndexRow))[shard]
    keys = {line.key for line in index} | {line.piece.key for line in index if line.piece}
    stems = {bare_name(key) for key in keys}
    try:
        return any(bare_name(row.audio) in stems for row in read_side_rows(table_url, None, transfer))
    except UsageError:  # The table needs --encoding, or the job will say what else is wrong with it.
        return True


def bare_name(name: str) -> str:
    """Return a key or a file name without its folders, and without all that follows its first dot."""
    return posixpath.basename(name).partition(".")[0]
