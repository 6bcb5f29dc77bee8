"""Copying and deleting many files of a remote folder. On S3, one call of `aws` does many of them."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from wdsproc.core.errors import TransferError
from wdsproc.storage.backends.aws import split_url
from wdsproc.storage.backends.s3 import S3
from wdsproc.storage.retrying import retried
from wdsproc.storage.scratch import scratch_folder
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store

T = TypeVar("T")
_MOST_DELETED = 1000  # S3's limit for one request


def read_with_retries(store: Store, name: str, consume: Callable[[Iterator[bytes]], T]) -> T:
    """Hand the blocks of a file of any size to `consume`, and start again if the transfer fails."""

    def attempt() -> T:
        with store.backend.open(Source(store.locate(name))) as incoming:
            return consume(incoming.blocks())

    return retried(attempt, store.backend.transfer.retries)


def copy_files(store: Store, folder: str, names: Sequence[str], last: Collection[str]) -> None:
    """Copy the files `names` from `folder` to the top of the store, and those in `last` after the others.

    On S3 the rest of `folder` is copied too, so it must equal what is there already.
    """
    if not names:
        return
    first_names = [name for name in names if name not in last]
    last_names = [name for name in names if name in last]
    if isinstance(store.backend, S3):
        aws = store.backend.aws
        # A copy inside the bucket can fail where a download and an upload work, as with --sse-c.
        with contextlib.suppress(TransferError):
            excluded = [f"--exclude={name}" for name in last]
            aws.put(store.locate(f"{folder}/"), store.locate(""), "--recursive", *excluded)
            for name in last_names:
                aws.put(store.locate(f"{folder}/{name}"), store.locate(name))
            return
    for name in first_names + last_names:
        _download_and_upload(store, f"{folder}/{name}", name)


def delete_files(store: Store, names: Sequence[str]) -> None:
    """Delete exactly these files."""
    for start in range(0, len(names), _MOST_DELETED):
        batch = names[start : start + _MOST_DELETED]
        if not _delete_at_once(store, batch):
            for name in batch:
                store.delete(name)


def _download_and_upload(store: Store, source: str, target: str) -> None:
    """Copy one file by way of the local disk."""
    with scratch_folder(store.staging) as scratch:
        path = scratch / "file"
        read_with_retries(store, source, lambda blocks: _save(blocks, path))
        store.backend.put(str(path), store.locate(target))


def _save(blocks: Iterator[bytes], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)


def _delete_at_once(store: Store, names: Sequence[str]) -> bool:
    """Try to delete the files in one request, which only S3 offers. Say whether all of them went."""
    if not isinstance(store.backend, S3):
        return False
    bucket, prefix = split_url(store.locate(""))
    request = {"Objects": [{"Key": prefix + name} for name in names], "Quiet": True}
    with scratch_folder(store.staging) as scratch:
        path = scratch / "request.json"
        path.write_text(json.dumps(request))
        try:
            answer = store.backend.aws._api("delete-objects", f"--bucket={bucket}", f"--delete=file://{path}")
        except TransferError:  # not every server that speaks S3 has this request
            return False
    return not (answer and answer.get("Errors"))
