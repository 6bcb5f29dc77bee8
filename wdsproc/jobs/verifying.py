"""Proof for the user: the tars are what their receipts say, and their tokens are the publisher's."""

import os
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.jobs.lanes import token_field
from wdsproc.jobs.settings import Spot
from wdsproc.output.folder import OutputFolder, Survey
from wdsproc.output.receipts import FINISHED
from wdsproc.output.stored import (
    array_of,
    for_output,
    own_shard,
    reference_settings,
    require_same_model,
    stored_samples,
    token_recipe,
)
from wdsproc.samples.decoding import read_member
from wdsproc.shards.events import Abort, Begin, Clip, End, Sample
from wdsproc.shards.lists import Shards, expand
from wdsproc.shards.reading import ShardReader
from wdsproc.shards.sources import TAR_SUFFIX, Source, Transfer, location

LEAST_AGREEMENT = 0.999
MOST_RELATIVE_ERROR = 1e-3
_MOST_SHARDS = 8


@dataclass
class Agreement:
    """One stream against the reference: equal codes in each codebook, or for features the worst error."""

    clips: int = 0
    frames: int = 0
    equal: list[int] = field(default_factory=list)
    equal_in_last_frames: int = 0
    wrong_shapes: int = 0
    relative_error: float | None = None

    def add(self, stored: np.ndarray, reference: np.ndarray) -> None:
        self.clips += 1
        if stored.shape != reference.shape:
            self.wrong_shapes += 1
        elif stored.dtype.kind == "f":
            ours, theirs = stored.astype(np.float64), reference.astype(np.float64)
            error = np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), 1e-30)
            self.relative_error = max(self.relative_error or 0.0, float(np.nan_to_num(error, nan=1.0)))
        else:
            same = np.atleast_2d(stored == reference)
            self.equal = (same.sum(1) + (self.equal or 0)).tolist()
            self.frames += same.shape[1]
            self.equal_in_last_frames += int(same[:, -1].sum())

    @property
    def share(self) -> float | None:
        return sum(self.equal) / (self.frames * len(self.equal)) if self.frames else None

    @property
    def passes(self) -> bool:
        if not self.clips or self.wrong_shapes:
            return False
        if self.relative_error is not None:
            return self.relative_error <= MOST_RELATIVE_ERROR
        # A fault in padding touches only last frames, which are too few to move the total.
        last_codes = self.clips * len(self.equal)
        allowed = (
            len(self.equal) + (1 - LEAST_AGREEMENT) * last_codes
        )  # one near-tie changes a frame's later codes
        return (self.share or 0) >= LEAST_AGREEMENT and last_codes - self.equal_in_last_frames <= allowed

    def to_json(self) -> dict[str, Any]:
        codebooks = [equal / self.frames for equal in self.equal]
        return asdict(self) | {"agreement": self.share, "codebooks": codebooks, "ok": self.passes}


@dataclass(frozen=True)
class VerifyReport:
    shards: int
    errors: list[str]
    streams: dict[str, Agreement]

    @property
    def exit_code(self) -> int:
        return 0 if not self.errors and all(stream.passes for stream in self.streams.values()) else 1

    def to_json(self) -> dict[str, Any]:
        streams = {name: stream.to_json() for name, stream in self.streams.items()}
        return {"ok": self.exit_code == 0, "shards": self.shards, "errors": self.errors, "streams": streams}


def verify(
    out: str | os.PathLike[str],
    *,
    clips: int = Spot.clips,
    seed: int = Spot.seed,
    max_seconds: float = Spot.max_seconds,
    sources: Shards | None = None,
    codecs: Sequence[CodecSettings] = (),
    device: str | None = None,
    transfer: Transfer = Transfer(),
) -> VerifyReport:
    """Check every tar, then encode the sources of `clips` samples again with the reference engine.

    `sources` and `codecs` say where the shards, weights and centroids are, if they have moved.
    Samples above `max_seconds` are passed over, as the reference needs memory in proportion.
    """
    if clips < 0:
        raise UsageError("--clips must be 0 or more")
    folder = OutputFolder(out, transfer)
    recipe, survey = token_recipe(folder) if clips else folder.recipe(), folder.survey()
    names = sorted(name for name, brief in survey.briefs.items() if brief.status in FINISHED)
    faults = {name: fault for name in names if (fault := _tar_fault(folder, survey, name, transfer))}
    errors = list(faults.values()) if names else [f"{folder.url} has no finished shard"]
    tars = (path.removesuffix(".tar") for path in survey.listing if path.endswith(".tar"))
    errors += [f"{folder.store.locate(name)}.tar has no receipt" for name in sorted(set(tars) - set(names))]
    if not clips or not names:
        return VerifyReport(len(names), errors, {})
    given = {each.name: each for each in codecs}
    encoder = Encoder([reference_settings(folder, survey, name, given, device) for name in recipe["streams"]])
    for info, settings in zip(encoder.infos, encoder.settings, strict=True):
        require_same_model(recipe, info, settings)
    streams = {info.name: Agreement() for info in encoder.infos}
    chosen = _choose(folder, survey, [name for name in names if name not in faults], clips, seed, max_seconds)
    if not chosen:
        errors.append(f"no sound tar has a sample of at most {max_seconds:g} s to compare: see --max-seconds")
    moved = None if sources is None else expand(sources, transfer)
    for name, receipt in folder.receipts(chosen, survey.listing):
        try:
            stored = stored_samples(own_shard(folder, survey, name), for_output(transfer))
            samples = {sample.key: sample for sample in stored if sample.key in chosen[name]}
            for key, audio, clip in _source_clips(_source(receipt, moved), chosen[name], transfer):
                for info, (array,) in zip(encoder.infos, encoder([(clip.wave, clip.rate)]), strict=True):
                    streams[info.name].add(array_of(samples[key], token_field(audio, info.name)), array)
        except (TransferError, DataError) as error:
            errors.append(f"{error} (if the source has moved, see --sources)")
    return VerifyReport(len(names), errors, streams)


def _tar_fault(folder: OutputFolder, survey: Survey, name: str, transfer: Transfer) -> str | None:
    brief, shard = survey.briefs[name], own_shard(folder, survey, name)
    places: list[tuple[str, int]] = []
    for event in ShardReader(for_output(transfer), content=False, hashed=lambda _: True)([shard]):
        if isinstance(event, Begin):
            places = []
        elif isinstance(event, Sample):
            places.append((event.key, event.offset))
        elif isinstance(event, Abort) and event.problem and event.final:
            return f"{shard.shown}: {event.problem.detail}"
        elif isinstance(event, End) and event.sha256 != brief.sha256:
            return f"{shard.shown}: its SHA-256 is not the one in its receipt"
    counts = brief.counts
    if not len(places) == counts["written"] == counts["read"] - counts["filtered"] - counts["rejected"]:
        return f"{shard.shown} holds {len(places)} samples, which does not fit its receipt's {counts}"
    return None


def _choose(
    folder: OutputFolder, survey: Survey, names: list[str], clips: int, seed: int, max_seconds: float
) -> dict[str, dict[str, list[str]]]:
    """By shard and key, the audio fields to compare. Few shards, as each must be fetched whole."""
    draw = random.Random(seed)
    names = [name for name in names if survey.briefs[name].counts["written"]]
    indexes = dict(folder.indexes(draw.sample(names, min(len(names), _MOST_SHARDS)), survey.listing))
    rows = [
        (name, row)
        for name in sorted(indexes)
        for row in indexes[name]
        if all(clip["samples"] <= max_seconds * clip["rate"] for clip in row["source"].values())
    ]
    chosen: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, row in draw.sample(rows, min(len(rows), clips)):
        chosen[name][row["key"]] = list(row["source"])
    return chosen


def _source(receipt: dict[str, Any], moved: list[Source] | None) -> Source:
    url, name = receipt["source"]["url"], receipt["name"]
    if moved is None:
        place = location(url)  # never a receipt's `pipe:` command: a folder must not decide what we run
        if place is None:
            raise TransferError(f"{name} was read from a stream")
        return Source(place)
    matches = [s for s in moved if TAR_SUFFIX.sub("", location(s.url) or f"/{name}").endswith(f"/{name}")]
    if not matches:
        raise TransferError(f"none of the sources is named {name}")
    return replace(min(matches, key=lambda source: len(source.url)), name=name)


def _source_clips(
    source: Source, wanted: dict[str, list[str]], transfer: Transfer
) -> Iterator[tuple[str, str, Clip]]:
    left = dict(wanted)
    for event in ShardReader(transfer)([source]):
        if isinstance(event, Abort) and event.problem and event.final:
            raise TransferError(f"{source.shown}: {event.problem.detail}")
        if isinstance(event, Sample) and event.key in left and set(left[event.key]) <= event.members.keys():
            try:
                for audio in left[event.key]:
                    read_member(event, audio, as_audio=True)
            except DataError:
                continue  # a later copy of the key may be the one that was kept
            yield from ((event.key, audio, event.clips[audio]) for audio in left.pop(event.key))
        if not left:
            return
    raise DataError("missing_audio", f"{source.shown} no longer holds {next(iter(left))} whole")
