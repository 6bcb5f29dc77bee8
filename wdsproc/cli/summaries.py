"""Putting the summary of an output folder, and of the run that has just written to it, into words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from wdsproc.cli.output import EXIT_DAMAGED_SOURCES, EXIT_WORK_LEFT, limit_lines
from wdsproc.core.problems import CAUTION_IN_WORDS
from wdsproc.core.text import count, duration

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary

# A wait of the device is named if it takes at least this share of the time.
_NOTABLE_WAIT_SHARE = 0.05
_ADVICE_BY_WAIT = {
    "decoding": "decoding: that needs more cores, or more --workers if some are free",
    "reading": "reading: that needs more bandwidth, or more --workers",
    "shards": "lack of shards: use more, and smaller ones",
    "writing": "writing: that needs a faster disk, or more bandwidth",
    "rank": "the rank's own process, which hands it the sound",
}


def describe_summary(summary: Summary) -> Iterator[str]:
    """Yield the lines that end a job's output, and that `status` prints. The first one counts the shards."""
    if summary.run.get("dry_run"):
        yield from _describe_dry_run(summary)
        return
    yield _describe_shards(summary)
    yield from _describe_samples(summary)
    yield from _describe_text(summary.text)
    for note in summary.notes:
        yield f"  note: {note}"
    if summary.run:
        yield _describe_run(summary.run)
    if summary.run.get("kept_tokens"):
        kept = summary.run["kept_tokens"]
        yield f"  tokens: kept for {count(kept, 'sample')}, and encoded for {summary.run['samples'] - kept:,}"
    if "device" in summary.run:
        yield from _describe_device(summary.run["device"])
    problems = [f"  {shard['status']}: {shard['url']}: {shard['cause']}" for shard in summary.problems]
    yield from limit_lines(problems)
    if summary.exit_code == EXIT_WORK_LEFT:
        yield "Work is left. The same command does the rest, once any cause above is mended."
    elif summary.exit_code == EXIT_DAMAGED_SOURCES:
        yield "Finished, but from damaged sources (status 3). Replace them, or pass --accept-damaged."


def _describe_dry_run(summary: Summary) -> Iterator[str]:
    """Yield the shards that a real run would write, and the finished work that it would lose."""
    run = summary.run
    shards = count(len(run["would_write"]), "shard")
    yield f"Would write {shards} to {summary.out}, and skip {run['skipped']:,}."
    yield from limit_lines([f"  {shard['url']} -> {shard['output']}" for shard in run["would_write"]])
    if run["would_lose"]:
        from wdsproc.folder.losses import Loss

        yield "With this --redo, finished work would change:"
        yield from limit_lines([f"  {Loss(**loss)}" for loss in run["would_lose"]])


def _describe_shards(summary: Summary) -> str:
    """Return a line such as `out: 6 shards: 5 done, 1 left`."""
    shards = summary.shards
    line = f"{summary.out}: {count(shards['total'], 'shard')}"
    if summary.run.get("rank") is not None:
        line += f" (the share of rank {summary.run['rank']})"
    states = [
        f"{shards[state]:,} {state}" for state in ("done", "damaged", "failed", "left") if shards[state]
    ]
    if states:
        line += f": {', '.join(states)}"
    return line


def _describe_samples(summary: Summary) -> Iterator[str]:
    """Yield what became of the samples and their sound."""
    samples = summary.samples
    yield (
        f"  samples: {samples['read']:,} read = {samples['written']:,} written"
        f" + {samples['filtered']:,} filtered + {samples['rejected']:,} rejected"
    )
    if summary.audio_seconds:
        yield f"  audio: {duration(summary.audio_seconds)}"
    if summary.vad_dropped_seconds:
        yield f"  dropped by --cut vad: {duration(summary.vad_dropped_seconds)} in which it found no speech"
    if summary.rejects:
        reasons = ", ".join(f"{number:,} {code}" for code, number in summary.rejects.items())
        yield f"  rejects: {reasons} (each is named in __wdsproc__/receipts/)"
    for code, number in summary.warnings.items():
        yield f"  warning: {count(number, 'member')} {CAUTION_IN_WORDS[code]} ({code} in the receipts)"


def _describe_text(text_counts: dict[str, int]) -> Iterator[str]:
    """Yield a line for each thing that befell captions and other text."""
    if text_counts.get("without_caption"):
        samples = count(text_counts["without_caption"], "sample")
        yield f"  captions: {samples} with no caption (see --caption-fields)"
    if text_counts.get("captions_cut"):
        captions = count(text_counts["captions_cut"], "caption")
        yield f"  captions: CLIP cut {captions} at 77 tokens; the text itself is whole"
    if text_counts.get("kept_as_utf8"):
        members = count(text_counts["kept_as_utf8"], "member")
        yield f"  text: {members} valid as UTF-8, and read as that despite --encoding"
    if text_counts.get("not_carried"):
        recordings = count(text_counts["not_carried"], "recording")
        yield f"  pieces: {recordings} had a caption or other members, which no piece has"


def _describe_run(run: dict[str, Any]) -> str:
    line = f"  this run: {count(run['shards'], 'shard')} in {duration(run['seconds'])}"
    if run["audio_seconds"]:
        line += f", {run['audio_seconds'] / run['seconds']:.1f}x real time"
    if run["skipped"]:
        line += f"; {run['skipped']:,} finished before"
    return line


def _describe_device(device: dict[str, Any]) -> Iterator[str]:
    """Say how busy the device was, and name the longest waits with what would shorten them."""
    yield f"  device: busy {device['busy']:.0%} of the time"
    share_by_cause = device["waited_for"]
    for cause in sorted(share_by_cause, key=share_by_cause.get, reverse=True):
        share = share_by_cause[cause]
        if share >= _NOTABLE_WAIT_SHARE:
            yield f"    {share:.0%} idle for {_ADVICE_BY_WAIT[cause]}"
