"""Fitting a template to a folder's codec and to a tokenizer."""

import os
from collections.abc import Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import UsageError
from wdsproc.folder.streams import Stream
from wdsproc.sequences.layout import RowLayout, TemplateRecord
from wdsproc.sequences.spec import AUDIO_PART, BOS, EOS, PLACEHOLDER, TEXT_PART, TemplateSpec, read_spec
from wdsproc.sequences.vocabulary import load_tokenizer, opening_ids, placed

_MAX_IDS = 1 << 21


@no_collection()
def fit_template(
    template: str | os.PathLike[str], given: Any, streams: Sequence[Stream], warn: Callable[[str], None]
) -> tuple[RowLayout, Stream]:
    """`given` names the tokenizer. Of `streams`, just one must fit."""
    name, spec = Path(template).stem, read_spec(template)
    stream = choose_stream(streams, spec.codecs, f"the template {name}")
    books, size = _shape(name, spec, stream)
    if given is None and (spec.wordings or spec.pad == EOS or EOS in spec.row):
        raise UsageError(f"the template {name} needs --tokenizer: that of the language model to be trained")
    tokenizer = None if given is None else load_tokenizer(given)
    vocabulary: dict[str, int] = {} if tokenizer is None else tokenizer.get_vocab()
    own = (
        [token for token in spec.tokens if token not in vocabulary] if spec.markers is None else spec.markers
    )
    if spec.markers is None and (word := next((token for token in own if token.isalpha()), None)):
        raise UsageError(
            f"the template {name} has `{word}` in its row: if that is a new token, list it in `markers`"
        )
    codes = _code_names(spec.code, books, size, len(own))
    if len({*own, *codes}) < len(own) + len(codes):
        raise UsageError(f"the template {name} gives two tokens one name: see its `markers` and `code`")
    first, added = placed(vocabulary, [*own, *codes], spec.first_id or 0)
    offset = first + len(own)
    if added and codes[0] in vocabulary and not placed(vocabulary, codes, 0)[1]:  # a model has learnt those
        own, offset = [token for token in own if token not in vocabulary], vocabulary[codes[0]]
        first, added = placed(vocabulary, own, 0) if own else (offset, [])
    ids = vocabulary | {marker: number for number, marker in enumerate(own, first)}
    vocab_size = max(vocabulary.values(), default=-1) + 1 + len(added)

    def ids_of(item: int | str) -> list[Any]:
        if item in (TEXT_PART, AUDIO_PART):
            return [item]
        if item == BOS:
            return [] if tokenizer is None else opening_ids(tokenizer)
        found = (
            item
            if isinstance(item, int)
            else getattr(tokenizer, "eos_token_id", None)
            if item == EOS
            else ids.get(item)
        )
        if found is None and item == EOS:
            raise UsageError(
                f"the template {name} needs an EOS token, and {given} names none: pass its whole folder"
            )
        if found is None or found >= vocab_size:
            raise UsageError(
                f"the template {name} uses {item}, which is neither the tokenizer's nor a marker"
            )
        return [found]

    if surprise := _unexpected(spec, vocabulary, first):
        warn(f"the template {name} does not expect this tokenizer: {surprise}")
    record = TemplateRecord(
        name,
        [each for item in spec.row for each in ids_of(item)],
        spec.wordings,
        {token: ids_of(token)[0] for token in (*own, *spec.tokens)},
        min(first, offset),
        offset,
        stream.kind,
        books,
        size,
        stream.frame_rate or 0,
        spec.drop_repeats,
        ids_of(spec.pad)[0],
        vocab_size,
    )
    return RowLayout(record, tokenizer, added), stream


def require_length(length: int | None, pack: bool) -> None:
    if length is not None and not (isinstance(length, Integral) and 1 <= length <= _MAX_IDS):
        raise UsageError(f"--length must be a whole number from 1 to {_MAX_IDS:,}, not {length!r}")
    if pack and length is None:
        raise UsageError("--pack needs --length: that of the rows to fill")


def choose_stream(streams: Sequence[Stream], codecs: Sequence[str], user: str) -> Stream:
    """The one stream of codes, from one of `codecs` if any are named."""
    fitting = [each for each in streams if each.is_codes and each.kind in (codecs or [each.kind])]
    if not fitting:
        found, wanted = ", ".join(each.name for each in streams), " or ".join(codecs) or "a codec"
        raise UsageError(f"{user} needs the codes of {wanted}, and does not fit {found}")
    if len(fitting) > 1:
        found = ", ".join(each.name for each in fitting)
        raise UsageError(f"{user} takes one stream: choose one of {found} with --streams")
    return fitting[0]


def _shape(name: str, spec: TemplateSpec, stream: Stream) -> tuple[int, int]:
    """The number and size of the codebooks. A template may state those that the recipe does not."""
    stored = (stream.facts.codebooks if stream.facts else None), stream.codebook_size
    books, size = stored[0] or spec.codebooks, stored[1] or spec.codebook_size
    if not books or not size:
        raise UsageError(
            f"the recipe does not say how many codes {stream.name} has: "
            "state `codebooks` and `codebook_size` in a template file"
        )
    if (spec.codebooks or books, spec.codebook_size or size) != (books, size):
        raise UsageError(
            f"the template {name} needs {spec.codebooks or books} rows of {spec.codebook_size or size} codes,"
            f" and does not fit this {stream.name}, which has {books} of {size}"
        )
    return books, size


def _code_names(pattern: str, books: int, size: int, before: int) -> list[str]:
    parts = PLACEHOLDER.split(pattern)
    parts[::2] = [part.replace("{", "{{").replace("}", "}}") for part in parts[::2]]
    parts[1::2] = [f"{{{part}}}" for part in parts[1::2]]
    name = "".join(parts).format
    return [name(book=n // size, code=n % size, n=before + n) for n in range(books * size)]


def _unexpected(spec: TemplateSpec, vocabulary: dict[str, int], first: int) -> str:
    if spec.first_id not in (None, first):
        return (
            f"its markers begin at {first}, after that tokenizer's ids, where the trainer has {spec.first_id}"
        )
    for number, token in spec.expects.items():
        if vocabulary.get(token) != number:
            return f"it has no {token} at {number}, so the text's ids are not those of the trainer's model"
    return ""
