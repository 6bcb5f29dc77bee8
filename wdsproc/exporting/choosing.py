"""Find which samples of each shard go into an export, and on which side of a holdout.

    workers    survey each bundle of shards > group each folder's samples, if rows have several
    leader     check the whole

Without a condition, a holdout, a mix or groups, every sample goes in, and no shard is read for that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.delivery import PartFiles
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.parts import SampleMask, encode_mask
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.folder.filtering import make_filters, require_fields
from wdsproc.folder.holdout import GroupCounts, Holdout
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.sequences.grouping.passages import ShardPassages
from wdsproc.sequences.grouping.planner import PassagePlanner
from wdsproc.sequences.outcomes import ShardOutcomes
from wdsproc.sequences.survey import ShardSurvey, Surveyor

_SURVEYS = "surveys"


@dataclass(frozen=True)
class ChoiceSettings:
    """The flags that choose an export's samples. `mix` has a weight for each folder."""

    where: str | None
    holdout: Holdout | None
    mix: Sequence[float] | None


class ShardChoice(NamedTuple):
    """The chosen samples of one shard, on one side of the holdout.

    Attributes:
        samples: The number of samples that begin a passage, or that the format will leave out.
        mask: Which samples those are.
        usable: The number of those that begin a passage.
        usable_mask: Which samples those are.
        length: The sum of the passages' lengths.
        bulk: The number of samples in the passages, with their context, and of those to be left out.
    """

    samples: int
    mask: SampleMask
    usable: int
    usable_mask: SampleMask
    length: int
    bulk: int


class Choices(NamedTuple):
    """The samples that stay in their split and those that are held out, by shard."""

    kept: dict[str, ShardChoice]
    held: dict[str, ShardChoice]


class BundleFindings(msgspec.Struct):
    """What the surveys of one bundle of shards have found.

    Attributes:
        passed: The number of samples that meet the condition.
        groups: What the holdout has counted.
        absent_fields: The fields of the condition that none of the samples has.
    """

    choices: Choices
    passed: int
    groups: GroupCounts
    absent_fields: list[str]


class Chooser:
    """Applies `--where`, `--holdout`, `--prompt-from` and `--turns-of`.

    Every rank calls `run`. The leader can then `collect` the choices.

    Attributes:
        bundles: The runs of shards that one task surveys. There are none if nothing is to be chosen.
    """

    def __init__(self, export_format: Format[Any], settings: ChoiceSettings) -> None:
        tokens = export_format.tokens
        self.settings = settings
        self._tokens = tokens
        self._format = export_format
        # Grouping stores each shard's passages as a piece of this label, from which the parts read them.
        self._passage_labels = {shard: f"passages-{number}" for number, shard in enumerate(tokens.shards)}
        self._filters = []
        if settings.where is not None:
            self._filters = make_filters(tokens.folder_states, settings.where)
        if settings.holdout:
            self._require_splits_for_holdout()

        self._surveyors = [self._make_surveyor(folder) for folder in range(len(tokens.folder_states))]
        self.bundles: list[list[str]] = []
        if self._surveyors[0].has_work:
            self.bundles = tokens.make_bundles(self._count_stored_samples())

    def run(self, runner: TaskRunner) -> None:
        """Survey all shards, and group their samples if the format's rows have several."""
        for sample_filter in self._filters:
            sample_filter.find_repeats()
        runner.run("choose", [len(bundle) for bundle in self.bundles], self._survey_bundle)
        if not self._format.grouping:
            return
        folders = range(len(self._tokens.folder_states))
        sizes = [len(self._tokens.shards_of(folder)) for folder in folders]
        runner.run("group", sizes, lambda folder, files: self._group_folder(folder, files, runner))

        def read_shard_passages(shard: str) -> ShardPassages:
            folder = self._tokens.places[shard].folder
            (piece,) = runner.delivery.read_pieces(self._passage_labels[shard], [folder])
            return ShardPassages.decode(piece)

        self._tokens.read_shard_passages = read_shard_passages

    def collect(self, runner: TaskRunner) -> tuple[Choices, int]:
        """Check what the tasks have found. Return the choices, and the number of filtered samples."""
        stored = self._count_stored_samples()
        if not self.bundles:
            whole = {
                shard: ShardChoice(size, mask=None, usable=size, usable_mask=None, length=size, bulk=size)
                for shard, size in stored.items()
            }
            return Choices(kept=whole, held={}), 0

        choices = Choices(kept={}, held={})
        groups = GroupCounts()
        passed_by_folder = [0] * len(self._tokens.folder_states)
        all_findings = runner.read_results("choose", len(self.bundles), BundleFindings)
        for bundle, findings in zip(self.bundles, all_findings, strict=True):
            folder = self._tokens.places[bundle[0]].folder
            _add_choices(choices, findings.choices)
            groups.add(findings.groups)
            passed_by_folder[folder] += findings.passed
            if self._filters:
                self._filters[folder].absent_fields.intersection_update(findings.absent_fields)
        if self._format.grouping:
            for grouped in runner.read_results("group", len(passed_by_folder), Choices):
                _add_choices(choices, grouped)

        filtered = sum(stored.values()) - sum(passed_by_folder)
        if self._filters:
            self._check_condition(passed_by_folder)
            self._tokens.note(f"{count(filtered, 'sample')} filtered by --where")
        if self.settings.holdout:
            self.settings.holdout.require_both_sides(groups)
            self._describe_holdout(self.settings.holdout.field, groups)
        # Bundles go split by split, but a split's parts must follow the order of its shards.
        kept = {shard: choices.kept[shard] for shard in stored}
        held = {shard: choices.held[shard] for shard in stored}
        return Choices(kept=kept, held=held), filtered

    def require_both_sides(self, written_splits: Sequence[str]) -> None:
        """Refuse a holdout if the format has left out every sample on one of its sides."""
        holdout = self.settings.holdout
        if not holdout:
            return
        if self._format.VALIDATION not in written_splits:
            side = self._format.VALIDATION
            advice = "larger"
        elif not any(map(is_train, written_splits)):
            side = "training"
            advice = "smaller"
        else:
            return
        raise UsageError(
            f"this format leaves out every sample that --holdout gives to {side}, as too long or without "
            f"text: choose a {advice} share than {holdout.share:g}"
        )

    def _make_surveyor(self, folder: int) -> Surveyor:
        # A mix must know beforehand which samples the format can use, or its shares would be off.
        needs_sizes = self.settings.mix or self._format.grouping
        return Surveyor(
            self._tokens.folder_states[folder],
            sample_filter=self._filters[folder] if self._filters else None,
            holdout=self.settings.holdout,
            measure=self._format.find_measure(index=[]) if needs_sizes else None,
            limits=self._format.limits,
            grouping=self._format.grouping,
        )

    def _count_stored_samples(self) -> dict[str, int]:
        return {shard: self._tokens.receipt_of(shard).counts.written for shard in self._tokens.shards}

    def _survey_bundle(self, bundle_number: int, files: PartFiles) -> BundleFindings:
        """Survey the shards of one bundle, and keep the surveys if they are needed for grouping."""
        tokens = self._tokens
        findings = BundleFindings(Choices(kept={}, held={}), passed=0, groups=GroupCounts(), absent_fields=[])
        absent_by_shard = []
        encoded_surveys = []
        for shard, rows in tokens.read_indexes(self.bundles[bundle_number], IndexRow):
            folder, name = tokens.places[shard]
            surveyor = self._surveyors[folder]
            if surveyor.measure:
                surveyor = replace(surveyor, measure=self._format.find_measure(index=rows))
            survey = surveyor.survey(name, rows, surveyor.folder_state.read_samples(name))
            outcomes = survey.outcomes
            if surveyor.measure:
                outcomes = survey.find_lone_outcomes(self._format.limits)
            _choose_by_outcomes(findings.choices, shard, outcomes, survey)
            findings.passed += int(np.count_nonzero(outcomes))
            findings.groups.add(survey.groups)
            absent_by_shard.append(survey.absent_fields)
            if self._format.grouping:
                encoded_surveys.append(survey.encode())
        findings.absent_fields = sorted(set.intersection(*absent_by_shard))
        if encoded_surveys:
            files.piece(_SURVEYS).write_bytes(msgspec.msgpack.encode(encoded_surveys))
        return findings

    def _group_folder(self, folder: int, files: PartFiles, runner: TaskRunner) -> Choices:
        """Make one folder's passages, store them as a piece for each shard, and return the new choices."""
        tokens = self._tokens
        assert self._format.grouping
        bundle_numbers = [
            number for number, bundle in enumerate(self.bundles) if tokens.places[bundle[0]].folder == folder
        ]
        shards = [shard for number in bundle_numbers for shard in self.bundles[number]]

        def read_surveys() -> Iterator[ShardSurvey]:
            for number in bundle_numbers:
                (piece,) = runner.delivery.read_pieces(_SURVEYS, [number])
                yield from map(ShardSurvey.decode, msgspec.msgpack.decode(piece))

        planner = PassagePlanner(
            tokens.folder_states[folder],
            names=[tokens.places[shard].name for shard in shards],
            grouping=self._format.grouping,
            limits=self._format.limits,
            stream_fields=[stream.field for stream in tokens.streams],
        )
        choices = Choices(kept={}, held={})
        for shard, passages in zip(shards, planner.plan(read_surveys()), strict=True):
            files.piece(self._passage_labels[shard]).write_bytes(passages.encode())
            _choose_by_outcomes(choices, shard, passages.outcomes, passages)
        return choices

    def _require_splits_for_holdout(self) -> None:
        splits = set(map(self._tokens.split_of, self._tokens.shards))
        if not any(map(is_train, splits)):
            raise UsageError(
                f"--holdout takes its samples from training, but only {', '.join(sorted(splits))} is exported"
            )
        if self._format.VALIDATION in splits:
            raise UsageError(
                f"{self._tokens.url} has a split {self._format.VALIDATION} already, "
                "so --holdout cannot make one: add --split train"
            )

    def _check_condition(self, passed_by_folder: list[int]) -> None:
        tokens = self._tokens
        filters_with_names = []
        for folder, sample_filter in enumerate(self._filters):
            names = [tokens.places[shard].name for shard in tokens.shards_of(folder)]
            filters_with_names.append((sample_filter, names))
        require_fields(filters_with_names)
        for folder_state, passed in zip(tokens.folder_states, passed_by_folder, strict=True):
            if not passed:
                raise UsageError(f"--where keeps no sample of {folder_state.url}")

    def _describe_holdout(self, field: str, counts: GroupCounts) -> None:
        share = counts.held / counts.samples
        groups = f"all with {count(len(counts.held_groups), 'value')} of {field}"
        self._tokens.note(f"{self._format.VALIDATION} has {share:.2%} of the samples: {groups}")
        if counts.ungrouped:
            self._tokens.note(f"{count(counts.ungrouped, 'sample')} with no {field} stayed in training")


def _choose_by_outcomes(choices: Choices, shard: str, outcomes: np.ndarray, found: ShardOutcomes) -> None:
    """Set a shard's choice on each side, from the outcome and the side of each of its stored samples."""
    is_held = found.is_held
    for side, is_on_side in ((choices.kept, ~is_held), (choices.held, is_held)):
        is_chosen = is_on_side & (outcomes != 0)
        is_usable = is_on_side & (outcomes > 0)
        side[shard] = ShardChoice(
            samples=int(is_chosen.sum()),
            mask=encode_mask(is_chosen),
            usable=int(is_usable.sum()),
            usable_mask=encode_mask(is_usable),
            length=int(outcomes[is_usable].sum(dtype=np.int64)),
            bulk=found.count_bulk(is_chosen),
        )


def _add_choices(choices: Choices, more: Choices) -> None:
    choices.kept.update(more.kept)
    choices.held.update(more.held)
