"""A window's samples as they will be written, with holes where their tokens go.

A loader worker makes the draft, which spares the rank the work for each sample. The rank only encodes the
window, fills the holes and writes the result. In the tar, a sample's members lie in this order:

    the arrays that it has already (such as `clip.npy`) | a hole for each codec and clip | its other members

A clip that has kept its tokens from an earlier run needs no hole, so those tokens lie in the hole's place.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from wdsproc.core.problems import Problem
from wdsproc.folder.card import find_datasets_warnings
from wdsproc.folder.contents import hash_stored_sound
from wdsproc.folder.field_types import find_member_type
from wdsproc.folder.streams import token_field
from wdsproc.samples.arrays import PackedTokens
from wdsproc.samples.events import Sample
from wdsproc.tar.writer import CHUNKS_PER_ARRAY, Chunk, join_if_small, make_array_chunks, make_member_chunks


@dataclass
class Draft:
    """Consecutive samples as a part of their tar and of its index, with holes where the tokens go.

    Attributes:
        holes: A list for each codec. For each clip that is to be encoded, it has the name of the token member
            and the position in `chunks` of the first of the empty chunks that are kept for that member.
        chunks: The tar's bytes.
        last_chunks: For each sample, the position in `chunks` of its last chunk.
        index_format: The lines of the index as a format string. Its arguments are all samples' offsets,
            then all their sizes, and then each codec's number of frames for each hole.
        field_types: Each field with its type, or with the number of the codec whose tokens it holds.
        remarks: The samples' remarks about text, which the receipt counts.
        seconds: The length of all the samples' sound.
        extra_pieces: The number of pieces beyond the first of each recording that is stored whole.
        kept_samples: The number of samples that have kept all their tokens from an earlier run.
    """

    holes: list[list[tuple[str, int]]]
    chunks: list[Chunk] = field(default_factory=list)
    last_chunks: list[int] = field(default_factory=list)
    index_format: str = ""
    field_types: list[tuple[str, str | int]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    seconds: float = 0.0
    extra_pieces: int = 0
    kept_samples: int = 0

    def __len__(self) -> int:
        return len(self.last_chunks)

    def fill(self, tokens: Sequence[PackedTokens]) -> None:
        """Put each codec's tokens into its holes."""
        for holes, codec_tokens in zip(self.holes, tokens, strict=True):
            for (member_name, start), array in zip(holes, codec_tokens.split_by_clip(), strict=True):
                self.chunks[start : start + CHUNKS_PER_ARRAY] = make_array_chunks(member_name, array)

    def format_index_lines(self, tokens: Sequence[PackedTokens], offset: int) -> str:
        """Return the index's lines for the filled draft, if that is written at `offset` in the tar."""
        chunk_ends = np.cumsum(list(map(len, self.chunks)))
        sample_ends = chunk_ends[self.last_chunks]
        sizes = np.diff(sample_ends, prepend=0)
        offsets = offset + sample_ends - sizes
        frames = [count for codec_tokens in tokens for count in codec_tokens.frames]
        return self.index_format.format(*offsets.tolist(), *sizes.tolist(), *frames)

    def list_field_types(self, tokens: Sequence[PackedTokens]) -> list[tuple[str, str]]:
        """Pair each field with its type, in the order in which the pairs first occur."""
        pairs = []
        for name, type_or_codec in self.field_types:
            if isinstance(type_or_codec, str):
                pairs.append((name, type_or_codec))
            else:
                pairs.append((name, _name_array_type(tokens[type_or_codec].whole)))
        return pairs


def make_draft(samples: Sequence[Sample], streams: Sequence[str] = ()) -> Draft:
    """Lay out these samples, with a hole for each clip in each of the `streams`, which name the codecs."""
    sample_count = len(samples)
    clip_count = sum(len(sample.clips) - len(sample.kept_tokens) for sample in samples)
    draft = Draft(holes=[])
    if clip_count:
        draft.holes = [[] for _ in streams]
    first_frames_argument = 2 * sample_count  # The offsets and the sizes come before the frames.
    field_types: dict[tuple[str, str | int], None] = {}  # A dict serves as a set that keeps its order.
    index_lines = []
    for number, sample in enumerate(samples):
        frames_entries = [
            f"{_escape_braces(json.dumps(name))}: {count}" for name, count in sample.frames.items()
        ]

        array_chunks = []
        for name, array in sample.arrays.items():
            array_chunks += make_array_chunks(f"{sample.key}.{name}", array)
            field_types[name, _name_array_type(array)] = None
        draft.chunks += join_if_small(array_chunks)

        for codec_number, stream in enumerate(streams):
            for audio_field in sample.clips:
                name = token_field(audio_field, stream)
                if audio_field in sample.kept_tokens:
                    kept = sample.kept_tokens[audio_field][codec_number]
                    frames_entries.append(f"{_escape_braces(json.dumps(name))}: {kept.frames[0]}")
                    draft.chunks += make_array_chunks(f"{sample.key}.{name}", kept.whole)
                    field_types[name, _name_array_type(kept.whole)] = None
                    continue
                holes = draft.holes[codec_number]
                frames_argument = first_frames_argument + codec_number * clip_count + len(holes)
                frames_entries.append(f"{_escape_braces(json.dumps(name))}: {{{frames_argument}}}")
                holes.append((f"{sample.key}.{name}", len(draft.chunks)))
                draft.chunks += [b""] * CHUNKS_PER_ARRAY
                field_types[name, codec_number] = None

        member_chunks = []
        for name, member in sample.members.items():
            member_chunks += make_member_chunks(member.name, member.data)
            field_types[name, find_member_type(name, member.data)] = None
        draft.chunks += join_if_small(member_chunks)

        draft.last_chunks.append(len(draft.chunks) - 1)
        line = _make_line_format(
            sample, offset_argument=number, size_argument=sample_count + number, frames_entries=frames_entries
        )
        index_lines.append(line)
        draft.remarks += sample.remarks
        draft.seconds += sample.seconds
        draft.extra_pieces += max(len(sample.pieces) - 1, 0)
        if sample.kept_tokens and len(sample.kept_tokens) == len(sample.clips):
            draft.kept_samples += 1
    draft.index_format = "".join(index_lines)
    draft.field_types = list(field_types)
    return draft


def list_member_warnings(sample: Sample) -> list[Problem]:
    """List the warnings that a receipt should give about the members of a sample that is written."""
    warnings: list[Problem] = []
    for name, member in sample.members.items():
        warnings += find_datasets_warnings(sample.key, name, member)
    return warnings


def _make_line_format(
    sample: Sample, offset_argument: int, size_argument: int, frames_entries: Sequence[str]
) -> str:
    """Return the JSON of the sample's `IndexRow` as a format string, with its numbers left open.

    The two `_argument`s are positions among the arguments of `str.format`. Each of the `frames_entries` is
    a format string already, such as `"mimi.npy": {4}`.
    """
    levels = sample.levels or {}
    recordings = {}
    for name, clip in sample.clips.items():
        shape = {"samples": clip.samples, "rate": clip.rate, "channels": clip.channels}
        recordings[name] = shape | levels.get(name, {})

    known_fields: dict[str, object] = {"source": recordings}
    source_key = sample.key
    if sample.cut_from:
        known_fields["piece"] = sample.cut_from
        source_key = sample.cut_from["key"]
    if sample.row not in (None, source_key):
        known_fields["row"] = sample.row
    if not levels:  # Levels include the hash of the decoded sound, so no other hash is needed beside them.
        known_fields["xxh3"] = hash_stored_sound(
            {name: member.data for name, member in sample.members.items()}
        )

    start = _escape_braces('{"key": ' + json.dumps(sample.key))
    place = f'"offset": {{{offset_argument}}}, "size": {{{size_argument}}}'
    frames = '"frames": {{' + ", ".join(frames_entries) + "}}"
    end = _escape_braces(json.dumps(known_fields).removeprefix("{"))
    return f"{start}, {place}, {frames}, {end}\n"


def _escape_braces(text: str) -> str:
    """Keep `str.format` from reading anything into the text."""
    return text.replace("{", "{{").replace("}", "}}")


def _name_array_type(array: np.ndarray) -> str:
    return _name_dtype(array.dtype) + "[]" * array.ndim


@cache
def _name_dtype(dtype: np.dtype) -> str:
    """Return `dtype.name`, which numpy works out anew each time. That takes as long as drafting a member."""
    return dtype.name
