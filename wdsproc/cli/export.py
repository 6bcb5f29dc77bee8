"""Write token shards as the files that trainers read: codes, or a language model's rows."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from wdsproc.cli import options
from wdsproc.cli.output import at_most, emit
from wdsproc.core.text import count
from wdsproc.exporting.settings import FormatOptions


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tokens", metavar="OUT", help="the output of tokenize or pack, local or s3://")
    parser.add_argument(
        "-o", "--out", required=True, metavar="DIR", help="the folder to write, local or s3://"
    )
    about = (
        "npy, fairseq, parquet, neutts or qwen3tts; with --template, parquet (default), megatron or memmap"
    )
    parser.add_argument("--format", help=about)
    about = "export only this split; shards in no split are train"
    parser.add_argument("--split", metavar="NAME", help=about)
    about = "codecs or recordings to export (default: all)"
    parser.add_argument("--streams", type=options.names, default=(), metavar="A,B", help=about)
    parser.add_argument("--where", metavar="EXPR", help=options.WHERE_HELP)
    about = "make a validation split of whole groups, such as speaker=0.01"
    parser.add_argument("--holdout", metavar="FIELD=SHARE", help=about)
    parser.add_argument(
        "--workers", type=int, metavar="N", help="processes for each rank (default: its cores)"
    )
    about = "replace or remove the files of an earlier export of these splits in DIR"
    parser.add_argument("--overwrite", action="store_true", help=about)
    about = "fairseq: files for each split (default %(default)s)"
    parser.add_argument("--parts", type=int, default=FormatOptions.parts, metavar="N", help=about)
    parser.add_argument("--ref-audio", metavar="FILE", help="qwen3tts: the voice for all samples, at 24 kHz")
    group = parser.add_argument_group("rows for a language model")
    group.add_argument("--template", metavar="NAME|FILE", help="tts, asr, audio, orpheus, llasa, or your own")
    group.add_argument("--tokenizer", metavar="REPO|PATH", help="the language model's, from Hugging Face")
    group.add_argument("--length", type=int, metavar="N", help="leave out, and name, samples with more ids")
    group.add_argument("--pack", action="store_true", help="fill rows of --length with several samples")
    group = parser.add_argument_group("parquet")
    group.add_argument("--codebook-first", action="store_true", help="[codebooks, frames], not time first")
    group.add_argument("--push", metavar="REPO", help="then upload to this dataset on the Hugging Face Hub")
    group.add_argument("--subset", metavar="NAME", help="the subset to upload as (default: default)")
    group.add_argument(
        "--private", action="store_true", help="make the repository private; refuse a public one"
    )
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.exporting.job import export

    flags = "format split streams parts codebook_first overwrite push subset private where"
    flags += " template tokenizer length pack holdout ref_audio workers"
    chosen = {flag: getattr(arguments, flag) for flag in flags.split()}
    chosen.update(transfer=options.transfer(arguments), announce=partial(_announce, arguments))
    return export(arguments.tokens, arguments.out, progress=True, all_ranks=True, **chosen)["exit_code"]


def _announce(arguments: Namespace, made: dict[str, Any]) -> None:
    splits = ", ".join(f"{number:,} {split}" for split, number in made["splits"].items())
    lines = [f"{made['out']}: {count(made['samples'], 'sample')} ({splits}) of {', '.join(made['streams'])}"]
    if "rows" in made:
        full = f", {made['filled']:.1%} full" if "filled" in made else ""
        rows = count(sum(made["rows"].values()), "row")
        lines.append(
            f"  {rows}{full}, with {count(made['ids'], 'id')}; the vocabulary has {made['vocab_size']:,}"
        )
    lines += at_most([f"  note: {note}" for note in made["notes"]])
    if made["pushed"]:
        lines.append(f"  pushed to {made['pushed']}")
    if missing := made["missing_shards"]:
        lines.append(
            f"{arguments.tokens} is incomplete, so the export lacks {count(len(missing), 'shard')}, such as "
            f"{missing[0]}{', and was not pushed' if arguments.push else ''}. "
            "Finish it, and export again with --overwrite."
        )
    emit(arguments, made, lines)
