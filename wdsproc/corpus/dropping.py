"""`--drop-columns`: leaving columns, and keys at any depth, out of what is stored."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any


class Dropper:
    """A pattern matches a key by its own name, or by its path such as `meta.email`, in any case.

    `unmatched` has the patterns that nothing has matched so far. A mistyped one would leave in the shards
    what the user meant to keep out.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self.unmatched = list(patterns)

    def drops(self, *names: str) -> bool:
        """Tell whether a pattern matches any of these names of one column."""
        matching = [pattern for pattern in self.patterns if any(_matches(name, pattern) for name in names)]
        if matching and self.unmatched:
            self.unmatched = [pattern for pattern in self.unmatched if pattern not in matching]
        return bool(matching)

    def would_drop(self, name: str) -> bool:
        """Ask about a name that the source does not have, which so counts for no pattern."""
        return any(_matches(name, pattern) for pattern in self.patterns)

    def without_dropped(self, value: Any, path: str = "") -> Any:
        """Return a copy of a JSON value without the keys that are dropped. `path` is that of the value."""
        if not self.patterns:
            return value
        if isinstance(value, list):
            return [self.without_dropped(item, path) for item in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, inner in value.items():
            inner_path = f"{path}.{key}" if path else str(key)
            if not self.drops(str(key), inner_path):
                kept[key] = self.without_dropped(inner, inner_path)
        return kept


def _matches(name: str, pattern: str) -> bool:
    return name.lower() == pattern.lower() or fnmatchcase(name.lower(), pattern.lower())
