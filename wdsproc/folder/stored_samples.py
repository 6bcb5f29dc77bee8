"""Reading samples out of the tars that wdsproc wrote.

Once such a tar's hash is checked, it needs none of the care that `tar/scanner.py` gives to input shards.
This code runs for every sample that `load` and `export` read, so it does as little as it can.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD, make_clip_ids
from wdsproc.tar.headers import BLOCK, decode_name, parse_pax

# These are the places of the fields in a tar header.
_NAME = slice(0, 100)
_OCTAL_SIZE = slice(124, 135)
_TYPE = slice(156, 157)
_PAX_TYPE = b"x"  # Such a member holds the long name of the member that follows it.

# An .npy file begins with a magic string, its version, and the length of the header that follows.
_NPY_MAJOR_VERSION = slice(6, 7)
_NPY_HEADER_LENGTH = slice(8, 10)
_NPY_1_PREFIX_BYTES = 10
_NPY_2_PREFIX_BYTES = 12  # From version 2 on, the length takes four bytes.

_DOCUMENT_EXTENSIONS = fields.JSON | fields.TEXT
# `pack` and `tokenize` write UTF-8. Only `repair`, which copies bytes, can have stored other text.
_CONVERT_ADVICE = "convert the source's text to UTF-8 and repair it again, or tokenize it with --encoding"


class _ArrayLayout(NamedTuple):
    """How the values lie in an .npy file of `file_size` bytes. They begin at `offset`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    offset: int
    file_size: int


# Parsing an .npy header costs more than all the rest of a short sample, and few headers are distinct.
_layouts_by_header: dict[bytes, _ArrayLayout] = {}
_MAX_CACHED_LAYOUTS = 20_000


@dataclass(slots=True)
class StoredSample:
    """One sample of an output shard.

    Attributes:
        key: The sample's key.
        offset: Where its first header begins in the bytes that were read.
        members: The content of each member, by field.
        clip_captions: The captions that a table has given the sample, if it has CLIP ids. Few readers need
            the ids, so their member is then empty, and `array` makes them when it is asked.
    """

    key: str
    offset: int
    members: dict[str, bytes]
    clip_captions: list[str] | None = None

    def array(self, field: str) -> np.ndarray:
        """Return an .npy member as a read-only array over the member's own memory."""
        if field not in self.members:
            raise DataError("incomplete_sample", f"{self.key} has no {field}")
        if field == CLIP_FIELD and self.clip_captions is not None:
            ids, _ = make_clip_ids(self.clip_captions)
            ids.flags.writeable = False
            return ids
        return _view_array(self.members[field])

    def metadata(self) -> Any:
        """Return the sample's own JSON, parsed, or an empty dict if it has none."""
        field = fields.json_field(self.members)
        if field not in self.members:
            return {}
        json_only = StoredSample(self.key, self.offset, {field: self.members[field]})
        return json_only.documents()[field]

    def documents(self, caption_fields: Iterable[str] = ()) -> dict[str, Any]:
        """Return the members that hold JSON, parsed, and those that hold text, decoded, by field.

        A member with any other extension but `npy` is read as text if `caption_fields` names it. The result
        has the form in which `samples/captions.py` looks for captions.
        """
        parsed = {}
        for field, data in self.members.items():
            extension = fields.extension(field)
            if extension in _DOCUMENT_EXTENSIONS or (field in caption_fields and extension != "npy"):
                try:
                    text = fields.read_text(data, advice=_CONVERT_ADVICE)
                    if extension in fields.JSON:
                        parsed[field] = fields.parse_json(text)
                    else:
                        parsed[field] = text
                except DataError as error:
                    raise DataError(error.code, f"{self.key}.{field}: {error.detail}") from error
        return parsed


def read_stored_samples(tar: BinaryIO) -> Iterator[StoredSample]:
    """Yield a tar's samples, up to its end marker or the end of the file.

    Raise ValueError at a block that is no header as wdsproc writes them.
    """
    sample = None
    member_start = 0  # A member begins at its pax header, if it has one.
    pax_fields: dict[bytes, bytes] = {}
    while header := tar.read(BLOCK):
        if not header[0]:  # The end marker is all zeros.
            break
        size = int(header[_OCTAL_SIZE], 8)
        content = tar.read(size)
        member_end = tar.seek(-size % BLOCK, 1)  # This skips the padding.
        if header[_TYPE] == _PAX_TYPE:
            pax_fields = parse_pax(content) or {}
            continue
        name = decode_name(pax_fields.get(b"path") or header[_NAME].partition(b"\0")[0])
        pax_fields = {}

        # The key ends at the first dot after the last slash.
        dot = name.find(".", name.rfind("/") + 1)
        key = name[:dot]
        field = name[dot + 1 :]
        if not field.islower():
            field = fields.stem(field) + fields.extension(field).lower()

        if sample is None or sample.key != key:
            if sample:
                yield sample
            sample = StoredSample(key, member_start, {})
        sample.members[field] = content
        member_start = member_end
    if sample:
        yield sample


def _view_array(data: bytes) -> np.ndarray:
    """Return the array in the bytes of an .npy file, without copying it."""
    prefix_bytes = _NPY_1_PREFIX_BYTES if data[_NPY_MAJOR_VERSION] == b"\1" else _NPY_2_PREFIX_BYTES
    header = data[: prefix_bytes + int.from_bytes(data[_NPY_HEADER_LENGTH], "little")]
    layout = _layouts_by_header.get(header)
    if layout is None or layout.file_size != len(data):
        layout = _parse_layout(data, header)
        if len(_layouts_by_header) > _MAX_CACHED_LAYOUTS:
            _layouts_by_header.clear()
        _layouts_by_header[header] = layout
    return np.ndarray(layout.shape, layout.dtype, data, layout.offset, order=layout.order)


def _parse_layout(data: bytes, header: bytes) -> _ArrayLayout:
    """Return the layout of an .npy file that begins with this header."""
    dtype, shape = fields.npy_layout(data)
    value_bytes = math.prod(shape) * dtype.itemsize
    return _ArrayLayout(
        dtype=dtype,
        shape=shape,
        order="F" if b"'fortran_order': True" in header else "C",
        offset=len(data) - value_bytes,
        file_size=len(data),
    )
