"""The streams that a folder holds, and which axis of each stream's arrays is time.

A stream is one array over time for each sample: integer codes, or float features. `tokenize` states the axes
of its streams in the recipe. Arrays that `pack` has copied from a corpus have no such statement, so their
axes are taken to be the usual ones, unless their shapes show otherwise.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from wdsproc.codecs.registry import CODECS
from wdsproc.core.errors import DataError
from wdsproc.folder import migration
from wdsproc.folder.recipe import StreamRecipe
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD


def token_field(audio_field: str, stream: str) -> str:
    """Return the field for a recording's tokens. `en.flac` and the stream `mimi` give `en.mimi.npy`."""
    return f"{fields.stem(audio_field)}{stream}.npy"


@dataclass(frozen=True)
class Stream:
    """One field of a folder's samples that holds an array over time.

    Attributes:
        field: The field, such as `enA.audio.mimi.npy`.
        recording: The part of the field that names its recording, here `enA.audio`. It may be empty.
        kind: The stream's name in the recipe, here `mimi`. A stream that the recipe lacks has its whole
            field without `.npy`, or else `codes` or `features`.
        is_codes: Whether the arrays hold integer codes, and not float features.
        frame_axis: The axis of time, counted from the end, so -1 is the last axis.
        codebook_axis: The axis of the codebooks, counted likewise, or None if there is no such axis.
        recipe: What the folder's recipe says of the stream, if anything.
        first_codebooks: How many of the stored codebooks are read, or None if all are.
    """

    field: str
    recording: str
    kind: str
    is_codes: bool
    frame_axis: int
    codebook_axis: int | None
    recipe: StreamRecipe | None
    first_codebooks: int | None = None

    @property
    def name(self) -> str:
        """Return what the user calls the stream, such as `mimi` or `enA.audio.mimi`."""
        if self.recording:
            return f"{self.recording}.{self.kind}"
        return self.kind

    @property
    def subject(self) -> str:
        """Return the kind without a last word that only says what an array is.

        `acoustic_codes` gives `acoustic`, and `codes` gives an empty string.
        """
        words = self.kind.split("_")
        if words[-1] in ("codes", "tokens", "features"):
            words.pop()
        return "_".join(words)

    @property
    def frame_rate(self) -> float | None:
        return self.recipe.frame_rate if self.recipe else None

    @property
    def codebook_size(self) -> int | None:
        return self.recipe.codebook_size if self.recipe else None

    @property
    def codebooks(self) -> int | None:
        return self.recipe.codebooks if self.recipe else None

    @property
    def is_residual(self) -> bool:
        """Tell whether the first codebooks are what the codec gives if it is asked for only that many."""
        entry = CODECS.get(self.recipe.codec) if self.recipe else None
        # A user's own codec is given `--codebooks` too. Packed codes state no number, so they are never cut.
        return self.codebooks is not None and (entry is None or "codebooks" in entry.options)

    def keep_codebooks(self, count: int) -> "Stream":
        """Return the stream as if it had been encoded with `count` codebooks.

        A stream that has fewer, or that cannot be cut, is returned as it is. Any other can then also read
        the samples of a folder that has more codebooks than its own.
        """
        if not (self.recipe and self.is_residual) or count > (self.codebooks or 0):
            return self
        recipe = structs.replace(self.recipe, settings=self.recipe.settings | {"codebooks": count})
        return replace(self, recipe=recipe, first_codebooks=count)

    def is_named(self, names: Sequence[str] | None) -> bool:
        """Tell whether these names ask for the stream. None asks for every stream.

        `mimi` names both `mimi.npy` and `en.mimi.npy`, while `en.mimi` names only the second.
        """
        if names is None:
            return True
        full_name = self.field.removesuffix(".npy")
        return full_name in names or fields.extension(full_name) in names

    def array(self, sample: StoredSample) -> np.ndarray:
        """Return this stream's array of a sample, with its axes as they are stored."""
        array = sample.array(self.field)
        axis = self.codebook_axis
        if self.first_codebooks and axis is not None and array.shape[axis] > self.first_codebooks:
            array = array.take(np.arange(self.first_codebooks), axis)
        return migration.unwrap_codes(array, self.codebook_size, sample.key)

    def by_frame(self, sample: StoredSample) -> np.ndarray:
        """Return this stream's array of a sample as `[frames, codebooks]` or `[frames, width]`."""
        array = self.array(sample)
        holds_codes = array.dtype.kind != "f"
        if not _has_frames(array.dtype, array.shape) or holds_codes != self.is_codes:
            raise DataError(
                "bad_npy",
                f"{sample.key}.{self.field} is {array.dtype} {list(array.shape)}, unlike the other "
                f"samples' {self.name}; choose other streams with --streams",
            )
        if array.ndim == 1:
            return array[:, None]
        if array.ndim == 3:  # The first axis is a batch of one.
            array = array[0]
        if self.frame_axis == -1:
            return array.T
        return array


@dataclass(frozen=True)
class Axes:
    """What is known about the axes of a folder's arrays.

    The usual axes, for an array that no recipe describes, are `[frames]` or `[codebooks, frames]` for codes,
    and `[frames, width]` for features.

    Attributes:
        described: The streams of the folder's recipe, which state their axes, by name.
        transposed: The fields whose two axes are in the other order than is usual.
    """

    described: Mapping[str, StreamRecipe]
    transposed: Collection[str] = ()

    def describe_stream(self, field: str, is_codes: bool) -> Stream:
        """Describe the stream that is stored in this field."""
        stem = field.removesuffix("npy").removesuffix(".")  # The whole field may be just `npy`.
        recording, _, kind = stem.rpartition(".")
        stream_recipe = self.described.get(kind)
        if stream_recipe:
            axes = stream_recipe.axes
        else:
            recording = ""
            if is_codes:
                kind = stem or "codes"
                axes = ("codebooks", "frames")
            else:
                kind = stem or "features"
                axes = ("frames", "width")
            if field in self.transposed:
                axes = axes[::-1]
        from_end = {axis: number - len(axes) for number, axis in enumerate(axes)}
        return Stream(
            field=field,
            recording=recording,
            kind=kind,
            is_codes=is_codes,
            frame_axis=from_end["frames"],
            codebook_axis=from_end.get("codebooks"),
            recipe=stream_recipe,
        )

    def count_frames(self, members: Mapping[str, bytes]) -> dict[str, int]:
        """Count the frames of each stream among a sample's members, for the sample's line of the index.

        Raise DataError if an .npy member cannot be parsed.
        """
        frames_by_field = {}
        for field, (dtype, shape) in _read_array_layouts(members).items():
            stream = self.describe_stream(field, is_codes=dtype.kind != "f")
            if self.described:  # Where the recipe has streams, no other array is one.
                is_stream = stream.recipe is not None and shape != ()
            else:
                is_stream = _has_frames(dtype, shape)
            if is_stream:
                # An array with a single axis has its frames there, whatever the stream's axes are.
                frames_by_field[field] = shape[max(stream.frame_axis, -len(shape))]
        return frames_by_field


def find_transposed(samples: Iterable[Mapping[str, bytes]]) -> list[str]:
    """Return the fields that keep their size on the usual axis of time, while it varies on the other axis.

    Each of the `samples` is the content of its members, by field.
    """
    # Each pair is a size on the usual axis of time, and a size on the other axis.
    pairs_by_field: dict[str, set[tuple[int, int]]] = {}
    for members in samples:
        for field, (dtype, shape) in _read_array_layouts(members).items():
            if len(shape) < 2 or not _has_frames(dtype, shape):
                continue
            pairs = pairs_by_field.setdefault(field, set())
            if dtype.kind == "f":
                pairs.add((shape[-2], shape[-1]))
            else:
                pairs.add((shape[-1], shape[-2]))

    transposed = []
    for field, pairs in pairs_by_field.items():
        sizes_on_usual_axis = {size for size, _ in pairs}
        if len(sizes_on_usual_axis) == 1 and len(pairs) > 1:
            transposed.append(field)
    return transposed


def _read_array_layouts(members: Mapping[str, bytes]) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """Return the dtype and shape of each .npy member but the CLIP ids, by field."""
    layouts = {}
    for field, data in members.items():
        if fields.extension(field) == "npy" and field != CLIP_FIELD:
            layouts[field] = fields.npy_layout(data)
    return layouts


def _has_frames(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Tell whether an array can be a stream: integers with one axis or two, or floats with two.

    A batch of one may come before two axes. Any other array, such as a speaker's embedding, has no frames.
    """
    axis_count = len(shape)
    if axis_count == 3 and shape[0] == 1:
        axis_count = 2
    if dtype.kind in "iu":
        return axis_count in (1, 2)
    return dtype.kind == "f" and axis_count == 2
