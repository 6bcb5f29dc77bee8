"""The one place that decides whether a run may change what a folder holds.

A rerun may add samples and correct their text. Whatever else it would do to finished work needs the user's
consent, which is `--redo changed` or `--redo all`. The guard is asked twice:

1. Before anything is written, the job rehearses the shards that could disturb finished work: it makes them
   without a codec, and has the guard `judge` them. So a refused run changes nothing, and a dry run can tell.
2. No shard is published without `admit`, which holds even if a source has changed since the rehearsal.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from wdsproc.core.errors import WdsprocError
from wdsproc.folder.contents import HeldSample
from wdsproc.folder.foreign import own_contents, refuse_foreign_files
from wdsproc.folder.losses import FIELD, REPEATS, SAMPLES, Loss, loss_of, pair_up, refusal, replacement_losses
from wdsproc.folder.receipts import FINISHED, finished_receipt
from wdsproc.folder.records import receipt_path, tar_path
from wdsproc.folder.repeats import OtherShard, RepeatFinder, describe_others
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.storage.registry import is_local
from wdsproc.storage.stores import Store

CONSENT = ("changed", "all")


class ShardRefused(WdsprocError):
    """The guard did not admit a shard. The job gathers the `losses`, and stops."""

    def __init__(self, losses: list[Loss]) -> None:
        super().__init__(str(losses[0]))
        self.losses = losses


@dataclass(frozen=True)
class Attempt:
    """A new shard that has all its samples. `why_gone` explains why a key is not among them.

    `source_sha256` is set if the source has a receipt, and was found to fit it. One that `fails` will not
    be published.
    """

    name: str
    source: str
    source_sha256: str | None
    fails: bool
    rows: Callable[[], list[IndexRow]]
    samples: Callable[[], list[HeldSample]]
    why_gone: Callable[[str], str]


class Verdict(Struct, frozen=True):
    """An attempt `is_same` if it has just the stored shard's samples, with the same sound and members."""

    losses: list[Loss] = []
    is_same: bool = False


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
        their repeats must be known beforehand, as those are taken out of the earlier shards first.
        """
        if self.others and (dry_run or redo in CONSENT):
            return list(names)
        if redo == "all" and not dry_run:
            return []
        existing = set(self.existing)
        return [name for name in names if name in existing]


def plan_guard(
    folder_state: FolderState,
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
    refuse_foreign_files(folder_state, todo)
    if not todo:
        return GuardPlan()
    finished = {name for name, brief in folder_state.receipt_summaries.items() if brief.status in FINISHED}
    existing = [name for name in todo if tar_path(name) in folder_state.listing or name in finished]
    names = sorted(folder_state.with_tars.difference(standing, todo))
    others = describe_others(folder_state, names, with_sources(names)) if names else {}
    return GuardPlan(consent=redo in CONSENT, existing=existing, others=others)


def removal_losses(store: Store, names: Iterable[str], cause: str) -> Iterator[Loss]:
    """Yield what would go if these shards were removed."""
    for name in names:
        held = own_contents(store, name)
        if held:
            yield loss_of(name, SAMPLES, held, cause=cause)


def require_consent(url: str, losses: Sequence[Loss], redo: str | None, advice: Sequence[str] = ()) -> None:
    """Raise WouldLose if there are losses to which the user has not consented. `advice` joins its message."""
    if losses and redo not in CONSENT:
        raise refusal(url, losses, "nothing was changed", advice)


class Guard:
    """Judges each new shard against what the folder holds at that moment. Several threads may share one."""

    def __init__(self, store: Store, plan: GuardPlan) -> None:
        self.store = store
        self.plan = plan
        self._existing = set(plan.existing)
        self._repeats = RepeatFinder(store, plan.others)

    def replaces(self, name: str) -> bool:
        """Tell whether publishing this shard would take the place of something."""
        url = self.store.locate(tar_path(name))
        return name in self._existing or (is_local(url) and os.path.lexists(url))

    def judge(self, attempt: Attempt) -> Verdict:
        """Find what publishing the attempt would take out of the folder, or put into it twice."""
        old = own_contents(self.store, attempt.name) if self.replaces(attempt.name) else []
        # No sample may be taken out of its earlier shard for the sake of one that will not be published.
        suspects = self._repeats.suspects(attempt.rows()) if self.plan.others and not attempt.fails else []
        if not old and not suspects:
            return Verdict()
        new = attempt.samples()
        pairs, gained = pair_up(old, new)
        losses = list(replacement_losses(attempt.name, attempt.source, pairs, gained, attempt.why_gone))
        if losses and self._mends_damage(attempt):  # the sound that goes is the damage
            losses = [loss for loss in losses if loss.kind == FIELD]
        losses += self._repeats.losses(suspects, gained, attempt.source)
        is_same = len(old) == len(new) and all(map(HeldSample.equals, old, new))
        return Verdict(losses, is_same and not attempt.fails)

    def admit(self, attempt: Attempt) -> None:
        """Raise Refused unless the attempt may be published. Not even consent lets a sample in twice."""
        if self.plan.consent and attempt.name in self._existing and not self.plan.others:
            return
        losses = self.judge(attempt).losses
        if self.plan.consent:
            losses = [loss for loss in losses if loss.kind == REPEATS]
        if losses:
            raise ShardRefused(losses)

    def _mends_damage(self, attempt: Attempt) -> bool:
        """Tell whether the old shard was made from a corrupt copy of this very source."""
        receipt = finished_receipt(self.store.read(receipt_path(attempt.name)))
        expected = receipt.source.expected_sha256 if receipt else None
        return expected is not None and expected == attempt.source_sha256
