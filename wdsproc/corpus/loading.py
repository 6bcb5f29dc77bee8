"""Reading the files of an utterance into a sample's members."""

import os
from collections.abc import Sequence

from wdsproc.core.errors import DataError
from wdsproc.corpus import utterances
from wdsproc.corpus.commands import output_of
from wdsproc.corpus.content import Content, read_file
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.parquet_files import ParquetRows
from wdsproc.corpus.recordings import Zips, field_for, recording_extension
from wdsproc.corpus.tensors import load_tensors
from wdsproc.corpus.utterances import FileLocation, Utterance
from wdsproc.samples import fields


class Loader:
    """It keeps its place in a parquet file, so utterances are quickest to load in their order."""

    def __init__(self, origin: CorpusSource) -> None:
        self.origin = origin
        self._zips = Zips()
        self._parquet: ParquetRows | None = None

    def load(self, utterance: Utterance) -> Content:
        """Raises DataError if the utterance has a fault, or a file of it cannot be used."""
        if utterance.fault:
            raise DataError(utterance.fault_code, utterance.fault)
        return self.load_files(utterance.files, utterance.metadata)

    def load_files(self, files: Sequence[FileLocation], metadata: dict[str, object]) -> Content:
        if files and files[0].form == utterances.IN_PARQUET:
            return self._parquet_row(files[0], metadata)
        if files and files[0].form == utterances.TENSORS:
            content = load_tensors(files[0].path, self.origin)
            content.metadata |= metadata
            return content
        content = Content({})
        for stored in files:
            self._add(content, stored)
        content.metadata |= metadata
        return content

    def documents(self, files: Sequence[FileLocation], metadata: dict[str, object]) -> dict[str, object]:
        """Read these files for their `json` and their `txt`, in the form that `find_captions` takes."""
        content = self.load_files(files, metadata)
        beside = fields.parse_json(content.members.get("json", b"{}").decode())
        documents: dict[str, object] = {
            "json": (beside if isinstance(beside, dict) else {}) | content.metadata
        }
        if "txt" in content.members:
            documents["txt"] = content.members["txt"].decode().strip()
        return documents

    def _add(self, content: Content, stored: FileLocation) -> None:
        if stored.form == utterances.TEXT_FIELD:
            content.metadata[stored.name] = self._text(stored).strip()
        elif stored.form == utterances.TEXT_MEMBER:
            content.members["txt"] = self._text(stored).encode()
        elif stored.form == utterances.JSON_MEMBER:
            content.members["json"] = self._json(stored)
        else:
            name, data = self._recording(stored)
            content.members[field_for(stored.name, recording_extension(name, data))] = data

    def _recording(self, stored: FileLocation) -> tuple[str, bytes]:
        """Return the recording's name and bytes."""
        if stored.form == utterances.COMMAND:
            return stored.path, output_of(stored.path)
        if stored.form == utterances.IN_ZIP:
            assert stored.at
            return self._zips.read(stored.path, *stored.at)
        return stored.path, read_file(stored.path)

    def _text(self, stored: FileLocation, code: str = "bad_text") -> str:
        try:
            return fields.read_text(read_file(stored.path), code, self.origin.encoding)
        except DataError as error:
            raise DataError(error.code, f"{os.path.basename(stored.path)}: {error.detail}") from error

    def _json(self, stored: FileLocation) -> bytes:
        """Return the file's own text, unless `--drop-columns` takes something out of it."""
        text = self._text(stored, "bad_json")
        try:
            document = fields.parse_json(text)
        except DataError as error:
            raise DataError(error.code, f"{os.path.basename(stored.path)}: {error.detail}") from error
        kept = self.origin.dropper.without_dropped(document)
        return text.encode() if kept is document or kept == document else fields.json_bytes(kept)

    def _parquet_row(self, stored: FileLocation, known: dict[str, object]) -> Content:
        assert stored.at
        if self._parquet is None or self._parquet.url != stored.path:
            self._parquet = ParquetRows(self.origin, stored.path)
        return self._parquet.content(*stored.at, known)
