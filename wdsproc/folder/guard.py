"""The one place that decides whether a run may change what a folder holds.

A rerun may add samples and correct their text. Whatever else it would do to finished work needs the user's
consent, which is `--redo changed` or `--redo all`. The guard is asked twice:

1. Before anything is written, the job rehearses the shards that could disturb finished work: it makes them
   without a codec, and asks for their `losses`. So a refused run changes nothing, and `--dry-run` can tell.
2. No shard is published without `admit`, which holds even if a source has changed since the rehearsal.
"""

import base64
import os
import posixpath
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import xxhash
from msgspec import Struct

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.folder.contents import HeldSample, from_index, index_rows, is_foreign, read_contents
from wdsproc.folder.losses import (
    FIELD,
    REPEATS,
    SAMPLES,
    Loss,
    loss_of,
    pair_up,
    repeated,
    replacement_losses,
)
from wdsproc.folder.readme import README
from wdsproc.folder.receipts import FINISHED, finished_receipt
from wdsproc.folder.records import index_path, receipt_path, sizes_path, tar_path
from wdsproc.folder.stored import IndexRow
from wdsproc.folder.survey import Survey
from wdsproc.storage.registry import is_local
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store

CONSENT = ("changed", "all")
_CACHED_SHARDS = 8


class Refused(WdsprocError):
    """The guard did not admit a shard. The job gathers the `losses`, and stops."""

    def __init__(self, losses: list[Loss]) -> None:
        super().__init__(str(losses[0]))
        self.losses = losses


@dataclass(frozen=True)
class Attempt:
    """A new shard that is ready to be published. `why_gone` explains why a key is not among its samples.

    `source_sha256` is set if the source has a receipt, and was found to fit it.
    """

    name: str
    source: str
    source_sha256: str | None
    rows: Callable[[], list[IndexRow]]
    samples: Callable[[], list[HeldSample]]
    why_gone: Callable[[str], str]


class OtherShard(Struct, frozen=True):
    """A shard that no source of the run stands for. `marks` is one 64-bit number a sample, in Base64."""

    marks: str
    is_finished: bool
    has_source: bool


class GuardPlan(Struct, frozen=True):
    """What the guard must know of a folder, in a form that the leader can send to the other ranks.

    `existing` names the shards to be written that have a tar or a finished receipt already.
    """

    consent: bool = False
    existing: list[str] = []
    others: dict[str, OtherShard] = {}

    def to_rehearse(self, names: Iterable[str], redo: str | None, dry_run: bool) -> list[str]:
        """Choose the shards to rehearse, out of those to be written.

        Rehearsing a new shard decodes it twice, so an ordinary run leaves those to `admit`. With consent,
        only repeats must be known beforehand, as they are taken out of their earlier shards first.
        """
        if self.others and (dry_run or redo in CONSENT):
            return list(names)
        if self.consent and not dry_run:
            return []
        existing = set(self.existing)
        return [name for name in names if name in existing]


def plan_guard(
    survey: Survey,
    todo: Collection[str],
    standing: Collection[str],
    redo: str | None,
    with_sources: Callable[[list[str]], Collection[str]],
) -> GuardPlan:
    """Look at the folder on behalf of a run that will write the shards in `todo`.

    `standing` names the shards that the run's sources account for. The samples of any other shard may have
    moved into those sources, unless it is among the names that `with_sources` finds to have theirs still.
    Raises UsageError if a file of the user's is in the way.
    """
    _refuse_foreign_files(survey, todo)
    if not todo:
        return GuardPlan()
    finished = {name for name, brief in survey.briefs.items() if brief.status in FINISHED}
    existing = [name for name in todo if tar_path(name) in survey.listing or name in finished]
    names = sorted(survey.with_tars.difference(standing, todo))
    has_source = with_sources(names) if names else ()
    by_path = {index_path(name): name for name in names}
    others = {}
    for path, index in survey.store.read_many(by_path, survey.listing):
        name = by_path[path]
        marks = [_mark(sample) for sample in map(from_index, index_rows(index)) if not sample.is_silent]
        if marks:
            text = base64.b64encode(np.array(marks, np.uint64).data).decode()
            others[name] = OtherShard(
                text, is_finished=name in survey.finished, has_source=name in has_source
            )
    return GuardPlan(consent=redo in CONSENT, existing=existing, others=others)


def removal_losses(store: Store, names: Iterable[str], cause: str) -> Iterator[Loss]:
    """Yield what would go if these shards were removed."""
    for name in names:
        held = _contents(store, name)
        if held:
            yield loss_of(name, SAMPLES, held, cause=cause)


class Guard:
    """Judges each new shard against what the folder holds at that moment. Several threads may share one."""

    def __init__(self, store: Store, plan: GuardPlan) -> None:
        self.store = store
        self.plan = plan
        self._existing = set(plan.existing)
        self._lock = threading.Lock()
        self._other_contents = lru_cache(_CACHED_SHARDS)(lambda name: read_contents(store, name) or [])

    def replaces(self, name: str) -> bool:
        """Tell whether publishing this shard would take the place of something."""
        url = self.store.locate(tar_path(name))
        return name in self._existing or (is_local(url) and os.path.lexists(url))

    def losses(self, attempt: Attempt) -> list[Loss]:
        """List what publishing the attempt would take out of the folder, or put into it twice."""
        old = _contents(self.store, attempt.name) if self.replaces(attempt.name) else []
        with self._lock:
            others = {name: self._other_contents(name) for name in self._shards_like(attempt)}
        if not old and not others:
            return []
        pairs, gained = pair_up(old, attempt.samples())
        losses = list(replacement_losses(attempt.name, attempt.source, pairs, gained, attempt.why_gone))
        if losses and self._mends_damage(attempt):  # the sound that goes is the damage
            losses = [loss for loss in losses if loss.kind == FIELD]
        for name, held in others.items():
            losses += self._repeats(name, held, attempt.source, gained)
        return losses

    def admit(self, attempt: Attempt) -> None:
        """Raise Refused unless the attempt may be published. Not even consent lets a sample in twice."""
        if self.plan.consent and attempt.name in self._existing and not self.plan.others:
            return
        losses = self.losses(attempt)
        if self.plan.consent:
            losses = [loss for loss in losses if loss.kind == REPEATS]
        if losses:
            raise Refused(losses)

    def _repeats(
        self, name: str, held: list[HeldSample], source: str, gained: list[HeldSample]
    ) -> list[Loss]:
        """List the samples that another shard holds too, and those that would go if they were taken out."""
        other = self.plan.others[name]
        again = repeated(held, gained, may_have_moved=not other.has_source)
        if not again:
            return []
        losses = [loss_of(name, REPEATS, again, source)]
        keys = {sample.key for sample in again}
        rest = [sample for sample in held if sample.key not in keys]
        if rest and not other.is_finished:
            losses.append(loss_of(name, SAMPLES, rest, cause="an unfinished shard can only go whole"))
        return losses

    def _mends_damage(self, attempt: Attempt) -> bool:
        """Tell whether the old shard was made from a corrupt copy of this very source."""
        receipt = finished_receipt(self.store.read(receipt_path(attempt.name)))
        expected = receipt.source.expected_sha256 if receipt else None
        return expected is not None and expected == attempt.source_sha256

    def _shards_like(self, attempt: Attempt) -> list[str]:
        """Name the other shards that share a mark with the attempt. Only those are worth reading."""
        if not self.plan.others:
            return []
        samples = [from_index(row) for row in attempt.rows()]
        own = np.array([mark(sample) for sample in samples for mark in (_mark, _mark_by_key)], np.uint64)
        marks, owners = self._sorted_marks
        places = marks.searchsorted(own).clip(max=len(marks) - 1)
        names = list(self.plan.others)
        return [names[number] for number in np.unique(owners[places[marks[places] == own]])]

    @cached_property
    def _sorted_marks(self) -> tuple[np.ndarray, np.ndarray]:
        """All marks in order, and for each the number of its shard."""
        parts = [np.frombuffer(base64.b64decode(each.marks), np.uint64) for each in self.plan.others.values()]
        marks = np.concatenate(parts)
        owners = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
        order = marks.argsort(kind="stable")
        return marks[order], owners[order]


def _mark(sample: HeldSample) -> int:
    sound = sample.decoded or sample.stored
    return xxhash.xxh3_64_intdigest(sound.encode()) if sound else _mark_by_key(sample)


def _mark_by_key(sample: HeldSample) -> int:
    """An index without hashes can only hint that its tar holds the same sample."""
    return xxhash.xxh3_64_intdigest(ascii((posixpath.basename(sample.key), sample.lengths)).encode())


def _contents(store: Store, name: str) -> list[HeldSample]:
    held = read_contents(store, name)
    if held is None:
        raise _not_ours(store, tar_path(name))
    return held


def _refuse_foreign_files(survey: Survey, todo: Collection[str]) -> None:
    """No flag consents to overwriting a file that wdsproc did not write."""
    ours = set()
    if survey.recipe.job:
        ours = {README, *map(sizes_path, survey.planned), *map(tar_path, survey.with_tars)}
    wanted = {README, *map(sizes_path, todo), *map(tar_path, todo)}
    for path in sorted(survey.listing.keys() & wanted - ours):
        raise _not_ours(survey.store, path)
    for name in todo:
        doubtful = name in survey.with_tars and name not in survey.finished
        if doubtful and _has_foreign_header(survey, name):
            raise _not_ours(survey.store, tar_path(name))


def _has_foreign_header(survey: Survey, name: str) -> bool:
    backend = survey.store.backend
    entry = survey.listing[tar_path(name)]
    source = Source(survey.store.locate(tar_path(name)), entry.size, stamp=entry.stamp)
    has_receipt = name in survey.briefs and survey.briefs[name].status in FINISHED

    def attempt() -> bool:
        with backend.open(source) as incoming:
            return is_foreign(incoming, has_receipt)

    return retried(attempt, backend.transfer.retries)


def _not_ours(store: Store, path: str) -> UsageError:
    return UsageError(
        f"the output would overwrite {store.locate(path)}, which wdsproc did not write: "
        "move it away, or choose another folder with -o"
    )
