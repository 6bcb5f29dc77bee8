"""The one place that decides whether a run may change what a folder holds.

A rerun may add samples and correct their text. Whatever else it would do to finished work needs the user's
consent, which is `--redo changed` or `--redo all`. The guard is asked twice:

1. Before anything is written, the job makes the shards that could disturb finished work in a dry run, without
   a codec, and has the guard `judge` them. So a refused run changes nothing, and `--dry-run` can tell.
2. No shard is published without `admit`, which holds even if a source has changed since the dry run.

To judge a shard, the guard describes the samples of the old tar and of the new one (`folder/contents.py`),
compares them (`folder/losses.py`), and looks for the new samples in other shards (`folder/repeats.py`).
Files that wdsproc did not write are never replaced (`folder/foreign.py`).
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from wdsproc.core.errors import WdsprocError
from wdsproc.folder.contents import SampleDescription
from wdsproc.folder.foreign import describe_own_shard, refuse_foreign_files
from wdsproc.folder.losses import (
    FIELD,
    REPEATS,
    SAMPLES,
    Loss,
    find_replacement_losses,
    make_loss,
    make_refusal,
    pair_by_sound,
)
from wdsproc.folder.receipts import FINISHED, parse_finished_receipt
from wdsproc.folder.records import receipt_path, tar_path
from wdsproc.folder.repeats import OtherShard, RepeatFinder, describe_other_shards
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.storage.registry import is_local
from wdsproc.storage.stores import Store

CONSENTING_REDO_VALUES = ("changed", "all")
"""The values of `--redo` with which the user consents to losses."""


class ShardRefused(WdsprocError):
    """The guard did not admit a shard. The job gathers the `losses` of all such shards, and stops."""

    def __init__(self, losses: list[Loss]) -> None:
        super().__init__(str(losses[0]))
        self.losses = losses


@dataclass(frozen=True)
class Attempt:
    """A new shard that has all its samples and is not published yet, as the guard needs to see it.

    The last three attributes are functions, so that their work is done only if the guard asks for it.

    Attributes:
        name: The shard's name.
        source: What messages call the shard's source.
        source_sha256: The source's hash, if the source has a receipt and was found to fit it.
        fails: Whether the shard has failed, and so will not be published.
        parse_index: Returns the rows of the shard's index.
        describe_samples: Reads the shard's tar, and describes each sample.
        explain_absence: Takes a key that is not among the samples, and says why.
    """

    name: str
    source: str
    source_sha256: str | None
    fails: bool
    parse_index: Callable[[], list[IndexRow]]
    describe_samples: Callable[[], list[SampleDescription]]
    explain_absence: Callable[[str], str]


class Verdict(Struct, frozen=True):
    """What publishing an attempt would do to the folder.

    Attributes:
        losses: What the folder would lose, or would then hold twice.
        is_same: Whether the attempt has just the stored shard's samples, with the same sound and members.
    """

    losses: list[Loss] = []
    is_same: bool = False


class GuardPlan(Struct, frozen=True):
    """What the guard must know of a folder, in a form that the leader can send to the other ranks.

    Attributes:
        consent: Whether the user has consented to losses.
        existing: The names of the shards to be written that have a tar or a finished receipt already.
        others: The shards that no source of the run stands for, by name. A new shard may repeat their
            samples.
    """

    consent: bool = False
    existing: list[str] = []
    others: dict[str, OtherShard] = {}

    def choose_for_dry_run(self, names: Iterable[str], redo: str | None, dry_run: bool) -> list[str]:
        """Choose, out of the shards to be written, those that must first be made in a dry run.

        `redo` and `dry_run` are the flags of those names. A dry run of a new shard means decoding it twice,
        so an ordinary run leaves new shards to `Guard.admit`. With consent, their repeats must be known
        beforehand, because those are taken out of the earlier shards first.
        """
        if self.others and (dry_run or redo in CONSENTING_REDO_VALUES):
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
    """Look at the folder on behalf of a run. Raise UsageError if a file of the user's is in the way.

    Args:
        todo: The names of the shards that the run will write.
        standing: The names of the shards that the run's sources account for. The samples of any other shard
            may have moved into those sources.
        redo: The value of `--redo`.
        with_sources: Takes the names of those other shards, and selects the ones that still have their own
            sources. Their samples cannot have moved.
    """
    refuse_foreign_files(folder_state, todo)
    if not todo:
        return GuardPlan()

    existing = []
    for name in todo:
        receipt = folder_state.receipt_summaries.get(name)
        has_finished_receipt = receipt is not None and receipt.status in FINISHED
        if has_finished_receipt or tar_path(name) in folder_state.listing:
            existing.append(name)

    others: dict[str, OtherShard] = {}
    other_names = sorted(folder_state.with_tars.difference(standing, todo))
    if other_names:
        others = describe_other_shards(folder_state, other_names, names_with_source=with_sources(other_names))
    return GuardPlan(consent=redo in CONSENTING_REDO_VALUES, existing=existing, others=others)


def find_losses_of_removal(store: Store, names: Iterable[str], cause: str) -> Iterator[Loss]:
    """Yield what would go if these shards were removed."""
    for name in names:
        samples = describe_own_shard(store, name)
        if samples:
            yield make_loss(name, SAMPLES, samples, cause=cause)


def require_consent(url: str, losses: Sequence[Loss], redo: str | None, advice: Sequence[str] = ()) -> None:
    """Raise WouldLoseWork if there are losses without consent. The lines of `advice` join its message."""
    if losses and redo not in CONSENTING_REDO_VALUES:
        raise make_refusal(url, losses, outcome="nothing was changed", advice=advice)


class Guard:
    """Judges each new shard against what the folder holds at that moment. Several threads may share one."""

    def __init__(self, store: Store, plan: GuardPlan) -> None:
        self.store = store
        self.plan = plan
        self._existing = set(plan.existing)
        self._repeat_finder = RepeatFinder(store, plan.others)

    def would_replace(self, name: str) -> bool:
        """Tell whether publishing this shard would take the place of something.

        A local folder is looked at again, since another job may have written the tar after the plan was made.
        """
        if name in self._existing:
            return True
        url = self.store.locate(tar_path(name))
        return is_local(url) and os.path.lexists(url)

    def judge(self, attempt: Attempt) -> Verdict:
        """Find what publishing the attempt would take out of the folder, or put into it twice."""
        old_samples: list[SampleDescription] = []
        if self.would_replace(attempt.name):
            old_samples = describe_own_shard(self.store, attempt.name)
        # No sample may be taken out of its earlier shard for the sake of one that will not be published.
        suspects: list[str] = []
        if self.plan.others and not attempt.fails:
            suspects = self._repeat_finder.find_suspects(attempt.parse_index())
        if not old_samples and not suspects:
            return Verdict()

        new_samples = attempt.describe_samples()
        pairing = pair_by_sound(old_samples, new_samples)
        losses = list(find_replacement_losses(attempt.name, attempt.source, pairing, attempt.explain_absence))
        if losses and self._mends_damage(attempt):
            # The sound that would go is only the damage, so nothing but lost text counts.
            losses = [loss for loss in losses if loss.kind == FIELD]
        losses += self._repeat_finder.find_losses(suspects, pairing.gained, attempt.source)
        return Verdict(losses=losses, is_same=not attempt.fails and _are_same(old_samples, new_samples))

    def admit(self, attempt: Attempt) -> None:
        """Raise ShardRefused unless the attempt may be published. Not even consent lets a sample in twice."""
        if self.plan.consent and attempt.name in self._existing and not self.plan.others:
            return  # Any loss is allowed, and there is no other shard whose samples could be repeated.
        losses = self.judge(attempt).losses
        if self.plan.consent:
            losses = [loss for loss in losses if loss.kind == REPEATS]
        if losses:
            raise ShardRefused(losses)

    def _mends_damage(self, attempt: Attempt) -> bool:
        """Tell whether the old shard was made from a corrupt copy of this very source."""
        receipt = parse_finished_receipt(self.store.read(receipt_path(attempt.name)))
        if receipt is None or receipt.source.expected_sha256 is None:
            return False
        return receipt.source.expected_sha256 == attempt.source_sha256


def _are_same(old_samples: Sequence[SampleDescription], new_samples: Sequence[SampleDescription]) -> bool:
    if len(old_samples) != len(new_samples):
        return False
    return all(old.is_same_as(new) for old, new in zip(old_samples, new_samples, strict=True))
