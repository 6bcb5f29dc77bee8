"""The samples of our own tars, which need none of the scanner's care once their hash is checked."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.tar.headers import BLOCK, decode_name, parse_pax

# Parsing an .npy header costs more than all the rest of a short sample, and few are distinct.
_layouts: dict[bytes, tuple[np.dtype, tuple[int, ...], str, int]] = {}
_MAX_LAYOUTS = 20_000
_DOCUMENTS = fields.JSON | fields.TEXT
# `pack` and `tokenize` write UTF-8. Only `repair`, which copies bytes, can have stored other text.
_CONVERT_ADVICE = "convert the source's text to UTF-8 and repair it again, or tokenize it with --encoding"


@dataclass(slots=True)
class StoredSample:
    """`members` is by field."""

    key: str
    offset: int
    members: dict[str, bytes]

    def array(self, field: str) -> np.ndarray:
        """Read-only, over the member's own memory."""
        if field not in self.members:
            raise DataError("incomplete_sample", f"{self.key} has no {field}")
        return _view_array(self.members[field])

    def metadata(self) -> Any:
        field = fields.json_field(self.members)
        only = {field: self.members[field]} if field in self.members else {}
        return StoredSample(self.key, self.offset, only).documents().get(field, {})

    def documents(self, caption_fields: Iterable[str] = ()) -> dict[str, Any]:
        """The members that hold JSON or text, by field, as `find_captions` takes them."""
        parsed = {}
        for field, data in self.members.items():
            kind = fields.extension(field)
            if kind in _DOCUMENTS or (field in caption_fields and kind != "npy"):
                try:
                    text = fields.read_text(data, advice=_CONVERT_ADVICE)
                    parsed[field] = fields.parse_json(text) if kind in fields.JSON else text
                except DataError as error:
                    raise DataError(error.code, f"{self.key}.{field}: {error.detail}") from error
        return parsed


def samples_in(tar: BinaryIO) -> Iterator[StoredSample]:
    """Up to the end marker, or the end. Raises ValueError for what is no header of ours."""
    sample, start = None, 0
    extended: dict[bytes, bytes] = {}
    while (header := tar.read(BLOCK)) and header[0]:
        size = int(header[124:135], 8)
        content, end = tar.read(size), tar.seek(-size % BLOCK, 1)
        if header[156:157] == b"x":
            extended = parse_pax(content) or {}
            continue
        name, extended = decode_name(extended.get(b"path") or header[:100].partition(b"\0")[0]), {}
        dot = name.find(".", name.rfind("/") + 1)
        if sample is None or sample.key != name[:dot]:
            if sample:
                yield sample
            sample = StoredSample(name[:dot], start, {})
        field, start = name[dot + 1 :], end
        sample.members[field if field.islower() else fields.stem(field) + fields.extension(field).lower()] = (
            content
        )
    if sample:
        yield sample


def _view_array(data: bytes) -> np.ndarray:
    head = data[: 10 + int.from_bytes(data[8:10], "little") + 2 * (data[6:7] != b"\1")]
    layout = _layouts.get(head)
    if layout is None or layout[3] != len(data):
        dtype, shape = fields.npy_layout(data)
        if len(_layouts) > _MAX_LAYOUTS:
            _layouts.clear()
        layout = _layouts[head] = dtype, shape, "F" if b"'fortran_order': True" in head else "C", len(data)
    dtype, shape, order, size = layout
    return np.ndarray(shape, dtype, data, size - math.prod(shape) * dtype.itemsize, order=order)  # type: ignore[arg-type]
