"""Text as people save it, and text that is safe to show."""

from wdsproc.core.errors import UsageError

# With more code pages to choose from, short Western text is misread. `--encoding` is for those.
_GUESSES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def detect_encoding(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, include_encodings=_GUESSES, compat_names=False, max_bytes=len(data) + 1)
    return found["encoding"] or "utf-8"


def text_of(data: bytes, encoding: str | None = None) -> str:
    """Raises UnicodeError."""
    return data.decode(encoding or detect_encoding(data))


def require_encoding(name: str | None) -> None:
    try:
        b"a".decode(name or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name} is not a text encoding that Python knows") from None


def is_unicode(text: str) -> bool:
    """JSON can spell half a surrogate pair, which neither Arrow nor a tokenizer takes."""
    return text.isascii() or text == text.encode(errors="replace").decode()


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
