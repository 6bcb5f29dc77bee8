"""Reading the rows of a parquet or Arrow file in order, with only a few of them in memory."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from wdsproc.core.errors import DataError, TransferError, WdsprocError, first_line, require
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.reading.arrow_types import is_struct, walk_fields
from wdsproc.corpus.reading.cells import RowConverter
from wdsproc.corpus.reading.content import Content
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.tables.records import find_column

_BATCH_ROWS = 32
_BUFFER_BYTES = 8 << 20
_MAX_CACHED_FOOTERS = 256


class RowGroup(NamedTuple):
    """The size of one row group of a parquet file, or of one record batch of an Arrow file."""

    rows: int
    bytes: int


class ParquetReader:
    """One parquet or Arrow file, on disk or on the Hub. A file that cannot be read raises DataError.

    A row group can be read only from its start, so the reader keeps its place from one row to the next.

    Attributes:
        groups: The file's row groups, in order.
        columns: The names of the columns that are not dropped.
        id_column: The column that names each sample, if there is one.
        split_column: The column that states each row's split, if there is one and it is not dropped.
    """

    def __init__(self, corpus: CorpusSource, url: str) -> None:
        self.url = url
        self._is_arrow = extension_of(url) == "arrow"
        self._footer = corpus.parquet_footers.get(url)
        with _translate_errors(url), self._open() as file:
            if self._is_arrow:
                schema = file.schema
                self.groups = [RowGroup(batch.num_rows, batch.nbytes) for batch in file.to_batches()]
            else:
                schema = file.schema_arrow
                self._footer = file.metadata
                groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
                self.groups = [RowGroup(group.num_rows, group.total_byte_size) for group in groups]
        if not self._is_arrow and len(corpus.parquet_footers) < _MAX_CACHED_FOOTERS:
            corpus.parquet_footers[url] = self._footer

        # Asking about every field lets the dropper learn which of its patterns match something.
        for name, path in walk_fields(schema):
            corpus.dropper.drops(name, path)
        self.id_column = find_column(schema.names, "id", "__key__")
        self._converter = RowConverter(corpus, url, schema)
        self.columns = [name for name in schema.names if not corpus.dropper.drops(name)]
        self.split_column = find_column(self.columns, "split")
        self._columns_with_paths = []
        for name in self._converter.audio_columns:
            arrow_type = schema.field(name).type
            if is_struct(arrow_type) and any(field.name == "path" for field in arrow_type):
                self._columns_with_paths.append(name)

        # `_rows` yields the rows of `_group` from `_next_position` on. No group is open at first.
        self._group = -1
        self._next_position = 0
        self._rows = self._read_group(0)
        self._group_error: DataError | None = None

    def row_positions(self) -> Iterator[tuple[int, int]]:
        """Yield each row's group and its position in that group."""
        for group_number, group in enumerate(self.groups):
            for position in range(group.rows):
                yield group_number, position

    def read_audio_paths(self) -> Iterator[tuple[str | None, ...]]:
        """Return the `path` in each audio cell of each row, without reading the sound beside it.

        If the audio cells have no paths, repeat an empty tuple forever.
        """
        if not self._columns_with_paths:
            return repeat(())
        columns = []
        with _translate_errors(self.url), self._open() as file:
            for name in self._columns_with_paths:
                table = file.select([name]) if self._is_arrow else file.read([f"{name}.path"])
                columns.append(table.flatten().column(f"{name}.path").to_pylist())
        return zip(*columns, strict=True)

    def read_column(self, name: str | None) -> Iterator[Any]:
        """Return the cells of one column, without reading any other. For no column, repeat None forever."""
        if name is None:
            return repeat(None)
        with _translate_errors(self.url), self._open() as file:
            table = file if self._is_arrow else file.read([name])
            column = table.column(name)
        return (cell.as_py() for cell in column)

    def read_content(self, group: int, position: int, known_cells: Mapping[str, Any]) -> Content:
        """Read one row as a sample. Its id comes from `known_cells`, so that no byte is fetched twice."""
        row = self._read_row(group, position)
        cells = {name: row.get(name, known_cells.get(name)) for name in self.columns}
        return self._converter.to_content(cells)

    def _read_row(self, group: int, position: int) -> dict[str, Any]:
        """Return a row's cells by column. Going back to an earlier row reads its group from the start."""
        if group != self._group or position < self._next_position:
            self._group = group
            self._next_position = 0
            self._rows = self._read_group(group)
            self._group_error = None
        if self._group_error:  # After one failure, the rest of the group cannot be reached.
            raise self._group_error
        try:
            with _translate_errors(self.url):
                for _ in range(self._next_position, position + 1):
                    row = next(self._rows)
                (cells,) = row.to_pylist()
        except DataError as error:
            self._group_error = error
            raise
        self._next_position = position + 1
        if self._next_position == self.groups[group].rows:
            self._rows.close()  # This closes the file.
        return cells

    def _read_group(self, group: int) -> Generator[Any, None, None]:
        """Yield each row of a group as a record batch of one row, without the id column."""
        columns = [name for name in self.columns if name != self.id_column]
        with self._open() as file:
            if self._is_arrow:
                batches = [file.to_batches()[group]]
            else:
                batches = file.iter_batches(
                    batch_size=_BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False
                )
            for batch in batches:
                selected = batch.select(columns)
                for position in range(len(selected)):
                    yield selected.slice(position, 1)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """Open the file as a `ParquetFile`, or an Arrow file as a memory-mapped `pyarrow.Table`."""
        import pyarrow.parquet

        if self._is_arrow:
            with pyarrow.memory_map(self.url) as mapped:
                yield pyarrow.ipc.open_stream(mapped).read_all()
            return
        if "://" in self.url:
            fsspec = require("fsspec", "datasets", "reading from the Hub")
            filesystem, path = fsspec.url_to_fs(self.url)
            # A cache would read ahead, into bytes that the next read fetches again.
            opened = filesystem.open(path, "rb", cache_type="none")
        else:
            opened = open(self.url, "rb")  # noqa: SIM115
        with opened as file:
            yield pyarrow.parquet.ParquetFile(
                file, metadata=self._footer, buffer_size=_BUFFER_BYTES, pre_buffer=False
            )


@contextlib.contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Raise TransferError for a fault of the network, and DataError for a fault of the file.

    The two must not be confused, because no rerun would try a bad file again.
    """
    import pyarrow

    try:
        yield
    except WdsprocError:
        raise
    except Exception as error:
        # Each network client has errors of its own, so all but Arrow's verdict on the bytes count as those.
        if "://" in url and not isinstance(error, pyarrow.ArrowInvalid):
            raise TransferError(f"cannot fetch {url}: {first_line(error)}; run the command again") from error
        if isinstance(error, (OSError, ValueError, OverflowError, pyarrow.ArrowException)):
            raise DataError("bad_row", f"cannot read it as parquet: {first_line(error)}") from error
        raise
