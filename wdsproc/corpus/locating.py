"""Finding the files that a manifest names. Its paths start in whichever folder its recipe was run."""

import os
from collections.abc import Sequence

from wdsproc.corpus.commands import file_read_by, is_command
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.utterances import Utterance

_FOLDERS_ABOVE = 3


class Locator:
    """Looks for the recordings of one manifest.

    With `--root`, a relative path is tried from there alone. Otherwise it is tried from the manifest's
    folder, from the three folders above that one, and from the working folder.
    """

    def __init__(self, corpus: CorpusSource, manifest_path: str) -> None:
        self._corpus = corpus
        if corpus.root:
            self._base_folders = [corpus.root]
        else:
            folder = os.path.dirname(os.path.abspath(manifest_path))
            self._base_folders = [folder]
            for _ in range(_FOLDERS_ABOVE):
                folder = os.path.dirname(folder)
                self._base_folders.append(folder)
            self._base_folders.append(os.getcwd())
        self._removed_folders: list[str] | None = None

    def locate(self, utterance: Utterance) -> Utterance:
        """Set the utterance's `audio` to a path that exists, or else give it a fault. Return the utterance.

        A command that only reads a file is replaced with that file.
        """
        if utterance.fault:
            return utterance
        if is_command(utterance.audio):
            command_input = file_read_by(utterance.audio)
            if command_input:
                utterance.audio = command_input.path
                # If the command picks a channel, that is its only one, and all that a segment can name.
                utterance.channel = command_input.channel or utterance.channel
        if is_command(utterance.audio):
            if not self._corpus.settings.run_commands:
                utterance.fault = (
                    f"its sound comes from `{utterance.audio}`: if you trust that, pass --run-commands"
                )
            return utterance
        path = self.find(utterance.audio)
        if path:
            utterance.audio = path
        else:
            utterance.fault = (
                f"{utterance.audio} does not exist: pass --root with the folder that it starts from"
            )
        return utterance

    def find(self, path: str) -> str | None:
        """Return where the file with this path in the manifest lies, or None if it is not found.

        Leading folders may be removed from the path. They must be the same for all rows, or a missing file
        would be taken for another file of the same name.
        """
        parts = path.replace("\\", "/").split("/")
        counts_to_remove: Sequence[int]
        if self._corpus.root:
            counts_to_remove = range(len(parts))
        elif parts[0] == "download":  # lhotse's recipes put a corpus in `download/NAME/`.
            counts_to_remove = (0, 1, 2)
        else:
            counts_to_remove = (0,)
        for removed in counts_to_remove:
            if removed and self._removed_folders not in (None, parts[:removed]):
                continue
            rest = "/".join(parts[removed:])
            for base_folder in self._base_folders:
                candidate = os.path.join(base_folder, rest)
                if not os.path.isfile(candidate):
                    continue
                if removed and self._removed_folders is None:
                    self._removed_folders = parts[:removed]
                    self._corpus.add_note(f"{path} is taken to be {candidate}, and the others likewise")
                return os.path.normpath(candidate)
        return None
