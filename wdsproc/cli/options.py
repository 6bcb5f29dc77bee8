"""The groups of flags that several commands take, and the settings that they become.

A flag is stored under the name of the settings' field that it fills. A flag that takes a value defaults to
None, so that its true default is stated once, in the settings' dataclass. `codec_options.py` has the flags of
codecs.
"""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from wdsproc.runtime.settings import REDO_CHOICES, RunSettings
from wdsproc.samples.selection import CHANNELS, CUTS, Selection
from wdsproc.storage.sources import Transfer

SHARDS_HELP = (
    "files, folders, globs, brace ranges, list files, s3://, http(s)://, pipe:COMMAND, or - for stdin"
)
WHERE_HELP = """keep the samples that meet a condition, such as 'language == "es" and rms_db > -60'"""


def add_selection_flags(parser: ArgumentParser, captions: bool = True) -> None:
    """Add the flags that choose samples and recordings, and with `captions` those about the other members."""
    group = parser.add_argument_group("samples")
    group.add_argument(
        "--audio-fields", type=split_names, metavar="A,B", help="recordings to encode (default: all)"
    )
    group.add_argument(
        "--min-seconds", type=float, metavar="S", help="leave out samples with a shorter recording"
    )
    group.add_argument(
        "--max-seconds", type=float, metavar="S", help="leave out samples with a longer recording"
    )
    group.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8, such as cp1251")
    group.add_argument("--where", metavar="EXPR", help=WHERE_HELP)
    group.add_argument(
        "--cut",
        choices=CUTS,
        help="cut recordings at their pauses, into pieces of at most --max-seconds (default 30)",
    )
    group.add_argument(
        "--channels",
        choices=CHANNELS,
        help=f"mix a recording's channels to mono, or encode each alone (default {Selection.channels})",
    )
    if captions:
        group.add_argument(
            "--caption-fields",
            type=split_names,
            metavar="A,B",
            help=f"JSON keys or members to try in turn (default {','.join(Selection.caption_fields)})",
        )
        group.add_argument("--no-clip", dest="clip", action="store_false", help="write no CLIP ids")
        group.add_argument("--keep-audio", action="store_true", help="copy the audio to the output too")


def add_transfer_flags(parser: ArgumentParser) -> None:
    """Add the flags for reading and writing remote files."""
    group = parser.add_argument_group("transfers")
    group.add_argument(
        "--aws-input",
        type=_words,
        metavar="OPTIONS",
        help="extra aws options for the input: --aws-input='--no-sign-request'",
    )
    group.add_argument(
        "--aws-output",
        type=_words,
        metavar="OPTIONS",
        help="extra aws options for the output: --aws-output='--profile other'",
    )
    group.add_argument(
        "--retries", type=int, metavar="N", help=f"of a failed transfer (default {Transfer.retries})"
    )
    group.add_argument(
        "--stall-seconds",
        type=float,
        metavar="S",
        help=f"give up on a stream that is silent for this long (default {Transfer.stall_seconds:g})",
    )


def add_launch_flags(parser: ArgumentParser) -> None:
    """Add the flags for workers and ranks, and those for transfers."""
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


def add_folder_flags(parser: ArgumentParser, shards_help: str = SHARDS_HELP) -> None:
    """Add the input, the output and the flags for reruns, for a job that fills a folder from shards."""
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help=shards_help)
    parser.add_argument("-o", "--out", required=True, help="the output folder, local or remote")
    parser.add_argument(
        "--root",
        metavar="PREFIX",
        help="outputs are named by the inputs' paths below this, where a table's paths start too",
    )
    parser.add_argument("--name", help="the output's name for a single input, such as a stream")
    add_rerun_flags(parser)


def add_rerun_flags(parser: ArgumentParser) -> None:
    """Add the flags for running a job into a folder that has finished shards."""
    parser.add_argument(
        "--redo",
        choices=REDO_CHOICES,
        help="do these finished shards again; corrupt ones fail their hash. "
        "`changed` and `all` give up the samples, sound and text that the sources have lost",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="say what would be done and what would be lost, and write nothing",
    )


def add_reject_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max-rejected",
        type=float,
        metavar="SHARE",
        help="the share of rejects above which a shard fails (default: over 0.05 and over 3 samples, or all)",
    )


def add_sources_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sources", nargs="+", metavar="SHARDS", help="where the input shards are, if they have moved"
    )


def make_selection(arguments: Namespace) -> Selection:
    return Selection(**collect_set_flags(arguments, list_field_names(Selection)))


def make_transfer(arguments: Namespace) -> Transfer:
    return Transfer(**collect_set_flags(arguments, list_field_names(Transfer)))


def make_run_settings(arguments: Namespace) -> RunSettings:
    set_flags = collect_set_flags(arguments, list_field_names(RunSettings))
    return RunSettings(**set_flags, progress=True, transfer=make_transfer(arguments))


def collect_set_flags(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of these flags by name, without any that is None or that the command lacks."""
    values = {}
    for name in names:
        value = getattr(arguments, name, None)
        if value is not None:
            values[name] = value
    return values


def list_field_names(settings_class: type) -> list[str]:
    return [field.name for field in fields(settings_class)]


def split_names(text: str) -> tuple[str, ...]:
    """Split a flag's value at its commas, and drop spaces and empty names."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _words(text: str) -> tuple[str, ...]:
    """Split a flag's value as a shell would. argparse prints this function's name if the quotes are wrong."""
    return tuple(shlex.split(text))
