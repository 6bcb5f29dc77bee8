"""The commands that Kaldi's `wav.scp` has in place of paths. The usual ones only read a file."""

import os
import re
import shlex

from wdsproc.core import limits
from wdsproc.core.errors import DataError, TransferError
from wdsproc.storage.registry import open_source
from wdsproc.storage.sources import Source, Transfer

# By program: its words without the file, as they may be. A rate or a depth is left to the codec's resampling.
_SOX_OUTPUT = r"-t \w+|--type \w+|-r ?\d+k?|--rate \d+k?|-b ?(?:16|24|32)|-e [\w-]+|-c ?1|--channels 1"
_FFMPEG_OUTPUT = r"-ar \d+k?|-ac 1|-ab \d+k?|-f wav|-(?:acodec|c:a) pcm_s16le|-vn|-(?:v|loglevel) \w+"
_USUAL = {
    "cat": r" FILE",
    "flac": r"(?: (?:-[cdsf]+|--decode|--stdout|--silent|--totally-silent))+ FILE",
    "sox": rf"(?: (?:-t (?!raw)\w+|-[qRDG]|-V\d?))* FILE(?: (?:{_SOX_OUTPUT}))* -"
    r"(?: remix (?:(?P<from_one>[1-9]\d?)|-))?(?: rate(?: -[hv])? \d+k?)?(?: channels 1)?",
    "sph2pipe": r"(?: (?:-f (?:wav|rif)|-p|-c (?P<from_one>[12])))* FILE",
    "ffmpeg": r"(?: (?:-(?:v|loglevel) \w+|-nostdin|-hide_banner|-threads \d+))* -i FILE"
    rf"(?: (?:{_FFMPEG_OUTPUT}|-threads \d+|-map_channel 0\.0\.(?P<from_zero>\d\d?)))* (?:-|pipe:1?)",
}


def is_command(text: str) -> bool:
    return text.rstrip().endswith("|")


def file_read_by(command: str) -> tuple[str, tuple[int, ...] | None] | None:
    """The file, and the channel that is taken from it. None if the command may do anything more."""
    text = command.rstrip().removesuffix("|")
    try:
        program, *words = shlex.split(text)
    except ValueError:
        return None
    if (usual := _USUAL.get(os.path.basename(program))) and not re.search(r"[$`|;<>]", text):
        for place in (n for n, word in enumerate(words) if not word.startswith("-")):
            if found := re.fullmatch(usual, " " + " ".join([*words[:place], "FILE", *words[place + 1 :]])):
                one, zero = map(found.groupdict().get, ("from_one", "from_zero"))
                several = text.count("-map_channel") > 1
                return (
                    None
                    if several
                    else (words[place], (int(one) - 1,) if one else (int(zero),) if zero else None)
                )
    return None


def output_of(command: str) -> bytes:
    try:
        with open_source(Source("pipe:" + command.rstrip().removesuffix("|")), Transfer()) as incoming:
            blocks = []
            for block in incoming.blocks():
                if incoming.received > limits.MEMBER_BYTES:
                    raise DataError("over_limit", f"its command gave over {limits.MEMBER_BYTES >> 30} GiB")
                blocks.append(block)
            return b"".join(blocks)
    except TransferError as error:
        raise DataError("bad_row", str(error)) from error
