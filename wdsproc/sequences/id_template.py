"""The `Template` of rows that are a single line of ids."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.sequences.chat import wrap_in_chat
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.layout import RowLayout, TemplateRecord
from wdsproc.sequences.spec import AUDIO_PART
from wdsproc.sequences.stacking import CacheOff, stack_id_rows
from wdsproc.sequences.template import Template, to_array, to_one_row, word_prompt
from wdsproc.sequences.vocabulary import load_tokenizer


class IdTemplate(Template):
    """A template whose rows have a token for each code. Its context is the whole row of each earlier turn."""

    RECORD = TemplateRecord

    def __init__(
        self, layout: RowLayout, codec_record: CodecRecord, length: int | None = None, in_chat: bool = False
    ) -> None:
        super().__init__(layout.record, codec_record, length)
        self._in_chat = in_chat  # The trainer wraps each row in a chat, as `chat.py` shows.
        self._layout = layout

    @classmethod
    def from_export(
        cls, record: TemplateRecord, codec_record: CodecRecord, stored: dict[str, Any], tokenizer_folder: Path
    ) -> "IdTemplate":
        """Build the template of an export. `stored` is all of its `template.json`."""
        tokenizer = None
        if record.first_id:  # Any ids before the markers and codes are a tokenizer's.
            tokenizer = load_tokenizer(tokenizer_folder)
        layout = RowLayout(record, tokenizer)
        return cls(layout, codec_record, length=stored.get("length"), in_chat=stored.get("in_chat", False))

    @property
    def tokenizer(self) -> Any:
        return self._layout.tokenizer

    @property
    def end_id(self) -> int | None:
        return self._find_id_beside_audio(1)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = stack_id_rows(rows, self.pad_id, self._length)
        if "position_ids" in batch:
            batch["use_cache"] = CacheOff()
        return batch

    def prompt(self, text: str | None = None, codes: Any = None, **fields: Any) -> list[int]:
        """Return the ids of a row, up to the first of its parts that is not given.

        `codes` is `[codebooks, frames]`. `fields` stand for a sample's JSON in the wording of the text. If
        the export's trainer wraps its rows in a chat, the prompt is wrapped in the same way.
        """
        row = [token_id for turn in self._context for token_id in turn]
        row += self._build_row(text, codes, fields)
        if self._in_chat:
            return wrap_in_chat(row, self._record, self.tokenizer, is_whole=codes is not None)
        return row

    def next_ids(self, ids: Any) -> list[int]:
        record = self._record
        # The -1 in front is no audio, so the search from the end always finds an id.
        is_not_audio = np.append(-1, to_array(ids)) < record.audio_offset
        audio_length = int(is_not_audio[::-1].argmax())
        next_codebook = audio_length % record.codebooks

        first_id = int(self._layout.codebook_offsets[next_codebook])
        allowed = list(range(first_id, first_id + record.codebook_size))
        has_whole_frames = audio_length > 0 and next_codebook == 0
        if has_whole_frames and self.end_id is not None:
            allowed.append(self.end_id)
        return allowed

    def codes(self, ids: Any, *, trim: bool = False) -> np.ndarray:
        record = self._record
        offsets = self._layout.codebook_offsets
        row = to_one_row(ids, axes=1)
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

    def _make_turn(self, text: str | None, codes: Any, fields: dict[str, Any]) -> list[int]:
        if codes is None or (text is None and self._record.text):
            raise UsageError("an earlier turn needs its text and its codes")
        return self._build_row(text, codes, fields)

    def _build_row(self, text: str | None, codes: Any, fields: dict[str, Any]) -> list[int]:
        """Return the ids of one sample's row, up to the first of its parts that is None."""
        record = self._record
        text_ids = None
        if text is not None:
            worded_text = word_prompt(text, fields, record.text, record.name)
            text_ids = self._layout.encode_texts([worded_text])[0]

        audio_ids = None
        if codes is not None:
            encoded_clips = self._layout.encode_audio([to_array(codes).T])
            if encoded_clips is None:
                raise UsageError(
                    f"codes must be [{record.codebooks}, frames] and below {record.codebook_size}"
                )
            audio_ids = encoded_clips[0]
        return self._layout.build_row(text_ids, audio_ids).tolist()

    def _count_context_ids(self, row: np.ndarray) -> int:
        """Return the number of the context's ids if the row begins with them, and else 0."""
        context_ids = [token_id for turn in self._context for token_id in turn]
        if row[: len(context_ids)].tolist() == context_ids:
            return len(context_ids)
        return 0

    def _find_last_audio(self, row: np.ndarray) -> tuple[int, int]:
        """Return the start and the end of the last audio in a row of ids.

        The markers round the audio decide. Where one is missing, the first or the last audio id does.
        """
        record = self._record
        end_of_codes = self._layout.codebook_offsets[-1] + record.codebook_size
        is_audio = (row >= record.audio_offset) & (row < end_of_codes)
        is_audio[: self._count_context_ids(row)] = False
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
