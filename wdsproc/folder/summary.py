"""Where a list of shards stands in an output folder."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from msgspec import structs

from wdsproc.core.text import count
from wdsproc.folder import migration
from wdsproc.folder.joins import find_row_clash
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.state import FolderState
from wdsproc.samples.events import PIECES_LISTED, ROWS_UNUSED, VAD_DROPPED_MS, WARNED, WITH_FIELD

_GRACE_SECONDS = 300


@dataclass(frozen=True)
class Summary:
    """`shards` counts total, done, damaged, failed and left. `samples` counts read, written, filtered
    and rejected in the finished ones. `problems` gives name, status and cause of each damaged, failed or
    harmed shard. `run` has the shards, audio_seconds and seconds of the run that made this summary.
    After `tokenize`, its `device` has the shares of time that it was `busy` and `waited_for` each cause.
    `text` counts the samples `without_caption` and the `captions_cut` by CLIP.
    `warnings` counts, by code, those about what was written. `notes` are what else the user should know.
    `vad_dropped_seconds` is the sound that `--cut vad` has left out, as it found no speech there.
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


def folder_summary(folder_state: FolderState, accept_damaged: bool = False) -> Summary:
    """Of the shards of all runs."""
    accept_damaged = accept_damaged or folder_state.recipe.job == "repair"
    summary = summarize(folder_state, folder_state.planned, accept_damaged, {})
    clash = find_row_clash(folder_state) if summary.complete else None
    if clash:
        failures = dict.fromkeys(clash.shards, f"bad_table: {clash.cause}")
        summary = summarize(folder_state, folder_state.planned, accept_damaged, failures)
    if folder_state.retired:
        retired = folder_state.retired
        gone = f"{count(len(retired), 'shard')} deleted with their files, such as {min(retired)}"
        summary = replace(summary, notes=[*summary.notes, f"not counted: {gone}"])
    # A job writes its recipe before its list of shards, and may be seen, or killed, in between.
    return (
        summary if folder_state.planned else replace(summary, complete=False, exit_code=1, seconds_left=None)
    )


def summarize(
    folder_state: FolderState, urls: Mapping[str, str], accept_damaged: bool, failures: Mapping[str, str]
) -> Summary:
    """Both are by name. `failures` are the causes of attempts that may have left no receipt."""
    shards = Counter(dict.fromkeys(("done", "damaged", "failed", "left"), 0))
    samples = Counter(dict.fromkeys(("read", "written", "filtered", "rejected"), 0))
    text = Counter(dict.fromkeys(("without_caption", "captions_cut"), 0))
    rejects: Counter[str] = Counter()
    tallies: Counter[str] = Counter()
    problems, finished = [], []
    for name, url in urls.items():
        brief, cause = folder_state.receipt_summaries.get(name), failures.get(name)
        if cause is None and brief and name in folder_state.finished and name not in folder_state.pending:
            status, cause = brief.status, brief.cause
            finished.append(brief)
            samples.update(structs.asdict(brief.counts))
            text.update(brief.text)
            rejects.update(brief.rejects)
            tallies.update(brief.tallies)
        elif cause is None and brief and brief.status == "failed":
            status, cause = "failed", brief.cause
        else:
            status, cause = "failed" if cause else "left", cause or folder_state.find_damage(name)
        shards[status] += 1
        if cause:
            problems.append({"name": name, "url": url, "status": status, "cause": cause})
    complete = not shards["failed"] and not shards["left"]
    ranks = rank_speeds(finished)
    # A rank that is overdue has died or run out of work, and no longer adds to the pace.
    overdue = _GRACE_SECONDS + 2 * max((brief.finished - brief.started for brief in finished), default=0)
    live = [rank for rank in ranks if time.time() - rank["last_finished"] < overdue]
    pace = sum(rank["shards"] / rank["seconds"] for rank in live)
    return Summary(
        folder_state.url,
        complete,
        1 if not complete else 3 if shards["damaged"] and not accept_damaged else 0,
        {"total": len(urls), **shards},
        dict(samples),
        sum(brief.audio_seconds for brief in finished),
        dict(rejects.most_common()),
        problems,
        ranks,
        0.0 if not shards["left"] else shards["left"] / pace if pace else None,
        text=dict(text),
        notes=[*_notes(tallies), *migration.notes_on_guessed_text(text)],
        warnings={
            name.removeprefix(WARNED): n for name, n in tallies.most_common() if name.startswith(WARNED)
        },
        vad_dropped_seconds=tallies[VAD_DROPPED_MS] / 1000,
    )


def _notes(tallies: Counter[str]) -> Iterator[str]:
    for name, number in tallies.items():
        if name.startswith(WITH_FIELD) and not number:
            yield f"no sample has the field {name.removeprefix(WITH_FIELD)}, which --where asks about"
    if unused := tallies[ROWS_UNUSED]:
        yield f"{count(unused, 'row')} of --metadata without a sample (see __wdsproc__/receipts/)"
    if pieces := tallies[PIECES_LISTED]:
        yield f"the recordings hold {count(pieces, 'piece')}, which `tokenize` will cut"


def rank_speeds(receipt_summaries: Sequence[ReceiptSummary]) -> list[dict[str, Any]]:
    """For each rank, its seconds of audio per second in the latest run that it finished a shard in."""
    workers: dict[tuple[str, int], list[ReceiptSummary]] = defaultdict(list)
    for brief in receipt_summaries:
        workers[brief.run, brief.rank].append(brief)
    rows: dict[int, dict[str, Any]] = {}
    for (_, rank), done in sorted(workers.items()):  # run ids sort by time, so a rank's latest run wins
        began, ended = min(brief.started for brief in done), max(brief.finished for brief in done)
        audio, seconds = sum(brief.audio_seconds for brief in done), max(ended - began, 1e-3)
        rows[rank] = {
            "rank": rank,
            "shards": len(done),
            "audio_seconds": audio,
            "seconds": seconds,
            "speed": audio / seconds,
            "last_finished": ended,
        }
    return [rows[rank] for rank in sorted(rows)]
