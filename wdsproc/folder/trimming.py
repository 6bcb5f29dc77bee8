"""Taking samples out of a finished shard, once the user has agreed that they move to another."""

import json
import time
from collections import Counter
from collections.abc import Collection
from contextlib import closing

import msgspec

from wdsproc.core.problems import Problem
from wdsproc.folder.guard import Guard, GuardPlan
from wdsproc.folder.members import StoredSample
from wdsproc.folder.sink import ShardSink, WriterIdentity
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.samples import fields
from wdsproc.samples.events import PIECES_LISTED, WARNED, Clip, DroppedSample, Sample, ShardEnd
from wdsproc.samples.pieces import PIECES
from wdsproc.storage.sources import Source
from wdsproc.tar.scanner import Member


def trim_shard(folder_state: FolderState, name: str, moved: Collection[str], author: WriterIdentity) -> bool:
    """Write the shard again without the samples and pieces whose keys are in `moved`.

    Return False, and write nothing, if no sample would be left.
    """
    ((_, receipt),) = folder_state.receipts([name])
    ((_, rows),) = folder_state.indexes([name], IndexRow)
    read = receipt.source
    # The shard no longer stands for all of its source. Without a size or a hash, that counts as changed.
    source = Source(read.url, name=name, table_version=read.table_version)
    tallies = {tally: number for tally, number in receipt.tallies.items() if not tally.startswith(WARNED)}
    with closing(ShardSink(folder_state.store, source, author, time.time())) as sink:
        for noted in receipt.problems:
            problem = Problem.from_json(msgspec.to_builtins(noted))
            if noted.outcome:
                sink.add(DroppedSample(problem))
            elif noted.code != "not_for_datasets":  # which the sink finds again by itself
                sink.add(problem)
        for row, stored in zip(rows, folder_state.samples(name), strict=True):
            pieces_moved, pieces_left = _drop_pieces(stored, moved)
            if pieces_moved:
                tallies[PIECES_LISTED] = tallies.get(PIECES_LISTED, pieces_moved) - pieces_moved
            if pieces_left or not (pieces_moved or row.key in moved):
                sink.add(_as_sample(row, stored))
            else:
                sink.add(DroppedSample(Problem("moved", "a later run wrote it to another shard", row.key)))
        if not sink.written:
            return False
        sink.remarks = Counter(receipt.text)
        guard = Guard(folder_state.store, GuardPlan(consent=True, existing=[name]))
        sink.publish(ShardEnd(None, tallies=tallies), guard)
    return True


def _drop_pieces(sample: StoredSample, moved: Collection[str]) -> tuple[int, int]:
    """Take the moved pieces off the list in a recording's JSON. Return how many went, and how many stay."""
    if PIECES.encode() not in sample.members.get("json", b""):
        return 0, 0
    metadata = json.loads(sample.members["json"])
    pieces = metadata.get(PIECES, []) if isinstance(metadata, dict) else []
    left = [piece for piece in pieces if piece["key"] not in moved]
    if len(left) < len(pieces):
        sample.members["json"] = fields.json_bytes(metadata | {PIECES: left})
    return len(pieces) - len(left), len(left)


def _as_sample(row: IndexRow, stored: StoredSample) -> Sample:
    """Rebuild the sample that gave these members and this line of the index."""
    sample = Sample(row.key, row.offset, {}, frames=row.frames, row=row.row)
    for field, data in stored.members.items():
        sample.members[field] = Member(f"{row.key}.{field}", row.offset, len(data), data)
    for field, recording in row.source.items():
        sample.clips[field] = Clip(None, recording.samples, recording.rate, recording.channels)
    sample.levels = {field: msgspec.to_builtins(each) for field, each in row.source.items() if each.xxh3}
    sample.cut_from = msgspec.to_builtins(row.piece)
    return sample
