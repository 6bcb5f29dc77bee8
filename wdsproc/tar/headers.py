"""Parsing the header blocks of a tar, in the ustar, GNU and PAX formats.

A tar is a series of entries, each a header block followed by content that is padded to whole blocks. Two
blocks of zeros are the end marker. What does not fit in a header, such as a long name, stands in an extended
header, which is an entry of its own before the entry that it describes.
"""

import zlib
from typing import NamedTuple

BLOCK = 512
RECORD = 20 * BLOCK  # By default, a tar is padded to a multiple of this.
MAGIC = b"ustar"
MAGIC_AT = 257
NAME_BYTES = 100

# These are the kinds of entry, as a header's type flag gives them.
FILE_KINDS = (b"0", b"\0", b"7")
HARD_LINK = b"1"
SYMBOLIC_LINK = b"2"
FOLDER = b"5"
SPARSE_FILE = b"S"
GLOBAL_PAX = b"g"
GNU_LONG_NAME = b"L"
GNU_LONG_LINK = b"K"
# `x` is PAX's extended header, and `X` is the form that Solaris writes.
EXTENSION_KINDS = (b"x", b"X", GLOBAL_PAX, GNU_LONG_NAME, GNU_LONG_LINK)
# `3` and `4` are devices, and `6` is a named pipe.
KINDS_WITHOUT_CONTENT = (HARD_LINK, SYMBOLIC_LINK, b"3", b"4", FOLDER, b"6")

# These are the places of the fields in a header block.
_NAME = slice(0, NAME_BYTES)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = slice(156, 157)
_LINK_AT = 157
_LINK = slice(_LINK_AT, MAGIC_AT)
_MAGIC = slice(MAGIC_AT, MAGIC_AT + 6)
_PREFIX_AT = 345
_PREFIX = slice(_PREFIX_AT, 500)

_POSIX_MAGIC = MAGIC + b"\0"  # GNU's headers have a space here, and no prefix.
_ADLER_MODULUS = 65521
_ASCII = bytes(range(128))
_BLANK_CHECKSUM = 8 * ord(" ")  # The checksum is summed as though its own field held spaces.
_BASE_256_MARK = 0x80
_MAX_PAX_LENGTH_DIGITS = 12
_MAX_PAX_SIZE_DIGITS = 24


class Header(NamedTuple):
    """What a header says of its entry. `kind` is the type flag, and `link` is the target of a link."""

    name: bytes
    kind: bytes
    size: int
    link: bytes


def parse_header(block: bytes) -> Header | None:
    """Parse a header block. Return None unless the block is whole and its checksum is right."""
    if len(block) != BLOCK:
        return None
    checksum_field = block[_CHECKSUM]
    stated_sum = _parse_number(checksum_field)
    size = _parse_number(block[_SIZE])
    if stated_sum is None or size is None:
        return None

    # The low half of Adler-32 is 1 plus the sum of the bytes, and is several times faster than `sum`.
    # It is kept below a modulus, so the sums are compared modulo that.
    block_sum = (zlib.adler32(block) & 0xFFFF) - 1
    actual_sum = block_sum - sum(checksum_field) + _BLANK_CHECKSUM
    if (actual_sum - stated_sum) % _ADLER_MODULUS:
        # Some old tars summed signed bytes, so that each byte above 127 counted for 256 less.
        other_fields = block[: _CHECKSUM.start] + block[_CHECKSUM.stop :]
        high_byte_count = len(other_fields.translate(None, _ASCII))
        signed_sum = actual_sum - 256 * high_byte_count
        if (signed_sum - stated_sum) % _ADLER_MODULUS:
            return None

    # Each field of text ends at its first zero byte.
    name = block[_NAME].partition(b"\0")[0]
    if block[_PREFIX_AT] and block[_MAGIC] == _POSIX_MAGIC:
        name = block[_PREFIX].partition(b"\0")[0] + b"/" + name
    link = b""
    if block[_LINK_AT]:
        link = block[_LINK].partition(b"\0")[0]
    kind = block[_KIND]
    return Header(name, kind, size, link)


def parse_extension(kind: bytes, data: bytes) -> dict[bytes, bytes] | None:
    """Return the content of an extended header as PAX records, or None if it is malformed."""
    if kind == GNU_LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    if kind == GNU_LONG_LINK:
        return {b"linkpath": data.partition(b"\0")[0]}
    return parse_pax(data)


def parse_pax(data: bytes) -> dict[bytes, bytes] | None:
    """Parse records of the form `LENGTH KEY=VALUE\\n`. Return None if any of them is malformed.

    `LENGTH` counts the whole record, with its own digits.
    """
    records = {}
    position = 0
    while position < len(data) and data[position]:
        digits = data[position : position + _MAX_PAX_LENGTH_DIGITS].partition(b" ")[0]
        if not digits.isdigit():
            return None
        end = position + int(digits)
        key_start = position + len(digits) + 1
        key, equals_sign, value = data[key_start:end].partition(b"=")
        if not equals_sign or not value.endswith(b"\n") or end > len(data):
            return None
        records[key] = value[:-1]
        position = end
    size = records.get(b"size", b"0")
    if not size.isdigit() or len(size) > _MAX_PAX_SIZE_DIGITS:
        return None
    return records


def apply_extension(header: Header, records: dict[bytes, bytes]) -> Header:
    """Return the header with the values that its extended headers give in place of its own."""
    name = records.get(b"path", header.name)
    kind = header.kind
    if any(key.startswith(b"GNU.sparse.") for key in records):
        name = records.get(b"GNU.sparse.name", name)
        kind = SPARSE_FILE
    size = int(records.get(b"size", header.size))
    link = records.get(b"linkpath", header.link)
    return Header(name, kind, size, link)


def decode_name(name: bytes) -> str:
    """Decode a member's name as UTF-8, or as Latin-1 if it is not valid UTF-8."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("latin-1")


def _parse_number(field: bytes) -> int | None:
    """Return the value of a numeric field, which is in octal, or None if the field holds no number."""
    if field[0] == _BASE_256_MARK:  # GNU writes sizes of 8 GiB and more in base 256.
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if not digits:
        return 0
    if not digits.isdigit():
        return None
    try:
        return int(digits, 8)
    except ValueError:  # It has an 8 or a 9.
        return None
