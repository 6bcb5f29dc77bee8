"""Text for people on standard error, and JSON for scripts on standard output."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from wdsproc.core.problems import CAUTION_IN_WORDS
from wdsproc.core.text import count, duration, printable

if TYPE_CHECKING:
    from wdsproc.folder.summary import Summary

MAX_LINES = 20
_NOTABLE_WAIT = 0.05
_WAITS = {
    "decoding": "decoding: that needs more cores, or more --workers if some are free",
    "reading": "reading: that needs more bandwidth, or more --workers",
    "shards": "lack of shards: use more, and smaller ones",
    "writing": "writing: that needs a faster disk, or more bandwidth",
    "rank": "the rank's own process, which hands it the sound",
}


def say(*lines: str) -> None:
    sys.stderr.write("".join(printable(line) + "\n" for line in lines))
    sys.stderr.flush()


def emit(arguments: Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    say(*lines)
    arguments.answered = True
    if arguments.json:
        print(json.dumps(result), file=arguments.stdout, flush=True)


def at_most(lines: list[str], most: int = MAX_LINES) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"  and {len(lines) - most:,} more (see --json)"]


def summary_lines(summary: Summary) -> Iterator[str]:
    shards, samples, run = summary.shards, summary.samples, summary.run
    if run.get("dry_run"):
        would = count(len(run["would_write"]), "shard")
        yield f"Would write {would} to {summary.out}, and skip {run['skipped']:,}."
        yield from at_most([f"  {shard['url']} -> {shard['output']}" for shard in run["would_write"]])
        if run["would_lose"]:
            from wdsproc.folder.losses import Loss

            yield "With this --redo, finished work would change:"
            yield from at_most([f"  {Loss(**loss)}" for loss in run["would_lose"]])
        return
    whose = "" if run.get("rank") is None else f" (the share of rank {run['rank']})"
    states = ", ".join(
        f"{shards[state]:,} {state}" for state in ("done", "damaged", "failed", "left") if shards[state]
    )
    yield f"{summary.out}: {count(shards['total'], 'shard')}{whose}" + (f": {states}" if states else "")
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
    if absent := summary.text.get("without_caption"):
        yield f"  captions: {count(absent, 'sample')} with no caption (see --caption-fields)"
    if cut := summary.text.get("captions_cut"):
        yield f"  captions: CLIP cut {count(cut, 'caption')} at 77 tokens; the text itself is whole"
    if doubtful := summary.text.get("kept_as_utf8"):
        yield f"  text: {count(doubtful, 'member')} valid as UTF-8, and read as that despite --encoding"
    if uncarried := summary.text.get("not_carried"):
        yield f"  pieces: {count(uncarried, 'recording')} had a caption or other members, which no piece has"
    yield from (f"  note: {note}" for note in summary.notes)
    if run:
        speed = f", {run['audio_seconds'] / run['seconds']:.1f}x real time" if run["audio_seconds"] else ""
        skipped = f"; {run['skipped']:,} finished before" if run["skipped"] else ""
        yield f"  this run: {count(run['shards'], 'shard')} in {duration(run['seconds'])}{speed}{skipped}"
    if "device" in run:
        yield from _device_lines(run["device"])
    yield from at_most(
        [f"  {shard['status']}: {shard['url']}: {shard['cause']}" for shard in summary.problems]
    )
    if summary.exit_code == 1:
        yield "Work is left. The same command does the rest, once any cause above is mended."
    elif summary.exit_code == 3:
        yield "Finished, but from damaged sources (status 3). Replace them, or pass --accept-damaged."


def _device_lines(device: dict[str, Any]) -> Iterator[str]:
    """Say how busy the device was, and name the longest waits with what would shorten them."""
    yield f"  device: busy {device['busy']:.0%} of the time"
    for cause, share in sorted(device["waited_for"].items(), key=lambda wait: -wait[1]):
        if share >= _NOTABLE_WAIT:
            yield f"    {share:.0%} idle for {_WAITS[cause]}"


def announce_summary(arguments: Namespace, summary: Summary) -> None:
    emit(arguments, summary.to_json(), summary_lines(summary))
