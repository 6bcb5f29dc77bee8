"""The `verify` command, which checks that tars fit their receipts, and their tokens are the publisher's."""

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
from wdsproc.folder.receipts import FINISHED, Receipt
from wdsproc.folder.state import FolderState
from wdsproc.folder.streams import token_field
from wdsproc.inspecting.models import reference_settings, require_same_model
from wdsproc.inspecting.sampling import choose_samples
from wdsproc.inspecting.settings import VerifyDefaults
from wdsproc.runtime.originals import ChosenRows, Originals
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import Transfer

MIN_AGREEMENT = 0.999
MAX_RELATIVE_ERROR = 1e-3
_MIN_NORM = 1e-30  # This keeps features that are all zero from dividing by zero.


@dataclass
class Agreement:
    """How well the stored arrays of one stream agree with those that the reference engine makes.

    Codes are compared one by one, and features by their relative error.

    Attributes:
        clips: The clips that were compared.
        frames: The frames of codes in those clips.
        equal: For each codebook, the number of equal codes.
        equal_in_last_frames: The number of equal codes in the clips' last frames, over all codebooks.
        wrong_last_frames: The clips whose last frame differs in any codebook.
        wrong_shapes: The clips whose two arrays differ in shape, and so could not be compared.
        relative_error: The largest relative error of a clip's features, or None for codes.
    """

    clips: int = 0
    frames: int = 0
    equal: list[int] = field(default_factory=list)
    equal_in_last_frames: int = 0
    wrong_last_frames: int = 0
    wrong_shapes: int = 0
    relative_error: float | None = None

    def add(self, stored: np.ndarray, reference: np.ndarray, frame_axis: int = -1) -> None:
        """Compare one clip's arrays: codes such as `[codebooks, frames]`, or features of any shape."""
        self.clips += 1
        if stored.shape != reference.shape:
            self.wrong_shapes += 1
        elif stored.dtype.kind == "f":
            self._add_features(stored.astype(np.float64), reference.astype(np.float64))
        else:
            self._add_codes(stored, reference, frame_axis)

    def _add_features(self, stored: np.ndarray, reference: np.ndarray) -> None:
        reference_norm = max(float(np.linalg.norm(reference)), _MIN_NORM)
        error = np.linalg.norm(stored - reference) / reference_norm
        finite_error = float(np.nan_to_num(error, nan=1.0))
        self.relative_error = max(self.relative_error or 0.0, finite_error)

    def _add_codes(self, stored: np.ndarray, reference: np.ndarray, frame_axis: int) -> None:
        """Count the equal codes of each codebook, and those of the last frame apart."""
        is_equal = np.atleast_2d(np.moveaxis(stored == reference, frame_axis, -1))  # [codebooks, frames]
        equal_by_codebook = is_equal.sum(1)
        if self.equal:
            equal_by_codebook = equal_by_codebook + self.equal
        self.equal = equal_by_codebook.tolist()
        self.frames += is_equal.shape[1]
        last_frame = is_equal[:, -1:]
        self.equal_in_last_frames += int(last_frame.sum())
        if not last_frame.all():
            self.wrong_last_frames += 1

    @property
    def share(self) -> float | None:
        """Return the share of all codes that are equal, or None if no codes were compared."""
        if not self.frames:
            return None
        return sum(self.equal) / (self.frames * len(self.equal))

    @property
    def passes(self) -> bool:
        """Tell whether any clips were compared, and they agree as closely as wdsproc promises."""
        if not self.clips or self.wrong_shapes:
            return False
        if self.relative_error is not None:
            return self.relative_error <= MAX_RELATIVE_ERROR
        # A fault in padding touches only last frames, which are too few to move the total, so they have a
        # limit of their own. One may be a near-tie, which changes that frame in all later codebooks too.
        max_wrong_last_frames = 1 + (1 - MIN_AGREEMENT) * self.clips
        return (self.share or 0) >= MIN_AGREEMENT and self.wrong_last_frames <= max_wrong_last_frames

    def to_json(self) -> dict[str, Any]:
        share_by_codebook = [equal / self.frames for equal in self.equal]
        return asdict(self) | {"agreement": self.share, "codebooks": share_by_codebook, "ok": self.passes}


@dataclass(frozen=True)
class VerifyReport:
    """The result of `verify`.

    Attributes:
        shards: The number of shards whose tars were checked.
        errors: A sentence for each faulty tar, and for each shard whose tokens could not be compared.
        streams: The agreement of each stream, by name. It is empty if only the tars were checked.
    """

    shards: int
    errors: list[str]
    streams: dict[str, Agreement]

    @property
    def exit_code(self) -> int:
        all_agree = all(agreement.passes for agreement in self.streams.values())
        return 0 if all_agree and not self.errors else 1

    def to_json(self) -> dict[str, Any]:
        streams = {name: agreement.to_json() for name, agreement in self.streams.items()}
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
    because the reference engine needs memory in proportion to a clip's length.
    """
    if clips < 0 or not max_seconds >= 0:  # The second test also refuses NaN.
        raise UsageError("--clips and --max-seconds must be 0 or more")
    folder_state = open_folder(out, transfer)
    receipts = folder_state.receipt_summaries
    shard_names = sorted(name for name, receipt in receipts.items() if receipt.status in FINISHED)

    fault_by_shard = folder_state.find_faults(shard_names)
    errors = [str(fault) for fault in fault_by_shard.values()]
    if not shard_names:
        errors.append(f"{folder_state.url} has no finished shard")
    errors += _describe_stray_tars(folder_state, shard_names)
    if not clips or not shard_names or folder_state.recipe.job != "tokenize":
        return VerifyReport(shards=len(shard_names), errors=errors, streams={})

    encoder = _load_reference_encoder(folder_state, codecs, device)
    agreements = {info.name: Agreement() for info in encoder.infos}
    intact_names = [name for name in shard_names if name not in fault_by_shard]
    rows_by_shard = choose_samples(
        folder_state, intact_names, max_samples=clips, seed=seed, max_seconds=max_seconds
    )
    if not rows_by_shard:
        errors.append(f"no sound tar has a sample of at most {max_seconds:g} s to compare: see --max-seconds")
    with closing(Originals(folder_state, sources, transfer)) as originals:
        for name, receipt in folder_state.read_whole_receipts(rows_by_shard):
            try:
                _compare_shard(
                    folder_state,
                    name,
                    receipt,
                    rows=rows_by_shard[name],
                    originals=originals,
                    encoder=encoder,
                    agreements=agreements,
                )
            except (TransferError, DataError) as error:
                errors.append(f"{error} (if the source has moved, see --sources)")
    return VerifyReport(shards=len(shard_names), errors=errors, streams=agreements)


def _describe_stray_tars(folder_state: FolderState, shard_names: Sequence[str]) -> list[str]:
    """Return an error for each tar in the folder that belongs to none of these shards."""
    tar_names = {path.removesuffix(".tar") for path in folder_state.listing if path.endswith(".tar")}
    stray_names = sorted(tar_names - set(shard_names))
    return [f"{folder_state.store.locate(name)}.tar has no receipt" for name in stray_names]


def _load_reference_encoder(
    folder_state: FolderState, codecs: Sequence[CodecSettings], device: str | None
) -> Encoder:
    """Load the codec of each stream. Raises UsageError if a codec is not what made its stream."""
    stream_names = folder_state.recipe.streams
    encoder = Encoder([reference_settings(folder_state, name, codecs, device) for name in stream_names])
    for info, settings in zip(encoder.infos, encoder.settings, strict=True):
        require_same_model(folder_state, info, settings)
    return encoder


def _compare_shard(
    folder_state: FolderState,
    shard_name: str,
    receipt: Receipt,
    *,
    rows: ChosenRows,
    originals: Originals,
    encoder: Encoder,
    agreements: dict[str, Agreement],
) -> None:
    """Encode the recordings of one shard's chosen rows again, and add the results to `agreements`."""
    stored_samples = folder_state.read_samples_by_key(shard_name, rows)
    for key, audio_field, clip in originals.read_clips(receipt, rows):
        arrays_by_stream = encoder([(clip.wave, clip.rate)])
        for info, (reference,) in zip(encoder.infos, arrays_by_stream, strict=True):
            is_codes = reference.dtype.kind != "f"
            stream = folder_state.axes.describe_stream(token_field(audio_field, info.name), is_codes)
            agreements[info.name].add(stream.array(stored_samples[key]), reference, stream.frame_axis)
