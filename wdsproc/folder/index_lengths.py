"""Read each sample's number of frames from the indexes, as quickly as that can be done."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np
from msgspec import defstruct

from wdsproc.folder.state import FolderState


def read_lengths(
    folder_state: FolderState, names: Iterable[str], fields: Sequence[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each shard's name and int32 `[samples]`: the frames of each sample's longest of `fields`."""
    attributes = {f"field{number}": field for number, field in enumerate(fields)}
    zero_by_default = [(attribute, int, 0) for attribute in attributes]
    frames_type = defstruct("Frames", zero_by_default, rename=attributes, gc=False)
    row_type = defstruct("LengthRow", [("frames", frames_type)], gc=False)
    getters = [attrgetter(f"frames.{attribute}") for attribute in attributes]
    for name, rows in folder_state.read_indexes(names, row_type):
        frames_by_field = [np.fromiter(map(getter, rows), np.int32) for getter in getters]
        yield name, np.max(frames_by_field, axis=0)
