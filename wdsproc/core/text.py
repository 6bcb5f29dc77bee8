"""Text as people save it, and text that is safe to show."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Another script's code page, or damaged UTF-8. Read as Windows-1252, either would be silent nonsense.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def guess_encoding(data: bytes, whole: bool = True) -> str:
    """By the byte-order mark, else the first of UTF-16, UTF-8 and Windows-1252 that fits, else UTF-8."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > min(len(data), 400) // 4 and min(even, odd) == 0:
        return "utf-16-le" if odd else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data, final=whole)
    except UnicodeDecodeError:
        return "utf-8" if _NOT_WESTERN.search(data) else "cp1252"
    return "utf-8"


def decode_text(data: bytes) -> str:
    """Raises UnicodeDecodeError if the bytes are text in none of the encodings we know."""
    if data.isascii() and b"\0" not in data:
        return data.decode()
    return data.decode(guess_encoding(data))


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a tar cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"
