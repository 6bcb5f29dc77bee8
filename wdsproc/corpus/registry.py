"""The table of layouts, and recognizing which layout a corpus has.

A layout is a module in `layouts/` with the two functions of `CorpusLayout`. To add a layout, write that
module, import it here, and give it a line in `LAYOUTS`. `layouts/__init__.py` has a complete example.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Protocol

from wdsproc.core.errors import UsageError
from wdsproc.corpus.archives import is_archive
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.layouts import (
    arrow,
    codes,
    common_voice,
    gigaspeech,
    hub,
    kaldi,
    lhotse,
    ljspeech,
    mls,
    parquet,
    table,
    tree,
)
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.utterances import Utterance


class CorpusLayout(Protocol):
    """The two functions that the module of a layout must define."""

    def files(self, corpus: CorpusSource) -> Iterable[str]:
        """Return the files that show the corpus to have this layout, as paths below `corpus.folder`.

        The result must be false if the corpus has another layout, so return a list and not a generator.
        Corpora of every kind are tried here, so be quick, and do not raise for a file of another layout.
        """

    def utterances(self, corpus: CorpusSource) -> Iterator[Utterance]:
        """Yield one record for each sample, and read no sound except to find leaks, as `parquet.py` does.

        The records and their order must be the same in every call, on every rank and in every run. A job
        calls this a second time if it finds repeats. Yield a bad row too, with a `fault`, so that the row is
        reported. Raise UsageError only if the corpus as a whole cannot be read.
        """


# Each key is a value of `--kind`. Without that flag, the first layout whose `files` finds anything is used.
# So a specific layout must come before the general ones: "table" takes any file that looks like a table, and
# "audio" takes any folder that has a recording.
LAYOUTS: dict[str, CorpusLayout] = {
    "gigaspeech": gigaspeech,
    "hub": hub,
    "kaldi": kaldi,
    "lhotse": lhotse,
    "commonvoice": common_voice,
    "mls": mls,
    "ljspeech": ljspeech,
    "table": table,
    "arrow": arrow,
    "parquet": parquet,
    "audio": tree,
    "codes": codes,
}
# These layouts may hold arrays in place of sound, so `pack` has to find the arrays' axis of time.
ARRAY_KINDS = ("table", "codes")
_TABLE_EXTENSIONS = ("tsv", "csv", "jsonl")


def recognize_layout(corpus: CorpusSource) -> str:
    """Return the key in `LAYOUTS` of the corpus's layout.

    Raise UsageError if no layout fits, or if a flag was given that does not apply to the layout.
    """
    wanted_kind = corpus.settings.kind
    if wanted_kind is not None and wanted_kind not in LAYOUTS:
        raise UsageError(f"--kind must be one of {', '.join(LAYOUTS)}")
    candidates = list(LAYOUTS) if wanted_kind is None else [wanted_kind]
    fitting_kinds = (kind for kind in candidates if LAYOUTS[kind].files(corpus))
    kind = next(fitting_kinds, None)
    if kind is None:
        raise _no_layout_error(corpus)
    _require_flags_to_apply(corpus, kind)

    # These two layouts go by extensions alone, so the user must hear of files that another layout would read.
    if kind in ("parquet", "audio"):
        for other_kind in fitting_kinds:
            for path in LAYOUTS[other_kind].files(corpus):
                corpus.leave_out(path, f"as the source was taken for {kind} (see --kind {other_kind})")
    if kind == "audio":
        for path in corpus.files_with_extension(_TABLE_EXTENSIONS):
            # LibriTTS has these two tables, which say no more than its text files do.
            if not path.endswith((".trans.tsv", ".book.tsv")):
                corpus.leave_out(path, "as a table is read only if it is the source")
    return kind


def _no_layout_error(corpus: CorpusSource) -> UsageError:
    if not os.path.exists(corpus.path):
        return UsageError(
            f"{corpus.path} does not exist. A source is a local file or folder, or hf://datasets/OWNER/NAME"
        )
    wanted = "audio, manifest, parquet or .pt file"
    if corpus.settings.kind:
        wanted = f"source of the kind {corpus.settings.kind}"
    message = f"found no {wanted} in {corpus.path}"
    if corpus.files.is_folder:
        for path in corpus.files.paths():
            if is_archive(path) or extension_of(path) in _TABLE_EXTENSIONS:
                message += (
                    f"; name a table or an archive such as {path} itself, and give shards to "
                    "`wdsproc tokenize`"
                )
                break
    return UsageError(message)


def _require_flags_to_apply(corpus: CorpusSource, kind: str) -> None:
    """Refuse a flag that this layout would ignore in silence."""
    settings = corpus.settings
    if settings.subset is not None and kind not in ("hub", "gigaspeech"):
        raise UsageError("--subset is for GigaSpeech, a dataset on the Hub, or a clone of one")
    if settings.columns and kind not in ("table", "ljspeech"):
        raise UsageError(f"--columns is for tables and lists, but {corpus.path} was taken for {kind}")
    if settings.speaker_from and kind in ("hub", "arrow", "parquet"):
        raise UsageError(f"--speaker-from is for recordings in folders, but {corpus.path} holds its own")
    if (settings.audio_columns or corpus.root) and kind in ("audio", "codes"):
        raise UsageError(f"--audio-columns and --root are for tables and parquet; {corpus.path} has neither")
