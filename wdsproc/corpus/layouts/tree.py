"""A folder tree of audio, alone or with a text or a JSON for each file.

That takes in LibriSpeech, with a `.trans.txt` for each chapter, LibriTTS, with two texts for each file, and
VCTK, whose texts lie in a tree of their own.
"""

import os
import posixpath
import re
from collections.abc import Iterator

from wdsproc.corpus import beside
from wdsproc.corpus.files import Paths
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.splits import is_train, split_in, split_of_file
from wdsproc.corpus.tables import pairs
from wdsproc.corpus.utterances import TEXT_FIELD, TEXT_MEMBER, FileLocation, Utterance
from wdsproc.samples import fields
from wdsproc.storage.disk_map import DiskMap

_TEXT_FOLDER = re.compile(r"(txt|text|transcript|transcription|lab|label)s?", re.IGNORECASE)


def files(origin: CorpusSource) -> Paths:
    return origin.with_extension(fields.AUDIO)


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    texts = _Texts(origin)
    held_out = _listed_as_held_out(origin)
    for split, path in origin.by_split(files(origin), lambda path: held_out.get(path) or split_in(path)):
        name = os.path.splitext(path)[0]
        audio = os.path.join(origin.folder, path)
        utterance = Utterance(name, audio, place=path, split=split, files=[FileLocation(audio)])
        if texts.kinds:
            texts.add_to(utterance, path)
        yield utterance
    for name, place, *_ in texts.listed:
        if origin.is_asked(place):
            origin.leave_out(f"{name} ({place})", "having no packed sound", "row")


def _listed_as_held_out(origin: CorpusSource) -> dict[str, str]:
    """Return, by path, the splits that lists such as Speech Commands' `testing_list.txt` give recordings."""
    splits = {}
    for name in origin.named(r".*list\.txt", "txt"):
        split = split_of_file(posixpath.basename(name))
        if split and not is_train(split):
            for _, line in origin.lines(os.path.join(origin.folder, name)):
                splits[posixpath.join(posixpath.dirname(name), line.strip().removeprefix("./"))] = split
    return splits


class _Texts:
    """The tree's text and JSON files. `listed` has the `.trans.txt` lines that no sound has taken."""

    def __init__(self, origin: CorpusSource) -> None:
        self.origin = origin
        self.listed = DiskMap()
        self.kinds: set[str] = set()
        self._has_lists = False
        self._has_spoken_forms = False
        self._by_path = DiskMap()
        self._in_text_trees = DiskMap()
        self._has_text_trees = False
        for path in origin.with_extension(beside.EXTENSIONS):
            stem, _, kind = path.rpartition(".")
            self.kinds.add(kind.lower())
            self._has_spoken_forms |= stem.endswith(".normalized")
            self._by_path.add(f"{stem}.{kind.lower()}", path)
            if path.endswith(".trans.txt"):
                self._has_lists = True
                self._read_list(path)
            elif kind.lower() != "json":
                for place, folder in enumerate(stem.split("/")[:-1]):
                    if _TEXT_FOLDER.fullmatch(folder):
                        self._in_text_trees.add(_without_folder(stem, place), path)
                        self._has_text_trees = True

    def add_to(self, utterance: Utterance, path: str) -> None:
        name = utterance.name
        utterance.files += beside.files_beside(path, self._find)
        spoken = self._find(f"{name}.normalized.txt") if self._has_spoken_forms else None
        written = self._find(f"{name}.original.txt") if spoken else None
        for field, found in (("text", spoken), ("text_original", written)):
            if found and not self.origin.dropper.drops(field):
                utterance.files.append(FileLocation(found, TEXT_FIELD, field))
        lines = self.listed.take(name) if self._has_lists else []
        for _, place, text in lines:
            if utterance.metadata.setdefault("text", text) != text:
                utterance.fault = f"{place}: it has another text on an earlier line"
        speaker = re.match(r"(\d+)[-_]\d+[-_]", posixpath.basename(name))
        if speaker and (lines or spoken):
            utterance.metadata["speaker"] = speaker[1]
        if len(utterance.files) == 1 and not lines and self._has_text_trees:
            utterance.files += self._in_parallel_tree(name)

    def _find(self, path: str) -> str | None:
        found = self._by_path.get(path) if path.rpartition(".")[2] in self.kinds else None
        return os.path.join(self.origin.folder, found[-1]) if found else None

    def _read_list(self, path: str) -> None:
        for number, name, text in pairs(self.origin.lines(os.path.join(self.origin.folder, path))):
            line = (name, f"{path}, line {number}", text)
            self.listed.add(posixpath.join(posixpath.dirname(path), name), line)

    def _in_parallel_tree(self, name: str) -> list[FileLocation]:
        """Find the one text whose path differs only in a folder that is named for texts, as `txt/` is."""
        stem = re.sub(r"_mic[12]$", "", name)  # VCTK records each sentence with two microphones
        places = range(stem.count("/"))
        found = [path for place in places for path in self._in_text_trees.get(_without_folder(stem, place))]
        return (
            [FileLocation(os.path.join(self.origin.folder, found[0]), TEXT_MEMBER)] if len(found) == 1 else []
        )


def _without_folder(path: str, place: int) -> str:
    parts = path.split("/")
    parts[place] = "*"
    return "/".join(parts)
