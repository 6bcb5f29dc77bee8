"""Turning the utterances that a layout lists into the rows of shards.

Each utterance gets its speaker, loses the columns that are dropped, has its files looked up, and is shown to
the checks of the whole. The pieces of one recording then become one row, wherever they were listed.
"""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator

from wdsproc.core.errors import DataError
from wdsproc.corpus.checks import CorpusChecks
from wdsproc.corpus.commands import is_command
from wdsproc.corpus.reading.content import stat_file, version_of_file
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_watched
from wdsproc.corpus.utterances import (
    COMMAND,
    IN_PARQUET,
    SOUND,
    FileLocation,
    Utterance,
    make_rejected_row,
    without_extension,
)
from wdsproc.storage.disk_map import DiskMap

# The size of a command's output is unknown until the command runs, so shards are planned with this guess.
_ASSUMED_COMMAND_BYTES = 1 << 20
# Tables have these other names for two fields that later commands read.
_STANDARD_NAMES = {"wrd": "text", "words": "text", "spk": "speaker", "speaker_name": "speaker"}


def gather_rows(
    corpus: CorpusSource,
    utterances: Iterable[Utterance],
    checks: CorpusChecks | None,
    repeats: Collection[int] = (),
) -> Iterator[Utterance]:
    """Yield the rows to store: first the whole samples, and then the recordings that have pieces.

    `repeats` has the positions among the `utterances` that an earlier pass has found and that are left out.
    """
    pieces_by_recording = DiskMap()
    for number, utterance in enumerate(utterances):
        if number in repeats:
            continue
        _settle_metadata(corpus, utterance)
        sound_id = _look_up_files(corpus, utterance)
        if checks and sound_id:
            checks.add(number, utterance, sound_id)
        if is_watched(utterance.split):
            continue
        if utterance.fault:
            yield make_rejected_row(
                name=utterance.name,
                place=utterance.place,
                split=utterance.split,
                fault=utterance.fault,
                code=utterance.fault_code,
            )
        elif utterance.is_piece:
            pieces_by_recording.add(f"{utterance.split}\0{utterance.audio}", utterance)
        else:
            yield utterance
    yield from map(_join_pieces, pieces_by_recording.groups())


def _settle_metadata(corpus: CorpusSource, utterance: Utterance) -> None:
    """Give the text and the speaker their standard names, drop columns, and settle the span's times."""
    metadata = utterance.metadata
    for alias in _STANDARD_NAMES.keys() & metadata.keys():
        standard_name = _STANDARD_NAMES[alias]
        known_value = utterance.text if standard_name == "text" else utterance.speaker
        is_dropped = corpus.dropper.drops(alias) or corpus.dropper.would_drop(standard_name)
        if isinstance(metadata[alias], str) and known_value is None and not is_dropped:
            metadata.setdefault(standard_name, metadata[alias])
    if corpus.settings.speaker_from == "folder" and utterance.audio and not is_command(utterance.audio):
        folder = os.path.dirname(corpus.with_given_path(os.path.abspath(utterance.audio)))
        metadata["speaker"] = os.path.basename(folder)
    utterance.metadata = corpus.dropper.without_dropped(metadata)

    if utterance.start is None and utterance.end is not None:
        utterance.start = 0.0
    start = utterance.start
    end = utterance.end
    if start is not None and end is not None and not 0 <= start < end and not utterance.fault:
        utterance.fault = f"it is empty, from {start:g} to {end:g} s"
        utterance.fault_code = "bad_segment"


def _look_up_files(corpus: CorpusSource, utterance: Utterance) -> str | None:
    """Fill in the utterance's `files`, `size` and `version`, or its `fault` if a file is missing.

    Return an id of its sound that is the same for all names of one file, or None if there is no such id.
    """
    if not utterance.files and utterance.audio:
        form = COMMAND if is_command(utterance.audio) else SOUND
        utterance.files = [FileLocation(utterance.audio, form)]
    if utterance.files and utterance.files[0].form == IN_PARQUET:
        return None  # The layout has filled in the size and the version, and has left out any leaks.

    file_versions: list[tuple[int, int | str]] = []  # Each is a size, and a time of change or a command.
    sound_ids = []
    for location in utterance.files:
        if location.form == COMMAND:
            file_versions.append((_ASSUMED_COMMAND_BYTES, location.path))
            sound_ids.append(location.path)
            continue
        corpus.files.mark_used(location.path)
        try:
            status = stat_file(location.path)
        except DataError as error:
            utterance.fault = utterance.fault or error.detail
            continue
        file_versions.append(version_of_file(status))
        if location.is_sound:
            # Only links to folders are followed, because a cache stores equal clips as links to one file.
            folder, name = os.path.split(location.path)
            sound_ids.append(f"{corpus.files.real_folder(folder)}/{name} {location.at}")
    if utterance.fault:
        return None

    utterance.size = 0
    for location, (file_size, _) in zip(utterance.files, file_versions, strict=True):
        if location.at:
            _, member_size = location.at
            utterance.size += member_size
        else:
            utterance.size += file_size
    utterance.version = _describe_version(utterance, file_versions)
    return "\0".join(sound_ids) or None


def _describe_version(utterance: Utterance, file_versions: list[tuple[int, int | str]]) -> str:
    """Spell out all that can change in a row. Output folders store hashes of this text, so keep its form."""
    names = [(os.path.basename(location.path), location.name, location.at) for location in utterance.files]
    if utterance.is_piece:
        # `_join_pieces` adds what is the piece's own.
        return ascii((names, file_versions, None))
    return ascii((names, file_versions, (utterance.stated_duration, utterance.metadata)))


def _join_pieces(pieces: list[Utterance]) -> Utterance:
    """Make the row of a recording that is stored whole, with the list of its pieces."""
    first = pieces[0]
    name = str(first.metadata.get("recording") or without_extension(posixpath.basename(first.audio)))
    piece_versions = [
        (piece.name, piece.start, piece.end, piece.stated_duration, piece.channel, piece.metadata)
        for piece in pieces
    ]
    recording = Utterance(
        name=name,
        audio=first.audio,
        metadata={"recording": name},
        place=first.place,
        split=first.split,
        files=first.files,
        size=first.size,
        version=f"({first.version}, {piece_versions!a})",
        pieces=pieces,
    )
    # The recording has the files and the version, so its pieces need not carry copies.
    for piece in pieces:
        piece.files = []
        piece.version = ""
    return recording
