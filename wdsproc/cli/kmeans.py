"""Fit centroids to a model's features of audio shards, for `tokenize --kmeans`."""

from argparse import ArgumentParser, Namespace

from wdsproc.cli import codec_options, options
from wdsproc.cli.output import limit_lines, print_result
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
    parser.add_argument(
        "--max-shards",
        type=int,
        default=KMeansDefaults.max_shards,
        metavar="N",
        help="shards to draw them from (default %(default)s)",
    )
    parser.add_argument(
        "--seed", type=int, default=KMeansDefaults.seed, help="of the draw and the fit (default %(default)s)"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="loader processes")
    codec_options.add_engine_flags(parser)
    codec_options.add_codec_flags(parser, ("weights", "layer", "max_chunk", "normalize"))
    options.add_selection_flags(parser, captions=False)
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    (codec,) = codec_options.make_codec_settings(arguments, [arguments.codec])

    from wdsproc.tokenizing.clustering import kmeans

    result = kmeans(
        arguments.shards,
        arguments.out,
        arguments.clusters,
        codec=codec,
        frames=arguments.frames,
        max_shards=arguments.max_shards,
        seed=arguments.seed,
        selection=options.make_selection(arguments),
        run=options.make_run_settings(arguments),
    )
    headline = (
        f"{result['path']}: {result['clusters']} centroids of layer {result['layer']}, "
        f"from {result['frames']:,} frames"
    )
    problem_lines = [
        f"  {problem['url']}: {problem['code']}: {problem['detail']}" for problem in result["problems"]
    ]
    print_result(arguments, result, [headline, *limit_lines(problem_lines)])
    return result["exit_code"]
