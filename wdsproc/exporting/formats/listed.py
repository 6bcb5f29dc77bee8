"""What the formats of OmniVoice and CosyVoice share: numbered files of samples, and a list of those files.

Each split has a folder of its own. The trainer reads the list, and gives whole files to its ranks and
workers. A first pass counts the usable samples of each part, so that each part knows its files' numbers.

    parts    |------------ 0 ------------|------- 1 -------|
    files    |--- 0 ---|--- 1 ---|-- 2 --|--- 3 ---|-- 4 --|
"""

import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from wdsproc.core.errors import UsageError
from wdsproc.exporting.formats.base import Facts, Format, LeftOutSample
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.folder.streams import token_field
from wdsproc.sequences.matching import choose_stream
from wdsproc.sequences.rows import SampleSize, find_reason_to_leave_out, read_transcript
from wdsproc.sequences.survey import Measure
from wdsproc.storage.registry import is_local

T = TypeVar("T")
MAX_SAMPLES_PER_FILE = 1000


class Example(NamedTuple):
    """A sample that has text and codes.

    Attributes:
        row: Its row of the index, with only the recording that the codes were made from.
        metadata: Its JSON.
        frames: The number of frames of its codes.
    """

    sample: StoredSample
    row: IndexRow
    text: str
    metadata: Any
    frames: int


class ListedFiles(Format[Facts]):
    """A format that pairs captions with the codes of one codec, in files that a list names.

    A subclass calls `plan_files` from its `prepare`, and `cut_into_files` from its `write`.
    """

    CODEC: str
    MIN_FILES = 1
    """The least number of files for a split that has enough samples. `--parts` can ask for more."""
    LOOKS = True

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        self.stream = choose_stream(tokens.streams, [self.CODEC], needed_by="this format")
        tokens.streams = [self.stream]
        if self.stream.recipe is None:
            raise UsageError(
                f"{tokens.url} does not record how its codes were made, so they may not fit this trainer: "
                f"make them with `wdsproc tokenize --codec {self.CODEC}`"
            )
        self.recipe = self.stream.recipe

    @abstractmethod
    def find_reason_to_drop(self, example: Example) -> str | None:
        """Return the key in `LEFT_OUT_REASONS` if the trainer would drop this example, or else None."""

    def find_measure(self, index: Sequence[IndexRow]) -> Measure:
        row_by_key = {row.key: row for row in index}

        def measure(samples: Sequence[StoredSample], caption_fields: Sequence[str]) -> list[SampleSize | str]:
            results = [self._examine(sample, row_by_key[sample.key], caption_fields) for sample in samples]
            return [result if isinstance(result, str) else SampleSize(length=1) for result in results]

        return measure

    def read_shards(
        self, part: Part, left_out: list[LeftOutSample]
    ) -> Iterator[tuple[str, Iterator[Example]]]:
        """Yield each shard's label and its usable samples, once for each copy. Add others to `left_out`."""
        caption_fields = self.tokens.caption_fields(part)

        def keep_usable(shard: str, stored: Iterator[tuple[IndexRow, StoredSample]]) -> Iterator[Example]:
            for row, sample in stored:
                result = self._examine(sample, row, caption_fields)
                if isinstance(result, str):
                    left_out.append(LeftOutSample(shard, sample.key, reason=result))
                else:
                    yield result

        for shard, stored in self.tokens.read_indexed_shards(part):
            yield shard, keep_usable(shard, stored)

    def read_examples(self, part: Part, left_out: list[LeftOutSample]) -> Iterator[Example]:
        """Yield the part's usable samples, and add the others to `left_out`."""
        for _, examples in self.read_shards(part, left_out):
            yield from examples

    def plan_files(self, parts: Sequence[Part], usable_counts: Sequence[int]) -> None:
        """Settle the size of each split's files, and the number of each part's first file."""
        totals: Counter[str] = Counter()
        for part, usable in zip(parts, usable_counts, strict=True):
            totals[part.split] += usable
        min_files = max(self.MIN_FILES, self.options.parts)
        self._file_sizes = {
            split: min(max(total // min_files, 1), MAX_SAMPLES_PER_FILE) for split, total in totals.items()
        }

        self._first_numbers = []
        file_counts: Counter[str] = Counter()
        for part, usable in zip(parts, usable_counts, strict=True):
            self._first_numbers.append(file_counts[part.split])
            file_counts[part.split] += math.ceil(usable / self._file_sizes[part.split])

    def cut_into_files(self, part: Part, items: Iterator[T]) -> Iterator[tuple[int, Iterator[T]]]:
        """Yield the number and the items of each of the part's files, given an item for each usable sample.

        Use up a file's items before you take the next file.
        """
        file_size = self._file_sizes[part.split]
        for number, first_item in enumerate(items, start=self._first_numbers[part.number]):
            yield number, chain([first_item], islice(items, file_size - 1))

    def find_list_prefix(self, runner: TaskRunner) -> str:
        """Return what the lists put before a file's path in the export.

        A trainer looks for a relative path in its working folder, and not beside the list. So the paths are
        absolute, unless the export is remote and its place on the trainer's disk is unknown.
        """
        url = runner.delivery.url
        if is_local(url):
            return os.path.join(os.path.abspath(url), "")
        self.tokens.note("the lists have relative paths: copy the export to a disk, and train in that folder")
        return ""

    def _examine(self, sample: StoredSample, row: IndexRow, caption_fields: Sequence[str]) -> Example | str:
        """Return the sample as an example, or the reason to leave it out."""
        text, metadata = read_transcript(sample, caption_fields, self.stream.recording)
        text = " ".join(text.split())
        reason = find_reason_to_leave_out(text, sample, self.stream)
        if reason:
            return reason
        own_source = {
            field: recording
            for field, recording in row.source.items()
            if token_field(field, self.stream.kind) == self.stream.field
        }
        example = Example(
            sample=sample,
            row=structs.replace(row, source=own_source),
            text=text,
            metadata=metadata,
            frames=len(self.stream.by_frame(sample)),
        )
        return self.find_reason_to_drop(example) or example


def estimate_text_tokens(text: str) -> int:
    """Estimate, on the high side, how many tokens Qwen's tokenizer makes of a text. Both trainers use it.

    It makes a token of each digit. Other ASCII counts a token for three bytes, and all else one for two.
    """
    digits = sum(character in "0123456789" for character in text)
    ascii_bytes = len(text.encode("ascii", errors="ignore"))
    other_bytes = len(text.encode()) - ascii_bytes
    return math.ceil(digits + (ascii_bytes - digits) / 3 + other_bytes / 2)
