"""The first stages of every job's pipeline: which shards this rank and worker read."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import webdataset as wds

from wdsproc.runtime.team import Team
from wdsproc.storage.registry import can_reread
from wdsproc.storage.sources import Source


class RankShare:
    """Every rank splits the same whole list, and only then leaves out what is not in `todo`."""

    def __init__(self, team: Team, sources: Sequence[Source], todo: Collection[int]) -> None:
        self.team, self.sources, self.todo = team, sources, set(todo)
        self.numbers = {source.url: number for number, source in enumerate(sources)}

    def shard_list(self) -> wds.SimpleShardList:
        return wds.SimpleShardList([source.url for source in self.sources])

    def claimed_sources(self) -> wds.DataPipeline:
        """For a job whose workers do all the work, and so claim each shard themselves."""
        split = wds.split_by_node, self.unfinished, wds.split_by_worker, self.then_others
        return wds.DataPipeline(self.shard_list(), *split, partial(filter, self.claim))

    def claim(self, source: Source) -> bool:
        return self.team.claim(self.numbers[source.url])

    def wanted(self, source: Source) -> bool:
        """False once another rank has begun it."""
        return self.team.taken_by(self.numbers[source.url]) is None

    def expected(self) -> list[Source]:
        """What this rank's progress is measured against."""
        numbers = self.team.answers_for(range(len(self.sources)))
        return [self.sources[number] for number in numbers if number in self.todo]

    def unfinished(self, shards: Iterable[dict[str, str]]) -> Iterator[Source]:
        """`split_by_node` goes by torchrun's variables, so they are set while it runs, under any launcher."""
        rank = {"RANK": str(self.team.rank.index), "WORLD_SIZE": str(self.team.rank.world_size)}
        before = {name: os.environ.get(name) for name in rank}
        os.environ.update(rank)
        try:
            numbers = [self.numbers[shard["url"]] for shard in shards]
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
        yield from (self.sources[number] for number in numbers if number in self.todo)

    def then_others(self, own: Iterable[Source]) -> Iterator[Source]:
        """Owners work from the front of their share, so helpers take from the back until they meet."""
        yield from filter(self.wanted, own)
        me, world = self.team.rank.index, self.team.rank.world_size
        for owner in ((me + step) % world for step in range(1, world)):
            if not self.team.together:
                return
            theirs = (n for n in reversed(range(owner, len(self.sources), world)) if n in self.todo)
            for number in wds.split_by_worker(theirs):
                holder = self.team.taken_by(number)
                if holder == owner:
                    break
                if holder is None and can_reread(self.sources[number]):  # a look at a stream would eat it
                    yield self.sources[number]
