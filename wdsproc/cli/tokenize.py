"""Turn a corpus, or shards of audio, into shards of tokens. Run it again to finish what is left."""

from argparse import ArgumentParser, Namespace
from functools import partial

from wdsproc.cli import codec_options, options
from wdsproc.cli.corpus import CORPUS_HELP, add_corpus_flags, make_corpus_settings, print_job_summary
from wdsproc.codecs.registry import CODECS
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.collector import importing_torch


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder_flags(parser, shards_help=f"{options.SHARDS_HELP}. Or one corpus: {CORPUS_HELP}")
    parser.add_argument(
        "--codec",
        default=CodecSettings.name,
        metavar="NAME[,NAME]",
        help=f"{', '.join(CODECS)}, or your own (default %(default)s)",
    )
    parser.add_argument(
        "--metadata",
        nargs="+",
        metavar="FILE",
        help="tables of transcripts or segments: one for all shards or one for each, in the forms of SHARDS",
    )
    add_corpus_flags(parser)
    codec_options.add_engine_flags(parser)
    options.add_reject_flag(parser)
    parser.add_argument("--accept-damaged", action="store_true", help="exit 0 although a source was damaged")
    codec_options.add_codec_flags(parser)
    options.add_selection_flags(parser)
    options.add_launch_flags(parser)


def run(arguments: Namespace) -> int:
    codecs = codec_options.make_codec_settings(arguments, options.split_names(arguments.codec))
    selection = options.make_selection(arguments)
    run_settings = options.make_run_settings(arguments)

    from wdsproc.codecs.weights import hashing_ahead

    # A thread hashes the weights while torch is imported, as each takes seconds.
    with hashing_ahead(codecs):
        with importing_torch():
            from wdsproc.cli.launch import count_ranks_to_launch, launch
            from wdsproc.tokenizing.job import tokenize

        ranks = count_ranks_to_launch(arguments)
        if ranks > 1:
            return launch(arguments.argv, ranks)  # Each rank comes through this function again.
        summary = tokenize(
            arguments.shards,
            arguments.out,
            codecs,
            selection=selection,
            run=run_settings,
            announce=partial(print_job_summary, arguments),
            metadata=arguments.metadata,
            corpus=make_corpus_settings(arguments),
            split=arguments.split,
        )
    return summary.exit_code
