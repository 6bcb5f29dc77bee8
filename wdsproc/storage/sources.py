"""A shard's address, and how to reach it."""

import re
from dataclasses import dataclass, replace

from wdsproc.core.errors import UsageError

TAR_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)
TABLE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet)(\.gz)?$", re.IGNORECASE)
_HINTS = re.compile(r"[?@=\s]")
_SECRETS = (
    (re.compile(r"(https?://)[^\s/@'\"]+@"), r"\1"),
    (re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]*"), r"\1"),
    (
        re.compile(r"(?i)((?:authorization|cookie|token|key|secret):\s*)(?:\w+ )?[^\s'\"]+"),
        r"\1***",
    ),
    (
        re.compile(r"(?i)(\s(?:-u|--user|--password|--oauth2-bearer)[ =]|(?:token|secret)\w*=)\S+"),
        r"\1***",
    ),
)


@dataclass(frozen=True)
class Transfer:
    """How bytes are fetched and stored. The `aws_` options are extra arguments for the aws CLI."""

    retries: int = 3
    stall_seconds: float = 120.0
    aws_input: tuple[str, ...] = ()
    aws_output: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.retries < 0 or not self.stall_seconds > 0:
            raise UsageError("--retries must be 0 or more, and --stall-seconds above 0")


def for_output(transfer: Transfer) -> Transfer:
    """A backend goes by the input's options. An output folder is read and written with its own."""
    return replace(transfer, aws_input=transfer.aws_output)


@dataclass(frozen=True)
class Source:
    """`size` and `stamp` are None where only fetching can tell. `sha256` is what a receipt says of it.

    `table` is the address of its `--metadata`, and `table_version` changes with that table's content.
    `split` is None if nothing says one. A shard that is yet to be made of a corpus has the `corpus`'s name.
    """

    url: str
    size: int | None = None
    name: str = ""
    stamp: str | None = None
    sha256: str | None = None
    table: str | None = None
    table_version: str | None = None
    split: str | None = None
    corpus: str | None = None

    @property
    def shown(self) -> str:
        return redact(self.url)


def redact(text: str) -> str:
    """Without the query strings, passwords and tokens that addresses and commands can hold."""
    plain = text.count(":") == 1 and not _HINTS.search(text)  # quick, as a job has 100,000 addresses
    if ("://" in text and not plain) or text.startswith("pipe:"):
        for pattern, replacement in _SECRETS:
            text = pattern.sub(replacement, text)
    return text
