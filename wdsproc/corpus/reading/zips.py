"""Reading a recording that a table names as `file.zip:offset:length`, as fairseq's tables do."""

import zipfile
import zlib
from bisect import bisect_right
from typing import NamedTuple

from wdsproc.core.errors import DataError, first_line
from wdsproc.corpus.reading.content import read_file


class _ZipMember(NamedTuple):
    """One entry of a zip's directory. `header_offset` comes first, so that members sort by it."""

    header_offset: int
    size: int
    checksum: int
    is_uncompressed: bool
    name: str


class ZipReader:
    """Reads members by offset and length. Each zip's own directory shows whether those numbers are right."""

    def __init__(self) -> None:
        self._members_by_zip: dict[str, list[_ZipMember]] = {}

    def read(self, path: str, offset: int, length: int) -> tuple[str, bytes]:
        """Return the name and the bytes of the member whose data starts at `offset`."""
        cell = f"{path}:{offset}:{length}"
        members = self._list_members(path)
        # A member's data follows its header, so the member is the last one whose header lies before `offset`.
        members_before = bisect_right(members, (offset,))
        if not members_before:
            raise DataError("bad_row", f"{cell} lies before the zip's first member")
        member = members[members_before - 1]
        if not member.is_uncompressed:
            raise DataError("bad_row", f"{cell}: {member.name} is compressed; make the zip with `zip -0`")
        if member.size != length:
            raise DataError(
                "bad_row", f"{cell} is not a member: the one there, {member.name}, has {member.size} bytes"
            )
        data = read_file(path, offset, length)
        if zlib.crc32(data) != member.checksum:
            raise DataError(
                "bad_row", f"{cell} fails the checksum of {member.name}: wrong offset, or damaged zip"
            )
        return member.name, data

    def _list_members(self, path: str) -> list[_ZipMember]:
        if path in self._members_by_zip:
            return self._members_by_zip[path]
        try:
            with zipfile.ZipFile(path) as archive:
                infos = archive.infolist()
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise DataError("bad_row", f"cannot read {path} as a zip: {first_line(error)}") from error
        members = sorted(
            _ZipMember(
                header_offset=info.header_offset,
                size=info.file_size,
                checksum=info.CRC,
                is_uncompressed=info.compress_type == zipfile.ZIP_STORED,
                name=info.filename,
            )
            for info in infos
        )
        self._members_by_zip[path] = members
        return members
