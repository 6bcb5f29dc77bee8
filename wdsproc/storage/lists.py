"""Expanding what the user typed into the list of shards, in an order that every rank agrees on.

An entry is a file, a folder, a pattern with wildcards or braces, a URL, a `pipe:` command, or a list file
with more entries. Several entries can be joined with `::`. `expand_shards` is the way in. `list_files.py`
reads the list files, and `sizes.py` finds the sizes of the shards.
"""

import fnmatch
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from urllib.parse import quote, unquote_to_bytes

from braceexpand import braceexpand

from wdsproc.core import limits
from wdsproc.core.errors import NoShards, OverLimitError, UsageError
from wdsproc.storage import list_files
from wdsproc.storage.outputs import holds_sources
from wdsproc.storage.registry import (
    BACKENDS,
    backend_for,
    find_location,
    has_folders,
    is_local,
    make_absolute,
)
from wdsproc.storage.sizes import add_listed_sizes, list_remote_files, make_listed_source, make_local_sources
from wdsproc.storage.sources import TABLE_SUFFIX, TAR_SUFFIX, Source, Transfer, redact
from wdsproc.storage.stores import RECORDS_FOLDER

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""One entry or several, as a user gives them."""

_WILDCARD = re.compile(r"[*?\[]")
# An entry with this prefix is one percent-encoded address, in which no character has a special meaning.
_EXACT_PREFIX = "exact:"
# A line of a list file would be misread if it had braces, a separator, a comment or a space at its end.
_LIST_SYNTAX = re.compile(r"[{}]|::|\s#|\s$")
# `::` separates entries, except inside an IPv6 address, and before the account in the ARN of a multi-region
# access point.
_SEPARATOR = re.compile(r"::(?![^\[]*\]|\d{12}:accesspoint)")


def expand_shards(
    shards: Shards,
    transfer: Transfer,
    keep_missing: bool = False,
    earlier: Collection[str] = (),
    tables: bool = False,
    packed_codes: bool = False,
) -> list[Source]:
    """Return every shard that the entries name, once, with its size where a listing gives it.

    A missing file in a range or a list stays, to be reported as unreadable. An entry that matches nothing
    at all is an error. Below a folder, the search enters only those of wdsproc's own output folders that
    `pack` has made from recordings.

    Args:
        keep_missing: Accept an entry that is the plain name of a missing file.
        earlier: Addresses of earlier runs. A dataset on the Hub keeps the revision that it has among them.
        tables: Find tables in place of tars.
        packed_codes: Also enter the output folders that `pack` has made from codes.
    """
    if isinstance(shards, (str, os.PathLike)):
        shards = [shards]
    expander = _Expander(transfer, earlier_urls=earlier, tables=tables, packed_codes=packed_codes)
    sources_by_address: dict[str, Source] = {}
    for argument in shards:
        entry = os.fspath(argument)
        sources = list(islice(expander.expand_entry(entry, folder=""), limits.SHARDS + 1))
        _require_few_enough(len(sources), entry)
        _require_match(entry, sources, expander.noun, keep_missing)
        for source in sources:
            sources_by_address.setdefault(make_absolute(source.url), source)
    if not sources_by_address:
        raise UsageError("no shards were given")
    return add_listed_sizes(list(sources_by_address.values()), transfer)


def stat_sources(urls: Sequence[str], transfer: Transfer) -> list[Source]:
    """Return a source for each address, with its file's present size and stamp. The local ones come first.

    The addresses are not expanded. The size and stamp of a file that is not there are None.
    """
    local_sources = list(make_local_sources(filter(is_local, urls)))
    remote_sources = [Source(url) for url in urls if not is_local(url)]
    return local_sources + add_listed_sizes(remote_sources, transfer)


def format_list_line(url: str) -> str:
    """Return the line of a list file that names exactly this shard, whatever its address holds."""
    url = make_absolute(url)
    looks_like_pattern = has_folders(url) and (re.search(r"[*?[\\]", url) or not TAR_SUFFIX.search(url))
    if looks_like_pattern or _LIST_SYNTAX.search(url) or not url.isprintable():
        return _EXACT_PREFIX + quote(os.fsencode(url), safe="/:")
    return url


def natural_sort_key(text: str) -> list[tuple[int, str]]:
    """Return a sort key that compares runs of digits as numbers, so that 2.tar comes before 10.tar."""
    key = []
    for index, part in enumerate(re.split(r"([0-9]{1,18})", text)):
        if index % 2:  # Splitting at a group puts the digits at the odd places.
            key.append((int(part), part))
        else:
            key.append((-1, part))
    return key


class _Expander:
    """Expands the entries of one call of `expand_shards`, and remembers what they must share."""

    def __init__(
        self, transfer: Transfer, earlier_urls: Collection[str], tables: bool, packed_codes: bool
    ) -> None:
        self.transfer = transfer
        self.earlier_urls = earlier_urls
        self.tables = tables
        self.packed_codes = packed_codes
        self.list_suffixes: tuple[str, ...]
        if tables:
            self.noun = "table"
            self.suffix = TABLE_SUFFIX
            self.list_suffixes = list_files.TABLE_LIST_SUFFIXES
            self.is_list = list_files.is_table_list
        else:
            self.noun = "shard"
            self.suffix = TAR_SUFFIX
            self.list_suffixes = list_files.SHARD_LIST_SUFFIXES
            self.is_list = list_files.is_shard_list
        self.pins: dict[str, str] = {}  # `Backend.pin` keeps each dataset's version here.
        self.open_lists: list[str] = []  # These are the lists that are being read, with the innermost last.

    def expand_entry(self, entry: str, folder: str) -> Iterator[Source]:
        """Yield the sources that one entry names. A relative path starts from `folder`."""
        if not entry:
            return
        if is_local(entry) and os.path.exists(os.path.join(folder, entry)):
            # A path that exists is taken as it is, even if its name holds braces or `::`.
            yield from self._expand_local(entry, folder)
        elif entry.startswith(_EXACT_PREFIX):
            url = os.fsdecode(unquote_to_bytes(entry.removeprefix(_EXACT_PREFIX)))
            if is_local(url):
                yield from make_local_sources([os.path.join(folder, url)])
            else:
                yield Source(url)
        else:
            parts = [part for part in _SEPARATOR.split(entry) if part]
            for part in parts:
                for url in _expand_braces(part):
                    yield from self._expand_address(url, folder)

    def _expand_address(self, url: str, folder: str) -> Iterator[Source]:
        """Yield the sources for one address, which may have wildcards but no braces."""
        if is_local(url) and not is_local(folder):
            url = f"{folder}/{url}"  # A path in a remote list starts from that list's folder.
        url = backend_for(url, self.transfer).pin(url, self.earlier_urls, self.pins)
        if is_local(url):
            yield from self._expand_local(url, folder)
        elif (find_location(url) or "").lower().endswith(self.list_suffixes):
            yield from self._expand_list(url)
        elif has_folders(url) and (_WILDCARD.search(url) or not self.suffix.search(url)):
            yield from self._expand_remote(url)
        else:
            yield Source(url)

    def _expand_local(self, name: str, folder: str) -> Iterator[Source]:
        """Yield the sources for a local folder, list, pattern or file."""
        if re.match(r"(?!file:)\w+://", name):
            schemes = ", ".join(scheme for scheme in BACKENDS if scheme.endswith("/"))
            raise UsageError(f"{redact(name)}: use {schemes} or a `pipe:` command that prints the tar")
        name = os.path.expanduser(name.removeprefix("file://"))
        if self.open_lists and not os.path.exists(os.path.join(folder, name)):
            name = _respell_for_this_system(name, folder)
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            paths = _find_files_below(path, self.suffix, self._may_enter)
            yield from make_local_sources(self._sort_matches(path, paths))
        elif os.path.isfile(path) and self.is_list(path):
            yield from self._expand_list(path)
        elif not os.path.exists(path) and _WILDCARD.search(name):
            yield from make_local_sources(self._sort_matches(path, self._glob(name, folder)))
        else:
            yield from make_local_sources([path])

    def _glob(self, pattern: str, folder: str) -> list[str]:
        """Return the local files that match the pattern, and the files below the folders that match it."""
        matches = glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True)
        paths: list[str] = []
        for match in matches:
            paths += _find_files_below(match, self.suffix, self._may_enter)
        paths += [match for match in matches if self.suffix.search(match) and not os.path.isdir(match)]
        return paths

    def _expand_remote(self, pattern: str) -> Iterator[Source]:
        """Yield the sources for a remote folder or pattern, from one listing."""
        wildcard = _WILDCARD.search(pattern)
        if wildcard:
            prefix = pattern[: wildcard.start()]
            recursive = re.search(r"/|\*\*", pattern[wildcard.start() :]) is not None
        else:
            prefix = pattern.rstrip("/") + "/"
            recursive = True
        listing = list_remote_files(prefix, self.transfer, recursive)

        skipped_folders = self._find_skipped_folders(listing, prefix, has_wildcard=wildcard is not None)
        urls = []
        for url in listing:
            file_name = url.rpartition("/")[2]
            if _is_wanted_name(file_name, self.suffix) and not url.startswith(skipped_folders):
                urls.append(url)
        if wildcard:
            pattern_parts = pattern.split("/")
            urls = [url for url in urls if url == pattern or _matches_glob(url.split("/"), pattern_parts)]
        for url in self._sort_matches(pattern, urls):
            yield make_listed_source(url, listing[url])

    def _find_skipped_folders(self, urls: Iterable[str], prefix: str, has_wildcard: bool) -> tuple[str, ...]:
        """Return the folders of a remote listing whose files are no sources.

        Those are the records of every output folder, and the output folders that may not be entered. An
        output folder that the user has named, or has reached with a wildcard, is always entered.
        """
        skipped = []
        for url in urls:
            if not url.endswith(f"/{RECORDS_FOLDER}/recipe.json"):
                continue
            output_folder = url.partition(f"{RECORDS_FOLDER}/")[0]
            skipped.append(f"{output_folder}{RECORDS_FOLDER}/")
            if not has_wildcard and output_folder != prefix and not self._may_enter(output_folder):
                skipped.append(output_folder)
        return tuple(skipped)

    def _may_enter(self, output_folder: str) -> bool:
        """Tell whether to take the files of an output folder that lies below the folder given."""
        return not self.tables and holds_sources(output_folder, self.transfer, self.packed_codes)

    def _expand_list(self, url: str) -> Iterator[Source]:
        """Yield the sources that a list file names. Its relative paths start from its own folder."""
        real_url = url
        if is_local(url):
            real_url = os.path.realpath(url)
        if real_url in self.open_lists:
            raise UsageError(f"the list {redact(url)} includes itself")
        entries = list_files.read_list(url, self.transfer)
        url_without_query = url
        if "://" in url:
            url_without_query = url.partition("?")[0]
        folder = os.path.dirname(url_without_query)
        self.open_lists.append(real_url)
        for entry in entries:
            yield from self.expand_entry(entry, folder)
        self.open_lists.pop()

    def _sort_matches(self, pattern: str, urls: Iterable[str]) -> list[str]:
        """Return a pattern's matches in natural order. Raise NoShards if there are none."""
        ordered = sorted(urls, key=natural_sort_key)
        if not ordered:
            listed_in = ""
            if self.open_lists:
                listed_in = f" (listed in {redact(self.open_lists[-1])})"
            raise NoShards(f"{pattern} matches no {self.noun}{listed_in}")
        return ordered


def _require_match(entry: str, sources: Sequence[Source], noun: str, keep_missing: bool) -> None:
    """Raise NoShards if the entry names nothing but missing local files."""
    all_missing = all(is_local(source.url) and not os.path.exists(source.url) for source in sources)
    if not all_missing:
        return
    is_plain_name = len(sources) == 1 and sources[0].url == entry
    if keep_missing and is_plain_name:
        return
    example = ""
    if sources and sources[0].url != entry:
        example = f" (no such file: {sources[0].url})"
    raise NoShards(f"{redact(entry)} matches no {noun}{example}")


def _expand_braces(text: str) -> list[str]:
    """Return the addresses that a text with `{000..099}` or `{a,b}` stands for."""
    text = re.sub(r"_OP_(\d+\.\.\d+)_CL_", r"{\1}", text)  # NeMo writes a range in this way.
    urls = [text]
    if "{" in text:
        try:
            urls = list(islice(braceexpand(text, escape=False), limits.SHARDS + 1))
        except ValueError as error:
            raise UsageError(f"{redact(text)} has unbalanced braces") from error
    _require_few_enough(len(urls), text)
    return urls


def _require_few_enough(shard_count: int, pattern: str) -> None:
    if shard_count > limits.SHARDS:
        raise OverLimitError(f"{redact(pattern)} names more than {limits.SHARDS:,} shards")


def _respell_for_this_system(name: str, folder: str) -> str:
    """Mend a path from a list that was saved on Windows, or on a Mac, which spells accents differently."""
    name = name.replace("\\", "/")
    composed = unicodedata.normalize("NFC", name)
    decomposed = unicodedata.normalize("NFD", name)
    for spelling in (composed, decomposed):
        if os.path.exists(os.path.join(folder, spelling)):
            return spelling
    return name


def _is_wanted_name(name: str, suffix: re.Pattern[str]) -> bool:
    return bool(suffix.search(name)) and not name.startswith(".")


def _find_files_below(top: str, suffix: re.Pattern[str], may_enter: Callable[[str], bool]) -> Iterator[str]:
    """Yield the files with that suffix, except in hidden folders and outputs that `may_enter` refuses."""
    visited = set()  # Links are followed, so a folder can come twice.
    for folder, subfolders, files in os.walk(top, followlinks=True):
        real_folder = os.path.realpath(folder)
        is_inner_output = folder != top and RECORDS_FOLDER in subfolders
        if real_folder in visited or (is_inner_output and not may_enter(folder)):
            subfolders.clear()
            continue
        visited.add(real_folder)
        subfolders[:] = sorted(
            name for name in subfolders if name != RECORDS_FOLDER and not name.startswith(".")
        )
        for name in files:
            if _is_wanted_name(name, suffix):
                yield os.path.join(folder, name)


def _matches_glob(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match an address against a pattern, both split at their slashes. `**` stands for any folders."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _matches_glob(parts, pattern[1:]) or _matches_glob(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches_glob(parts[1:], pattern[1:])
