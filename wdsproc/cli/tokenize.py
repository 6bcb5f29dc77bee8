"""Turn a corpus, or shards of audio, into shards of tokens. Run it again to finish what is left."""

from argparse import ArgumentParser, Namespace
from functools import partial

from wdsproc.cli import options
from wdsproc.cli.corpus import CORPUS_HELP, add_corpus_flags, announce_corpus, corpus_settings
from wdsproc.codecs.registry import CODECS
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.collector import importing_torch


def add_arguments(parser: ArgumentParser) -> None:
    options.add_folder_flags(parser, f"{options.SHARDS_HELP}. Or one corpus: {CORPUS_HELP}")
    about = f"{', '.join(CODECS)}, or your own (default %(default)s)"
    parser.add_argument("--codec", default=CodecSettings.name, metavar="NAME[,NAME]", help=about)
    about = "tables of transcripts or segments: one for all shards or one for each, in the forms of SHARDS"
    parser.add_argument("--metadata", nargs="+", metavar="FILE", help=about)
    add_corpus_flags(parser)
    options.add_engine_flags(parser)
    options.add_reject_flag(parser)
    parser.add_argument("--accept-damaged", action="store_true", help="exit 0 although a source was damaged")
    options.add_codec_flags(parser)
    options.add_selection_flags(parser)
    options.add_launch_flags(parser)


def run(arguments: Namespace) -> int:
    codecs = options.codec_settings(arguments, options.names(arguments.codec))
    selection, settings = options.selection(arguments), options.run_settings(arguments)

    from wdsproc.codecs.weights import hashing_ahead

    with hashing_ahead(codecs):
        with importing_torch():
            from wdsproc.cli.launch import gpus_to_launch_on, launch
            from wdsproc.tokenizing.job import tokenize

        if (gpus := gpus_to_launch_on(arguments)) > 1:
            return launch(arguments.argv, gpus)
        announce = partial(announce_corpus, arguments)
        summary = tokenize(
            arguments.shards,
            arguments.out,
            codecs,
            selection=selection,
            run=settings,
            announce=announce,
            metadata=arguments.metadata,
            corpus=corpus_settings(arguments),
            split=arguments.split,
        )
    return summary.exit_code
