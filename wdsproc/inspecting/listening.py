"""Stored codes back to sound, with the publisher's decoder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder.output import open_folder
from wdsproc.folder.stored import IndexRow
from wdsproc.folder.streams import token_field
from wdsproc.inspecting.models import Vocoder, may_decode, require_codecs, wav_bytes
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import TAR_SUFFIX, Transfer, redact


def require_writable(path: str | os.PathLike[str]) -> None:
    """Asked before the work, of a file that is to be written after it."""
    if "://" in os.fspath(path) or os.path.isdir(path):
        raise UsageError(f"{redact(os.fspath(path))}: -o must name a local file")


def listen(
    out: str | os.PathLike[str],
    key: str,
    path: str | os.PathLike[str],
    *,
    shard: str | None = None,
    field: str | None = None,
    codecs: Sequence[CodecSettings] = (),
    device: str | None = None,
    transfer: Transfer = Transfer(),
) -> dict[str, Any]:
    """Write one sample as a WAV, and return its path, shard, key, field, rate and seconds.

    `shard` chooses among samples with the same key, and `field` (`mimi`, `en.mimi`) among its streams.
    """
    require_writable(path)
    require_codecs(folder_state := open_folder(out, transfer))
    names = [name for name in folder_state.finished if shard is None or name == TAR_SUFFIX.sub("", shard)]
    rows = {
        name: row
        for name, index in folder_state.indexes(names, IndexRow)
        for row in index
        if row.key in (key, f"./{key}")
    }
    if not rows:
        folder_state.require_intact(folder_state.planned)
        raise UsageError(
            f"{folder_state.url} has no sample with the key {key!r}" + (f" in {shard}" if shard else "")
        )
    if len(rows) > 1:
        raise UsageError(
            f"{key!r} is in {len(rows)} shards ({', '.join(list(rows)[:5])}): choose with --shard"
        )
    ((name, row),) = rows.items()
    choices = [folder_state.axes.stream(each, True) for each in row.frames]
    wanted = [
        stream for stream in choices if stream.is_named([field.removesuffix(".npy")] if field else None)
    ]
    audible = [stream for stream in wanted if may_decode(folder_state, stream.kind)] or wanted[:1]
    if len(audible) != 1:
        raise UsageError(f"{key!r} has {', '.join(each.name for each in choices)}: choose one with --field")
    (stream,) = audible
    if not (vocoder := Vocoder(folder_state, stream.kind, codecs, device)):
        raise UsageError(f"{stream.kind} has no decoder: it cannot be turned back into sound")
    source = next(
        each for audio, each in row.source.items() if token_field(audio, stream.kind) == stream.field
    )
    wave = vocoder(stream.array(folder_state.samples_by_key(name, [row.key])[row.key]), source)
    write_atomically(Path(path), wav_bytes(wave, vocoder.rate))
    facts = {"shard": name, "key": row.key, "field": stream.name, "rate": vocoder.rate}
    return {"path": os.fspath(path), **facts, "seconds": len(wave) / vocoder.rate}
