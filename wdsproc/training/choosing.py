"""Find which samples of a reader's shards it reads: by `where`, by `holdout`, and by whether they make a row.

Ranks can agree on their numbers of batches only if each knows that beforehand, for every shard. So the ranks
share the surveys of the shards, and keep them in the user's cache. Opening again then reads no shard.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.filtering import make_filters, require_fields
from wdsproc.folder.holdout import GroupCounts, Holdout
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.shared_results import gather_results
from wdsproc.sequences.survey import ShardSurvey, Surveyor
from wdsproc.storage.sources import Transfer
from wdsproc.training.files import OpenShards
from wdsproc.training.id_rows import IdRows

Predicate = Callable[[Any], object]
"""Takes a sample's JSON, and returns a true value if the sample is to be read."""
VALIDATION = "validation"
_SHARDS_FETCHED_AHEAD = 4
_INDEXES_FETCHED_AHEAD = 16


@dataclass(frozen=True)
class ChoiceSettings:
    """The arguments of `load` that choose samples."""

    split: str | None
    where: Predicate | str | None
    holdout: Holdout | None

    def __post_init__(self) -> None:
        if not (self.where is None or isinstance(self.where, str) or callable(self.where)):
            raise UsageError(f"where must be a condition or a function, not {self.where!r:.80}")
        if self.holdout and self.split is None:
            raise UsageError(f"with holdout, split must name one side: {TRAIN!r} or {VALIDATION!r}")

    @property
    def wants_held_out(self) -> bool:
        return bool(self.holdout) and self.split == VALIDATION

    @property
    def stored_split(self) -> str | None:
        """The split whose shards are read. Held-out samples lie in those for training."""
        return TRAIN if self.wants_held_out else self.split


class Chooser:
    """Surveys the shards of a reader's folders. `names_by_folder` has those of the split that is read."""

    def __init__(
        self,
        folder_states: Sequence[FolderState],
        names_by_folder: Sequence[Sequence[str]],
        settings: ChoiceSettings,
        id_rows: IdRows | None,
        transfer: Transfer,
    ) -> None:
        self._folder_states = folder_states
        self._names_by_folder = names_by_folder
        self._settings = settings
        self._id_rows = id_rows
        self._transfer = transfer
        self._filters = []
        if isinstance(settings.where, str):
            self._filters = make_filters(folder_states, settings.where)
        self._surveyors = [self._make_surveyor(folder) for folder in range(len(folder_states))]
        self._groups = GroupCounts()
        self._passed_by_folder = [0] * len(folder_states)
        # A function's verdicts cannot be cached, since nothing shows whether it is the same function.
        self._verdict_bits: list[list[bytes]] = []
        if callable(settings.where):
            self._verdict_bits = [self._ask_predicate(folder) for folder in range(len(folder_states))]

    @property
    def has_work(self) -> bool:
        """Whether anything is chosen. If not, every sample is read, and no shard need be surveyed."""
        return self._surveyors[0].has_work or bool(self._verdict_bits)

    def describe(self, folder: int) -> bytes:
        """Return all that decides a folder's surveys and the splits of its shards."""
        splits = [self._folder_states[folder].split_of(name) for name in self._names_by_folder[folder]]
        verdicts = self._verdict_bits[folder] if self._verdict_bits else None
        return ascii((self._make_keys(folder), splits, verdicts)).encode()

    def read_surveys(self, folder: int) -> Iterator[ShardSurvey]:
        """Yield the survey of each of a folder's shards, from the cache, from another rank, or anew."""
        surveyor = self._surveyors[folder]
        names = self._names_by_folder[folder]
        with closing(_ShardSurveys(surveyor, names, self._transfer)) as maker:
            for number, data in enumerate(gather_results(self._make_keys(folder), maker.make)):
                survey = ShardSurvey.decode(data)
                if self._verdict_bits:
                    bits = np.frombuffer(self._verdict_bits[folder][number], np.uint8)
                    survey = survey.keep_only(np.unpackbits(bits, count=len(survey.outcomes)))
                yield survey

    def read_and_count(self, folder: int) -> Iterator[ShardSurvey]:
        """Yield what `read_surveys` does, and add it up for `check`. Call this once for each folder."""
        for survey in self.read_surveys(folder):
            self._groups.add(survey.groups)
            self._passed_by_folder[folder] += int(np.count_nonzero(survey.outcomes))
            if self._filters:
                self._filters[folder].absent_fields &= survey.absent_fields
            yield survey

    def check(self) -> None:
        """Refuse a condition that does not fit the folders, and a holdout that leaves a side empty."""
        if self._filters:
            require_fields(list(zip(self._filters, self._names_by_folder, strict=True)))
        for folder_state, passed in zip(self._folder_states, self._passed_by_folder, strict=True):
            if not passed:
                raise UsageError(f"`where` keeps no sample of {folder_state.url}")
        if self._settings.holdout and self._groups.samples:
            self._settings.holdout.require_both_sides(self._groups)

    def _make_surveyor(self, folder: int) -> Surveyor:
        surveyor = Surveyor(
            self._folder_states[folder],
            sample_filter=self._filters[folder] if self._filters else None,
            holdout=self._settings.holdout,
        )
        if self._id_rows:
            return self._id_rows.add_measuring(surveyor)
        return surveyor

    def _make_keys(self, folder: int) -> list[bytes]:
        """Return, for each of a folder's shards, all that decides its survey."""
        measuring = self._id_rows.describe_measuring() if self._id_rows else None
        surveyor = self._surveyors[folder]
        return [
            ascii(("survey", measuring, surveyor.describe(name))).encode()
            for name in self._names_by_folder[folder]
        ]

    def _ask_predicate(self, folder: int) -> list[bytes]:
        """Return, for each of a folder's shards, a bit for each sample that says whether it is wanted."""
        predicate = self._settings.where
        assert callable(predicate)
        shards = [self._folder_states[folder].shard(name) for name in self._names_by_folder[folder]]
        bits_by_shard = []
        with closing(OpenShards(self._transfer)) as files:
            for place, shard in enumerate(shards):
                files.keep_open(shards[place : place + _SHARDS_FETCHED_AHEAD])
                samples = map(partial(files.read_sample, shard), range(shard.count))
                verdicts = [_call_predicate(predicate, sample, shard.url) for sample in samples]
                bits_by_shard.append(np.packbits(verdicts).tobytes())
        return bits_by_shard


class _ShardSurveys:
    """Surveys a folder's shards in any order. While they are asked for in a row, it fetches ahead."""

    def __init__(self, surveyor: Surveyor, names: Sequence[str], transfer: Transfer) -> None:
        self._surveyor = surveyor
        self._names = names
        self._files = OpenShards(transfer)
        self._indexes: Iterator[tuple[str, list[IndexRow]]] = iter(())
        self._next_number: int | None = None

    def make(self, number: int) -> bytes:
        """Return the encoded survey of the shard with this place among the names."""
        folder_state = self._surveyor.folder_state
        name = self._names[number]
        is_in_a_row = number == self._next_number
        self._next_number = number + 1
        if self._surveyor.reads_samples(name):
            upcoming = self._names[number : number + (_SHARDS_FETCHED_AHEAD if is_in_a_row else 1)]
            self._files.keep_open(map(folder_state.shard, upcoming))

        index = next(self._indexes, None) if is_in_a_row else None
        if index is None:
            upcoming = self._names[number : number + (_INDEXES_FETCHED_AHEAD if is_in_a_row else 1)]
            self._indexes = folder_state.read_indexes(upcoming, IndexRow)
            index = next(self._indexes)
        shard = folder_state.shard(name)
        samples = map(partial(self._files.read_sample, shard), range(shard.count))
        return self._surveyor.survey(name, index[1], samples).encode()

    def close(self) -> None:
        self._files.close()


def _call_predicate(predicate: Predicate, sample: StoredSample, url: str) -> bool:
    metadata = sample.metadata()
    try:
        return bool(predicate(metadata))
    except Exception as error:
        raise UsageError(f"`where` raised {error!r} for {sample.key} in {url}") from error
