"""Kaldi's data folders: `wav.scp`, with `text`, `utt2spk` and perhaps `segments` beside it."""

import os
import posixpath
import re
from collections.abc import Iterator

from wdsproc.core.errors import DataError
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.origin import CorpusSource, is_watched
from wdsproc.corpus.rows import channels_of, seconds_of
from wdsproc.corpus.tables import pairs
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.disk_map import DiskMap

_COLUMNS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}


def files(origin: CorpusSource) -> list[str]:
    """`split4/1/` and the like hold copies."""
    return [
        path for path in origin.named(r"wav\.scp", "scp") if not re.search(r"(^|/)split\d+(utt)?/\d+/", path)
    ]


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    folders = origin.by_split(files(origin), origin.split_or_own)
    return (each for split, path in folders for each in _listed_in(origin, path, split))


def _listed_in(origin: CorpusSource, scp: str, split: str) -> Iterator[Utterance]:
    def read(name: str) -> Iterator[tuple[str, str, str]]:
        below = posixpath.join(posixpath.dirname(scp), name)
        path = os.path.join(origin.folder, below)
        if os.path.isfile(path):
            for number, key, value in pairs(origin.lines(path)):
                yield f"{below}, line {number}", key, value

    about, recordings, cut, sides, readers = (DiskMap() for _ in range(5))
    for name, column in _COLUMNS.items():
        for place, key, value in read(name):
            about.add(key, (key, place, column, value))
    for place, key, audio in read(posixpath.basename(scp)):
        recordings.add(key, Utterance(key, audio, place=place))
        readers.add(audio)
    for _, key, value in read("reco2file_and_channel"):
        sides.add(key, value[-1:])
    segmented = os.path.isfile(os.path.join(origin.folder, posixpath.dirname(scp), "segments"))
    locate = Locator(origin, os.path.join(origin.folder, scp))
    for each in (_segment(*line, recordings, cut) for line in read("segments")) if segmented else recordings:
        for _, place, column, value in about.take(each.name):
            if each.metadata.setdefault(column, value) != value:
                each.fault = each.fault or f"{place}: it has another {column} on an earlier line"
        # Where two recordings are one file, only this tells them apart.
        side = sides.get(each.metadata.get("recording", each.name))
        if side in (["A"], ["B"]) and each.channel is None and len(readers.get(each.audio)) > 1:
            each.channel = ("AB".index(side[0]),)
        each.split = split
        yield locate(each)
    if is_watched(split):
        return
    for each in recordings if segmented else ():
        if not cut.get(each.name):
            origin.leave_out(f"{each.name} ({each.place})", "having no segment", "recording")
    for (key, place, *_), *_ in about.groups():
        origin.leave_out(f"{key} ({place})", "having no sound", "row")


def _segment(place: str, name: str, rest: str, recordings: DiskMap, cut: DiskMap) -> Utterance:
    """A recording, a start, an end that is -1 for the recording's, and perhaps a channel from 0."""
    utterance, words = Utterance(name, "", place=place), rest.split()
    try:
        if len(words) not in (3, 4):
            raise DataError("bad_row", "it is not an utterance, a recording, a start and an end")
        if len(audio := {each.audio for each in recordings.get(words[0])}) != 1:
            raise DataError("bad_row", f"wav.scp has {len(audio)} recordings named {words[0]}")
        if not cut.get(words[0]):
            cut.add(words[0])
        utterance.audio, utterance.metadata = audio.pop(), {"recording": words[0]}
        utterance.start, end = seconds_of(words[1], "start"), seconds_of(words[2], "end")
        utterance.end, utterance.channel = None if end == -1 else end, channels_of(words[3:])
    except DataError as error:
        utterance.fault = error.detail
    return utterance
