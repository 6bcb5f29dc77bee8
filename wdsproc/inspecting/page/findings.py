"""The findings at the top of the report, which say what to know before training on a folder."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from wdsproc.core.problems import CAUTION_IN_WORDS
from wdsproc.core.text import count
from wdsproc.folder.recipe import Recipe, StreamRecipe
from wdsproc.folder.summary import Summary
from wdsproc.inspecting.page.facts import CLIPPED_SHARE, SILENT_DB, Facts

# A codebook looks collapsed below this share of the entropy that its size and the frames seen allow.
_LOW_ENTROPY_SHARE = 0.5
_MIN_FRAMES_FOR_ENTROPY = 100


class Finding(NamedTuple):
    """One sentence about a folder. `where` is a `--where` condition that leaves out the samples concerned."""

    level: Literal["bad", "warn", "note", "good"]
    text: str
    where: str | None = None

    def to_json(self) -> dict[str, str]:
        record = {"level": self.level, "text": self.text}
        if self.where is not None:
            record["where"] = self.where
        return record


def list_findings(summary: Summary, recipe: Recipe, facts: Facts) -> list[Finding]:
    findings = list(_judge_job(summary, facts))
    for name, stream in recipe.streams.items():
        findings += _judge_stream(name, stream, facts)
    findings += _judge_members(summary, recipe, facts)
    findings += _judge_removable_samples(facts)
    return findings


def percent(part: float, whole: float) -> str:
    """Format a share as a percentage, which is never 0% of something, nor 100% of less than all."""
    share = part / whole if whole else 0
    if share in (0, 1):
        return f"{share:.0%}"
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}"


def _judge_job(summary: Summary, facts: Facts) -> Iterator[Finding]:
    """Yield the findings on unfinished, unreadable and damaged shards, and on rejected samples."""
    shards = summary.shards
    rejected = summary.samples["rejected"]
    if not summary.complete:
        unfinished = f"{shards['failed']:,} failed and {shards['left']:,} left"
        yield Finding("bad", f"The job is not finished: of {count(shards['total'], 'shard')}, {unfinished}.")
    if facts.unreadable:
        unreadable = count(len(facts.unreadable), "token shard")
        yield Finding("bad", f"{unreadable} could not be read back: see Shards.")
    if shards["damaged"]:
        damaged = count(shards["damaged"], "shard")
        yield Finding("warn", f"{damaged} came from a damaged source, and may lack samples.")
    if rejected:
        share = percent(rejected, summary.samples["read"])
        top_code = next(iter(summary.rejects))  # The commonest code comes first.
        yield Finding("warn", f"{count(rejected, 'sample')} rejected ({share}), most often for {top_code}.")
    if summary.complete and not (facts.unreadable or shards["damaged"] or rejected):
        yield Finding("good", "Every shard is finished, no source was damaged, and no sample was rejected.")


def _judge_stream(name: str, stream: StreamRecipe, facts: Facts) -> Iterator[Finding]:
    """Yield the findings on one stream's precision, its codebooks, and the rate that its codec takes."""
    if stream.precision != "fp32":
        text = f"{name} was encoded in {stream.precision}, so it can differ from the publisher's."
        yield Finding("warn", text)
    collapsed = _find_collapsed_codebooks(name, stream, facts)
    if collapsed:
        numbers = ", ".join(map(str, collapsed))
        yield Finding("warn", f"{name} has low entropy in codebook {numbers}: look for silence or repeats.")
    upsampled = sum(recordings for rate, recordings in facts.rates.items() if rate < stream.sample_rate)
    if upsampled:
        share = percent(upsampled, facts.rates.total())
        codec_rate = f"{stream.sample_rate:,} Hz"
        text = f"{share} of recordings are below {name}'s {codec_rate}, so its highest frequencies are empty."
        yield Finding("note", text)


def _find_collapsed_codebooks(name: str, stream: StreamRecipe, facts: Facts) -> list[int]:
    """Return the numbers, counted from 1, of the stream's codebooks whose entropy is low."""
    if not stream.codebook_size or name not in facts.code_counts:
        return []
    numbers = []
    for number, codebook in enumerate(facts.code_counts[name].summarize(), start=1):
        max_entropy = math.log2(min(stream.codebook_size, codebook.frames))
        if codebook.frames >= _MIN_FRAMES_FOR_ENTROPY and codebook.entropy < _LOW_ENTROPY_SHARE * max_entropy:
            numbers.append(number)
    return numbers


def _judge_members(summary: Summary, recipe: Recipe, facts: Facts) -> Iterator[Finding]:
    """Yield the findings on cut and missing captions, and on the members that the receipts warn of."""
    if facts.cut_captions.count:
        share = percent(facts.cut_captions.count, facts.captions)
        yield Finding("note", f"CLIP cut {share} of captions; their raw text is whole.")
    for code, members in summary.warnings.items():
        text = f"{count(members, 'member')} {CAUTION_IN_WORDS[code]}: see {code} in the receipts."
        yield Finding("warn", text)
    if facts.uncaptioned_samples and recipe.clip:
        share = percent(facts.uncaptioned_samples, facts.samples_read)
        yield Finding("note", f"{share} of samples have no caption.")


def _judge_removable_samples(facts: Facts) -> Iterator[Finding]:
    """Yield the findings on samples that a `--where` condition can leave out, each with that condition."""
    if facts.repeated.count:
        text = f"{count(facts.repeated.count, 'sample')} with the same sound as another"
        if facts.repeats_across_splits:
            text += f", {facts.repeats_across_splits:,} of them across splits"
        yield Finding(
            "bad" if facts.repeats_across_splits else "warn", f"{text}.", where="not repeated_sound"
        )
    if facts.silent.count:
        text = f"{count(facts.silent.count, 'silent sample')}."
        yield Finding("warn", text, where=f"rms_db > {SILENT_DB}")
    if facts.clipped.count:
        text = f"{count(facts.clipped.count, 'clipped sample')}."
        yield Finding("warn", text, where=f"clipped <= {CLIPPED_SHARE}")
    if facts.odd_speeds.count:
        low, high = facts.usual_speeds
        captions = count(facts.odd_speeds.count, "caption")
        text = f"{captions} unusually long or short for the sound, which may mean a wrong one."
        yield Finding("warn", text, where=f"chars_per_second == 0 or {low:g} <= chars_per_second <= {high:g}")
