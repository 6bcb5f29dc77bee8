"""A quick proof that a local tar is flawless, with its headers checked in bulk.

It can only say yes. Whatever it does not expect, harmless or not, is left to the scanner.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wdsproc.core import limits
from wdsproc.tar.headers import BLOCK, RECORD, parse_extension, parse_header
from wdsproc.tar.keys import all_in_samples

_HEADERS_AT_ONCE = 400  # few enough to stay in the cache
_FILE, _FOLDER, _PAX = map(ord, "05x")
_TIMES = re.compile(rb"([0-9]+ [acm]time=[0-9.]+\n)+")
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
    walk = _Walk(descriptor)
    while not walk.ended:
        batch = walk.batch()
        found = None if batch is None else _checked_names(*batch)
        if found is None:
            return None
        names += found
    rest = os.pread(descriptor, 2 * BLOCK + RECORD, walk.position)
    whole = 2 * BLOCK <= len(rest) < 2 * BLOCK + RECORD and len(rest) % BLOCK == 0
    return names if whole and rest == bytes(len(rest)) else None


class _Walk:
    """From header to header, trusting each size until its batch is checked."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.position, self.ended = descriptor, 0, False
        # webdataset puts a PAX header with a time before every member. By size: the last such header,
        # and a test for records laid out as its are, which is far quicker than parsing them.
        self.harmless: dict[int, tuple[bytes, Callable[[bytes, int], object]]] = {}

    def batch(self) -> tuple[list[bytes], dict[int, bytes]] | None:
        """Header blocks, and the long names that go with some."""
        descriptor, harmless, most = self.descriptor, self.harmless, limits.MEMBER_BYTES
        blocks: list[bytes] = []
        long_names: dict[int, bytes] = {}
        # One read takes in a small member, such as a caption, and the header after it.
        reach = (7 if harmless else 3) * BLOCK
        chunk, start, at, extended = b"", self.position, 0, False
        while extended or len(blocks) < _HEADERS_AT_ONCE:
            if at >= len(chunk):
                start, at = start + at, 0
                chunk = os.pread(descriptor, reach, start)
            block = chunk[at : at + BLOCK]
            try:
                size, kind = int(block[124:135], 8), block[156]
            except (ValueError, IndexError):
                self.ended = True
                break
            if (kind == _FILE and 0 <= size <= most) or (kind == _FOLDER and not size):
                blocks.append(block)
                extended = False
            elif extended or not 0 < size < RECORD:
                return None
            else:
                extended, known = True, harmless.get(size)
                if kind == _PAX and known and known[1](chunk, at + BLOCK):
                    if block != known[0]:
                        blocks.append(block)
                else:
                    records = self._records(block, os.pread(descriptor, size, start + at + BLOCK))
                    if records is None:
                        return None
                    blocks.append(block)
                    if b"path" in records:
                        long_names[len(blocks)] = records[b"path"]
            at += (size + 2 * BLOCK - 1) & -BLOCK
        self.position = start + at
        return None if extended else (blocks, long_names)

    def _records(self, block: bytes, data: bytes) -> dict[bytes, bytes] | None:
        kind = block[156:157]
        records = parse_extension(kind, data) if kind in (b"x", b"L") else None
        if records is None or any(key == b"size" or b"sparse" in key for key in records):
            return None
        if _TIMES.fullmatch(data):
            layout = re.sub(rb"(?<==)[0-9.]+", lambda time: b"[0-9.]{%d}" % len(time[0]), data)
            self.harmless[len(data)] = block, re.compile(layout).match
        return records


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
