"""Fit a template that keeps frames whole to a folder's streams and to a tokenizer."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from wdsproc.core.errors import UsageError
from wdsproc.folder.streams import Stream
from wdsproc.sequences.frames.layout import FrameRecord
from wdsproc.sequences.frames.moshi import TEXT_PAD_ID, load_sentencepiece
from wdsproc.sequences.frames.rows import FrameRowMaker
from wdsproc.sequences.frames.spec import AnyFrameSpec, DelayedSpec, MoshiSpec
from wdsproc.sequences.frames.template import make_layout
from wdsproc.sequences.matching import choose_stream, find_codebook_shape
from wdsproc.sequences.vocabulary import TokenizerSource, load_tokenizer

_BYTE_VALUES = 256


def fit_frame_template(
    name: str,
    spec: AnyFrameSpec,
    tokenizer_source: TokenizerSource | None,
    streams: Sequence[Stream],
    warn: Callable[[str], None],
) -> FrameRowMaker:
    """Return what makes the template's rows."""
    if isinstance(spec, DelayedSpec) and spec.delays and not spec.codebooks:
        spec = structs.replace(spec, codebooks=len(spec.delays))
    if isinstance(spec, MoshiSpec):
        chosen = _choose_sides(name, spec, streams)
    else:
        chosen = [choose_stream(streams, spec.codecs, needed_by=f"the template {name}")]
    if spec.codebooks:
        chosen = [stream.keep_codebooks(spec.codebooks) for stream in chosen]
    stream = chosen[0]  # The sides of a call have one recipe.
    _require_sample_rate(name, spec, stream)
    codebooks, codebook_size = find_codebook_shape(name, spec, stream)
    if isinstance(spec, DelayedSpec):
        _require_pattern(name, spec, codebooks, codebook_size)

    tokenizer = _load_tokenizer(name, spec, tokenizer_source, warn)
    record = FrameRecord(
        name=name,
        spec=spec,
        codec=stream.kind,
        codebooks=codebooks,
        codebook_size=codebook_size,
        frame_rate=stream.frame_rate or 0,
        vocab_size=_count_text_ids(spec, tokenizer),
        pad_id=_choose_pad_id(spec, tokenizer),
        has_tokenizer=tokenizer is not None,
    )
    return FrameRowMaker(make_layout(record, tokenizer), chosen)


def _choose_sides(name: str, spec: MoshiSpec, streams: Sequence[Stream]) -> list[Stream]:
    """Return the stream of the side that the model speaks, and that of the user."""
    sides = []
    for channel in spec.channels:
        candidates = [stream for stream in streams if stream.recording.split(".")[-1] == f"ch{channel}"]
        if not candidates:
            names = ", ".join(stream.name for stream in streams)
            raise UsageError(
                f"the template {name} needs both sides of a call, and there is no channel {channel} among "
                f"{names}: tokenize stereo recordings into a new folder with --channels each"
            )
        sides.append(choose_stream(candidates, spec.codecs, needed_by=f"each side in the template {name}"))
    return sides


def _require_sample_rate(name: str, spec: AnyFrameSpec, stream: Stream) -> None:
    if stream.recipe and spec.sample_rate not in (None, stream.recipe.sample_rate):
        raise UsageError(
            f"the template {name} needs {stream.kind} at {spec.sample_rate} Hz, and this one is at "
            f"{stream.recipe.sample_rate}: tokenize into a new folder with the --weights for that rate"
        )


def _require_pattern(name: str, spec: DelayedSpec, codebooks: int, codebook_size: int) -> None:
    """Refuse delays that do not fit the codebooks, and special codes that could be taken for sound."""
    if spec.delays and len(spec.delays) != codebooks:
        raise UsageError(f"the template {name} has {len(spec.delays)} delays for {codebooks} codebooks")
    for key, code in {"bos": spec.bos, "eos": spec.eos, "pad": spec.pad}.items():
        if code is not None and code < codebook_size:
            raise UsageError(
                f"the template {name} has {code} as its `{key}`, which is a code of sound: "
                f"it must be {codebook_size} or more"
            )


def _load_tokenizer(
    name: str, spec: AnyFrameSpec, source: TokenizerSource | None, warn: Callable[[str], None]
) -> Any:
    """Return the tokenizer, or None if the template needs none."""
    if isinstance(spec, DelayedSpec) and (spec.bytes is not None or not spec.wordings):
        if source is not None:
            warn(f"the template {name} needs no tokenizer, so the one that is given is not used")
        return None
    if source is None:
        raise UsageError(f"the template {name} needs --tokenizer: that of the model to be trained")
    if not isinstance(spec, MoshiSpec):
        return load_tokenizer(source)

    if isinstance(source, (str, os.PathLike)) and Path(source).suffix == ".model":
        tokenizer = load_sentencepiece(Path(source).expanduser())
    else:
        tokenizer = load_tokenizer(source)
    if tokenizer.convert_ids_to_tokens(TEXT_PAD_ID) != "<pad>":
        warn(f"the template {name} does not expect this tokenizer: it has no <pad> at {TEXT_PAD_ID}")
    return tokenizer


def _count_text_ids(spec: AnyFrameSpec, tokenizer: Any) -> int:
    if tokenizer is not None:
        return max(tokenizer.get_vocab().values()) + 1
    if isinstance(spec, DelayedSpec) and spec.bytes is not None:
        return max([_BYTE_VALUES - 1, *spec.bytes.values()]) + 1
    return 0


def _choose_pad_id(spec: AnyFrameSpec, tokenizer: Any) -> int:
    if isinstance(spec, MoshiSpec):
        return TEXT_PAD_ID
    if isinstance(spec, DelayedSpec):
        return getattr(tokenizer, "pad_token_id", None) or 0
    return tokenizer.eos_token_id
