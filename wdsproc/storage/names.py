"""Each input's name: its path below the root, without the tar suffix. Its output has the same name."""

import os
from collections.abc import Sequence
from dataclasses import replace

from wdsproc.core.errors import UsageError
from wdsproc.storage.registry import location
from wdsproc.storage.sources import TAR_SUFFIX, Source
from wdsproc.storage.stores import META


def name_sources(
    sources: Sequence[Source], root: str | None, name: str | None, known_roots: Sequence[str] = ()
) -> tuple[list[Source], str | None]:
    """The sources with their names, and the root. `known_roots` are the folder's, latest first."""
    if name is not None:
        if len(sources) > 1:
            raise UsageError(f"--name names a single input, but there are {len(sources)}")
        return [replace(sources[0], name=_checked(name, "--name"))], None
    places = []
    for source in sources:
        place = location(source.url)
        if place is None:
            raise UsageError(f"{source.shown} has no file name: give it one with --name")
        places.append(place)
    if root is not None:
        roots = [(location(root) or root).rstrip("/") + "/"]
    else:
        roots = list(known_roots) or [_common_folder(places)]
    chosen = next((r for r in roots if all(place.startswith(r) for place in places)), roots[0])
    named: dict[str, Source] = {}
    for source, place in zip(sources, places, strict=True):
        if not place.startswith(chosen):
            raise UsageError(
                f"{source.shown} is outside the root {chosen}, below which the inputs' paths become the "
                "outputs' names: choose another folder with -o, or pass --root with a folder that holds both"
            )
        below = _checked(place.removeprefix(chosen), source.shown)
        if below in named:
            raise UsageError(f"{named[below].shown} and {source.shown} would both be written to {below}.tar")
        named[below] = replace(source, name=below)
    return list(named.values()), chosen


def _common_folder(places: Sequence[str]) -> str:
    shared = os.path.commonprefix(list(places))
    shared = shared[: shared.rfind("/") + 1]
    if not shared or shared.endswith("://"):
        raise UsageError("the inputs share no folder: run each group by itself, each with its own --root")
    return shared


def _checked(path: str, origin: str) -> str:
    name = TAR_SUFFIX.sub("", path)
    if any(part in ("", ".", "..", META) for part in name.split("/")):
        raise UsageError(f"{origin}: {path!r} cannot name a file inside the output folder")
    return name
