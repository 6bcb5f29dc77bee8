"""Samples as they will be written, but for their tokens. A loader worker makes this, and spares the rank."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from wdsproc.core.problems import Problem
from wdsproc.folder.card import field_type, for_datasets
from wdsproc.folder.contents import stored_hash
from wdsproc.folder.streams import token_field
from wdsproc.samples.arrays import PackedTokens
from wdsproc.samples.events import Sample
from wdsproc.tar.writer import PIECES_OF_ARRAY, Chunk, array_pieces, joined_if_small, member_pieces


@dataclass
class Draft:
    """A run of samples as a part of their tar and of its index, with holes where the tokens go.

    `pieces` are the tar's bytes. Sample `i` ends with the piece `last_pieces[i]`.
    `holes` has a list for each codec, with the member's name and the first empty piece for each clip.
    `index` is a format string for all offsets, then all sizes, and then each codec's numbers of frames.
    `types` pairs each field with its type, or with the number of the codec whose tokens it holds.
    `more_pieces` counts the pieces beyond the first of each recording that is stored whole.
    """

    holes: list[list[tuple[str, int]]]
    pieces: list[Chunk] = field(default_factory=list)
    last_pieces: list[int] = field(default_factory=list)
    index: str = ""
    types: list[tuple[str, str | int]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    seconds: float = 0.0
    more_pieces: int = 0

    def __len__(self) -> int:
        return len(self.last_pieces)

    def fill(self, tokens: Sequence[PackedTokens]) -> None:
        """Put each codec's tokens into its holes."""
        for holes, of_codec in zip(self.holes, tokens, strict=True):
            for (name, hole), array in zip(holes, of_codec.of_each_clip(), strict=True):
                self.pieces[hole : hole + PIECES_OF_ARRAY] = array_pieces(name, array)

    def index_lines(self, tokens: Sequence[PackedTokens], offset: int) -> str:
        """Return the lines for the filled draft, if it is written at `offset`."""
        ends = np.cumsum(list(map(len, self.pieces)))[self.last_pieces]
        sizes = np.diff(ends, prepend=0)
        offsets = offset + ends - sizes
        frames = [count for of_codec in tokens for count in of_codec.frames]
        return self.index.format(*offsets.tolist(), *sizes.tolist(), *frames)

    def typed_fields(self, tokens: Sequence[PackedTokens]) -> list[tuple[str, str]]:
        """Pair each field with its type, in the order in which they first occur."""
        return [
            (name, kind if isinstance(kind, str) else _array_type(tokens[kind].whole))
            for name, kind in self.types
        ]


def draft_of(samples: Sequence[Sample], streams: Sequence[str] = ()) -> Draft:
    """`streams` names the codecs. Their tokens go between the arrays that a sample has and its members."""
    clips = sum(len(sample.clips) for sample in samples)
    draft = Draft(holes=[[] for _ in streams] if clips else [])
    types: dict[tuple[str, str | int], None] = {}
    lines = []
    for number, sample in enumerate(samples):
        frames = [f"{_literal(json.dumps(name))}: {count}" for name, count in sample.frames.items()]
        before = []
        for name, array in sample.arrays.items():
            before += array_pieces(f"{sample.key}.{name}", array)
            types[name, _array_type(array)] = None
        draft.pieces += joined_if_small(before)

        for codec, holes in enumerate(draft.holes):
            for audio_field in sample.clips:
                name = token_field(audio_field, streams[codec])
                place_of_frames = 2 * len(samples) + codec * clips + len(holes)
                frames.append(f"{_literal(json.dumps(name))}: {{{place_of_frames}}}")
                holes.append((f"{sample.key}.{name}", len(draft.pieces)))
                draft.pieces += [b""] * PIECES_OF_ARRAY
                types[name, codec] = None

        after = []
        for name, member in sample.members.items():
            after += member_pieces(member.name, member.data)
            types[name, field_type(name, member.data)] = None
        draft.pieces += joined_if_small(after)

        draft.last_pieces.append(len(draft.pieces) - 1)
        lines.append(_index_line(sample, offset=number, size=len(samples) + number, frames=frames))
        draft.remarks += sample.remarks
        draft.seconds += sum(clip.seconds for clip in sample.clips.values())
        draft.more_pieces += max(len(sample.pieces) - 1, 0)
    draft.index = "".join(lines)
    draft.types = list(types)
    return draft


def warnings_of(sample: Sample) -> list[Problem]:
    """List what a receipt should say about the members of a sample that is written."""
    return [
        warning
        for name, member in sample.members.items()
        for warning in for_datasets(sample.key, name, member)
    ]


def _index_line(sample: Sample, offset: int, size: int, frames: Sequence[str]) -> str:
    """Return a format string for an `IndexRow`. `offset` and `size` are the places of its arguments."""
    rest: dict[str, object] = {
        "source": {
            name: {"samples": clip.samples, "rate": clip.rate, "channels": clip.channels}
            | (sample.levels or {}).get(name, {})
            for name, clip in sample.clips.items()
        }
    }
    if sample.cut_from:
        rest["piece"] = sample.cut_from
    source_key = sample.cut_from["key"] if sample.cut_from else sample.key
    if sample.row not in (None, source_key):
        rest["row"] = sample.row
    if not sample.levels:  # which hold the hash of the decoded sound
        rest["xxh3"] = stored_hash({name: member.data for name, member in sample.members.items()})
    start = _literal('{"key": ' + json.dumps(sample.key))
    place = f'"offset": {{{offset}}}, "size": {{{size}}}'
    end = _literal(json.dumps(rest).removeprefix("{"))
    return f'{start}, {place}, "frames": ' + "{{" + ", ".join(frames) + "}}, " + f"{end}\n"


def _literal(text: str) -> str:
    """Keep `str.format` from reading anything into the text."""
    return text.replace("{", "{{").replace("}", "}}")


def _array_type(array: np.ndarray) -> str:
    return _name_of(array.dtype) + "[]" * array.ndim


@cache
def _name_of(dtype: np.dtype) -> str:
    """numpy works the name out anew each time, which takes as long as drafting a member."""
    return dtype.name
