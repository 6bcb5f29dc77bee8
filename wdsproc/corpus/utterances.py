"""The one record of what a source says about a sample. Every layout gives these, and so does `--metadata`."""

import posixpath
from typing import Any

from msgspec import Struct

from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions
from wdsproc.samples.events import Piece
from wdsproc.samples.metadata import speaker_of
from wdsproc.samples.selection import Selection

AUDIO_COLUMNS = (
    *("file_name", "audio", "audio_filepath", "audio_path", "path", "file_path", "file", "wav"),
    *("audio_file", "wav_path", "wav_filename"),
)
# The forms in which an utterance's bytes can be stored.
SOUND, IN_ZIP, COMMAND, IN_PARQUET, TENSORS = "sound", "zip", "command", "parquet", "tensors"
TEXT_MEMBER, JSON_MEMBER, TEXT_FIELD = "txt", "json", "field"


class FileLocation(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where some of an utterance's bytes lie. The `path` of a command is the command itself.

    `name` tells several recordings apart, or is the JSON field that a text file becomes. `at` is the offset
    and length in a zip, or the row group and the position in it of a parquet row.
    """

    path: str
    form: str = SOUND
    name: str = ""
    at: tuple[int, int] | None = None

    @property
    def is_sound(self) -> bool:
        return self.form not in (TEXT_MEMBER, JSON_MEMBER, TEXT_FIELD)


class Utterance(Struct, omit_defaults=True):
    """Plain data, which is cheap to list and can be sent to any rank. Only `Loader` reads its files.

    `name` is what the key is made from. If it `is_numbered`, that is only its number in the source, which
    shifts when rows come before it. `place` says where the user finds it.

    `audio` names its recording. It is all of that if `start` and `channel` are None. `stated` is the length
    that a row without a start gives, which NeMo takes from the recording's start. A recording that is stored
    whole, to be cut later, has `pieces`.

    `size` is about how many bytes its `files` hold, and `version` changes when their content may have. One
    with a `fault` will be rejected, under the problem's `fault_code`.
    """

    name: str
    audio: str
    metadata: dict[str, Any] = {}
    start: float | None = None
    end: float | None = None
    channel: tuple[int, ...] | None = None
    stated: float | None = None
    fault: str | None = None
    fault_code: str = "bad_row"
    place: str = ""
    split: str = ""
    is_numbered: bool = False
    files: list[FileLocation] = []
    size: int = 0
    version: str = ""
    pieces: list["Utterance"] = []

    @property
    def is_piece(self) -> bool:
        return self.start is not None or self.channel is not None

    @property
    def text(self) -> str | None:
        """The first caption in its `metadata`. A text file beside the recording is not read for this."""
        captions = find_captions({"json": self.metadata}, Selection.caption_fields)
        return captions[0] if captions else None

    @property
    def speaker(self) -> Any:
        return speaker_of(self.metadata)

    def piece(self, key: str) -> Piece:
        named = {} if key == self.name else {fields.ORIGINAL_KEY: self.name}
        end = self.stated if self.start is None else self.end
        return Piece(key, self.start or 0.0, end, self.channel, {**self.metadata, **named})


def rejected(name: str, place: str, split: str, fault: str, code: str = "bad_row") -> Utterance:
    """Make the record of a row that is known to be bad. It still has a place among the others."""
    return Utterance(
        name, "", fault=fault, fault_code=code, place=place, split=split, version=ascii((place, fault))
    )


def without_extension(path: str) -> str:
    stem, extension = posixpath.splitext(path)
    return stem if extension[1:].lower() in fields.AUDIO else path
