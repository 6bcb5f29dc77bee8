"""Whether several folders can be read as one, and how much each of them then gives.

Only the streams that are used must agree, and only in the codebooks that are used.
"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from wdsproc.core.errors import UsageError, require_whole
from wdsproc.folder.recipe import list_differences
from wdsproc.folder.state import FolderState
from wdsproc.folder.streams import Stream

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_MAX_NAMED_DIFFERENCES = 4


class FolderStreams(NamedTuple):
    """The shards of a folder that are read, and those of their streams that the user has chosen."""

    folder_state: FolderState
    names: Sequence[str]
    streams: Sequence[Stream]


def list_paths(paths: Paths | None) -> list[str]:
    """Return an argument that is one path, several or None as a list of strings."""
    if paths is None:
        return []
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    listed = None
    if isinstance(paths, Iterable) and not isinstance(paths, Mapping):
        listed = list(paths)  # It may be an iterator, as `Path.glob` gives.
    if listed is None or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise UsageError(
            f"give a path or a list of paths, with any shares in weights= or mix=, not {paths!r:.80}"
        )
    return [os.fspath(path) for path in listed]


def list_tables(metadata: Paths | None) -> list[str]:
    """Return the tables of `metadata=`. An empty list is refused, as a mistyped pattern gives one."""
    tables = list_paths(metadata)
    if metadata is not None and not tables:
        raise UsageError("metadata names no table: correct it, or leave it out")
    return tables


def check_weights(weights: Sequence[float], folder_count: int, option: str) -> None:
    """Refuse the folders' shares of a mix, unless there is a number above 0 for each."""
    has_one_each = isinstance(weights, Sized) and len(weights) == folder_count
    if not has_one_each or not all(not isinstance(each, str) and 0 < each < math.inf for each in weights):
        raise UsageError(f"{option} must be one number above 0 for each of the folders, not {weights!r}")


def find_quotas(sizes: Sequence[float], weights: Sequence[float]) -> list[int]:
    """Return how much each folder gives to a mix, which is as large as all folders together.

    A folder that has nothing leaves its share to the others.
    """
    weights = [weight if size else 0 for size, weight in zip(sizes, weights, strict=True)]
    return [max(1, round(sum(sizes) * weight / sum(weights))) if weight else 0 for weight in weights]


def keep_codebooks(streams: Sequence[Stream], count: Any) -> list[Stream]:
    """Cut the streams of residual codecs to their first codebooks. Refuse a count that no stream can give."""
    require_whole("--codebooks", count, minimum=1)
    for stream in streams:
        if stream.is_residual and (stream.codebooks or 0) < count:
            raise UsageError(f"--codebooks {count} is more than the {stream.codebooks} of {stream.name}")
    return [stream.keep_codebooks(int(count)) for stream in streams]


def require_codebooks(used: Sequence[Stream], count: Any) -> None:
    """Refuse `--codebooks` if none of the streams that are used has that many, after `keep_codebooks`."""
    if all(stream.codebooks != count for stream in used):
        names = ", ".join(stream.name for stream in used)
        raise UsageError(
            f"--codebooks {count} cannot cut {names}: only the first codebooks of a residual codec, such as "
            "Mimi, EnCodec or DAC, make sense without the others"
        )


def require_agreement(folders: Sequence[FolderStreams], used: Sequence[Stream]) -> None:
    """Refuse folders in which the `used` streams, which are the first folder's, mean different things."""
    first, *others = folders
    if not others:
        return
    counts = {stream.field: stream.first_codebooks for stream in used}
    uses_all = counts.keys() == {stream.field for stream in first.streams}
    first_meaning = _describe_streams(first, counts, only_these=True)
    for other in others:
        meaning = _describe_streams(other, counts, only_these=not uses_all)
        names = (f"in {first.folder_state.url}", f"in {other.folder_state.url}")
        mismatches = list_differences(first_meaning, meaning, names)
        if mismatches:
            named = "; ".join(mismatches[:_MAX_NAMED_DIFFERENCES])
            raise UsageError(
                f"folders can be mixed only if their recipes match: {named}{_advise(folders, counts)}"
            )


def _describe_streams(
    folder: FolderStreams, counts: Mapping[str, int | None], only_these: bool
) -> dict[str, Any]:
    """Return what gives a folder's tokens their meaning, with each field cut to its count of codebooks."""
    field_types: dict[str, str] = {}
    for name in folder.names:
        field_types.update(folder.folder_state.receipt_summaries[name].fields)
    recipes = {}
    axes = {}
    for stream in folder.streams:
        if only_these and stream.field not in counts:
            continue
        count = counts.get(stream.field)
        if count:
            stream = stream.keep_codebooks(count)
        if stream.recipe:
            recipes[stream.kind] = stream.recipe
        # Packed codes have no recipe to state their axes. A receipt's type has brackets for each axis.
        ndim = field_types[stream.field].count("[]")
        axes[stream.field] = f"{ndim}-dimensional, time on axis {stream.frame_axis}"
    return {"streams": recipes, **axes}


def _advise(folders: Sequence[FolderStreams], used_fields: Mapping[str, object]) -> str:
    """Name the option that would take the part which the folders have in common, if there is one."""
    if len({frozenset(stream.field for stream in folder.streams) for folder in folders}) > 1:
        return ". Choose the streams that all folders have with --streams, or streams="
    counts = set()
    for folder in folders:
        residual = [stream for stream in folder.streams if stream.is_residual and stream.field in used_fields]
        counts.add(min((stream.codebooks or 0 for stream in residual), default=0))
    if len(counts) > 1 and min(counts):
        return (
            f". Take the first codebooks of each with --codebooks {min(counts)}, or codebooks={min(counts)}"
        )
    return ""
