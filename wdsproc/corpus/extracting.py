"""Extracting a zip or a tar. An archive that holds too much is refused before much of it is written."""

import bz2
import copy
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import OverLimitError, UsageError, first_line

_DISK_BLOCK_BYTES = 4096  # Even the smallest file or folder is taken to need this much.
_UTF8_FLAG = 0x800
_USUAL_RATIO = 4  # An archive of audio unpacks to less than this many times its size.
_READ_BYTES = 1 << 20
_PROBE_BYTES = 4096
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    KeyError,  # tarfile raises this for a hard link to a member that is not there.
    OverflowError,
    RuntimeError,
    OSError,
    ValueError,
)


def extract(path: str, folder: Path) -> None:
    """Extract the archive at `path` into `folder`, which lies under TMPDIR. Any failure is a UsageError."""
    try:
        if path.lower().endswith(".zip"):
            _unzip(path, folder)
        else:
            _untar(path, folder)
    except OverLimitError as error:
        raise OverLimitError(f"cannot unpack {path}: {error}") from error
    except _ARCHIVE_ERRORS as error:
        place = ""
        if getattr(error, "errno", None):  # The disk may be at fault, so the user must know which one.
            place = f" under {folder} (see TMPDIR)"
        raise UsageError(f"cannot unpack {path}{place}: {first_line(error)}") from error


class _Allowance:
    """How much one archive may unpack to: no more than the limit, and no more than the disk has room for."""

    def __init__(self, path: str, folder: Path) -> None:
        self._max_bytes = limits.max_unpacked_bytes(os.path.getsize(path))
        self._disk = shutil.disk_usage(folder)

    def require_within_limit(self, unpacked_bytes: int) -> None:
        if unpacked_bytes > self._max_bytes:
            raise OverLimitError(
                f"it holds more than {limits.describe_unpacked_limit()}; "
                "if that is right, unpack it yourself and pack the folder"
            )

    def require_room(self, unpacked_bytes: int) -> None:
        # Some network and FUSE file systems give no sizes at all.
        if self._disk.total and unpacked_bytes > self._disk.free:
            raise OverLimitError(
                f"it needs at least {unpacked_bytes / 1e6:,.0f} MB, but the folder for temporary files has "
                f"{self._disk.free / 1e6:,.0f} MB free; set TMPDIR to a folder with more room"
            )


def _unzip(path: str, folder: Path) -> None:
    """Extract a zip, whose directory states all sizes in advance. zipfile writes no more than it states."""
    allowance = _Allowance(path, folder)
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        for member in members:
            member.filename = _name_in_zip(member)
        unpacked_bytes = sum(max(member.file_size, _DISK_BLOCK_BYTES) for member in members)
        allowance.require_within_limit(unpacked_bytes)
        allowance.require_room(unpacked_bytes)
        for member in members:
            if member.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
                _require_stated_size(archive, member)
            extracted_path = archive.extract(member, folder)
            # A rerun goes by a file's time to see whether the file has changed. zipfile sets the time of
            # extraction, which differs in every run, so the checksum is stored as the time.
            os.utime(extracted_path, ns=(member.CRC, member.CRC))


def _name_in_zip(member: zipfile.ZipInfo) -> str:
    """Return the name that a member was meant to have.

    Some Windows tools separate folders with backslashes. macOS and Linux tools write UTF-8 without the flag
    that says so, which zipfile then reads as code page 437.
    """
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _require_stated_size(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Refuse a bzip2 or LZMA member that holds more than it states.

    With those methods zipfile unpacks all that it has read into memory, and only then cuts it to the stated
    size. LZMA is safe in small reads. A few bytes of bzip2 can hold gigabytes, so `bz2` reads that itself.
    """
    probe = copy.copy(member)
    del probe.CRC  # Without this attribute, zipfile does not verify the checksum.
    if member.compress_type == zipfile.ZIP_BZIP2:
        probe.compress_type = zipfile.ZIP_STORED
        probe.file_size = member.compress_size
    else:
        probe.file_size = member.file_size + 1
    with archive.open(probe) as file:
        content: Any = file
        if member.compress_type == zipfile.ZIP_BZIP2:
            content = bz2.open(file)  # noqa: SIM115
        size = 0
        while block := content.read(_PROBE_BYTES):
            size += len(block)
            if size > member.file_size:
                raise zipfile.BadZipFile(
                    f"{member.filename!r} holds more than the {member.file_size:,} bytes that it states"
                )


def _untar(path: str, folder: Path) -> None:
    """Extract a tar, whose sizes come to light only as it is read.

    To measure every tar first would decompress it twice. So that is done only once a tar turns out to hold
    more than audio would, and before the member that shows it is written.
    """
    packed_bytes = os.path.getsize(path)
    allowance = _Allowance(path, folder)
    allowance.require_room(packed_bytes)
    is_measured = False
    with _open_tar(path) as tar:
        for member, unpacked_bytes in _tar_members(tar, allowance):
            if not is_measured and unpacked_bytes > _USUAL_RATIO * packed_bytes:
                _measure_tar(path, allowance)
                is_measured = True
            allowance.require_room(unpacked_bytes)
            tar.extract(member, folder, set_attrs=member.isfile(), filter="data")
        _require_clean_end(tar, allowance)


def _open_tar(path: str) -> tarfile.TarFile:
    return tarfile.open(path, tarinfo=_BoundedTarInfo)


def _measure_tar(path: str, allowance: _Allowance) -> None:
    """Read all headers of a tar without writing anything, and refuse it if it holds too much."""
    with _open_tar(path) as tar:
        total = max(unpacked_bytes for _, unpacked_bytes in _tar_members(tar, allowance))
    allowance.require_room(total)


def _tar_members(tar: tarfile.TarFile, allowance: _Allowance) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each member, with the bytes that it and all earlier members unpack to."""
    unpacked_bytes = 0
    while member := tar.next():
        # tarfile keeps every member that it has read, which would fill the memory.
        tar.members.clear()  # type: ignore[attr-defined]
        if tar.offset < member.offset_data:
            raise tarfile.ReadError(f"{member.name!r} states a negative size")
        # A sparse member has two sizes: that of the file with its holes, and that of its extents of data.
        extents: Any = member.sparse or []
        extent_bytes = sum(abs(length) for _, length in extents)
        unpacked_bytes += max(member.size, extent_bytes, _DISK_BLOCK_BYTES)
        # The offset in the tar also counts headers, which are read but not written.
        allowance.require_within_limit(max(unpacked_bytes, tar.offset))
        yield member, unpacked_bytes


def _require_clean_end(tar: tarfile.TarFile, allowance: _Allowance) -> None:
    """Refuse a tar unless zeros, and only zeros, follow its last member.

    tarfile takes a cut or a bad header for the end. Reading to the end also verifies the compression.
    """
    stream: Any = tar.fileobj
    damage_error = tarfile.ReadError(f"it is cut or damaged at byte {tar.offset}: fetch it again")
    block = stream.read(_READ_BYTES)
    if not block:
        raise damage_error
    while block:
        if block != bytes(len(block)):
            raise damage_error
        allowance.require_within_limit(stream.tell())
        block = stream.read(_READ_BYTES)


class _BoundedTarInfo(tarfile.TarInfo):
    """A member whose headers have a bound. tarfile would read a long name of any stated size into memory."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        stream = tar.fileobj
        tar.fileobj = _HeaderReader(stream)
        try:
            return super().fromtarfile(tar)
        finally:
            tar.fileobj = stream


class _HeaderReader:
    """Stands in for a tar's stream while one member's headers are read, and limits their bytes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._bytes_left = limits.TAR_HEADER_BYTES

    def tell(self) -> int:
        return self._stream.tell()

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._bytes_left:
            raise OverLimitError(
                f"the headers of one member are larger than the limit of {limits.TAR_HEADER_BYTES >> 20} MiB"
            )
        self._bytes_left -= size
        return self._stream.read(size)
