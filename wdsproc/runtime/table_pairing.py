"""Which table of `--metadata` belongs to which shard."""

import os
import posixpath
import re
from collections.abc import Sequence

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.side_rows import side_rows
from wdsproc.folder.changes import content_hash
from wdsproc.folder.guard import CONSENT
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.runtime.settings import RunSettings
from wdsproc.storage.lists import Shards, expand, natural_order
from wdsproc.storage.registry import absolute, can_reread, is_local
from wdsproc.storage.sources import TABLE_SUFFIX, TAR_SUFFIX, Source, Transfer, redact

TablePairs = dict[str, tuple[str, str | None]]
"""By a shard's address, the address and the version of its table."""
_Label = tuple[str, ...]


def pair_tables(
    sources: Sequence[Source],
    shards: Shards,
    tables: Shards | None,
    folder_state: FolderState,
    settings: RunSettings,
) -> tuple[TablePairs, bool]:
    """Pair the `sources`, which were given as `shards`, with their tables. Also tell whether one serves all.

    The two lists are paired in the order in which they were typed. Raises UsageError if the names, or the
    shards that the folder holds, speak for another pairing.
    """
    if tables is None:
        return {}, False
    urls = [source.url for source in sources]
    found = expand(tables, settings.transfer, earlier=urls, tables=True)
    if len(found) not in (1, len(urls)):
        raise UsageError(
            f"--metadata names {len(found)} tables, such as {found[0].shown}, "
            f"for {count(len(urls), 'shard')}: give one for all shards, or one for each"
        )
    versioned = [(table.url, _version(table, settings.transfer)) for table in found]
    if len(found) == 1:
        return dict.fromkeys(urls, versioned[0]), True
    typed = dict(zip(urls, versioned, strict=True))
    names = _Names(typed)
    by_name = names.pairs()
    contradiction = names.contradiction()
    if not contradiction:
        return by_name or _keep_stored_order(typed, sources, folder_state, settings), False
    has_no_order = _is_listing(shards, urls) or _is_listing(tables, [table.url for table in found])
    if by_name and (has_no_order or _made_with(by_name, sources, folder_state)):
        return by_name, False
    if not by_name and _made_with(_sorted_pairs(typed), sources, folder_state):
        return _sorted_pairs(typed), False
    raise UsageError(
        f"--metadata is paired with the shards in the order given, but {contradiction}: "
        "give both lists in the same order, or name each table like its shard"
    )


def one_table(tables: Shards, transfer: Transfer) -> tuple[str, str | None]:
    """Return the address and the version of the table for a corpus, all of whose shards share one."""
    found = expand(tables, transfer, tables=True)
    if len(found) > 1:
        raise UsageError(f"--metadata names {len(found)} tables, but a corpus takes just one")
    return found[0].url, _version(found[0], transfer)


def _version(table: Source, transfer: Transfer) -> str | None:
    """Go by the content of a local file, since a copy has another stamp and must not redo every shard."""
    return content_hash(table, transfer) if is_local(table.url) and table.size else table.stamp


def _is_listing(given: Shards, urls: list[str]) -> bool:
    """Tell whether these files came from one folder or pattern, so that nobody has typed their order."""
    is_one = isinstance(given, (str, os.PathLike)) or (isinstance(given, Sequence) and len(given) == 1)
    return is_one and urls == sorted(urls, key=natural_order)


class _Names:
    """What the names say of a pairing. A file's label is what tells its name from the others of its list.

    So `audio_07.tar` and `manifest_7.json` both have the label `("7",)`.
    """

    def __init__(self, typed: TablePairs) -> None:
        self._shards = list(typed)
        self._tables = list(typed.values())
        shard_words = _differing_words(self._shards)
        table_words = _differing_words([url for url, _ in self._tables])
        common = set().union(*shard_words) & set().union(*table_words)
        self._shard_labels = [_label(words, common) for words in shard_words]
        self._table_labels = [_label(words, common) for words in table_words]

    def pairs(self) -> TablePairs | None:
        """Return the pairing by name, if each shard has the label of just one table."""
        tables = dict(zip(self._table_labels, self._tables, strict=True))
        if len(tables) < len(self._tables) or tables.keys() != set(self._shard_labels):
            return None
        return {shard: tables[label] for shard, label in zip(self._shards, self._shard_labels, strict=True)}

    def contradiction(self) -> str | None:
        """Describe the first table that is named like another shard than the one it is paired with."""
        namesakes = dict(zip(self._shard_labels, self._shards, strict=True))
        for number, label in enumerate(self._table_labels):
            if label and label != self._shard_labels[number] and label in namesakes:
                table = redact(self._tables[number][0])
                shard = redact(self._shards[number])
                return f"{table} would go to {shard}, and is named like {redact(namesakes[label])}"
        return None


def _differing_words(urls: list[str]) -> list[list[str]]:
    """Split each address into words and numbers, and drop those with which all of them begin or end."""
    lists = []
    for url in urls:
        stem = TABLE_SUFFIX.sub("", TAR_SUFFIX.sub("", redact(absolute(url))))
        words = re.findall(r"[0-9]+|[^\W\d_]+", stem.lower())
        lists.append([word.lstrip("0") or "0" for word in words])
    start = len(os.path.commonprefix(lists))
    lists = [words[start:] for words in lists]
    end = len(os.path.commonprefix([words[::-1] for words in lists]))
    return [words[: len(words) - end] for words in lists]


def _label(words: list[str], common: set[str]) -> _Label:
    return tuple(word for word in words if word.isdigit() or word in common)


def _moved(sources: Sequence[Source], one: TablePairs, other: TablePairs) -> list[Source]:
    """Select the shards whose tables differ in content between two pairings."""
    return [source for source in sources if one[source.url][1] != other[source.url][1]]


def _made_with(pairs: TablePairs, sources: Sequence[Source], folder_state: FolderState) -> list[Source]:
    """Select the finished shards that were made with the table that `pairs` gives them."""
    finished = [source for source in sources if source.name in folder_state.finished]
    versions = {source.url: folder_state.finished[source.name].source_table_version for source in finished}
    return [source for source in finished if versions[source.url] == pairs[source.url][1]]


def _sorted_pairs(typed: TablePairs) -> TablePairs:
    """Pair both lists in natural order, which is how release 0.2.0 made its folders."""
    tables = sorted(typed.values(), key=lambda table: natural_order(table[0]))
    return dict(zip(sorted(typed, key=natural_order), tables, strict=True))


def _keep_stored_order(
    typed: TablePairs, sources: Sequence[Source], folder_state: FolderState, settings: RunSettings
) -> TablePairs:
    """Return the typed pairing, unless the folder was rightly made with both lists sorted.

    It surely was if the typed table does not even name a finished shard's samples. If both tables do, only
    the user knows which is right.
    """
    in_order = _sorted_pairs(typed)
    disputed = _made_with(in_order, _moved(sources, typed, in_order), folder_state)
    if not disputed:
        return typed
    shard = disputed[0]
    typed_table = typed[shard.url][0]
    if not _names_samples(typed_table, shard.name, folder_state, settings.transfer):
        return in_order
    if settings.redo in CONSENT:
        return typed
    raise UsageError(
        f"{shard.name}.tar was made with {redact(in_order[shard.url][0])}, but the order given pairs it with "
        f"{redact(typed_table)}: type the lists as they were paired, or pass --redo changed to pair them anew"
    )


def _names_samples(table: str, shard: str, folder_state: FolderState, transfer: Transfer) -> bool:
    """Tell whether a table has a row for any sample of a finished shard. In doubt, say that it has."""
    if not can_reread(Source(table)):
        return True
    ((_, index),) = folder_state.indexes([shard], IndexRow)
    keys = {line.key for line in index} | {line.piece.key for line in index if line.piece}
    stems = set(map(_stem, keys))
    try:
        return any(_stem(row.audio) in stems for row in side_rows(table, None, transfer))
    except UsageError:  # it needs --encoding, or the job will say what else is wrong with it
        return True


def _stem(name: str) -> str:
    return posixpath.basename(name).partition(".")[0]
