"""Tables that name recordings: `metadata.csv`, `metadata.jsonl`, NeMo's and both of fairseq's manifests."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus import tables
from wdsproc.corpus.files import file_type
from wdsproc.corpus.gathering import Locator, gathered
from wdsproc.corpus.layouts import manifest
from wdsproc.corpus.origin import Lasting, Origin
from wdsproc.corpus.recordings import RECORDINGS, Zips, field_for, recording_extension
from wdsproc.corpus.rows import Content, Row, bad_row, file_versions, read_file
from wdsproc.corpus.splits import split_in, split_of_manifest
from wdsproc.corpus.tables import Record, find_column
from wdsproc.corpus.utterances import AUDIO_COLUMNS, Utterance, from_nemo, is_nemo, without_extension
from wdsproc.samples import fields

_TABLES = ("csv", "tsv", "jsonl", "ndjson", "json", "txt")
_ONE_OF_SEVERAL = re.compile(r"(.+)_file_name|(.+_audio)", re.IGNORECASE)
_SLICE = re.compile(r"(.+):(\d{1,18}):(\d{1,18})")
_MANIFESTS = r".*manifest.*\.jsonl?(\.gz)?|(train|dev|valid|val|test|eval)([-_.].*)?\.jsonl?(\.gz)?"


def files(origin: Origin) -> list[str]:
    if not origin.files.whole_folder:
        return [path for path in origin.files.of_kinds() if _type_of(path) in _TABLES]
    if (found := origin.named(r"metadata\.(csv|tsv|jsonl)", "csv", "tsv", "jsonl")) or origin.as_release_1:
        return found
    named = origin.named(_MANIFESTS, "json", "jsonl", "gz") + list(origin.with_extension(("tsv",)))
    return [path for path in named if _is_manifest(os.path.join(origin.folder, path))]


def rows(origin: Origin) -> Iterator[Row]:
    return gathered(origin, _listed(origin, files(origin)))


def _listed(origin: Origin, paths: list[str]) -> Iterator[Row | Utterance]:
    own = (path for path in paths if posixpath.basename(path).lower().startswith("metadata."))
    for folder, number in Counter(map(posixpath.dirname, own)).items():
        if number > 1:
            place = os.path.join(origin.folder, folder)
            raise UsageError(f"{place} has {number} metadata files: give the one to use as the source")

    def split_of(path: str) -> str | None:
        """Any table may be named `test.csv`, but only a manifest's name says more."""
        plain = re.fullmatch(r"[A-Za-z]+\.\w+", posixpath.basename(path))
        return (
            split_of_manifest(path)
            if plain or _is_manifest(os.path.join(origin.folder, path))
            else split_in(path)
        )

    numbers, zips, only = count(), Zips(), split_of(paths[0])
    if (
        len(paths) == 1
        and not origin.as_release_1
        and not (only if origin.split is None else split_in(paths[0]))
    ):
        yield from _rows_by_folder(origin, paths[0], zips)
        return
    for split, path in origin.by_split(paths, split_of):
        found, base = _open(origin, os.path.join(origin.folder, path))
        table = _Table(origin, path, base, zips)
        yield from (table.row(record, next(numbers), split) for record in found)


def _rows_by_folder(origin: Origin, path: str, zips: Zips) -> Iterator[Row | Utterance]:
    """One table for all recordings, which may lie in splits."""
    reopen = partial(_open, origin, os.path.join(origin.folder, path))
    found, base = reopen()
    table = _Table(origin, path, base, zips)
    splits = origin.splits_of_table(path, list(filter(None, dict.fromkeys(map(table.folder, found)))))
    first = next(iter(splits.values()), origin.split or "")  # in which a row that names no file is rejected
    for number, record in enumerate(reopen()[0]):
        folder = table.folder(record) if splits else ""
        if not folder or folder in splits:
            yield table.row(record, number, splits.get(folder, first))


def _type_of(path: str) -> str:
    return file_type(path.removesuffix(".gz"))


def _is_manifest(path: str) -> bool:
    """NeMo's, or fairseq's with its transcripts."""
    if file_type(path) == "tsv":
        return os.path.isfile(f"{path[:-4]}.wrd")
    audio = tables.first_object(path).get("audio_filepath") if _type_of(path) in ("json", "jsonl") else None
    # A recording's own JSON can look like a manifest of one row.
    return (
        isinstance(audio, str) and without_extension(os.path.basename(audio)) != os.path.basename(path)[:-5]
    )


def _open(origin: Origin, path: str) -> tuple[Iterator[Record], str]:
    """The table's records, and the folder that its paths start from."""
    lines, base = partial(origin.lines, path), origin.root or os.path.dirname(path)
    top = tables.top_lines(lines())
    if not top:
        raise UsageError(f"{path} has no rows")
    if _type_of(path) in ("jsonl", "ndjson", "json"):
        keys = {key: None for record in tables.json_records(top) for key in record.values}
        if not keys and top[0][1].lstrip().startswith("["):
            raise UsageError(f"{path} is one JSON array: write one object a line, as `jq -c '.[]'` does")
        if not keys:
            raise UsageError(f"{path}, line {top[0][0]}: {next(tables.json_records(top)).fault}")
        if not _audio_columns(origin, keys) and keys.keys() & {"recording_id", "sources"}:
            raise UsageError(
                f"{path} is half of lhotse's manifests: join both with "
                "`lhotse cut simple -r RECORDINGS -s SUPERVISIONS cuts.jsonl.gz`, and pack that"
            )
        if not _audio_columns(origin, keys):
            raise _no_audio_column(origin, path, f"its keys are {', '.join(keys)}")
        if origin.drop_columns:  # any line may be the first to have a key
            origin.require_columns({k: None for r in tables.json_records(lines()) for k in r.values}, path)
        return tables.json_records(lines()), base
    if header := tables.find_header(top, lambda c: bool(_audio_columns(origin, c)), _type_of(path) == "csv"):
        audio, is_file = _audio_columns(origin, header.cells), partial(_is_file, base)
        read = partial(tables.table_records, header=header, path=path, audio=audio, is_file=is_file)
        first = next(read(lines()), None)
        origin.require_columns([*header.cells, *(first.values if first else ())], path)
        return read(lines()), base
    if not origin.audio_columns and (root := manifest.find_root(top)):
        base = origin.root or os.path.join(base, root[1])
        if not os.path.isdir(base or "."):
            raise UsageError(f"{path}, line {root[0]}: the root {base} is not a folder; give it with --root")
        entries, words = manifest.manifest_records(lines(), root), f"{os.path.splitext(path)[0]}.wrd"
        return manifest.with_words(entries, origin.lines(words), words) if os.path.isfile(
            words
        ) else entries, base
    raise _no_audio_column(origin, path, f"its first line is {top[0][1].strip()[:200]!r}")


def _is_file(base: str, cell: str) -> bool:
    return (
        file_type(cell) in RECORDINGS
        or bool(_SLICE.fullmatch(cell))
        or os.path.isfile(os.path.join(base, cell))
    )


@lru_cache(4096)
def _below(folder: str, base: str) -> str:
    return os.path.relpath(folder, base) + "/"


def _no_audio_column(origin: Origin, path: str, found: str) -> UsageError:
    wanted = " and ".join(origin.audio_columns) or "file_name, audio or path"
    return UsageError(
        f"{path} has no column named {wanted}: {found}. "
        "Add a header row, or name the column of audio files with --audio-columns"
    )


def _audio_columns(origin: Origin, columns: Collection[str]) -> list[str]:
    if origin.audio_columns:
        named = [column for name in origin.audio_columns if (column := find_column(columns, name))]
        return named if len(named) == len(origin.audio_columns) else []
    main = find_column(columns, *AUDIO_COLUMNS)
    return [main] if main else [column for column in columns if _ONE_OF_SEVERAL.fullmatch(column)]


@dataclass(frozen=True)
class _Entry:
    """A file, or with a `span` the offset and length of a zip's member."""

    path: str
    span: tuple[int, int] | None


@dataclass(frozen=True)
class _Table(Lasting):
    origin: Origin
    path: str
    base: str
    zips: Zips

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self.origin, os.path.join(self.origin.folder, self.path))

    def row(self, record: Record, number: int, split: str) -> Row | Utterance:
        values, place = record.values, f"{self.path}, line {record.line}"
        columns = _audio_columns(self.origin, values)
        if len(columns) > 1 and not self.origin.audio_columns:  # `tgt_audio` may hold units, not a file
            columns = [column for column in columns if not re.fullmatch(r"[\d ]+", str(values[column]))]
        entries = {
            column: entry
            for column in columns
            if (entry := self._entry(values[column], column == "audio_filepath"))
        }
        given_name = self._name(values, entries if len(columns) == 1 else {})
        name = given_name or str(number)
        if record.fault or not columns or len(entries) < len(columns):
            empty = next((column for column in columns if column not in entries), "audio column")
            return bad_row(name, place, split, record.fault or f"its {empty} names no file")
        cut = None
        kept = {k: v for k, v in values.items() if k not in columns and not self.origin.drops(k)}
        if len(columns) == 1 and is_nemo(kept, columns[0]) and not (entry := entries[columns[0]]).span:
            cut = from_nemo(kept, entry.path, name)
            if cut.is_piece or cut.fault:
                cut.metadata.setdefault("recording", self._name({}, entries))
                return replace(cut, name=_piece_name(cut, values), place=place, split=split)
        stems = {
            _stem(column) if len(columns) > 1 else "": entry
            for column, entry in entries.items()
            if not self.origin.drops(column)
        }
        try:
            versions = file_versions(entry.path for entry in stems.values())
        except DataError as error:
            return bad_row(name, place, split, error.detail)
        metadata = {key: _typed(key, value) for key, value in kept.items()}
        spans = [entry.span for entry in stems.values()]
        size = sum(span[1] if span else version[0] for span, version in zip(spans, versions, strict=True))
        version = ([values[column] for column in columns], versions, metadata)
        return Row(
            name,
            place,
            split,
            size,
            version,
            partial(self._load, stems, metadata),
            stated=cut.stated if cut else None,
            is_numbered=not given_name,
        )

    def folder(self, record: Record) -> str:
        """That of its first recording, from the table's own, with a slash at its end."""
        entries = (
            self._entry(record.values[column], column == "audio_filepath")
            for column in _audio_columns(self.origin, record.values)
        )
        return next(
            (
                _below(os.path.dirname(os.path.abspath(entry.path)), os.path.abspath(self.base))
                for entry in entries
                if entry
            ),
            "",
        )

    def _entry(self, cell: Any, nemo: bool) -> _Entry | None:
        cell = cell.get("path") if isinstance(cell, dict) else cell
        if not isinstance(cell, str) or not cell.strip():
            return None
        sliced = _SLICE.fullmatch(cell.strip())
        text = sliced[1] if sliced else cell.strip()
        path = os.path.join(self.base, text)
        if ("\\" in text or not text.isascii()) and not os.path.exists(path):
            # Windows separates folders with backslashes, and macOS stores accents as separate characters.
            spellings = (unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))
            paths = [os.path.join(self.base, spelling) for spelling in spellings]
            path = next(filter(os.path.exists, paths), paths[0])
        elif nemo and not os.path.exists(path):
            path = self._locator.find(text) or path
        self.origin.files.use(path)
        return _Entry(path, (int(sliced[2]), int(sliced[3])) if sliced else None)

    def _name(self, values: dict[str, Any], entries: dict[str, _Entry]) -> str | None:
        """A `file_name` names its sample, as in a folder without a table. Otherwise an id comes first."""
        given = values.get(find_column(values, "id") or "")
        identity = str(given).strip() if isinstance(given, (str, int)) else None
        entry = next(iter(entries.values()), None)
        if entry is None or entry.span or (identity and not find_column(entries, "file_name")):
            return identity
        below = os.path.relpath(entry.path, self.base or ".")
        stem = os.path.splitext(below)[0] if file_type(below) in RECORDINGS else below
        return posixpath.join(posixpath.dirname(self.path), stem)

    def _load(self, entries: dict[str, _Entry], metadata: dict[str, Any]) -> Content:
        members = {}
        for stem, entry in entries.items():
            if entry.span and file_type(entry.path) in fields.AUDIO:
                raise DataError("bad_row", f"it names a part of {entry.path}, and pack does not cut audio")
            name, data = (
                self.zips.read(entry.path, *entry.span) if entry.span else (entry.path, read_file(entry.path))
            )
            members[field_for(stem, recording_extension(name, data))] = data
        return Content(members, metadata)


def _piece_name(cut: Utterance, values: dict[str, Any]) -> str:
    """Its id, or else its recording's name with its start and end in milliseconds."""
    if find_column(values, "id"):
        return cut.name
    times = (f"{round(1000 * seconds):08d}" for seconds in (cut.start, cut.end) if seconds is not None)
    return "-".join([cut.name, *times, *(f"c{each}" for each in cut.channel or ())])


def _stem(column: str) -> str:
    match = _ONE_OF_SEVERAL.fullmatch(column)
    return match[1] if match and match[1] else column


def _typed(column: str, value: Any) -> Any:
    """Cells stay text, since `007` may be a name. Only fairseq's lengths are known to be numbers."""
    # Not `16.000`, which is sixteen thousand in much of the world.
    is_length = column.endswith("n_frames") and isinstance(value, str)
    return int(float(value)) if is_length and re.fullmatch(r"[0-9]{1,15}(\.0)?", value) else value
