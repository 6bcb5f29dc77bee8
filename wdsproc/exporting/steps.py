"""The steps of an export: choose the samples, look at them, write the parts, and finish the files."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.dividing import Divider
from wdsproc.exporting.formats.base import LEFT_OUT_FILE, Format, PartResult
from wdsproc.exporting.record import ExportRecord
from wdsproc.exporting.replacing import NewExport
from wdsproc.exporting.tokens import Part
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.tasks import as_leader, run_tasks
from wdsproc.runtime.team import Team
from wdsproc.sequences.rows import describe_left_out


class Steps:
    """Every rank goes through all of them. What a task gives is stored, so a rerun does only the rest."""

    def __init__(
        self,
        form: Format,
        divider: Divider,
        delivery: Delivery,
        team: Team,
        workers: int | None,
        bar: Progress,
    ) -> None:
        self.form, self.divider, self.delivery = form, divider, delivery
        self.team, self.workers, self.bar = team, workers, bar
        self._passes = 1 + form.LOOKS + bool(divider.bundles)

    def __call__(self) -> Callable[[], dict[str, Any]]:
        """Does what all ranks share, and returns what is left for the leader."""
        form, divider, team = self.form, self.divider, self.team
        self._each("choose", list(map(len, divider.bundles)), lambda number, _: divider.look(number))
        listed, filtered = as_leader(
            team, lambda: divider.divide(self._results("choose", len(divider.bundles)))
        )
        parts = [Part(*each) for each in listed]
        sizes = [part.samples for part in parts]
        looked = sizes if form.LOOKS else []
        self._each("look", looked, lambda number, _: form.look(parts[number]))
        form.adopt(parts, as_leader(team, lambda: form.settle(parts, self._results("look", len(looked)))))

        def write(number: int, files: PartFiles) -> Any:
            return form.write(parts[number], files) if number < len(parts) else form.write_once(files)

        self._each("write", [*sizes, 0], write)
        return lambda: self._finish(parts) | {"filtered": filtered}

    def _each(self, stage: str, sizes: Sequence[int], do: Callable[[int, PartFiles], Any]) -> None:
        def task(number: int) -> None:
            with self.delivery.task(stage, number) as (files, record):
                record.update(result=do(number, files), notes=list(self.form.tokens.notes))

        if sizes:
            shards = [size / sum(sizes) * self.bar.total / self._passes for size in sizes]
            run_tasks(self.team, shards, lambda: self.delivery.done(stage), task, self.workers, self.bar)

    def _results(self, stage: str, tasks: int) -> Iterator[Any]:
        for record in self.delivery.records(stage, tasks):
            self.form.tokens.notes.update(dict.fromkeys(record["notes"]))
            yield record["result"]

    def _finish(self, parts: list[Part]) -> dict[str, Any]:
        delivery, made = self.delivery, [PartResult(*each) for each in self._results("write", len(parts))]
        left_out = dict(sum((Counter(each.left_out) for each in made), Counter()))
        by_split: dict[str, list[tuple[Part, PartResult]]] = {}
        for part, each in zip(parts, made, strict=True):
            if each.samples:
                by_split.setdefault(part.split, []).append((part, each))
        if not by_split:
            raise UsageError(f"no sample is left to export: {describe_left_out(left_out)}")
        self.divider.require_both_sides(list(by_split))
        with delivery.task("finish", 0) as (files, record):
            if left_out:
                with files.file(LEFT_OUT_FILE).open("wb") as file:
                    named = (part.number for part, each in zip(parts, made, strict=True) if each.left_out)
                    file.writelines(delivery.pieces(LEFT_OUT_FILE, named))
                self.form.tokens.note(
                    f"left out, and named in {LEFT_OUT_FILE}: {describe_left_out(left_out)}"
                )
            facts = self.form.finish(by_split, delivery, files)
        hashes: dict[str, str] = {}
        for task in chain(delivery.records("write", len(parts) + 1), [record]):
            hashes.update(task["files"])
        removed = delivery.deliver(self._new_export(parts, hashes))
        if removed:
            self.form.tokens.note(f"removed {count(removed, 'file')} of an earlier export")
        splits = {split: sum(each.samples for _, each in pairs) for split, pairs in by_split.items()}
        return {"samples": sum(splits.values()), "splits": splits, "left_out": left_out, **facts}

    def _new_export(self, parts: list[Part], hashes: dict[str, str]) -> NewExport:
        """Describe the finished export. It covers all its shards, whichever of their samples it has kept."""
        tokens = self.form.tokens
        splits = {tokens.split_of(name) for name in tokens.shards} | {part.split for part in parts}
        folders = {posixpath.dirname(name) for name in tokens.shards if "/" in name}
        shard_hashes = {
            tokens.folder_state.receipt_summaries[name].sha256 for name in tokens.shards if "/" not in name
        }
        record = ExportRecord(
            splits=sorted(splits),
            shard_folders=sorted(folders),
            shard_hashes=sorted(filter(None, shard_hashes)),
            selection=self.divider.digest(),
            kind=ascii((type(self.form).__name__, [stream.name for stream in tokens.streams])),
            files=hashes,
        )
        return NewExport(
            record, has_all_splits=tokens.has_all_splits, find_leftovers=self.form.find_leftovers
        )
