"""Reading the rows of a parquet or Arrow file in order, with only a few of them in memory."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from itertools import repeat
from typing import Any

from wdsproc.core.errors import DataError, TransferError, WdsprocError, first_line, require
from wdsproc.corpus.cells import Cells, nested_names
from wdsproc.corpus.content import Content
from wdsproc.corpus.files import file_type
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.tables import find_column

_BATCH_ROWS = 32
_BUFFER_BYTES = 8 << 20
_MAX_FOOTERS = 256


class ParquetRows:
    """Keeps its place in a row group. `groups` has the rows and the bytes of each. Raises DataError."""

    def __init__(self, origin: CorpusSource, url: str) -> None:
        self.origin = origin
        self.url = url
        self.is_arrow = file_type(url) == "arrow"
        self._footer = origin.footers.get(url)
        with reading(url, "bad_row"), self._open() as file:
            if self.is_arrow:
                schema = file.schema
                self.groups = [(each.num_rows, each.nbytes) for each in file.to_batches()]
            else:
                schema = file.schema_arrow
                self._footer = file.metadata
                groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
                self.groups = [(group.num_rows, group.total_byte_size) for group in groups]
        if not self.is_arrow and len(origin.footers) < _MAX_FOOTERS:
            origin.footers[url] = self._footer
        for names in nested_names(schema):  # so that the dropper knows which of its patterns match
            origin.dropper.drops(*names)
        self.id_column = find_column(schema.names, "id", "__key__")
        self.cells = Cells(origin, url, schema)
        self.columns = [name for name in schema.names if not origin.dropper.drops(name)]
        self.split_column = find_column(self.columns, "split")
        self._place = (-1, 0)
        self._rows = self._read(0)
        self._fault: DataError | None = None

    def cells_of(self, name: str | None) -> Iterator[Any]:
        """Read one column, and nothing else. Without its name, each cell is None."""
        if name is None:
            return repeat(None)
        with reading(self.url, "bad_row"), self._open() as file:
            column = (file if self.is_arrow else file.read([name])).column(name)
        return (value.as_py() for value in column)

    def content(self, group: int, position: int, known: Mapping[str, Any]) -> Content:
        """Read one row. Its id is among the `known` cells, so that no byte is fetched twice."""
        row = self._row(group, position)
        return self.cells.content({name: row.get(name, known.get(name)) for name in self.columns})

    def _row(self, group: int, position: int) -> dict[str, Any]:
        if self._place[0] != group or self._place[1] > position:
            self._place, self._rows, self._fault = (group, 0), self._read(group), None
        if self._fault:
            raise self._fault
        try:
            with reading(self.url, "bad_row"):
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
        with opened as file:
            yield pyarrow.parquet.ParquetFile(
                file, metadata=self._footer, buffer_size=_BUFFER_BYTES, pre_buffer=False
            )


@contextlib.contextmanager
def reading(url: str, code: str) -> Iterator[None]:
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
