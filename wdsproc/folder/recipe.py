"""The recipe: all that decides a folder's content. A run with another recipe may not add to it."""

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
_CLIP = {"dtype": "int32", "axes": ["captions", "tokens"], "tokens": CONTEXT_LENGTH, "end_token": END_TOKEN}


class StreamRecipe(Struct, frozen=True, omit_defaults=True):
    """A `StreamInfo`, and how its codec was run."""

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
    def of(cls, info: StreamInfo, settings: CodecSettings) -> "StreamRecipe":
        facts = {name: value for name, value in asdict(info).items() if name != "name"}
        return cls(settings.name, **facts, precision=settings.precision, resampler=RESAMPLER)

    @property
    def codebooks(self) -> int | None:
        return self.settings.get("codebooks", 1 if "centroids_sha256" in self.settings else None)


class StoredSelection(Struct, frozen=True, omit_defaults=True):
    """The fields of a `Selection`."""

    audio: tuple[str, ...] | None
    captions: tuple[str, ...]
    keep_audio: bool
    encoding: str | None = None


class Recipe(Struct, frozen=True, omit_defaults=True):
    """A part is stored only where it is used, so that a later one does not stop a folder from resuming."""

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

    @classmethod
    def for_tokens(cls, selection: Selection, streams: dict[str, StreamRecipe], **more: Any) -> "Recipe":
        return cls(
            "tokenize",
            {"min_seconds": selection.min_seconds, "max_seconds": selection.max_seconds},
            StoredSelection(
                selection.audio_fields, selection.caption_fields, selection.keep_audio, selection.encoding
            ),
            _CLIP if selection.clip else None,
            streams,
            where=selection.where,
            **more,
        )

    @classmethod
    def parse(cls, data: bytes, place: str) -> "Recipe":
        try:
            stored = json.loads(data)
            version, known = stored["format_version"], {"format_version", *cls.__struct_fields__}
            if version > FORMAT_VERSION or stored.keys() - known:
                raise UsageError(
                    f"{place} is from a later release (format version {version}): upgrade wdsproc"
                )
            return cls.from_json(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{place} is not a readable recipe: {error!r}") from error

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Recipe":
        return convert(stored, cls)

    def to_json(self) -> dict[str, Any]:
        parts = to_plain(self)
        if self.streams:
            parts |= {"clip": parts.get("clip"), "streams": parts.pop("streams")}
        return {"format_version": FORMAT_VERSION, **parts}

    @property
    def caption_fields(self) -> Sequence[str]:
        return self.fields and self.fields.captions or Selection.caption_fields


def differences(old: Any, new: Any, names: Sequence[str] = ("in the folder", "now")) -> list[str]:
    return [
        f"{path} is {a} {names[0]} but {b} {names[1]}"
        for path, a, b in _compare(to_plain(old), to_plain(new), "")
    ]


def _compare(old: Any, new: Any, path: str) -> Iterator[tuple[str, str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _compare(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield path, _shown(old), _shown(new)


def _shown(value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else json.dumps(value)
