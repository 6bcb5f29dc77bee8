"""The record of a source, the settings for reaching it, and the hiding of secrets in its address."""

import re
from dataclasses import dataclass, replace

from wdsproc.core.errors import UsageError

TAR_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)
TABLE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet)(\.gz)?$", re.IGNORECASE)
# An address with one colon and none of these characters can hold no secret.
_SIGNS_OF_SECRET = re.compile(r"[?@=\s]")
# Each pattern finds one kind of secret, and comes with its replacement.
_SECRETS = (
    # This is a user and a password before the host.
    (re.compile(r"(https?://)[^\s/@'\"]+@"), r"\1"),
    # This is a query string, which may hold a signature.
    (re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]*"), r"\1"),
    # This is the value of a header, such as `Authorization: Bearer ...`.
    (re.compile(r"(?i)((?:authorization|cookie|token|key|secret):\s*)(?:\w+ )?[^\s'\"]+"), r"\1***"),
    # This is the value of an option or a variable in a command.
    (re.compile(r"(?i)(\s(?:-u|--user|--password|--oauth2-bearer)[ =]|(?:token|secret)\w*=)\S+"), r"\1***"),
)


@dataclass(frozen=True)
class Transfer:
    """The settings for fetching and storing bytes.

    Attributes:
        retries: How many times a failed transfer is tried again.
        stall_seconds: How long a transfer may deliver nothing before it counts as failed.
        aws_input: Extra arguments for the aws CLI when it reads an input.
        aws_output: Extra arguments for the aws CLI when it reads or writes the output folder.
    """

    retries: int = 3
    stall_seconds: float = 120.0
    aws_input: tuple[str, ...] = ()
    aws_output: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.retries < 0 or not self.stall_seconds > 0:
            raise UsageError("--retries must be 0 or more, and --stall-seconds above 0")


def make_output_transfer(transfer: Transfer) -> Transfer:
    """Return the settings with which a backend reads and writes an output folder.

    A backend looks only at `aws_input`, so the output's options are put there.
    """
    return replace(transfer, aws_input=transfer.aws_output)


@dataclass(frozen=True)
class Source:
    """One input of a job: a shard, or a shard that is yet to be made of a corpus.

    Attributes:
        url: A path, a URL, a `pipe:` command, or `-` for standard input.
        size: The size in bytes, or None if only fetching can tell.
        name: The name of the source's output, without `.tar`.
        stamp: A text that changes whenever the file is written again, or None if only fetching can tell.
        sha256: The hash that a receipt gives for the file, against which reading checks it.
        table: The address of the source's side table (`--metadata`).
        table_version: A text that changes with the content of that table.
        split: The source's split, or None if nothing says one.
        corpus: The name of the corpus, for a shard that is yet to be made of one.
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
        """Return the address without its secrets, for messages and records."""
        return redact(self.url)


def redact(text: str) -> str:
    """Remove the query strings, passwords and tokens that addresses and commands can hold."""
    # This quick test spares most addresses the patterns, as a job can have 100,000 addresses.
    is_plain_address = text.count(":") == 1 and not _SIGNS_OF_SECRET.search(text)
    if ("://" in text and not is_plain_address) or text.startswith("pipe:"):
        for pattern, replacement in _SECRETS:
            text = pattern.sub(replacement, text)
    return text
