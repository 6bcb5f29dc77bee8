"""What a trainer and a server need of a template: the vocabulary, a prompt, and the way back to codes."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import is_unicode
from wdsproc.sequences.layout import RowLayout, TemplateRecord
from wdsproc.sequences.spec import AUDIO_PART
from wdsproc.sequences.vocabulary import load_tokenizer

TEMPLATE_FILE, TOKENIZER_FOLDER = "template.json", "tokenizer"


class Template:
    """The layout of an export's rows, or a reader's. `Template.open(DIR)` reads an export's.

    `vocab_size` is what a model's embeddings must hold, and `tokenizer` is extended to that size.
    """

    def __init__(self, layout: RowLayout) -> None:
        self._layout, self._record = layout, layout.record
        self.vocab_size, self.pad_id = layout.record.vocab_size, layout.record.pad_id
        self.codec, self.codebooks = layout.record.codec, layout.record.codebooks

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Template":
        path = Path(folder).expanduser() / TEMPLATE_FILE
        try:
            record = msgspec.convert(json.loads(path.read_bytes()), TemplateRecord)
        except (OSError, ValueError) as error:
            raise UsageError(f"{folder} is no local export with a template: {error}") from error
        saved = path.with_name(TOKENIZER_FOLDER)
        return cls(RowLayout(record, load_tokenizer(saved) if record.first_id else None))

    @property
    def tokenizer(self) -> Any:
        """None for rows that were made without one."""
        return self._layout.tokenizer

    @property
    def end_id(self) -> int | None:
        """The id after the audio, at which to stop generating."""
        return self._beside_audio(1)

    def prompt(self, text: str | None = None, codes: Any = None, **fields: Any) -> list[int]:
        """A row up to the first of its parts that is not given. `fields` stand for a sample's JSON."""
        if text is not None and not (isinstance(text, str) and is_unicode(text)):
            raise UsageError(f"text must be a string of Unicode, not {text!r:.80}")
        worded = None if text is None else self._layout.worded(text, fields)
        if text is not None and worded is None:
            raise UsageError(f"the template {self._record.name} words its text as {self._record.text}")
        audio = None if codes is None else self._layout.audio_ids([_array(codes).T])
        if codes is not None and audio is None:
            record = self._record
            raise UsageError(f"codes must be [{record.codebooks}, frames] and below {record.codebook_size}")
        words = None if worded is None else self._layout.text_ids([worded])[0]
        return self._layout.row(words, audio[0] if audio else None).tolist()

    def next_ids(self, ids: Any) -> list[int]:
        """Those that may follow `ids`, which end inside the audio, if it is to be whole frames."""
        record, so_far = self._record, np.append(-1, _array(ids))
        made = int((so_far < record.audio_offset)[::-1].argmax())
        first = int(self._layout.offsets[made % record.codebooks])
        may_end = made and not made % record.codebooks and self.end_id is not None
        return [*range(first, first + record.codebook_size), *[self.end_id or 0] * bool(may_end)]

    def codes(self, ids: Any) -> np.ndarray:
        """`[codebooks, frames]` of the last audio in `ids`, which may have the prompt before it.

        Raises UsageError unless that is whole frames, with each id in its own codebook.
        """
        record, flat = self._record, _array(ids)
        flat = flat[0] if flat.ndim == 2 and len(flat) == 1 else flat
        if flat.ndim != 1 or (flat.size and flat.dtype.kind not in "iu"):
            raise UsageError(f"ids must be one row of integers, not {flat.dtype} {list(flat.shape)}")
        is_audio = (flat >= record.audio_offset) & (flat < self._layout.offsets[-1] + record.codebook_size)
        if not is_audio.any():
            raise UsageError(f"none of the {len(flat)} ids is audio, which begins at {record.audio_offset}")
        marks = np.flatnonzero(flat == self._beside_audio(-1))
        start = int(marks[-1]) + 1 if len(marks) else int(is_audio.argmax())
        if not is_audio[start:].any():
            raise UsageError(f"no audio follows the marker that opens it, number {start - 1} of the ids")
        ends = np.flatnonzero((flat[start:] == self.end_id) | (flat[start:] == record.pad_id))
        audio = flat[start : start + ends[0] if len(ends) else np.flatnonzero(is_audio)[-1] + 1]
        codes = audio - np.resize(self._layout.offsets, len(audio))
        if (wrong := np.flatnonzero((codes < 0) | (codes >= record.codebook_size))).size:
            frame, book = divmod(int(wrong[0]), record.codebooks)
            low = int(self._layout.offsets[book])
            raise UsageError(
                f"the ids do not form whole frames: number {start + wrong[0]} is {audio[wrong[0]]}, where "
                f"codebook {book} of frame {frame} needs {low} to {low + record.codebook_size - 1}"
            )
        frames, over = divmod(len(audio), record.codebooks)
        if over or not frames:
            raise UsageError(
                f"the ids do not form whole frames: {len(audio)} audio ids from number {start} on are "
                f"{frames} frames of {record.codebooks}, and {over} over"
            )
        return np.ascontiguousarray(codes.reshape(-1, record.codebooks).T)

    def _beside_audio(self, step: int) -> int | None:
        row = [None, *self._record.row, None]
        item = row[row.index(AUDIO_PART) + step]
        return item if isinstance(item, int) else None


def _array(values: Any) -> np.ndarray:
    """A tensor may be on a GPU."""
    try:
        return np.array(values.tolist() if hasattr(values, "tolist") else values)
    except ValueError as error:
        raise UsageError("the rows are not all of one length") from error
