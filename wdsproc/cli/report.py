"""Write one HTML page about an output folder, to decide whether to train on it."""

from argparse import ArgumentParser, Namespace

from wdsproc.cli import stored
from wdsproc.cli.output import emit
from wdsproc.core.text import count
from wdsproc.inspecting.settings import MAX_CLIP_SECONDS, MAX_SHARDS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="OUT", help="the output folder, local or s3://")
    parser.add_argument("-o", "--out", required=True, metavar="FILE.html", help="the page to write")
    about = "samples to play, source beside reconstruction; loads the publisher's decoder"
    parser.add_argument("--clips", type=int, default=0, metavar="N", help=about)
    about = "count codes and captions in at most this many shards (default %(default)s)"
    parser.add_argument("--max-shards", type=int, default=MAX_SHARDS, metavar="N", help=about)
    parser.add_argument("--seed", type=int, default=0, help="chooses those shards and clips")
    stored.add_flags(parser, sources=True)


def run(arguments: Namespace) -> int:
    from wdsproc.inspecting.reporting import report

    made = report(
        arguments.folder,
        arguments.out,
        **stored.keywords(arguments, "clips", "max_shards", "seed", "sources"),
    )
    lines = [f"{made['path']}: {count(made['samples']['written'], 'sample')} of {arguments.folder}"]
    lines += [
        f"  {each['text']}" + (f" To leave out: --where '{each['where']}'" if "where" in each else "")
        for each in made["findings"]
    ]
    if made["clips"] < arguments.clips:
        lines.append(
            f"  Only {count(made['clips'], 'clip')} of at most {MAX_CLIP_SECONDS:g} s found to play."
        )
    emit(arguments, made, lines)
    return made["exit_code"]
