"""The `listen` command, which turns stored codes back into sound with the publisher's decoder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wdsproc.codecs.reference import no_decoder_error
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder.output import open_folder
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.folder.streams import Stream, token_field
from wdsproc.inspecting.files import encode_wav, require_local_file
from wdsproc.inspecting.models import Vocoder, may_have_decoder, require_codecs
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import TAR_SUFFIX, Transfer

_MAX_SHARDS_IN_MESSAGE = 5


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

    `shard` chooses among samples with the same key, and `field` (`mimi`, `en.mimi`) among a sample's streams.
    """
    require_local_file(path)
    folder_state = open_folder(out, transfer)
    require_codecs(folder_state)
    shard_name, row = _find_sample(folder_state, key, shard)
    stream = _choose_stream(folder_state, key, row, field)
    vocoder = Vocoder(folder_state, stream.kind, codecs, device)
    if not vocoder.can_decode:
        raise no_decoder_error(stream.kind)

    audio_field = next(name for name in row.source if token_field(name, stream.kind) == stream.field)
    sample = folder_state.read_samples_by_key(shard_name, [row.key])[row.key]
    wave = vocoder.decode(stream.array(sample), row.source[audio_field])
    write_atomically(Path(path), encode_wav(wave, vocoder.rate))
    return {
        "path": os.fspath(path),
        "shard": shard_name,
        "key": row.key,
        "field": stream.name,
        "rate": vocoder.rate,
        "seconds": len(wave) / vocoder.rate,
    }


def _find_sample(folder_state: FolderState, key: str, shard: str | None) -> tuple[str, IndexRow]:
    """Return the name of the one shard that has this key, and the key's row of its index."""
    shard_names = list(folder_state.finished)
    if shard is not None:
        wanted_name = TAR_SUFFIX.sub("", shard)
        shard_names = [name for name in shard_names if name == wanted_name]
    wanted_keys = (key, f"./{key}")
    row_by_shard = {}
    for name, rows in folder_state.read_indexes(shard_names, IndexRow):
        for row in rows:
            if row.key in wanted_keys:
                row_by_shard[name] = row

    if not row_by_shard:
        folder_state.require_intact(folder_state.planned)  # A damaged shard may be the true cause.
        message = f"{folder_state.url} has no sample with the key {key!r}"
        if shard:
            message += f" in {shard}"
        raise UsageError(message)
    if len(row_by_shard) > 1:
        examples = ", ".join(list(row_by_shard)[:_MAX_SHARDS_IN_MESSAGE])
        raise UsageError(f"{key!r} is in {len(row_by_shard)} shards ({examples}): choose with --shard")
    return row_by_shard.popitem()


def _choose_stream(folder_state: FolderState, key: str, row: IndexRow, field: str | None) -> Stream:
    """Return the sample's one stream that fits `field` and may have a decoder."""
    streams = [folder_state.axes.describe_stream(name, is_codes=True) for name in row.frames]
    wanted_names = [field.removesuffix(".npy")] if field else None
    wanted_streams = [stream for stream in streams if stream.is_named(wanted_names)]
    candidates = [stream for stream in wanted_streams if may_have_decoder(folder_state, stream.kind)]
    if not candidates:
        candidates = wanted_streams[:1]  # The caller will then say that this stream has no decoder.
    if len(candidates) != 1:
        stream_names = ", ".join(stream.name for stream in streams)
        raise UsageError(f"{key!r} has {stream_names}: choose one with --field")
    return candidates[0]
