"""The kinds of source, and telling which one the user has."""

import os
from collections.abc import Iterable, Iterator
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
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row


class Kind(Protocol):
    def files(self, origin: Origin) -> Iterable[str]:
        """What it would read there, which is false if the source is of another kind."""

    def rows(self, origin: Origin) -> Iterator[Row]:
        """The same rows in the same order in every run."""


# Where a folder fits several, the first wins.
SOURCES: dict[str, Kind] = {
    "hub": hub,
    "kaldi": kaldi,
    "lhotse": lhotse,
    "gigaspeech": gigaspeech,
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
_OF_RELEASE_1 = ("hub", "table", "parquet", "audio", "codes")
_TABLES = ("tsv", "csv", "jsonl")


def recognize(origin: Origin, kind: str | None) -> str:
    if kind is not None and kind not in SOURCES:
        raise UsageError(f"--kind must be one of {', '.join(SOURCES)}")
    found = [name for name in SOURCES if kind in (None, name) and SOURCES[name].files(origin)]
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
    if (
        origin.as_release_1
        and found[0] not in _OF_RELEASE_1
        and (known := [n for n in found if n in _OF_RELEASE_1])
    ):
        origin.note(f"release 1 took this source for {known[0]}: --redo all packs it as {found[0]}")
        found = known
    chosen, *others = found
    if origin.subset is not None and chosen != "hub":
        raise UsageError("--subset is for a dataset on the Hub, or a clone of one")
    if (origin.audio_columns or origin.root) and chosen in ("audio", "codes"):
        raise UsageError(f"--audio-columns and --root are for tables and parquet; {origin.path} has neither")
    for other in others if chosen in ("parquet", "audio") else ():
        for path in SOURCES[other].files(origin):
            origin.leave_out(path, f"as the source was taken for {chosen} (see --kind {other})")
    for path in origin.with_extension(_TABLES if chosen == "audio" else ()):
        if not path.endswith((".trans.tsv", ".book.tsv")):  # LibriTTS's, which say no more than its texts
            origin.leave_out(path, "as a table is read only if it is the source")
    return chosen
