"""The summary that a run returns: where its folder stands, and under `run`, what this run has done."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from wdsproc.folder.losses import Loss
from wdsproc.folder.records import tar_path
from wdsproc.folder.state import FolderState
from wdsproc.folder.summary import Summary, summarize_shards
from wdsproc.runtime.publishing import ShardOutcome
from wdsproc.runtime.usage import Usage, summarize_usage
from wdsproc.storage.sources import Source


def summarize_run(
    *,
    folder_state: FolderState,
    covered: Sequence[Source],
    planned: Sequence[Source],
    outcomes: Mapping[str, ShardOutcome],
    usages: Sequence[Usage],
    rank: int | None,
    accept_damaged: bool,
    began: float,
) -> Summary:
    """Sum up the `covered` sources, of which the run had `planned` to write some.

    `rank` is None unless the summary covers only that rank's share. `began` is on the monotonic clock.
    """
    failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
    run: dict[str, Any] = {
        "shards": len(outcomes) - len(failures),
        "audio_seconds": sum(outcome.audio_seconds for outcome in outcomes.values()),
        "samples": sum(outcome.samples for outcome in outcomes.values()),
        "kept_tokens": sum(outcome.kept_tokens for outcome in outcomes.values()),
        "rank": rank,
    }
    device = summarize_usage(usages)
    has_kept_all = 0 < run["kept_tokens"] == run["samples"]
    if device and not has_kept_all:  # A device that had nothing to encode has not waited for anything.
        run["device"] = device
    urls = {source.name: source.shown for source in covered}
    summary = summarize_shards(folder_state, urls, accept_damaged, failures)
    run["skipped"] = len(covered) - len(planned)
    run["seconds"] = time.monotonic() - began
    return replace(summary, run=run)


def mark_as_dry_run(summary: Summary, planned: Sequence[Source], losses: Sequence[Loss]) -> Summary:
    """Return the summary for `--dry-run`, which tells what a real run would write and lose."""
    forecast = {
        "shards": 0,
        "dry_run": True,
        "would_write": [{"url": source.shown, "output": tar_path(source.name)} for source in planned],
        "would_lose": msgspec.to_builtins(losses),
    }
    return replace(summary, exit_code=0, run=summary.run | forecast)
