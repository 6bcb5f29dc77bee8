"""Copy a corpus, a folder of audio or codes, a table's recordings, or parquet files into shards."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial

from wdsproc.cli import options
from wdsproc.cli.corpus import CORPUS_HELP, add_corpus_flags, make_corpus_settings, print_job_summary
from wdsproc.core.collector import importing_torch


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=CORPUS_HELP)
    parser.add_argument("-o", "--out", required=True, help="the output folder, local or s3://")
    parser.add_argument(
        "--root", metavar="FOLDER", help="where a table's paths start (default: at the table)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8, such as cp1251")
    add_corpus_flags(parser)
    options.add_reject_flag(parser)
    parser.add_argument("--accept-damaged", action="store_true", help="exit 0 although a file was damaged")
    options.add_rerun_flags(parser)
    options.add_launch_flags(parser)


def run(arguments: Namespace) -> int:
    with importing_torch():
        from wdsproc.packing.job import pack

    summary = pack(
        arguments.source,
        arguments.out,
        split=arguments.split,
        encoding=arguments.encoding,
        run=options.make_run_settings(arguments),
        announce=partial(print_job_summary, arguments),
        **asdict(make_corpus_settings(arguments)),
    )
    return summary.exit_code
