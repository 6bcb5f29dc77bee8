"""Stopping a job whose `--where` does not fit its samples, before a slip becomes a folder's recipe."""

import random
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.notices import notice
from wdsproc.core.text import count
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.state import FolderState
from wdsproc.runtime.driver import FolderJob
from wdsproc.samples.choosing import fields_present
from wdsproc.samples.events import WITH_FIELD, Sample, ShardAbort
from wdsproc.samples.expression import INCOMPARABLE, Expression, absent_fields_error
from wdsproc.samples.selection import Selection
from wdsproc.storage.registry import can_reread
from wdsproc.tokenizing.pipeline import READING, pipeline


def find_fields_first(job: FolderJob, selection: Selection, table: Callable[[], Path | None]) -> None:
    """Read the sources until each field of the condition has been seen, and refuse one that never is.

    That usually takes one sample. Where a source cannot be read ahead, `check_outcome` decides afterwards.
    """
    sources = job.sources
    if selection.where is None or not all(map(can_reread, sources)):
        return
    where = Expression(selection.where)
    absent = _never_counted(where, job.folder_state)
    if not absent:
        return
    stages = pipeline(selection, job.settings.transfer, table=table(), reader=job.reader())
    has_samples = False
    # Shards that lack a field tend to lie together, so a shuffled order comes sooner to one that has it.
    for number, source in enumerate(random.Random(0).sample(sources, len(sources))):
        if number == 1:
            others = count(len(sources) - 1, "other shard")
            notice(f"--where asks about {min(absent)}, which one shard lacks: looking for it in {others}")
        with closing(stages.only([source], *READING).iterator()) as events:  # type: ignore[type-var]
            for event in events:
                if isinstance(event, ShardAbort) and event.final:
                    return  # the job reports why this shard cannot be read
                if isinstance(event, Sample):
                    has_samples = True
                    with suppress(DataError):
                        absent.difference_update(fields_present(event, where, selection))
                if not absent:
                    return
    if has_samples:
        raise absent_fields_error(absent, "the input")


def check_outcome(folder: OutputFolder, folder_state: FolderState, selection: Selection) -> None:
    """Refuse a condition that has proved unfit now that every shard was tried.

    If the folder has no sample, its recipe is taken back, so that the corrected command can use it.
    """
    if selection.where is None or folder_state.planned.keys() - folder_state.receipt_summaries.keys():
        return
    receipt_summaries = folder_state.receipt_summaries.values()
    is_empty = folder_state.with_tars <= folder_state.receipt_summaries.keys() and not any(
        brief.counts.written for brief in receipt_summaries if brief.status != "failed"
    )
    is_complete = folder_state.planned.keys() <= folder_state.finished.keys()
    absent = _never_counted(Expression(selection.where), folder_state)
    causes = [brief.cause for brief in receipt_summaries if brief.cause and INCOMPARABLE in brief.rejects]
    if absent and is_complete and any(brief.counts.read for brief in receipt_summaries):
        error = absent_fields_error(absent, "the input")
    elif causes and is_empty:
        error = UsageError(f"no sample was written: {causes[0]}")
    else:
        return
    if not is_empty:
        raise UsageError(
            f"{error}. The samples in {folder_state.url} were chosen without it: use another folder"
        )
    folder.start_over(folder_state)
    raise error


def _never_counted(where: Expression, folder_state: FolderState) -> set[str]:
    """Name the condition's fields that no sample of a finished shard has had."""
    tallies: Counter[str] = Counter()
    for brief in folder_state.finished.values():
        tallies.update(brief.tallies)
    return {name for name in where.fields if not tallies[WITH_FIELD + name]}
