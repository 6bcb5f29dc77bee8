"""Fit centroids to a model's features of audio shards, for `tokenize --kmeans`."""

from argparse import ArgumentParser, Namespace

from wdsproc.cli import options
from wdsproc.cli.output import at_most, emit
from wdsproc.codecs.registry import FEATURE_CODECS
from wdsproc.tokenizing.settings import KMeansDefaults


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help=options.SHARDS_HELP)
    parser.add_argument("-o", "--out", required=True, metavar="FILE", help="the file to write, an .npz")
    parser.add_argument("--clusters", type=int, required=True, metavar="K", help="how many centroids")
    parser.add_argument(
        "--codec", choices=FEATURE_CODECS, default=FEATURE_CODECS[0], help="one with features"
    )
    parser.add_argument(
        "--frames",
        type=int,
        default=KMeansDefaults.frames,
        metavar="N",
        help="to fit on (default %(default)s)",
    )
    about = "shards to draw them from (default %(default)s)"
    parser.add_argument("--max-shards", type=int, default=KMeansDefaults.max_shards, metavar="N", help=about)
    parser.add_argument(
        "--seed", type=int, default=KMeansDefaults.seed, help="of the draw and the fit (default %(default)s)"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="loader processes")
    options.add_engine_flags(parser)
    options.add_codec_flags(parser, ("weights", "layer", "max_chunk", "normalize"))
    options.add_selection_flags(parser, captions=False)
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    (codec,) = options.codec_settings(arguments, [arguments.codec])

    from wdsproc.tokenizing.clustering import kmeans

    made = kmeans(
        arguments.shards,
        arguments.out,
        arguments.clusters,
        codec=codec,
        frames=arguments.frames,
        max_shards=arguments.max_shards,
        seed=arguments.seed,
        selection=options.selection(arguments),
        run=options.run_settings(arguments),
    )
    line = f"{made['path']}: {made['clusters']} centroids of layer {made['layer']}"
    line += f", from {made['frames']:,} frames"
    problems = [f"  {problem['url']}: {problem['code']}: {problem['detail']}" for problem in made["problems"]]
    emit(arguments, made, [line, *at_most(problems)])
    return made["exit_code"]
