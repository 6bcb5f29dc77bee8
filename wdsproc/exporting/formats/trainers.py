"""The tables of text and codes that NeuTTS and Qwen3-TTS fine-tune from. Each tokenizes its own text."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import soundfile

from wdsproc.core.errors import UsageError, first_line
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, Format, PartResult, join_pieces, leave_out
from wdsproc.exporting.formats.json_types import storable
from wdsproc.exporting.formats.tables import ParquetFolder, list_column
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import Part, TokenFolder, identity
from wdsproc.folder.members import StoredSample
from wdsproc.samples.metadata import field_of
from wdsproc.sequences.fitting import choose_stream
from wdsproc.sequences.rows import find_reason_to_leave_out, in_chunks, read_transcript

_QWEN_RATE, _QWEN_CODEBOOKS = 24000, 16


class _Spoken(NamedTuple):
    name: str
    text: str
    metadata: Any
    codes: np.ndarray


class _CodeTable(Format):
    CODEC: str

    def __init__(self, tokens: TokenFolder, layout: FormatOptions) -> None:
        super().__init__(tokens, layout)
        self.stream = choose_stream(tokens.streams, [self.CODEC], "this format")
        tokens.streams = [self.stream]

    def spoken(self, part: Part, others: list[tuple[str, str, str]]) -> Iterator[_Spoken]:
        for shard, sample in self.tokens.samples(part):
            text, metadata = self._transcript(sample)
            if fault := find_reason_to_leave_out(text, sample, self.stream):
                others.append((shard, sample.key, fault))
            else:
                yield _Spoken(identity(sample), text, metadata, self.stream.by_frame(sample))

    def _transcript(self, sample: StoredSample) -> tuple[str, Any]:
        return read_transcript(sample, self.tokens.folder_state.recipe.caption_fields, self.stream.recording)


class NeuTts(_CodeTable, ParquetFolder):
    CODEC = "neucodec"

    def write(self, part: Part, files: PartFiles) -> PartResult:
        import pyarrow as pa

        others: list[tuple[str, str, str]] = []
        tables = (
            pa.table(
                {
                    "__key__": [storable(each.name) for each in chunk],
                    "text": [each.text for each in chunk],
                    "codes": list_column([each.codes[:, 0] for each in chunk]),
                }
            )
            for chunk in in_chunks(self.spoken(part, others))
        )
        self.write_tables(part, tables, files)
        return PartResult(part.samples - len(others), leave_out(others, files))

    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        self.write_card(
            splits, files, "Text and codes", ["`codes` has NeuCodec's, one a frame and with no offset."]
        )
        return {}


class Qwen3Tts(_CodeTable):
    CODEC = "qwen3tts"
    OPTIONS = ("ref_audio",)
    SPLIT_FILES = r"([^/]+)\.jsonl"

    def __init__(self, tokens: TokenFolder, layout: FormatOptions) -> None:
        super().__init__(tokens, layout)
        if (books := self.stream.facts and self.stream.facts.codebooks) != _QWEN_CODEBOOKS:
            raise UsageError(
                f"Qwen3-TTS trains on {_QWEN_CODEBOOKS} codebooks, but these tokens have {books}"
            )
        self.voice = layout.ref_audio and _voice(os.path.abspath(os.path.expanduser(layout.ref_audio)))

    def settings(self) -> Any:
        return self.voice

    def write(self, part: Part, files: PartFiles) -> PartResult:
        others: list[tuple[str, str, str]] = []
        with files.piece("lines").open("w") as file:
            for name, text, metadata, codes in self.spoken(part, others):
                if not isinstance(voice := self.voice or field_of(metadata, "ref_audio"), str):
                    raise UsageError(
                        f"the JSON of {name} has no ref_audio: name a file for all with --ref-audio"
                    )
                line = {"audio": name, "text": text, "ref_audio": voice, "audio_codes": codes.tolist()}
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
        return PartResult(part.samples - len(others), leave_out(others, files))

    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        for split, made in splits.items():
            join_pieces(f"{split}.jsonl", "lines", made, delivery, files)
        return {}


def _voice(path: str) -> str:
    try:
        rate = soundfile.info(path).samplerate
    except (soundfile.SoundFileError, OSError) as error:
        raise UsageError(f"--ref-audio {path} cannot be read: {first_line(error)}") from error
    if rate != _QWEN_RATE:
        raise UsageError(
            f"--ref-audio {path} is at {rate} Hz, and Qwen3-TTS's trainer takes only {_QWEN_RATE}"
        )
    return path
