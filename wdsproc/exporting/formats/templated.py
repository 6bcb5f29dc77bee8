"""What the formats of a language model's ids share: making rows by a template, and storing that template."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import UsageError
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import (
    Format,
    LeftOutSample,
    PartResult,
    PartsBySplit,
    WrittenPart,
    join_pieces,
    leave_out,
)
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import TokenFolders, read_sample_id
from wdsproc.folder.records import dump_record, to_plain
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.filling import fill_rows
from wdsproc.sequences.fitting import fit_template, require_fit, require_length
from wdsproc.sequences.grouping.members import Grouping
from wdsproc.sequences.id_rows import IdRowMaker
from wdsproc.sequences.layout import RowLayout
from wdsproc.sequences.rows import EncodedPassage, in_chunks
from wdsproc.sequences.survey import Measure, limit_length
from wdsproc.sequences.template import TEMPLATE_FILE, TOKENIZER_FOLDER

_WELL_FILLED = 0.98  # The user is told if packed rows are less full than this.


class NamedPassage(NamedTuple):
    """An encoded passage, and the ids of its samples. Those of `context` bear no loss."""

    context: list[str]
    samples: list[str]
    encoded: EncodedPassage


class Row(NamedTuple):
    """One row before any padding. Without `--pack` it has a single passage."""

    passages: list[NamedPassage]

    @property
    def names(self) -> list[str]:
        """The `id` of each passage, which is that of its first sample that bears a loss."""
        return [passage.samples[0] for passage in self.passages]

    @property
    def lengths(self) -> list[int]:
        return [passage.encoded.length for passage in self.passages]

    @property
    def ids(self) -> list[np.ndarray]:
        return [passage.encoded.arrays["input_ids"] for passage in self.passages]


class RowCounts(NamedTuple):
    """The number of a part's rows, and of the ids in them without padding."""

    rows: int
    ids: int


class RowTotals(Struct, omit_defaults=True):
    """What an export of rows adds to `--json`.

    Attributes:
        rows: The number of rows in each split.
        ids: The number of ids in all rows, without padding.
        filled: With `--pack`, the share of the rows that is not padding.
    """

    rows: dict[str, int]
    ids: int
    vocab_size: int
    filled: float | None = None


class Templated(Format[RowCounts]):
    """A format of a language model's rows. A subclass needs only `write_rows` and `finish_rows`.

    This class encodes, leaves out and packs the samples, and writes `template.json` and the tokenizer.

    Attributes:
        maker: The fitted template.
        length: The greatest number of ids in a row, or None if there is no limit.
    """

    OPTIONS: Sequence[str] = ("template", "tokenizer", "length", "pack")
    FACTS = RowCounts
    DEFAULT_LENGTH: int | None = None
    """The `length` if the user gives none."""

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        if not options.template:
            raise UsageError("this format holds a language model's ids, so it needs --template")
        self.length = self.DEFAULT_LENGTH if options.length is None else options.length
        require_length(self.length, options.pack)
        if self.length is not None:
            self.length = int(self.length)  # A numpy integer could not be stored as JSON.
        self.maker = fit_template(options.template, options.tokenizer, tokens.streams, warn=tokens.warn)
        self.grouping = Grouping.from_options(options.prompt_from, options.turns_of)
        require_fit(self.maker, pack=options.pack, joins_samples=bool(self.grouping))
        self.limits = limit_length(self.maker.limits, self.length)
        tokens.streams = self.maker.streams

    @abstractmethod
    def write_rows(self, part: Part, rows: Sequence[Row], files: PartFiles) -> None:
        """Write the rows of one part, of which there is at least one. `Format.write` has the rules."""

    @abstractmethod
    def finish_rows(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
        """Write the files that need all parts. `Format.finish` has the rules."""

    @property
    def layout(self) -> RowLayout:
        """The layout of a line of ids, for a format that can hold nothing else."""
        if not isinstance(self.maker, IdRowMaker):
            raise UsageError(f"the rows of {self.maker.name} are no single line of ids: use --format parquet")
        return self.maker.layout

    def describe_settings(self) -> object:
        return self.maker.digest, self.length, self.options.pack, self.grouping, self.limits

    def find_measure(self, index: Sequence[IndexRow]) -> Measure:
        return self.maker.measure

    @no_collection()
    def write(self, part: Part, files: PartFiles) -> PartResult[RowCounts]:
        left_out: list[LeftOutSample] = []
        passages = list(self._encode_part(part, left_out))
        lengths = [passage.encoded.length for passage in passages]
        if self.options.pack:
            numbers_by_row = fill_rows(lengths, self.length or 0)
            rows = [Row([passages[number] for number in numbers]) for numbers in numbers_by_row]
        else:
            rows = [Row([passage]) for passage in passages]
        if rows:
            self.write_rows(part, rows, files)
        return PartResult(
            samples=sum(len(passage.samples) for passage in passages),
            left_out=leave_out(left_out, files),
            facts=RowCounts(rows=len(rows), ids=sum(lengths)),
        )

    @no_collection()
    def write_once(self, files: PartFiles) -> None:
        if self.maker.tokenizer is not None:
            self.maker.tokenizer.save_pretrained(files.file(TOKENIZER_FOLDER))

    def finish(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> RowTotals:
        totals = self._sum_up(splits)
        if totals.filled is not None and totals.filled < _WELL_FILLED:
            self.tokens.note(
                f"rows are only {totals.filled:.1%} full: they need more or shorter samples, or more --length"
            )
        self.finish_rows(splits, delivery, files)

        files.file(TEMPLATE_FILE).write_bytes(dump_record(self.describe_rows()))
        return totals

    def describe_rows(self) -> dict[str, Any]:
        """Return the content of `template.json`."""
        export_settings = {"length": self.length, "pack": self.options.pack}
        codec_record = CodecRecord.from_folder(self.tokens.folder_states[0], self.maker.streams[0])
        return self.maker.describe() | export_settings | to_plain(codec_record)

    def _encode_part(self, part: Part, left_out: list[LeftOutSample]) -> Iterator[NamedPassage]:
        """Yield the passages that make a row, and add the samples that make none to `left_out`."""
        caption_fields = self.tokens.caption_fields(part)
        max_length = self.limits.max_length or math.inf
        for chunk in in_chunks(self.tokens.read_passages(part)):
            passages = [passage for _, _, passage in chunk if not isinstance(passage, str)]
            results = iter(self.maker.encode(passages, caption_fields))
            for shard, sample, passage in chunk:
                if isinstance(passage, str):
                    left_out.append(LeftOutSample(shard, sample.key, reason=passage))
                    continue
                encoded = next(results)
                if isinstance(encoded, str) or encoded.length > max_length:
                    reason = encoded if isinstance(encoded, str) else "too_long"
                    for lost in passage.samples[passage.context :]:
                        left_out.append(LeftOutSample(shard, lost.key, reason))
                    continue
                names = list(map(read_sample_id, passage.samples))
                yield NamedPassage(names[: passage.context], names[passage.context :], encoded)

    def _sum_up(self, splits: PartsBySplit[RowCounts]) -> RowTotals:
        totals = RowTotals(rows={}, ids=0, vocab_size=self.maker.vocab_size)
        for split, parts in splits.items():
            totals.rows[split] = count_rows(parts)
            totals.ids += sum(part.facts.ids for part in parts)
        if self.options.pack and self.length:
            totals.filled = totals.ids / sum(totals.rows.values()) / self.length
        return totals


def count_rows(parts: Sequence[WrittenPart[RowCounts]]) -> int:
    return sum(part.facts.rows for part in parts)


def write_sample_list(rows: Sequence[Row], files: PartFiles) -> None:
    """Write a line for each row with its samples' names and lengths, for a format that holds only ids."""
    lines = (json.dumps({"id": row.names, "seq_lengths": row.lengths}) + "\n" for row in rows)
    files.piece("samples").write_text("".join(lines))


def join_sample_lists(splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
    """Join what `write_sample_list` has written into `SPLIT_samples.jsonl`."""
    for split, parts in splits.items():
        join_pieces(f"{split}_samples.jsonl", label="samples", parts=parts, delivery=delivery, files=files)
