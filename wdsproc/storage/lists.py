"""From what the user typed to the list of shards, in an order that every rank agrees on."""

import fnmatch
import glob
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from urllib.parse import quote, unquote_to_bytes

from braceexpand import braceexpand

from wdsproc.core import limits
from wdsproc.core.errors import NoShards, OverLimitError, TransferError, UsageError
from wdsproc.core.text import UNDECODED, NotTextError, text_of, text_stream
from wdsproc.storage.backend import FetchError, FileInfo, FolderBackend
from wdsproc.storage.failures import NoCredentials
from wdsproc.storage.outputs import holds_sources
from wdsproc.storage.registry import BACKENDS, absolute, backend_for, has_folders, is_local, location, top_of
from wdsproc.storage.sources import TABLE_SUFFIX, TAR_SUFFIX, Source, Transfer, redact
from wdsproc.storage.stores import META

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_WILDCARD = re.compile(r"[*?\[]")
_LIST_SUFFIXES = (".txt", ".lst", ".list")
_EXACT = "exact:"
_MISREAD = re.compile(r"[{}]|::|\s#|\s$")
# Not inside an IPv6 address, nor before the account in the ARN of a multi-region access point.
_JOINED = re.compile(r"::(?![^\[]*\]|\d{12}:accesspoint)")
_MAX_LISTINGS = 4


def expand(
    shards: Shards,
    transfer: Transfer,
    keep_missing: bool = False,
    earlier: Collection[str] = (),
    tables: bool = False,
    packed_codes: bool = False,
) -> list[Source]:
    """Every shard named, once, with its size where a listing gives it.

    A missing file in a range or a list stays, to be reported as unreadable. An argument that matches
    nothing at all is an error, unless `keep_missing` and it is a plain file name. A dataset keeps the
    revision that it has among the `earlier` addresses. With `tables`, it finds those in place of tars.
    Of our own output folders below a folder, it enters those that `pack` has made from recordings, and with
    `packed_codes` also those made from codes.
    """
    given = [shards] if isinstance(shards, (str, os.PathLike)) else shards
    found: dict[str, Source] = {}
    expander = _Expander(transfer, earlier, tables, packed_codes)
    for argument in (os.fspath(each) for each in given):
        sources = list(islice(expander.entry(argument, ""), limits.SHARDS + 1))
        _require_few_enough(len(sources), argument)
        absent = all(is_local(s.url) and not os.path.exists(s.url) for s in sources)
        if absent and not (keep_missing and [s.url for s in sources] == [argument]):
            example = f" (no such file: {sources[0].url})" if sources and sources[0].url != argument else ""
            raise NoShards(f"{redact(argument)} matches no {expander.noun}{example}")
        for source in sources:
            found.setdefault(absolute(source.url), source)
    if not found:
        raise UsageError("no shards were given")
    return _with_listed_sizes(list(found.values()), transfer)


def as_they_are(urls: Sequence[str], transfer: Transfer) -> list[Source]:
    """Give each address the size and stamp that its file has now. Both are None if it is not there."""
    local = list(_sized(filter(is_local, urls)))
    return local + _with_listed_sizes([Source(url) for url in urls if not is_local(url)], transfer)


def list_line(url: str) -> str:
    """The line of a list file that names this one shard, whatever its address holds."""
    url = absolute(url)
    pattern = has_folders(url) and (re.search(r"[*?[\\]", url) or not TAR_SUFFIX.search(url))
    if pattern or _MISREAD.search(url) or not url.isprintable():
        return _EXACT + quote(os.fsencode(url), safe="/:")
    return url


def natural_order(text: str) -> list[tuple[int, str]]:
    """Sorts 2.tar before 10.tar."""
    return [(int(part) if n % 2 else -1, part) for n, part in enumerate(re.split(r"([0-9]{1,18})", text))]


class _Expander:
    def __init__(
        self, transfer: Transfer, earlier: Collection[str], tables: bool, packed_codes: bool
    ) -> None:
        self.transfer, self.earlier, self.tables = transfer, earlier, tables
        self.packed_codes = packed_codes
        self.suffix, self.noun = (TABLE_SUFFIX, "table") if tables else (TAR_SUFFIX, "shard")
        self.pins: dict[str, str] = {}
        self.open_lists: list[str] = []

    def entry(self, text: str, folder: str) -> Iterator[Source]:
        if not text:
            return
        if is_local(text) and os.path.exists(os.path.join(folder, text)):
            yield from self._local(text, folder)  # whatever its name holds
            return
        if text.startswith(_EXACT):
            url = os.fsdecode(unquote_to_bytes(text.removeprefix(_EXACT)))
            yield from _sized([os.path.join(folder, url)]) if is_local(url) else [Source(url)]
            return
        for part in filter(None, _JOINED.split(text)):
            for url in _braces(part):
                if is_local(url) and not is_local(folder):
                    url = f"{folder}/{url}"
                url = backend_for(url, self.transfer).pin(url, self.earlier, self.pins)
                if is_local(url):
                    yield from self._local(url, folder)
                elif (location(url) or "").lower().endswith(_LIST_SUFFIXES[self.tables :]):
                    yield from self._list(url)
                elif has_folders(url) and (_WILDCARD.search(url) or not self.suffix.search(url)):
                    yield from self._remote(url)
                else:
                    yield Source(url)

    def _local(self, name: str, folder: str) -> Iterator[Source]:
        if re.match(r"(?!file:)\w+://", name):
            schemes = ", ".join(scheme for scheme in BACKENDS if scheme.endswith("/"))
            raise UsageError(f"{redact(name)}: use {schemes} or a `pipe:` command that prints the tar")
        name = os.path.expanduser(name.removeprefix("file://"))
        if self.open_lists and not os.path.exists(os.path.join(folder, name)):
            name = name.replace("\\", "/")  # a list saved on Windows
            spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))  # or on a Mac
            name = next((each for each in spellings if os.path.exists(os.path.join(folder, each))), name)
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from _sized(self._matches(path, _files_below(path, self.suffix, self._enters)))
        elif os.path.isfile(path) and (_lists_tables if self.tables else _is_list)(path):
            yield from self._list(path)
        elif not os.path.exists(path) and _WILDCARD.search(name):
            matches = glob.glob(os.path.join(glob.escape(folder), name), recursive=True)
            tars = [tar for match in matches for tar in _files_below(match, self.suffix, self._enters)]
            tars += [match for match in matches if self.suffix.search(match) and not os.path.isdir(match)]
            yield from _sized(self._matches(path, tars))
        else:
            yield from _sized([path])

    def _remote(self, pattern: str) -> Iterator[Source]:
        wildcard = _WILDCARD.search(pattern)
        prefix = pattern[: wildcard.start()] if wildcard else pattern.rstrip("/") + "/"
        deep = not wildcard or bool(re.search(r"/|\*\*", pattern[len(prefix) :]))
        listing = _listing(prefix, self.transfer, deep)
        marks = [url.partition(f"{META}/")[0] for url in listing if url.endswith(f"/{META}/recipe.json")]
        inner_marks = [mark for mark in marks if not wildcard and mark != prefix]
        left_out = [mark for mark in inner_marks if not self._enters(mark)]
        outputs = (*left_out, *(f"{mark}{META}/" for mark in marks))
        urls = [
            url
            for url in listing
            if _is_named(url.rpartition("/")[2], self.suffix) and not url.startswith(outputs)
        ]
        if wildcard:
            urls = [url for url in urls if url == pattern or _glob_match(url.split("/"), pattern.split("/"))]
        yield from (_listed(url, listing[url]) for url in self._matches(pattern, urls))

    def _enters(self, output_folder: str) -> bool:
        """Say whether to take the files of an output folder of ours that lies below the folder given."""
        return not self.tables and holds_sources(output_folder, self.transfer, self.packed_codes)

    def _list(self, url: str) -> Iterator[Source]:
        place = os.path.realpath(url) if is_local(url) else url
        if place in self.open_lists:
            raise UsageError(f"the list {redact(url)} includes itself")
        try:
            if (data := backend_for(url, self.transfer).fetch(url, limits.LIST_BYTES)) is None:
                raise UsageError(f"cannot read the list {redact(url)}: there is no such file (404)")
            lines = _lines_of_list(data, url)
        except NotTextError as error:
            raise UsageError(f"cannot read the list {redact(url)}: {error}; save it as UTF-8") from error
        except FetchError as error:
            message = f"cannot read the list {redact(url)}: {error.reason}"
            if error.permanent:
                raise UsageError(message) from error
            raise TransferError(message) from error  # A rerun may well succeed.
        self.open_lists.append(place)
        # Files joined with `cat` have a byte-order mark inside, and `copy` ends them with a Ctrl-Z.
        for line in (line.strip("\ufeff\x1a").strip() for line in lines):
            if not line.startswith(("#", "pipe:")):
                line = re.sub(r"(?i)(\.t\w+|\.[gx]z|\.bz2|[\"'])\s+#.*", r"\1", line)
                line = re.sub(r"^([\"'])(.*)\1$", r"\2", line)
            if not line.startswith("#"):
                yield from self.entry(line, os.path.dirname(url.partition("?")[0] if "://" in url else url))
        self.open_lists.pop()

    def _matches(self, pattern: str, urls: Iterable[str]) -> list[str]:
        ordered = sorted(urls, key=natural_order)
        if not ordered:
            origin = f" (listed in {redact(self.open_lists[-1])})" if self.open_lists else ""
            raise NoShards(f"{pattern} matches no {self.noun}{origin}")
        return ordered


def _braces(text: str) -> list[str]:
    text = re.sub(r"_OP_(\d+\.\.\d+)_CL_", r"{\1}", text)  # as NeMo writes a range
    try:
        urls = list(islice(braceexpand(text, escape=False), limits.SHARDS + 1)) if "{" in text else [text]
    except ValueError as error:
        raise UsageError(f"{redact(text)} has unbalanced braces") from error
    _require_few_enough(len(urls), text)
    return urls


def _require_few_enough(shards: int, pattern: str) -> None:
    if shards > limits.SHARDS:
        raise OverLimitError(f"{redact(pattern)} names more than {limits.SHARDS:,} shards")


def _lines_of_list(data: bytes, url: str) -> list[str]:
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


def _is_named(name: str, suffix: re.Pattern[str]) -> bool:
    return bool(suffix.search(name)) and not name.startswith(".")


def _files_below(top: str, suffix: re.Pattern[str], enters: Callable[[str], bool]) -> Iterator[str]:
    """Yield the files with that suffix, except in hidden folders and outputs that `enters` refuses."""
    visited = set()
    for folder, folders, files in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited or (folder != top and META in folders and not enters(folder)):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if name != META and not name.startswith("."))
        yield from (os.path.join(folder, name) for name in files if _is_named(name, suffix))


def _is_list(path: str) -> bool:
    if TAR_SUFFIX.search(path) or path.lower().endswith(_LIST_SUFFIXES):
        return not TAR_SUFFIX.search(path)
    try:
        with open(path, "rb") as file:
            start = text_stream(io.BytesIO(file.read(512))).read()
    except OSError:
        return False
    # A list in a wrong encoding is a list all the same, and reading it will say what is wrong.
    return "".join(start.replace(UNDECODED, "").split()).isprintable()


def _lists_tables(path: str) -> bool:
    """A `.txt` can be a table itself."""
    if not path.lower().endswith(".txt"):
        return path.lower().endswith(_LIST_SUFFIXES)
    with open(path, "rb") as file, text_stream(file) as text:
        top = text.read(limits.LIST_LINE_LENGTH).splitlines()
    entries = (line.strip() for line in top if line.strip() and line[0] != "#")
    return bool(TABLE_SUFFIX.search(next(entries, "")))


def _sized(paths: Iterable[str]) -> Iterator[Source]:
    for path in paths:
        path = path if is_local(path) else f"./{path}"  # a file named `pipe:…` is no command
        size, stamp = backend_for(path).size(path)
        yield Source(path, size, stamp=stamp)


def _listing(prefix: str, transfer: Transfer, recursive: bool = True) -> dict[str, FileInfo]:
    backend = backend_for(prefix, transfer)
    assert isinstance(backend, FolderBackend)
    return backend.list(prefix, recursive)


def _listed(url: str, entry: FileInfo) -> Source:
    return Source(url, entry.size, stamp=entry.stamp)


def _glob_match(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _glob_match(parts, pattern[1:]) or _glob_match(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _glob_match(parts[1:], pattern[1:])


def _with_listed_sizes(sources: list[Source], transfer: Transfer) -> list[Source]:
    """A few listings, however many shards. Without the right to list, each size is asked for later."""
    buckets: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for source in sources:
        if source.size is None and (top := top_of(source.url)):
            buckets[top][os.path.dirname(source.url)].append(source.url)
    entries: dict[str, FileInfo] = {}
    for folders in buckets.values():
        together = len(folders) > _MAX_LISTINGS
        for urls in [list(chain(*folders.values()))] if together else folders.values():
            try:
                entries |= _listing(os.path.commonprefix(urls), transfer, recursive=together)
            except TransferError as error:
                if not error.permanent or isinstance(error, NoCredentials):
                    raise
    return [_listed(each.url, entries[each.url]) if each.url in entries else each for each in sources]
