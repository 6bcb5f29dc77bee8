"""What is known of input shards that lie in an output folder of ours."""

from typing import NamedTuple

from wdsproc.core.errors import TransferError
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.records import RECIPE
from wdsproc.folder.state import FolderState
from wdsproc.storage.registry import absolute, backend_for, has_folders, top_of
from wdsproc.storage.sources import Transfer


class ParentFolder(NamedTuple):
    """The folder, and the shard's name in it."""

    folder_state: FolderState
    name: str


class ParentFolders:
    """Looks at each folder once."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = Transfer(transfer.retries, transfer.stall_seconds, *[transfer.aws_input] * 2)
        self._found: dict[str, FolderState | TransferError | None] = {}

    def find(self, url: str) -> ParentFolder | None:
        """Raises TransferError where a transfer keeps it from telling."""
        place = absolute(url) if has_folders(url) else None
        folder_state = self._above(place) if place else None
        if isinstance(folder_state, TransferError):
            raise folder_state
        name = place[len(folder_state.url) + 1 :].removesuffix(".tar") if place and folder_state else ""
        return (
            ParentFolder(folder_state, name)
            if folder_state and name in folder_state.receipt_summaries
            else None
        )

    def _above(self, place: str) -> FolderState | TransferError | None:
        folder = place.rpartition("/")[0]
        if len(folder) < len(top_of(place) or "/"):
            return None
        if folder not in self._found:
            try:
                ours = self._has_recipe(folder)
                self._found[folder] = (
                    OutputFolder(folder, self.transfer).read_state() if ours else self._above(folder)
                )
            except TransferError as error:
                self._found[folder] = error
        return self._found[folder]

    def _has_recipe(self, folder: str) -> bool:
        try:
            return backend_for(folder, self.transfer).fetch(f"{folder}/{RECIPE}") is not None
        except TransferError as error:
            if error.permanent:  # without the right to list, S3 answers so for a file that is not there
                return False
            raise
