"""Which rank of how many reads a dataset in the user's own program."""

import torch

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import find_rank


def choose_data_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size: as given, else from torch.distributed, else from the launcher.

    Given ranks win even under torchrun, since a model that spans several processes has fewer data ranks.
    """
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        launched = find_rank()
        return launched.index, launched.world_size
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(f"give rank and world_size together, ranks from 0, not {rank} and {world_size}")
    return rank, world_size
