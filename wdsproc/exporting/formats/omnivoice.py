"""Write the tars of codes, their labels, and the `data.lst` that OmniVoice trains from.

    SPLIT/audios/shard-000000.tar    `KEY.npy` for each sample, int16 `[8, frames]`
    SPLIT/txts/shard-000000.jsonl    a label for each of those, whose `id` is the key
    SPLIT/data.lst                   for each tar: its path, its labels' path, its samples and its seconds

The trainer reads a tar with webdataset, and looks each key up among that tar's labels. So a key must come
through webdataset unchanged, and must occur only once in its tar.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import LeftOutSample, PartResult, PartsBySplit, leave_out
from wdsproc.exporting.formats.listed import Example, ListedFiles, estimate_text_tokens
from wdsproc.exporting.formats.omnivoice_languages import LANGUAGES
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import TokenFolders, read_sample_id
from wdsproc.samples.fields import safe_key
from wdsproc.samples.metadata import get_nonblank_value
from wdsproc.tar.writer import ShardWriter, make_array_chunks

_CODEBOOKS = 8
_MASK_ID = 1024
_PEAK = 0.9
_MAX_TOKENS = 8192  # The trainer drops a sample that does not fit into a batch of this size.
_MARKER_TOKENS = 10  # It puts these around the text, the language and the instruction.
# With sdpa attention, it drops samples outside this range of lengths. At some steps it leaves out the text.
_SDPA_TOKENS = range(50, 2001)
_OTHER_LABELS = ("instruct", "text_pinyin")
# The trainer cuts the lines of its list at spaces, and webdataset takes a tar's path for a URL.
_UNREADABLE_IN_PATH = re.compile(r"[\s#?]")
# A region is dropped from a language's code, except in `zh-HK`, which often stands for Cantonese.
_LANGUAGE_CODE = re.compile(r"(?!zh[-_]hk)([a-z]{2,3})(?:[-_][a-z]{2})?")


class _ListedTar(Struct, array_like=True):
    """What the list says of a tar: its number in its split, its samples, and the length of their sound."""

    number: int
    samples: int
    seconds: float


class OmniVoice(ListedFiles[list[_ListedTar]]):
    """Tars of codes, a file of JSON lines with the labels of each tar, and a list of both."""

    CODEC = "higgs"
    OPTIONS = ("parts",)
    FACTS = list[_ListedTar]
    MIN_FILES = 32  # Each worker of each rank needs a tar of its own. OmniVoice's script makes as many.
    SPLIT_FILES = r"([^/]+)/(?:audios/shard-\d{6,}\.tar|txts/shard-\d{6,}\.jsonl|data\.lst)"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        codebooks = self.stream.codebooks or 0
        if codebooks != _CODEBOOKS:
            command = "export" if codebooks > _CODEBOOKS else "tokenize into a new folder"
            raise UsageError(
                f"OmniVoice trains on {_CODEBOOKS} codebooks, but {tokens.url} has {codebooks}: "
                f"{command} with --codebooks {_CODEBOOKS}"
            )
        if (self.stream.codebook_size or 0) > _MASK_ID:
            raise UsageError(
                f"OmniVoice takes {_MASK_ID:,} codes in a codebook, but {tokens.url} has "
                f"{self.stream.codebook_size:,}: tokenize into a new folder with OmniVoice's own --weights"
            )
        if self.recipe.settings.get("peak") != _PEAK:
            raise UsageError(
                f"OmniVoice scales each clip's peak to {_PEAK} before it encodes it, but the tokens in "
                f"{tokens.url} were made without that: tokenize into a new folder with "
                "--normalize yes --whole-frames"
            )

    def find_reason_to_drop(self, example: Example) -> str | None:
        most_text_tokens = len(example.text.encode())  # At worst, each byte is a token.
        if _MARKER_TOKENS + most_text_tokens + example.frames > _MAX_TOKENS:
            return "too_long_for_trainer"
        return None

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:
        self._prefix = self.find_list_prefix(runner)
        for part in parts:
            folder = self._prefix + part.split
            unreadable = _UNREADABLE_IN_PATH.search(folder)
            if unreadable:
                raise UsageError(
                    f"OmniVoice cannot read a path that has {unreadable[0]!r}, as {folder} does: "
                    "choose another folder with -o"
                )
        usable_counts = runner.look_and_settle(parts, self._count_usable, _join_lists, list[int])
        self.plan_files(parts, usable_counts)

    def write(self, part: Part, files: PartFiles) -> PartResult[list[_ListedTar]]:
        left_out: list[LeftOutSample] = []
        written = []
        for number, examples in self.cut_into_files(part, self.read_examples(part, left_out)):
            written.append(self._write_tar(part.split, number, examples, files))
        samples = part.samples - len(left_out)
        return PartResult(samples=samples, left_out=leave_out(left_out, files), facts=written)

    def finish(self, splits: PartsBySplit[list[_ListedTar]], delivery: Delivery, files: PartFiles) -> None:
        for split, parts in splits.items():
            lines = []
            for part in parts:
                for tar in part.facts:
                    tar_path = self._prefix + _name_tar(split, tar.number)
                    labels_path = self._prefix + _name_labels(split, tar.number)
                    lines.append(f"{tar_path} {labels_path} {tar.samples} {tar.seconds:.3f}\n")
            files.file(f"{split}/data.lst").write_text("".join(lines), encoding="utf-8")
            self.tokens.note(
                f"{split} has {count(len(lines), 'tar')}, and OmniVoice needs one for each worker of each GPU"
            )

    def _count_usable(self, part: Part) -> list[int]:
        """Count the part's usable samples, and check their languages before any file is written."""
        usable = 0
        for example in self.read_examples(part, left_out=[]):
            self._find_language(example)
            usable += 1
            if example.frames not in _SDPA_TOKENS or _estimate_length(example) not in _SDPA_TOKENS:
                self.tokens.note(
                    "some samples may have under 50 or over 2,000 tokens: if you train with sdpa attention, "
                    "widen min_sample_tokens and max_sample_tokens, or OmniVoice drops them"
                )
        return [usable]

    def _write_tar(
        self, split: str, number: int, examples: Iterable[Example], files: PartFiles
    ) -> _ListedTar:
        """Write one tar and its labels."""
        keys: set[str] = set()
        seconds = 0.0
        with (
            files.file(_name_tar(split, number)).open("wb") as tar_file,
            files.file(_name_labels(split, number)).open("w", encoding="utf-8") as labels_file,
        ):
            tar = ShardWriter(tar_file)
            for example in examples:
                key = _choose_key(example.sample.key, taken=keys)
                keys.add(key)
                codes = self.stream.by_frame(example.sample).T  # [codebooks, frames]
                tar.add_chunks(make_array_chunks(f"{key}.npy", np.ascontiguousarray(codes, np.int16)))
                label = self._make_label(key, example)
                labels_file.write(json.dumps(label) + "\n")
                seconds += label["audio_duration"]
            tar.finish()
        return _ListedTar(number=number, samples=len(keys), seconds=seconds)

    def _make_label(self, key: str, example: Example) -> dict[str, Any]:
        """Return a sample's label. Its other fields stay out, as the trainer gives some names a meaning."""
        seconds = example.frames / self.recipe.frame_rate
        for recording in example.row.source.values():
            seconds = recording.samples / recording.rate
        label = {"id": key, "text": example.text, "audio_duration": seconds, "num_tokens": example.frames}
        language = self._find_language(example)
        if language:
            label["language_id"] = language
        for name in _OTHER_LABELS:
            value = get_nonblank_value(example.metadata, name)
            if isinstance(value, str):
                label[name] = value
        sample_id = read_sample_id(example.sample)
        if sample_id != key:
            label["original_id"] = sample_id
        return label

    def _find_language(self, example: Example) -> str | None:
        """Return the code of the sample's language, which the trainer puts into the prompt unchecked."""
        stated = get_nonblank_value(example.metadata, "language_id")
        if stated is not None:
            code = _parse_language(stated)
            if code is None:
                raise UsageError(
                    f"the language_id of {example.sample.key} is {stated!r}, but OmniVoice takes a code such "
                    "as en or yue: correct it with --metadata"
                )
            if code not in LANGUAGES:  # That is how a new language is taught.
                self.tokens.note(
                    f"OmniVoice does not know the language_id {code}, so it will train as a new one"
                )
            return code

        language = get_nonblank_value(example.metadata, "language")
        if language is None:
            return None
        code = _parse_language(language)
        if code in LANGUAGES:
            return code
        self.tokens.note(
            "samples whose `language` is none of OmniVoice's codes train without a language: "
            "give them a code in a column language_id of --metadata"
        )
        return None


def _parse_language(value: object) -> str | None:
    """Return `en` for `en`, `EN` or `en-US`, and None for a value that is no such code."""
    match = _LANGUAGE_CODE.fullmatch(str(value).strip().lower())
    if match is None:
        return None
    return match[1]


def _estimate_length(example: Example) -> int:
    """Estimate the number of tokens in the trainer's sequence for a sample."""
    return _MARKER_TOKENS + estimate_text_tokens(example.text) + example.frames


def _choose_key(stored_key: str, taken: set[str]) -> str:
    """Return a key that webdataset reads as it is written, with `~2` or the like if the tar has it."""
    plain_key = safe_key(stored_key)
    key = plain_key
    copy_number = 1
    while key in taken:
        copy_number += 1
        key = f"{plain_key}~{copy_number}"
    return key


def _join_lists(lists: Iterator[list[int]]) -> list[int]:
    return [number for numbers in lists for number in numbers]


def _name_tar(split: str, number: int) -> str:
    return f"{split}/audios/shard-{number:06d}.tar"


def _name_labels(split: str, number: int) -> str:
    return f"{split}/txts/shard-{number:06d}.jsonl"
