"""The flags of the commands that load the codecs which made a folder: verify, listen and report."""

from argparse import ArgumentParser, Namespace
from typing import Any

from wdsproc.cli import options


def add_flags(parser: ArgumentParser, sources: bool) -> None:
    if sources:
        about = "where the input shards are, if they have moved"
        parser.add_argument("--sources", nargs="+", metavar="SHARDS", help=about)
    options.add_stored_codec_flags(parser)
    options.add_transfer_flags(parser)


def keywords(arguments: Namespace, *own: str) -> dict[str, Any]:
    """Those flags, and the command's `own`, as arguments for its function."""
    return {
        **{name: getattr(arguments, name) for name in (*own, "device")},
        "codecs": options.stored_codecs(arguments),
        "transfer": options.transfer(arguments),
    }
