"""The training reader: folders of token shards as a webdataset pipeline of samples or batches."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
import webdataset as wds
from torch.utils.data import get_worker_info

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import find_rank
from wdsproc.folder import migration
from wdsproc.folder.recipe import differences
from wdsproc.sequences.template import Template
from wdsproc.storage.sources import Transfer
from wdsproc.training.catalog import Catalog, Predicate
from wdsproc.training.feed import Feed
from wdsproc.training.id_rows import IdRows, RowRequest, stacked_rows
from wdsproc.training.loaders import Caller, calling_loader
from wdsproc.training.samples import Reading
from wdsproc.training.settings import Caption, Codebooks, OrderSettings, SampleSettings, require_whole

Folder = str | os.PathLike[str]
_NOT_UNDER_ACCELERATE = (
    "Accelerate divides this reader between ranks, so only it knows the place in an epoch: "
    "resume with set_epoch and its skip_first_batches, not with the reader's state"
)


class Reader(wds.DataPipeline):
    """What `load` returns. Give it to a DataLoader with `batch_size=None`."""

    def __init__(self, feed: Feed, chosen_rank: bool = False) -> None:
        super().__init__(feed)
        self._own, self._chosen_rank = feed, chosen_rank
        self._whole = feed if feed.order.world_size == 1 else None
        self._started_by: Caller | None = None
        self._shift: int | None = 0  # of Accelerate's count of epochs; None once the user has named one
        self._loaded = self._accelerated = False
        self._doubt: str | None = None  # about the position that was loaded

    @property
    def _caller(self) -> Caller:
        return (self._started_by if get_worker_info() else None) or calling_loader() or Caller()

    @property
    def _feed(self) -> Feed:
        """Dividing the data both here and in Accelerate would lose most of it without a word."""
        if not self._caller.divides:
            return self._own
        if self._chosen_rank and self._own.order.world_size > 1:
            raise UsageError(
                "Accelerate divides this reader between ranks itself: leave out rank and world_size, "
                "or do not prepare its loader"
            )
        self._whole = self._whole or self._own.undivided()
        return self._whole

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned cannot see who started it."""
        return vars(self) | {"_started_by": calling_loader() or self._started_by}

    def __iter__(self) -> Iterator[Any]:
        """Unlike webdataset's, it takes the number given to `with_epoch` for that of all workers together."""
        if self.repetitions == 1 or self.nsamples <= 0:
            return self.iterator()
        worker = get_worker_info()
        stride = self._caller.batch
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        turns, rest = divmod(self.nsamples, workers * stride)
        return islice(self.iterator(), turns * stride + min(max(rest - number * stride, 0), stride))

    def iterator(self) -> Iterator[Any]:
        """Unlike webdataset's, it makes each repetition the next epoch."""
        stride = self._caller.batch
        if self._doubt and stride > 1:
            warnings.warn(self._doubt, stacklevel=2)
        items = self._feed(self.repetitions, stride)
        for stage in self.pipeline[1:]:
            items = self.invoke(stage, items)
        return iter(items)

    def __len__(self) -> int:
        """This rank's batches, or samples, in the whole of the current epoch."""
        if self.repetitions == sys.maxsize and self.nsamples > 0:
            return self.nsamples
        if self.repetitions != 1:
            raise TypeError("a reader that repeats has no length")
        return self._feed.plan(self.epoch).length

    @property
    def epoch(self) -> int:
        return self._feed.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. Naming the epoch of a loaded state keeps the place in it."""
        require_whole("epoch", epoch, 0)
        self._accelerated = self._feed is not self._own
        if self._accelerated and self._loaded:
            raise UsageError(_NOT_UNDER_ACCELERATE)
        if not self._caller.divides:
            self._shift = None
        else:  # it names its own count at each pass, which must not undo the user's
            self._shift = self.epoch - epoch if self._shift is None else self._shift
            epoch = max(epoch + self._shift, 0)
        if epoch != self.epoch:
            self._loaded = False
            self._doubt = None
            self._feed.position.move(epoch, 0)

    def state_dict(self, *, done: int | None = None) -> dict[str, Any]:
        """Plain values. With workers, `done` is the batches taken since the loop over the loader began."""
        if done is not None:
            require_whole("done", done, 0)
        if self._accelerated and not self._caller.divides:
            raise UsageError(_NOT_UNDER_ACCELERATE)
        epoch, position = self._feed.position.now(done)
        # One worker's position says which items are left to it only together with its stride.
        stride = self._feed.position.stride or self._caller.batch
        return {"epoch": epoch, "position": int(position), "stride": stride, "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there. The number of workers may differ; the world size may not."""
        if not isinstance(state, Mapping) or not {"epoch", "position", "settings"} <= state.keys():
            raise UsageError("this is not the state_dict of a reader")
        catalog = self._feed.catalog
        ours = self._settings()
        theirs = migration.upgraded_reader_settings(
            state["settings"], ours, catalog.indexes(), catalog.fields
        )
        if found := differences(theirs, ours, ("in the state", "now")):
            raise UsageError(f"cannot resume: {'; '.join(found)}. set_epoch starts an epoch afresh")
        caller = self._caller
        template_or_accelerate = catalog.rows is not None or self._feed is not self._own
        stride = migration.saved_stride(state, caller.batch, template_or_accelerate)
        self._feed.position.move(state["epoch"], state["position"], stride)
        if not calling_loader():  # a loader that restores the state itself has saved the exact position
            self._doubt = migration.doubt_about_position(state, template_or_accelerate)
        self._shift, self._loaded = None, bool(state["position"]) and not caller.divides
        if caller.dispatches and self._feed is not self._own and state["position"]:
            warnings.warn(
                "Accelerate's stateful loader skips a batch as it resumes, unless dispatch_batches=False",
                stacklevel=2,
            )

    @property
    def recipe(self) -> dict[str, Any]:
        """The first folder's."""
        return self._feed.catalog.recipes[0].to_json()

    @property
    def frame_rate(self) -> float | None:
        return self._fact("frame_rate", [s.stream.frame_rate for s in self._streams()])

    @property
    def codebook_size(self) -> int | None:
        return self._fact("codebook_size", [s.stream.codebook_size for s in self._streams()])

    @property
    def codebooks(self) -> int | None:
        """How many each sample has, after the choice."""
        return self._fact("codebooks", [stream.codebook_count for stream in self._streams()])

    @property
    def template(self) -> Template:
        return Template(self._rows.layout)

    @property
    def collate(self) -> Callable[[Sequence[dict[str, Any]]], dict[str, torch.Tensor]]:
        """For a loader that makes the batches: tensors only, padded to `length` or else to the longest.

        Packed rows get no mask, as transformers would then let their samples attend to each other.
        """
        rows = self._rows
        return partial(stacked_rows, pad_id=rows.layout.record.pad_id, length=rows.length, mask=not rows.pack)

    @property
    def left_out(self) -> list[dict[str, str]]:
        """The `shard`, `key` and `reason` of each sample that makes no row."""
        return self._rows.named(self._feed.catalog.transfer)

    @property
    def _rows(self) -> IdRows:
        if not (rows := self._feed.catalog.rows):
            raise AttributeError("this reader has no template")
        return rows

    def _streams(self) -> list[Reading]:
        return list(self._feed.sampler.streams.values())

    def _fact(self, name: str, values: list[Any]) -> Any:
        if len(set(values)) > 1:
            raise UsageError(f"the streams differ in {name}: choose with streams=, or see recipe['streams']")
        return values[0]

    def _settings(self) -> dict[str, Any]:
        feed = self._feed
        order = {name: value and int(value) for name, value in asdict(feed.order).items()}
        return {**order, "samples_by_folder": list(feed.quotas), "data": feed.catalog.digest}


def load(
    out: Folder | Sequence[Folder],
    *,
    weights: Sequence[float] | None = None,
    split: str | None = "train",
    where: Predicate | str | None = None,
    streams: str | Sequence[str] | None = None,
    codebooks: Codebooks | Mapping[str, Codebooks] | None = None,
    caption: Caption = 0,
    crop_frames: int | None = None,
    crop: Literal["random", "start"] = "random",
    shuffle: bool = True,
    seed: int = 0,
    interleave: int = 8,
    batch_size: int | None = None,
    batch_frames: int | None = None,
    equal_batches: bool = True,
    pad: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    transfer: Transfer = Transfer(),
    template: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    length: int | None = None,
    pack: bool = False,
) -> Reader:
    """Read one output folder, or a mix of several, local or on S3.

    Which samples: `weights` are the folders' shares of an epoch; `split=None` takes all splits; `where`
    is a condition as `--where` takes it, or a function that is given each sample's JSON, here and once.

    What is in one: `__key__`, `__url__`, `json`, `text`, `clip` and a tensor for each of `streams`.
    `codebooks` is how many, or which from 0, or either by stream. `caption` is a number from 0, "random"
    or "all". `crop_frames` cuts longer recordings to that length.

    The order: shuffled by `seed` and epoch among `interleave` shards at a time, and split between ranks,
    which come from torch.distributed, torchrun or srun unless `rank` and `world_size` are given.

    Batches: at most `batch_size` samples, and at most `batch_frames` frames with padding. Codes are padded
    with `pad`. `equal_batches` gives all ranks the same number, so that none waits for ever.

    With `template`, `tokenizer`, `length` and `pack` as `export` takes them, a sample is one of its rows, and
    `batch_frames` counts ids.
    """
    urls = [os.fspath(out)] if isinstance(out, str | os.PathLike) else [os.fspath(each) for each in out]
    if not urls or isinstance(out, Mapping):
        raise UsageError("load takes a folder or a list of folders, with their shares in weights=")
    if weights is not None and (len(weights) != len(urls) or not all(0 < w < math.inf for w in weights)):
        raise UsageError(f"weights must be one number above 0 for each of the folders, not {weights!r}")
    chosen_rank = rank is not None
    rank, world_size = _rank(rank, world_size)
    order = OrderSettings(
        shuffle, seed, interleave, batch_size, batch_frames, equal_batches, crop_frames, world_size
    )
    content = SampleSettings(
        [streams] if isinstance(streams, str) else streams, codebooks, caption, crop_frames, crop
    )
    if template is None and (tokenizer is not None or length is not None or pack):
        raise UsageError("tokenizer, length and pack need a template")
    if template is not None and (
        codebooks is not None or crop_frames or caption != 0 or pad or (pack and batch_frames)
    ):
        raise UsageError(
            "a template takes no codebooks, crop_frames, caption or pad, and with pack no batch_frames"
        )
    rows = None if template is None else RowRequest(template, tokenizer, length, pack, rank, world_size)
    catalog = Catalog(urls, split, content.streams, where, bool(batch_frames), transfer, rows)
    if pack:  # it counts shards, of which a bundle has several
        order = replace(
            order, interleave=max(interleave // max(len(each.members) for each in catalog.shards), 1)
        )
    return Reader(Feed(catalog, weights, order, content, rank, pad), chosen_rank)


def _rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Given ranks win even under torchrun: a model that spans several processes has fewer data ranks."""
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        found = find_rank()
        return found.index, found.world_size
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(f"give rank and world_size together, ranks from 0, not {rank} and {world_size}")
    return rank, world_size
