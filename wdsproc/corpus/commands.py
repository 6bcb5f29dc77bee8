"""The shell commands that Kaldi's `wav.scp` may have in place of paths, such as `flac -cds a.flac |`.

The usual commands only read one file, and perhaps take one channel or change the rate. Such a command need
not be run, as the file itself can be packed. Any other command runs only with `--run-commands`.
"""

import os
import re
import shlex
from typing import NamedTuple

from wdsproc.core import limits
from wdsproc.core.errors import DataError, TransferError
from wdsproc.storage.registry import open_source
from wdsproc.storage.sources import Source, Transfer

# These options set the rate or the depth of the output. They can be ignored, as the codec resamples anyway.
_SOX_OUTPUT = r"-t \w+|--type \w+|-r ?\d+k?|--rate \d+k?|-b ?(?:16|24|32)|-e [\w-]+|-c ?1|--channels 1"
_FFMPEG_OUTPUT = r"-ar \d+k?|-ac 1|-ab \d+k?|-f wav|-(?:acodec|c:a) pcm_s16le|-vn|-(?:v|loglevel) \w+"
# Each program's pattern matches the arguments that are understood, with FILE in place of the input file. The
# groups `from_one` and `from_zero` capture a channel, and are named for how the program counts channels.
_KNOWN_ARGUMENTS = {
    "cat": r" FILE",
    "flac": r"(?: (?:-[cdsf]+|--decode|--stdout|--silent|--totally-silent))+ FILE",
    "sox": rf"(?: (?:-t (?!raw)\w+|-[qRDG]|-V\d?))* FILE(?: (?:{_SOX_OUTPUT}))* -"
    r"(?: remix (?:(?P<from_one>[1-9]\d?)|-))?(?: rate(?: -[hv])? \d+k?)?(?: channels 1)?",
    "sph2pipe": r"(?: (?:-f (?:wav|rif)|-p|-c (?P<from_one>[12])))* FILE",
    "ffmpeg": r"(?: (?:-(?:v|loglevel) \w+|-nostdin|-hide_banner|-threads \d+))* -i FILE"
    rf"(?: (?:{_FFMPEG_OUTPUT}|-threads \d+|-map_channel 0\.0\.(?P<from_zero>\d\d?)))* (?:-|pipe:1?)",
}
_SHELL_SYNTAX = re.compile(r"[$`|;<>]")


class CommandInput(NamedTuple):
    """The file that a command reads, and the one channel that it takes, counted from 0, or None for all."""

    path: str
    channel: tuple[int, ...] | None


def is_command(text: str) -> bool:
    return text.rstrip().endswith("|")


def file_read_by(command: str) -> CommandInput | None:
    """Return the file and the channel that a command reads, or None if the command may do anything more."""
    command = command.rstrip().removesuffix("|")
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        return None
    pattern = _KNOWN_ARGUMENTS.get(os.path.basename(program))
    if not pattern or _SHELL_SYNTAX.search(command) or command.count("-map_channel") > 1:
        return None
    # Any argument that is no option may be the file, so each is tried in turn.
    for position, argument in enumerate(arguments):
        if argument.startswith("-"):
            continue
        with_placeholder = [*arguments[:position], "FILE", *arguments[position + 1 :]]
        match = re.fullmatch(pattern, " " + " ".join(with_placeholder))
        if not match:
            continue
        groups = match.groupdict()
        if groups.get("from_one"):
            return CommandInput(argument, channel=(int(groups["from_one"]) - 1,))
        if groups.get("from_zero"):
            return CommandInput(argument, channel=(int(groups["from_zero"]),))
        return CommandInput(argument, channel=None)
    return None


def run_command(command: str) -> bytes:
    """Run a command in a shell, and return what it prints. Raise DataError if it fails or prints too much."""
    source = Source("pipe:" + command.rstrip().removesuffix("|"))
    try:
        with open_source(source, Transfer()) as incoming:
            blocks = []
            for block in incoming.blocks():
                if incoming.received > limits.MEMBER_BYTES:
                    raise DataError("over_limit", f"its command gave over {limits.MEMBER_BYTES >> 30} GiB")
                blocks.append(block)
            return b"".join(blocks)
    except TransferError as error:
        raise DataError("bad_row", str(error)) from error
