"""The rows that no sample took, of one table for all shards. No single shard can tell."""

import posixpath
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from wdsproc.core.text import count
from wdsproc.folder.stored import IndexRow
from wdsproc.folder.survey import Survey
from wdsproc.samples.events import ROWS_USED
from wdsproc.storage.spill import Spill

_MOST_NAMED = 20


def unused_rows(survey: Survey, table: Callable[[], Path | None]) -> list[str]:
    """Nothing until every shard is finished."""
    if survey.planned.keys() - survey.finished.keys():
        return []
    rows = Spill(table(), finished=True)
    if (unused := len(rows) - sum(each.tallies.get(ROWS_USED, 0) for each in survey.finished.values())) <= 0:
        return []
    seen = Spill()
    for _, index in survey.indexes(survey.finished, IndexRow):
        for row in index:
            seen.add(_bare(row.key))
            if row.piece:
                seen.add(_bare(row.piece.key))
    for _, receipt in survey.receipts(
        name for name, each in survey.finished.items() if each.counts.read > each.counts.written
    ):
        for problem in receipt.problems:
            seen.add(_bare(problem.key or ""))
    left = (
        row
        for row in rows
        if not any(seen.get(_bare(each.name)) for each in row.utterances) and not seen.get(_bare(row.audio))
    )
    named = [f"{row.audio} ({row.fault or row.place})" for row in islice(left, _MOST_NAMED)]
    listed = ", ".join(named + ["others"] * (len(named) < unused))
    return [f"{count(unused, 'row')} of --metadata without a sample" + f": {listed}" * bool(named)]


def _bare(name: str) -> str:
    return posixpath.basename(name).partition(".")[0]
