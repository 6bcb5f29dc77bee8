"""A member's key and field. A key runs to the first dot of a name's last part, as in webdataset."""

import re

_JUNK_FOLDER = re.compile(r"(^|/)__MACOSX/|^(\./)?__[^/]*__(/|$)")
_JUNK_FILES = ("thumbs.db", "desktop.ini")
DOCUMENT_NAME = re.compile(
    r"((readme|licen[cs]e)([-_.][a-z]+)?|copying|notice|changelog|metadata|manifest|sizes)"
    r"\.(md|markdown|txt|rst|html|pdf|csv|tsv|jsonl?)",
    re.IGNORECASE,
)


def split_name(name: str) -> tuple[str, str] | None:
    """Key and field, with the extension in lower case. None for files that belong to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    if not stem or not field or base.lower() in _JUNK_FILES or ("__" in name and _JUNK_FOLDER.search(name)):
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
