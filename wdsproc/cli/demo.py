"""Tokenize the example shards that come with wdsproc, and show how to load the result."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from wdsproc.cli import codec_options
from wdsproc.cli.output import print_result
from wdsproc.cli.summaries import describe_summary
from wdsproc.codecs.settings import CodecSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--out", default="wdsproc-demo", help="the output folder (default %(default)s)")
    parser.add_argument("--codec", default=CodecSettings.name, metavar="NAME", help="default %(default)s")
    codec_options.add_codec_flags(parser, ("weights",))


def run(arguments: Namespace) -> int:
    (codec,) = codec_options.make_codec_settings(arguments, [arguments.codec])

    from wdsproc.tokenizing.demos import demo

    summary = demo(arguments.out, codec, progress=True)
    lines = [*describe_summary(summary), "", *_explain_output(arguments.out, codec.name)]
    print_result(arguments, summary.to_json(), lines)
    return summary.exit_code


def _explain_output(out: str, codec_name: str) -> list[str]:
    """Return lines that say what the output folder holds, with code that loads it."""
    entries = sorted(f"{path.name}/" if path.is_dir() else path.name for path in Path(out).glob("*"))
    token_field = f"{codec_name}.npy"
    tar_pattern = f"{out}/*.tar"
    return [
        f"{out} now holds {', '.join(entries)}.",
        f"Each sample has KEY.{token_field} (its sound), KEY.clip.npy (its captions' ids) and KEY.json.",
        "To load them:",
        "",
        "    import glob, webdataset",
        f"    shards = sorted(glob.glob({tar_pattern!r}))",
        "    for sample in webdataset.WebDataset(shards, shardshuffle=False).decode():",
        f"        print(sample['__key__'], sample[{token_field!r}].shape, sample['json']['text'])",
        "",
        f"or, with the datasets extra: datasets.load_dataset({out!r})",
    ]
