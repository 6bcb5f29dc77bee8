"""The recipe: all that decides a folder's content. A run with another recipe may not add to the folder."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from msgspec import Struct, convert

from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import RESAMPLER, CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder.records import to_plain
from wdsproc.samples.captions import CONTEXT_LENGTH, END_TOKEN
from wdsproc.samples.selection import Selection

FORMAT_VERSION = 1
_CLIP_RECIPE = {
    "dtype": "int32",
    "axes": ["captions", "tokens"],
    "tokens": CONTEXT_LENGTH,
    "end_token": END_TOKEN,
}


class StreamRecipe(Struct, frozen=True, omit_defaults=True):
    """All that decides the values of one stream: its codec's `StreamInfo`, and how the codec was run.

    Attributes:
        codec: The codec's name, or the `module:factory` of a user's codec.
        sample_rate: The rate to which clips are resampled for the codec.
        frame_rate: The frames for each second of sound.
        dtype: The type of the stored arrays.
        axes: The names of their axes, such as `("codebooks", "frames")`.
        codebook_size: The number of entries in a codebook, or None for features.
        semantic_codebooks: How many of the first codebooks are semantic, and not acoustic.
        min_samples: The length, at `sample_rate`, of the shortest clip that is encoded.
        weights_sha256: The hash of the weights.
        settings: The codec's own options that change its values, such as `codebooks` or `layer`.
        precision: The value of `--precision`.
        resampler: The name of the resampling method.
        max_samples: The length of the longest clip that is encoded, if the codec has a limit.
    """

    codec: str
    sample_rate: int
    frame_rate: int | float
    dtype: str
    axes: tuple[str, ...]
    codebook_size: int | None
    semantic_codebooks: int
    min_samples: int
    weights_sha256: str | None
    settings: dict[str, Any]
    precision: str
    resampler: str
    max_samples: int | None = None

    @classmethod
    def from_codec(cls, info: StreamInfo, settings: CodecSettings) -> "StreamRecipe":
        info_fields = asdict(info)
        del info_fields["name"]  # The stream's name is its key in `Recipe.streams`.
        return cls(codec=settings.name, **info_fields, precision=settings.precision, resampler=RESAMPLER)

    @property
    def codebooks(self) -> int | None:
        """Return the number of codebooks, or None if the recipe does not state it."""
        if "codebooks" in self.settings:
            return self.settings["codebooks"]
        if "centroids_sha256" in self.settings:  # The units of k-means are a single codebook.
            return 1
        return None


class StoredSelection(Struct, frozen=True, omit_defaults=True):
    """The part of a `Selection` that says which members of a sample are read and kept.

    Attributes:
        audio: The fields that are encoded. None stands for every field with an audio extension.
        captions: The fields in which a caption is looked for, in order.
        keep_audio: Whether the recordings are stored beside their tokens.
        encoding: The encoding of text that is not UTF-8.
    """

    audio: tuple[str, ...] | None
    captions: tuple[str, ...]
    keep_audio: bool
    encoding: str | None = None


class Recipe(Struct, frozen=True, omit_defaults=True):
    """All settings that decide what a folder holds. The first run stores them, and later runs must match.

    A field is stored only where it is used, so a field that a later release adds does not stop an older
    folder from resuming.

    Attributes:
        job: `tokenize`, `pack` or `repair`. It is empty for a folder in which no job has begun.
        filters: The limits `min_seconds` and `max_seconds`.
        fields: Which members are encoded, taken as captions, and kept.
        clip: The form of the CLIP ids of captions, or None if none are stored.
        streams: The recipe of each stream, by the stream's name.
        shard: For a corpus, the limits on the size of a shard.
        drop_columns: For a corpus, the columns that are not stored.
        where: The condition of `--where`.
        cut: The `method` of `--cut`, and the `weights_sha256` of its model.
        metadata: Whether a side table (`--metadata`) is joined to the samples.
        channels: The value of `--channels`.
    """

    job: str
    filters: dict[str, int | float | None] | None = None
    fields: StoredSelection | None = None
    clip: dict[str, Any] | None = None
    streams: dict[str, StreamRecipe] = {}
    shard: dict[str, int | None] | None = None
    drop_columns: list[str] | None = None
    where: str | None = None
    cut: dict[str, str] | None = None
    metadata: bool = False
    channels: str = "mix"

    @classmethod
    def for_tokens(cls, selection: Selection, streams: dict[str, StreamRecipe], **more: Any) -> "Recipe":
        """Return the recipe of a `tokenize` job. `more` sets further fields, such as `cut`."""
        stored_selection = StoredSelection(
            audio=selection.audio_fields,
            captions=selection.caption_fields,
            keep_audio=selection.keep_audio,
            encoding=selection.encoding,
        )
        return cls(
            job="tokenize",
            filters={"min_seconds": selection.min_seconds, "max_seconds": selection.max_seconds},
            fields=stored_selection,
            clip=_CLIP_RECIPE if selection.clip else None,
            streams=streams,
            where=selection.where,
            channels=selection.channels,
            **more,
        )

    @classmethod
    def parse(cls, data: bytes, url: str) -> "Recipe":
        """Parse the `recipe.json` from `url`. Raise UsageError if it is unreadable or a later release's."""
        try:
            stored = json.loads(data)
            version = stored["format_version"]
            known_keys = {"format_version", *cls.__struct_fields__}
            if version > FORMAT_VERSION or stored.keys() - known_keys:
                raise UsageError(f"{url} is from a later release (format version {version}): upgrade wdsproc")
            return cls.from_json(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{url} is not a readable recipe: {error!r}") from error

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Recipe":
        return convert(stored, cls)

    def to_json(self) -> dict[str, Any]:
        """Return the content of `recipe.json`."""
        stored = to_plain(self)
        if self.streams:
            # A recipe with streams states `clip` even where that is null, and has `streams` as its last key.
            stored.setdefault("clip", None)
            stored["streams"] = stored.pop("streams")
        return {"format_version": FORMAT_VERSION, **stored}

    @property
    def channels_apart(self) -> bool:
        """Tell whether each audio field of the index stands for one channel: see `samples/channels.py`."""
        return self.channels == "each"

    @property
    def caption_fields(self) -> Sequence[str]:
        """Return the caption fields that the job used, or the default ones if it stored none."""
        if self.fields and self.fields.captions:
            return self.fields.captions
        return Selection.caption_fields


def list_differences(old: Any, new: Any, names: Sequence[str] = ("in the folder", "now")) -> list[str]:
    """Describe each value in which two records differ, as in `where is unset in the folder but "x" now`.

    `names` are the words that follow the old value and the new value.
    """
    return list(_describe_differences(to_plain(old), to_plain(new), path="", names=names))


def _describe_differences(old: Any, new: Any, path: str, names: Sequence[str]) -> Iterator[str]:
    """Yield the differences between two JSON values, which lie at the dotted `path` in their records."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner_path = f"{path}.{key}" if path else key
            yield from _describe_differences(old.get(key), new.get(key), inner_path, names)
    elif old != new:
        yield f"{path} is {_format_value(old)} {names[0]} but {_format_value(new)} {names[1]}"


def _format_value(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, dict):
        return "set"
    return json.dumps(value)
