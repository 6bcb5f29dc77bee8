"""The format of a list file, which names shards or tables, one on each line."""

import io
import re
from collections.abc import Iterable, Iterator

from wdsproc.core import limits
from wdsproc.core.errors import OverLimitError, TransferError, UsageError
from wdsproc.core.text import UNDECODED, NotTextError, text_of, text_stream
from wdsproc.storage.backend import FetchError
from wdsproc.storage.registry import backend_for
from wdsproc.storage.sources import TABLE_SUFFIX, TAR_SUFFIX, Transfer, redact

# A `.txt` can be a table itself, so only the other suffixes surely mark a list of tables.
TABLE_LIST_SUFFIXES = (".lst", ".list")
SHARD_LIST_SUFFIXES = (".txt", *TABLE_LIST_SUFFIXES)

# A `#` begins a comment only after a tar's suffix or a closing quotation mark, as a name may hold one too.
_TRAILING_COMMENT = re.compile(r"(?i)(\.t\w+|\.[gx]z|\.bz2|[\"'])\s+#.*")
_QUOTED = re.compile(r"^([\"'])(.*)\1$")
_SNIFFED_BYTES = 512


def is_shard_list(path: str) -> bool:
    """Tell a local list from a tar by its suffix, or else by whether it begins with text."""
    if TAR_SUFFIX.search(path):
        return False
    if path.lower().endswith(SHARD_LIST_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:
            first_bytes = file.read(_SNIFFED_BYTES)
            text = text_stream(io.BytesIO(first_bytes)).read()
    except OSError:
        return False
    # A list in a wrong encoding is a list all the same, and reading it will say what is wrong.
    words = text.replace(UNDECODED, "").split()
    return "".join(words).isprintable()


def is_table_list(path: str) -> bool:
    """Tell a local list of tables from a table. A `.txt` is a list if its first entry names a table."""
    if not path.lower().endswith(".txt"):
        return path.lower().endswith(TABLE_LIST_SUFFIXES)
    with open(path, "rb") as file, text_stream(file) as text:
        first_lines = text.read(limits.LIST_LINE_LENGTH).splitlines()
    for line in first_lines:
        if line.strip() and not line.startswith("#"):
            return TABLE_SUFFIX.search(line.strip()) is not None
    return False


def read_list(url: str, transfer: Transfer) -> Iterator[str]:
    """Fetch a list, and return its entries without comments and quotation marks. An entry may be empty."""
    try:
        data = backend_for(url, transfer).fetch(url, limits.LIST_BYTES)
        if data is None:
            raise UsageError(f"cannot read the list {redact(url)}: there is no such file (404)")
        lines = _split_lines(data, url)
    except NotTextError as error:
        raise UsageError(f"cannot read the list {redact(url)}: {error}; save it as UTF-8") from error
    except FetchError as error:
        message = f"cannot read the list {redact(url)}: {error.reason}"
        if error.permanent:
            raise UsageError(message) from error
        raise TransferError(message) from error  # A rerun may well succeed.
    return _parse_entries(lines)


def _split_lines(data: bytes, url: str) -> list[str]:
    """Decode and split a list of shards, unless its shape shows that it is some other file."""
    if max(data.count(b"\n"), data.count(b"\r")) > limits.SHARDS:
        raise OverLimitError(f"the list {redact(url)} has more than the limit of {limits.SHARDS:,} lines")
    lines = text_of(data).splitlines()
    if max(map(len, lines), default=0) > limits.LIST_LINE_LENGTH:
        raise OverLimitError(
            f"the list {redact(url)} has a line longer than the limit of {limits.LIST_LINE_LENGTH:,} "
            "characters: give each shard a line of its own"
        )
    return lines


def _parse_entries(lines: Iterable[str]) -> Iterator[str]:
    """Yield each line that is no comment, without its trailing comment and its quotation marks."""
    for line in lines:
        # Files joined with `cat` have a byte-order mark inside, and Windows' `copy` ends them with a Ctrl-Z.
        entry = line.strip("\ufeff\x1a").strip()
        if not entry.startswith(("#", "pipe:")):
            entry = _TRAILING_COMMENT.sub(r"\1", entry)
            entry = _QUOTED.sub(r"\2", entry)
        if not entry.startswith("#"):
            yield entry
