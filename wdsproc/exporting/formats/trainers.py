"""Write the tables of text and codes that NeuTTS and Qwen3-TTS fine-tune from.

Each of these trainers tokenizes the text itself, so neither format needs a template.
"""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import soundfile

from wdsproc.core.errors import UsageError, first_line
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import (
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
from wdsproc.exporting.tokens import TokenFolder, read_sample_id
from wdsproc.samples.metadata import get_field
from wdsproc.sequences.fitting import choose_stream
from wdsproc.sequences.rows import find_reason_to_leave_out, in_chunks, read_transcript

_QWEN_SAMPLE_RATE = 24000
_QWEN_CODEBOOKS = 16


class _TranscribedSample(NamedTuple):
    """A sample's id, its caption, its JSON, and its codes `[frames, codebooks]`."""

    name: str
    text: str
    metadata: Any
    codes: np.ndarray


class _TextAndCodes(Format[None]):
    """A format that pairs each sample's caption with the codes of one particular codec."""

    CODEC: str

    def __init__(self, tokens: TokenFolder, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        self.stream = choose_stream(tokens.streams, [self.CODEC], needed_by="this format")
        tokens.streams = [self.stream]

    def read_transcribed(self, part: Part, left_out: list[LeftOutSample]) -> Iterator[_TranscribedSample]:
        """Yield the part's samples that have both text and codes, and add the others to `left_out`."""
        caption_fields = self.tokens.folder_state.recipe.caption_fields
        for shard, sample in self.tokens.read_samples(part):
            text, metadata = read_transcript(sample, caption_fields, self.stream.recording)
            reason = find_reason_to_leave_out(text, sample, self.stream)
            if reason:
                left_out.append(LeftOutSample(shard, sample.key, reason))
            else:
                yield _TranscribedSample(
                    name=read_sample_id(sample),
                    text=text,
                    metadata=metadata,
                    codes=self.stream.by_frame(sample),
                )


class NeuTts(_TextAndCodes, ParquetFolder[None]):
    """Parquet with the columns `__key__`, `text` and `codes`."""

    CODEC = "neucodec"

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


class Qwen3Tts(_TextAndCodes):
    """A JSON line for each sample, with `audio`, `text`, `ref_audio` and `audio_codes`."""

    CODEC = "qwen3tts"
    OPTIONS = ("ref_audio",)
    SPLIT_FILES = r"([^/]+)\.jsonl"

    def __init__(self, tokens: TokenFolder, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        codebooks = self.stream.recipe.codebooks if self.stream.recipe else None
        if codebooks != _QWEN_CODEBOOKS:
            raise UsageError(
                f"Qwen3-TTS trains on {_QWEN_CODEBOOKS} codebooks, but these tokens have {codebooks}"
            )
        self._ref_audio = options.ref_audio
        if self._ref_audio:
            self._ref_audio = os.path.abspath(os.path.expanduser(self._ref_audio))
            _check_ref_audio(self._ref_audio)

    def describe_settings(self) -> object:
        return self._ref_audio

    def write(self, part: Part, files: PartFiles) -> PartResult[None]:
        left_out: list[LeftOutSample] = []
        with files.piece("lines").open("w") as file:
            for sample in self.read_transcribed(part, left_out):
                ref_audio = self._ref_audio or get_field(sample.metadata, "ref_audio")
                if not isinstance(ref_audio, str):
                    raise UsageError(
                        f"the JSON of {sample.name} has no ref_audio: name a file for all with --ref-audio"
                    )
                line = {
                    "audio": sample.name,
                    "text": sample.text,
                    "ref_audio": ref_audio,
                    "audio_codes": sample.codes.tolist(),
                }
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
        return PartResult(samples=part.samples - len(left_out), left_out=leave_out(left_out, files))

    def finish(self, splits: PartsBySplit[None], delivery: Delivery, files: PartFiles) -> None:
        for split, parts in splits.items():
            join_pieces(f"{split}.jsonl", label="lines", parts=parts, delivery=delivery, files=files)


def _check_ref_audio(path: str) -> None:
    """Refuse a reference recording that Qwen3-TTS's trainer could not use."""
    try:
        rate = soundfile.info(path).samplerate
    except (soundfile.SoundFileError, OSError) as error:
        raise UsageError(f"--ref-audio {path} cannot be read: {first_line(error)}") from error
    if rate != _QWEN_SAMPLE_RATE:
        raise UsageError(
            f"--ref-audio {path} is at {rate} Hz, and Qwen3-TTS's trainer takes only {_QWEN_SAMPLE_RATE}"
        )
