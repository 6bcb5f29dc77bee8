"""A job whose input is shards, which `tokenize` and `repair` run."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from msgspec import Struct

from wdsproc.core.collector import no_collection
from wdsproc.core.text import count, printable
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.parent_folders import ParentFolder
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.recipe import Recipe
from wdsproc.runtime import planning
from wdsproc.runtime.driver import FolderJob, ReadingStage
from wdsproc.runtime.job_plan import JobPlanner
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.shard_splits import assign_splits
from wdsproc.runtime.table_pairing import TableFile, pair_tables
from wdsproc.runtime.team import Team
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import translate_disk_errors
from wdsproc.storage.sources import Source


class _ShardInputs(Struct, frozen=True):
    """What the leader has found of the input and the folder. The fields are the job's attributes."""

    sources: list[Source]
    root: str | None
    stored_recipe: Recipe
    has_shared_table: bool


class ShardJob(FolderJob):
    """A job over input shards, which the leader lists for all ranks.

    Making the job finds the inputs, so that a wrong call fails before any model is loaded. `tables` is
    `--metadata`, and `split` is the flag of that name. With `find_all_parents`, every remote source's parent
    folder is looked for, whatever the source is called.

    Attributes:
        stored_recipe: The recipe that the output folder had when the job was made.
    """

    def __init__(
        self,
        shards: Shards,
        out: str | os.PathLike[str],
        settings: RunSettings,
        team: Team,
        find_all_parents: bool = False,
        tables: Shards | None = None,
        split: str | None = None,
    ) -> None:
        super().__init__(out, settings, team)
        self._find_all_parents = find_all_parents
        inputs = team.share(lambda: self._find_inputs(shards, tables, split), _ShardInputs)
        self.sources = inputs.sources
        self.root = inputs.root
        self.stored_recipe = inputs.stored_recipe
        self.has_shared_table = inputs.has_shared_table

    @cached_property
    def parent_folders(self) -> dict[str, ParentFolder]:
        """Find the sources' parent folders, by name. Only a leader needs them.

        Rank 0 sets this attribute while it finds the inputs. Another rank comes here if it goes on alone.
        """
        transfer = self.settings.transfer
        return planning.find_parent_folders(self.sources, transfer, always=self._find_all_parents)

    def make_reader(self, is_wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        if is_wanted is None:
            return ShardReader(self.settings.transfer)
        return ShardReader(self.settings.transfer, hashed=True, wanted=is_wanted, prefetch=True)

    def _find_inputs(self, shards: Shards, tables: Shards | None, split: str | None) -> _ShardInputs:
        """List the sources, and give each its name, split, side table and expected hash."""
        settings = self.settings
        with translate_disk_errors(self.folder.url), no_collection():
            listed, root = planning.find_inputs(shards, self.folder_state, settings, split)
            parents = planning.find_parent_folders(listed, settings.transfer, always=self._find_all_parents)
            chosen = assign_splits(listed, root, parents, self.folder_state, asked_split=split)
            self.folder.refuse_overwriting_inputs(chosen)

            # `--split` may have left some of the listed sources out, or have given them other names.
            name_by_url = {source.url: source.name for source in chosen}
            self.parent_folders = {
                name_by_url[source.url]: parents[source.name]
                for source in listed
                if source.name in parents and source.url in name_by_url
            }
            receipts = planning.find_source_receipts(self.parent_folders)

            # Tables are paired with all listed sources, as the user has typed the two lists in step.
            renamed = [replace(source, name=name_by_url.get(source.url, source.name)) for source in listed]
            pairing = pair_tables(renamed, shards, tables, folder_state=self.folder_state, settings=settings)
        sources = [
            _complete_source(source, receipts.get(source.name), pairing.tables.get(source.url))
            for source in chosen
        ]
        return _ShardInputs(
            sources=sources,
            root=root,
            stored_recipe=self.folder_state.recipe,
            has_shared_table=pairing.is_shared,
        )

    @cached_property
    def _planner(self) -> JobPlanner:
        return JobPlanner(
            folder_state=self.folder_state,
            sources=self.sources,
            covered=self.team.select_covered(self.sources),
            parent_folders=self.parent_folders,
            settings=self.settings,
            open_table=self.open_table,
        )

    def _describe_input(self) -> None:
        """Count the shards of each split, unless all of them are training data."""
        counts = Counter(source.split or TRAIN for source in self.sources)
        if counts.keys() != {TRAIN}:
            by_split = ", ".join(f"{split} {number:,}" for split, number in counts.items())
            sys.stderr.write(printable(f"the input has {count(counts.total(), 'shard')} ({by_split})") + "\n")


def _complete_source(source: Source, receipt: ReceiptSummary | None, table: TableFile | None) -> Source:
    """Return the source with the hash that its receipt gives, and with its side table."""
    return Source(
        url=source.url,
        size=source.size,
        name=source.name,
        stamp=source.stamp,
        sha256=receipt.sha256 if receipt else None,
        table=table.url if table else None,
        table_version=table.version if table else None,
        split=source.split,
    )
