"""Taking samples out of a finished shard, once the user has agreed that they move to another shard."""

import json
import time
from collections import Counter
from collections.abc import Collection
from contextlib import closing

import msgspec

from wdsproc.core.problems import Problem
from wdsproc.folder.guard import Guard, GuardPlan
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.sink import ShardSink, WriterIdentity
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.samples import fields
from wdsproc.samples.events import PIECES_LISTED, WARNED, Clip, DroppedSample, Sample, ShardEnd
from wdsproc.samples.pieces import PIECES
from wdsproc.storage.sources import Source
from wdsproc.tar.scanner import Member


def trim_shard(
    folder_state: FolderState, name: str, moved_keys: Collection[str], author: WriterIdentity
) -> bool:
    """Write the shard again without the samples and pieces that have these keys, and return True.

    Return False, and write nothing, if no sample would be left.
    """
    ((_, receipt),) = folder_state.read_whole_receipts([name])
    ((_, rows),) = folder_state.read_indexes([name], IndexRow)
    # The shard will not stand for all of its source. So the source gets no size and no hash, and a run that
    # names it again finds it changed.
    source = Source(receipt.source.url, name=name, table_version=receipt.source.table_version)
    # The sink counts the warnings anew.
    tallies = {tally: number for tally, number in receipt.tallies.items() if not tally.startswith(WARNED)}

    with closing(ShardSink(folder_state.store, source, author, started=time.time())) as sink:
        _copy_problems(receipt, sink)
        for row, stored in zip(rows, folder_state.read_samples(name), strict=True):
            pieces_moved, pieces_left = _drop_pieces(stored, moved_keys)
            if pieces_moved:
                tallies[PIECES_LISTED] = tallies.get(PIECES_LISTED, pieces_moved) - pieces_moved
            # A recording that lists pieces stays for as long as one of them does.
            is_affected = pieces_moved > 0 or row.key in moved_keys
            if is_affected and not pieces_left:
                sink.add(DroppedSample(Problem("moved", "a later run wrote it to another shard", row.key)))
            else:
                sink.add(_rebuild_sample(row, stored, folder_state.recipe.channels_apart))
        if not sink.written:
            return False
        sink.remarks = Counter(receipt.text)
        guard = Guard(folder_state.store, GuardPlan(consent=True, existing=[name]))
        sink.publish(ShardEnd(size=None, tallies=tallies), guard)
    return True


def _copy_problems(receipt: Receipt, sink: ShardSink) -> None:
    """Give the sink the old receipt's problems, so that the new receipt still names every sample left out."""
    for recorded in receipt.problems:
        problem = Problem.from_json(msgspec.to_builtins(recorded))
        if recorded.outcome:
            sink.add(DroppedSample(problem))
        elif recorded.code != "not_for_datasets":  # The sink finds this warning again by itself.
            sink.add(problem)


def _drop_pieces(sample: StoredSample, moved_keys: Collection[str]) -> tuple[int, int]:
    """Take the moved pieces off the list in a recording's JSON. Return how many went, and how many stay."""
    if PIECES.encode() not in sample.members.get("json", b""):
        return 0, 0
    metadata = json.loads(sample.members["json"])
    if not isinstance(metadata, dict):
        return 0, 0
    pieces = metadata.get(PIECES, [])
    remaining = [piece for piece in pieces if piece["key"] not in moved_keys]
    if len(remaining) < len(pieces):
        sample.members["json"] = fields.json_bytes(metadata | {PIECES: remaining})
    return len(pieces) - len(remaining), len(remaining)


def _rebuild_sample(row: IndexRow, stored: StoredSample, channels_apart: bool) -> Sample:
    """Return a sample that gives these members and this line of the index when it is written again."""
    sample = Sample(key=row.key, offset=row.offset, members={}, frames=row.frames, row=row.row)
    for field, data in stored.members.items():
        sample.members[field] = Member(f"{row.key}.{field}", row.offset, len(data), data)
    sample.channels_apart = channels_apart
    sample.levels = {}
    for field, recording in row.source.items():
        sample.clips[field] = Clip(
            wave=None, samples=recording.samples, rate=recording.rate, channels=recording.channels
        )
        if recording.xxh3:
            sample.levels[field] = msgspec.to_builtins(recording)
    sample.cut_from = msgspec.to_builtins(row.piece)
    return sample
