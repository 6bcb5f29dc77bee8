"""The one record of what a corpus says about a sample. Every layout gives these, and `--metadata` too."""

import posixpath
from typing import Any

from msgspec import Struct

from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions
from wdsproc.samples.events import Piece
from wdsproc.samples.metadata import get_speaker
from wdsproc.samples.selection import Selection

# Tables have these names for the column of recordings. If a table has several, the first in this list wins.
AUDIO_COLUMNS = (
    "file_name",
    "audio",
    "audio_filepath",
    "audio_path",
    "path",
    "file_path",
    "file",
    "wav",
    "audio_file",
    "wav_path",
    "wav_filename",
)

# These are the values of `FileLocation.form`. The first five hold a sample's sound or arrays.
SOUND = "sound"  # The file is a recording.
IN_ZIP = "zip"  # The recording is an uncompressed member of this zip.
COMMAND = "command"  # The recording is what this shell command prints.
IN_PARQUET = "parquet"  # The whole sample is one row of this parquet or Arrow file.
TENSORS = "tensors"  # The whole sample is the dict of tensors in this `.pt` file.
TEXT_MEMBER = "txt"  # The file becomes the sample's `txt` member.
JSON_MEMBER = "json"  # The file becomes the sample's `json` member.
TEXT_FIELD = "field"  # The file's text becomes one field of the sample's JSON.


class FileLocation(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where some of an utterance's bytes lie.

    Attributes:
        path: The path to open. For a command, this is the command itself.
        form: How the bytes are stored and what they become, as one of the constants above.
        name: What tells the recordings of one sample apart, or the JSON field that a text file becomes.
        at: The offset and the length of a zip's member, or a parquet row's group and position in that group.
    """

    path: str
    form: str = SOUND
    name: str = ""
    at: tuple[int, int] | None = None

    @property
    def is_sound(self) -> bool:
        return self.form not in (TEXT_MEMBER, JSON_MEMBER, TEXT_FIELD)


class Utterance(Struct, omit_defaults=True):
    """What a corpus says about one sample.

    This is plain data, which is cheap to list and can be sent to any rank. Only `Loader` reads its files.

    Attributes:
        name: What the sample's key is made from. It need not be unique, nor safe as a key.
        audio: The path of the recording, as one would open it, or a shell command that ends in `|`.
        metadata: The fields of the sample's JSON, such as `text` and `speaker`.
        start: Where the utterance starts in the recording, in seconds. If `start`, `end` and `channel` are
            all None, the utterance is the whole recording. Otherwise it is a piece, which starts at 0 unless
            `start` says otherwise.
        end: Where a piece ends, in seconds. None stands for the end of the recording.
        channel: The channels to average, counted from 0. None stands for all of them.
        stated_duration: The duration in seconds that a row without a start gives. NeMo takes that much from
            the recording's start.
        fault: Why the row is bad, if it is. Such a row is rejected.
        fault_code: The code of the problem under which a bad row is rejected.
        place: Where the user finds the row, as in `train.csv, line 7`.
        split: The subfolder of the output folder to write to, which `CorpusSource.assign_splits` gives. It is
            empty for training data that needs no subfolder. See also `splits.mark_watched`.
        is_numbered: True if `name` is only the row's number, which shifts when rows are added before it.
        files: All files of the sample. If a layout leaves this empty, `audio` is the one file.
        size: About how many bytes the files hold. `gathering.py` fills in this and the next two.
        version: A text that changes whenever the content of the sample may have changed.
        pieces: The utterances in a recording that is stored whole, to be cut later.
    """

    name: str
    audio: str
    metadata: dict[str, Any] = {}
    start: float | None = None
    end: float | None = None
    channel: tuple[int, ...] | None = None
    stated_duration: float | None = None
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
        """The first caption in `metadata`. A text file beside the recording is not read for this."""
        captions = find_captions({"json": self.metadata}, Selection.caption_fields)
        return captions[0] if captions else None

    @property
    def speaker(self) -> Any:
        return get_speaker(self.metadata)

    def to_piece(self, key: str) -> Piece:
        """Return this utterance as the `Piece` that is cut from its recording and stored under `key`."""
        metadata = dict(self.metadata)
        if key != self.name:
            metadata[fields.ORIGINAL_KEY] = self.name
        end = self.stated_duration if self.start is None else self.end
        return Piece(key=key, start=self.start or 0.0, end=end, channel=self.channel, json=metadata)


def make_rejected_row(name: str, place: str, split: str, fault: str, code: str = "bad_row") -> Utterance:
    """Make the record of a row that is known to be bad. Such a row still takes a place in a shard."""
    return Utterance(
        name=name,
        audio="",
        fault=fault,
        fault_code=code,
        place=place,
        split=split,
        version=ascii((place, fault)),
    )


def without_extension(path: str) -> str:
    """Remove the extension of an audio file. Any other ending stays, as it may be part of a name."""
    stem, extension = posixpath.splitext(path)
    if extension[1:].lower() in fields.AUDIO:
        return stem
    return path
