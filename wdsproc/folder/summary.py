"""Summing up where a list of shards stands in an output folder, for `status` and for the end of a job."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from msgspec import structs

from wdsproc.core.text import count
from wdsproc.folder import migration
from wdsproc.folder.joins import find_row_clash
from wdsproc.folder.receipts import FINISHED, ReceiptSummary
from wdsproc.folder.state import FolderState
from wdsproc.samples.events import PIECES_LISTED, ROWS_UNUSED, VAD_DROPPED_MS, WARNED, WITH_FIELD

_GRACE_SECONDS = 300  # A rank is overdue after this, plus twice the time that the slowest shard took.
_MIN_SECONDS = 1e-3  # This keeps a speed from being divided by zero.
_EXIT_INCOMPLETE = 1
_EXIT_DAMAGED = 3


@dataclass(frozen=True)
class Summary:
    """How far the shards of a job, or of a whole output folder, have come.

    Attributes:
        out: The address of the output folder.
        complete: Whether no shard has failed and none is left.
        exit_code: 1 if it is not complete, 3 if a shard is damaged and that was not accepted, and else 0.
        shards: The numbers of shards: `total`, `done`, `damaged`, `failed` and `left`.
        samples: The numbers of samples in the finished shards: `read`, `written`, `filtered` and `rejected`.
        audio_seconds: The length of the sound in the finished shards.
        rejects: The number of rejected samples by problem code, commonest first.
        problems: The `name`, `url`, `status` and `cause` of each shard that is damaged or failed, or whose
            files do not fit its receipt.
        ranks: For each `rank`: its `shards`, `audio_seconds`, `seconds`, `speed` and `last_finished` time.
        seconds_left: An estimate of the time until the job ends, or None if no rank seems to be working.
        run: The `shards`, `samples`, `audio_seconds` and `seconds` of the run that made this summary. After
            `tokenize`, `kept_tokens` counts its samples that needed no codec, as the folder had their tokens.
            Its `device` has the shares of time that the device was `busy` and `waited_for` each cause.
        text: The numbers of samples `without_caption` and of `captions_cut` by CLIP.
        notes: Anything else that the user should know.
        warnings: The number of warnings about what was written, by problem code.
        vad_dropped_seconds: The sound that `--cut vad` has left out, as it found no speech there.
    """

    out: str
    complete: bool
    exit_code: int
    shards: dict[str, int]
    samples: dict[str, int]
    audio_seconds: float
    rejects: dict[str, int]
    problems: list[dict[str, str]]
    ranks: list[dict[str, Any]]
    seconds_left: float | None
    run: dict[str, Any] = field(default_factory=dict)
    text: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: dict[str, int] = field(default_factory=dict)
    vad_dropped_seconds: float = 0.0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summarize_folder(folder_state: FolderState, accept_damaged: bool = False) -> Summary:
    """Sum up the shards of all runs in the folder."""
    accept_damaged = accept_damaged or folder_state.recipe.job == "repair"
    summary = summarize_shards(folder_state, folder_state.planned, accept_damaged, failures={})
    if summary.complete:
        clash = find_row_clash(folder_state)
        if clash:
            failures = dict.fromkeys(clash.shards, f"bad_table: {clash.cause}")
            summary = summarize_shards(folder_state, folder_state.planned, accept_damaged, failures)

    retired = folder_state.retired
    if retired:
        note = f"not counted: {count(len(retired), 'shard')} deleted with their files, such as {min(retired)}"
        summary = replace(summary, notes=[*summary.notes, note])

    # A job writes its recipe before its list of shards, and may be seen, or killed, in between.
    if not folder_state.planned:
        summary = replace(summary, complete=False, exit_code=_EXIT_INCOMPLETE, seconds_left=None)
    return summary


def summarize_shards(
    folder_state: FolderState, urls: Mapping[str, str], accept_damaged: bool, failures: Mapping[str, str]
) -> Summary:
    """Sum up the shards in `urls`, which has the address of each shard's source by the shard's name.

    `failures` has, by name, the causes of failed attempts, which may have left no receipt.
    """
    shards = {"total": len(urls), "done": 0, "damaged": 0, "failed": 0, "left": 0}
    problems = []
    finished = []
    for name, url in urls.items():
        status, cause = _find_status(folder_state, name, failures.get(name))
        shards[status] += 1
        if status in FINISHED:
            finished.append(folder_state.receipt_summaries[name])
        if cause:
            problems.append({"name": name, "url": url, "status": status, "cause": cause})

    samples = Counter({"read": 0, "written": 0, "filtered": 0, "rejected": 0})
    text = Counter({"without_caption": 0, "captions_cut": 0})
    rejects: Counter[str] = Counter()
    tallies: Counter[str] = Counter()
    for receipt in finished:
        samples.update(structs.asdict(receipt.counts))
        text.update(receipt.text)
        rejects.update(receipt.rejects)
        tallies.update(receipt.tallies)

    complete = not shards["failed"] and not shards["left"]
    exit_code = 0
    if not complete:
        exit_code = _EXIT_INCOMPLETE
    elif shards["damaged"] and not accept_damaged:
        exit_code = _EXIT_DAMAGED

    ranks = _measure_ranks(finished)
    return Summary(
        out=folder_state.url,
        complete=complete,
        exit_code=exit_code,
        shards=shards,
        samples=dict(samples),
        audio_seconds=sum(receipt.audio_seconds for receipt in finished),
        rejects=dict(rejects.most_common()),
        problems=problems,
        ranks=ranks,
        seconds_left=_estimate_seconds_left(shards["left"], finished, ranks),
        text=dict(text),
        notes=[*_explain_tallies(tallies), *migration.list_notes_on_guessed_text(text)],
        warnings=_count_warnings(tallies),
        vad_dropped_seconds=tallies[VAD_DROPPED_MS] / 1000,
    )


def _find_status(folder_state: FolderState, name: str, failure: str | None) -> tuple[str, str | None]:
    """Return a shard's status (`done`, `damaged`, `failed` or `left`), and the cause of any trouble."""
    if failure:
        return "failed", failure
    receipt = folder_state.receipt_summaries.get(name)
    if receipt:
        is_up_to_date = name in folder_state.finished and name not in folder_state.pending
        if is_up_to_date or receipt.status == "failed":
            return receipt.status, receipt.cause
    return "left", folder_state.find_damage(name)


def _estimate_seconds_left(
    shards_left: int, finished: Sequence[ReceiptSummary], ranks: Sequence[Mapping[str, Any]]
) -> float | None:
    """Divide the shards that are left by the pace of the working ranks. Return None if none is working."""
    if not shards_left:
        return 0.0
    # A rank that is overdue has died or run out of work, and no longer adds to the pace.
    slowest_seconds = max((receipt.finished - receipt.started for receipt in finished), default=0)
    overdue_seconds = _GRACE_SECONDS + 2 * slowest_seconds
    working = [rank for rank in ranks if time.time() - rank["last_finished"] < overdue_seconds]
    shards_per_second = sum(rank["shards"] / rank["seconds"] for rank in working)
    if not shards_per_second:
        return None
    return shards_left / shards_per_second


def _count_warnings(tallies: Counter[str]) -> dict[str, int]:
    """Return the number of warnings by problem code, commonest first."""
    warnings = {}
    for name, number in tallies.most_common():
        if name.startswith(WARNED):
            warnings[name.removeprefix(WARNED)] = number
    return warnings


def _explain_tallies(tallies: Counter[str]) -> Iterator[str]:
    """Yield a note for each tally that the user should hear of."""
    for name, number in tallies.items():
        if name.startswith(WITH_FIELD) and not number:
            yield f"no sample has the field {name.removeprefix(WITH_FIELD)}, which --where asks about"
    unused_rows = tallies[ROWS_UNUSED]
    if unused_rows:
        yield f"{count(unused_rows, 'row')} of --metadata without a sample (see __wdsproc__/receipts/)"
    pieces = tallies[PIECES_LISTED]
    if pieces:
        yield f"the recordings hold {count(pieces, 'piece')}, which `tokenize` will cut"


def _measure_ranks(finished: Sequence[ReceiptSummary]) -> list[dict[str, Any]]:
    """Return `Summary.ranks`: each rank's speed in the latest run in which it finished a shard.

    The speed is in seconds of audio per second.
    """
    by_run_and_rank: dict[tuple[str, int], list[ReceiptSummary]] = defaultdict(list)
    for receipt in finished:
        by_run_and_rank[receipt.run, receipt.rank].append(receipt)

    by_rank: dict[int, dict[str, Any]] = {}
    # The ids of runs sort by time, so a rank's latest run overwrites its earlier ones.
    for (_, rank), receipts in sorted(by_run_and_rank.items()):
        first_started = min(receipt.started for receipt in receipts)
        last_finished = max(receipt.finished for receipt in receipts)
        seconds = max(last_finished - first_started, _MIN_SECONDS)
        audio_seconds = sum(receipt.audio_seconds for receipt in receipts)
        by_rank[rank] = {
            "rank": rank,
            "shards": len(receipts),
            "audio_seconds": audio_seconds,
            "seconds": seconds,
            "speed": audio_seconds / seconds,
            "last_finished": last_finished,
        }
    return [by_rank[rank] for rank in sorted(by_rank)]
