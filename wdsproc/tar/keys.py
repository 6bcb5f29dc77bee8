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
