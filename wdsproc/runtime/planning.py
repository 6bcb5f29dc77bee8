"""Before any work: naming the inputs, and finding what is left."""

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
from wdsproc.storage.lists import Shards, expand
from wdsproc.storage.names import name_sources
from wdsproc.storage.registry import absolute, has_folders, is_local, location
from wdsproc.storage.sources import Source, Transfer, redact

_LIBRARIES = "torch torchaudio webdataset soundfile av open_clip_torch numpy transformers"
_PACKED = re.compile(r"/\d{6}\.tar$")


def find_inputs(
    shards: Shards, folder_state: FolderState, settings: RunSettings, split: str | None
) -> tuple[list[Source], str | None]:
    """List and name the sources, and return their root. A new `split` may come from another place."""
    found = expand(
        shards, settings.transfer, earlier=[each.url for run in folder_state.runs for each in run.shards]
    )
    # A source keeps the name that it was given before, although a later run may have had a wider root.
    first = redact(absolute(found[0].url))
    runs = sorted(folder_state.runs, key=lambda run: all(shard.url != first for shard in run.shards))
    if split is not None:
        runs = [run for run in runs if _has_named(run, first, split)]
    roots = [run.root for run in runs if run.root]
    sources, root = name_sources(
        found, settings.root, settings.name, roots or _packed_root(shards, found, settings.transfer)
    )
    return [replace(s, url=absolute(s.url)) for s in sources], root


def _has_named(run: Run, url: str, split: str) -> bool:
    """Tell whether a run's root lies above this address, or was the one of this split."""
    is_below_root = run.root is not None and url.startswith(run.root)
    return is_below_root or any(shard.split == split for shard in run.shards)


def _packed_root(shards: Shards, sources: Sequence[Source], transfer: Transfer) -> list[str]:
    """The output folder that was given, if its shards all lie in one split, which is not to be lost."""
    given = [shards] if isinstance(shards, (str, os.PathLike)) else shards
    top = os.fspath(given[0]) if isinstance(given, Sequence) and len(given) == 1 else ""
    folder = posixpath.dirname(sources[0].url)
    split = posixpath.basename(folder)
    inside = has_folders(top) and folder == posixpath.join(top, split) and _PACKED.search(sources[0].url)
    if inside and split != TRAIN and ParentFolders(transfer).find(sources[0].url):
        return [(location(top) or top).rstrip("/") + "/"]
    return []


def find_parent_folders(
    sources: Sequence[Source], transfer: Transfer, always: bool
) -> dict[str, ParentFolder]:
    """By name. A remote look takes seconds, so unless `always` it is only for names like `pack`'s."""
    homes = ParentFolders(transfer)
    asked = (source for source in sources if always or is_local(source.url) or _PACKED.search(source.url))
    return {source.name: home for source in asked if (home := homes.find(source.url))}


def receipts_of(homes: Mapping[str, ParentFolder]) -> dict[str, ReceiptSummary]:
    """Of the sources that are finished shards there."""
    return {
        name: brief for name, home in homes.items() if (brief := home.folder_state.finished.get(home.name))
    }


def find_corrupt(folder_state: FolderState, names: Sequence[str]) -> dict[str, str]:
    """Read these shards whole, and return the run that wrote each corrupt one, by name."""
    faults = folder_state.faults(filter(folder_state.finished.__contains__, names))
    if unread := next((error for error in faults.values() if not isinstance(error, DataError)), None):
        raise unread
    return {name: folder_state.receipt_summaries[name].run for name in faults}


def new_run(job: str, root: str | None, rank: Rank, sources: Sequence[Source], **facts: Any) -> Run:
    versions = {"wdsproc": VERSION, "python": platform.python_version()}
    for library in _LIBRARIES.split():
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    launch: dict[str, Any] = {
        "host": socket.gethostname(),
        "launcher": rank.launcher,
        "world_size": rank.world_size,
    }
    run = Run(job=job, root=root, versions=versions, **launch, **facts)
    run.begin(sources)
    return run
