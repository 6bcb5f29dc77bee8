"""A folder of parquet files that `datasets.load_dataset` reads: a file for each part, and a card."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import yaml

from wdsproc.core.errors import require
from wdsproc.core.text import count
from wdsproc.exporting.delivery import PartFiles
from wdsproc.exporting.formats.base import BySplit, Format
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import Part, TokenFolder
from wdsproc.folder.card import data_files, datasets_name


class ParquetFolder(Format):
    PUSHES = True
    SPLIT_FILES = r"data/([^/]+)-\d{5,}\.parquet"

    def __init__(self, tokens: TokenFolder, layout: FormatOptions) -> None:
        require("pyarrow.parquet", "datasets", "a parquet export")
        super().__init__(tokens, layout)

    def write_tables(self, part: Part, tables: Iterable[Any], files: PartFiles, **options: Any) -> None:
        from pyarrow.parquet import ParquetWriter

        rest = iter(tables)
        for first in rest:
            with (
                files.file(self._paths[part.number]).open("wb") as file,
                ParquetWriter(file, first.schema, **options) as writer,
            ):
                for table in chain([first], rest):
                    writer.write_table(table)

    def write_card(self, splits: BySplit, files: PartFiles, title: str, lines: Sequence[str]) -> None:
        paths: dict[str, list[str]] = {}
        for split, made in splits.items():
            paths.setdefault(datasets_name(split), []).extend(self._paths[part.number] for part, _ in made)
        # Each file by name, so that no other file in the folder is read.
        front = {
            "configs": [{"config_name": "default", "data_files": data_files(paths)}],
            "tags": ["wdsproc"],
        }
        samples = count(sum(each.samples for made in splits.values() for _, each in made), "sample")
        text = (
            f"# {title}\n\n{samples}, by `wdsproc export`. "
            + "\n".join(lines)
            + " The data keeps its source's licence.\n"
        )
        if self.tokens.missing:
            text += f"\nThis export is incomplete: it lacks {count(len(self.tokens.missing), 'shard')}.\n"
        card = f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n\n{text}"
        files.file("README.md").write_text(card, encoding="utf-8")

    @cached_property
    def _paths(self) -> list[str]:
        numbers: dict[str, int] = {}
        paths = []
        for name in (datasets_name(part.split) for part in self.parts):
            numbers[name] = numbers.get(name, -1) + 1
            paths.append(f"data/{name}-{numbers[name]:05d}.parquet")
        return paths


def list_column(rows: Sequence[np.ndarray]) -> Any:
    import pyarrow as pa

    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.concatenate(rows))
