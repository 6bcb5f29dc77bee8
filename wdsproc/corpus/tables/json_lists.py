"""Reading the items of a JSON list one at a time, from a document that is too large to load.

ijson parses, but the values are put together here. ijson's own `items` has no bound on depth, and keeps the
whole path to each open level, which takes memory with the square of the depth.
"""

import io
from collections.abc import Iterator
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import OverLimitError, UsageError, first_line
from wdsproc.core.text import NotTextError, require_text
from wdsproc.corpus.tables.opening import open_text

# The parser scans an unfinished string again with each block, so small blocks make a long string slow.
_BLOCK_BYTES = 1 << 18


def json_items(
    path: str, key: str | None = None, shown_path: str | None = None, encoding: str | None = None
) -> Iterator[Any]:
    """Yield the items of the list that the document is, or that it has under `key`.

    Errors call the file `shown_path`, if that is given. `encoding` is the value of `--encoding`.
    """
    import ijson

    shown_path = shown_path or path
    with open_text(path, encoding, shown_path) as text:
        guard = _ItemGuard(text, shown_path)
        events = ijson.basic_parse(guard, buf_size=_BLOCK_BYTES, use_float=True)
        try:
            for item in _ValueBuilder(events, guard).read_items(key):
                guard.start_next_item()
                yield item
        except NotTextError:
            raise  # `open_text` adds the file's name and the advice.
        except (ijson.JSONError, ValueError) as error:
            raise UsageError(f"{shown_path} is not readable JSON: {first_line(error)}") from error


class _ItemGuard:
    """Holds each item to the limits of a row. The parser reads the file through this guard, as UTF-8.

    Bytes are counted in whole blocks, so an item that is too long by less than two blocks may pass.
    """

    def __init__(self, text: io.TextIOWrapper, shown_path: str) -> None:
        self._text = text
        self._line_number = 1
        self._shown_path = shown_path
        self._item_number = 1
        self._item_bytes = 0
        self._item_values = 0

    def start_next_item(self) -> None:
        self._item_number += 1
        self._item_bytes = 0
        self._item_values = 0

    def count_value(self) -> None:
        self._item_values += 1
        if self._item_values > limits.ROW_VALUES:
            raise self._limit_error(f"it has more than the limit of {limits.ROW_VALUES:,} values")

    def require_depth(self, depth: int) -> None:
        if depth > limits.JSON_DEPTH:
            raise self._limit_error(f"it nests deeper than the limit of {limits.JSON_DEPTH} levels")

    def read(self, size: int) -> bytes:
        if self._item_bytes > limits.ROW_LENGTH:
            raise self._limit_error(f"it is larger than the limit of {limits.ROW_LENGTH >> 20} MiB")
        characters = self._text.read(size)
        require_text(characters, self._text.encoding, first_line=self._line_number)
        self._line_number += characters.count("\n")
        block = characters.encode()
        self._item_bytes += len(block)
        return block

    def _limit_error(self, cause: str) -> OverLimitError:
        place = f"{self._shown_path}, item {self._item_number}"
        return OverLimitError(f"{place}: {cause}; remove it or split it up")


class _ValueBuilder:
    """Builds values from ijson's events, which are pairs such as `("start_map", None)` or `("number", 7)`.

    A method's `depth` is the level of the list or object that it reads. The document itself is at level 1.
    """

    def __init__(self, events: Iterator[tuple[str, Any]], guard: _ItemGuard) -> None:
        self._events = events
        self._guard = guard

    def read_items(self, key: str | None) -> Iterator[Any]:
        """Yield the items of the wanted list. All other values are read only to be checked."""
        # A document is one value. Asking for a second makes the parser check that nothing follows.
        for event, value in self._events:
            if event == "start_array" and key is None:
                yield from self._read_list(depth=1)
            elif event == "start_map" and key is not None:
                yield from self._read_items_under(key)
            else:
                self._read_value(event, value, depth=1)

    def _read_items_under(self, key: str) -> Iterator[Any]:
        for name in self._read_keys():
            event, value = next(self._events)
            if name == key and event == "start_array":
                yield from self._read_list(depth=2)
            else:
                self._read_value(event, value, depth=2)

    def _read_keys(self) -> Iterator[str]:
        """Yield the keys of the open object. The caller must read each key's value before the next key."""
        for event, name in self._events:
            if event == "end_map":
                return
            yield name

    def _read_list(self, depth: int) -> Iterator[Any]:
        for event, value in self._events:
            if event == "end_array":
                return
            yield self._read_value(event, value, depth + 1)

    def _read_value(self, event: str, value: Any, depth: int) -> Any:
        """Return the value that begins with this event, having read all its other events."""
        self._guard.count_value()
        if event not in ("start_map", "start_array"):
            return value
        self._guard.require_depth(depth)
        if event == "start_array":
            return list(self._read_list(depth))
        json_object = {}
        for name in self._read_keys():
            event, value = next(self._events)
            json_object[name] = self._read_value(event, value, depth + 1)
        return json_object
