"""A job whose input is shards, which `tokenize` and `repair` run."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from wdsproc.core.collector import no_collection
from wdsproc.core.text import count, printable
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.parent_folders import ParentFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.runtime import planning
from wdsproc.runtime.driver import FolderJob, ReadingStage
from wdsproc.runtime.job_plan import JobPlanner
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.shard_splits import with_splits
from wdsproc.runtime.table_pairing import pair_tables
from wdsproc.runtime.team import Team
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import disk_errors
from wdsproc.storage.sources import Source


class ShardJob(FolderJob):
    """Making one finds the inputs, so that a wrong call fails before any model is loaded.

    Only the leader looks at `homes`. `split` is the flag of that name. `stored` is the folder's recipe.
    """

    def __init__(
        self,
        shards: Shards,
        out: str | os.PathLike[str],
        settings: RunSettings,
        team: Team,
        any_home: bool = False,
        tables: Shards | None = None,
        split: str | None = None,
    ) -> None:
        super().__init__(out, settings, team)
        self._any_home = any_home

        def look() -> list[Any]:
            with disk_errors(self.folder.url), no_collection():
                found, root = planning.find_inputs(shards, self.folder_state, settings, split)
                homes = planning.find_parent_folders(found, settings.transfer, always=any_home)
                sources = with_splits(found, root, homes, self.folder_state, split)
                self.folder.refuse_overwriting_inputs(sources)
                names = {source.url: source.name for source in sources}
                self.homes = {
                    names[each.url]: homes[each.name]
                    for each in found
                    if each.name in homes and each.url in names
                }
                hashes = {name: brief.sha256 for name, brief in planning.receipts_of(self.homes).items()}
                renamed = [replace(each, name=names.get(each.url, each.name)) for each in found]
                paired, one = pair_tables(renamed, shards, tables, self.folder_state, settings)
            rows = [
                (
                    s.url,
                    s.size,
                    s.name,
                    s.stamp,
                    hashes.get(s.name),
                    *paired.get(s.url, (None, None)),
                    s.split,
                )
                for s in sources
            ]
            return [rows, root, self.folder_state.recipe.to_json(), one]

        rows, self.root, stored, self.one_table = team.share(look)
        self.sources = [Source(*row) for row in rows]
        self.stored = Recipe.from_json(stored)

    @cached_property
    def homes(self) -> dict[str, ParentFolder]:
        return planning.find_parent_folders(self.sources, self.settings.transfer, always=self._any_home)

    def reader(self, wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        if wanted is None:
            return ShardReader(self.settings.transfer)
        return ShardReader(self.settings.transfer, hashed=True, wanted=wanted, prefetch=True)

    @cached_property
    def _planner(self) -> JobPlanner:
        ours = self.team.answers_for(self.sources)
        return JobPlanner(self.folder_state, self.sources, ours, self.homes, self.settings)

    def _say_what_was_understood(self) -> None:
        counts = Counter(source.split or TRAIN for source in self.sources)
        if counts.keys() != {TRAIN}:
            by_split = ", ".join(f"{split} {number:,}" for split, number in counts.items())
            sys.stderr.write(printable(f"the input has {count(counts.total(), 'shard')} ({by_split})") + "\n")
