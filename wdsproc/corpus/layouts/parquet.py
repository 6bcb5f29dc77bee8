"""Hugging Face parquet and Arrow files. Listing their rows reads only the ids, and no byte is read twice."""

import contextlib
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

from wdsproc.core.errors import DataError, TransferError, WdsprocError, first_line, require
from wdsproc.corpus.files import file_type
from wdsproc.corpus.layouts.cells import Cells
from wdsproc.corpus.origin import Lasting, Origin
from wdsproc.corpus.rows import Content, Row, bad_row, file_versions
from wdsproc.corpus.tables import find_column
from wdsproc.storage.spill import Spill

_BATCH_ROWS = 32
_BUFFER_BYTES = 8 << 20


def files(origin: Origin) -> list[str]:
    return list(origin.with_extension(("parquet",)))


def rows(origin: Origin) -> Iterator[Row]:
    chosen = origin.by_split(files(origin))
    return rows_of(origin, [(split, os.path.join(origin.folder, path)) for split, path in chosen])


def rows_of(origin: Origin, urls: Iterable[tuple[str, str]]) -> Iterator[Row]:
    """`urls` are pairs of a split and a path or an address. Rows are numbered within each split."""
    require("pyarrow.parquet", "datasets", "packing parquet files")
    numbers, footers = Counter[str](), Spill()
    for split, url in urls:
        origin.files.use(url)
        try:
            with _reading(url, "truncated"):
                table = _File(origin, url, footers)
                ids = table.ids()
        except DataError as error:  # the number of rows lost is unknown, so this is damage
            name = os.path.splitext(os.path.basename(url))[0]
            yield bad_row(name, url, split, error.detail, error.code)
            continue
        for group, (length, size) in enumerate(table.groups):
            for position in range(length):
                number, given = next(ids)
                is_numbered = given is None or given == ""
                yield Row(
                    name=str(numbers[split] if is_numbered else given),
                    place=f"{url}, row {number}",
                    split=split,
                    size=size // length,
                    version=(table.version, number),
                    load=partial(table.content, group, position, given),
                    is_numbered=is_numbered,
                )
                numbers[split] += 1


class _File(Lasting):
    """Rows are loaded in order, so it keeps its place in a row group and holds only a few of them."""

    def __init__(self, origin: Origin, url: str, footers: Spill) -> None:
        self.origin, self.url, self._footers = origin, url, footers
        self.is_arrow = file_type(url) == "arrow"
        self.version: Any = url if "://" in url else file_versions([url])  # an address names its commit
        with self._open() as file:
            if self.is_arrow:
                schema, self.groups = (
                    file.schema,
                    [(each.num_rows, each.nbytes) for each in file.to_batches()],
                )
            else:
                schema, footer = file.schema_arrow, file.metadata
                groups = map(footer.row_group, range(footer.num_row_groups))
                self.groups = [(group.num_rows, group.total_byte_size) for group in groups]
                footers.add(url, footer)
        origin.require_columns(schema.names, url)
        self.id_column, self.cells = find_column(schema.names, "id", "__key__"), Cells(origin, url, schema)
        self.columns = [name for name in schema.names if not origin.drops(name)]
        if self.cells.nested or self.cells.labelled:  # which release 1 wrote otherwise
            self.version = self.version, 2
        self._place, self._rows = (-1, 0), self._read(0)
        self._fault: DataError | None = None

    def ids(self) -> Iterator[tuple[int, Any]]:
        if self.id_column is None:
            return enumerate(repeat(None))
        with self._open() as file:
            column = (file if self.is_arrow else file.read([self.id_column])).column(self.id_column)
        return enumerate(value.as_py() for value in column)

    def content(self, group: int, position: int, given: Any) -> Content:
        row = self._row(group, position)
        return self.cells.content({name: row.get(name, given) for name in self.columns})

    def _row(self, group: int, position: int) -> dict[str, Any]:
        if self._place[0] != group or self._place[1] > position:
            self._place, self._rows, self._fault = (group, 0), self._read(group), None
        if self._fault:
            raise self._fault
        try:
            with _reading(self.url, "bad_row"):
                for _ in range(self._place[1], position + 1):
                    row = next(self._rows)
                (values,) = row.to_pylist()
        except DataError as error:
            self._fault = error
            raise
        self._place = (group, position + 1)
        if position + 1 == self.groups[group][0]:
            self._rows.close()
        return values

    def _read(self, group: int) -> Generator[Any, None, None]:
        columns = [name for name in self.columns if name != self.id_column]
        with self._open() as file:
            batches = (
                [file.to_batches()[group]]
                if self.is_arrow
                else file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
            )
            for batch in (batch.select(columns) for batch in batches):
                yield from (batch.slice(number, 1) for number in range(len(batch)))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet

        if self.is_arrow:
            with pyarrow.memory_map(self.url) as mapped:
                yield pyarrow.ipc.open_stream(mapped).read_all()
            return
        if "://" in self.url:  # a cache would read ahead, into what the next read fetches again
            filesystem, path = require("fsspec", "datasets", "reading from the Hub").url_to_fs(self.url)
            opened = filesystem.open(path, "rb", cache_type="none")
        else:
            opened = open(self.url, "rb")  # noqa: SIM115
        footer = next(iter(self._footers.get(self.url)), None)
        with opened as file:
            yield pyarrow.parquet.ParquetFile(
                file, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False
            )


@contextlib.contextmanager
def _reading(url: str, code: str) -> Iterator[None]:
    """A fault of the network must not be taken for one of the data, which no rerun would try again."""
    import pyarrow

    try:
        yield
    except WdsprocError:
        raise
    except Exception as error:
        if "://" in url and not isinstance(error, pyarrow.ArrowInvalid):  # each client has its own errors
            raise TransferError(f"cannot fetch {url}: {first_line(error)}; run the command again") from error
        if isinstance(error, (OSError, ValueError, OverflowError, pyarrow.ArrowException)):
            raise DataError(code, f"cannot read it as parquet: {first_line(error)}") from error
        raise
