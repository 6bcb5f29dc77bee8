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
from wdsproc.folder.survey import Survey
from wdsproc.runtime.driver import FolderJob
from wdsproc.samples.choosing import fields_present
from wdsproc.samples.events import WITH_FIELD, Abort, Sample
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
    absent = _never_counted(where, job.survey)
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
                if isinstance(event, Abort) and event.final:
                    return  # the job reports why this shard cannot be read
                if isinstance(event, Sample):
                    has_samples = True
                    with suppress(DataError):
                        absent.difference_update(fields_present(event, where, selection))
                if not absent:
                    return
    if has_samples:
        raise absent_fields_error(absent, "the input")


def check_outcome(folder: OutputFolder, survey: Survey, selection: Selection) -> None:
    """Refuse a condition that has proved unfit now that every shard was tried.

    If the folder has no sample, its recipe is taken back, so that the corrected command can use it.
    """
    if selection.where is None or survey.planned.keys() - survey.briefs.keys():
        return
    briefs = survey.briefs.values()
    is_empty = survey.with_tars <= survey.briefs.keys() and not any(
        brief.counts.written for brief in briefs if brief.status != "failed"
    )
    is_complete = survey.planned.keys() <= survey.finished.keys()
    absent = _never_counted(Expression(selection.where), survey)
    causes = [brief.cause for brief in briefs if brief.cause and INCOMPARABLE in brief.rejects]
    if absent and is_complete and any(brief.counts.read for brief in briefs):
        error = absent_fields_error(absent, "the input")
    elif causes and is_empty:
        error = UsageError(f"no sample was written: {causes[0]}")
    else:
        return
    if not is_empty:
        raise UsageError(f"{error}. The samples in {survey.url} were chosen without it: use another folder")
    folder.start_over(survey)
    raise error


def _never_counted(where: Expression, survey: Survey) -> set[str]:
    """Name the condition's fields that no sample of a finished shard has had."""
    tallies: Counter[str] = Counter()
    for brief in survey.finished.values():
        tallies.update(brief.tallies)
    return {name for name in where.fields if not tallies[WITH_FIELD + name]}
