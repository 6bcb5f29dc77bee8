"""Kaldi's data folders: `wav.scp`, with `text`, `utt2spk` and perhaps `segments` beside it.

Each line of each file is an id and a value. `wav.scp` gives each recording a path or a command. If there is a
file `segments`, its lines are the utterances. Otherwise each recording is one utterance.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator

from wdsproc.core.errors import DataError
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_watched
from wdsproc.corpus.tables.lines import split_name_and_value
from wdsproc.corpus.tables.manifests import parse_channels, parse_seconds
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.disk_map import DiskMap

_METADATA_KEY_BY_FILE = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}
# Kaldi makes folders such as `split4/1/` for parallel jobs, which hold only copies.
_FOLDER_OF_A_PARALLEL_JOB = re.compile(r"(^|/)split\d+(utt)?/\d+/")


def files(corpus: CorpusSource) -> list[str]:
    paths = corpus.files_named(r"wav\.scp", "scp")
    return [path for path in paths if not _FOLDER_OF_A_PARALLEL_JOB.search(path)]


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    for split, scp_path in corpus.assign_splits(files(corpus), split_of=corpus.split_of_path_or_corpus):
        yield from _DataFolder(corpus, scp_path).list_utterances(split)


class _DataFolder:
    """The files of one data folder, joined by their ids. They are kept on disk, as they can be very long."""

    def __init__(self, corpus: CorpusSource, scp_path: str) -> None:
        self._corpus = corpus
        self._folder = posixpath.dirname(scp_path)
        self._has_segments = os.path.isfile(os.path.join(corpus.folder, self._folder, "segments"))
        self._locator = Locator(corpus, os.path.join(corpus.folder, scp_path))
        self._segmented_recordings = DiskMap()  # The keys are the ids of the recordings that have a segment.

        self._metadata_by_id = DiskMap()  # An entry is removed when an utterance takes it.
        for file_name, key in _METADATA_KEY_BY_FILE.items():
            for place, utterance_id, value in self._read_file(file_name):
                self._metadata_by_id.add(utterance_id, (utterance_id, place, key, value))

        self._recordings_by_id = DiskMap()
        self._uses_by_audio = DiskMap()  # A path or a command has one entry for each recording that names it.
        for place, recording_id, audio in self._read_file(posixpath.basename(scp_path)):
            self._recordings_by_id.add(recording_id, Utterance(name=recording_id, audio=audio, place=place))
            self._uses_by_audio.add(audio)

        self._sides_by_recording = DiskMap()  # A side is A or B, for the two ends of a telephone call.
        for _, recording_id, file_and_side in self._read_file("reco2file_and_channel"):
            self._sides_by_recording.add(recording_id, file_and_side[-1:])

    def list_utterances(self, split: str) -> Iterator[Utterance]:
        """Yield the segments, or else the whole recordings, each with its text, speaker and language."""
        listed: Iterable[Utterance] = self._recordings_by_id
        if self._has_segments:
            listed = (self._parse_segment(*line) for line in self._read_file("segments"))
        for utterance in listed:
            for _, place, key, value in self._metadata_by_id.pop(utterance.name):
                first_value = utterance.metadata.setdefault(key, value)
                if first_value != value and not utterance.fault:
                    utterance.fault = f"{place}: it has another {key} on an earlier line"
            # Where two recordings are one file, only their sides tell them apart.
            sides = self._sides_by_recording.get(utterance.metadata.get("recording", utterance.name))
            has_one_side = sides in (["A"], ["B"])
            if (
                has_one_side
                and utterance.channel is None
                and len(self._uses_by_audio.get(utterance.audio)) > 1
            ):
                utterance.channel = ("AB".index(sides[0]),)
            utterance.split = split
            yield self._locator.locate(utterance)
        if not is_watched(split):
            self._leave_out_unused_lines()

    def _read_file(self, name: str) -> Iterator[tuple[str, str, str]]:
        """Yield `(place, id, value)` for each line of one of the folder's files, if that file exists."""
        path = posixpath.join(self._folder, name)
        full_path = os.path.join(self._corpus.folder, path)
        if os.path.isfile(full_path):
            for number, line_id, value in split_name_and_value(self._corpus.read_lines(full_path)):
                yield f"{path}, line {number}", line_id, value

    def _parse_segment(self, place: str, utterance_id: str, value: str) -> Utterance:
        """Parse a line of `segments`, whose value is a recording, a start, an end, and perhaps a channel.

        An end of -1 stands for the recording's end, and channels count from 0.
        """
        utterance = Utterance(name=utterance_id, audio="", place=place)
        words = value.split()
        try:
            if len(words) not in (3, 4):
                raise DataError("bad_row", "it is not an utterance, a recording, a start and an end")
            recording_id, start_word, end_word, *channel_words = words
            audios = {recording.audio for recording in self._recordings_by_id.get(recording_id)}
            if len(audios) != 1:
                raise DataError("bad_row", f"wav.scp has {len(audios)} recordings named {recording_id}")
            if not self._segmented_recordings.get(recording_id):
                self._segmented_recordings.add(recording_id)
            utterance.audio = audios.pop()
            utterance.metadata = {"recording": recording_id}
            start = parse_seconds(start_word, "start")
            end = parse_seconds(end_word, "end")
            utterance.start = start
            utterance.channel = parse_channels(channel_words)
            utterance.end = None if end == -1 else end
        except DataError as error:
            utterance.fault = error.detail
        return utterance

    def _leave_out_unused_lines(self) -> None:
        """Note the recordings that no segment has named, and the metadata that no utterance has taken."""
        if self._has_segments:
            for recording in self._recordings_by_id:
                if not self._segmented_recordings.get(recording.name):
                    name = f"{recording.name} ({recording.place})"
                    self._corpus.leave_out(name, "having no segment", "recording")
        for entries in self._metadata_by_id.groups():
            utterance_id, place, _, _ = entries[0]
            self._corpus.leave_out(f"{utterance_id} ({place})", "having no sound", "row")
