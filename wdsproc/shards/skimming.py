"""A quick proof that a local tar is flawless, with its headers checked in bulk.

It can only say yes. Whatever it does not expect, harmless or not, is left to the scanner.
"""

import os
import re
from typing import NamedTuple

import numpy as np

from wdsproc.core import limits
from wdsproc.shards.grouping import all_in_samples
from wdsproc.shards.headers import BLOCK, RECORD, parse_extension, parse_header

_HEADERS_AT_ONCE = 400  # few enough to stay in the cache
_FILE, _FOLDER, _PAX, _LONG_NAME = b"05xL"
_OCTAL_PLACES = 8 ** np.arange(5, -1, -1)
_SIZE_AND_CHECKSUM = np.r_[124:135, 148:154]
_KEY = re.compile(rb"^((?:.*/)?[^./\n]+)\.", re.MULTILINE)


class Skimmed(NamedTuple):
    samples: int
    fields: frozenset[str]


def skim(path: str) -> Skimmed | None:
    """None unless the scanner would find no problem, and every sample has the same fields in one order."""
    try:
        with open(path, "rb", buffering=0) as file:
            names = _names(file.fileno())
    except (OSError, OverflowError):
        return None
    return _samples(names) if names else None


def _names(descriptor: int) -> list[bytes] | None:
    """Of the regular files."""
    names: list[bytes] = []
    position, ended = 0, False
    while not ended:
        blocks: list[bytes] = []
        long_names: dict[int, bytes] = {}
        extension = False
        while extension or len(blocks) < _HEADERS_AT_ONCE:
            block = os.pread(descriptor, BLOCK, position)
            try:
                size, kind = int(block[124:135], 8), block[156]
            except (ValueError, IndexError):
                ended = True
                break
            if kind != _FILE or size > limits.MEMBER_BYTES or size < 0:
                if kind in (_PAX, _LONG_NAME) and 0 < size < RECORD and not extension:
                    records = parse_extension(block[156:157], os.pread(descriptor, size, position + BLOCK))
                    if records is None or any(key == b"size" or b"sparse" in key for key in records):
                        return None
                    if b"path" in records:
                        long_names[len(blocks) + 1] = records[b"path"]
                elif kind != _FOLDER or size:
                    return None
            extension = kind != _FILE and kind != _FOLDER
            blocks.append(block)
            position += (size + 2 * BLOCK - 1) & -BLOCK
        found = None if extension else _checked_names(blocks, long_names)
        if found is None:
            return None
        names += found
    rest = os.pread(descriptor, 2 * BLOCK + RECORD, position)
    whole = 2 * BLOCK <= len(rest) < 2 * BLOCK + RECORD and len(rest) % BLOCK == 0
    return names if whole and rest == bytes(len(rest)) else None


def _checked_names(blocks: list[bytes], long_names: dict[int, bytes]) -> list[bytes] | None:
    data = b"".join(blocks)
    if len(data) != BLOCK * len(blocks):
        return None
    rows = np.frombuffer(data, np.uint8).reshape(-1, BLOCK)
    digits = rows[:, _SIZE_AND_CHECKSUM] - ord("0")
    # Halves, as 256 bytes are the most that cannot overflow 16 bits, in which numpy sums fastest.
    sums = rows.reshape(-1, 2, BLOCK // 2).sum(2, dtype=np.uint16).sum(1, dtype=np.int64)
    sums += 8 * ord(" ") - rows[:, 148:156].sum(1, dtype=np.int64)
    ends = rows[:, 135] & ~np.uint8(ord(" ")) | rows[:, 154]
    if (digits > 7).any() or ends.any() or (sums != digits[:, -6:] @ _OCTAL_PLACES).any():
        return None
    names: list[bytes] = rows[:, :100].copy().view("S100").ravel().tolist()
    for row in np.flatnonzero(rows[:, 345]):  # ustar's folder prefix
        header = parse_header(blocks[row])
        names[row] = header.name if header else b""
    for number, name in long_names.items():
        names[number] = name
    files = rows[:, 156] == _FILE
    return names if files.all() else [names[row] for row in np.flatnonzero(files).tolist()]


def _samples(names: list[bytes]) -> Skimmed | None:
    text = b"\n".join(names)
    first = _KEY.match(names[0])
    if first is None or b"\0" in text or text.count(b"\n") != len(names) - 1:
        return None
    width = next((n for n, name in enumerate(names) if not name.startswith(first[0])), len(names))
    endings = [name[len(first[1]) :] for name in names[:width]]
    keys = _KEY.findall(b"\n".join(names[::width]))
    if len(set(keys)) * width != len(names) or len({ending.lower() for ending in endings}) != width:
        return None
    for number, ending in enumerate(endings):
        if b"/" in ending or (ending + b"\n").join(keys) + ending != b"\n".join(names[number::width]):
            return None
    try:
        fields = all_in_samples(text.decode(), width)
    except UnicodeDecodeError:
        return None
    return None if fields is None else Skimmed(len(keys), fields)
