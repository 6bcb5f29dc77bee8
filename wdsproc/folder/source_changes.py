"""Finding out whether the sources of finished shards are still what was read.

A tar's padding hides most changes from its size. So a source is judged by its size, its stamp and its own
receipt, and is read and hashed only if those cannot tell.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

import xxhash

from wdsproc.core.errors import TransferError, UsageError
from wdsproc.core.notices import notice
from wdsproc.core.text import count
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.runs import Comparison, SameResult
from wdsproc.folder.state import ConfirmedStamp, FolderState
from wdsproc.storage.lists import stat_sources
from wdsproc.storage.registry import backend_for, can_reread, has_folders, is_local, open_source
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.sources import Source, Transfer

_READER_THREADS = 16
_PACKED_TAR_PATH = re.compile(r"(.*/)?\d{6}\.tar")


def compare_sources(
    folder_state: FolderState,
    sources: Sequence[Source],
    receipts: Mapping[str, ReceiptSummary],
    transfer: Transfer,
) -> Comparison:
    """Find the finished shards whose sources have changed, which become `pending`.

    `receipts` has, by name, the receipts that the sources have in their parent folders. A source is read
    only if nothing else can tell.
    """
    sources = [source for source in sources if source.name in folder_state.finished]
    comparison = Comparison()
    changed: dict[str, bool | None] = {}  # None means that it is not known.
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        sources = _fill_in_sizes(sources, transfer, pool)
        to_read = []
        for source in sources:
            changed[source.name] = _has_changed(folder_state, source, receipts.get(source.name))
            if changed[source.name] is None and _is_worth_reading(folder_state, source):
                to_read.append(source)

        if to_read:
            notice(f"reading {count(len(to_read), 'source')} with a new stamp, to see which have changed")
        digests = pool.map(lambda source: hash_source(source, transfer), to_read)
        for source, digest in zip(to_read, digests, strict=True):
            receipt = folder_state.finished[source.name]
            if digest:
                changed[source.name] = digest != receipt.source_xxh3
            if digest == receipt.source_xxh3:
                comparison.confirmed[source.name] = (receipt.run, source.stamp)

    undecided = []
    for source in sources:
        is_undecided = changed[source.name] is None
        # A shard that an earlier run has found changed stays pending, unless this run knows better.
        if changed[source.name] or (is_undecided and source.name in folder_state.pending):
            comparison.pending[source.name] = folder_state.finished[source.name].run
        elif is_undecided:
            undecided.append(source)
    if undecided:
        notice(
            f"cannot tell whether the sources of {count(len(undecided), 'finished shard')} have changed, "
            f"such as {undecided[0].shown}; if they have, pass --redo all"
        )
    return comparison


def may_have_changed(folder_state: FolderState, source: Source) -> bool:
    """Tell, without reading it, whether the source of a finished shard may differ from what was read."""
    if source.name not in folder_state.finished:
        return False
    changed = _has_changed(folder_state, source, source_receipt=None)
    if changed is None:
        return _is_worth_reading(folder_state, source)
    return changed


def select_shards_with_sources(
    folder_state: FolderState, names: Iterable[str], transfer: Transfer
) -> set[str]:
    """Select the finished shards whose sources are still where they were read, and as they were.

    That cannot be told cheaply for a command or an HTTP address, so such a source counts as being there.
    """
    urls = {name: folder_state.planned[name] for name in names if name in folder_state.finished}
    listable_urls = [url for url in urls.values() if has_folders(url)]
    try:
        sources_by_url = {source.url: source for source in stat_sources(listable_urls, transfer)}
    except (TransferError, UsageError):  # This run may have no access to the places where earlier runs read.
        sources_by_url = {}

    selected = set()
    for name, url in urls.items():
        if not has_folders(url):
            selected.add(name)
            continue
        source = sources_by_url.get(url)
        if source is None or source.size is None:
            continue
        # Only the source itself is in question, so its side table is taken to be unchanged.
        table_version = folder_state.receipt_summaries[name].source_table_version
        if not may_have_changed(folder_state, replace(source, name=name, table_version=table_version)):
            selected.add(name)
    return selected


def find_dropped_shards(folder_state: FolderState, parent_folders: Iterable[FolderState]) -> list[str]:
    """Name the shards whose source a later `pack` has removed, which it does only with the user's consent.

    `parent_folders` are the parent folders of the run's sources. A parent folder that is younger than a shard
    was deleted and made anew. The shard's tokens may then be all that is left, so that shard is not named.
    """
    dropped = []
    for parent in parent_folders:
        prefix = f"{parent.url}/"
        for name, url in folder_state.planned.items():
            path = url.removeprefix(prefix)
            # A tar with another name than `pack` gives is one that the user put there, and has deleted.
            was_packed_there = url.startswith(prefix) and _PACKED_TAR_PATH.fullmatch(path)
            is_removed = path not in parent.listing and path.removesuffix(".tar") not in parent.known
            receipt = folder_state.receipt_summaries.get(name)
            is_older_than_parent = receipt is not None and receipt.run < parent.first_run
            if was_packed_there and is_removed and not is_older_than_parent:
                dropped.append(name)
    return dropped


def hash_source(source: Source, transfer: Transfer) -> str | None:
    """Read the whole source, and return its hash as a receipt stores it. Return None if it is unreadable."""

    def read_and_hash() -> str:
        digest = xxhash.xxh3_128()
        with open_source(source, transfer) as download:
            for block in download.blocks():
                digest.update(block)
        return digest.hexdigest()

    try:
        return call_with_retries(read_and_hash, transfer.retries)
    except TransferError:
        return None


def _has_changed(
    folder_state: FolderState, source: Source, source_receipt: ReceiptSummary | None
) -> bool | None:
    """Tell from its size, its stamp and its own receipt whether a source has changed. None means unknown."""
    receipt = folder_state.finished[source.name]
    if (source.name, SameResult.from_source(receipt.run, source)) in folder_state.same_results:
        # A source without a stamp, such as a command, may have changed again since that was found.
        return False if source.stamp else None
    if source.size not in (None, receipt.source_size) or source.table_version != receipt.source_table_version:
        return True
    if source_receipt and receipt.source_sha256:
        return source_receipt.sha256 != receipt.source_sha256
    if source.stamp and receipt.source_xxh3:
        if source.stamp == receipt.source_stamp:
            return False
        if ConfirmedStamp(source.name, receipt.run, source.stamp) in folder_state.confirmed_stamps:
            return False
        return None

    # What is left is a stream, a source out of reach, or a receipt that has no hash of its source.
    if source_receipt:
        return source_receipt.finished > receipt.started
    if not source.stamp:
        return None
    # Any file that may be newer than its shard counts as changed. The dry run then shows whether it is.
    return not is_local(source.url) or os.path.getmtime(source.url) >= receipt.started


def _is_worth_reading(folder_state: FolderState, source: Source) -> bool:
    """Tell whether to read and hash a source about which nothing else can tell.

    A command has no stamp. It is run again only if it is another command than the last time.
    """
    if not folder_state.finished[source.name].source_xxh3:
        return False
    if source.stamp:
        return True
    return source.shown != folder_state.planned.get(source.name) and can_reread(source)


def _fill_in_sizes(sources: Sequence[Source], transfer: Transfer, pool: Executor) -> list[Source]:
    """Return the sources, after asking their storage in parallel about those whose size is not known."""
    futures = {}
    for source in sources:
        if source.size is None:
            futures[source.name] = pool.submit(_look_up_size, source, transfer)
    filled = []
    for source in sources:
        if source.name in futures:
            filled.append(futures[source.name].result())
        else:
            filled.append(source)
    return filled


def _look_up_size(source: Source, transfer: Transfer) -> Source:
    """Return the source with its size and stamp, or as it is if it is out of reach."""
    try:
        size, stamp = backend_for(source.url, transfer).size(source.url)
    except TransferError:
        return source
    return replace(source, size=size, stamp=stamp)
