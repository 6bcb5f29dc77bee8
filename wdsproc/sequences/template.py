"""The public `Template`, which gives a trainer or a server batches, prompts and a way back to sound."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.core.text import is_unicode
from wdsproc.sequences.decoding import CodecRecord, LazyDecoder
from wdsproc.sequences.wording import Wordings

TEMPLATE_FILE = "template.json"
TOKENIZER_FOLDER = "tokenizer"


class Template(ABC):
    """The layout of the rows of an export or of a reader. `Template.open(DIR)` reads that of an export.

    Attributes:
        vocab_size: The number of ids that a model's embeddings of text must hold.
        pad_id: The id with which `input_ids` are padded.
        codec: The name of the codec whose codes the rows hold.
        codebooks: The number of codes in a frame.
    """

    def __init__(self, record: Any, codec_record: CodecRecord, length: int | None) -> None:
        self._record = record
        self._length = length
        self._decoder = LazyDecoder(codec_record, record.codebooks)
        self._context: tuple[Any, ...] = ()  # These are the turns that `after` has added.
        self.vocab_size: int = record.vocab_size
        self.pad_id: int = record.pad_id
        self.codec: str = record.codec
        self.codebooks: int = record.codebooks

    @staticmethod
    def open(folder: str | os.PathLike[str]) -> "Template":
        """Read the template and the tokenizer of an export in a local folder."""
        # The subclasses import this module.
        from wdsproc.sequences.frames.template import FrameTemplate
        from wdsproc.sequences.id_template import IdTemplate

        path = Path(folder).expanduser() / TEMPLATE_FILE
        try:
            stored = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
            subclass: Any = FrameTemplate if "spec" in stored else IdTemplate
            record = msgspec.convert(stored, subclass.RECORD)
            codec_record = msgspec.convert(stored, CodecRecord)
        except (OSError, ValueError) as error:
            raise UsageError(f"{folder} is no local export with a template: {error}") from error
        return subclass.from_export(record, codec_record, stored, path.with_name(TOKENIZER_FOLDER))

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """The tokenizer with any tokens that the template adds, or None if the rows were made without one."""

    @property
    def end_id(self) -> int | None:
        """The id that follows the audio in a line of ids, at which to stop generating, if there is one."""
        return None

    @abstractmethod
    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Make a batch for `model(**batch)` from rows of the export. This is a loader's `collate_fn`.

        The rows are padded to the export's length, or else to the longest. A batch of packed rows also turns
        the model's cache off, which keeps their samples apart.
        """

    def prepare_model(self, model: Any) -> Any:
        """Make a model of transformers take this template's batches, and return it. Most do so already."""
        return model

    def after(self, text: str | None, codes: Any, /, **fields: Any) -> "Template":
        """Return a template whose prompts continue from this turn, and whose sound is only what follows it.

        The turn is a voice prompt, or a turn of a conversation. `codes` is `[codebooks, frames]`, and
        `fields` stand for its JSON. Call `after` on the result to add further turns.
        """
        continued = copy(self)
        continued._context = (*self._context, self._make_turn(text, codes, fields))
        return continued

    @abstractmethod
    def prompt(self, text: str | None = None, codes: Any = None, **fields: Any) -> Any:
        """Return the start of a row, from which a model generates the rest.

        That is a list of ids if a row is a line of ids, and else the arguments of `model.generate`. `codes`
        is `[codebooks, frames]`. `fields` stand for a sample's JSON in the wording of the text.
        """

    def next_ids(self, ids: Any) -> list[int]:
        """Return the ids that may follow `ids`, which end inside the audio, so that frames come out whole."""
        raise UsageError(f"the model of the template {self._record.name} makes whole frames without next_ids")

    @abstractmethod
    def codes(self, ids: Any, *, trim: bool = False) -> np.ndarray:
        """Return the codes `[codebooks, frames]` of the last audio in `ids`, which may begin with a prompt.

        Raises UsageError unless that audio is whole frames, with each id in its own codebook. With `trim`,
        a last frame that is not whole is dropped instead.
        """

    def decode(self, ids: Any, *, trim: bool = True, codec: str | CodecSettings | None = None) -> np.ndarray:
        """Return the last audio in `ids` as mono float32 `[samples]`, at `sample_rate`.

        The codec and the weights are those that made the rows. With `trim`, a last frame that is not whole is
        dropped, as generation often stops inside one. `codec` is needed only if the weights have moved, if
        the codec is your own, or if the codes were packed. Later calls remember it.
        """
        codes = self.codes(ids, trim=trim)
        if isinstance(codec, str):
            codec = CodecSettings(codec)
        return self._decoder.load(codec)(codes)

    @property
    def sample_rate(self) -> int:
        """The sample rate of the sound that `decode` gives. Asking for it loads the decoder."""
        return self._decoder.load(None).sample_rate

    @abstractmethod
    def _make_turn(self, text: str | None, codes: Any, fields: dict[str, Any]) -> Any:
        """Check the arguments of `after`, and return them as an item of `_context`."""


def word_prompt(text: Any, fields: dict[str, Any], wordings: list[str], template_name: str) -> str:
    """Return a prompt's text as the template words it."""
    if not (isinstance(text, str) and is_unicode(text)):
        raise UsageError(f"text must be a string of Unicode, not {text!r:.80}")
    worded_text = Wordings(wordings).fill(text, fields)
    if worded_text is None:
        raise UsageError(f"the template {template_name} words its text as {wordings}")
    return worded_text


def to_one_row(ids: Any, axes: int) -> np.ndarray:
    """Return an integer array with this many axes, for a row or for a batch that has one row."""
    row = to_array(ids)
    if row.ndim == axes + 1 and len(row) == 1:
        row = row[0]
    if row.ndim != axes or (row.size and row.dtype.kind not in "iu"):
        raise UsageError(f"ids must be one row of integers, not {row.dtype} {list(row.shape)}")
    return row


def to_array(values: Any) -> np.ndarray:
    """Convert a list, an array or a tensor. A tensor goes by way of a list, since it may be on a GPU."""
    try:
        if hasattr(values, "tolist"):
            values = values.tolist()
        return np.array(values)
    except ValueError as error:
        raise UsageError("the rows are not all of one length") from error
