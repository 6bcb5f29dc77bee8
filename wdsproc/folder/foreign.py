"""Keeping a run away from the files in its folder that wdsproc did not write. No flag overrides this."""

from collections.abc import Collection

from wdsproc.core.errors import UsageError
from wdsproc.folder.contents import HeldSample, is_foreign, read_contents
from wdsproc.folder.readme import README
from wdsproc.folder.receipts import FINISHED
from wdsproc.folder.records import sizes_path, tar_path
from wdsproc.folder.state import FolderState
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store


def refuse_foreign_files(folder_state: FolderState, todo: Collection[str]) -> None:
    """Raise UsageError if writing these shards would overwrite a file of the user's."""
    ours = set()
    if folder_state.recipe.job:
        ours = {README, *map(sizes_path, folder_state.known), *map(tar_path, folder_state.with_tars)}
    wanted = {README, *map(sizes_path, todo), *map(tar_path, todo)}
    in_the_way = (wanted - ours).intersection(folder_state.listing)
    if in_the_way:
        raise _not_ours(folder_state.store, min(in_the_way))
    for name in todo:
        is_doubtful = name in folder_state.with_tars and name not in folder_state.finished
        if is_doubtful and _has_foreign_header(folder_state, name):
            raise _not_ours(folder_state.store, tar_path(name))


def own_contents(store: Store, name: str) -> list[HeldSample]:
    """Describe the shard that is stored under `name`. Raise UsageError if the tar there is not ours."""
    held = read_contents(store, name)
    if held is None:
        raise _not_ours(store, tar_path(name))
    return held


def _has_foreign_header(folder_state: FolderState, name: str) -> bool:
    backend = folder_state.store.backend
    entry = folder_state.listing[tar_path(name)]
    source = Source(folder_state.store.locate(tar_path(name)), entry.size, stamp=entry.stamp)
    has_receipt = (
        name in folder_state.receipt_summaries and folder_state.receipt_summaries[name].status in FINISHED
    )

    def attempt() -> bool:
        with backend.open(source) as incoming:
            return is_foreign(incoming, has_receipt)

    return retried(attempt, backend.transfer.retries)


def _not_ours(store: Store, path: str) -> UsageError:
    return UsageError(
        f"the output would overwrite {store.locate(path)}, which wdsproc did not write: "
        "move it away, or choose another folder with -o"
    )
