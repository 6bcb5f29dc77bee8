"""A sample as it will be written, but for its tokens. A loader worker can make this and spare the rank."""

import json
from functools import cache

import numpy as np

from wdsproc.folder.card import field_type, for_datasets
from wdsproc.folder.contents import stored_hash
from wdsproc.samples.events import Draft, Sample
from wdsproc.tar.writer import array_pieces, member_pieces


def draft_of(sample: Sample) -> Draft:
    """Tokens go between the arrays that it has now and its members."""
    arrays, members = sample.arrays.items(), sample.members.items()
    source = {
        field: {"samples": clip.samples, "rate": clip.rate, "channels": clip.channels}
        | (sample.levels or {}).get(field, {})
        for field, clip in sample.clips.items()
    }
    index_end = json.dumps(source)
    if sample.cut_from:
        index_end += f', "piece": {json.dumps(sample.cut_from)}'
    source_key = sample.cut_from["key"] if sample.cut_from else sample.key
    if sample.row not in (None, source_key):
        index_end += f', "row": {json.dumps(sample.row)}'
    if not sample.levels:  # which hold the hash of the decoded sound
        index_end += f', "xxh3": {json.dumps(stored_hash({field: each.data for field, each in members}))}'
    return Draft(
        [piece for field, array in arrays for piece in array_pieces(f"{sample.key}.{field}", array)],
        [piece for _, member in members for piece in member_pieces(member.name, member.data)],
        {field: array_type(array.dtype, array.ndim) for field, array in arrays},
        {field: field_type(field, member.data) for field, member in members},
        index_end,
        sum(clip.seconds for clip in sample.clips.values()),
        [warning for field, member in members for warning in for_datasets(sample.key, field, member)],
    )


def drafted(sample: Sample) -> Sample:
    """With its draft in place of all that went into it."""
    return Sample(
        sample.key, sample.offset, {}, clips=sample.clips, draft=draft_of(sample), remarks=sample.remarks
    )


@cache
def array_type(dtype: np.dtype, axes: int) -> str:
    return dtype.name + "[]" * axes
