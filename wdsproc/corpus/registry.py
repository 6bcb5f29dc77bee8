"""The layouts of a corpus, and telling which one the user has."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Protocol

from wdsproc.core.errors import UsageError
from wdsproc.corpus.archives import is_archive
from wdsproc.corpus.files import file_type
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
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.utterances import Utterance


class CorpusLayout(Protocol):
    def files(self, origin: CorpusSource) -> Iterable[str]:
        """What it would read there, which is false if the source is of another kind."""

    def utterances(self, origin: CorpusSource) -> Iterator[Utterance]:
        """Yield the same utterances in the same order in every run."""


# Where a folder fits several, the first wins.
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
ARRAY_KINDS = ("table", "codes")
_TABLES = ("tsv", "csv", "jsonl")


def recognize(origin: CorpusSource) -> str:
    """Return the source's kind. Raise UsageError if it has none, or if a flag does not apply to it."""
    kind = origin.settings.kind
    if kind is not None and kind not in LAYOUTS:
        raise UsageError(f"--kind must be one of {', '.join(LAYOUTS)}")
    fitting = (name for name in LAYOUTS if kind in (None, name) and LAYOUTS[name].files(origin))
    found = list(islice(fitting, 1))
    if not found and not os.path.exists(origin.path):
        raise UsageError(
            f"{origin.path} does not exist. A source is a local file or folder, or hf://datasets/OWNER/NAME"
        )
    if not found:
        wanted = f"source of the kind {kind}" if kind else "audio, manifest, parquet or .pt file"
        named = (path for path in origin.files.of_kinds() if is_archive(path) or file_type(path) in _TABLES)
        hint = ""
        if origin.files.whole_folder and (other := next(named, None)):
            hint = (
                f"; name a table or an archive such as {other} itself, and give shards to `wdsproc tokenize`"
            )
        raise UsageError(f"found no {wanted} in {origin.path}{hint}")
    (chosen,) = found
    if origin.settings.subset is not None and chosen not in ("hub", "gigaspeech"):
        raise UsageError("--subset is for GigaSpeech, a dataset on the Hub, or a clone of one")
    if origin.settings.columns and chosen not in ("table", "ljspeech"):
        raise UsageError(f"--columns is for tables and lists, but {origin.path} was taken for {chosen}")
    if origin.settings.speaker_from and chosen in ("hub", "arrow", "parquet"):
        raise UsageError(f"--speaker-from is for recordings in folders, but {origin.path} holds its own")
    if (origin.settings.audio_columns or origin.root) and chosen in ("audio", "codes"):
        raise UsageError(f"--audio-columns and --root are for tables and parquet; {origin.path} has neither")
    for other in fitting if chosen in ("parquet", "audio") else ():
        for path in LAYOUTS[other].files(origin):
            origin.leave_out(path, f"as the source was taken for {chosen} (see --kind {other})")
    for path in origin.with_extension(_TABLES if chosen == "audio" else ()):
        if not path.endswith((".trans.tsv", ".book.tsv")):  # LibriTTS's, which say no more than its texts
            origin.leave_out(path, "as a table is read only if it is the source")
    return chosen
