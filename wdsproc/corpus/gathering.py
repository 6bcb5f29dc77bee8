"""From a corpus's utterances to rows. The pieces of a recording become one row, wherever they are listed."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from wdsproc.core.errors import DataError
from wdsproc.corpus.commands import file_read_by, is_command, output_of
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.recordings import recording_extension
from wdsproc.corpus.rows import Content, Row, bad_row, file_versions, read_file
from wdsproc.corpus.utterances import Utterance, without_extension
from wdsproc.storage.spill import Spill

_FOLDERS_ABOVE = 3
_BYTES_OF_A_COMMAND = 1 << 20


def gathered(origin: Origin, listed: Iterable[Utterance | Row]) -> Iterator[Row]:
    """An utterance's `audio` is a path that can be opened, or a command."""
    pieces = Spill()
    for each in listed:
        if isinstance(each, Row):
            yield each
            continue
        each.metadata = {name: value for name, value in each.metadata.items() if not origin.drops(name)}
        origin.files.use(each.audio)
        if (
            each.start is not None
            and each.end is not None
            and not 0 <= each.start < each.end
            and not each.fault
        ):
            yield bad_row(
                each.name,
                each.place,
                each.split,
                f"it is empty, from {each.start:g} to {each.end:g} s",
                "bad_segment",
            )
        elif each.fault:
            yield bad_row(each.name, each.place, each.split, each.fault)
        elif each.is_piece:
            pieces.add(f"{each.split}\0{each.audio}", each)
        else:
            yield from _rows([each])
    for group in pieces.groups():
        unique: dict[str, Utterance] = {}
        for each in group:  # lhotse lists a supervision in every cut that it overlaps
            span = [seconds and round(seconds, 5) for seconds in (each.start, each.end)]
            if unique.setdefault(ascii([span, each.channel, each.metadata]), each) is not each:
                origin.leave_out(f"{each.name} ({each.place})", "being listed before", "segment")
        yield from _rows(list(unique.values()))


def _rows(group: list[Utterance]) -> Iterator[Row]:
    first = group[0]
    try:
        (version,) = (
            [(_BYTES_OF_A_COMMAND, first.audio)] if is_command(first.audio) else file_versions([first.audio])
        )
    except DataError as error:
        yield from (bad_row(each.name, each.place, each.split, error.detail) for each in group)
        return
    row = Row(
        first.name,
        first.place,
        first.split,
        version[0],
        (version, first.metadata),
        partial(_load, first.audio, first.metadata),
    )
    if first.is_piece:
        name = str(first.metadata.get("recording") or without_extension(posixpath.basename(first.audio)))
        listed = [
            (each.name, each.start, each.end, each.stated, each.channel, each.metadata) for each in group
        ]
        load = partial(_load, first.audio, {"recording": name})
        row = replace(row, name=name, version=(version, listed), load=load, pieces=group)
    yield row


def _load(audio: str, metadata: dict[str, object]) -> Content:
    data = output_of(audio) if is_command(audio) else read_file(audio)
    return Content({recording_extension(audio, data): data}, metadata)


class Locator:
    """Finds the files that a manifest names, whose paths start wherever its recipe was run."""

    def __init__(self, origin: Origin, manifest: str) -> None:
        self.origin, folder = origin, os.path.dirname(os.path.abspath(manifest))
        above = [os.path.normpath(os.path.join(folder, *[".."] * n)) for n in range(1, _FOLDERS_ABOVE + 1)]
        self.bases: Sequence[str] = [origin.root] if origin.root else [folder, *above, os.getcwd()]
        self._gone: list[str] | None = None

    def __call__(self, utterance: Utterance) -> Utterance:
        if utterance.fault:
            return utterance
        if is_command(utterance.audio) and (read := file_read_by(utterance.audio)):
            # The command's output has one channel, which is all that a segment can name.
            utterance.audio, utterance.channel = read[0], read[1] or utterance.channel
        if is_command(utterance.audio):
            if not self.origin.run_commands:
                utterance.fault = (
                    f"its sound comes from `{utterance.audio}`: if you trust that, pass --run-commands"
                )
        elif found := self.find(utterance.audio):
            utterance.audio = found
        else:
            utterance.fault = (
                f"{utterance.audio} does not exist: pass --root with the folder that it starts from"
            )
        return utterance

    def find(self, path: str) -> str | None:
        """lhotse's recipes put a corpus in `download/NAME/`. With `--root`, any leading folders may go.

        They are the same for all rows, or a missing file would be taken for another of its name.
        """
        parts = path.replace("\\", "/").split("/")
        skips = range(len(parts)) if self.origin.root else (0, 1, 2) if parts[0] == "download" else (0,)
        for skip in (n for n in skips if not n or self._gone in (None, parts[:n])):
            places = (os.path.join(base, "/".join(parts[skip:])) for base in self.bases)
            if found := next(filter(os.path.isfile, places), None):
                if skip and self._gone is None:
                    self._gone = parts[:skip]
                    self.origin.note(f"{path} is taken to be {found}, and the others likewise")
                return os.path.normpath(found)
        return None
