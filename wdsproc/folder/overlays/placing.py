"""Deciding which sample each row of a table is about, for `folder/overlays/laying.py`.

A row's name is a sample's key, its id, or its shard's name, a slash and its key. Where that fits several
samples, the row's `folder`, `__url__` or `split` must tell which, unless they all have the same sound.
"""

import posixpath
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NoReturn

import msgspec

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.side_tables.late_rows import (
    Columns,
    TableFile,
    encode_values,
    find_name_columns,
    parse_name,
    read_records,
    sort_columns,
)
from wdsproc.corpus.side_tables.matching import may_be_one_split
from wdsproc.corpus.side_tables.merging import is_blank
from wdsproc.corpus.splits import split_of_cell
from wdsproc.corpus.tables.records import Record
from wdsproc.corpus.utterances import without_extension
from wdsproc.folder.overlays.placed_rows import PlacedRow, ShardRows
from wdsproc.folder.overlays.sample_names import CACHE_KIB, Match, NamedShard, SampleNames, prefer_keys
from wdsproc.storage.disk_map import DiskMap

_ROWS_PER_BATCH = 2000
# Keys that restart in each shard have very many matches. A short first batch is refused before those pile up.
_ROWS_IN_FIRST_BATCH = 100
_MAX_NAMED = 3
_KEY_COLUMNS = ("__key__", "key")  # A column of such a name is believed, whatever the others say.


class Placer:
    """Gives the rows of one table after another to their samples, and keeps them on disk by shard.

    Attributes:
        row_count: The number of rows in all tables so far.
    """

    def __init__(self, names: SampleNames) -> None:
        self.row_count = 0
        self._names = names
        self._shards = names.shards
        self._folder_urls = dict.fromkeys(shard.folder_url for shard in names.shards)
        self._tables: list[str] = []
        self._entries: list[int] = []
        self._rows_by_shard = DiskMap(cache_kib=CACHE_KIB)
        self._notes: dict[str, None] = {}  # A dict keeps each note once, and in order.
        self._unfit_count = 0
        self._unfit_examples: list[str] = []

    def place_table(self, table: TableFile) -> None:
        """Place a table's rows. Raise UsageError if one is in doubt, or if none fits a sample."""
        self._tables.append(table.shown)
        self._entries.append(table.entry)
        records = read_records(table, self._find_encoding(), self._is_name)
        batch = list(islice(records, _ROWS_IN_FIRST_BATCH))
        if not batch:
            self._notes[f"{table.shown} has no rows"] = None
            return
        first_record = batch[0]
        name_column = self._choose_name_column(batch)
        first_columns = sort_columns(tuple(first_record.values), name_column)

        fit_count = 0
        has_fields = False
        while batch:
            self.row_count += len(batch)
            all_columns = [sort_columns(tuple(record.values), name_column) for record in batch]
            has_fields = has_fields or any(columns.fields for columns in all_columns)
            fit_count += self._place_batch(batch, all_columns)
            batch = list(islice(records, _ROWS_PER_BATCH))
        if not fit_count:
            self._refuse_table(first_record, first_columns)
        if not has_fields:
            raise UsageError(f"{table.shown} only names samples: add a column such as text")

    def make_corrections(self) -> Iterator[tuple[NamedShard, bytes]]:
        """Yield each shard that has rows, with its corrections. Raise UsageError if the rows disagree."""
        for number, shard in enumerate(self._shards):
            batches = self._rows_by_shard.get(str(number))
            rows = list(chain.from_iterable(map(_decode_rows, batches)))
            if rows:
                shard_rows = ShardRows(shard, self._tables, self._entries)
                yield shard, shard_rows.make_corrections(rows)
                self._notes.update(shard_rows.notes)

    def list_notes(self) -> list[str]:
        notes = list(self._notes)
        if self._unfit_count:
            notes.append(
                f"no sample fits {self._unfit_count:,} of the {count(self.row_count, 'row')} of --metadata, "
                f"such as {', '.join(self._unfit_examples)}"
            )
        return notes

    # Reading a table

    def _find_encoding(self) -> str | None:
        """Return the `--encoding` with which the first folder was made, for a table that is not UTF-8."""
        if self._shards and self._shards[0].folder_state.recipe.fields:
            return self._shards[0].folder_state.recipe.fields.encoding
        return None

    def _is_name(self, cell: str) -> bool:
        """Tell a name from the rest of a text after a line break. Ids such as `Ep. 1` can have spaces."""
        if " " not in cell:
            return bool(cell)
        self._names.add_likely_ids()
        start = cell.partition(" ")[0] + " "
        return any(self._names.has_name_beginning(name) for name, _ in self._list_readings(start))

    def _choose_name_column(self, records: Sequence[Record]) -> str | None:
        """Return the column that names samples. Of several, a `key` or an `id` may mean something else."""
        columns = find_name_columns(tuple(dict.fromkeys(chain.from_iterable(row.values for row in records))))
        if len(columns) < 2:
            return next(iter(columns), None)

        def count_fits(column: str) -> int:
            names = [parse_name(record.values.get(column)) for record in records]
            return len(self._find_matches(names))

        if not count_fits(columns[0]):
            self._names.add_all_ids()
        fitting = [column for column in columns if count_fits(column)]
        if not fitting:
            return columns[0]
        if fitting[0].strip().lower() not in _KEY_COLUMNS:
            for other in fitting[1:]:
                self._require_same_samples(records, fitting[0], other)
        return fitting[0]

    def _require_same_samples(self, records: Sequence[Record], column: str, other_column: str) -> None:
        """Refuse two columns that name different samples, as an `id` that only counts the rows can."""
        for record in records:
            names = [parse_name(record.values.get(each)) for each in (column, other_column)]
            matches_by_name = self._find_matches(names)
            places = [{match[:2] for match in matches_by_name.get(name, [])} for name in names]
            if all(places) and places[0].isdisjoint(places[1]):
                raise UsageError(
                    f"{self._locate(record)} names one sample in {column} and another in {other_column}: "
                    "rename the column that names the row's sample to `key`"
                )

    # Finding the samples of a row

    def _place_batch(self, records: Sequence[Record], all_columns: Sequence[Columns]) -> int:
        """Store the rows under their samples' shards, and return how many of them fit a sample."""
        names = list(map(self._read_name, records, all_columns))
        if not all(columns.holds_keys for columns in all_columns):
            self._names.add_likely_ids()
        matches_by_name = self._find_matches(names)
        if len(matches_by_name) < len(set(names)) and self._names.add_all_ids():
            matches_by_name = self._find_matches(names)

        table_number = len(self._tables) - 1
        rows_by_shard: dict[int, list[PlacedRow]] = {}
        fit_count = 0
        for record, columns, name in zip(records, all_columns, names, strict=True):
            matches = matches_by_name.get(name, [])
            if len(matches) > 1 or columns.folder or columns.url or columns.split:
                matches = self._narrow(matches, record, columns)
            if not matches:
                self._count_unfit(name, record)
                continue
            fit_count += 1
            cells = record.values
            values = {field: cells[column] for column, field in columns.fields if not is_blank(cells[column])}
            if not values:
                continue
            encoded = encode_values(values)
            for shard, position, _, _ in matches:
                row = PlacedRow(position, table_number, record.line, encoded, columns.times is not None)
                rows_by_shard.setdefault(shard, []).append(row)
        for shard, rows in rows_by_shard.items():
            self._rows_by_shard.add(str(shard), _encode_rows(rows))
        return fit_count

    def _read_name(self, record: Record, columns: Columns) -> str:
        """Return a row's name, as `SHARD/KEY` if the row says which tar the sample is in."""
        name = parse_name(record.values.get(columns.name or ""))
        if not name:
            raise UsageError(f"{self._locate(record)} names no sample: give it a {columns.name or 'key'}")
        if columns.url:
            shard_name = self._find_shard_name(parse_name(record.values[columns.url]))
            if shard_name:
                return f"{shard_name}/{name}"
        return name

    def _find_shard_name(self, url: str) -> str | None:
        """Return the name of the shard whose tar has exactly this address, if there is one."""
        for folder_url in self._folder_urls:
            name = url.removeprefix(f"{folder_url}/").removesuffix(".tar")
            if url.startswith(f"{folder_url}/") and name in self._names.numbers_by_name:
                return name
        return None

    def _find_matches(self, names: Sequence[str]) -> dict[str, list[Match]]:
        """Return the samples that each name fits. A name that fits none is tried as that of an audio file."""
        matches_by_name = self._find_exact_matches(names)
        if len(matches_by_name) < len(names):
            plain_names = {}
            for name in set(names).difference(matches_by_name):
                plain_names[name] = without_extension(name.strip().replace("\\", "/").removeprefix("./"))
            plain_matches = self._find_exact_matches(list(plain_names.values()))
            for name, plain_name in plain_names.items():
                if plain_name in plain_matches:
                    matches_by_name[name] = plain_matches[plain_name]
        return matches_by_name

    def _find_exact_matches(self, names: Sequence[str]) -> dict[str, list[Match]]:
        """Return the samples that each name fits, as it stands or as `SHARD/KEY`."""
        matches_by_name = self._names.find(names)
        readings = []
        for name in dict.fromkeys(names):
            if "/" in name:
                readings += [(name, key, shard) for key, shard in self._list_readings(name) if shard]
        # Keys that restart in each shard have a match in every shard, so each is looked for in its own.
        for name, key, shard_name in readings:
            matches = self._names.find_in_shard(key, shard_name)
            if matches:
                matches_by_name[name] = matches_by_name.get(name, []) + matches
        return matches_by_name

    def _list_readings(self, name: str) -> Iterator[tuple[str, str | None]]:
        """Yield the name with None, and then each key that it may hold with the shard's name before that."""
        yield name, None
        slash = name.find("/")
        while slash >= 0:
            if name[:slash] in self._names.numbers_by_name:
                yield name[slash + 1 :], name[:slash]
            slash = name.find("/", slash + 1)

    def _narrow(self, matches: list[Match], record: Record, columns: Columns) -> list[Match]:
        """Keep the matches that the row's other columns allow. Raise UsageError unless they are one sound."""
        folder = parse_name(record.values.get(columns.folder or ""))
        if folder:
            matches = [match for match in matches if _ends_in(self._shards[match[0]].folder_url, folder)]
        url = parse_name(record.values.get(columns.url or ""))
        if url:
            matches = [match for match in matches if _ends_in(self._locate_tar(match), url)]
        if columns.split and matches:
            matches = self._keep_split(matches, record, record.values[columns.split])
        if len(matches) < 2:
            return matches
        if columns.holds_keys:
            matches = prefer_keys(matches)

        match_by_sound = {self._identify_sound(match): match for match in matches}
        if len(match_by_sound) > 1:
            first, second, *_ = match_by_sound.values()
            self._refuse_two_sounds(record, first, second)
        return matches

    def _keep_split(self, matches: list[Match], record: Record, cell: Any) -> list[Match]:
        """Keep the matches in the row's split. Raise UsageError if the row would move its sample."""
        if is_blank(cell):
            return matches
        split = str(cell).strip()
        in_split = [match for match in matches if self._shards[match[0]].split.lower() == split.lower()]
        if in_split:
            return in_split
        if split_of_cell(split) is None:
            self._notes["the column split of --metadata is left out, as a table cannot move samples"] = None
            return matches
        in_split = [match for match in matches if may_be_one_split(split, self._shards[match[0]].split)]
        if not in_split:
            raise UsageError(
                f"{self._locate(record)} says {split}, but {self._describe(matches[0])} is in "
                f"{self._shards[matches[0][0]].split}, and a table cannot move samples. If the row is about "
                "that sample, rename or remove the column split; --holdout sets samples aside"
            )
        return in_split

    def _identify_sound(self, match: Match) -> object:
        """Return what is equal for two matches only if they have the same sound."""
        shard_number, position, _, sound = match
        shard = self._shards[shard_number]
        return sound or (shard.folder_state.receipt_summaries[shard.name].sha256, position)

    # Messages

    def _locate(self, record: Record) -> str:
        return f"{self._tables[-1]}, row {record.line}"

    def _locate_tar(self, match: Match) -> str:
        shard = self._shards[match[0]]
        return f"{shard.folder_url}/{shard.name}.tar"

    def _name_in_folder(self, match: Match) -> str:
        shard = self._shards[match[0]]
        return f"{shard.name}/{shard.read_key(match[1])}"

    def _describe(self, match: Match) -> str:
        return f"{self._name_in_folder(match)} of {self._shards[match[0]].folder_state.url}"

    def _count_unfit(self, name: str, record: Record) -> None:
        self._unfit_count += 1
        if len(self._unfit_examples) < _MAX_NAMED:
            self._unfit_examples.append(f"{name} ({self._locate(record)})")

    def _refuse_two_sounds(self, record: Record, first: Match, second: Match) -> NoReturn:
        shard = self._shards[first[0]]
        advice = f"name each sample as SHARD/KEY in a column `key`, as in {self._name_in_folder(first)}"
        if shard.folder != self._shards[second[0]].folder:
            advice = f"add a column `folder` with each row's folder, as in {shard.folder_url}"
        raise UsageError(
            f"{self._locate(record)} fits two different sounds, {self._describe(first)} and "
            f"{self._describe(second)}: {advice}"
        )

    def _refuse_table(self, record: Record, columns: Columns) -> NoReturn:
        message = f"no row of {self._tables[-1]} fits a sample: its first {columns.name} is "
        message += repr(self._read_name(record, columns))
        for column in (columns.folder, columns.url):
            if column:
                message += f", in the {column} {record.values[column]!r}"
        if self._shards:
            shard = self._shards[0]
            message += f", while {shard.folder_url} has keys such as {shard.read_key(0)!r}"
        raise UsageError(f"{message}. Name samples by their keys, or by the ids of an export")


@lru_cache(4096)
def _ends_in(url: str, cell: str) -> bool:
    """Tell whether a cell is this absolute address, or its last parts."""
    cell = cell.strip().rstrip("/")
    if "://" not in cell:
        cell = posixpath.normpath(cell)
    while cell.startswith("../"):
        cell = cell.removeprefix("../")
    return url == cell or url.endswith(f"/{cell}")


_encode_rows = msgspec.msgpack.Encoder().encode
_decode_rows = msgspec.msgpack.Decoder(list[PlacedRow]).decode
