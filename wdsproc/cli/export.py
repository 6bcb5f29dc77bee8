"""Write token shards as the files that trainers read: codes, or a language model's rows."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from typing import Any

from wdsproc.cli import options
from wdsproc.cli.output import limit_lines, print_result
from wdsproc.core.text import count
from wdsproc.exporting.registry import describe_formats
from wdsproc.exporting.settings import FormatOptions


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "tokens", nargs="+", metavar="OUT", help="outputs of tokenize or pack, local or s3://"
    )
    parser.add_argument(
        "-o", "--out", required=True, metavar="DIR", help="the folder to write, local or s3://"
    )
    parser.add_argument("--format", help=describe_formats())
    parser.add_argument(
        "--split", metavar="NAME", help="export only this split; shards in no split are train"
    )
    parser.add_argument(
        "--streams",
        type=options.split_names,
        default=(),
        metavar="A,B",
        help="codecs or recordings to export (default: all)",
    )
    parser.add_argument("--codebooks", type=int, metavar="N", help="export only the first N codebooks")
    parser.add_argument(
        "--metadata",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="tables of newer text or scores, by key",
    )
    parser.add_argument(
        "--mix",
        type=_parse_weights,
        metavar="W,...",
        help="each folder's share of the training data, such as 3,1",
    )
    parser.add_argument("--where", metavar="EXPR", help=options.WHERE_HELP)
    parser.add_argument(
        "--holdout",
        metavar="FIELD=SHARE",
        help="make a validation split of whole groups, such as speaker=0.01",
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="processes for each rank (default: its cores)"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace or remove the files of an earlier export of these splits in DIR",
    )
    parser.add_argument(
        "--parts",
        type=int,
        default=FormatOptions.parts,
        metavar="N",
        help="fairseq: files for each split (default %(default)s); omnivoice, cosyvoice: at least so many",
    )
    parser.add_argument("--ref-audio", metavar="FILE", help="qwen3tts: the voice for all samples, at 24 kHz")
    parser.add_argument(
        "--sources", nargs="+", metavar="SHARDS", help="cosyvoice: where the sound is, if the input has moved"
    )
    _add_language_model_flags(parser)
    _add_parquet_flags(parser)
    options.add_transfer_flags(parser)


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(weight) for weight in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number for each folder, such as 3,1") from None


def _add_language_model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("rows for a language model")
    group.add_argument(
        "--template",
        metavar="NAME|FILE",
        help="tts, asr, audio, orpheus, llasa, csm, dia, moshi, or your own",
    )
    group.add_argument("--tokenizer", metavar="REPO|PATH", help="the language model's, from Hugging Face")
    group.add_argument("--length", type=int, metavar="N", help="leave out, and name, samples with more ids")
    group.add_argument("--pack", action="store_true", help="fill rows of --length with several samples")
    group.add_argument(
        "--prompt-from",
        metavar="FIELD",
        help="put a voice prompt with the same FIELD, such as speaker, before each sample",
    )
    group.add_argument("--turns-of", metavar="FIELD", help="join the samples that share FIELD, in time order")


def _add_parquet_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("parquet")
    group.add_argument("--codebook-first", action="store_true", help="[codebooks, frames], not time first")
    group.add_argument("--push", metavar="REPO", help="then upload to this dataset on the Hugging Face Hub")
    group.add_argument("--subset", metavar="NAME", help="the subset to upload as (default: default)")
    group.add_argument(
        "--private", action="store_true", help="make the repository private; refuse a public one"
    )


def run(arguments: Namespace) -> int:
    from wdsproc.exporting.job import export

    result = export(
        arguments.tokens,
        arguments.out,
        format=arguments.format,
        split=arguments.split,
        streams=arguments.streams,
        where=arguments.where,
        holdout=arguments.holdout,
        mix=arguments.mix,
        metadata=arguments.metadata,
        codebooks=arguments.codebooks,
        prompt_from=arguments.prompt_from,
        turns_of=arguments.turns_of,
        workers=arguments.workers,
        overwrite=arguments.overwrite,
        parts=arguments.parts,
        ref_audio=arguments.ref_audio,
        sources=arguments.sources,
        template=arguments.template,
        tokenizer=arguments.tokenizer,
        length=arguments.length,
        pack=arguments.pack,
        codebook_first=arguments.codebook_first,
        push=arguments.push,
        subset=arguments.subset,
        private=arguments.private,
        transfer=options.make_transfer(arguments),
        progress=True,
        all_ranks=True,
        announce=partial(_print_export, arguments),
    )
    return result["exit_code"]


def _print_export(arguments: Namespace, result: dict[str, Any]) -> None:
    """Print what the export holds, where it was pushed, and which shards it lacks."""
    samples = count(result["samples"], "sample")
    splits = ", ".join(f"{number:,} {split}" for split, number in result["splits"].items())
    lines = [f"{result['out']}: {samples} ({splits}) of {', '.join(result['streams'])}"]
    if "rows" in result:
        lines.append(_describe_rows(result))
    lines += limit_lines([f"  note: {note}" for note in result["notes"]])
    if result["pushed"]:
        lines.append(f"  pushed to {result['pushed']}")
    missing_shards = result["missing_shards"]
    if missing_shards:
        push_remark = ", and was not pushed" if arguments.push else ""
        lines.append(
            f"{' or '.join(arguments.tokens)} is incomplete, so the export lacks "
            f"{count(len(missing_shards), 'shard')}, such as {missing_shards[0]}{push_remark}. "
            "Finish it, and export again with --overwrite."
        )
    print_result(arguments, result, lines)


def _describe_rows(result: dict[str, Any]) -> str:
    line = f"  {count(sum(result['rows'].values()), 'row')}"
    if "filled" in result:
        line += f", {result['filled']:.1%} full"
    line += f", with {count(result['ids'], 'id')}; the vocabulary has {result['vocab_size']:,}"
    return line
