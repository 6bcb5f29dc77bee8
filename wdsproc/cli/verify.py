"""Check an output folder against its receipts, and a sample of its tokens against the publisher's model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from wdsproc.cli import codec_options, options
from wdsproc.cli.output import limit_lines, print_result
from wdsproc.core.text import count
from wdsproc.inspecting.settings import VerifyDefaults

if TYPE_CHECKING:
    from wdsproc.inspecting.verifying import Agreement


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the output folder, local or s3://")
    parser.add_argument(
        "--clips",
        type=int,
        default=VerifyDefaults.clips,
        metavar="N",
        help="samples to encode again; 0 checks the tars only (default %(default)s)",
    )
    parser.add_argument(
        "--seed", type=int, default=VerifyDefaults.seed, help="chooses the samples (default %(default)s)"
    )
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=VerifyDefaults.max_seconds,
        metavar="S",
        help="pass over longer clips, which the reference needs much memory for (default %(default)g)",
    )
    options.add_sources_flag(parser)
    codec_options.add_stored_codec_flags(parser)
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.inspecting.verifying import verify

    report = verify(
        arguments.out,
        clips=arguments.clips,
        seed=arguments.seed,
        max_seconds=arguments.max_seconds,
        sources=arguments.sources,
        codecs=codec_options.make_stored_codec_settings(arguments),
        device=arguments.device,
        transfer=options.make_transfer(arguments),
    )
    lines = [
        f"{arguments.out}: {count(report.shards, 'shard')} checked, {count(len(report.errors), 'error')}"
    ]
    lines += limit_lines([f"  {error}" for error in report.errors])
    for stream_name, agreement in report.streams.items():
        lines += _describe_agreement(stream_name, agreement)
    print_result(arguments, report.to_json(), lines)
    return report.exit_code


def _describe_agreement(stream_name: str, agreement: Agreement) -> Iterator[str]:
    """Yield the verdict on one stream, and then the figures behind it."""
    verdict = "as promised" if agreement.passes else "BELOW THE PROMISE"
    yield f"{stream_name}: {count(agreement.clips, 'clip')} against the reference engine in fp32: {verdict}"
    if agreement.wrong_shapes:
        yield f"  {count(agreement.wrong_shapes, 'clip')} with another shape"
    if agreement.relative_error is not None:
        yield f"  largest relative error: {agreement.relative_error:.1e}"
    for number, equal_codes in enumerate(agreement.equal, start=1):
        yield f"  codebook {number}: {equal_codes / agreement.frames:.3%}"
    if agreement.share is not None:
        codebooks = len(agreement.equal)
        total_codes = agreement.frames * codebooks
        last_frames_share = agreement.equal_in_last_frames / (agreement.clips * codebooks)
        yield f"  all: {agreement.share:.3%} of {total_codes:,}; last frames: {last_frames_share:.3%}"
