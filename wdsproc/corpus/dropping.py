"""Applying `--drop-columns`, which keeps columns, and JSON keys at any depth, out of what is stored."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any


class ColumnDropper:
    """Matches keys against the patterns: by a key's own name or by a path such as `meta.email`, in any case.

    Attributes:
        unmatched: The patterns that nothing has matched so far. A job refuses such a pattern, because a
            mistyped one would leave in the shards what the user meant to keep out.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self.unmatched = list(patterns)

    def drops(self, *names: str) -> bool:
        """Tell whether a pattern matches any of these names of one column, and count it as matched."""
        matching = [pattern for pattern in self.patterns if any(_matches(name, pattern) for name in names)]
        if matching and self.unmatched:
            self.unmatched = [pattern for pattern in self.unmatched if pattern not in matching]
        return bool(matching)

    def would_drop(self, name: str) -> bool:
        """Tell whether a pattern matches a name that the corpus lacks. No pattern counts as matched."""
        return any(_matches(name, pattern) for pattern in self.patterns)

    def without_dropped(self, value: Any, path: str = "") -> Any:
        """Return a copy of a JSON value without the dropped keys. `path` is the value's own path.

        If there are no patterns, the value itself is returned.
        """
        if not self.patterns:
            return value
        if isinstance(value, list):
            return [self.without_dropped(item, path) for item in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, inner_value in value.items():
            inner_path = f"{path}.{key}" if path else str(key)
            if not self.drops(str(key), inner_path):
                kept[key] = self.without_dropped(inner_value, inner_path)
        return kept


def _matches(name: str, pattern: str) -> bool:
    # A name with brackets does not match itself as a pattern, so equality is tried first.
    return name.lower() == pattern.lower() or fnmatchcase(name.lower(), pattern.lower())
