"""Finding an input shard's parent folder: the output folder in which the shard lies, if there is one.

The output of `pack` is such a folder when `tokenize` reads it. Its records give the shard's hash and split.
"""

from dataclasses import replace
from typing import NamedTuple

from wdsproc.core.errors import TransferError
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.records import RECIPE
from wdsproc.folder.state import FolderState
from wdsproc.storage.registry import backend_for, find_bucket, has_folders, make_absolute
from wdsproc.storage.sources import Transfer


class ParentFolder(NamedTuple):
    """A snapshot of an input shard's parent folder, and the name that the shard has in that folder."""

    folder_state: FolderState
    name: str


class ParentFolders:
    """Finds the parent folders of input shards, and looks at each folder only once."""

    def __init__(self, transfer: Transfer) -> None:
        # An output folder is read with the output's aws options, but these folders belong to the input.
        self.transfer = replace(transfer, aws_output=transfer.aws_input)
        self._results_by_folder: dict[str, FolderState | TransferError | None] = {}

    def find(self, url: str) -> ParentFolder | None:
        """Return the shard's parent folder, or None if no output folder has a receipt for the shard.

        Raise TransferError if a failed transfer leaves the question open.
        """
        if not has_folders(url):
            return None
        shard_url = make_absolute(url)
        result = self._search_above(shard_url)
        if isinstance(result, TransferError):
            raise result
        if result is None:
            return None
        path_in_folder = shard_url[len(result.url) + 1 :]
        name = path_in_folder.removesuffix(".tar")
        if name not in result.receipt_summaries:
            return None
        return ParentFolder(folder_state=result, name=name)

    def _search_above(self, url: str) -> FolderState | TransferError | None:
        """Return the nearest output folder above this address, or the error that stopped the search.

        The search ends at the top of the bucket or of the file system. An error is remembered like a folder,
        so that each shard below does not wait for the same transfer to fail again.
        """
        folder = url.rpartition("/")[0]
        top = find_bucket(url) or "/"
        if len(folder) < len(top):
            return None
        if folder not in self._results_by_folder:
            try:
                if self._has_recipe(folder):
                    self._results_by_folder[folder] = OutputFolder(folder, self.transfer).read_state()
                else:
                    self._results_by_folder[folder] = self._search_above(folder)
            except TransferError as error:
                self._results_by_folder[folder] = error
        return self._results_by_folder[folder]

    def _has_recipe(self, folder: str) -> bool:
        """Tell whether this is an output folder. One whose recipe may not be read counts as none."""
        try:
            return backend_for(folder, self.transfer).fetch(f"{folder}/{RECIPE}") is not None
        except TransferError as error:
            # Without the right to list a bucket, S3 denies access to a file that is not there.
            if error.permanent:
                return False
            raise
