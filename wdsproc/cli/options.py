"""Groups of flags that several commands take, and the settings that they become."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from wdsproc.codecs.registry import CODECS, find_codec
from wdsproc.codecs.settings import CODEC_OPTIONS, ENGINES, KERNELS, PRECISIONS, CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.runtime.settings import REDO, RunSettings
from wdsproc.samples.selection import CUTS, Selection
from wdsproc.storage.sources import Transfer

SHARDS_HELP = (
    "files, folders, globs, brace ranges, list files, s3://, http(s)://, pipe:COMMAND, or - for stdin"
)
WHERE_HELP = """keep the samples that meet a condition, such as 'language == "es" and rms_db > -60'"""


def add_codec_flags(parser: ArgumentParser, options: Sequence[str] = tuple(CODEC_OPTIONS)) -> None:
    group = parser.add_argument_group(
        "codecs", "A setting is for every chosen codec that has it, or NAME=VALUE."
    )
    for option in options:
        _, value, about = CODEC_OPTIONS[option]
        owners = [name for name, entry in CODECS.items() if option in entry.options]
        about = about if len(owners) > 1 else f"{owners[0]}: {about}"
        form: dict[str, Any] = (
            {"action": "append", "metavar": value} if value else {"action": "append_const", "const": "yes"}
        )
        group.add_argument(f"--{option.replace('_', '-')}", help=about, **form)
    if "kmeans" in options:
        group.add_argument("--allow-pickle", action="store_true", help="trust a pickled --kmeans file")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: the local rank's GPU, if any)")


def add_engine_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--engine", choices=ENGINES, default=CodecSettings.engine, help="default %(default)s")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default=CodecSettings.precision,
        help="only fp32, the default, is exact",
    )
    about = "of the fast engine (default %(default)s: the fastest that are safe on the device)"
    parser.add_argument("--kernels", choices=KERNELS, default=CodecSettings.kernels, help=about)


def add_stored_codec_flags(parser: ArgumentParser) -> None:
    """For commands that load the codecs which made a folder."""
    parser.add_argument(
        "--codec", metavar="MODULE:FACTORY", help="trust this codec of your own, if it made OUT"
    )
    add_codec_flags(parser, ("weights", "kmeans"))


def stored_codecs(arguments: Namespace) -> list[CodecSettings]:
    return codec_settings(arguments, list(dict.fromkeys([*CODECS, *names(arguments.codec or "")])))


def codec_settings(arguments: Namespace, codecs: Sequence[str]) -> list[CodecSettings]:
    shared = _given(arguments, "engine", "precision", "kernels", "device", "allow_pickle")
    chosen: dict[str, dict[str, Any]] = {name: dict(shared) for name in codecs}
    if len(chosen) < len(codecs) or not chosen:
        raise UsageError("--codec takes one or more names, each once")
    entries = {name: find_codec(name) for name in chosen}
    for option, (parse, kind, _) in CODEC_OPTIONS.items():
        flag, given = f"--{option.replace('_', '-')}", getattr(arguments, option, None) or []
        for text in sorted(given, key=lambda text: text.partition("=")[0] in chosen):  # NAME=VALUE wins
            name, equals, value = text.partition("=")
            if not equals or name not in (*chosen, *CODECS):
                name, value = "", text
            targets = [each for each in chosen if name in ("", each) and option in entries[each].options]
            if not targets:
                raise UsageError(f"{flag} {text} applies to none of the chosen codecs ({', '.join(chosen)})")
            try:
                for target in targets:
                    chosen[target][option] = parse(value)
            except ValueError:
                raise UsageError(f"{flag} takes {kind} or NAME={kind}, not {text!r}") from None
    return [CodecSettings(name, **options) for name, options in chosen.items()]


def add_selection_flags(parser: ArgumentParser, captions: bool = True) -> None:
    group = parser.add_argument_group("samples")
    group.add_argument(
        "--audio-fields", type=names, metavar="A,B", help="recordings to encode (default: all)"
    )
    group.add_argument(
        "--min-seconds", type=float, metavar="S", help="leave out samples with a shorter recording"
    )
    group.add_argument(
        "--max-seconds", type=float, metavar="S", help="leave out samples with a longer recording"
    )
    group.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8, such as cp1251")
    group.add_argument("--where", metavar="EXPR", help=WHERE_HELP)
    about = "cut recordings at their pauses, into pieces of at most --max-seconds (default 30)"
    group.add_argument("--cut", choices=CUTS, help=about)
    if captions:
        about = f"JSON keys or members to try in turn (default {','.join(Selection.caption_fields)})"
        group.add_argument("--caption-fields", type=names, metavar="A,B", help=about)
        group.add_argument("--no-clip", dest="clip", action="store_false", help="write no CLIP ids")
        group.add_argument("--keep-audio", action="store_true", help="copy the audio to the output too")


def selection(arguments: Namespace) -> Selection:
    return Selection(**_given(arguments, *(field.name for field in fields(Selection))))


def add_transfer_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("transfers")
    for side, example in (("input", "--no-sign-request"), ("output", "--profile other")):
        about = f"extra aws options for the {side}: --aws-{side}='{example}'"
        group.add_argument(f"--aws-{side}", type=_words, metavar="OPTIONS", help=about)
    group.add_argument(
        "--retries", type=int, metavar="N", help=f"of a failed transfer (default {Transfer.retries})"
    )
    about = f"give up on a stream that is silent for this long (default {Transfer.stall_seconds:g})"
    group.add_argument("--stall-seconds", type=float, metavar="S", help=about)


def transfer(arguments: Namespace) -> Transfer:
    return Transfer(**_given(arguments, *(field.name for field in fields(Transfer))))


def add_launch_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("launch")
    group.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="loader processes for each rank (default: as its cores allow)",
    )
    group.add_argument("--rank", type=int, metavar="N", help="for job arrays: this task's number, from 0")
    group.add_argument("--world-size", type=int, metavar="N", help="for job arrays: the number of tasks")
    add_transfer_flags(parser)


def add_folder_flags(parser: ArgumentParser, about_input: str = SHARDS_HELP) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help=about_input)
    parser.add_argument("-o", "--out", required=True, help="the output folder, local or remote")
    parser.add_argument(
        "--root",
        metavar="PREFIX",
        help="outputs are named by the inputs' paths below this, where a table's paths start too",
    )
    parser.add_argument("--name", help="the output's name for a single input, such as a stream")
    add_rerun_flags(parser)


def add_rerun_flags(parser: ArgumentParser) -> None:
    about = (
        "do these finished shards again; corrupt ones fail their hash. "
        "`changed` and `all` give up the samples, sound and text that the sources have lost"
    )
    parser.add_argument("--redo", choices=REDO, help=about)
    about = "say what would be done and what would be lost, and write nothing"
    parser.add_argument("--dry-run", action="store_true", help=about)


def add_reject_flag(parser: ArgumentParser) -> None:
    about = "the share of rejects above which a shard fails (default: over 0.05 and over 3 samples, or all)"
    parser.add_argument("--max-rejected", type=float, metavar="SHARE", help=about)


def run_settings(arguments: Namespace) -> RunSettings:
    given = _given(arguments, *(field.name for field in fields(RunSettings)))
    return RunSettings(**given, progress=True, transfer=transfer(arguments))


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _words(text: str) -> tuple[str, ...]:
    return tuple(shlex.split(text))


def _given(arguments: Namespace, *keys: str) -> dict[str, Any]:
    """Only what the user set, so that each default is stated once, in its dataclass."""
    return {key: value for key in keys if (value := getattr(arguments, key, None)) is not None}
