"""The first stages of every job's pipeline, which decide the shards that this rank and worker read."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import webdataset as wds
from msgspec import Struct

from wdsproc.core.ranks import Rank
from wdsproc.runtime.team import Team
from wdsproc.storage.registry import can_reread
from wdsproc.storage.sources import Source


class ShardsLeft(Struct, frozen=True):
    """The leader's answer after a round of work: the numbers of the sources that need another round."""

    numbers: list[int]


class RankShare:
    """Deals the sources out to the ranks, and lets a rank that has finished its own help the others.

    A source's number is its position in `sources`, and `todo` has the numbers of those that are to be read.
    Every rank splits the same whole list, and only then leaves out what is not in `todo`. So the owner of
    source `n` is always rank `n % world_size`.
    """

    def __init__(self, team: Team, sources: Sequence[Source], todo: Collection[int]) -> None:
        self.team = team
        self.sources = sources
        self.todo = set(todo)
        self.number_by_url = {source.url: number for number, source in enumerate(sources)}

    def make_shard_list(self) -> wds.SimpleShardList:
        return wds.SimpleShardList([source.url for source in self.sources])

    def make_claiming_pipeline(self) -> wds.DataPipeline:
        """Return the first stages of a job whose workers do all the work, and so claim shards themselves."""
        return wds.DataPipeline(
            self.make_shard_list(),
            wds.split_by_node,
            self.skip_finished,
            wds.split_by_worker,
            self.help_other_ranks,
            partial(filter, self.claim),
        )

    def claim(self, source: Source) -> bool:
        """Try to take the source, and tell whether this rank has it."""
        return self.team.claim(self.number_by_url[source.url])

    def is_available(self, source: Source) -> bool:
        """Tell whether no other rank has claimed the source."""
        return self.team.find_other_claimant(self.number_by_url[source.url]) is None

    def list_expected(self) -> list[Source]:
        """List the sources in `todo` that this rank's summary covers. Its progress is measured by them."""
        numbers = self.team.select_covered(range(len(self.sources)))
        return [self.sources[number] for number in numbers if number in self.todo]

    def skip_finished(self, shards: Iterable[dict[str, str]]) -> Iterator[Source]:
        """Yield the sources in `todo`, out of the `{"url": ...}` items that `wds.split_by_node` gives."""
        # `split_by_node` goes by torchrun's variables, and runs while its items are taken here.
        with _torchrun_variables(self.team.rank):
            numbers = [self.number_by_url[shard["url"]] for shard in shards]
        for number in numbers:
            if number in self.todo:
                yield self.sources[number]

    def help_other_ranks(self, own_sources: Iterable[Source]) -> Iterator[Source]:
        """Yield this worker's own sources, and then the sources of other ranks that nobody has claimed.

        An owner works from the front of its share, so a helper takes from the back until the two meet.
        """
        yield from filter(self.is_available, own_sources)
        rank = self.team.rank
        for distance in range(1, rank.world_size):
            if not self.team.is_connected:
                return
            owner = (rank.index + distance) % rank.world_size
            owners_share = range(owner, len(self.sources), rank.world_size)
            from_the_back = (number for number in reversed(owners_share) if number in self.todo)
            for number in wds.split_by_worker(from_the_back):
                claimant = self.team.find_other_claimant(number)
                if claimant == owner:
                    break
                # A stream that can be read only once is left to its owner, since a look would use it up.
                if claimant is None and can_reread(self.sources[number]):
                    yield self.sources[number]


@contextmanager
def _torchrun_variables(rank: Rank) -> Iterator[None]:
    """Set `RANK` and `WORLD_SIZE` as torchrun would for the time of the block, under any launcher."""
    variables = {"RANK": str(rank.index), "WORLD_SIZE": str(rank.world_size)}
    earlier_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
