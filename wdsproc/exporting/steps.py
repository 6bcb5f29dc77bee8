"""The steps of an export, from choosing its samples to putting its files in place.

    every rank    choose the samples > mix and divide them > prepare the format > write the parts
    the leader    finish the files > deliver them

What each task returns and writes is stored, so a rerun does only the rest.
"""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.exporting.choosing import Chooser
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.dividing import Division, digest_choice, divide
from wdsproc.exporting.formats.base import LEFT_OUT_FILE, Format, PartResult, PartsBySplit, WrittenPart
from wdsproc.exporting.mixing import FolderShare
from wdsproc.exporting.parts import Part
from wdsproc.exporting.record import ExportRecord
from wdsproc.exporting.replacing import NewExport
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.team import Team
from wdsproc.sequences.rows import describe_left_out


@dataclass(frozen=True)
class ExportTotals:
    """What a finished export holds.

    Attributes:
        samples_by_split: The number of samples that were written to each split.
        left_out: The number of samples that the format could not use, by reason.
        filtered: The number of samples that did not meet `--where`.
        mix: What each folder gives to `--mix`.
        format_totals: What the format's `finish` has returned.
    """

    samples_by_split: dict[str, int]
    left_out: dict[str, int]
    filtered: int
    mix: list[FolderShare]
    format_totals: Struct | None


class Steps:
    """Takes one export through its steps. Every rank calls `write_parts`, and then the leader `finish`."""

    def __init__(
        self,
        export_format: Format[Any],
        chooser: Chooser,
        delivery: Delivery,
        team: Team,
        workers: int | None,
        progress: Progress,
    ) -> None:
        self._format = export_format
        self._tokens = export_format.tokens
        self._chooser = chooser
        self._delivery = delivery
        passes = 1
        if chooser.bundles:
            passes += 1
        if export_format.grouping:
            passes += 1
        if export_format.LOOKS:
            passes += 1
        self._runner = TaskRunner(
            tokens=self._tokens,
            delivery=delivery,
            team=team,
            workers=workers,
            progress=progress,
            passes=passes,
        )

    def write_parts(self) -> Division:
        """Do the steps that all ranks share, and return how the samples were divided."""
        self._chooser.run(self._runner)
        division = self._runner.settle(self._divide, Division)
        self._format.prepare(division.parts, self._runner)
        self._write(division.parts)
        return division

    def finish(self, division: Division) -> ExportTotals:
        """Write the files that need all parts, and put the export in its folder."""
        parts = division.parts
        result_type = PartResult[self._format.FACTS]  # type: ignore[name-defined]
        results = list(self._runner.read_results("write", len(parts), result_type))
        left_out = dict(sum((Counter(result.left_out) for result in results), Counter()))
        splits = _group_by_split(parts, results)
        if not splits:
            raise UsageError(f"no sample is left to export: {describe_left_out(left_out)}")
        self._chooser.require_both_sides(list(splits))

        with self._delivery.task("finish", 0) as (files, finish_record):
            if left_out:
                self._list_left_out(results, files)
                self._tokens.note(f"left out, and named in {LEFT_OUT_FILE}: {describe_left_out(left_out)}")
            format_totals = self._format.finish(splits, self._delivery, files)
        self._deliver(parts, finish_record.files)

        return ExportTotals(
            samples_by_split={split: sum(part.samples for part in splits[split]) for split in splits},
            left_out=left_out,
            filtered=division.filtered,
            mix=division.mix,
            format_totals=format_totals,
        )

    def _divide(self) -> Division:
        choices, filtered = self._chooser.collect(self._runner)
        return divide(self._format, choices, filtered, self._chooser.settings)

    def _write(self, parts: list[Part]) -> None:
        """Run a task for each part, and one more for the files that depend on no sample."""

        def write(number: int, files: PartFiles) -> PartResult[Any] | None:
            if number < len(parts):
                return self._format.write(parts[number], files)
            self._format.write_once(files)
            return None

        sizes = [part.samples for part in parts]
        self._runner.run("write", [*sizes, 0], write)

    def _list_left_out(self, results: Sequence[PartResult[Any]], files: PartFiles) -> None:
        part_numbers = [number for number, result in enumerate(results) if result.left_out]
        with files.file(LEFT_OUT_FILE).open("wb") as file:
            file.writelines(self._delivery.read_pieces(LEFT_OUT_FILE, part_numbers))

    def _deliver(self, parts: list[Part], finish_hashes: dict[str, str]) -> None:
        file_hashes: dict[str, str] = {}
        for record in self._delivery.read_records("write", len(parts) + 1):
            file_hashes.update(record.files)
            for note in record.notes:  # Those of `write_once` have not been read yet.
                self._tokens.note(note)
        file_hashes.update(finish_hashes)

        new_export = NewExport(
            record=self._make_record(parts, file_hashes),
            has_all_splits=self._tokens.has_all_splits,
            find_leftovers=self._format.find_leftovers,
        )
        removed = self._delivery.deliver(new_export)
        if removed:
            self._tokens.note(f"removed {count(removed, 'file')} of an earlier export")

    def _make_record(self, parts: list[Part], file_hashes: dict[str, str]) -> ExportRecord:
        """Describe the finished export. It covers all its shards, whichever of their samples it has kept."""
        tokens = self._tokens
        splits = {part.split for part in parts}
        shard_folders = set()
        shard_hashes = set()
        for shard in tokens.shards:
            splits.add(tokens.split_of(shard))
            name = tokens.places[shard].name
            sha256 = tokens.receipt_of(shard).sha256
            if "/" in name:
                shard_folders.add(posixpath.dirname(name))
            elif sha256:
                shard_hashes.add(sha256)
        return ExportRecord(
            splits=sorted(splits),
            shard_folders=sorted(shard_folders),
            shard_hashes=sorted(shard_hashes),
            selection=digest_choice(self._format, self._chooser.settings),
            kind=ascii((type(self._format).__name__, [stream.name for stream in tokens.streams])),
            files=file_hashes,
        )


def _group_by_split(parts: Sequence[Part], results: Sequence[PartResult[Any]]) -> PartsBySplit[Any]:
    """Gather, for each split, the parts of which any sample was written."""
    splits: PartsBySplit[Any] = {}
    for part, result in zip(parts, results, strict=True):
        if result.samples:
            written = WrittenPart(number=part.number, samples=result.samples, facts=result.facts)
            splits.setdefault(part.split, []).append(written)
    return splits
