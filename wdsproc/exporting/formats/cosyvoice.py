"""Write the parquet files and the `data.list` that CosyVoice 2 and 3 train from.

    SPLIT/parquet_000000000.tar    a parquet file, whatever its name says, with up to 1,000 rows
    SPLIT/data.list                the path of each of those files

The trainer decodes each row's sound even if the row has tokens. So the sound is read again, from the
folder's tars or from its sources. The limits below are those of the trainer's published configurations.
"""

import io
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from msgspec import Struct, field

from wdsproc.core.errors import UsageError, require
from wdsproc.core.text import count
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import LeftOutSample, PartResult, PartsBySplit, leave_out
from wdsproc.exporting.formats.embeddings import EmbeddingSums
from wdsproc.exporting.formats.json_types import escape_surrogates
from wdsproc.exporting.formats.listed import Example, ListedFiles, estimate_text_tokens
from wdsproc.exporting.formats.tables import make_list_column
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import TokenFolders, read_sample_id
from wdsproc.folder.stored_shards import RecordingInfo
from wdsproc.runtime.tokenized_sound import TokenizedSound, keeps_audio
from wdsproc.samples.metadata import get_nonblank_value, get_speaker
from wdsproc.sequences.vocabulary import TextEncoder, load_tokenizer

_MODEL_BY_VERSION = {"v2": "CosyVoice 2", "v3": "CosyVoice 3"}
_MIN_SECONDS = 1
_MAX_SECONDS = 30  # CosyVoice's own script gives a longer clip no tokens, and the trainer then drops it.
_MIN_RATE = 16000
_MAX_TEXT_TOKENS = 200
# The trainer compares the text's tokens with the sound's length in steps of 10 ms.
_STEPS_PER_SECOND = 100
_MIN_TEXT_TOKENS_PER_STEP = 0.0005
_OFTEN_ONE_TOKEN = re.compile(r"[A-Za-z]+|\w{1,2}")
_END_OF_INSTRUCTION = "<|endofprompt|>"
_DEFAULT_INSTRUCTION = "You are a helpful assistant."
_ROWS_PER_GROUP = 32  # Only so many rows, with their sound, are in memory at once.
_SOURCES_ADVICE = "CosyVoice's files hold the sound: if the source has moved, name it with --sources"

Row = dict[str, Any]
"""The cells of one row, by column."""


class _Findings(Struct):
    """What the first pass has found in some parts: each part's number of usable samples, and embeddings."""

    usable_counts: list[int] = []
    embeddings: EmbeddingSums = field(default_factory=EmbeddingSums)


class CosyVoice(ListedFiles[list[int]]):
    """Parquet files with each sample's sound, text, speaker and tokens, and a list of those files."""

    CODEC = "s3"
    OPTIONS = ("parts", "tokenizer", "sources")
    FACTS = list[int]  # These are the numbers of the part's files.
    SPLIT_FILES = r"([^/]+)/(?:parquet_\d{9,}\.tar|data\.list)"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        require("pyarrow.parquet", "datasets", "--format cosyvoice")
        super().__init__(tokens, options)
        self._model = _MODEL_BY_VERSION.get(self.recipe.settings.get("version", ""))
        if self._model is None:
            raise UsageError(
                f"the tokens in {tokens.url} are from neither S3Tokenizer v2 nor v3: "
                f"tokenize into a new folder with --codec {self.CODEC}"
            )
        self._text_encoder = None
        if options.tokenizer is not None:
            tokenizer = load_tokenizer(options.tokenizer)
            self._text_encoder = TextEncoder(tokenizer, first_reserved_id=len(tokenizer), reserved_ids=())

        without_audio = [state for state in tokens.folder_states if not keeps_audio(state)]
        if options.sources is not None and len(without_audio) != 1:
            raise UsageError(
                "--sources needs exactly one folder that was made without --keep-audio, "
                f"but the export has {len(without_audio)}: leave it out, or export each folder by itself"
            )
        self._sounds = [
            TokenizedSound(state, options.sources, state.store.backend.transfer, advice=_SOURCES_ADVICE)
            for state in tokens.folder_states
        ]

    def describe_settings(self) -> object:
        if self._text_encoder is None:
            return self.options.parts
        return self.options.parts, self._text_encoder.digest

    def find_reason_to_drop(self, example: Example) -> str | None:
        recording = self._get_recording(example)
        seconds = self._count_kept_samples(example) / recording.rate
        if recording.rate < _MIN_RATE:
            return "low_sample_rate"
        if seconds < _MIN_SECONDS:
            return "too_short_for_trainer"
        if seconds > _MAX_SECONDS:
            return "too_long_for_trainer"
        steps = seconds * _STEPS_PER_SECOND
        max_text_tokens = min(_MAX_TEXT_TOKENS, steps)
        text_tokens = self._count_text_tokens(example, max_text_tokens)
        if text_tokens > max_text_tokens:
            return "text_too_long"
        if text_tokens / steps < _MIN_TEXT_TOKENS_PER_STEP:
            return "text_too_short"
        return None

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:
        self._prefix = self.find_list_prefix(runner)
        for folder, sound in enumerate(self._sounds):
            sound.prepare([self.tokens.places[shard].name for shard in self.tokens.shards_of(folder)])
        findings = runner.look_and_settle(parts, self._look, _merge_findings, _Findings)
        self._embeddings = findings.embeddings
        self.plan_files(parts, findings.usable_counts)

    def write(self, part: Part, files: PartFiles) -> PartResult[list[int]]:
        left_out: list[LeftOutSample] = []
        numbers = []
        for number, rows in self.cut_into_files(part, self._make_rows(part, left_out)):
            _write_parquet(rows, files.file(_name_file(part.split, number)))
            numbers.append(number)
        samples = part.samples - len(left_out)
        return PartResult(samples=samples, left_out=leave_out(left_out, files), facts=numbers)

    def finish(self, splits: PartsBySplit[list[int]], delivery: Delivery, files: PartFiles) -> None:
        for split, parts in splits.items():
            numbers = [number for part in parts for number in part.facts]
            lines = [f"{self._prefix}{_name_file(split, number)}\n" for number in numbers]
            files.file(f"{split}/data.list").write_text("".join(lines), encoding="utf-8")
            self.tokens.note(
                f"{split} has {count(len(lines), 'file')}, and CosyVoice repeats files unless it has one for "
                "each worker of each GPU (--parts N makes at least N)"
            )
        # Both versions have the same number of codes, so the wrong trainer would not notice.
        self.tokens.note(f"these tokens fit only {self._model}")
        if not self._embeddings.key_with:
            self.tokens.note("no sample has a utt_embedding, so the trainer computes them, with --onnx_path")

    def _look(self, part: Part) -> _Findings:
        """Count the part's usable samples, and add up their embeddings."""
        usable = 0
        embeddings = EmbeddingSums()
        scope = self._name_scope(part)
        for example in self.read_examples(part, left_out=[]):
            usable += 1
            embeddings.add_example(example, scope)
        return _Findings(usable_counts=[usable], embeddings=embeddings)

    def _name_scope(self, part: Part) -> str:
        """Name the part's folder and split. Two corpora can have one name for different speakers."""
        first_shard = next(iter(part.shards))
        return f"{self.tokens.places[first_shard].folder}/{part.split}"

    def _make_rows(self, part: Part, left_out: list[LeftOutSample]) -> Iterator[Row]:
        """Yield a row for each usable sample. A shard's rows wait without sound, and come as it is read."""
        scope = self._name_scope(part)
        for shard, examples in self.read_shards(part, left_out):
            place = self.tokens.places[shard]
            index_rows = {}
            waiting_rows = {}
            kept_samples = {}
            for example in examples:
                key = example.sample.key
                index_rows[key] = example.row
                waiting_rows[key] = self._make_row(example, place.name, scope)
                kept_samples[key] = self._count_kept_samples(example)
            if not index_rows:
                continue
            for key, clip in self._sounds[place.folder].read_shard(place.name, index_rows):
                row = waiting_rows.pop(key)
                row["audio_data"] = _encode_flac(clip.wave[: kept_samples[key]], clip.rate)
                yield row

    def _make_row(self, example: Example, shard_name: str, scope: str) -> Row:
        """Return all cells of a sample but its sound."""
        name = read_sample_id(example.sample)
        speaker = get_speaker(example.metadata)
        if speaker is None:
            speaker = name
        row: Row = {
            "utt": escape_surrogates(name),
            "audio_data": None,
            "wav": escape_surrogates(f"{shard_name}/{example.sample.key}"),
            "text": example.text,
            "spk": escape_surrogates(str(speaker)),
            **self._embeddings.make_cells(example, scope),
            "speech_token": self.stream.by_frame(example.sample)[:, 0].astype(np.int64),
        }
        if self._model == _MODEL_BY_VERSION["v3"]:
            row["instruct"] = _make_instruction(example)
        return row

    def _get_recording(self, example: Example) -> RecordingInfo:
        """Return what the index says of the sound that the sample's codes were made from."""
        if len(example.row.source) != 1:
            raise UsageError(
                f"{self.tokens.url} does not record which sound {example.sample.key} was made from, and "
                "CosyVoice's files need it: export the folder that `wdsproc tokenize` wrote"
            )
        return next(iter(example.row.source.values()))

    def _count_kept_samples(self, example: Example) -> int:
        """Return the length of the row's sound, which ends where its last token does at the latest.

        The tokenizer makes no token for a rest of under 10 ms. The trainer would pad that rest to a whole
        frame, and its flow model fails on a batch whose longest sound has more frames than tokens.
        """
        recording = self._get_recording(example)
        covered = math.floor(example.frames * recording.rate / self.recipe.frame_rate)
        return min(recording.samples, covered)

    def _count_text_tokens(self, example: Example, limit: float) -> int:
        """Count the text's tokens. Without a tokenizer, stop if it is in doubt whether they pass `limit`."""
        if self._text_encoder is not None:
            return len(self._text_encoder([example.text])[0])
        words = len(example.text.split())  # Each word is at least one token.
        if words > limit:
            return words
        if len(example.text.encode()) > limit:  # At worst, each byte is a token.
            raise UsageError(
                f"the text of {example.sample.key} may have more than the {int(limit)} tokens that "
                "CosyVoice's trainer takes: to have them counted, give --tokenizer the folder "
                "CosyVoice-BlankEN of its model"
            )
        if _OFTEN_ONE_TOKEN.fullmatch(example.text):
            return 1
        return estimate_text_tokens(example.text)


def _merge_findings(all_findings: Iterator[_Findings]) -> _Findings:
    merged = _Findings()
    for findings in all_findings:
        merged.usable_counts += findings.usable_counts
        merged.embeddings.add(findings.embeddings)
    merged.embeddings.require_all_or_none()
    return merged


def _make_instruction(example: Example) -> str:
    """Return the sentence that CosyVoice 3 puts before the text, with the marker that parts the two."""
    instruction = str(get_nonblank_value(example.metadata, "instruct") or _DEFAULT_INSTRUCTION).strip()
    if _END_OF_INSTRUCTION not in instruction:
        instruction += _END_OF_INSTRUCTION
    return escape_surrogates(instruction)


def _encode_flac(wave: np.ndarray, rate: int) -> bytes:
    """Return float32 `[samples]` as FLAC, with 16 bits if those hold it exactly, and else with 24.

    A sound that goes past full scale, as decoded MP3 can, is scaled down as the trainer itself would do.
    """
    peak = float(np.abs(wave).max())
    levels = np.rint(wave.astype(np.float64) / max(peak, 1.0) * 2**23)
    levels_24 = levels.clip(-(2**23), 2**23 - 1).astype(np.int32)
    subtype = "PCM_24" if (levels_24 % 256).any() else "PCM_16"
    buffer = io.BytesIO()
    # Of each int32, libsndfile keeps the highest bits.
    soundfile.write(buffer, levels_24 << 8, rate, subtype, format="FLAC")
    return buffer.getvalue()


def _write_parquet(rows: Iterator[Row], path: Path) -> None:
    """Write at least one row as a parquet file. FLAC does not shrink further, so nothing is compressed."""
    from pyarrow.parquet import ParquetWriter

    groups = iter(lambda: list(islice(rows, _ROWS_PER_GROUP)), [])
    tables = map(_make_table, groups)
    first_table = next(tables)
    with (
        path.open("wb") as file,
        ParquetWriter(
            file, first_table.schema, compression="none", use_dictionary=False, write_statistics=False
        ) as writer,
    ):
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)


def _make_table(rows: Sequence[Row]) -> Any:
    import pyarrow as pa

    columns = {}
    for name, first_cell in rows[0].items():
        cells = [row[name] for row in rows]
        columns[name] = make_list_column(cells) if isinstance(first_cell, np.ndarray) else cells
    return pa.table(columns)


def _name_file(split: str, number: int) -> str:
    return f"{split}/parquet_{number:09d}.tar"
