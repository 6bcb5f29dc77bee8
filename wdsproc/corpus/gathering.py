"""From a layout's utterances to the rows of shards.

Here each gets its speaker, loses what is dropped, and is checked against the whole. The pieces of a recording
then become one row, wherever they are listed.
"""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator

from wdsproc.core.errors import DataError
from wdsproc.corpus.checks import WholeChecks
from wdsproc.corpus.commands import is_command
from wdsproc.corpus.content import file_status, version_of_file
from wdsproc.corpus.origin import CorpusSource, is_watched
from wdsproc.corpus.utterances import (
    COMMAND,
    IN_PARQUET,
    FileLocation,
    Utterance,
    rejected,
    without_extension,
)
from wdsproc.storage.disk_map import DiskMap

_BYTES_OF_A_COMMAND = 1 << 20
# Other names that tables have for two fields which later commands read.
_ALIASES = {"wrd": "text", "words": "text", "spk": "speaker", "speaker_name": "speaker"}


def gathered(
    origin: CorpusSource,
    listed: Iterable[Utterance],
    checks: WholeChecks | None,
    left_out: Collection[int] = (),
) -> Iterator[Utterance]:
    """Yield the rows. `left_out` has the numbers of the repeats that an earlier pass has found."""
    pieces = DiskMap()
    for number, utterance in enumerate(listed):
        if number in left_out:
            continue
        _settle(origin, utterance)
        sound = _find_files(origin, utterance)
        if checks and sound:
            checks.add(number, utterance, sound)
        if is_watched(utterance.split):
            continue
        if utterance.fault:
            yield rejected(
                utterance.name, utterance.place, utterance.split, utterance.fault, utterance.fault_code
            )
        elif utterance.is_piece:
            pieces.add(f"{utterance.split}\0{utterance.audio}", utterance)
        else:
            yield utterance
    yield from map(_recording_of, pieces.groups())


def _settle(origin: CorpusSource, utterance: Utterance) -> None:
    """Give its text and its speaker the names under which they are stored."""
    metadata = utterance.metadata
    for alias in _ALIASES.keys() & metadata.keys():
        is_known = utterance.text if _ALIASES[alias] == "text" else utterance.speaker
        is_dropped = origin.dropper.drops(alias) or origin.dropper.would_drop(_ALIASES[alias])
        if isinstance(metadata[alias], str) and is_known is None and not is_dropped:
            metadata.setdefault(_ALIASES[alias], metadata[alias])
    if origin.settings.speaker_from == "folder" and utterance.audio and not is_command(utterance.audio):
        folder = os.path.dirname(origin.shown(os.path.abspath(utterance.audio)))
        metadata["speaker"] = os.path.basename(folder)
    utterance.metadata = origin.dropper.without_dropped(metadata)
    start, end = utterance.start, utterance.end
    if start is not None and end is not None and not 0 <= start < end and not utterance.fault:
        utterance.fault = f"it is empty, from {start:g} to {end:g} s"
        utterance.fault_code = "bad_segment"


def _find_files(origin: CorpusSource, utterance: Utterance) -> str | None:
    """Give the utterance its files, size and version. Return what stands for its sound, if known."""
    if not utterance.files and utterance.audio:
        is_output = is_command(utterance.audio)
        utterance.files = [
            FileLocation(utterance.audio, COMMAND) if is_output else FileLocation(utterance.audio)
        ]
    if utterance.files and utterance.files[0].form == IN_PARQUET:
        return None
    versions: list[tuple[int, int | str]] = []
    sounds = []
    for stored in utterance.files:
        if stored.form == COMMAND:
            versions.append((_BYTES_OF_A_COMMAND, stored.path))
            sounds.append(stored.path)
            continue
        origin.files.use(stored.path)
        try:
            status = file_status(stored.path)
        except DataError as error:
            utterance.fault = utterance.fault or error.detail
            continue
        versions.append(version_of_file(status))
        if stored.is_sound:
            # Only links to folders are followed: a cache stores equal clips as links to one file.
            folder, name = os.path.split(stored.path)
            sounds.append(f"{origin.files.real_folder(folder)}/{name} {stored.at}")
    if utterance.fault:
        return None
    sizes = [
        stored.at[1] if stored.at else size
        for stored, (size, _) in zip(utterance.files, versions, strict=True)
    ]
    utterance.size = sum(sizes)
    utterance.version = _version(utterance, versions)
    return "\0".join(sounds) or None


def _version(utterance: Utterance, files: list[tuple[int, int | str]]) -> str:
    """Spell out all that can change in a row. A piece's own part is added with its recording's list."""
    names = [(os.path.basename(stored.path), stored.name, stored.at) for stored in utterance.files]
    return ascii((names, files, None if utterance.is_piece else (utterance.stated, utterance.metadata)))


def _recording_of(pieces: list[Utterance]) -> Utterance:
    """Make the row of a recording that is stored whole, with the list of its pieces."""
    first = pieces[0]
    name = str(first.metadata.get("recording") or without_extension(posixpath.basename(first.audio)))
    listed = [(each.name, each.start, each.end, each.stated, each.channel, each.metadata) for each in pieces]
    recording = Utterance(
        name=name,
        audio=first.audio,
        metadata={"recording": name},
        place=first.place,
        split=first.split,
        files=first.files,
        size=first.size,
        version=f"({first.version}, {listed!a})",
        pieces=pieces,
    )
    for piece in pieces:
        piece.files = []
        piece.version = ""
    return recording
