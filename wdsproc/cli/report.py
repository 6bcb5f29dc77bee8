"""Write one HTML page about an output folder, to decide whether to train on it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from wdsproc.cli import codec_options, options
from wdsproc.cli.output import print_result
from wdsproc.core.text import count
from wdsproc.inspecting.settings import MAX_CLIP_SECONDS, MAX_SHARDS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="OUT", help="the output folder, local or s3://")
    parser.add_argument("-o", "--out", required=True, metavar="FILE.html", help="the page to write")
    parser.add_argument(
        "--metadata",
        nargs="+",
        metavar="FILE",
        help="tables of newer text or scores, laid over the samples by key; a later table wins",
    )
    parser.add_argument(
        "--clips",
        type=int,
        default=0,
        metavar="N",
        help="samples to play, source beside reconstruction; loads the publisher's decoder",
    )
    parser.add_argument(
        "--max-shards",
        type=int,
        default=MAX_SHARDS,
        metavar="N",
        help="count codes and captions in at most this many shards (default %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses those shards and clips")
    options.add_sources_flag(parser)
    codec_options.add_stored_codec_flags(parser)
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.inspecting.reporting import report

    figures = report(
        arguments.folder,
        arguments.out,
        metadata=arguments.metadata,
        clips=arguments.clips,
        max_shards=arguments.max_shards,
        seed=arguments.seed,
        sources=arguments.sources,
        codecs=codec_options.make_stored_codec_settings(arguments),
        device=arguments.device,
        transfer=options.make_transfer(arguments),
    )
    print_result(arguments, figures, _describe_page(arguments, figures))
    return figures["exit_code"]


def _describe_page(arguments: Namespace, figures: dict[str, Any]) -> Iterator[str]:
    """Yield where the page is, its findings, and whether it has fewer clips than the user asked for."""
    yield f"{figures['path']}: {count(figures['samples']['written'], 'sample')} of {arguments.folder}"
    for finding in figures["findings"]:
        line = f"  {finding['text']}"
        if "where" in finding:
            line += f" To leave out: --where '{finding['where']}'"
        yield line
    if figures["clips"] < arguments.clips:
        yield f"  Only {count(figures['clips'], 'clip')} of at most {MAX_CLIP_SECONDS:g} s found to play."
