"""Turning bytes into text, and text that is safe to show.

One rule gives the encoding of a whole file, and nothing is guessed:

1. A byte-order mark decides.
2. Without one, a file that is valid UTF-8 is read as that.
3. Any other file is read in the encoding that `--encoding` names. Without the flag it is an error.
"""

import codecs
import io
from typing import BinaryIO

from wdsproc.core.errors import UsageError

ENCODING_ADVICE = "mend it, or name the encoding of the whole file with --encoding"
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
_BLOCK_BYTES = 1 << 20

# A stream decodes ahead of its reader, so its own error could not say which line is at fault. Bytes that do
# not decode become this character, which no valid text holds, and `require_text` finds it in its line.
UNDECODED = "\udcff"
_MARK_UNDECODED = "wdsproc.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: (UNDECODED, error.end))  # type: ignore[attr-defined]


class NotTextError(ValueError):
    """Bytes are not text in the encoding that the rule gives them. The message names the line."""


def text_of(data: bytes, named: str | None = None) -> str:
    """Decode a whole file, or raise NotTextError. `named` is the value of `--encoding`."""
    encoding = _encoding_of(io.BytesIO(data), named)
    text = data.decode(encoding, _MARK_UNDECODED)
    require_text(text, encoding)
    return text.removeprefix("\ufeff")


def text_stream(file: BinaryIO, named: str | None = None) -> io.TextIOWrapper:
    """Decode a seekable file as it is read, with its line ends unchanged.

    Reading never fails for a wrong encoding, so give `require_text` every part that is to be used.
    """
    encoding = _encoding_of(file, named)
    file.seek(0)
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    return io.TextIOWrapper(file, encoding, _MARK_UNDECODED, newline="")


def require_text(text: str, encoding: str, first_line: int = 1) -> None:
    """Raise NotTextError if some bytes of `text`, which begins on line `first_line`, were not text."""
    if UNDECODED in text:
        before = text.partition(UNDECODED)[0]
        fault = f"is not {encoding} text"
    elif "\0" in text:
        before = text.partition("\0")[0]
        fault = "holds zero bytes, as a hole in the file or UTF-16 without a byte-order mark does"
    else:
        return
    line = first_line + before.count("\n")
    raise NotTextError(f"line {line} {fault}")


def _encoding_of(file: BinaryIO, named: str | None) -> str:
    start = file.read(4)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if named is None or _is_utf8(file):
        return "UTF-8"
    if codecs.lookup(named).name in ("utf-16", "utf-32"):
        # These names leave the byte order to a mark, and there is none. Windows writes little-endian.
        return f"{codecs.lookup(named).name}-le"
    return named


def _is_utf8(file: BinaryIO) -> bool:
    """Tell whether the whole file is UTF-8 text. UTF-16 can pass for that, but for its zero bytes."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    file.seek(0)
    try:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            if "\0" in decoder.decode(block):
                return False
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def require_encoding(name: str | None) -> None:
    """Raise UsageError unless `name` is None or a text encoding."""
    try:
        b"a".decode(name or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name} is not a text encoding that Python knows") from None


def is_unicode(text: str) -> bool:
    """Tell whether the text is free of lone surrogates, which JSON can spell and tokenizers refuse."""
    return text.isascii() or text == text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a tar cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    """Put a number before its noun, as in `1 shard` and `1,200 shards`."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def duration(seconds: float) -> str:
    """Write a time in the largest unit that it fills."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"
