"""The arrays over time that a folder holds, and which of their axes is time."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wdsproc.core.errors import DataError
from wdsproc.folder import migration
from wdsproc.folder.members import StoredSample
from wdsproc.folder.recipe import StreamRecipe
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD

ArrayLayout = tuple[np.dtype, tuple[int, ...]]


def token_field(audio_field: str, stream: str) -> str:
    return f"{fields.stem(audio_field)}{stream}.npy"


@dataclass(frozen=True)
class Stream:
    """In `enA.audio.mimi.npy`, `recording` is `enA.audio` and `kind` is `mimi`. Axes count from the end."""

    field: str
    recording: str
    kind: str
    is_codes: bool
    frame_axis: int
    codebook_axis: int | None
    facts: StreamRecipe | None

    @property
    def name(self) -> str:
        return f"{self.recording}.{self.kind}" if self.recording else self.kind

    @property
    def subject(self) -> str:
        """`acoustic` for `acoustic_codes`, and nothing for `codes`."""
        words = self.kind.split("_")
        return "_".join(words[:-1] if words[-1] in ("codes", "tokens", "features") else words)

    @property
    def frame_rate(self) -> float | None:
        return self.facts.frame_rate if self.facts else None

    @property
    def codebook_size(self) -> int | None:
        return self.facts.codebook_size if self.facts else None

    def is_named(self, names: Sequence[str] | None) -> bool:
        """`mimi` names `mimi.npy` and `en.mimi.npy`; `en.mimi` names only the second."""
        bare = self.field.removesuffix(".npy")
        return names is None or bare in names or fields.extension(bare) in names

    def array(self, sample: StoredSample) -> np.ndarray:
        """Return this stream's array of a sample, with its axes as they are stored."""
        return migration.unwrapped_codes(sample.array(self.field), self.codebook_size, sample.key)

    def by_frame(self, sample: StoredSample) -> np.ndarray:
        """`[frames, codebooks]` or `[frames, width]`."""
        array = self.array(sample)
        if not _has_frames(array.dtype, array.shape) or (array.dtype.kind != "f") != self.is_codes:
            raise DataError(
                "bad_npy",
                f"{sample.key}.{self.field} is {array.dtype} {list(array.shape)}, unlike the other "
                f"samples' {self.name}; choose other streams with --streams",
            )
        if array.ndim == 1:
            return array[:, None]
        array = array[0] if array.ndim == 3 else array
        return array.T if self.frame_axis == -1 else array


@dataclass(frozen=True)
class Axes:
    """A recipe states the axes of its streams. In a folder without any, codes are `[frames]` or
    `[codebooks, frames]` and features `[frames, width]`, unless `transposed` names their field."""

    described: Mapping[str, StreamRecipe]
    transposed: Collection[str] = ()

    def stream(self, field: str, is_codes: bool) -> Stream:
        stem = field.removesuffix("npy").removesuffix(".")
        recording, _, kind = stem.rpartition(".")
        if facts := self.described.get(kind):
            axes = facts.axes
        else:
            recording, kind = "", stem or ("codes" if is_codes else "features")
            axes = ("codebooks", "frames") if is_codes else ("frames", "width")
            axes = axes[::-1] if field in self.transposed else axes
        place = {axis: number - len(axes) for number, axis in enumerate(axes)}
        return Stream(field, recording, kind, is_codes, place["frames"], place.get("codebooks"), facts)

    def frames(self, members: Mapping[str, bytes]) -> dict[str, int]:
        """For a sample's line of the index. Raises DataError."""
        found = {}
        for field, (dtype, shape) in _layouts(members).items():
            stream = self.stream(field, dtype.kind != "f")
            if (stream.facts and shape) if self.described else _has_frames(dtype, shape):
                found[field] = shape[max(stream.frame_axis, -len(shape))]
        return found


def find_transposed(samples: Iterable[Mapping[str, bytes]]) -> list[str]:
    """The fields that keep their size on the usual axis of time, while it varies on the other."""
    sizes: dict[str, set[tuple[int, ...]]] = {}
    for members in samples:
        for field, (dtype, shape) in _layouts(members).items():
            if len(shape) > 1 and _has_frames(dtype, shape):
                sizes.setdefault(field, set()).add(shape[-2:] if dtype.kind == "f" else shape[:-3:-1])
    return [field for field, seen in sizes.items() if len(seen) > 1 == len({usual for usual, _ in seen})]


def _layouts(members: Mapping[str, bytes]) -> dict[str, ArrayLayout]:
    arrays = (field for field in members if fields.extension(field) == "npy" and field != CLIP_FIELD)
    return {field: fields.npy_layout(members[field]) for field in arrays}


def _has_frames(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """A batch of one may come first. Anything else, such as a speaker's embedding, has none."""
    axes = len(shape) - (len(shape) == 3 and shape[0] == 1)
    return axes in (1, 2) if dtype.kind in "iu" else axes == 2 and dtype.kind == "f"
