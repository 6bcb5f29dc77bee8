"""Write the tables of text and codes that NeuTTS and Qwen3-TTS fine-tune from.

Each of these trainers tokenizes the text itself, so neither format needs a template.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
import soundfile

from wdsproc.core.errors import UsageError, first_line
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import (
    Facts,
    Format,
    LeftOutSample,
    PartResult,
    PartsBySplit,
    join_pieces,
    leave_out,
)
from wdsproc.exporting.formats.json_types import escape_surrogates
from wdsproc.exporting.formats.tables import ParquetFolder, make_list_column
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import TokenFolders, read_sample_id
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.samples.metadata import get_field
from wdsproc.sequences.matching import choose_stream
from wdsproc.sequences.rows import SampleSize, find_reason_to_leave_out, in_chunks, read_transcript
from wdsproc.sequences.survey import Measure

_QWEN_SAMPLE_RATE = 24000
_QWEN_CODEBOOKS = 16
_QWEN_MEL_HOP = 256  # Its trainer stacks the references' mel frames, of which it takes one every 256 samples.
# NeuTTS's trainer drops a text that has a digit, a currency sign or an acronym, or that ends in no such mark.
_NEUTTS_DROPS = re.compile(r"[\d£$]|[A-Z]{2}|(?:[a-zA-Z]\.){2}")
_NEUTTS_LAST_MARKS = (".", ",", "?", "!")


class _TranscribedSample(NamedTuple):
    """A sample's id, its caption, its JSON, and its codes `[frames, codebooks]`."""

    name: str
    text: str
    metadata: Any
    codes: np.ndarray


class _TextAndCodes(Format[Facts], Generic[Facts]):
    """A format that pairs each sample's caption with the codes of one particular codec."""

    CODEC: str

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        self.stream = choose_stream(tokens.streams, [self.CODEC], needed_by="this format")
        tokens.streams = [self.stream]

    def find_measure(self, index: Sequence[IndexRow]) -> Measure:
        def measure(samples: Sequence[StoredSample], caption_fields: Sequence[str]) -> list[SampleSize | str]:
            results = [self._transcribe(sample, caption_fields) for sample in samples]
            return [result if isinstance(result, str) else SampleSize(length=1) for result in results]

        return measure

    def read_transcribed(self, part: Part, left_out: list[LeftOutSample]) -> Iterator[_TranscribedSample]:
        """Yield the part's samples that have both text and codes, and add the others to `left_out`."""
        caption_fields = self.tokens.caption_fields(part)
        for shard, sample in self.tokens.read_samples(part):
            result = self._transcribe(sample, caption_fields)
            if isinstance(result, str):
                left_out.append(LeftOutSample(shard, sample.key, reason=result))
            else:
                yield result

    def _transcribe(self, sample: StoredSample, caption_fields: Sequence[str]) -> _TranscribedSample | str:
        """Return the sample with its text as the trainer takes it, or the reason to leave it out."""
        text, metadata = read_transcript(sample, caption_fields, self.stream.recording)
        reason = find_reason_to_leave_out(text, sample, self.stream)
        if reason:
            return reason
        adapted_text = self.adapt_text(text)
        if adapted_text is None:
            return "dropped_text"
        return _TranscribedSample(
            name=read_sample_id(sample),
            text=adapted_text,
            metadata=metadata,
            codes=self.stream.by_frame(sample),
        )

    def adapt_text(self, text: str) -> str | None:
        """Return the text in the form that the trainer takes, or None if the trainer would drop it."""
        return text


class NeuTts(_TextAndCodes[None], ParquetFolder[None]):
    """Parquet with the columns `__key__`, `text` and `codes`."""

    CODEC = "neucodec"

    def adapt_text(self, text: str) -> str | None:
        """Mend the case and the last mark, neither of which changes the words that the trainer hears."""
        text = text.strip()
        if text.isupper():
            text = text.capitalize()
            self.tokens.note("texts in capitals were put in lower case, as NeuTTS's trainer drops them")
        if not text.endswith(_NEUTTS_LAST_MARKS):
            text += "."
            self.tokens.note(
                "texts without a last mark were given a full stop, as NeuTTS's trainer drops them"
            )
        if _NEUTTS_DROPS.search(text):
            return None
        return text

    def write(self, part: Part, files: PartFiles) -> PartResult[None]:
        left_out: list[LeftOutSample] = []
        chunks = in_chunks(self.read_transcribed(part, left_out))
        self.write_tables(part, map(self._make_table, chunks), files)
        return PartResult(samples=part.samples - len(left_out), left_out=leave_out(left_out, files))

    def finish(self, splits: PartsBySplit[None], delivery: Delivery, files: PartFiles) -> None:
        lines = ["`codes` has NeuCodec's, one a frame and with no offset."]
        self.write_card(splits, files, title="Text and codes", lines=lines)

    def _make_table(self, samples: Sequence[_TranscribedSample]) -> Any:
        import pyarrow as pa

        columns = {
            "__key__": [escape_surrogates(sample.name) for sample in samples],
            "text": [sample.text for sample in samples],
            "codes": make_list_column([sample.codes[:, 0] for sample in samples]),
        }
        return pa.table(columns)


class Qwen3Tts(_TextAndCodes[list[str]]):
    """A JSON line for each sample, with `audio`, `text`, `ref_audio` and `audio_codes`.

    The facts of a part are its first reference recording, once that part's others are known to fit it.
    """

    CODEC = "qwen3tts"
    OPTIONS = ("ref_audio",)
    FACTS = list[str]
    SPLIT_FILES = r"([^/]+)\.jsonl"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        codebooks = self.stream.recipe.codebooks if self.stream.recipe else None
        if codebooks != _QWEN_CODEBOOKS:
            raise UsageError(
                f"Qwen3-TTS trains on {_QWEN_CODEBOOKS} codebooks, but these tokens have {codebooks}"
            )
        self._ref_audio = options.ref_audio
        if self._ref_audio:
            self._ref_audio = os.path.abspath(os.path.expanduser(self._ref_audio))
            _count_mel_frames(self._ref_audio, called="--ref-audio")  # This refuses an unusable file.

    def describe_settings(self) -> object:
        return self._ref_audio

    def write(self, part: Part, files: PartFiles) -> PartResult[list[str]]:
        left_out: list[LeftOutSample] = []
        ref_audios: dict[str, None] = {}  # A dict keeps each path once, and in order.
        with files.piece("lines").open("w") as file:
            for sample in self.read_transcribed(part, left_out):
                ref_audio = self._ref_audio or get_field(sample.metadata, "ref_audio")
                if not isinstance(ref_audio, str):
                    raise UsageError(
                        f"the JSON of {sample.name} has no ref_audio: name a file for all with --ref-audio"
                    )
                ref_audios[ref_audio] = None
                line = {
                    "audio": sample.name,
                    "text": sample.text,
                    "ref_audio": ref_audio,
                    "audio_codes": sample.codes.tolist(),
                }
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
        paths = list(ref_audios)
        _require_one_length(paths)
        return PartResult(
            samples=part.samples - len(left_out), left_out=leave_out(left_out, files), facts=paths[:1]
        )

    def finish(self, splits: PartsBySplit[list[str]], delivery: Delivery, files: PartFiles) -> None:
        for split, parts in splits.items():
            _require_one_length([path for part in parts for path in part.facts])
            join_pieces(f"{split}.jsonl", label="lines", parts=parts, delivery=delivery, files=files)


def _require_one_length(ref_audios: list[str]) -> None:
    """Refuse reference recordings that Qwen3-TTS's trainer could not put into one batch.

    A single recording fits itself, so it is not opened, and may lie on the trainer's machine.
    """
    paths = list(dict.fromkeys(ref_audios))
    if len(paths) < 2:
        return
    first_frames = _count_mel_frames(paths[0], called="the ref_audio")
    for path in paths[1:]:
        if _count_mel_frames(path, called="the ref_audio") != first_frames:
            raise UsageError(
                f"Qwen3-TTS's trainer cannot batch references of different lengths, such as {paths[0]} and "
                f"{path}: name one file for all with --ref-audio"
            )


def _count_mel_frames(path: str, called: str) -> int:
    """Return the trainer's number of frames for a reference recording, or refuse one that it cannot use."""
    try:
        info = soundfile.info(path)
    except (soundfile.SoundFileError, OSError) as error:
        raise UsageError(f"{called} {path} cannot be read: {first_line(error)}") from error
    if info.samplerate != _QWEN_SAMPLE_RATE:
        raise UsageError(
            f"{called} {path} is at {info.samplerate} Hz, "
            f"and Qwen3-TTS's trainer takes only {_QWEN_SAMPLE_RATE}"
        )
    return info.frames // _QWEN_MEL_HOP
