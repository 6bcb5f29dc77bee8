"""Copy a corpus, a folder of audio or codes, a table's recordings, or parquet files into shards."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from wdsproc.cli import options
from wdsproc.cli.output import at_most, emit, summary_lines
from wdsproc.core.collector import importing_torch


def add_arguments(parser: ArgumentParser) -> None:
    about = "a folder, an archive, a table or manifest, a parquet file, or a Hub dataset as OWNER/NAME"
    parser.add_argument("source", metavar="SOURCE", help=about)
    parser.add_argument("-o", "--out", required=True, help="the output folder, local or s3://")
    parser.add_argument("--shard-samples", type=int, metavar="N", help="the most samples in a shard")
    about = "about the most bytes in a shard, such as 500MB (with neither flag: 1000 samples and 1GB)"
    parser.add_argument("--shard-bytes", type=_size, metavar="SIZE", help=about)
    about = "write to OUT/NAME/; of a source that has splits, pack only this one"
    parser.add_argument("--split", metavar="NAME", help=about)
    group = parser.add_argument_group("reading the source")
    group.add_argument(
        "--kind", help="audio, table, kaldi, lhotse, parquet and so on (default: as the files show)"
    )
    group.add_argument("--root", metavar="FOLDER", help="where a table's paths start (default: at the table)")
    group.add_argument("--subset", metavar="NAME", help="the subset of a Hub dataset")
    for flag, about in (
        ("--audio-columns", "the columns of recordings, if they are not found"),
        ("--drop-columns", "columns to leave out; * matches any text"),
    ):
        group.add_argument(flag, type=options.names, action="extend", default=[], metavar="A,B", help=about)
    group.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8, such as cp1251")
    group.add_argument(
        "--run-commands", action="store_true", help="trust the commands in a wav.scp, and run them"
    )
    options.add_reject_flag(parser)
    parser.add_argument("--accept-damaged", action="store_true", help="exit 0 although a file was damaged")
    options.add_rerun_flags(parser)
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    with importing_torch():
        from wdsproc.folder.output import open_folder
        from wdsproc.packing.job import pack

    settings = options.run_settings(arguments)
    flags = "kind subset split shard_samples shard_bytes audio_columns drop_columns encoding run_commands"
    summary = pack(
        arguments.source, arguments.out, run=settings, **{f: getattr(arguments, f) for f in flags.split()}
    )
    rejected = []
    if (summary.rejects or summary.problems) and not arguments.dry_run:
        # Those of failed shards too: they are what the user has to mend.
        survey = open_folder(summary.out, settings.transfer)
        rejected = survey.rejected(sorted(survey.briefs))
    lines = [
        *(f"note: {note}" for note in summary.run["notes"]),
        *at_most([f"rejected {each['key']}: {each['code']}: {each['detail']}" for each in rejected]),
        *summary_lines(summary),
    ]
    emit(arguments, summary.to_json() | {"rejected": rejected}, lines)
    return summary.exit_code


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
