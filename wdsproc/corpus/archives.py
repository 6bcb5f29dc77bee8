"""A corpus that is still in its archive, unpacked into a scratch folder for as long as the job runs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wdsproc.core.notices import notice
from wdsproc.corpus.extracting import extract
from wdsproc.corpus.splits import split_in
from wdsproc.storage.scratch import scratch_folder, sweep, temporary_home
from wdsproc.storage.sources import TAR_SUFFIX


def is_archive(path: str) -> bool:
    return bool(TAR_SUFFIX.search(path)) or path.lower().endswith(".zip")


@contextmanager
def unpacked(path: str, home: Path | None = None) -> Iterator[str]:
    """The folder that holds the corpus. It lies under `home`, or TMPDIR. Any other source stays as it is."""
    if not (is_archive(path) and os.path.isfile(path)):
        yield path
        return
    sweep(home or temporary_home())
    with scratch_folder(home) as scratch:
        if os.path.getsize(path) > 1 << 30:
            notice(f"unpacking {path} under {scratch.parent} (see TMPDIR)")
        top = scratch / "corpus"
        top.mkdir()
        extract(path, top)
        while len(inside := [p for p in top.iterdir() if not re.match(r"\.|__MACOSX$", p.name)]) == 1:
            if not inside[0].is_dir() or split_in(f"{inside[0].name}/"):
                break
            top = inside[0]
        yield str(top)
