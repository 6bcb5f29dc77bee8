"""Splitting a member's name into its key and its field.

As in webdataset, the key runs up to the first dot after the last slash, so `a.1/b.en.flac` has the key
`a.1/b` and the field `en.flac`.
"""

import re

# This finds a Mac's folder of attributes at any depth, and a name such as `__meta__` at the top.
_JUNK_FOLDER = re.compile(r"(^|/)__MACOSX/|^(\./)?__[^/]*__(/|$)")
_JUNK_FILES = ("thumbs.db", "desktop.ini")
DOCUMENT_NAME = re.compile(
    r"((readme|licen[cs]e)([-_.][a-z]+)?|copying|notice|changelog|metadata|manifest|sizes)"
    r"\.(md|markdown|txt|rst|html|pdf|csv|tsv|jsonl?)",
    re.IGNORECASE,
)
"""Matches the names of files that usually describe a whole shard, though they could be a sample's member."""


def split_name(name: str) -> tuple[str, str] | None:
    """Return the key and the field, whose extension is put in lower case. Return None for a junk file."""
    folder, slash, file_name = name.rpartition("/")
    stem, _, field = file_name.partition(".")
    if not stem or not field or file_name.lower() in _JUNK_FILES:
        return None
    if "__" in name and _JUNK_FOLDER.search(name):  # The first test spares most names the second.
        return None
    if not field.islower():
        prefix, dot, extension = field.rpartition(".")
        field = prefix + dot + extension.lower()
    return folder + slash + stem, field


def all_in_samples(lines: str, width: int) -> frozenset[str] | None:
    """The fields of names, one a line, that come in like groups of `width`. None if any may be junk."""
    parts = [split_name(name) for name in lines.split("\n", width)[:width]]
    fields = frozenset(part[1] for part in parts if part)
    if len(fields) < width or any(name.endswith(f".{f.lower()}") for name in _JUNK_FILES for f in fields):
        return None
    if "__" in lines and any(map(_JUNK_FOLDER.search, lines.split("\n"))):
        return None
    return None if width == 1 and DOCUMENT_NAME.search(lines) else fields
