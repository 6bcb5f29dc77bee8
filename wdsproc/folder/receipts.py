"""A shard's receipt, which says what became of the shard, and the short form that planning works with."""

from collections import Counter

from msgspec import Struct

from wdsproc.core.problems import Problem
from wdsproc.folder.records import parse_record

FINISHED = ("done", "damaged")
"""The statuses of a receipt that vouches for a tar."""


class Counts(Struct):
    """What became of a source's samples. `read` is the sum of the other three.

    Attributes:
        read: The samples that were found in the source.
        written: The samples in the tar.
        filtered: The samples that the user's filters left out, such as `--max-seconds` or `--where`.
        rejected: The samples that were left out because something was wrong with them.
    """

    read: int
    written: int
    filtered: int
    rejected: int


class RecordedProblem(Struct, omit_defaults=True):
    """A `Problem` as a receipt stores it.

    Attributes:
        code: The kind of problem, out of those in `core/problems.py`.
        severity: `error` or `warning`.
        key: The key of the sample that has the problem, if it is one sample's.
        offset: The problem's place in the uncompressed source, in bytes.
        detail: The message for the user.
        outcome: `rejected` or `filtered` if the problem cost a sample.
    """

    code: str
    severity: str
    key: str | None
    offset: int | None
    detail: str
    outcome: str | None = None

    @classmethod
    def from_problem(cls, problem: Problem, outcome: str | None = None) -> "RecordedProblem":
        return cls(**problem.to_json(), outcome=outcome)


class Provenance(Struct, omit_defaults=True):
    """A shard's source as it was read, so that a rerun can tell whether the source has changed.

    Attributes:
        url: The source's address, without secrets.
        size: Its size in bytes, if that is known.
        stamp: Its times or its ETag, which change when it is written or copied.
        xxh3: The hash of the bytes that were read.
        sha256: The hash in the source's own receipt, if it lies in a parent folder.
        table_version: The version of the side table (`--metadata`) that was joined to it.
        expected_sha256: Holds the value of `sha256` instead, if the source was found to be damaged.
    """

    url: str
    size: int | None
    stamp: str | None = None
    xxh3: str | None = None
    sha256: str | None = None
    table_version: str | None = None
    expected_sha256: str | None = None


class Timing(Struct):
    """When the work on a shard started and finished, in seconds since the epoch."""

    started: float
    finished: float


class Receipt(Struct, omit_defaults=True):
    """What became of one shard. It is stored after the shard's tar and index, and vouches for both.

    Attributes:
        format_version: The version of the folder's layout.
        name: The shard's name.
        source: What the shard was made from.
        status: `done`; `damaged`, if the tar has only the whole samples of a damaged source; or `failed`,
            if there is no tar.
        cause: The problem that made the shard damaged or failed, as text that begins with its code.
        counts: How many samples were read, and what became of them.
        audio_seconds: The length of all sound that the written samples stand for.
        fields: The type of each field, as `folder/field_types.py` spells it.
        size: The tar's size in bytes, or None for a failed shard.
        sha256: The tar's hash, or None for a failed shard.
        run: The id of the run that wrote the shard.
        rank: The rank that wrote it.
        timing: When that rank worked on it.
        problems: Every problem that was met, including one for each sample that was left out.
        index_size: The size of the index in bytes, or None for a failed shard.
        index_xxh3: The hash of the index, or None for a failed shard. Release 0.1.0 did not store it.
        text: Counts of the remarks about text, such as `without_caption` and `captions_cut`.
        tallies: Counts of listed pieces, rows of `--metadata`, fields of `--where` and warnings.
            `samples/events.py` names them.
    """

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


def parse_finished_receipt(data: bytes | None) -> Receipt | None:
    """Parse a receipt that vouches for a tar. Return None for a missing, unreadable or failed one."""
    try:
        receipt = parse_record(data or b"", Receipt)
    except ValueError:
        return None
    return receipt if receipt.status in FINISHED else None


class ReceiptSummary(Struct, frozen=True):
    """A receipt without its list of problems, small enough to keep for every shard and in `summary.json`.

    A field means what the `Receipt`'s field of that name means. The other fields are these:

    Attributes:
        source_size, source_stamp, source_xxh3, source_sha256, source_table_version: The fields of the
            receipt's `Provenance`.
        started, finished: The fields of the receipt's `Timing`.
        rejects: The number of rejected samples, by problem code.
    """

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
    def from_receipt(cls, receipt: Receipt) -> "ReceiptSummary":
        """Summarize a receipt. Of its problems, only the counts of rejected samples are kept."""
        rejects = Counter(problem.code for problem in receipt.problems if problem.outcome == "rejected")
        return cls(
            status=receipt.status,
            source_size=receipt.source.size,
            size=receipt.size,
            sha256=receipt.sha256,
            counts=receipt.counts,
            audio_seconds=receipt.audio_seconds,
            rejects=dict(rejects),
            fields=receipt.fields,
            cause=receipt.cause,
            run=receipt.run,
            rank=receipt.rank,
            started=receipt.timing.started,
            finished=receipt.timing.finished,
            index_size=receipt.index_size,
            index_xxh3=receipt.index_xxh3,
            text=receipt.text,
            source_stamp=receipt.source.stamp,
            source_xxh3=receipt.source.xxh3,
            source_sha256=receipt.source.sha256,
            source_table_version=receipt.source.table_version,
            tallies=receipt.tallies,
        )

    @property
    def was_refused(self) -> bool:
        """Tell whether the shard failed because the guard refused it.

        The stored summary has no field for the cause's code, but a stored `cause` always begins with it.
        """
        return self.cause is not None and self.cause.startswith("would_lose")
