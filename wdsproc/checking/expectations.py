"""What the files beside a shard say of it: a `sizes.json`, or a receipt of our own."""

import json
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import TransferError
from wdsproc.core.text import text_of
from wdsproc.folder.parent_folders import ParentFolders
from wdsproc.storage.registry import absolute, backend_for, has_folders, location
from wdsproc.storage.sources import Source, Transfer


def expectations(sources: Sequence[Source], transfer: Transfer) -> list[dict[str, Any]]:
    """For each source, whichever of `count`, `sha256` and `written` are known, and problems by their code."""
    homes = ParentFolders(transfer)

    @cache
    def sizes(folder: str) -> dict[str, Any] | tuple[str, str]:
        try:
            data = backend_for(folder, transfer).fetch(f"{folder}/sizes.json", limits.TEXT_BYTES)
            table = {} if data is None else json.loads(text_of(data))
        except TransferError as error:
            return "records_unread", f"its count was not checked: {error}"
        except (ValueError, RecursionError) as error:
            return "bad_sizes_file", f"the sizes.json beside it does not parse: {error}"
        if not isinstance(table, dict):
            return "bad_sizes_file", "the sizes.json beside it is not an object of tar names and counts"
        return {name.strip().replace("\\", "/").lower(): count for name, count in table.items()}

    def expect(url: str) -> dict[str, Any]:
        known: dict[str, Any] = {}
        # A pipe's command may reach its file with credentials or a host that we know nothing of.
        if not (place := location(url)) or (url.startswith("pipe:") and not os.path.isfile(place)):
            return known
        place = absolute(url) if has_folders(url) else place
        table = sizes(place.rpartition("/")[0])
        if isinstance(table, tuple):
            known[table[0]] = table[1]
        elif entry := next((name for name in _endings(place.lower()) if name in table), None):
            count = str(table[entry]).strip().removesuffix(".0")
            if count.isascii() and count.isdigit():
                known["count"] = int(count)
            else:
                known["bad_sizes_file"] = f"sizes.json gives {table[entry]!r} as its count"
        try:
            if (home := homes.find(place)) and (
                brief := home.folder_state.receipt_summaries[home.name]
            ).sha256:
                known.update(sha256=brief.sha256, written=brief.counts.written)
        except TransferError as error:
            known.setdefault("records_unread", f"its receipt could not be looked for: {error}")
        return known

    return [expect(source.url) for source in sources]


def _endings(place: str) -> list[str]:
    """How a `sizes.json` may name a shard: `0.tar`, `train/0.tar` and so on, or `./0.tar`."""
    parts = place.split("/")
    return [*("/".join(parts[-n:]) for n in range(1, len(parts) + 1)), f"./{parts[-1]}"]
