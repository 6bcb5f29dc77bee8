"""Running numbered tasks on all cores of all ranks. Each task leaves its own record that it is done."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

import webdataset as wds
from msgspec import Struct

from wdsproc.core.errors import WdsprocError
from wdsproc.core.ranks import cores_per_rank
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.team import Team
from wdsproc.runtime.workers import run_in_workers

T = TypeVar("T")
_ROUNDS = 3


class _TasksLeft(Struct, frozen=True):
    """The tasks that have left no record yet."""

    numbers: list[int]


def run_tasks(
    team: Team,
    shards: Sequence[float],
    done: Callable[[], set[int]],
    do: Callable[[int], None],
    workers: int | None,
    progress: Progress,
) -> None:
    """Call `do(n)` for each task `n` that is not done, on whichever rank and worker claims it first.

    `shards` has an entry for each task, which is how many shards the task counts as in the progress.
    `done` returns the numbers of the finished tasks. Only the leader calls it, and calls it again after each
    round, to find what a dead rank had claimed. Doing a task twice must therefore do no harm.
    """

    def find_tasks_left() -> _TasksLeft:
        return _TasksLeft(sorted(set(range(len(shards))) - done()))

    for round_number in range(_ROUNDS + 1):
        todo = run_on_leader(team, find_tasks_left, _TasksLeft).numbers
        if not todo:
            return
        if round_number == 0 and team.is_leader:
            done_before = sum(shards) - sum(shards[number] for number in todo)
            progress.advance(done_before)
        max_workers = cores_per_rank() if workers is None else workers
        num_workers = min(max_workers, len(todo))
        if num_workers < 2:  # One worker would be no faster than this process.
            num_workers = 0
        tasks = _do_tasks(team, todo, do, is_forked=num_workers > 0)
        with closing(run_in_workers(tasks, workers=num_workers)) as finished:
            for number in finished:
                if number is not None:
                    progress.advance(shards[number])
        team.end_round()
    raise WdsprocError("finished parts keep disappearing: all ranks must see the same output folder")


def run_on_leader(team: Team, make: Callable[[], T], kind: type[T]) -> T:
    """Call `make` on rank 0, and return its result on every rank, in a job that cannot have two leaders.

    This is `Team.share`, except that a rank which has lost rank 0 fails instead of leading itself.
    `kind` is the type of the result.
    """

    def make_on_rank_0() -> T:
        if team.rank.index != 0:
            raise WdsprocError("rank 0 is lost; finished parts are kept, so run the command again")
        return make()

    return team.share(make_on_rank_0, kind)


def _do_tasks(team: Team, todo: list[int], do: Callable[[int], None], is_forked: bool) -> Iterator[int]:
    """Do those of this process's tasks that it can claim, and yield the number of each."""
    numbers = todo
    if is_forked:
        # Each worker has one core, and a tokenizer's pool of threads would not survive the fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        numbers = wds.split_by_worker(todo)
    for number in numbers:
        if not team.is_connected or team.claim(number):
            do(number)
            yield number
