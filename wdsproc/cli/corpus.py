"""The flags with which `pack` and `tokenize` read a corpus, and what those commands print at their end."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from wdsproc.cli import options
from wdsproc.cli.output import limit_lines, print_result
from wdsproc.cli.summaries import describe_summary
from wdsproc.corpus.settings import SPEAKER_SOURCES, CorpusSettings

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary

CORPUS_HELP = "a folder, an archive, a table or manifest, a parquet file, or a Hub dataset as OWNER/NAME"

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?")
_POWER_BY_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def add_corpus_flags(parser: ArgumentParser) -> None:
    """Add `--split`, and a flag for each field of `CorpusSettings`."""
    parser.add_argument(
        "--split", metavar="NAME", help="write to OUT/NAME/; of a source that has splits, take only this one"
    )
    group = parser.add_argument_group("reading a corpus")
    group.add_argument(
        "--kind", help="audio, table, kaldi, lhotse, parquet and so on (default: as the files show)"
    )
    group.add_argument("--subset", metavar="NAME", help="the subset of GigaSpeech, or of a Hub dataset")

    def add_column_list(flag: str, help: str) -> None:
        group.add_argument(
            flag, type=options.split_names, action="extend", default=[], metavar="A,B", help=help
        )

    add_column_list(
        "--columns", help="the columns of a table or list in order, such as audio,speaker,text; - skips one"
    )
    add_column_list("--audio-columns", help="the columns of recordings, if they are not found")
    add_column_list("--drop-columns", help="columns and nested keys to leave out; * matches any text")
    group.add_argument(
        "--speaker-from",
        choices=SPEAKER_SOURCES,
        help="take each recording's speaker from the name of its folder",
    )
    group.add_argument(
        "--run-commands", action="store_true", help="trust the commands in a wav.scp, and run them"
    )
    group.add_argument("--shard-samples", type=int, metavar="N", help="the most samples in a shard")
    group.add_argument(
        "--shard-bytes",
        type=_parse_size,
        metavar="SIZE",
        help="about the most bytes of the corpus in a shard, such as 500MB "
        "(with neither: 1000 samples and 1GB)",
    )


def make_corpus_settings(arguments: Namespace) -> CorpusSettings:
    field_names = options.list_field_names(CorpusSettings)
    return CorpusSettings(**{name: getattr(arguments, name) for name in field_names})


def print_job_summary(arguments: Namespace, summary: Summary) -> None:
    """Print a summary. For a corpus, the notes and the rejected rows come first, for the user to mend."""
    from wdsproc.folder.output import open_folder

    is_corpus = "notes" in summary.run
    if not is_corpus:
        print_result(arguments, summary.to_json(), describe_summary(summary))
        return
    rejected_rows = []
    if (summary.rejects or summary.problems) and not arguments.dry_run:
        folder_state = open_folder(summary.out, options.make_transfer(arguments))
        rejected_rows = folder_state.list_rejected(sorted(folder_state.receipt_summaries))
    lines = [f"note: {note}" for note in summary.run["notes"]]
    lines += limit_lines([f"rejected {row['key']}: {row['code']}: {row['detail']}" for row in rejected_rows])
    lines += describe_summary(summary)
    print_result(arguments, summary.to_json() | {"rejected": rejected_rows}, lines)


def _parse_size(text: str) -> int:
    """Return the bytes in a size such as `500MB` (powers of 1000) or `2GiB` (powers of 1024)."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    base = 1024 if match["binary"] else 1000
    unit_bytes = base ** _POWER_BY_PREFIX[match["prefix"]]
    return round(float(match["number"]) * unit_bytes)
