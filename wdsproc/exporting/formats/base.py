r"""What an export format must do. A new one is a module in this folder, and a line in `../registry.py`.

An export's samples are divided into parts, each from one split. A format is called in this order:

    __init__      on every rank                    Check the options and the streams.
    prepare       on every rank                    Optional: agree on what all parts must know.
    write         on any worker, once a part       Write the part's files, or its pieces of shared files.
    write_once    on any worker, once              Optional: write files that depend on no sample.
    finish        on the leader                    Join the pieces, and write files that need all parts.

A piece here is one part's share of a file that `finish` joins.

Parts are written in any order, by other processes, and perhaps by an earlier run that was killed. So:

- What `__init__` and `prepare` set on `self` is seen by all later calls. What `write` sets there is lost:
  it reaches `finish` only as a piece, or as the `facts` of the `PartResult`.
- Write only to the paths that `files` gives. Two parts must not write a whole file of the same name.
- The same part must always give the same bytes.
- Put the split's name in each path, so that splits can be exported to one folder by separate commands. A
  file that all splits share must have the same bytes in each command, or the second command is refused.

Choosing samples, `--holdout`, `--mix`, `--metadata`, ranks, resuming, S3 and `--overwrite` then work without
any code in the format. Raise `UsageError` for options or streams that do not fit, and `DataError` for a bad
sample. Tell the user anything else with `self.tokens.note`.

This is a whole format, `frame_counts.py`. It writes a table for each split, with each sample's frames:

    from wdsproc.exporting.delivery import Delivery, PartFiles
    from wdsproc.exporting.formats.base import Format, PartResult, PartsBySplit, join_pieces
    from wdsproc.exporting.parts import Part

    class FrameCounts(Format[None]):
        def write(self, part: Part, files: PartFiles) -> PartResult[None]:
            stream = self.tokens.streams[0]
            with files.piece("lines").open("w", encoding="utf-8") as piece:
                for _shard, sample in self.tokens.read_samples(part):
                    codes = stream.by_frame(sample)  # [frames, codebooks]
                    piece.write(f"{sample.key}\t{len(codes)}\n")
            return PartResult(samples=part.samples)

        def finish(self, splits: PartsBySplit[None], delivery: Delivery, files: PartFiles) -> None:
            for split, parts in splits.items():
                join_pieces(f"{split}.tsv", label="lines", parts=parts, delivery=delivery, files=files)

Its line in the registry is `"frames": FormatEntry(codes="frame_counts:FrameCounts")`.

The example takes the first of the folder's streams, and names samples by their keys. A real format needs
more:

- To take exactly one stream of codes, call `sequences.matching.choose_stream` in `__init__`, and set
  `tokens.streams = [stream]`.
- A sample's id, caption and speaker are found like this:

      name = read_sample_id(sample)  # from exporting.tokens
      caption_fields = self.tokens.caption_fields(part)
      text, metadata = read_transcript(sample, caption_fields, stream.recording)  # from sequences.rows
      speaker = get_speaker(metadata)  # from samples.metadata

- To leave samples out, pass them to `leave_out` and override `find_measure`, as `trainers.py` does.
- For a total over all parts, subclass `Format[int]`, set `FACTS = int`, return `PartResult(..., facts=n)`,
  and add up `part.facts` in `finish`. `fairseq.py` also shows how to use `prepare`.
- For a file with a header, write the header to `files.file(name)`, and then `delivery.read_pieces(...)`.
- For a language model's rows, subclass `Templated`, as `memmap.py` does. For parquet files with a card,
  subclass `ParquetFolder`. For numbered files and a list of them, subclass `ListedFiles`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from wdsproc.corpus.splits import is_train
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.folder.card import name_for_datasets
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.sequences.grouping.members import Grouping
from wdsproc.sequences.rows import PassageLimits
from wdsproc.sequences.survey import Measure

LEFT_OUT_FILE = "left_out.jsonl"

Facts = TypeVar("Facts")
"""The type of the record in which a format's `write` tells its `finish` about a part, or None."""


class PartResult(Struct, Generic[Facts], array_like=True):
    """What `Format.write` returns for a part. It is stored as JSON, so that a rerun can skip the part.

    Attributes:
        samples: The number of samples that were written.
        left_out: The number of the part's other samples by reason, as `leave_out` returns it.
        facts: The format's own record, of the type `Format.FACTS`.
    """

    samples: int
    left_out: dict[str, int] = {}
    facts: Facts = None  # type: ignore[assignment]


@dataclass(frozen=True)
class WrittenPart(Generic[Facts]):
    """What `Format.finish` is told of a part: its `Part.number`, and what `write` has returned for it."""

    number: int
    samples: int
    facts: Facts


PartsBySplit = dict[str, list[WrittenPart[Facts]]]
"""Each split's parts in order. A part of which no sample was written is absent, and so is an empty split."""


class LeftOutSample(NamedTuple):
    """A sample that a format cannot use. `reason` is a key of `sequences.rows.LEFT_OUT_REASONS`."""

    shard: str
    key: str
    reason: str


class Format(ABC, Generic[Facts]):
    """One way of writing an export's samples as files. A subclass needs only `write` and `finish`.

    The subclass's name is stored in the records of its exports, so it must not change after a release.

    Attributes:
        tokens: The shards and streams to export. A format that writes fewer streams than it is given
            narrows `tokens.streams` in its `__init__`.
        options: The options of the command. Only those in `OPTIONS` can differ from their defaults.
        grouping: How samples are put together in a passage, if a row has several.
        limits: What a passage may hold.
    """

    OPTIONS: Sequence[str] = ()
    """The fields of `FormatOptions` that the format takes. The user is stopped from giving any other."""
    FACTS: type[Facts] | None = None
    """The type of `PartResult.facts`, such as a `msgspec.Struct`. A subclass of `Format[X]` sets it to X."""
    LOOKS = False
    """Whether `prepare` calls `look_and_settle`, which the progress bar counts as another pass."""
    PUSHES = False
    """Whether `--push` can upload the export, which takes the parquet files and card of `ParquetFolder`."""
    VALIDATION = "validation"
    """The name of the split that `--holdout` makes."""
    SPLIT_FILES: str | None = None
    """A regular expression for the paths of a split's files, with the split's name as its first group.

    With it, an export stops at files that no export is known to have written, and that a trainer would take
    for a part of the new one. See `find_leftovers`.
    """

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        self.tokens = tokens
        self.options = options
        self.grouping: Grouping | None = None
        self.limits = PassageLimits()

    def find_measure(self, index: Sequence[IndexRow]) -> Measure | None:
        """Return a function that says which samples `write` would leave out, if it leaves out any.

        `--mix` counts only the other samples, so that each folder gets its share of what is written.
        The function is for the samples of one shard, and `index` has their rows.
        """
        return None

    def describe_settings(self) -> object:
        """Return all that decides the format's bytes, beside the samples.

        The value's `repr` must be the same on every rank and in every run. A rerun takes up unfinished work
        only if that `repr` has not changed.
        """
        return self.options

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:  # noqa: B027 - it is optional
        """Work out what all parts must agree on before any is written, and keep that on `self`.

        Every rank calls this. Use `runner.settle` for what the leader can decide alone, as from the indexes,
        and `runner.look_and_settle` for what takes a look at every sample.
        """

    @abstractmethod
    def write(self, part: Part, files: PartFiles) -> PartResult[Facts]:
        """Write the samples that `self.tokens.read_samples(part)` yields.

        `files.file(name)` is a whole file of the export. `files.piece(label)` is this part's piece of a file
        that `finish` puts together. A sample need not have every stream.
        """

    def write_once(self, files: PartFiles) -> None:  # noqa: B027 - it is optional
        """Write the files that depend on no sample, such as a tokenizer."""

    @abstractmethod
    def finish(self, splits: PartsBySplit[Facts], delivery: Delivery, files: PartFiles) -> Struct | None:
        """Write the files that need all parts, with `join_pieces` or from `delivery.read_pieces`.

        Pieces are no part of the export unless they are copied here. If a record is returned, its fields
        join what `--json` prints.
        """

    def may_hold_out(self) -> bool:
        """Say whether a validation split of these tokens can only have been made by --holdout."""
        return self.VALIDATION not in map(self.tokens.stored_split_of, self.tokens.places)

    def find_leftovers(self, names: list[str], has_unrecorded_export: bool) -> list[str]:
        """Return those of these files that are named as if an export of the same splits had written them.

        This is how an export that has no record is noticed. A name proves nothing, so none is removed.
        `has_unrecorded_export` says that some of this export's own files are there without a record.
        """
        if self.SPLIT_FILES is None:
            return []
        any_split_counts = has_unrecorded_export and self.tokens.has_all_splits
        splits = set(map(self.tokens.split_of, self.tokens.shards))
        if any(map(is_train, splits)) and self.may_hold_out():
            splits.add(self.VALIDATION)
        spellings = set(map(name_for_datasets, splits))

        leftovers = []
        for name in names:
            match = re.fullmatch(self.SPLIT_FILES, name)
            if any_split_counts:
                if match or name == LEFT_OUT_FILE:
                    leftovers.append(name)
            elif match and name_for_datasets(match[1]) in spellings:
                leftovers.append(name)
        return leftovers


def leave_out(samples: Sequence[LeftOutSample], files: PartFiles) -> dict[str, int]:
    """Name a part's unusable samples in `left_out.jsonl`, and return the counts for `PartResult.left_out`."""
    if samples:
        lines = [json.dumps(sample._asdict()) + "\n" for sample in samples]
        files.piece(LEFT_OUT_FILE).write_text("".join(lines))
    return dict(Counter(sample.reason for sample in samples))


def join_pieces(
    name: str, *, label: str, parts: Sequence[WrittenPart[Any]], delivery: Delivery, files: PartFiles
) -> None:
    """Write the export's file `name` from the pieces of this label. Each of `parts` must have written one."""
    with files.file(name).open("wb") as file:
        file.writelines(delivery.read_pieces(label, [part.number for part in parts]))
