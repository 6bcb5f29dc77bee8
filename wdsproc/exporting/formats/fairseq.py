"""Write HuBERT features or units as fairseq dumps them, with the ids that fairseq leaves to their order.

`--parts N` cuts each split into N file sets, named `SPLIT_K_N` with K from 0. fairseq calls K the rank. A
file set has `.ids`, and either `.km` for units or `.npy` and `.len` for features. File sets have nothing to
do with the export's own parts, of which one may reach into several file sets.
"""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from msgspec import Struct

from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.text import count
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import Format, PartResult, PartsBySplit, WrittenPart, join_pieces
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import TokenFolders, read_sample_id
from wdsproc.folder.stored_shards import FramesRow
from wdsproc.folder.streams import Stream

_NamedArrays = Iterable[tuple[str, np.ndarray]]
"""Each sample's id, with its units `[frames, 1]` or its features `[frames, width]`."""


class SampleCounts(Struct):
    """How many samples have the stream, from which each part can tell the file set of each of its samples.

    Attributes:
        before_part: For each part, the number of such samples that come before it in its split.
        by_split: The number of such samples in each split.
    """

    before_part: list[int]
    by_split: dict[str, int]


class FileSetShare(Struct):
    """What one part has written for one file set.

    Attributes:
        dictionary_size: For units, the highest one plus 1.
        frames: For features, the frames of all these samples together.
        width: For features, the number of values in a frame.
    """

    file_set: int
    samples: int = 0
    dictionary_size: int = 0
    frames: int = 0
    width: int = 0


class Fairseq(Format[list[FileSetShare]]):
    """The files of fairseq's HuBERT recipe, for one stream."""

    OPTIONS = ("parts",)
    FACTS = list[FileSetShare]
    SPLIT_FILES = r"([^/]+)_\d+_\d+\.(?:npy|len|km|ids)"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        if len(tokens.streams) > 1:
            names = ", ".join(stream.name for stream in tokens.streams)
            raise UsageError(f"fairseq's files hold one stream: choose one of {names} with --streams")
        (self._stream,) = tokens.streams
        self._file_sets = options.parts

    def describe_settings(self) -> object:
        return self._file_sets

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:
        self._counts = runner.settle(lambda: self._count_samples(parts), SampleCounts)

    def write(self, part: Part, files: PartFiles) -> PartResult[list[FileSetShare]]:
        stream = self._stream
        total = self._counts.by_split[part.split]
        # These are the samples at which a new file set begins, by fairseq's own formula.
        boundaries = [round(total / self._file_sets * number) for number in range(1, self._file_sets)]

        def find_file_set(numbered_sample: tuple[int, object]) -> int:
            return bisect_right(boundaries, numbered_sample[0])

        samples = (sample for _, sample in self.tokens.read_samples(part) if stream.field in sample.members)
        numbered_samples = enumerate(samples, self._counts.before_part[part.number])
        shares = []
        for file_set, run in groupby(numbered_samples, find_file_set):
            arrays = ((read_sample_id(sample), stream.by_frame(sample)) for _, sample in run)
            if stream.is_codes:
                shares.append(_write_units(arrays, file_set, files, stream))
            else:
                shares.append(_write_features(arrays, file_set, files))
        return PartResult(samples=sum(share.samples for share in shares), facts=shares)

    def finish(self, splits: PartsBySplit[list[FileSetShare]], delivery: Delivery, files: PartFiles) -> None:
        dictionary_size = self._stream.codebook_size or 0
        for split, parts in splits.items():
            for file_set in range(self._file_sets):
                shares = _find_shares(parts, file_set)
                self._join_file_set(split, file_set, parts=shares, delivery=delivery, files=files)
                dictionary_size = max(dictionary_size, *(part.facts.dictionary_size for part in shares))
        if self._stream.is_codes:
            files.file("dict.km.txt").write_text("".join(f"{unit} 1\n" for unit in range(dictionary_size)))

    def _count_samples(self, parts: Sequence[Part]) -> SampleCounts:
        """Count the samples that have the stream, from the indexes alone."""
        in_part = [0] * len(parts)
        for part, _, rows in self.tokens.read_index_rows(parts, FramesRow):
            in_part[part.number] += sum(1 for row in rows if self._stream.field in row.frames)

        before_part = []
        by_split: Counter[str] = Counter()
        for part in parts:
            before_part.append(by_split[part.split])
            by_split[part.split] += in_part[part.number]

        for split, total in by_split.items():
            if 0 < total < self._file_sets:
                raise UsageError(
                    f"--parts {self._file_sets} is more than the {count(total, 'sample')} of {split}"
                )
            lacking = sum(part.samples for part in parts if part.split == split) - total
            if lacking:
                self.tokens.note(
                    f"{count(lacking, 'sample')} of {split} left out, having no {self._stream.name}"
                )
        return SampleCounts(before_part=before_part, by_split=dict(by_split))

    def _join_file_set(
        self,
        split: str,
        file_set: int,
        parts: list[WrittenPart[FileSetShare]],
        delivery: Delivery,
        files: PartFiles,
    ) -> None:
        """Write the files of one file set, from the pieces of the parts that reach into it."""
        stem = f"{split}_{file_set}_{self._file_sets}"
        text_suffixes = ("ids", "km") if self._stream.is_codes else ("ids", "len")
        for suffix in text_suffixes:
            label = f"{file_set}.{suffix}"
            join_pieces(f"{stem}.{suffix}", label=label, parts=parts, delivery=delivery, files=files)
        if self._stream.is_codes:
            return

        widths = sorted({part.facts.width for part in parts})
        if len(widths) > 1:
            raise DataError("bad_npy", f"the features of {split} have the widths {widths}")
        frames = sum(part.facts.frames for part in parts)
        header = {"descr": "<f4", "fortran_order": False, "shape": (frames, widths[0])}
        with files.file(f"{stem}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(delivery.read_pieces(f"{file_set}.npy", [part.number for part in parts]))


def _find_shares(
    parts: Sequence[WrittenPart[list[FileSetShare]]], file_set: int
) -> list[WrittenPart[FileSetShare]]:
    """Return the parts that reach into this file set, each with just its share of that set."""
    shares = []
    for part in parts:
        for share in part.facts:
            if share.file_set == file_set:
                shares.append(WrittenPart(number=part.number, samples=share.samples, facts=share))
    return shares


def _write_units(arrays: _NamedArrays, file_set: int, files: PartFiles, stream: Stream) -> FileSetShare:
    """Write a part's pieces of `.ids` and `.km`, each with a line for every sample."""
    share = FileSetShare(file_set)
    with (
        files.piece(f"{file_set}.ids").open("w", encoding="utf-8") as ids_file,
        files.piece(f"{file_set}.km").open("w") as units_file,
    ):
        for sample_id, codes in arrays:
            if codes.shape[1] != 1:
                raise UsageError(
                    f"a .km file has one unit a frame, but the {stream.name} of {sample_id} has "
                    f"{codes.shape[1]} codebooks: use --format npy or parquet"
                )
            ids_file.write(_format_id_line(sample_id))
            units_file.write(" ".join(map(str, codes[:, 0].tolist())) + "\n")
            share.samples += 1
            share.dictionary_size = max(share.dictionary_size, int(codes.max(initial=0)) + 1)
    return share


def _write_features(arrays: _NamedArrays, file_set: int, files: PartFiles) -> FileSetShare:
    """Write a part's pieces of `.ids`, of `.len`, and of the float32 values of `.npy` without a header."""
    share = FileSetShare(file_set)
    with (
        files.piece(f"{file_set}.ids").open("w", encoding="utf-8") as ids_file,
        files.piece(f"{file_set}.npy").open("wb") as values_file,
        files.piece(f"{file_set}.len").open("w") as lengths_file,
    ):
        for sample_id, features in arrays:
            if not share.width:
                share.width = features.shape[1]
            values = np.ascontiguousarray(features, "<f4")
            if features.shape[1] != share.width or not np.array_equal(values, features, equal_nan=True):
                actual = f"{features.dtype} {list(features.shape)}"
                raise DataError(
                    "bad_npy", f"{sample_id} is {actual}, which float32 [frames, {share.width}] cannot hold"
                )
            ids_file.write(_format_id_line(sample_id))
            values_file.write(values.tobytes())
            lengths_file.write(f"{len(values)}\n")
            share.samples += 1
            share.frames += len(values)
    return share


def _format_id_line(sample_id: str) -> str:
    """Return a line of `.ids`. An id that could not be read back from a plain line becomes a JSON string."""
    is_plain = sample_id.isprintable() and sample_id == sample_id.strip() and not sample_id.startswith('"')
    if sample_id and is_plain:
        return sample_id + "\n"
    return json.dumps(sample_id) + "\n"
