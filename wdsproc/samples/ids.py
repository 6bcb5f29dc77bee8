"""The id under which a sample is exported."""

import re
from typing import Any

from wdsproc.samples.fields import ORIGINAL_KEY, safe_key
from wdsproc.samples.metadata import get_field

# After its recording's key, a piece's key may have a `~2` for a repeated name, and a number such as `-00001`.
_PIECE_SUFFIX = r"((?:~\d+)?(?:-\d{5,})?)"


def find_sample_id(key: str, metadata: Any) -> str:
    """Return the name that the user knows a sample by, which is its key unless that had to be changed.

    A piece can have inherited the original name of its recording. The piece's id then keeps what its key
    adds, so the pieces of `Ep. 1` are `Ep. 1-00000`, `Ep. 1-00001` and so on.
    """
    original = get_field(metadata, ORIGINAL_KEY)
    if not isinstance(original, str):
        return key
    is_piece = "recording" in metadata and "start" in metadata
    if not is_piece:
        return original
    for recording_key in (safe_key(original), str(metadata["recording"])):
        match = re.fullmatch(re.escape(recording_key) + _PIECE_SUFFIX, key)
        if match:
            return original + match[1]
    return key
