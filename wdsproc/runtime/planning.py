"""What comes before any work: naming the inputs, looking at the folders they lie in, and the run's record."""

import os
import platform
import posixpath
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from wdsproc.core.errors import DataError
from wdsproc.core.ranks import Rank
from wdsproc.core.version import VERSION
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.parent_folders import ParentFolder, ParentFolders
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.runs import Run
from wdsproc.folder.state import FolderState
from wdsproc.runtime.settings import RunSettings
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.names import name_sources
from wdsproc.storage.registry import find_location, has_folders, is_local, make_absolute
from wdsproc.storage.sources import Source, Transfer, redact

_RECORDED_LIBRARIES = "torch torchaudio webdataset soundfile av tokenizers ftfy numpy transformers"
_NAMED_BY_PACK = re.compile(r"/\d{6}\.tar$")


def find_inputs(
    shards: Shards, folder_state: FolderState, settings: RunSettings, split: str | None
) -> tuple[list[Source], str | None]:
    """List and name the sources. Return them, and the root from which their names start."""
    earlier_urls = [shard.url for run in folder_state.runs for shard in run.shards]
    unnamed = expand_shards(shards, settings.transfer, earlier=earlier_urls)
    roots = _find_earlier_roots(folder_state, unnamed[0], split)
    if not roots:
        roots = _find_packed_root(shards, unnamed[0], settings.transfer)
    sources, root = name_sources(unnamed, settings.root, settings.name, roots)
    return [replace(source, url=make_absolute(source.url)) for source in sources], root


def _find_earlier_roots(folder_state: FolderState, first_source: Source, split: str | None) -> list[str]:
    """List the roots of earlier runs by which the sources may be named, the best first.

    A source keeps the name that it was given before, although a later run may have had a wider root. So the
    runs that have listed the first source come first. A new `split` may come from another place altogether.
    """
    url = redact(make_absolute(first_source.url))

    def lacks_first_source(run: Run) -> bool:
        return all(shard.url != url for shard in run.shards)

    runs = sorted(folder_state.runs, key=lacks_first_source)
    if split is not None:
        runs = [run for run in runs if _root_applies(run, url, split)]
    return [run.root for run in runs if run.root]


def _root_applies(run: Run, url: str, split: str) -> bool:
    """Tell whether a run's root lies above this address, or is the root that this split was named by."""
    is_below_root = run.root is not None and url.startswith(run.root)
    return is_below_root or any(shard.split == split for shard in run.shards)


def _find_packed_root(shards: Shards, first_source: Source, transfer: Transfer) -> list[str]:
    """Return the input as the only root, if it is an output folder whose shards lie in a held-out split.

    The usual root of such shards would be the split's own folder, and their names would lose the split.
    """
    given = [shards] if isinstance(shards, (str, os.PathLike)) else shards
    given_folder = ""
    if isinstance(given, Sequence) and len(given) == 1:
        given_folder = os.fspath(given[0])
    split_folder = posixpath.dirname(first_source.url)
    split = posixpath.basename(split_folder)
    if not has_folders(given_folder) or split_folder != posixpath.join(given_folder, split):
        return []
    if not _NAMED_BY_PACK.search(first_source.url) or split == TRAIN:
        return []
    if not ParentFolders(transfer).find(first_source.url):
        return []
    root = find_location(given_folder) or given_folder
    return [root.rstrip("/") + "/"]


def find_parent_folders(
    sources: Sequence[Source], transfer: Transfer, always: bool
) -> dict[str, ParentFolder]:
    """Return the parent folder of each source that lies in an output folder, by the source's name.

    A remote look takes seconds. So unless `always`, it is made only for names such as `pack` gives.
    """
    finder = ParentFolders(transfer)
    parent_folders = {}
    for source in sources:
        if always or is_local(source.url) or _NAMED_BY_PACK.search(source.url):
            parent = finder.find(source.url)
            if parent:
                parent_folders[source.name] = parent
    return parent_folders


def find_source_receipts(parent_folders: Mapping[str, ParentFolder]) -> dict[str, ReceiptSummary]:
    """Return the receipt of each source that is a finished shard of its parent folder, by the same names."""
    receipts = {}
    for name, parent in parent_folders.items():
        receipt = parent.folder_state.finished.get(parent.name)
        if receipt:
            receipts[name] = receipt
    return receipts


def find_corrupt(folder_state: FolderState, names: Sequence[str]) -> dict[str, str]:
    """Read the finished ones of these shards whole. Return the run that wrote each corrupt one, by name."""
    finished = folder_state.finished
    faults = folder_state.find_faults(name for name in names if name in finished)
    for error in faults.values():
        if not isinstance(error, DataError):  # The shard could not be read, so it may well be intact.
            raise error
    return {name: folder_state.receipt_summaries[name].run for name in faults}


def make_run_record(job: str, root: str | None, rank: Rank, sources: Sequence[Source], **fields: Any) -> Run:
    """Make the record of a run that begins now. `fields` are further fields of `Run`."""
    versions = {"wdsproc": VERSION, "python": platform.python_version()}
    for library in _RECORDED_LIBRARIES.split():
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    run = Run(
        job=job,
        root=root,
        versions=versions,
        host=socket.gethostname(),
        launcher=rank.launcher,
        world_size=rank.world_size,
        **fields,
    )
    run.begin(sources)
    return run
