"""The top of the report: what to know before training on a folder."""

import math
from collections.abc import Iterator

from wdsproc.core.problems import CAUTION_IN_WORDS
from wdsproc.core.text import count
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.summary import Summary
from wdsproc.inspecting.page.facts import CLIPPED_SHARE, SILENT_DB, Facts

# A codebook looks collapsed below this share of the entropy that its size and the frames seen allow.
_LOW_ENTROPY = 0.5
_ENOUGH_FRAMES = 100


def findings(summary: Summary, recipe: Recipe, facts: Facts) -> Iterator[tuple[str, str]]:
    """Each is its level (bad, warn, note or good) and a sentence."""
    shards, samples = summary.shards, summary.samples
    if not summary.complete:
        unfinished = f"{shards['failed']:,} failed and {shards['left']:,} left"
        yield "bad", f"The job is not finished: of {count(shards['total'], 'shard')}, {unfinished}."
    if facts.unreadable:
        yield "bad", f"{count(len(facts.unreadable), 'token shard')} could not be read back: see Shards."
    if shards["damaged"]:
        yield "warn", f"{count(shards['damaged'], 'shard')} came from a damaged source, and may lack samples."
    if samples["rejected"]:
        share, reason = percent(samples["rejected"], samples["read"]), next(iter(summary.rejects))
        yield "warn", f"{count(samples['rejected'], 'sample')} rejected ({share}), most often for {reason}."
    if summary.complete and not (facts.unreadable or shards["damaged"] or samples["rejected"]):
        yield "good", "Every shard is finished, no source was damaged, and no sample was rejected."
    for name, stream in recipe.streams.items():
        if stream.precision != "fp32":
            yield (
                "warn",
                f"{name} was encoded in {stream.precision}, so it can differ from the publisher's.",
            )
        if low := _collapsed(facts, name, stream.codebook_size or 0):
            yield "warn", f"{name} has low entropy in codebook {', '.join(low)}: look for silence or repeats."
        if below := sum(number for rate, number in facts.rates.items() if rate < stream.sample_rate):
            share, rate = percent(below, facts.rates.total()), f"{stream.sample_rate:,} Hz"
            yield (
                "note",
                f"{share} of recordings are below {name}'s {rate}, so its highest frequencies are empty.",
            )
    if facts.cut.count:
        yield (
            "note",
            f"CLIP cut {percent(facts.cut.count, facts.captions)} of captions; their raw text is whole.",
        )
    for code, number in summary.warnings.items():
        yield "warn", f"{count(number, 'member')} {CAUTION_IN_WORDS[code]}: see {code} in the receipts."
    if facts.uncaptioned and recipe.clip:
        yield "note", f"{percent(facts.uncaptioned, facts.samples_read)} of samples have no caption."


def removable(facts: Facts) -> Iterator[tuple[str, str, str]]:
    """A level, a sentence, and the `--where` that leaves those samples out."""
    if facts.repeated.count:
        across = f", {facts.across_splits:,} of them across splits" * bool(facts.across_splits)
        said = f"{count(facts.repeated.count, 'sample')} with the same sound as another{across}."
        yield "bad" if facts.across_splits else "warn", said, "not repeated_sound"
    if facts.silent.count:
        yield "warn", f"{count(facts.silent.count, 'silent sample')}.", f"rms_db > {SILENT_DB}"
    if facts.clipped.count:
        yield "warn", f"{count(facts.clipped.count, 'clipped sample')}.", f"clipped <= {CLIPPED_SHARE}"
    if odd := facts.odd_speeds.count:
        low, high = facts.usual_speeds
        said = f"{count(odd, 'caption')} unusually long or short for the sound, which may mean a wrong one."
        yield "warn", said, f"chars_per_second == 0 or {low:g} <= chars_per_second <= {high:g}"


def percent(part: float, whole: float) -> str:
    """Never 0% of something, nor 100% of less than all."""
    share = part / whole if whole else 0
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def _collapsed(facts: Facts, stream: str, size: int) -> list[str]:
    codebooks = facts.codes[stream].codebooks() if size and stream in facts.codes else []
    return [
        str(number)
        for number, each in enumerate(codebooks, 1)
        if each["frames"] >= _ENOUGH_FRAMES
        and each["entropy"] < _LOW_ENTROPY * math.log2(min(size, each["frames"]))
    ]
