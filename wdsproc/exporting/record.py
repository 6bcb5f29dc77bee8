"""The record that an export leaves in its folder: which samples it covers, and which files it wrote.

Each export has a file of its own, `.wdsproc-files/ID.json`, so that exports of different splits can share a
folder. A file counts as an export's only while it has the content that a record gives for it.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from wdsproc.core.errors import UsageError

RECORDS_FOLDER = ".wdsproc-files"
_RECORD_NAME = re.compile(re.escape(RECORDS_FOLDER) + r"/[0-9a-f]{16}\.json")
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class ExportRecord:
    """What one export covers and wrote. It depends on the tokens and the settings alone."""

    splits: list[str]
    """The names of its splits, with the one that `--holdout` makes."""
    shard_folders: list[str]
    """The folders of its shards, which show that `train` has the samples of `train-clean`."""
    shard_hashes: list[str]
    """The hashes of its shards that lie in no folder, which show them under any split's name."""
    selection: str
    """A hash of all that decides which samples it has, and in which split."""
    kind: str
    """Its format and streams."""
    files: dict[str, str]
    """The MD5 of each file, by its path in the export."""

    def overlaps(self, other: "ExportRecord") -> bool:
        """Say whether the two exports have a split or any shards in common."""
        return bool(
            set(self.splits) & set(other.splits)
            or set(self.shard_folders) & set(other.shard_folders)
            or set(self.shard_hashes) & set(other.shard_hashes)
        )

    def complements(self, other: "ExportRecord") -> bool:
        """Say whether the two have the same samples in other files, as features and their labels do."""
        shared = self.files.keys() & other.files.keys()
        agree_on_shared = all(self.files[name] == other.files[name] for name in shared)
        return self.selection == other.selection and self.kind != other.kind and agree_on_shared

    def encode(self) -> tuple[str, bytes]:
        """Return the record's path in the export, and its bytes. Equal exports get the same path."""
        data = json.dumps(vars(self), indent=1, sort_keys=True).encode() + b"\n"
        identifier = hashlib.sha256(data).hexdigest()[:16]
        return f"{RECORDS_FOLDER}/{identifier}.json", data


def is_record(name: str) -> bool:
    """Say whether this path in an export is that of a record."""
    return _RECORD_NAME.fullmatch(name) is not None


def decode_record(data: bytes, address: str) -> ExportRecord:
    """Parse the record that was read from `address`, and refuse one that names a file outside its folder."""
    advice = "so nothing was written: delete that export, or choose another folder with -o"
    try:
        record = msgspec.json.decode(data, type=ExportRecord)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{address} is not a readable record of an export ({error}), {advice}") from error
    for name in record.files:
        if "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
            raise UsageError(f"{address} names {name!r}, which is no path inside the export, {advice}")
    return record


def md5_of_blocks(blocks: Iterable[bytes]) -> str:
    """Hash a file's content. S3 lists the MD5 of a small file, so it can be compared without a download."""
    digest = hashlib.md5(usedforsecurity=False)
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def md5_of_file(path: Path | str) -> str:
    """Hash a local file as a record does."""
    with open(path, "rb", buffering=0) as file:
        return md5_of_blocks(iter(partial(file.read, _BLOCK_BYTES), b""))
