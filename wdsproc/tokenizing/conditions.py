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
from wdsproc.samples.choosing import find_present_fields
from wdsproc.samples.events import WITH_FIELD, Sample, ShardAbort
from wdsproc.samples.expression import INCOMPARABLE, Expression, make_absent_fields_error
from wdsproc.samples.selection import Selection
from wdsproc.storage.registry import can_reread
from wdsproc.tokenizing.pipeline import READING, build_pipeline


def check_condition_before(
    job: FolderJob, selection: Selection, open_table: Callable[[], Path | None]
) -> None:
    """Read the sources until each field of the condition has been seen, and refuse a field that never is.

    That usually takes one sample. Where a source cannot be read ahead, `check_condition_after` decides.
    """
    sources = job.sources
    if selection.where is None or not all(map(can_reread, sources)):
        return
    condition = Expression(selection.where)
    unseen_fields = _find_unseen_fields(condition, job.folder_state)
    if not unseen_fields:
        return
    pipeline = build_pipeline(
        selection=selection, transfer=job.settings.transfer, table=open_table(), reader=job.make_reader()
    )
    has_samples = False
    # Shards that lack a field tend to lie together, so a shuffled order comes sooner to one that has it.
    shuffled = random.Random(0).sample(sources, len(sources))
    for number, source in enumerate(shuffled):
        if number == 1:
            field = min(unseen_fields)
            others = count(len(sources) - 1, "other shard")
            notice(f"--where asks about {field}, which one shard lacks: looking for it in {others}")
        with closing(pipeline.select([source], READING).iterator()) as events:  # type: ignore[type-var]
            for event in events:
                if isinstance(event, ShardAbort) and event.final:
                    return  # The job itself will report why this shard cannot be read.
                if isinstance(event, Sample):
                    has_samples = True
                    with suppress(DataError):
                        unseen_fields.difference_update(find_present_fields(event, condition, selection))
                if not unseen_fields:
                    return
    if has_samples:
        raise make_absent_fields_error(unseen_fields, "the input")


def check_condition_after(folder: OutputFolder, folder_state: FolderState, selection: Selection) -> None:
    """Refuse a condition that has proved unfit, once every shard has been tried.

    If the folder has no sample, its recipe is taken back, so that the corrected command can use the folder.
    """
    if selection.where is None:
        return
    untried_shards = folder_state.planned.keys() - folder_state.receipt_summaries.keys()
    if untried_shards:
        return
    is_empty = _has_no_sample(folder_state)
    error = _find_fault(Expression(selection.where), folder_state, is_empty)
    if error is None:
        return
    if not is_empty:
        raise UsageError(
            f"{error}. The samples in {folder_state.url} were chosen without it: use another folder"
        )
    folder.start_over(folder_state)
    raise error


def _has_no_sample(folder_state: FolderState) -> bool:
    """Tell whether the folder surely holds no sample. A tar without a receipt may have some."""
    receipts = folder_state.receipt_summaries
    if not folder_state.with_tars <= receipts.keys():
        return False
    return not any(receipt.counts.written for receipt in receipts.values() if receipt.status != "failed")


def _find_fault(condition: Expression, folder_state: FolderState, is_empty: bool) -> UsageError | None:
    """Return the error for a field that no sample has, or for comparisons that have left the folder empty."""
    receipts = folder_state.receipt_summaries.values()
    is_complete = folder_state.planned.keys() <= folder_state.finished.keys()
    unseen_fields = _find_unseen_fields(condition, folder_state)
    if unseen_fields and is_complete and any(receipt.counts.read for receipt in receipts):
        return make_absent_fields_error(unseen_fields, "the input")
    causes = [receipt.cause for receipt in receipts if receipt.cause and INCOMPARABLE in receipt.rejects]
    if causes and is_empty:
        return UsageError(f"no sample was written: {causes[0]}")
    return None


def _find_unseen_fields(condition: Expression, folder_state: FolderState) -> set[str]:
    """Name the condition's fields that no sample of a finished shard has had."""
    tallies: Counter[str] = Counter()
    for receipt in folder_state.finished.values():
        tallies.update(receipt.tallies)
    return {field for field in condition.fields if not tallies[WITH_FIELD + field]}
