"""Read each sample's number of frames from the indexes, which a reader does before its first batch.

A line of an index looks like this, and only the numbers in `frames` are wanted:

    {"key": "a", "offset": 0, "size": 4096, "frames": {"mimi.npy": 84, "hubert.npy": 335}, "source": {}}

Nearly always, all lines of a shard name the same fields. numpy then reads those numbers from all lines at
once, which is several times quicker than any parser. Every other index goes to the parser.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import defstruct

from wdsproc.folder import migration
from wdsproc.folder.records import parse_record
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import FramesRow, StoredShard, hash_index

# No text of a user can imitate this, because JSON puts a backslash before each quote inside a string.
_FRAMES_OPENING = b', "frames": {'
_MAX_DIGITS = 9  # So many always fit an int32.


class _IrregularIndex(Exception):
    """The lines of an index are not all laid out as its first is."""


def read_lengths(
    folder_state: FolderState, names: Iterable[str], fields: Sequence[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each shard's name and int32 `[samples]`: the frames of each sample's longest of `fields`.

    A field that a sample lacks counts as 0. Raise DataError for an index that does not fit its receipt.
    """
    for name, index in folder_state.read_index_files(names):
        if migration.index_lacks_frames(folder_state.recipe, folder_state.receipt_summaries[name]):
            _, rows = next(folder_state.read_indexes([name], FramesRow))
            yield name, np.max(_select_frames(rows, fields), axis=0)
        else:
            yield name, find_lengths(folder_state.shard(name), index, fields)


def find_lengths(shard: StoredShard, index: bytes | None, fields: Sequence[str]) -> np.ndarray:
    """Return the lengths that `read_lengths` gives for one shard, from the bytes of its index."""
    # The scan skips most bytes, so it needs the hash to vouch for them.
    if index and shard.index_xxh3 == hash_index(index):
        with suppress(_IrregularIndex):
            frames = _scan_frames(index, shard.count)
            zeros = np.zeros(shard.count, np.int32)
            return np.max([frames.get(field, zeros) for field in fields], axis=0)
    return np.max(_parse_frames(shard, index, fields), axis=0)


def _parse_frames(shard: StoredShard, index: bytes | None, fields: Sequence[str]) -> list[np.ndarray]:
    """Parse the index, and return int32 `[samples]` for each of the fields."""
    try:
        row_type = _define_row(tuple(fields))
    except ValueError:  # msgspec refuses some names, such as those with a quote.
        return _select_frames(shard.parse_index(index, FramesRow), fields)
    rows: list[Any] = shard.parse_index(index, row_type)
    getters = [attrgetter(f"frames.field{number}") for number in range(len(fields))]
    return [np.fromiter(map(getter, rows), np.int32, len(rows)) for getter in getters]


def _select_frames(rows: list[FramesRow], fields: Sequence[str]) -> list[np.ndarray]:
    """Return int32 `[samples]` for each of the fields."""
    return [np.array([row.frames.get(field, 0) for row in rows], np.int32) for field in fields]


@cache
def _define_row(fields: tuple[str, ...]) -> type:
    """Define a record with just these counts, which is the quickest to parse.

    A field such as `mimi.npy` cannot be the name of an attribute, so the attributes are numbered.
    """
    attributes = {f"field{number}": field for number, field in enumerate(fields)}
    zero_by_default = [(attribute, int, 0) for attribute in attributes]
    frames_type = defstruct("Frames", zero_by_default, rename=attributes, gc=False)
    return defstruct("LengthRow", [("frames", frames_type)], gc=False)


def _scan_frames(index: bytes, line_count: int) -> dict[str, np.ndarray]:
    """Return int32 `[lines]` for each field, by moving one cursor a line through all lines in step."""
    try:
        first_row = parse_record(index[: index.index(b"\n")], FramesRow)
    except ValueError as error:
        raise _IrregularIndex from error

    after_braces = np.flatnonzero(np.frombuffer(index, np.uint8) == ord("{")) + 1
    after_braces = after_braces[after_braces >= len(_FRAMES_OPENING)]
    cursors = after_braces[_has_text(index, after_braces - len(_FRAMES_OPENING), _FRAMES_OPENING)]
    if len(cursors) != line_count:  # An audio field may be named `frames` too.
        raise _IrregularIndex

    frames = {}
    separator = ""
    for field in first_row.frames:
        cursors = _skip_text(index, cursors, f"{separator}{json.dumps(field)}: ".encode())
        frames[field], cursors = _read_numbers(index, cursors)
        separator = ", "
    _skip_text(index, cursors, b"}")
    return frames


def _has_text(index: bytes, cursors: np.ndarray, text: bytes) -> np.ndarray:
    """Tell for each of the rising `cursors` whether `text` begins there, as bool `[cursors]`."""
    window_count = len(index) - len(text) + 1
    if not len(cursors) or cursors[-1] >= window_count:
        raise _IrregularIndex
    # The windows overlap, so that one begins at every byte and nothing is copied.
    windows = np.ndarray(window_count, f"S{len(text)}", buffer=index, strides=(1,))
    return windows[cursors] == text


def _skip_text(index: bytes, cursors: np.ndarray, text: bytes) -> np.ndarray:
    """Move the cursors past `text`, which must stand at each of them."""
    if not _has_text(index, cursors, text).all():
        raise _IrregularIndex
    return cursors + len(text)


def _read_numbers(index: bytes, cursors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole number at each cursor as int32 `[cursors]`, and the cursors after those numbers."""
    characters = np.frombuffer(index, np.uint8)
    numbers = np.zeros(len(cursors), np.int32)
    ends = cursors
    for _ in range(_MAX_DIGITS + 1):
        digits = characters.take(ends, mode="clip") - np.uint8(ord("0"))  # Lower characters wrap round.
        is_digit = digits < 10
        if not is_digit.any():
            return numbers, ends
        numbers = np.where(is_digit, 10 * numbers + digits, numbers)
        ends = ends + is_digit
    raise _IrregularIndex
