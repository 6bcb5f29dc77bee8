"""Whether the sources of finished shards are still what was read. Padding hides most changes in size."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import xxhash

from wdsproc.core.errors import TransferError, UsageError
from wdsproc.core.notices import notice
from wdsproc.core.text import count
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.runs import Comparison, SameResult
from wdsproc.folder.state import FolderState
from wdsproc.storage.lists import as_they_are
from wdsproc.storage.registry import backend_for, can_reread, has_folders, is_local, open_source
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source, Transfer

_READERS = 16


def compare_sources(
    folder_state: FolderState,
    sources: Sequence[Source],
    receipts: Mapping[str, ReceiptSummary],
    transfer: Transfer,
) -> Comparison:
    """Find the finished shards whose sources have changed, which become `pending`.

    `receipts` are the sources' own, by name. A source is read only if nothing else can tell.
    """
    sources = [source for source in sources if source.name in folder_state.finished]
    found = Comparison()
    with ThreadPoolExecutor(_READERS) as pool:
        asked = {each.name: pool.submit(_with_size, each, transfer) for each in sources if each.size is None}
        sources = [asked[each.name].result() if each.name in asked else each for each in sources]
        changed = {each.name: _has_changed(folder_state, each, receipts.get(each.name)) for each in sources}
        to_read = [
            each for each in sources if changed[each.name] is None and _is_worth_reading(folder_state, each)
        ]
        if to_read:
            notice(f"reading {count(len(to_read), 'source')} with a new stamp, to see which have changed")
        digests = pool.map(lambda source: content_hash(source, transfer), to_read)
        for source, digest in zip(to_read, digests, strict=True):
            brief = folder_state.finished[source.name]
            if digest:
                changed[source.name] = digest != brief.source_xxh3
            if digest == brief.source_xxh3:
                found.confirmed[source.name] = (brief.run, source.stamp)
    unsure = []
    for source in sources:
        is_unsure = changed[source.name] is None
        if changed[source.name] or (is_unsure and source.name in folder_state.pending):
            found.pending[source.name] = folder_state.finished[source.name].run
        elif is_unsure:
            unsure.append(source)
    if unsure:
        notice(
            f"cannot tell whether the sources of {count(len(unsure), 'finished shard')} have changed, "
            f"such as {unsure[0].shown}; if they have, pass --redo all"
        )
    return found


def may_have_changed(folder_state: FolderState, source: Source) -> bool:
    """Tell, without reading it, whether the source of a finished shard is other than it was."""
    if source.name not in folder_state.finished:
        return False
    changed = _has_changed(folder_state, source, None)
    return _is_worth_reading(folder_state, source) if changed is None else changed


def with_sources(folder_state: FolderState, names: Iterable[str], transfer: Transfer) -> set[str]:
    """Select the shards whose sources are still where they were read, and as they were.

    Of a command or an HTTP address that cannot be told cheaply, so it counts as being there.
    """
    urls = {name: folder_state.planned[name] for name in names if name in folder_state.finished}
    listed = [url for url in urls.values() if has_folders(url)]
    try:
        found = {source.url: source for source in as_they_are(listed, transfer)}
    except (TransferError, UsageError):  # this run may have no access to where earlier ones read
        found = {}

    def is_there(name: str, url: str) -> bool:
        source = replace(
            found.get(url, Source(url)),
            name=name,
            table_version=folder_state.receipt_summaries[name].source_table_version,
        )
        return source.size is not None and not may_have_changed(folder_state, source)

    return {name for name, url in urls.items() if not has_folders(url) or is_there(name, url)}


def _has_changed(folder_state: FolderState, source: Source, theirs: ReceiptSummary | None) -> bool | None:
    """Go by the size, the stamp and the source's own receipt. Return None if those cannot tell."""
    brief = folder_state.finished[source.name]
    if (source.name, SameResult.of(brief.run, source)) in folder_state.same_results:
        return False
    if source.size not in (None, brief.source_size) or source.table_version != brief.source_table_version:
        return True
    if theirs and brief.source_sha256:
        return theirs.sha256 != brief.source_sha256
    if source.stamp and brief.source_xxh3:
        known = (
            source.stamp == brief.source_stamp
            or (source.name, brief.run, source.stamp) in folder_state.confirmed
        )
        return False if known else None
    # What is left is a stream, a source out of reach, or a receipt that has no hash of its source.
    if theirs:
        return theirs.finished > brief.started
    if not source.stamp:
        return None
    # Any file that may be newer than its shard counts as changed. The rehearsal then shows whether it is.
    return not is_local(source.url) or os.path.getmtime(source.url) >= brief.started


def _is_worth_reading(folder_state: FolderState, source: Source) -> bool:
    """A command has no stamp. It is run again only if it is another command than the last time."""
    is_other = source.stamp or (source.shown != folder_state.planned.get(source.name) and can_reread(source))
    return bool(is_other and folder_state.finished[source.name].source_xxh3)


def dropped_sources(folder_state: FolderState, homes: Iterable[FolderState]) -> list[str]:
    """Name the shards whose source a later `pack` has removed, which it does only with the user's consent.

    A home that is younger than the shard was deleted and made anew, and the tokens may be all that is left.
    """
    dropped = []
    for home in homes:
        for name, url in folder_state.planned.items():
            path = url.removeprefix(f"{home.url}/")
            # Any other name is that of a tar which the user put there, and has deleted.
            packed = path != url and re.fullmatch(r"(.*/)?\d{6}\.tar", path)
            removed = path not in home.listing and path.removesuffix(".tar") not in home.known
            older_than_home = (
                name in folder_state.receipt_summaries
                and folder_state.receipt_summaries[name].run < home.first_run
            )
            if packed and removed and not older_than_home:
                dropped.append(name)
    return dropped


def _with_size(source: Source, transfer: Transfer) -> Source:
    try:
        size, stamp = backend_for(source.url, transfer).size(source.url)
    except TransferError:
        return source
    return replace(source, size=size, stamp=stamp)


def content_hash(source: Source, transfer: Transfer) -> str | None:
    def attempt() -> str:
        digest = xxhash.xxh3_128()
        with open_source(source, transfer) as incoming:
            for block in incoming.blocks():
                digest.update(block)
        return digest.hexdigest()

    try:
        return retried(attempt, transfer.retries)
    except TransferError:
        return None
