"""fairseq's manifest, which has no header: a line with the root folder, and then `path<TAB>samples`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus.reading.recordings import RECORDING_EXTENSIONS
from wdsproc.corpus.tables.lines import Line, is_blank
from wdsproc.corpus.tables.records import Record

# These are tabs, and what a spreadsheet or an editor may put in their place.
_PADDING = ' \t\r\n,;|"'
_PATH = rf"[^\t]+?\.(?:{'|'.join(sorted(RECORDING_EXTENSIONS))}|zip:\d+:\d+)"
_NUMBER = r"\d(?:[\d.,e+\xa0]*\d)?"
_ENTRY = re.compile(rf'[\s,;|"]*({_PATH})(?:[\s,;|"]+({_NUMBER}))?[\s,;|"]*', re.IGNORECASE)


class RootLine(NamedTuple):
    """The line that names the folder where the paths start. Without one, it is line 0 and has no folder."""

    number: int
    folder: str


def find_root_line(lines: Sequence[Line]) -> RootLine | None:
    """Return the line above the first entry that is most like a folder. Any others there are titles.

    Return None if there is no entry at all, as the file is then no manifest.
    """
    candidates = [RootLine(number=0, folder="")]
    for number, line in lines:
        if _ENTRY.fullmatch(line):
            return max(candidates, key=_likeness_to_a_folder)
        text = line.strip(_PADDING)
        if "\t" not in text:  # A line with a tab is a bad entry.
            candidates.append(RootLine(number=number, folder=text))
    return None


def _likeness_to_a_folder(line: RootLine) -> tuple[bool, bool, int]:
    """Return a sort key that prefers the start of a path, then any slash, and then the later line."""
    return line.folder.startswith(("/", ".")), "/" in line.folder, line.number


def parse_manifest(lines: Iterable[Line], root: RootLine) -> Iterator[Record]:
    """Yield a record with `audio`, and perhaps `n_frames`, for each line below the root line."""
    for number, line in lines:
        # Manifests that were joined end to end repeat their root line.
        if number <= root.number or is_blank(line) or line.strip(_PADDING) == root.folder:
            continue
        entry = _ENTRY.fullmatch(line)
        if entry:
            values = {"audio": entry[1]}
            if entry[2]:
                values["n_frames"] = entry[2]
            yield Record(number, values)
        else:
            path = line.partition("\t")[0].strip()
            yield Record(number, {"audio": path}, fault="it is not a recording's path, a tab and a number")


def transcripts_path(manifest_path: str) -> str:
    """Return where the transcripts of a manifest lie, if it has any: `train.wrd` for `train.tsv`."""
    return f"{os.path.splitext(manifest_path)[0]}.wrd"


def add_transcripts(records: Iterable[Record], word_lines: Iterable[Line], path: str) -> Iterator[Record]:
    """Give each record its line of the `.wrd` file at `path` as its text.

    Only their order links the two, so raise UsageError if their numbers differ.
    """
    for record, line in zip_longest(records, word_lines):
        if line is None:
            raise UsageError(f"{path} has fewer lines than its manifest has entries")
        text = line[1].strip()
        if record is not None:
            yield Record(record.line, {**record.values, "text": text}, record.fault)
        elif text:  # Blank lines may follow the last transcript.
            raise UsageError(f"{path} has more lines than its manifest has entries")
