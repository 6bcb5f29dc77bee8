"""fairseq's manifest without a header: a root line, and then `path<TAB>samples`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from wdsproc.core.errors import UsageError
from wdsproc.corpus.recordings import RECORDINGS
from wdsproc.corpus.tables import Line, Record, is_blank

# Besides tabs, what a spreadsheet or an editor puts in their place.
_PADDING = ' \t\r\n,;|"'
_PATH = rf"[^\t]+?\.(?:{'|'.join(sorted(RECORDINGS))}|zip:\d+:\d+)"
_NUMBER = r"\d(?:[\d.,e+\xa0]*\d)?"
_ENTRY = re.compile(rf'[\s,;|"]*({_PATH})(?:[\s,;|"]+({_NUMBER}))?[\s,;|"]*', re.IGNORECASE)


def find_root(lines: Sequence[Line]) -> Line | None:
    """Of the lines above the first entry, the one most like a folder: the others are titles.

    It is line 0, and empty, if there is none. Without any entry this is no manifest, which gives None.
    """
    above = [(0, "")]
    for number, line in lines:
        if _ENTRY.fullmatch(line):
            return max(above, key=lambda each: (each[1].startswith(("/", ".")), "/" in each[1], each[0]))
        if "\t" not in line.strip(_PADDING):  # which would be a bad entry
            above.append((number, line.strip(_PADDING)))
    return None


def with_words(records: Iterable[Record], words: Iterable[Line], path: str) -> Iterator[Record]:
    """A `.wrd` has a line for each entry. Only their order links them."""
    for record, line in zip_longest(records, words):
        if not record and not line[1].strip():
            continue
        if not record or not line:
            raise UsageError(
                f"{path} has {'fewer' if record else 'more'} lines than its manifest has entries"
            )
        yield Record(record.line, {**record.values, "text": line[1].strip()}, record.fault)


def manifest_records(lines: Iterable[Line], root: Line) -> Iterator[Record]:
    for number, line in lines:
        if number <= root[0] or is_blank(line) or line.strip(_PADDING) == root[1]:
            continue
        if entry := _ENTRY.fullmatch(line):
            length = {"n_frames": entry[2]} if entry[2] else {}
            yield Record(number, {"audio": entry[1], **length})
        else:
            path = line.partition("\t")[0].strip()
            yield Record(number, {"audio": path}, "it is not a recording's path, a tab and a number")
