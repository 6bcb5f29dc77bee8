"""Word a sample's text as a template prescribes, with fields of the sample's JSON."""

from collections.abc import Sequence
from typing import Any

from wdsproc.samples.metadata import get_nonblank_value
from wdsproc.sequences.spec import PLACEHOLDER, TEXT_PART


class Wordings:
    """A template's wordings of the text, such as "{speaker}: {text}", which are tried in turn."""

    def __init__(self, wordings: Sequence[str]) -> None:
        # Each wording becomes a list with literal text at the even places, and field names at the odd ones.
        self._wordings = [PLACEHOLDER.split(wording) for wording in wordings]

    def fill(self, caption: str, metadata: Any) -> str | None:
        """Fill in the first wording for which a sample has every field. Return None if there is none."""
        for wording in self._wordings:
            pieces: list[Any] = wording.copy()
            for place in range(1, len(pieces), 2):
                field = pieces[place]
                value: Any = caption or None  # An empty caption counts as missing.
                if field != TEXT_PART:
                    value = get_nonblank_value(metadata, field)
                if not isinstance(value, (str, int, float)):
                    break
                pieces[place] = value
            else:
                return "".join(map(str, pieces))
        return None
