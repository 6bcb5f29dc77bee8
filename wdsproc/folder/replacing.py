"""Replacing a finished shard so that a kill at any moment leaves either the old one or the new one.

A shard is three files, and no storage swaps three at once. So the new receipt and index are first stored as a
journal entry. Storing the new tar is then the one step that counts: from that moment, whoever looks at the
folder finds that the tar fits the entry, and reads the entry in place of the shard's own records.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.receipts import Receipt, parse_finished_receipt
from wdsproc.folder.records import REPLACING, dump_record, index_path, receipt_path, tar_path
from wdsproc.folder.stored_shards import StoredShard
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.stores import Listing, Store

_RECEIPT_SUFFIX = ".receipt"
_INDEX_SUFFIX = ".index"


class Replacement(NamedTuple):
    """A journal entry whose tar is in place: the new receipt, and the paths of the entry's two files."""

    receipt: Receipt
    receipt_path: str
    index_path: str


@contextmanager
def keep_journal_entry(store: Store, receipt: Receipt, index: bytes) -> Iterator[None]:
    """Keep a journal entry while the caller stores the tar, the index and the receipt, in that order.

    If the caller raises, the entry stays, as it does after a kill.
    """
    identity = ascii((receipt.name, receipt.run, receipt.sha256))
    stem = REPLACING + hashlib.sha256(identity.encode()).hexdigest()
    store.update({stem + _INDEX_SUFFIX: index, stem + _RECEIPT_SUFFIX: dump_record(receipt)}, {})
    yield
    store.delete_many([stem + _RECEIPT_SUFFIX, stem + _INDEX_SUFFIX])


def find_replacements(store: Store, listing: Listing) -> dict[str, Replacement]:
    """Find, by shard name, the replacements that were stopped after their tar was stored."""
    paths = [path for path in listing if path.startswith(REPLACING) and path.endswith(_RECEIPT_SUFFIX)]
    replacements = {}
    for path, data in store.read_many(paths, listing):
        receipt = parse_finished_receipt(data)
        entry_index = path.removesuffix(_RECEIPT_SUFFIX) + _INDEX_SUFFIX
        if receipt and entry_index in listing and _tar_fits_receipt(store, receipt, listing):
            replacements[receipt.name] = Replacement(receipt, receipt_path=path, index_path=entry_index)
    return replacements


def complete_replacements(store: Store, listing: Listing, replacements: dict[str, Replacement]) -> bool:
    """Give these shards their own records, and clear the journal. Return whether it held anything."""
    for name, replacement in replacements.items():
        index = store.read(replacement.index_path)
        if index is None:  # A job that is still running has just completed this replacement.
            continue
        store.write(index_path(name), index)
        store.write(receipt_path(name), dump_record(replacement.receipt))
    journal_paths = [path for path in listing if path.startswith(REPLACING)]
    store.delete_many(journal_paths)
    return bool(journal_paths)


def _tar_fits_receipt(store: Store, receipt: Receipt, listing: Listing) -> bool:
    """Tell whether the stored tar has the receipt's size and hash. Only one of the right size is read."""
    path = tar_path(receipt.name)
    if path not in listing or listing[path].size != receipt.size:
        return False
    # Only the tar is checked, so the fields about the index stay empty.
    shard = StoredShard(
        url=store.locate(path),
        size=listing[path].size,
        sha256=receipt.sha256 or "",
        count=0,
        index_url="",
        index_xxh3=None,
    )
    transfer = store.backend.transfer
    try:
        call_with_retries(lambda: shard.check(transfer), transfer.retries)
    except DataError:
        return False
    except TransferError as error:
        if error.missing:
            return False
        raise
    return True
