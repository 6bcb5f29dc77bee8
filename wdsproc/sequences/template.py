"""The public `Template`, which gives a trainer or a server a vocabulary, prompts and a way back to sound."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.core.text import is_unicode
from wdsproc.sequences.chat import wrap_in_chat
from wdsproc.sequences.decoding import CodecRecord, Decoder
from wdsproc.sequences.layout import RowLayout, TemplateRecord
from wdsproc.sequences.spec import AUDIO_PART
from wdsproc.sequences.stacking import CacheOff, stack_id_rows
from wdsproc.sequences.vocabulary import load_tokenizer

TEMPLATE_FILE = "template.json"
TOKENIZER_FOLDER = "tokenizer"


class Template:
    """The layout of the rows of an export or of a reader. `Template.open(DIR)` reads that of an export.

    Attributes:
        vocab_size: The number of ids that a model's embeddings must hold. `tokenizer` is extended to it.
        pad_id: The id with which rows are padded.
        codec: The name of the codec whose codes the rows hold.
        codebooks: The number of codes in a frame.
    """

    def __init__(
        self, layout: RowLayout, codec_record: CodecRecord, length: int | None = None, in_chat: bool = False
    ) -> None:
        self._length = length
        self._in_chat = in_chat  # The trainer wraps each row in a chat, as `chat.py` shows.
        self._codec_record = codec_record
        self._decoder: Decoder | None = None
        self._decoder_settings: CodecSettings | None = None
        self._layout = layout
        self._record = layout.record
        self.vocab_size = layout.record.vocab_size
        self.pad_id = layout.record.pad_id
        self.codec = layout.record.codec
        self.codebooks = layout.record.codebooks

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Template":
        """Read the template and the tokenizer of an export in a local folder."""
        path = Path(folder).expanduser() / TEMPLATE_FILE
        try:
            stored = json.loads(path.read_bytes())
            record = msgspec.convert(stored, TemplateRecord)
            codec_record = msgspec.convert(stored, CodecRecord)
        except (OSError, ValueError) as error:
            raise UsageError(f"{folder} is no local export with a template: {error}") from error
        tokenizer = None
        if record.first_id:  # Any ids before the markers and codes are a tokenizer's.
            tokenizer = load_tokenizer(path.with_name(TOKENIZER_FOLDER))
        layout = RowLayout(record, tokenizer)
        return cls(layout, codec_record, length=stored.get("length"), in_chat=stored.get("in_chat", False))

    @property
    def tokenizer(self) -> Any:
        """The tokenizer with the markers and codes, or None if the rows were made without a tokenizer."""
        return self._layout.tokenizer

    @property
    def end_id(self) -> int | None:
        """The id that follows the audio, at which to stop generating. It is None if the row has none."""
        return self._find_id_beside_audio(1)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Make a batch for `model(**batch)` from rows of the export. This is a loader's `collate_fn`.

        The rows are padded to the export's length, or else to the longest. A batch of packed rows also turns
        the model's cache off, which keeps their samples apart.
        """
        batch: dict[str, Any] = stack_id_rows(rows, self.pad_id, self._length)
        if "position_ids" in batch:
            batch["use_cache"] = CacheOff()
        return batch

    def prompt(self, text: str | None = None, codes: Any = None, **fields: Any) -> list[int]:
        """Return the ids of a row, up to the first of its parts that is not given.

        `codes` is `[codebooks, frames]`. `fields` stand for a sample's JSON in the wording of the text. If
        the export's trainer wraps its rows in a chat, the prompt is wrapped in the same way.
        """
        record = self._record
        worded_text = None
        if text is not None:
            if not (isinstance(text, str) and is_unicode(text)):
                raise UsageError(f"text must be a string of Unicode, not {text!r:.80}")
            worded_text = self._layout.fill_wording(text, fields)
            if worded_text is None:
                raise UsageError(f"the template {record.name} words its text as {record.text}")

        audio_ids = None
        if codes is not None:
            encoded_clips = self._layout.encode_audio([_to_array(codes).T])
            if encoded_clips is None:
                raise UsageError(
                    f"codes must be [{record.codebooks}, frames] and below {record.codebook_size}"
                )
            audio_ids = encoded_clips[0]

        text_ids = None
        if worded_text is not None:
            text_ids = self._layout.encode_texts([worded_text])[0]
        row = self._layout.build_row(text_ids, audio_ids).tolist()
        if self._in_chat:
            return wrap_in_chat(row, record, self.tokenizer, is_whole=codes is not None)
        return row

    def next_ids(self, ids: Any) -> list[int]:
        """Return the ids that may follow `ids`, which end inside the audio, so that frames come out whole."""
        record = self._record
        # The -1 in front is no audio, so the search from the end always finds an id.
        is_not_audio = np.append(-1, _to_array(ids)) < record.audio_offset
        audio_length = int(is_not_audio[::-1].argmax())
        next_codebook = audio_length % record.codebooks

        first_id = int(self._layout.codebook_offsets[next_codebook])
        allowed = list(range(first_id, first_id + record.codebook_size))
        has_whole_frames = audio_length > 0 and next_codebook == 0
        if has_whole_frames and self.end_id is not None:
            allowed.append(self.end_id)
        return allowed

    def codes(self, ids: Any, *, trim: bool = False) -> np.ndarray:
        """Return the codes `[codebooks, frames]` of the last audio in `ids`, which may begin with a prompt.

        Raises UsageError unless that audio is whole frames, with each id in its own codebook. With `trim`,
        a last frame that is not whole is dropped instead.
        """
        record = self._record
        offsets = self._layout.codebook_offsets
        row = _to_single_row(ids)
        start, end = self._find_last_audio(row)
        audio_ids = row[start:end]

        codes = audio_ids - np.resize(offsets, len(audio_ids))
        wrong_places = np.flatnonzero((codes < 0) | (codes >= record.codebook_size))
        if wrong_places.size:
            place = int(wrong_places[0])
            frame, codebook = divmod(place, record.codebooks)
            first_id = int(offsets[codebook])
            last_id = first_id + record.codebook_size - 1
            raise UsageError(
                f"the ids do not form whole frames: number {start + place} is {audio_ids[place]}, where "
                f"codebook {codebook} of frame {frame} needs {first_id} to {last_id}"
            )
        frames, surplus = divmod(len(audio_ids), record.codebooks)
        if not frames or (surplus and not trim):
            raise UsageError(
                f"the ids do not form whole frames: {len(audio_ids)} audio ids from number {start} on are "
                f"{frames} frames of {record.codebooks}, and {surplus} over"
            )
        whole_frames = codes[: frames * record.codebooks].reshape(frames, record.codebooks)
        return np.ascontiguousarray(whole_frames.T)

    def decode(self, ids: Any, *, trim: bool = True, codec: str | CodecSettings | None = None) -> np.ndarray:
        """Return the last audio in `ids` as mono float32 `[samples]`, at `sample_rate`.

        The codec and the weights are those that made the rows. With `trim`, a last frame that is not whole is
        dropped, as generation often stops inside one. `codec` is needed only if the weights have moved, if
        the codec is your own, or if the codes were packed. Later calls remember it.
        """
        codes = self.codes(ids, trim=trim)
        if isinstance(codec, str):
            codec = CodecSettings(codec)
        return self._load_decoder(codec)(codes)

    @property
    def sample_rate(self) -> int:
        """The sample rate of the sound that `decode` gives. Asking for it loads the decoder."""
        return self._load_decoder(None).sample_rate

    def _load_decoder(self, settings: CodecSettings | None) -> Decoder:
        """Return the decoder. It is loaded on first use, and again if other settings are given."""
        if self._decoder is None or settings not in (None, self._decoder_settings):
            self._decoder = Decoder(self._codec_record, self.codebooks, given=settings)
            self._decoder_settings = settings
        return self._decoder

    def _find_last_audio(self, row: np.ndarray) -> tuple[int, int]:
        """Return the start and the end of the last audio in a row of ids.

        The markers round the audio decide. Where one is missing, the first or the last audio id does.
        """
        record = self._record
        end_of_codes = self._layout.codebook_offsets[-1] + record.codebook_size
        is_audio = (row >= record.audio_offset) & (row < end_of_codes)
        if not is_audio.any():
            raise UsageError(f"none of the {len(row)} ids is audio, which begins at {record.audio_offset}")

        start = int(is_audio.argmax())
        openings = np.flatnonzero(row == self._find_id_beside_audio(-1))
        if len(openings):
            start = int(openings[-1]) + 1
        if not is_audio[start:].any():
            raise UsageError(f"no audio follows the marker that opens it, number {start - 1} of the ids")

        closings = np.flatnonzero((row[start:] == self.end_id) | (row[start:] == record.pad_id))
        if len(closings):
            return start, start + int(closings[0])
        return start, int(np.flatnonzero(is_audio)[-1]) + 1

    def _find_id_beside_audio(self, step: int) -> int | None:
        """Return the id just before the audio for a `step` of -1, or just after it for 1, if there is one."""
        row = [None, *self._record.row, None]
        neighbour = row[row.index(AUDIO_PART) + step]
        return neighbour if isinstance(neighbour, int) else None


def _to_single_row(ids: Any) -> np.ndarray:
    """Return `[ids]` for a row of integers, or for a batch that has one such row."""
    row = _to_array(ids)
    if row.ndim == 2 and len(row) == 1:
        row = row[0]
    if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
        raise UsageError(f"ids must be one row of integers, not {row.dtype} {list(row.shape)}")
    return row


def _to_array(values: Any) -> np.ndarray:
    """Convert a list, an array or a tensor. A tensor goes by way of a list, since it may be on a GPU."""
    try:
        if hasattr(values, "tolist"):
            values = values.tolist()
        return np.array(values)
    except ValueError as error:
        raise UsageError("the rows are not all of one length") from error
