"""Reading the files of an utterance into the members of a sample."""

import os
from collections.abc import Sequence

from wdsproc.core.errors import DataError
from wdsproc.corpus import utterances
from wdsproc.corpus.commands import run_command
from wdsproc.corpus.reading.content import Content, read_file
from wdsproc.corpus.reading.parquet_files import ParquetReader
from wdsproc.corpus.reading.recordings import make_field, recording_extension
from wdsproc.corpus.reading.tensors import load_tensors
from wdsproc.corpus.reading.zips import ZipReader
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.utterances import FileLocation, Utterance
from wdsproc.samples import fields


class Loader:
    """Reads the bytes of utterances, in whichever form they are stored. It decodes no sound.

    A loader keeps its place in a parquet file, so utterances are quickest to load in their listed order.
    """

    def __init__(self, corpus: CorpusSource) -> None:
        self._corpus = corpus
        self._zip_reader = ZipReader()
        self._parquet_reader: ParquetReader | None = None

    def load(self, utterance: Utterance) -> Content:
        """Read one utterance. Raise DataError if it has a fault, or if one of its files cannot be used."""
        if utterance.fault:
            raise DataError(utterance.fault_code, utterance.fault)
        return self.load_files(utterance.files, utterance.metadata)

    def load_files(self, files: Sequence[FileLocation], metadata: dict[str, object]) -> Content:
        """Read the files of one sample. `metadata` is what the listing knows already, and wins over them."""
        if files and files[0].form == utterances.IN_PARQUET:
            return self._load_parquet_row(files[0], metadata)
        if files and files[0].form == utterances.TENSORS:
            content = load_tensors(files[0].path, self._corpus.dropper)
        else:
            content = Content(members={})
            for location in files:
                self._add_file(content, location)
        content.metadata |= metadata
        return content

    def load_documents(self, files: Sequence[FileLocation], metadata: dict[str, object]) -> dict[str, object]:
        """Return the parsed `json` and any `txt` of these files, in the form that `find_captions` takes."""
        content = self.load_files(files, metadata)
        sidecar = fields.parse_json(content.members.get("json", b"{}").decode())
        if not isinstance(sidecar, dict):
            sidecar = {}
        documents: dict[str, object] = {"json": sidecar | content.metadata}
        if "txt" in content.members:
            documents["txt"] = content.members["txt"].decode().strip()
        return documents

    def _add_file(self, content: Content, location: FileLocation) -> None:
        if location.form == utterances.TEXT_FIELD:
            content.metadata[location.name] = self._read_text(location).strip()
        elif location.form == utterances.TEXT_MEMBER:
            content.members["txt"] = self._read_text(location).encode()
        elif location.form == utterances.JSON_MEMBER:
            content.members["json"] = self._read_json(location)
        else:
            file_name, data = self._read_recording(location)
            field = make_field(location.name, recording_extension(file_name, data))
            content.members[field] = data

    def _read_recording(self, location: FileLocation) -> tuple[str, bytes]:
        """Return the recording's name and bytes."""
        if location.form == utterances.COMMAND:
            return location.path, run_command(location.path)
        if location.form == utterances.IN_ZIP:
            assert location.at
            offset, length = location.at
            return self._zip_reader.read(location.path, offset, length)
        return location.path, read_file(location.path)

    def _read_text(self, location: FileLocation, problem_code: str = "bad_text") -> str:
        try:
            return fields.read_text(read_file(location.path), problem_code, self._corpus.encoding)
        except DataError as error:
            raise _with_file_name(error, location) from error

    def _read_json(self, location: FileLocation) -> bytes:
        """Return the file's own text, unless `--drop-columns` takes something out of the document."""
        text = self._read_text(location, "bad_json")
        try:
            document = fields.parse_json(text)
        except DataError as error:
            raise _with_file_name(error, location) from error
        kept = self._corpus.dropper.without_dropped(document)
        if kept is document or kept == document:
            return text.encode()
        return fields.json_bytes(kept)

    def _load_parquet_row(self, location: FileLocation, known_cells: dict[str, object]) -> Content:
        assert location.at
        if self._parquet_reader is None or self._parquet_reader.url != location.path:
            self._parquet_reader = ParquetReader(self._corpus, location.path)
        group, position = location.at
        return self._parquet_reader.read_content(group, position, known_cells)


def _with_file_name(error: DataError, location: FileLocation) -> DataError:
    return DataError(error.code, f"{os.path.basename(location.path)}: {error.detail}")
