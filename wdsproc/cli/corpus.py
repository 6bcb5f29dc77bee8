"""The flags with which `pack` and `tokenize` read a corpus, and what they print about it."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import TYPE_CHECKING

from wdsproc.cli import options
from wdsproc.cli.output import announce_summary, at_most, emit, summary_lines
from wdsproc.corpus.settings import SPEAKER_SOURCES, CorpusSettings

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary

CORPUS_HELP = "a folder, an archive, a table or manifest, a parquet file, or a Hub dataset as OWNER/NAME"


def add_corpus_flags(parser: ArgumentParser) -> None:
    about = "write to OUT/NAME/; of a source that has splits, take only this one"
    parser.add_argument("--split", metavar="NAME", help=about)
    group = parser.add_argument_group("reading a corpus")
    about = "audio, table, kaldi, lhotse, parquet and so on (default: as the files show)"
    group.add_argument("--kind", help=about)
    group.add_argument("--subset", metavar="NAME", help="the subset of GigaSpeech, or of a Hub dataset")
    for flag, about in (
        ("--columns", "the columns of a table or list in order, such as audio,speaker,text; - skips one"),
        ("--audio-columns", "the columns of recordings, if they are not found"),
        ("--drop-columns", "columns and nested keys to leave out; * matches any text"),
    ):
        group.add_argument(flag, type=options.names, action="extend", default=[], metavar="A,B", help=about)
    about = "take each recording's speaker from the name of its folder"
    group.add_argument("--speaker-from", choices=SPEAKER_SOURCES, help=about)
    about = "trust the commands in a wav.scp, and run them"
    group.add_argument("--run-commands", action="store_true", help=about)
    group.add_argument("--shard-samples", type=int, metavar="N", help="the most samples in a shard")
    about = (
        "about the most bytes of the corpus in a shard, such as 500MB (with neither: 1000 samples and 1GB)"
    )
    group.add_argument("--shard-bytes", type=_size, metavar="SIZE", help=about)


def corpus_settings(arguments: Namespace) -> CorpusSettings:
    return CorpusSettings(**{field.name: getattr(arguments, field.name) for field in fields(CorpusSettings)})


def announce_corpus(arguments: Namespace, summary: Summary) -> None:
    """Print a summary with the notes on its corpus and the rejected rows, which are the user's to mend."""
    from wdsproc.folder.output import open_folder

    if "notes" not in summary.run:  # the input was shards
        announce_summary(arguments, summary)
        return
    rejected = []
    if (summary.rejects or summary.problems) and not arguments.dry_run:
        folder_state = open_folder(summary.out, options.transfer(arguments))
        rejected = folder_state.rejected(sorted(folder_state.receipt_summaries))
    lines = [
        *(f"note: {note}" for note in summary.run["notes"]),
        *at_most([f"rejected {each['key']}: {each['code']}: {each['detail']}" for each in rejected]),
        *summary_lines(summary),
    ]
    emit(arguments, summary.to_json() | {"rejected": rejected}, lines)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
