"""Shards named `0.tar`, `1.tar` and so on, chosen by number as LAION's `check_tars.py` chooses them."""

import glob
import re
import shlex
from collections.abc import Collection
from dataclasses import replace

from wdsproc.core.errors import UsageError
from wdsproc.storage.lists import expand_shards
from wdsproc.storage.registry import has_folders, is_local
from wdsproc.storage.sources import Transfer, redact


def list_numbered_shards(
    folder: str, start: int, end: int | None, exclude: Collection[int], transfer: Transfer
) -> tuple[list[str], Transfer]:
    """Return the addresses of the shards from `start` up to `end`, and the transfer to read them with.

    Without an `end`, the folder is listed. A folder given as `pipe:aws s3 cp s3://…` becomes `s3://…`, which
    can be listed, and the command's options join those of the transfer.
    """
    if re.match(r"pipe:\s*aws\s", folder):
        folder, aws_options = _parse_aws_command(folder)
        transfer = replace(transfer, aws_input=(*transfer.aws_input, *aws_options))
    folder = folder.rstrip("/ ")
    if end is not None:
        numbers = list(range(start, end))
    elif has_folders(folder):
        numbers = [number for number in _list_numbers(folder, transfer) if number >= start]
    else:
        raise UsageError(f"{redact(folder)} cannot be listed: give --end")
    urls = [f"{folder}/{number}.tar" for number in numbers if number not in exclude]
    if not urls:
        raise UsageError(f"--start, --end and --exclude leave no shard named like {redact(folder)}/0.tar")
    return urls, transfer


def _parse_aws_command(command: str) -> tuple[str, list[str]]:
    """Return the S3 address in a `pipe:aws s3 cp` command, and the command's further options."""
    arguments = shlex.split(command.removeprefix("pipe:"))[1:]
    addresses = [argument for argument in arguments if argument.startswith("s3://")]
    if not addresses:
        raise UsageError(f"--tar-path {redact(command)} names no s3:// folder")
    address = addresses[0]
    options = [argument for argument in arguments if argument not in (address, "s3", "cp", "-", "--quiet")]
    return address, options


def _list_numbers(folder: str, transfer: Transfer) -> list[int]:
    """List the numbers of the folder's shards in order. A name with leading zeros is not such a shard."""
    escaped_folder = glob.escape(folder) if is_local(folder) else folder
    numbers = []
    for source in expand_shards(f"{escaped_folder}/*.tar", transfer):
        match = re.search(r"/(0|[1-9][0-9]*)\.tar$", source.url)
        if match:
            numbers.append(int(match[1]))
    return sorted(numbers)
