"""Keeping a run away from the files in its folder that wdsproc did not write. No flag overrides this."""

from collections.abc import Collection

from wdsproc.core.errors import UsageError
from wdsproc.folder.contents import SampleDescription, describe_stored_shard, is_foreign
from wdsproc.folder.readme import README
from wdsproc.folder.receipts import FINISHED
from wdsproc.folder.records import sizes_path, tar_path
from wdsproc.folder.state import FolderState
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store


def refuse_foreign_files(folder_state: FolderState, todo: Collection[str]) -> None:
    """Raise UsageError if writing the shards that `todo` names would overwrite a file of the user's."""
    own_paths = set()
    if folder_state.recipe.job:  # Before the first job, every file in the folder is the user's.
        own_paths = {README, *map(sizes_path, folder_state.known), *map(tar_path, folder_state.with_tars)}
    paths_to_write = {README, *map(sizes_path, todo), *map(tar_path, todo)}
    in_the_way = (paths_to_write - own_paths).intersection(folder_state.listing)
    if in_the_way:
        raise _make_overwrite_error(folder_state.store, min(in_the_way))

    # The user may also have put a tar under a name that a run has listed. No receipt vouches for that tar.
    for name in todo:
        is_doubtful = name in folder_state.with_tars and name not in folder_state.finished
        if is_doubtful and _has_foreign_header(folder_state, name):
            raise _make_overwrite_error(folder_state.store, tar_path(name))


def describe_own_shard(store: Store, name: str) -> list[SampleDescription]:
    """Describe the samples under this shard name. Raise UsageError if another program wrote the tar."""
    samples = describe_stored_shard(store, name)
    if samples is None:
        raise _make_overwrite_error(store, tar_path(name))
    return samples


def _has_foreign_header(folder_state: FolderState, name: str) -> bool:
    """Read just the start of the shard's tar, and tell whether another program wrote it."""
    backend = folder_state.store.backend
    entry = folder_state.listing[tar_path(name)]
    source = Source(folder_state.store.locate(tar_path(name)), entry.size, stamp=entry.stamp)
    receipt = folder_state.receipt_summaries.get(name)
    has_receipt = receipt is not None and receipt.status in FINISHED

    def read_header() -> bool:
        with backend.open(source) as download:
            return is_foreign(download, has_receipt)

    return call_with_retries(read_header, backend.transfer.retries)


def _make_overwrite_error(store: Store, path: str) -> UsageError:
    return UsageError(
        f"the output would overwrite {store.locate(path)}, which wdsproc did not write: "
        "move it away, or choose another folder with -o"
    )
