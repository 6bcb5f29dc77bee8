"""The training reader, which gives folders of token shards as a webdataset pipeline of samples or batches.

`load` checks the user's arguments, and builds a `Catalog` of the folders and a `Feed` that reads them. The
`Reader` wraps that feed for loaders: it knows about epochs, saved positions, and Accelerate.
"""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, Literal, TypeVar

import webdataset as wds
from torch.utils.data import get_worker_info

from wdsproc.core.errors import UsageError, require_whole
from wdsproc.folder import migration
from wdsproc.folder.holdout import Holdout
from wdsproc.folder.mixing import Paths, check_weights, list_paths, list_tables
from wdsproc.folder.recipe import list_differences
from wdsproc.runtime.data_ranks import choose_data_rank
from wdsproc.runtime.loaders import Caller, calling_loader, identify_worker
from wdsproc.sequences.grouping.members import Grouping
from wdsproc.sequences.template import Template
from wdsproc.storage.sources import Transfer
from wdsproc.training.catalog import Catalog
from wdsproc.training.choosing import ChoiceSettings, Predicate
from wdsproc.training.feed import Feed
from wdsproc.training.id_rows import IdRows, RowRequest
from wdsproc.training.samples import StreamChoice
from wdsproc.training.settings import Caption, Codebooks, OrderSettings, SampleSettings

T = TypeVar("T")
_NO_STATE_UNDER_ACCELERATE = (
    "Accelerate divides this reader between ranks, so only it knows the place in an epoch: "
    "resume with set_epoch and its skip_first_batches, not with the reader's state"
)


class Reader(wds.DataPipeline):
    """The dataset that `load` returns. Give it to a DataLoader with `batch_size=None`.

    A reader yields its own rank's share of the data. If Accelerate calls it, it yields the data of all ranks,
    since Accelerate then does the dividing.
    """

    def __init__(self, feed: Feed, rank_was_given: bool = False) -> None:
        super().__init__(feed)
        self._rank_feed = feed
        self._rank_was_given = rank_was_given
        # This feed has the data of all ranks. With several ranks, it is made when Accelerate first calls.
        self._undivided_feed = feed if feed.order.world_size == 1 else None
        # In a spawned worker, this is the loader that has pickled the reader.
        self._spawning_loader: Caller | None = None
        # This is added to Accelerate's count of epochs. It is None from when the user names an epoch until
        # Accelerate next does.
        self._epoch_shift: int | None = 0
        # The user cannot save or load a place within an epoch if Accelerate divides the data. These two
        # flags catch that in whichever order it happens.
        self._user_loaded_position = False
        self._divided_by_accelerate = False
        # This warning about a loaded position is due if the loader turns out to make the batches.
        self._position_warning: str | None = None

    # Reading

    def __iter__(self) -> Iterator[Any]:
        """Begin a pass. Unlike in webdataset, the number given to `with_epoch` counts all workers' items."""
        if self.repetitions == 1 or self.nsamples <= 0:
            return self.iterator()
        stride = self._find_caller().batch
        worker_id, workers = identify_worker()
        whole_rounds, rest = divmod(self.nsamples, workers * stride)
        items_in_last_round = min(max(rest - worker_id * stride, 0), stride)
        return islice(self.iterator(), whole_rounds * stride + items_in_last_round)

    def iterator(self) -> Iterator[Any]:
        """Run the pipeline. Unlike in webdataset, each repetition is the next epoch."""
        stride = self._find_caller().batch
        if self._position_warning and stride > 1:
            warnings.warn(self._position_warning, stacklevel=2)
        feed = self._choose_feed()
        items = feed(epochs=self.repetitions, stride=stride)
        for stage in self.pipeline[1:]:
            items = self.invoke(stage, items)
        return iter(items)

    def __len__(self) -> int:
        """Return the number of this rank's batches, or samples, in the whole of the current epoch."""
        if self.repetitions == sys.maxsize and self.nsamples > 0:  # `with_epoch` has set the length.
            return self.nsamples
        if self.repetitions != 1:
            raise TypeError("a reader that repeats has no length")
        return self._choose_feed().plan_epoch(self.epoch).length

    def __getstate__(self) -> dict[str, Any]:
        """Record the calling loader in the pickle, since a spawned worker cannot see who has started it."""
        return vars(self) | {"_spawning_loader": calling_loader() or self._spawning_loader}

    # Epochs and saved positions

    @property
    def epoch(self) -> int:
        return self._choose_feed().position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to read. Call this before each epoch.

        Naming the epoch of a loaded state keeps the place in it.
        """
        require_whole("epoch", epoch, minimum=0)
        feed = self._choose_feed()
        self._divided_by_accelerate = feed is not self._rank_feed
        if self._divided_by_accelerate and self._user_loaded_position:
            raise UsageError(_NO_STATE_UNDER_ACCELERATE)

        if self._find_caller().divides:
            # Accelerate names its own count at each pass, which must not undo the user's choice.
            if self._epoch_shift is None:
                self._epoch_shift = self.epoch - epoch
            epoch = max(epoch + self._epoch_shift, 0)
        else:
            self._epoch_shift = None

        if epoch != self.epoch:
            self._user_loaded_position = False
            self._position_warning = None
            feed.position.move(epoch, item=0)

    def state_dict(self, *, done: int | None = None) -> dict[str, Any]:
        """Return the reader's position as plain values, for `load_state_dict`.

        With workers, give as `done` the number of batches taken since the loop over the loader began.
        """
        if done is not None:
            require_whole("done", done, minimum=0)
        if self._divided_by_accelerate and not self._find_caller().divides:
            raise UsageError(_NO_STATE_UNDER_ACCELERATE)
        position = self._choose_feed().position
        epoch, item = position.find_next_item(done)
        # One worker's position says which items are left to it only together with its stride.
        stride = position.stride or self._find_caller().batch
        return {
            "epoch": epoch,
            "position": int(item),
            "stride": stride,
            "settings": self._describe_settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next pass go on from a saved position.

        The number of workers may differ from when the state was saved, but the world size may not.
        """
        if not isinstance(state, Mapping) or not {"epoch", "position", "settings"} <= state.keys():
            raise UsageError("this is not the state_dict of a reader")
        feed = self._choose_feed()
        self._require_same_settings(state["settings"], feed.catalog)

        caller = self._find_caller()
        is_divided_by_accelerate = feed is not self._rank_feed
        template_or_accelerate = feed.catalog.id_rows is not None or is_divided_by_accelerate
        stride = migration.read_saved_stride(state, caller.batch, template_or_accelerate)
        feed.position.move(state["epoch"], state["position"], stride)
        if not calling_loader():  # A loader that restores the state itself has saved the exact position.
            self._position_warning = migration.make_position_warning(state, template_or_accelerate)

        is_within_epoch = bool(state["position"])
        self._epoch_shift = None
        self._user_loaded_position = is_within_epoch and not caller.divides
        if caller.dispatches and is_divided_by_accelerate and is_within_epoch:
            warnings.warn(
                "Accelerate's stateful loader skips a batch as it resumes, unless dispatch_batches=False",
                stacklevel=2,
            )

    # Facts about the data

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe of the first folder, as plain values."""
        return self._choose_feed().catalog.recipes[0].to_json()

    @property
    def frame_rate(self) -> float | None:
        """The number of frames in a second, or None if the recipe does not say."""
        return _require_common("frame_rate", [choice.stream.frame_rate for choice in self._stream_choices])

    @property
    def codebook_size(self) -> int | None:
        """The number of codes in a codebook, or None if the recipe does not say."""
        sizes = [choice.stream.codebook_size for choice in self._stream_choices]
        return _require_common("codebook_size", sizes)

    @property
    def codebooks(self) -> int | None:
        """The number of codebooks that each sample has, after the choice of `codebooks=`."""
        return _require_common("codebooks", [choice.codebook_count for choice in self._stream_choices])

    @property
    def template(self) -> Template:
        """The template of the rows, with its tokenizer. Only a reader with a template has this."""
        id_rows = self._id_rows
        return id_rows.maker.make_template(id_rows.codec_record, id_rows.length)

    def collate(self, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Make a batch of a template's rows. This is the `collate_fn` for a loader that makes the batches.

        Its tensors are `[rows, ids]`, padded to `length` or else to the longest row. A batch of packed rows
        also turns the model's cache off, which keeps their samples apart.
        """
        id_rows = self._id_rows
        return id_rows.stack(rows, id_rows.length, is_divided=self._find_caller().divides)

    @property
    def left_out(self) -> list[dict[str, str]]:
        """The `shard`, `key` and `reason` of each sample that makes no row."""
        return self._id_rows.name_left_out(self._choose_feed().catalog.transfer)

    @property
    def _id_rows(self) -> IdRows:
        id_rows = self._choose_feed().catalog.id_rows
        if id_rows is None:
            raise AttributeError("this reader has no template")
        return id_rows

    @property
    def _stream_choices(self) -> list[StreamChoice]:
        return list(self._choose_feed().builder.choices.values())

    def _find_caller(self) -> Caller:
        """Describe the loader that is calling. No loader is like one that takes an item at a time."""
        if self._spawning_loader and get_worker_info():
            return self._spawning_loader
        return calling_loader() or Caller()

    def _choose_feed(self) -> Feed:
        """Return this rank's feed, or the undivided one if the caller divides the data itself.

        Dividing the data both here and in Accelerate would lose most of it without a word.
        """
        if not self._find_caller().divides:
            return self._rank_feed
        if self._rank_was_given and self._rank_feed.order.world_size > 1:
            raise UsageError(
                "Accelerate divides this reader between ranks itself: leave out rank and world_size, "
                "or do not prepare its loader"
            )
        if self._undivided_feed is None:
            self._undivided_feed = self._rank_feed.make_undivided()
        return self._undivided_feed

    def _describe_settings(self) -> dict[str, Any]:
        """Return, as plain values, all that must be the same for a position to mean the same."""
        feed = self._choose_feed()
        settings = {}
        for name, value in asdict(feed.order).items():
            settings[name] = int(value) if value else value  # The user may have given a numpy integer.
        return {**settings, "samples_by_folder": list(feed.quotas), "data": feed.catalog.digest}

    def _require_same_settings(self, saved_settings: Mapping[str, Any], catalog: Catalog) -> None:
        settings = self._describe_settings()
        saved_settings = migration.upgrade_reader_settings(
            saved_settings, settings, catalog.read_indexes(), catalog.fields
        )
        mismatches = list_differences(saved_settings, settings, ("in the state", "now"))
        if mismatches:
            advice = "set_epoch starts an epoch afresh"
            if catalog.id_rows:
                advice += migration.advise_on_template(catalog.id_rows.maker.name)
            raise UsageError(f"cannot resume: {'; '.join(mismatches)}. {advice}")


def _require_common(name: str, values: list[T]) -> T:
    """Return the value that all streams have for a fact, or raise a UsageError if they differ."""
    if len(set(values)) > 1:
        raise UsageError(f"the streams differ in {name}: choose with streams=, or see recipe['streams']")
    return values[0]


def load(
    out: Paths,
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
    metadata: Paths | None = None,
    holdout: str | None = None,
    prompt_from: str | None = None,
    turns_of: str | None = None,
) -> Reader:
    """Read one output folder, or a mix of several, local or on S3.

    Which samples: `weights` are the folders' shares of an epoch; `split=None` takes all splits; `where`
    is a condition as `--where` takes it, or a function that is given each sample's JSON, here and once.
    `metadata` lays tables of newer text or scores over the samples. With `holdout`, such as "speaker=0.01",
    `split` is "train" or "validation".

    What is in one: `__key__`, `__url__`, `json`, `text`, `clip` and a tensor for each of `streams`.
    `codebooks` is how many, or which from 0, or either by stream. `caption` is a number from 0, "random"
    or "all". `crop_frames` cuts longer recordings to that length.

    The order: shuffled by `seed` and epoch among `interleave` shards at a time, and split between ranks,
    which come from torch.distributed, torchrun or srun unless `rank` and `world_size` are given.

    Batches: at most `batch_size` samples, and at most `batch_frames` frames with padding. Codes are padded
    with `pad`. `equal_batches` gives all ranks the same number, so that none waits for ever.

    With `template`, `tokenizer`, `length`, `pack`, `prompt_from` and `turns_of` as `export` takes them, a
    sample is one of its rows, and `batch_frames` counts ids.
    """
    urls = list_paths(out)
    if not urls:
        raise UsageError("load takes a folder or a list of folders, with their shares in weights=")
    if weights is not None:
        check_weights(weights, folder_count=len(urls), option="weights")
    parsed_holdout = None if holdout is None else Holdout.parse(holdout)
    choice = ChoiceSettings(split=split, where=where, holdout=parsed_holdout)
    if choice.wants_held_out:  # As in an export, held-out samples are neither repeated nor dropped.
        weights = None
    rank_was_given = rank is not None
    rank, world_size = choose_data_rank(rank, world_size)
    order = OrderSettings(
        shuffle=shuffle,
        seed=seed,
        interleave=interleave,
        batch_size=batch_size,
        batch_frames=batch_frames,
        equal_batches=equal_batches,
        crop_frames=crop_frames,
        world_size=world_size,
    )
    if isinstance(streams, str):
        streams = [streams]
    content = SampleSettings(
        streams=streams, codebooks=codebooks, caption=caption, crop_frames=crop_frames, crop=crop
    )

    row_request = None
    grouping = Grouping.from_options(prompt_from, turns_of)
    if template is not None:
        if crop_frames or caption != 0 or pad or (pack and batch_frames):
            raise UsageError("a template takes no crop_frames, caption or pad, and with pack no batch_frames")
        row_request = RowRequest(
            template=template, tokenizer=tokenizer, length=length, pack=pack, grouping=grouping
        )
    elif tokenizer is not None or length is not None or pack or grouping:
        raise UsageError("tokenizer, length, pack, prompt_from and turns_of need a template")

    catalog = Catalog(
        urls,
        tables=list_tables(metadata),
        choice=choice,
        content=content,
        needs_frames=bool(batch_frames),
        transfer=transfer,
        row_request=row_request,
    )
    for message in catalog.warnings:
        warnings.warn(message, stacklevel=2)
    if pack:
        # The user's `interleave` counts shards, but the plan counts bundles, each of which has several.
        largest_bundle = max(len(bundle.bundled) for bundle in catalog.shards)
        order = replace(order, interleave=max(interleave // largest_bundle, 1))
    feed = Feed(catalog, weights=weights, order=order, content=content, rank=rank, pad=pad)
    return Reader(feed, rank_was_given)
