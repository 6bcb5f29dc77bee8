"""`recordings`, the dataset that gives the sound of a folder's samples to the user's own models.

`sound_catalog.py` chooses and divides the samples, `sound_reader.py` reads them, and
`runtime/sound_checks.py` compares each with the index.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from wdsproc.codecs.resample import resample
from wdsproc.core.errors import UsageError, require_whole
from wdsproc.folder.output import open_folder
from wdsproc.inspecting.sound_catalog import SoundCatalog
from wdsproc.inspecting.sound_reader import SoundReader
from wdsproc.runtime.data_ranks import choose_data_rank
from wdsproc.runtime.loaders import calling_loader, identify_worker
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import Transfer


class Recordings(IterableDataset[tuple[str, np.ndarray, int]]):
    """The dataset that `recordings` returns. Loop over it, or give it to a DataLoader with `batch_size=None`.

    Attributes:
        rank: The rank whose share of the samples this dataset has.
        world_size: The number of ranks.
    """

    def __init__(
        self, catalog: SoundCatalog, reader: SoundReader, rank: int, world_size: int, sample_rate: int | None
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self._catalog = catalog
        self._reader = reader
        self._sample_rate = sample_rate
        self._rank_share = catalog.divide(catalog.whole, part=rank, parts=world_size)
        reader.prepare(catalog.list_shards(self._rank_share))

    def __iter__(self) -> Iterator[tuple[str, np.ndarray, int]]:
        """Yield the name, the float32 `[samples]` wave and the rate of each of this worker's samples."""
        _refuse_accelerate()
        worker_id, workers = identify_worker()
        share = self._catalog.divide(self._rank_share, part=worker_id, parts=workers)
        for shard_name, shard_recordings in self._catalog.read_share(share):
            for key, clip in self._reader.read_shard(shard_name, shard_recordings):
                rate = self._sample_rate or clip.rate
                wave = resample(torch.from_numpy(clip.wave), clip.rate, rate).numpy()
                yield self._catalog.name_sample(shard_name, key), wave, rate

    def __len__(self) -> int:
        """Return the number of this rank's samples."""
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        """Look at the calling loader as it pickles the dataset, since a spawned worker cannot see it."""
        _refuse_accelerate()
        return vars(self)

    @cached_property
    def _length(self) -> int:
        return self._catalog.count_samples(self._rank_share)


def _refuse_accelerate() -> None:
    """Refuse a loader that divides the samples again, which would lose most of them without a word.

    Leaving the division to Accelerate is no way out, as it drops or repeats samples to make ranks even.
    """
    caller = calling_loader()
    if caller and caller.divides:
        raise UsageError(
            "recordings divides its samples between ranks itself, and Accelerate would drop or repeat some: "
            "do not give its loader to accelerator.prepare"
        )


def recordings(
    out: str | os.PathLike[str],
    *,
    split: str | None = None,
    where: str | None = None,
    field: str | None = None,
    channel: int | None = None,
    sample_rate: int | None = None,
    sources: Shards | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    transfer: Transfer = Transfer(),
) -> Recordings:
    """Return a dataset of `(key, wave, rate)` for the samples of a finished folder, each as it was cut.

    `wave` is mono float32 `[samples]`, at the source's rate unless `sample_rate` is given. `key` names the
    sample in a table for `--metadata`: it is `SHARD/KEY` if several shards have the key.

    `split` and `where` choose samples as in `load`, but all splits are the default. `field` (`en`, `en.flac`)
    chooses among a sample's recordings, and `channel` among the channels that `--channels each` has kept
    apart. `sources` says where the job's input is, if it has moved.

    Each sample goes to exactly one worker of one rank, so ranks may get different numbers of samples. They
    come from torch.distributed, torchrun or srun, unless `rank` and `world_size` are given.
    """
    if channel is not None:
        require_whole("channel", channel, minimum=0)
    if sample_rate is not None:
        require_whole("sample_rate", sample_rate, minimum=1)
    if where is not None and not isinstance(where, str):
        raise UsageError(f"where must be a condition as --where takes it, not {where!r}")
    rank, world_size = choose_data_rank(rank, world_size)
    folder_state = open_folder(out, transfer)
    reader = SoundReader(folder_state, field=field, channel=channel, moved_sources=sources, transfer=transfer)
    catalog = SoundCatalog(folder_state, split=split, where=where)
    reader.require_choice(catalog.key_by_fields)
    return Recordings(catalog, reader, rank=rank, world_size=world_size, sample_rate=sample_rate)
