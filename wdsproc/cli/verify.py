"""Check an output folder against its receipts, and a sample of its tokens against the publisher's model."""

from argparse import ArgumentParser, Namespace

from wdsproc.cli import stored
from wdsproc.cli.output import at_most, emit
from wdsproc.core.text import count
from wdsproc.inspecting.settings import VerifyDefaults


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the output folder, local or s3://")
    about = "samples to encode again; 0 checks the tars only (default %(default)s)"
    parser.add_argument("--clips", type=int, default=VerifyDefaults.clips, metavar="N", help=about)
    parser.add_argument(
        "--seed", type=int, default=VerifyDefaults.seed, help="chooses the samples (default %(default)s)"
    )
    about = "pass over longer clips, which the reference needs much memory for (default %(default)g)"
    parser.add_argument(
        "--max-seconds", type=float, default=VerifyDefaults.max_seconds, metavar="S", help=about
    )
    stored.add_flags(parser, sources=True)


def run(arguments: Namespace) -> int:
    from wdsproc.inspecting.verifying import verify

    report = verify(arguments.out, **stored.keywords(arguments, "clips", "seed", "max_seconds", "sources"))
    lines = [
        f"{arguments.out}: {count(report.shards, 'shard')} checked, {count(len(report.errors), 'error')}"
    ]
    lines += at_most([f"  {error}" for error in report.errors])
    for name, stream in report.streams.items():
        verdict = "as promised" if stream.passes else "BELOW THE PROMISE"
        lines.append(f"{name}: {count(stream.clips, 'clip')} against the reference engine in fp32: {verdict}")
        if stream.wrong_shapes:
            lines.append(f"  {count(stream.wrong_shapes, 'clip')} with another shape")
        if stream.relative_error is not None:
            lines.append(f"  largest relative error: {stream.relative_error:.1e}")
        lines += [f"  codebook {n}: {equal / stream.frames:.3%}" for n, equal in enumerate(stream.equal, 1)]
        if stream.share is not None:
            last = stream.equal_in_last_frames / (stream.clips * len(stream.equal))
            lines.append(
                f"  all: {stream.share:.3%} of {stream.frames * len(stream.equal):,}; last frames: {last:.3%}"
            )
    emit(arguments, report.to_json(), lines)
    return report.exit_code
