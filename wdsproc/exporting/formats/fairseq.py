"""HuBERT features or units as fairseq dumps them, and the ids that fairseq leaves to their order."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.text import count
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, Format, PartResult, join_pieces
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import Part, TokenFolder, identity
from wdsproc.folder.stored import FramesRow
from wdsproc.folder.streams import Stream

_Clips = Iterable[tuple[str, np.ndarray]]


class Fairseq(Format):
    """What `--parts` counts is a rank here, as in fairseq's names."""

    OPTIONS = ("parts",)
    SPLIT_FILES = r"([^/]+)_\d+_\d+\.(?:npy|len|km|ids)"

    def __init__(self, tokens: TokenFolder, layout: FormatOptions) -> None:
        super().__init__(tokens, layout)
        if len(tokens.streams) > 1:
            names = ", ".join(stream.name for stream in tokens.streams)
            raise UsageError(f"fairseq's files hold one stream: choose one of {names} with --streams")
        (self.stream,) = tokens.streams

    def settle(self, parts: Sequence[Part], looks: Iterator[Any]) -> tuple[list[int], dict[str, int]]:
        """How many of its split's clips come before each part, and how many each split has."""
        clips, firsts = [0] * len(parts), []
        for part, _, rows in self.tokens.index_rows(parts, FramesRow):
            clips[part.number] += sum(self.stream.field in row.frames for row in rows)
        totals: Counter[str] = Counter()
        for part in parts:
            firsts.append(totals[part.split])
            totals[part.split] += clips[part.number]
        for split, total in totals.items():
            if self.layout.parts > total > 0:
                raise UsageError(
                    f"--parts {self.layout.parts} is more than the {count(total, 'sample')} of {split}"
                )
            if lacking := sum(part.samples for part in parts if part.split == split) - total:
                self.tokens.note(
                    f"{count(lacking, 'sample')} of {split} left out, having no {self.stream.name}"
                )
        return firsts, totals

    def write(self, part: Part, files: PartFiles) -> PartResult:
        """Its facts are, for each rank that it has clips of, the units or the shape of the features."""
        stream, ranks, (firsts, totals) = self.stream, self.layout.parts, self.settled
        # fairseq's own formula.
        ends = [round(totals[part.split] / ranks * rank) for rank in range(1, ranks)]
        samples = (sample for _, sample in self.tokens.samples(part) if stream.field in sample.members)
        numbered, facts, written = enumerate(samples, firsts[part.number]), {}, list[str]()
        for rank, some in groupby(numbered, lambda each: bisect_right(ends, each[0])):
            clips = ((identity(sample), stream.by_frame(sample)) for _, sample in some)
            listed = _listing(clips, files.piece(f"{rank}.ids"), written)
            if stream.is_codes:
                facts[str(rank)] = [_write_units(listed, files.piece(f"{rank}.km"), stream)]
            else:
                facts[str(rank)] = _write_features(
                    listed, files.piece(f"{rank}.npy"), files.piece(f"{rank}.len")
                )
        return PartResult(len(written), {}, facts)

    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        units = self.stream.codebook_size or 0
        for split, made in splits.items():
            for rank in map(str, range(self.layout.parts)):
                stem, own = (
                    f"{split}_{rank}_{self.layout.parts}",
                    [pair for pair in made if rank in pair[1].facts],
                )
                facts = [each.facts[rank] for _, each in own]
                for suffix in ("ids", "km" if self.stream.is_codes else "len"):
                    join_pieces(f"{stem}.{suffix}", f"{rank}.{suffix}", own, delivery, files)
                if self.stream.is_codes:
                    units = max(units, *(most for (most,) in facts))
                    continue
                if len(widths := {width for _, width in facts}) > 1:
                    raise DataError("bad_npy", f"the features of {split} have the widths {sorted(widths)}")
                with files.file(f"{stem}.npy").open("wb") as file:
                    _write_header(file, sum(frames for frames, _ in facts), *widths)
                    file.writelines(delivery.pieces(f"{rank}.npy", (part.number for part, _ in own)))
        if self.stream.is_codes:
            files.file("dict.km.txt").write_text("".join(f"{unit} 1\n" for unit in range(units)))
        return {}


def _listing(clips: _Clips, path: Path, names: list[str]) -> _Clips:
    with path.open("w", encoding="utf-8") as ids:
        for name, array in clips:
            plain = name.isprintable() and name == name.strip() and not name.startswith('"') and name
            ids.write((name if plain else json.dumps(name)) + "\n")
            names.append(name)
            yield name, array


def _write_units(clips: _Clips, path: Path, stream: Stream) -> int:
    """Returns how many units a dictionary needs for them."""
    units = 0
    with path.open("w") as labels:
        for name, codes in clips:
            if codes.shape[1] != 1:
                raise UsageError(
                    f"a .km file has one unit a frame, but the {stream.name} of {name} has "
                    f"{codes.shape[1]} codebooks: use --format npy or parquet"
                )
            labels.write(" ".join(map(str, codes[:, 0].tolist())) + "\n")
            units = max(units, int(codes.max(initial=0)) + 1)
    return units


def _write_features(clips: _Clips, values_path: Path, lengths_path: Path) -> list[int]:
    frames = width = 0
    with values_path.open("wb") as stacked, lengths_path.open("w") as lengths:
        for name, features in clips:
            width, values = width or features.shape[1], np.ascontiguousarray(features, "<f4")
            if features.shape[1] != width or not np.array_equal(values, features, equal_nan=True):
                found = f"{features.dtype} {list(features.shape)}"
                raise DataError("bad_npy", f"{name} is {found}, which float32 [frames, {width}] cannot hold")
            stacked.write(values.tobytes())
            lengths.write(f"{len(values)}\n")
            frames += len(values)
    return [frames, width]


def _write_header(file: BinaryIO, frames: int, width: int) -> None:
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": (frames, width)}
    )
