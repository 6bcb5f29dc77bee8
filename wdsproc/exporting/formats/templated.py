"""What the formats of a language model's ids share: rows by a template, and its record beside them."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import UsageError
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, Format, PartResult, join_pieces, leave_out
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import Part, TokenFolder, identity
from wdsproc.folder.members import StoredSample
from wdsproc.folder.records import dump_record, to_plain
from wdsproc.sequences.filling import fill_rows
from wdsproc.sequences.fitting import fit_template, require_length
from wdsproc.sequences.rows import encode_samples, in_chunks
from wdsproc.sequences.template import TEMPLATE_FILE, TOKENIZER_FOLDER

_WELL_FILLED = 0.98


class IdRow(NamedTuple):
    """For each of its samples."""

    names: list[str]
    ids: list[np.ndarray]

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.ids))


class Templated(Format):
    OPTIONS = ("template", "tokenizer", "length", "pack")
    DEFAULT_LENGTH: int | None = None

    def __init__(self, tokens: TokenFolder, layout: FormatOptions) -> None:
        super().__init__(tokens, layout)
        if not layout.template:
            raise UsageError("this format holds a language model's ids, so it needs --template")
        self.length = self.DEFAULT_LENGTH if layout.length is None else layout.length
        require_length(self.length, layout.pack)
        self.rows, self.stream = fit_template(layout.template, layout.tokenizer, tokens.streams, tokens.warn)
        self.record, tokens.streams = self.rows.record, [self.stream]

    def settings(self) -> Any:
        return self.rows.digest, self.length, self.layout.pack

    @no_collection()
    def write(self, part: Part, files: PartFiles) -> PartResult:
        names, kept, others = [], [], []
        for chunk in in_chunks(self.tokens.samples(part)):
            for (shard, sample), ids in zip(chunk, self._ids([sample for _, sample in chunk]), strict=True):
                if isinstance(ids, str):
                    others.append((shard, sample.key, ids))
                else:
                    names.append(identity(sample))
                    kept.append(ids)
        lengths = list(map(len, kept))
        places = fill_rows(lengths, self.length or 0) if self.layout.pack else [[n] for n in range(len(kept))]
        if places:
            self.write_rows(
                part, [IdRow([names[n] for n in row], [kept[n] for n in row]) for row in places], files
            )
        return PartResult(len(kept), leave_out(others, files), [len(places), sum(lengths)])

    @no_collection()
    def write_once(self, files: PartFiles) -> None:
        if self.rows.tokenizer is not None:
            self.rows.tokenizer.save_pretrained(files.file(TOKENIZER_FOLDER))

    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        rows = {split: sum(each.facts[0] for _, each in made) for split, made in splits.items()}
        ids = sum(each.facts[1] for made in splits.values() for _, each in made)
        facts = {"rows": rows, "ids": ids, "vocab_size": self.record.vocab_size}
        if self.layout.pack and self.length:
            facts["filled"] = filled = ids / sum(rows.values()) / self.length
            if filled < _WELL_FILLED:
                self.tokens.note(
                    f"rows are only {filled:.1%} full: they need more or shorter samples, or more --length"
                )
        self.finish_rows(splits, rows, delivery, files)
        about = {"length": self.length, "pack": self.layout.pack}
        codec = {"recipe": self.stream.facts}
        files.file(TEMPLATE_FILE).write_bytes(dump_record(to_plain(self.record) | about | codec))
        return facts

    @abstractmethod
    def write_rows(self, part: Part, rows: Sequence[IdRow], files: PartFiles) -> None: ...

    @abstractmethod
    def finish_rows(
        self, splits: BySplit, rows: dict[str, int], delivery: Delivery, files: PartFiles
    ) -> None: ...

    def _ids(self, samples: Sequence[StoredSample]) -> list[np.ndarray | str]:
        found = encode_samples(
            self.rows, self.stream, samples, self.tokens.folder_state.recipe.caption_fields
        )
        most = self.length or np.inf
        return ["too_long" if not isinstance(ids, str) and len(ids) > most else ids for ids in found]


def list_samples(rows: Sequence[IdRow], files: PartFiles) -> None:
    """For the formats that hold only ids: a line for each row, with its samples and their bounds."""
    lines = (json.dumps({"id": row.names, "seq_lengths": row.lengths}) + "\n" for row in rows)
    files.piece("samples").write_text("".join(lines))


def join_samples(splits: BySplit, delivery: Delivery, files: PartFiles) -> None:
    for split, made in splits.items():
        join_pieces(f"{split}_samples.jsonl", "samples", made, delivery, files)
