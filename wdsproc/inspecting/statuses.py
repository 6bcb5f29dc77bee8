"""The `status` command, which says how far an output folder is, during a run or after it."""

import os

from wdsproc.folder.output import open_folder
from wdsproc.folder.summary import Summary, summarize_folder
from wdsproc.storage.sources import Transfer


def status(
    out: str | os.PathLike[str], *, accept_damaged: bool = False, transfer: Transfer = Transfer()
) -> Summary:
    """Summarize the shards of every run that has written to the folder `out`. This writes nothing."""
    return summarize_folder(open_folder(out, transfer), accept_damaged)
