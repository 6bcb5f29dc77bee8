"""Runs of a split's shards that are large enough to be worked on together, and to fill rows from."""

from collections.abc import Mapping

from wdsproc.folder.state import FolderState

LEAST_BYTES, _MAX_BYTES = 32 << 20, 128 << 20
MAX_SHARDS = 64  # which a reader has open at once
_AIM = 2048  # bundles of a split


def bundles_of(
    folder_state: FolderState, kept: Mapping[str, int], any_number: bool = False
) -> list[list[str]]:
    """`kept` is how many samples of each shard are wanted. What is left at the end joins the last bundle."""
    splits: dict[str, dict[str, float]] = {}
    for name, samples in kept.items():
        if samples:
            brief = folder_state.receipt_summaries[name]
            splits.setdefault(folder_state.split_of(name), {})[name] = (
                (brief.size or 0) * samples / brief.counts.written
            )
    found = []
    for sizes in splits.values():
        enough = max(min(sum(sizes.values()) / _AIM, _MAX_BYTES), LEAST_BYTES)
        bundles: list[list[str]] = [[]]
        held = 0.0
        for name, size in sizes.items():
            bundles[-1].append(name)
            held += size
            if held >= enough or (len(bundles[-1]) == MAX_SHARDS and not any_number):
                bundles.append([])
                held = 0.0
        if len(bundles) > 1:
            rest = bundles.pop()
            bundles[-1] += rest
        found += bundles
    return found
