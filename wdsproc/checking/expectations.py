"""What the files beside a shard say of it: a `sizes.json`, or the receipt in its parent folder."""

import json
import os
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from wdsproc.core import limits
from wdsproc.core.errors import TransferError
from wdsproc.core.problems import Problem
from wdsproc.core.text import text_of
from wdsproc.folder.parent_folders import ParentFolders
from wdsproc.storage.registry import backend_for, find_location, has_folders, make_absolute
from wdsproc.storage.sources import Source, Transfer

_MAX_COUNT_DIGITS = 18  # No shard has more samples, and `int` raises on thousands of digits.


class Expectation(Struct):
    """What one shard should hold. A field is None if nothing says.

    Attributes:
        listed_samples: The number of samples that `sizes.json` gives.
        written_samples: The number of samples that the shard's receipt gives.
        sha256: The hash that the shard's receipt gives.
        problems: Why `sizes.json` or the receipt could not be used.
    """

    listed_samples: int | None = None
    written_samples: int | None = None
    sha256: str | None = None
    problems: list[Problem] = []


def find_expectations(sources: Sequence[Source], transfer: Transfer) -> list[Expectation]:
    """Return the expectation of each source."""
    finder = _ExpectationFinder(transfer)
    return [finder.find(source.url) for source in sources]


class _ExpectationFinder:
    """Looks beside shards, and reads the files of each folder only once."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._parent_folders = ParentFolders(transfer)
        self._sizes_by_folder: dict[str, dict[str, Any] | Problem] = {}

    def find(self, url: str) -> Expectation:
        """Return what is known of the shard at this address."""
        expectation = Expectation()
        address = find_location(url)
        if not address:
            return expectation
        # A pipe's command may reach a remote file with credentials or a host that wdsproc knows nothing of.
        if url.startswith("pipe:") and not os.path.isfile(address):
            return expectation
        if has_folders(url):
            address = make_absolute(url)
        self._add_listed_samples(expectation, address)
        self._add_receipt(expectation, address)
        return expectation

    def _add_listed_samples(self, expectation: Expectation, address: str) -> None:
        """Note the shard's entry in the `sizes.json` beside it, or what is wrong with that file."""
        folder = address.rpartition("/")[0]
        if folder not in self._sizes_by_folder:
            self._sizes_by_folder[folder] = _read_sizes(folder, self._transfer)
        sizes = self._sizes_by_folder[folder]
        if isinstance(sizes, Problem):
            expectation.problems.append(sizes)
            return
        names = [name for name in _list_possible_names(address.lower()) if name in sizes]
        if not names:
            return
        entry = sizes[names[0]]
        digits = str(entry).strip().removesuffix(".0")
        if digits.isascii() and digits.isdigit() and len(digits) <= _MAX_COUNT_DIGITS:
            expectation.listed_samples = int(digits)
        else:
            expectation.problems.append(Problem("bad_sizes_file", f"sizes.json gives {entry!r} as its count"))

    def _add_receipt(self, expectation: Expectation, address: str) -> None:
        """Note the hash and the count in the shard's receipt, if the shard lies in an output folder."""
        try:
            parent = self._parent_folders.find(address)
        except TransferError as error:
            if not any(problem.code == "records_unread" for problem in expectation.problems):
                detail = f"its receipt could not be looked for: {error}"
                expectation.problems.append(Problem("records_unread", detail))
            return
        if parent is None:
            return
        receipt = parent.folder_state.receipt_summaries[parent.name]
        if receipt.sha256:
            expectation.sha256 = receipt.sha256
            expectation.written_samples = receipt.counts.written


def _read_sizes(folder: str, transfer: Transfer) -> dict[str, Any] | Problem:
    """Return the entries of a folder's `sizes.json` by lower-case name, or the problem with that file."""
    try:
        data = backend_for(folder, transfer).fetch(f"{folder}/sizes.json", limits.TEXT_BYTES)
        if data is None:
            return {}
        sizes = json.loads(text_of(data))
    except TransferError as error:
        return Problem("records_unread", f"its count was not checked: {error}")
    except (ValueError, RecursionError) as error:
        return Problem("bad_sizes_file", f"the sizes.json beside it does not parse: {error}")
    if not isinstance(sizes, dict):
        return Problem("bad_sizes_file", "the sizes.json beside it is not an object of tar names and counts")
    return {name.strip().replace("\\", "/").lower(): count for name, count in sizes.items()}


def _list_possible_names(address: str) -> list[str]:
    """List how a `sizes.json` may name a shard: `0.tar`, `train/0.tar` and so on, and last `./0.tar`."""
    parts = address.split("/")
    names = ["/".join(parts[-length:]) for length in range(1, len(parts) + 1)]
    names.append(f"./{parts[-1]}")
    return names
