"""fairseq's manifest without a header: a root line, and then `path<TAB>samples`."""

import re
from collections.abc import Iterable, Iterator, Sequence

from wdsproc.formats.sources.recordings import RECORDINGS
from wdsproc.formats.sources.records import Line, Record, encoding_fault, is_blank

# Besides tabs, what a spreadsheet or an editor puts in their place.
_PADDING = ' \t\r\n,;|"'
_ENTRY = re.compile(
    rf'[\s,;|"]*([^\t]+?\.(?:{"|".join(RECORDINGS)}|zip:\d+:\d+))(?:[\s,;|"]+(\d+)(?:\.0+)?)?[\s,;|"]*',
    re.IGNORECASE,
)


def find_root(lines: Sequence[Line]) -> Line | None:
    """The line above the first entry, which is line 0 and empty if there is none. None without entries."""
    above = (0, "")
    for number, line in lines:
        if _ENTRY.fullmatch(line):
            return above
        if not is_blank(line) and not (above[0] and re.search(r"\S\t\S", line)):  # the last is a bad entry
            above = (number, line.strip(_PADDING))
    return None


def manifest_records(lines: Iterable[Line], root: Line) -> Iterator[Record]:
    for number, line in lines:
        if number <= root[0] or is_blank(line) or line.strip(_PADDING) == root[1]:
            continue
        if entry := _ENTRY.fullmatch(line):
            length = {"n_frames": entry[2]} if entry[2] else {}
            yield Record(number, {"audio": entry[1], **length}, encoding_fault(line))
        else:
            path = line.partition("\t")[0].strip()
            yield Record(number, {"audio": path}, "it is not a recording's path, a tab and a whole number")
