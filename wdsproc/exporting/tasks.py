"""Spread an export's work over all workers of all ranks, and carry typed records between them.

A record travels as JSON. Its type may be anything that msgspec converts, such as a `msgspec.Struct`, a named
tuple, or a list of either. Its dicts must have strings for keys.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.parts import Part
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.tasks import run_on_leader, run_tasks
from wdsproc.runtime.team import Team

Record = TypeVar("Record")


@dataclass(frozen=True)
class TaskRunner:
    """Runs the stages of one export. Every rank must run and settle the same things in the same order.

    Attributes:
        workers: The number of processes on this rank, or None for one on each of its cores.
        passes: The number of stages that go over the shards. Each has an equal share of `progress`.
    """

    tokens: TokenFolders
    delivery: Delivery
    team: Team
    workers: int | None
    progress: Progress
    passes: int

    def settle(self, decide: Callable[[], Record], record_type: type[Record]) -> Record:
        """Call `decide` on the leader alone, and return its record on every rank."""
        return run_on_leader(self.team, decide, record_type)

    def look_and_settle(
        self,
        parts: Sequence[Part],
        look: Callable[[Part], Record],
        merge: Callable[[Iterator[Record]], Record],
        record_type: type[Record],
    ) -> Record:
        """Have workers `look` at each part, and the leader `merge` their records in the order of the parts.

        Return the merged record on every rank. An export can do this once.
        """
        self.run("look", [part.samples for part in parts], lambda number, _: look(parts[number]))
        return self.settle(lambda: merge(self.read_results("look", len(parts), record_type)), record_type)

    def run(self, stage: str, sizes: Sequence[int], work: Callable[[int, PartFiles], object]) -> None:
        """Call `work(number, files)` for each task of the stage that is not done, and store what it returns.

        There is a task for each of `sizes`, which say how much the tasks count in the progress bar.
        """
        if not sizes:
            return

        def do_task(number: int) -> None:
            with self.delivery.task(stage, number) as (files, record):
                record.result = work(number, files)
                record.notes = list(self.tokens.notes)

        total_size = sum(sizes)
        shares = [size / total_size * self.progress.total / self.passes for size in sizes]
        run_tasks(
            self.team, shares, lambda: self.delivery.list_done(stage), do_task, self.workers, self.progress
        )

    def read_results(self, stage: str, task_count: int, record_type: type[Record]) -> Iterator[Record]:
        """Yield what each task of a stage has returned, and take over its notes. Only the leader does so."""
        for record in self.delivery.read_records(stage, task_count):
            for note in record.notes:
                self.tokens.note(note)
            yield msgspec.convert(record.result, record_type)
