"""Numbered tasks that leave their own record, on all cores of all ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

import webdataset as wds

from wdsproc.core.errors import WdsprocError
from wdsproc.core.ranks import cores_per_rank
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.team import Team
from wdsproc.runtime.workers import in_workers

T = TypeVar("T")
_ROUNDS = 3


def run_tasks(
    team: Team,
    shards: Sequence[float],
    done: Callable[[], set[int]],
    do: Callable[[int], None],
    workers: int | None,
    progress: Progress,
) -> None:
    """Task `n` counts as `shards[n]` in the progress. Only the leader asks which are `done`.

    It asks again after each round, for what a dead rank had claimed. Doing a task twice must do no harm.
    """

    def undone() -> list[int]:
        return sorted(set(range(len(shards))) - done())

    def work(todo: list[int], forked: bool) -> Iterator[int]:
        if forked:  # each worker has one core, and a pool of threads would not survive the fork
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        for number in wds.split_by_worker(todo) if forked else todo:
            if not team.together or team.claim(number):
                do(number)
                yield number

    for attempt in range(_ROUNDS + 1):
        if not (todo := as_leader(team, undone)):
            return
        if not attempt and team.leads:
            progress.advance(sum(shards) - sum(shards[number] for number in todo))
        count = min(cores_per_rank() if workers is None else workers, len(todo))
        with closing(in_workers(work(todo, count > 1), count * (count > 1))) as finished:
            for number in finished:
                if number is not None:
                    progress.advance(shards[number])
        team.gather(None)
    raise WdsprocError("finished parts keep disappearing: all ranks must see the same output folder")


def as_leader(team: Team, make: Callable[[], T]) -> T:
    """`Team.share`, for a job that cannot have two leaders."""

    def unless_cut_off() -> T:
        if team.rank.index:
            raise WdsprocError("rank 0 is lost; finished parts are kept, so run the command again")
        return make()

    return team.share(unless_cut_off)
