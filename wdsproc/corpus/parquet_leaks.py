"""Finding the training rows of a parquet or Arrow dataset whose recording is also in a held-out split.

`checks.py` knows a recording by its file. A parquet row has no file of its own, so here two rows are the same
recording if they have the same name and the same bytes. A row's name is the file name in its audio cell, or
else its id. Names are often not unique, so they only say which rows are worth reading, and the bytes decide.
As with files, a copy under another name is not found here, and is left to `repeated_sound`.

Repeats within training data are not looked for. Datasets often repeat a recording for each of its captions.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.reading.parquet_files import ParquetReader
from wdsproc.corpus.reading.recordings import RECORDING_EXTENSIONS
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_held_out, is_train, split_of_cell
from wdsproc.samples import fields
from wdsproc.storage.disk_map import DiskMap

# A name that more held-out sounds have, such as `audio.wav` in every row, identifies nothing. To follow it
# would make every rank read all training data.
_MAX_SOUNDS_PER_NAME = 8


class _Row(NamedTuple):
    """One row, by its file, its row group and its position in that group. `split` is a plain name."""

    url: str
    group: int
    position: int
    split: str
    name: str


class LeakFinder:
    """Looks for leaks among some files, each given by its split and its path or address.

    `split_of_row` takes a file's split and the split that a row's column states, and returns the plain name
    of the row's split.
    """

    def __init__(
        self,
        corpus: CorpusSource,
        splits_and_urls: Sequence[tuple[str, str]],
        split_of_row: Callable[[str, str | None], str],
    ) -> None:
        self._corpus = corpus
        self._splits_and_urls = splits_and_urls
        self._split_of_row = split_of_row
        self._sound_reader: ParquetReader | None = None

    def find_leaks(self) -> dict[tuple[str, int, int], str]:
        """Map `(url, group, position)` of each leaked training row to the held-out split that has it.

        No sound is read unless a training row and a held-out row share a name.
        """
        # A split such as `validated` or `all` may contain the training data, and does not count as held out.
        held_out_rows = DiskMap()
        for row in self._list_rows(is_held_out):
            held_out_rows.add(row.name, row)
        if not len(held_out_rows):
            return {}
        suspects = DiskMap()
        for row in self._list_rows(is_train):
            if row.name in held_out_rows:
                suspects.add(row.name, row)

        # Both loops read rows in the order of their files, which a `ParquetReader` needs to be quick.
        held_out_sounds: dict[str, dict[bytes, str]] = {}  # By name, this maps a sound's hash to its split.
        for row in held_out_rows:
            if row.name not in suspects:
                continue
            split_by_hash = held_out_sounds.setdefault(row.name, {})
            if len(split_by_hash) <= _MAX_SOUNDS_PER_NAME:
                sound_hash = self._hash_sound(row)
                if sound_hash:
                    split_by_hash.setdefault(sound_hash, row.split)
        leaks = {}
        for row in suspects:
            split_by_hash = held_out_sounds[row.name]
            if len(split_by_hash) <= _MAX_SOUNDS_PER_NAME:
                sound_hash = self._hash_sound(row)
                if sound_hash in split_by_hash:
                    leaks[row.url, row.group, row.position] = split_by_hash[sound_hash]
        return leaks

    def _list_rows(self, is_wanted: Callable[[str], bool]) -> Iterator[_Row]:
        """Yield the rows of the wanted splits, without reading their sound."""
        for file_split, url in self._splits_and_urls:
            try:
                reader = ParquetReader(self._corpus, url)
                if not reader.split_column and not is_wanted(self._split_of_row(file_split, None)):
                    continue
                split_cells = reader.read_column(reader.split_column)
                ids = reader.read_column(reader.id_column)
                audio_paths = reader.read_audio_paths()
            except (DataError, UsageError):  # If this file is to be written, the listing reports that.
                continue
            rows = zip(reader.row_positions(), split_cells, ids, audio_paths, strict=False)
            for (group, position), split_cell, row_id, paths in rows:
                split = self._split_of_row(file_split, split_of_cell(split_cell))
                if not is_wanted(split):
                    continue
                if any(paths):
                    name = "/".join(posixpath.basename(path or "") for path in paths)
                elif row_id is not None:
                    name = str(row_id)
                else:  # This still finds one file that is listed under two splits.
                    name = f"{url} {group} {position}"
                yield _Row(url=url, group=group, position=position, split=split, name=name)

    def _hash_sound(self, row: _Row) -> bytes:
        """Hash the bytes of a row's recordings. Return no bytes for a bad row, which is rejected later."""
        try:
            if self._sound_reader is None or self._sound_reader.url != row.url:
                self._sound_reader = ParquetReader(self._corpus, row.url)
            content = self._sound_reader.read_content(row.group, row.position, known_cells={})
        except DataError:
            return b""
        hashes = []
        for sample in content.inner_samples or [content]:
            for field, data in sample.members.items():
                if fields.extension(field) in RECORDING_EXTENSIONS:
                    hashes.append(xxhash.xxh3_128_digest(data))
        return b"".join(hashes)
