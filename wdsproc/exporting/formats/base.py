"""What a format is. Adding one is a subclass in a module of its own, and a line in `registry.py`."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from wdsproc.corpus.splits import is_train
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import Part, TokenFolder
from wdsproc.folder.card import datasets_name

LEFT_OUT_FILE = "left_out.jsonl"


class PartResult(NamedTuple):
    """What has come of a part. `left_out` counts samples by reason, and `facts` is the format's own."""

    samples: int
    left_out: dict[str, int] = {}
    facts: Any = None


BySplit = dict[str, list[tuple[Part, PartResult]]]


class Format(ABC):
    """Parts are written by any worker of any rank, in any order. What passes between steps is JSON."""

    OPTIONS: Sequence[str] = ()
    """The fields of `FormatOptions` that it heeds."""
    LOOKS = False
    """Whether it must `look` at every part before it can write one."""
    PUSHES = False
    VALIDATION = "validation"
    SPLIT_FILES: str
    """A regular expression for the paths of a split's files, with the split's name as its first group."""

    def __init__(self, tokens: TokenFolder, layout: FormatOptions) -> None:
        self.tokens, self.layout = tokens, layout

    def settings(self) -> Any:
        """All that decides its bytes, beside the samples."""
        return self.layout

    def look(self, part: Part) -> Any:
        return None

    def settle(self, parts: Sequence[Part], looks: Iterator[Any]) -> Any:
        """The leader works out what all parts must agree on."""
        return None

    def adopt(self, parts: Sequence[Part], settled: Any) -> None:
        self.parts, self.settled = parts, settled

    @abstractmethod
    def write(self, part: Part, files: PartFiles) -> PartResult: ...

    def write_once(self, files: PartFiles) -> None:  # noqa: B027 - most have none
        """Files that depend on no sample."""

    @abstractmethod
    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        """The leader writes the files that need all parts. Returns more for `--json`."""

    def may_hold_out(self) -> bool:
        """Say whether a validation split of these tokens can only have been made by --holdout."""
        return self.VALIDATION not in map(self.tokens.folder_state.split_of, self.tokens.folder_state.planned)

    def find_leftovers(self, names: list[str], has_unrecorded_export: bool) -> list[str]:
        """Return those of these files that are named as if an export of the same splits had written them.

        This is how an export that has no record is noticed. A name proves nothing, so none is removed.
        `has_unrecorded_export` says that some of this export's own files are there without a record.
        """
        of_any_split = has_unrecorded_export and self.tokens.has_all_splits
        splits = set(map(self.tokens.split_of, self.tokens.shards))
        if any(map(is_train, splits)) and self.may_hold_out():
            splits.add(self.VALIDATION)
        spellings = set(map(datasets_name, splits))

        leftovers = []
        for name in names:
            match = re.fullmatch(self.SPLIT_FILES, name)
            if of_any_split:
                if match or name == LEFT_OUT_FILE:
                    leftovers.append(name)
            elif match and datasets_name(match[1]) in spellings:
                leftovers.append(name)
        return leftovers


def leave_out(samples: Sequence[tuple[str, str, str]], files: PartFiles) -> dict[str, int]:
    """Name each by its shard, key and reason, and count the reasons."""
    if samples:
        lines = (
            json.dumps({"shard": shard, "key": key, "reason": why}) + "\n" for shard, key, why in samples
        )
        files.piece(LEFT_OUT_FILE).write_text("".join(lines))
    return dict(Counter(reason for *_, reason in samples))


def join_pieces(
    name: str, label: str, parts: Sequence[tuple[Part, PartResult]], delivery: Delivery, files: PartFiles
) -> None:
    with files.file(name).open("wb") as file:
        file.writelines(delivery.pieces(label, (part.number for part, _ in parts)))
