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
from wdsproc.folder.receipts import Receipt, finished_receipt
from wdsproc.folder.records import REPLACING, dump_record, index_path, receipt_path, tar_path
from wdsproc.folder.stored import StoredShard
from wdsproc.storage.retrying import retried
from wdsproc.storage.stores import Listing, Store

_RECEIPT, _INDEX = ".receipt", ".index"


class Replacement(NamedTuple):
    """A journal entry whose tar is in place."""

    receipt: Receipt
    receipt_path: str
    index_path: str


@contextmanager
def journal(store: Store, receipt: Receipt, index: bytes) -> Iterator[None]:
    """Keep a journal entry while the caller stores the tar, the index and the receipt, in that order."""
    entry = (
        REPLACING + hashlib.sha256(ascii((receipt.name, receipt.run, receipt.sha256)).encode()).hexdigest()
    )
    store.update({entry + _INDEX: index, entry + _RECEIPT: dump_record(receipt)}, {})
    yield
    store.delete_many([entry + _RECEIPT, entry + _INDEX])


def find_replacements(store: Store, listing: Listing) -> dict[str, Replacement]:
    """Find, by shard, the replacements that were stopped after their tar was stored."""
    paths = [path for path in listing if path.startswith(REPLACING) and path.endswith(_RECEIPT)]
    found = {}
    for path, data in store.read_many(paths, listing):
        receipt = finished_receipt(data)
        index = path.removesuffix(_RECEIPT) + _INDEX
        if receipt and index in listing and _tar_fits(store, receipt, listing):
            found[receipt.name] = Replacement(receipt, path, index)
    return found


def complete_replacements(store: Store, listing: Listing, found: dict[str, Replacement]) -> bool:
    """Give those shards their own records, and clear the journal. Return whether it held anything."""
    for name, replacement in found.items():
        index = store.read(replacement.index_path)
        if index is not None:  # or a job that is still running has just completed it
            store.write(index_path(name), index)
            store.write(receipt_path(name), dump_record(replacement.receipt))
    entries = [path for path in listing if path.startswith(REPLACING)]
    store.delete_many(entries)
    return bool(entries)


def _tar_fits(store: Store, receipt: Receipt, listing: Listing) -> bool:
    path = tar_path(receipt.name)
    if path not in listing or listing[path].size != receipt.size:
        return False
    shard = StoredShard(store.locate(path), listing[path].size, receipt.sha256 or "", 0, "", None)
    transfer = store.backend.transfer
    try:
        retried(lambda: shard.check(transfer), transfer.retries)
    except DataError:
        return False
    except TransferError as error:
        if error.missing:
            return False
        raise
    return True
