"""Fit a template to a folder's codec and to a tokenizer, so that every marker and code has an id.

The new tokens usually follow the tokenizer's own:

    | the tokenizer's ids | markers | codebook 0 | codebook 1 | ...
                          ^ first_id
                                    ^ audio_offset
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import UsageError
from wdsproc.folder.streams import Stream
from wdsproc.sequences.frames.fitting import fit_frame_template
from wdsproc.sequences.id_rows import IdRowMaker
from wdsproc.sequences.layout import RowLayout, TemplateRecord
from wdsproc.sequences.matching import choose_stream, find_codebook_shape
from wdsproc.sequences.rows import RowMaker
from wdsproc.sequences.spec import AUDIO_PART, BOS, EOS, PLACEHOLDER, TEXT_PART, TemplateSpec, read_spec
from wdsproc.sequences.vocabulary import TokenizerSource, find_surrounding_ids, load_tokenizer, place_tokens

_MAX_ROW_LENGTH = 1 << 21


@dataclass(frozen=True)
class _Placement:
    """Where a template's markers and codes lie in the vocabulary.

    Attributes:
        markers: The tokens that have consecutive ids from `first_marker_id` on.
        audio_offset: The id of code 0 of the first codebook.
        added_tokens: The tokens to add to the tokenizer, in the order of their ids.
    """

    markers: list[str]
    first_marker_id: int
    audio_offset: int
    added_tokens: list[str]


@no_collection()
def fit_template(
    template: str | os.PathLike[str],
    tokenizer_source: TokenizerSource | None,
    streams: Sequence[Stream],
    warn: Callable[[str], None],
) -> RowMaker:
    """Return what makes a template's rows.

    Exactly one of `streams` must fit the template, or for a call one for each side. `warn` is called if the
    template was written for another tokenizer.
    """
    name = Path(template).stem
    spec = read_spec(template)
    if not isinstance(spec, TemplateSpec):
        return fit_frame_template(name, spec, tokenizer_source, streams, warn)

    stream = choose_stream(streams, spec.codecs, needed_by=f"the template {name}")
    if spec.codebooks:
        stream = stream.keep_codebooks(spec.codebooks)
    codebooks, codebook_size = find_codebook_shape(name, spec, stream)

    tokenizer = None
    vocabulary: dict[str, int] = {}
    if tokenizer_source is not None:
        tokenizer = load_tokenizer(tokenizer_source)
        vocabulary = tokenizer.get_vocab()
    elif spec.wordings or spec.pad == EOS or EOS in spec.row:
        raise UsageError(f"the template {name} needs --tokenizer: that of the language model to be trained")

    markers = _choose_markers(name, spec, vocabulary)
    code_names = _name_codes(spec.code, codebooks, codebook_size, marker_count=len(markers))
    if len({*markers, *code_names}) < len(markers) + len(code_names):
        raise UsageError(f"the template {name} gives two tokens one name: see its `markers` and `code`")
    placement = _place_markers_and_codes(vocabulary, markers, code_names, min_id=spec.first_id or 0)

    mismatch = _describe_mismatch(spec, vocabulary, placement.first_marker_id)
    if mismatch:
        warn(f"the template {name} does not expect this tokenizer: {mismatch}")

    lookup = _IdLookup(
        name,
        tokenizer=tokenizer,
        tokenizer_source=tokenizer_source,
        vocabulary=vocabulary,
        placement=placement,
    )
    record = TemplateRecord(
        name=name,
        row=lookup.resolve_row(spec.row),
        text=spec.wordings,
        markers={token: lookup.find_token_id(token) for token in (*placement.markers, *spec.tokens)},
        first_id=min(placement.first_marker_id, placement.audio_offset),
        audio_offset=placement.audio_offset,
        codec=stream.kind,
        codebooks=codebooks,
        codebook_size=codebook_size,
        frame_rate=stream.frame_rate or 0,
        drop_repeats=spec.drop_repeats,
        pad_id=lookup.find_id(spec.pad),
        vocab_size=lookup.vocab_size,
    )
    return IdRowMaker(RowLayout(record, tokenizer, placement.added_tokens), stream)


def require_fit(maker: RowMaker, pack: bool, joins_samples: bool) -> None:
    """Refuse to pack rows, or to put several samples in a passage, where the template cannot."""
    if pack and not maker.packs:
        raise UsageError(f"the model of the template {maker.name} cannot keep packed samples apart")
    if joins_samples and not maker.joins_samples:
        raise UsageError(f"the template {maker.name} takes one sample in each row, with no prompt or turns")


def require_length(length: int | None, pack: bool) -> None:
    """Refuse a row length that is out of range, or that is missing although rows are to be packed."""
    if length is not None and not (isinstance(length, Integral) and 1 <= length <= _MAX_ROW_LENGTH):
        raise UsageError(f"--length must be a whole number from 1 to {_MAX_ROW_LENGTH:,}, not {length!r}")
    if pack and length is None:
        raise UsageError("--pack needs --length: that of the rows to fill")


def _choose_markers(name: str, spec: TemplateSpec, vocabulary: dict[str, int]) -> list[str]:
    """Return the markers that the template lists, or else those of its tokens that the tokenizer lacks."""
    if spec.markers is not None:
        return spec.markers
    markers = [token for token in spec.tokens if token not in vocabulary]
    for marker in markers:
        if marker.isalpha():  # A plain word is more likely a misspelt `text` or `audio` than a new token.
            raise UsageError(
                f"the template {name} has `{marker}` in its row: if that is a new token, list it in `markers`"
            )
    return markers


def _name_codes(pattern: str, codebooks: int, codebook_size: int, marker_count: int) -> list[str]:
    """Return the name of each code's token, by a pattern such as `<|audio_{book}_{code}|>`."""
    # The split gives literal text and placeholders in turn. Braces in the literal text must be escaped.
    pieces = PLACEHOLDER.split(pattern)
    pieces[::2] = [literal.replace("{", "{{").replace("}", "}}") for literal in pieces[::2]]
    pieces[1::2] = [f"{{{placeholder}}}" for placeholder in pieces[1::2]]
    format_name = "".join(pieces).format
    return [
        format_name(book=number // codebook_size, code=number % codebook_size, n=marker_count + number)
        for number in range(codebooks * codebook_size)
    ]


def _place_markers_and_codes(
    vocabulary: dict[str, int], markers: list[str], code_names: list[str], min_id: int
) -> _Placement:
    """Give the markers and then the codes consecutive ids, reusing those that the tokenizer has."""
    first_marker_id, added_tokens = place_tokens(vocabulary, [*markers, *code_names], min_id)
    audio_offset = first_marker_id + len(markers)

    if added_tokens and _has_consecutive_ids(vocabulary, code_names):
        # A model has learnt these codes, so they keep their ids and only the missing markers are added.
        audio_offset = vocabulary[code_names[0]]
        markers = [marker for marker in markers if marker not in vocabulary]
        if markers:
            first_marker_id, added_tokens = place_tokens(vocabulary, markers, min_id=0)
        else:
            first_marker_id = audio_offset
            added_tokens = []
    return _Placement(
        markers=markers, first_marker_id=first_marker_id, audio_offset=audio_offset, added_tokens=added_tokens
    )


def _has_consecutive_ids(vocabulary: dict[str, int], tokens: list[str]) -> bool:
    if tokens[0] not in vocabulary:
        return False
    _, missing_tokens = place_tokens(vocabulary, tokens, min_id=0)
    return not missing_tokens


def _describe_mismatch(spec: TemplateSpec, vocabulary: dict[str, int], first_marker_id: int) -> str | None:
    """Say how the tokenizer differs from the one that the template's trainer uses, if it does."""
    if spec.first_id not in (None, first_marker_id):
        return (
            f"its markers begin at {first_marker_id}, after that tokenizer's ids, "
            f"where the trainer has {spec.first_id}"
        )
    for token_id, token in spec.expects.items():
        if vocabulary.get(token) != token_id:
            return f"it has no {token} at {token_id}, so the text's ids are not those of the trainer's model"
    return None


class _IdLookup:
    """Finds the ids of what a template names, in the vocabulary as it will be once it is extended."""

    def __init__(
        self,
        template_name: str,
        tokenizer: Any,
        tokenizer_source: TokenizerSource | None,
        vocabulary: dict[str, int],
        placement: _Placement,
    ) -> None:
        self._template_name = template_name
        self._tokenizer = tokenizer
        self._tokenizer_source = tokenizer_source
        self._ids = dict(vocabulary)
        for marker_id, marker in enumerate(placement.markers, placement.first_marker_id):
            self._ids[marker] = marker_id
        self.vocab_size = max(vocabulary.values(), default=-1) + 1 + len(placement.added_tokens)

    def resolve_row(self, items: Sequence[int | str]) -> list[int | str]:
        """Replace each item of a row by its ids. Only `text` and `audio` stay, to mark where those go."""
        row: list[int | str] = []
        for item in items:
            if item in (TEXT_PART, AUDIO_PART):
                row.append(item)
            elif item != BOS:
                row.append(self.find_id(item))
            elif self._tokenizer is not None:
                opening_ids, _ = find_surrounding_ids(self._tokenizer)
                row.extend(opening_ids)
        return row

    def find_token_id(self, token: str) -> int:
        """Return a token's own id, even if it is a marker that is named `eos`."""
        if token == EOS:
            return self._ids[token]
        return self.find_id(token)

    def find_id(self, item: int | str) -> int:
        """Return the id that a token, an id or `eos` stands for."""
        token_id: int | None
        if isinstance(item, int):
            token_id = item
        elif item == EOS:
            token_id = getattr(self._tokenizer, "eos_token_id", None)
            if token_id is None:
                raise UsageError(
                    f"the template {self._template_name} needs an EOS token, and {self._tokenizer_source} "
                    "names none: pass its whole folder"
                )
        else:
            token_id = self._ids.get(item)
        if token_id is None or token_id >= self.vocab_size:
            raise UsageError(
                f"the template {self._template_name} uses {item}, which is neither the tokenizer's nor a "
                "marker"
            )
        return token_id
