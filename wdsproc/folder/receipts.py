"""A shard's receipt, and the short form of it that planning and summaries work with."""

from collections import Counter
from contextlib import suppress

from msgspec import Struct

from wdsproc.core.problems import Problem
from wdsproc.folder.records import parse_record

FINISHED = ("done", "damaged")


class Counts(Struct):
    read: int
    written: int
    filtered: int
    rejected: int


class RecordedProblem(Struct, omit_defaults=True):
    """A problem. `outcome` is `rejected` or `filtered` where it cost a sample."""

    code: str
    severity: str
    key: str | None
    offset: int | None
    detail: str
    outcome: str | None = None

    @classmethod
    def of(cls, problem: Problem, outcome: str | None = None) -> "RecordedProblem":
        return cls(**problem.to_json(), outcome=outcome)


class Provenance(Struct, omit_defaults=True):
    """The source as it was read. `sha256` is what its own receipt said.

    Of a source that was found damaged, that is `expected_sha256` instead.
    """

    url: str
    size: int | None
    stamp: str | None = None
    xxh3: str | None = None
    sha256: str | None = None
    table_version: str | None = None
    expected_sha256: str | None = None


class Timing(Struct):
    started: float
    finished: float


class Receipt(Struct, omit_defaults=True):
    """`status` is done, damaged or failed."""

    format_version: int
    name: str
    source: Provenance
    status: str
    cause: str | None
    counts: Counts
    audio_seconds: float
    fields: dict[str, str]
    size: int | None
    sha256: str | None
    run: str
    rank: int
    timing: Timing
    problems: list[RecordedProblem]
    index_size: int | None = None
    index_xxh3: str | None = None
    text: dict[str, int] = {}
    tallies: dict[str, int] = {}


def finished_receipt(data: bytes | None) -> Receipt | None:
    """Parse a receipt that vouches for a tar. Return None for a failed shard's, or an unreadable one."""
    with suppress(ValueError):
        receipt = parse_record(data or b"", Receipt)
        if receipt.status in FINISHED:
            return receipt
    return None


class ReceiptSummary(Struct, frozen=True):
    """A receipt without its list of problems."""

    status: str
    source_size: int | None
    size: int | None
    sha256: str | None
    counts: Counts
    audio_seconds: float
    rejects: dict[str, int]
    fields: dict[str, str]
    cause: str | None
    run: str
    rank: int
    started: float
    finished: float
    index_size: int | None = None
    index_xxh3: str | None = None
    text: dict[str, int] = {}
    source_stamp: str | None = None
    source_xxh3: str | None = None
    source_sha256: str | None = None
    source_table_version: str | None = None
    tallies: dict[str, int] = {}

    @classmethod
    def of(cls, receipt: Receipt) -> "ReceiptSummary":
        same = {name: getattr(receipt, name) for name in cls.__struct_fields__ if hasattr(receipt, name)}
        source = {
            f"source_{n}": getattr(receipt.source, n)
            for n in ("size", "stamp", "xxh3", "sha256", "table_version")
        }
        rejects = dict(Counter(each.code for each in receipt.problems if each.outcome == "rejected"))
        timing = receipt.timing
        return cls(**same, **source, rejects=rejects, started=timing.started, finished=timing.finished)
