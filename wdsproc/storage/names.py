"""Naming the sources. A source's name is its path below the root, without the tar suffix.

The output of a source has the same name, so the output folder mirrors the folders of the input.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from wdsproc.core.errors import UsageError
from wdsproc.storage.registry import find_location
from wdsproc.storage.sources import TAR_SUFFIX, Source
from wdsproc.storage.stores import RECORDS_FOLDER


def name_sources(
    sources: Sequence[Source], root: str | None, name: str | None, known_roots: Sequence[str] = ()
) -> tuple[list[Source], str | None]:
    """Return the sources with their names, and the root, which is None if `name` is given.

    `root` and `name` are the user's `--root` and `--name`. `known_roots` are the roots that earlier runs
    used for this output folder, with the latest first.
    """
    if name is not None:
        if len(sources) > 1:
            raise UsageError(f"--name names a single input, but there are {len(sources)}")
        return [replace(sources[0], name=_make_name(name, "--name"))], None

    locations = [_require_location(source) for source in sources]
    root = _choose_root(locations, root, known_roots)
    sources_by_name: dict[str, Source] = {}
    for source, source_location in zip(sources, locations, strict=True):
        if not source_location.startswith(root):
            raise UsageError(
                f"{source.shown} is outside the root {root}, below which the inputs' paths become the "
                "outputs' names: choose another folder with -o, or pass --root with a folder that holds both"
            )
        source_name = _make_name(source_location.removeprefix(root), source.shown)
        if source_name in sources_by_name:
            earlier = sources_by_name[source_name]
            raise UsageError(f"{earlier.shown} and {source.shown} would both be written to {source_name}.tar")
        sources_by_name[source_name] = replace(source, name=source_name)
    return list(sources_by_name.values()), root


def _require_location(source: Source) -> str:
    source_location = find_location(source.url)
    if source_location is None:
        raise UsageError(f"{source.shown} has no file name: give it one with --name")
    return source_location


def _choose_root(locations: Sequence[str], given_root: str | None, known_roots: Sequence[str]) -> str:
    """Return the user's root, else a known root, else the deepest folder that the sources share."""
    if given_root is not None:
        root = find_location(given_root) or given_root
        return root.rstrip("/") + "/"
    if not known_roots:
        return _find_common_folder(locations)
    for root in known_roots:
        if all(source_location.startswith(root) for source_location in locations):
            return root
    return known_roots[0]  # The caller reports the source that lies outside this root.


def _find_common_folder(locations: Sequence[str]) -> str:
    prefix = os.path.commonprefix(list(locations))
    folder = prefix[: prefix.rfind("/") + 1]
    if not folder or folder.endswith("://"):
        raise UsageError("the inputs share no folder: run each group by itself, each with its own --root")
    return folder


def _make_name(path: str, given_by: str) -> str:
    """Return the path without its tar suffix. Refuse a path that is not safe inside the output folder."""
    name = TAR_SUFFIX.sub("", path)
    if any(part in ("", ".", "..", RECORDS_FOLDER) for part in name.split("/")):
        raise UsageError(f"{given_by}: {path!r} cannot name a file inside the output folder")
    return name
