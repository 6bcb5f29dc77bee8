"""A folder tree of recordings, alone or with a text or a JSON for each recording.

That includes LibriSpeech, with a `.trans.txt` for each chapter, LibriTTS, with two texts for each recording,
and VCTK, whose texts lie in a tree of their own.
"""

import os
import posixpath
import re
from collections.abc import Iterator

from wdsproc.corpus.files import PathSelection
from wdsproc.corpus.sidecars import SIDECAR_EXTENSIONS, find_sidecars
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_train, split_of_file, split_of_folders
from wdsproc.corpus.tables.lines import split_name_and_value
from wdsproc.corpus.utterances import TEXT_FIELD, TEXT_MEMBER, FileLocation, Utterance
from wdsproc.samples import fields
from wdsproc.storage.disk_map import DiskMap

_TEXT_FOLDER = re.compile(r"(txt|text|transcript|transcription|lab|label)s?", re.IGNORECASE)
# LibriSpeech and LibriTTS begin each name with the numbers of its speaker and its chapter.
_SPEAKER_AND_CHAPTER = re.compile(r"(\d+)[-_]\d+[-_]")


def files(corpus: CorpusSource) -> PathSelection:
    return corpus.files_with_extension(fields.AUDIO)


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    """Yield one utterance for each recording, named by its path, with whatever texts it has."""
    texts = _TextIndex(corpus)
    held_out_splits = _read_held_out_lists(corpus)

    def split_of(path: str) -> str | None:
        return held_out_splits.get(path) or split_of_folders(path)

    for split, path in corpus.assign_splits(files(corpus), split_of):
        audio = os.path.join(corpus.folder, path)
        utterance = Utterance(
            name=os.path.splitext(path)[0], audio=audio, place=path, split=split, files=[FileLocation(audio)]
        )
        if texts.extensions:
            texts.add_texts(utterance, path)
        yield utterance
    texts.leave_out_unused_lines()


def _read_held_out_lists(corpus: CorpusSource) -> dict[str, str]:
    """Return the split of each recording that is in a list such as Speech Commands' `testing_list.txt`."""
    split_by_path = {}
    for list_path in corpus.files_named(r".*list\.txt", "txt"):
        split = split_of_file(posixpath.basename(list_path))
        if not split or is_train(split):
            continue
        for _, line in corpus.read_lines(os.path.join(corpus.folder, list_path)):
            path = posixpath.join(posixpath.dirname(list_path), line.strip().removeprefix("./"))
            split_by_path[path] = split
    return split_by_path


class _TextIndex:
    """The text and JSON files of a tree, arranged so that each recording finds its own.

    `extensions` has those that occur. Like the `_has_` flags, it spares look-ups that could find nothing.
    """

    def __init__(self, corpus: CorpusSource) -> None:
        self._corpus = corpus
        self.extensions: set[str] = set()
        self._has_chapter_lists = False
        self._has_normalized_texts = False
        self._has_text_trees = False
        self._paths = DiskMap()  # A key is a file's path with its extension in lower case.
        self._paths_in_text_trees = DiskMap()  # A key is like `*/p225/p225_001`, with a star for `txt`.
        self._chapter_lines = DiskMap()  # A key is a recording's name. It is removed when that is listed.
        for path in corpus.files_with_extension(SIDECAR_EXTENSIONS):
            self._add_file(path)

    def _add_file(self, path: str) -> None:
        stem, _, extension = path.rpartition(".")
        extension = extension.lower()
        self.extensions.add(extension)
        self._paths.add(f"{stem}.{extension}", path)
        if stem.endswith(".normalized"):
            self._has_normalized_texts = True
        if path.endswith(".trans.txt"):
            self._has_chapter_lists = True
            self._read_chapter_list(path)
        elif extension != "json":
            for depth, folder in enumerate(stem.split("/")[:-1]):
                if _TEXT_FOLDER.fullmatch(folder):
                    self._paths_in_text_trees.add(_with_star_for_folder(stem, depth), path)
                    self._has_text_trees = True

    def _read_chapter_list(self, path: str) -> None:
        lines = self._corpus.read_lines(os.path.join(self._corpus.folder, path))
        for number, name, text in split_name_and_value(lines):
            recording_name = posixpath.join(posixpath.dirname(path), name)
            self._chapter_lines.add(recording_name, (name, f"{path}, line {number}", text))

    def add_texts(self, utterance: Utterance, path: str) -> None:
        """Give the utterance of the recording at `path` its texts, and its speaker if its name has one."""
        name = utterance.name
        utterance.files += find_sidecars(path, self._find_file)

        # LibriTTS has one file with the spoken text, and one with the written text.
        spoken_path = None
        if self._has_normalized_texts:
            spoken_path = self._find_file(f"{name}.normalized.txt")
        if spoken_path:
            written_path = self._find_file(f"{name}.original.txt")
            for field, text_path in (("text", spoken_path), ("text_original", written_path)):
                if text_path and not self._corpus.dropper.drops(field):
                    utterance.files.append(FileLocation(text_path, TEXT_FIELD, name=field))

        # LibriSpeech has the text on a line of the chapter's list.
        chapter_lines = []
        if self._has_chapter_lists:
            chapter_lines = self._chapter_lines.pop(name)
        for _, place, text in chapter_lines:
            first_text = utterance.metadata.setdefault("text", text)
            if first_text != text:
                utterance.fault = f"{place}: it has another text on an earlier line"

        if chapter_lines or spoken_path:
            numbers = _SPEAKER_AND_CHAPTER.match(posixpath.basename(name))
            if numbers:
                utterance.metadata["speaker"] = numbers[1]

        has_only_its_recording = len(utterance.files) == 1 and not chapter_lines
        if has_only_its_recording and self._has_text_trees:
            utterance.files += self._find_in_text_tree(name)

    def leave_out_unused_lines(self) -> None:
        """Note the lines of chapter lists that no recording has taken."""
        for name, place, _ in self._chapter_lines:
            if self._corpus.is_in_wanted_split(place):
                self._corpus.leave_out(f"{name} ({place})", "having no packed sound", "row")

    def _find_file(self, path: str) -> str | None:
        if path.rpartition(".")[2] not in self.extensions:
            return None
        matches = self._paths.get(path)
        if not matches:
            return None
        return os.path.join(self._corpus.folder, matches[-1])

    def _find_in_text_tree(self, name: str) -> list[FileLocation]:
        """Find the one text whose path differs only in a folder that is named for texts, as `txt/` is."""
        stem = re.sub(r"_mic[12]$", "", name)  # VCTK records each sentence with two microphones.
        matches = []
        for depth in range(stem.count("/")):
            matches += self._paths_in_text_trees.get(_with_star_for_folder(stem, depth))
        if len(matches) != 1:
            return []
        return [FileLocation(os.path.join(self._corpus.folder, matches[0]), TEXT_MEMBER)]


def _with_star_for_folder(path: str, depth: int) -> str:
    parts = path.split("/")
    parts[depth] = "*"
    return "/".join(parts)
