"""Proof for the user: the tars are what their receipts say, and their tokens are the publisher's."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.folder.output import open_folder
from wdsproc.folder.receipts import FINISHED
from wdsproc.folder.streams import token_field
from wdsproc.inspecting.models import reference_settings, require_same_model
from wdsproc.inspecting.originals import Originals, choose_samples
from wdsproc.inspecting.settings import VerifyDefaults
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import Transfer

LEAST_AGREEMENT = 0.999
MAX_RELATIVE_ERROR = 1e-3


@dataclass
class Agreement:
    """One stream against the reference: equal codes in each codebook, or for features the worst error."""

    clips: int = 0
    frames: int = 0
    equal: list[int] = field(default_factory=list)
    equal_in_last_frames: int = 0
    wrong_last_frames: int = 0
    wrong_shapes: int = 0
    relative_error: float | None = None

    def add(self, stored: np.ndarray, reference: np.ndarray, frame_axis: int = -1) -> None:
        self.clips += 1
        if stored.shape != reference.shape:
            self.wrong_shapes += 1
        elif stored.dtype.kind == "f":
            ours, theirs = stored.astype(np.float64), reference.astype(np.float64)
            error = np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), 1e-30)
            self.relative_error = max(self.relative_error or 0.0, float(np.nan_to_num(error, nan=1.0)))
        else:
            same = np.atleast_2d(np.moveaxis(stored == reference, frame_axis, -1))
            self.equal = (same.sum(1) + (self.equal or 0)).tolist()
            self.frames += same.shape[1]
            self.equal_in_last_frames += int(same[:, -1:].sum())
            self.wrong_last_frames += not same[:, -1:].all()

    @property
    def share(self) -> float | None:
        return sum(self.equal) / (self.frames * len(self.equal)) if self.frames else None

    @property
    def passes(self) -> bool:
        if not self.clips or self.wrong_shapes:
            return False
        if self.relative_error is not None:
            return self.relative_error <= MAX_RELATIVE_ERROR
        # A fault in padding touches only last frames, which are too few to move the total.
        # One may be a near-tie, which changes that frame in all later codebooks too.
        allowed = 1 + (1 - LEAST_AGREEMENT) * self.clips
        return (self.share or 0) >= LEAST_AGREEMENT and self.wrong_last_frames <= allowed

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
    clips: int = VerifyDefaults.clips,
    seed: int = VerifyDefaults.seed,
    max_seconds: float = VerifyDefaults.max_seconds,
    sources: Shards | None = None,
    codecs: Sequence[CodecSettings] = (),
    device: str | None = None,
    transfer: Transfer = Transfer(),
) -> VerifyReport:
    """Check every tar, then encode the sources of `clips` samples again with the reference engine.

    `sources` and `codecs` say where the input, the weights and the centroids are, if they have moved.
    A folder from `pack` or `repair` has only its tars checked. Samples above `max_seconds` are passed over,
    as the reference needs memory in proportion.
    """
    if clips < 0 or not max_seconds >= 0:
        raise UsageError("--clips and --max-seconds must be 0 or more")
    folder_state = open_folder(out, transfer)
    names = sorted(name for name, brief in folder_state.receipt_summaries.items() if brief.status in FINISHED)
    faults = folder_state.faults(names)
    errors = (
        [str(fault) for fault in faults.values()] if names else [f"{folder_state.url} has no finished shard"]
    )
    tars = (path.removesuffix(".tar") for path in folder_state.listing if path.endswith(".tar"))
    errors += [
        f"{folder_state.store.locate(name)}.tar has no receipt" for name in sorted(set(tars) - set(names))
    ]
    if not clips or not names or folder_state.recipe.job != "tokenize":
        return VerifyReport(len(names), errors, {})
    encoder = Encoder(
        [reference_settings(folder_state, name, codecs, device) for name in folder_state.recipe.streams]
    )
    for info, settings in zip(encoder.infos, encoder.settings, strict=True):
        require_same_model(folder_state, info, settings)
    streams = {info.name: Agreement() for info in encoder.infos}
    chosen = choose_samples(
        folder_state, [name for name in names if name not in faults], clips, seed, max_seconds
    )
    if not chosen:
        errors.append(f"no sound tar has a sample of at most {max_seconds:g} s to compare: see --max-seconds")
    with closing(Originals(folder_state, sources, transfer)) as originals:
        for name, receipt in folder_state.receipts(chosen):
            try:
                samples = folder_state.samples_by_key(name, chosen[name])
                for key, audio, clip in originals.clips(receipt, chosen[name]):
                    for info, (array,) in zip(encoder.infos, encoder([(clip.wave, clip.rate)]), strict=True):
                        stream = folder_state.axes.stream(
                            token_field(audio, info.name), array.dtype.kind != "f"
                        )
                        streams[info.name].add(stream.array(samples[key]), array, stream.frame_axis)
            except (TransferError, DataError) as error:
                errors.append(f"{error} (if the source has moved, see --sources)")
    return VerifyReport(len(names), errors, streams)
