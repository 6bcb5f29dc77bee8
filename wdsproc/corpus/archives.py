"""Reading a corpus that is still in its archive, by unpacking it for as long as the job runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wdsproc.core.notices import notice
from wdsproc.corpus.extracting import extract
from wdsproc.corpus.splits import split_of_folders
from wdsproc.storage.scratch import delete_abandoned_files, get_temporary_folder, scratch_folder
from wdsproc.storage.sources import TAR_SUFFIX

_LARGE_ARCHIVE_BYTES = 1 << 30


def is_archive(path: str) -> bool:
    return bool(TAR_SUFFIX.search(path)) or path.lower().endswith(".zip")


@contextmanager
def unpack_if_archive(path: str) -> Iterator[str]:
    """Unpack an archive under TMPDIR, and yield the corpus's folder. Any other path is yielded as it is."""
    if not (is_archive(path) and os.path.isfile(path)):
        yield path
        return
    delete_abandoned_files(get_temporary_folder())
    with scratch_folder() as scratch:
        if os.path.getsize(path) > _LARGE_ARCHIVE_BYTES:
            notice(f"unpacking {path} under {scratch.parent} (see TMPDIR)")
        folder = scratch / "corpus"
        folder.mkdir()
        extract(path, folder)
        yield str(_skip_wrapping_folders(folder))


def _skip_wrapping_folders(folder: Path) -> Path:
    """Go down through folders that hold nothing but one folder. A split's folder is not entered."""
    while True:
        entries = [path for path in folder.iterdir() if path.name[0] != "." and path.name != "__MACOSX"]
        if len(entries) != 1:
            return folder
        only_entry = entries[0]
        if not only_entry.is_dir() or split_of_folders(f"{only_entry.name}/"):
            return folder
        folder = only_entry
