"""Finding the files that a manifest names, whose paths start wherever its recipe was run."""

import os
from collections.abc import Sequence

from wdsproc.corpus.commands import file_read_by, is_command
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.utterances import Utterance

_FOLDERS_ABOVE = 3


class Locator:
    def __init__(self, origin: CorpusSource, manifest: str) -> None:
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
            if not self.origin.settings.run_commands:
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
