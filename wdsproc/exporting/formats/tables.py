"""What all parquet formats share: a folder that `datasets.load_dataset` reads."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import yaml

from wdsproc.core.errors import require
from wdsproc.core.text import count
from wdsproc.exporting.delivery import PartFiles
from wdsproc.exporting.formats.base import Facts, Format, PartsBySplit
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.folder.card import list_data_files, name_for_datasets


class ParquetFolder(Format[Facts]):
    """A format with a parquet file for each part, and a dataset card that lists the files of each split.

    A subclass calls `write_tables` from its `write`, and `write_card` from its `finish`.
    """

    PUSHES = True
    SPLIT_FILES = r"data/([^/]+)-\d{5,}\.parquet"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        require("pyarrow.parquet", "datasets", "a parquet export")
        super().__init__(tokens, options)

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:
        """Name each part's file. The files of a split are numbered from 0."""
        self._paths: list[str] = []
        file_counts: Counter[str] = Counter()
        for part in parts:
            split = name_for_datasets(part.split)
            self._paths.append(f"data/{split}-{file_counts[split]:05d}.parquet")
            file_counts[split] += 1

    def write_tables(
        self, part: Part, tables: Iterable[Any], files: PartFiles, **writer_options: Any
    ) -> None:
        """Write pyarrow tables of one schema as the part's file. If there are none, no file is written."""
        from pyarrow.parquet import ParquetWriter

        remaining_tables = iter(tables)
        first_table = next(remaining_tables, None)
        if first_table is None:
            return
        with (
            files.file(self._paths[part.number]).open("wb") as file,
            ParquetWriter(file, first_table.schema, **writer_options) as writer,
        ):
            writer.write_table(first_table)
            for table in remaining_tables:
                writer.write_table(table)

    def write_card(
        self, splits: PartsBySplit[Facts], files: PartFiles, title: str, lines: Sequence[str]
    ) -> None:
        """Write `README.md`, in which `lines` describe the rows."""
        paths_by_split: dict[str, list[str]] = {}
        samples = 0
        for split, parts in splits.items():
            for part in parts:
                paths_by_split.setdefault(name_for_datasets(split), []).append(self._paths[part.number])
                samples += part.samples

        # Each file is listed by name, so that no other file in the folder is read.
        front_matter = {
            "configs": [{"config_name": "default", "data_files": list_data_files(paths_by_split)}],
            "tags": ["wdsproc"],
        }
        text = f"# {title}\n\n{count(samples, 'sample')}, by `wdsproc export`. "
        text += "\n".join(lines)
        text += " The data keeps its source's licence.\n"
        if self.tokens.missing:
            text += f"\nThis export is incomplete: it lacks {count(len(self.tokens.missing), 'shard')}.\n"
        card = f"---\n{yaml.safe_dump(front_matter, sort_keys=False)}---\n\n{text}"
        files.file("README.md").write_text(card, encoding="utf-8")


def make_list_column(rows: Sequence[np.ndarray]) -> Any:
    """Return a pyarrow array that has a list for each array, or a list of lists for one with two axes."""
    import pyarrow as pa

    values = np.concatenate([row.ravel() for row in rows])
    if rows[0].ndim == 2:
        widths = np.repeat([row.shape[1] for row in rows], list(map(len, rows)))
        inner_offsets = np.append(0, widths.cumsum()).astype(np.int32)
        values = pa.ListArray.from_arrays(inner_offsets, values)
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, values)
