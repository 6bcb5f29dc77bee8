"""Grouping small shards into bundles: consecutive shards of one split that are worked on together.

A bundle is large enough to be worth a part of an export, and to fill a template's rows from.
"""

from collections.abc import Mapping

from wdsproc.folder.state import FolderState

# A bundle gets the size that would give its split this many bundles, within the two limits below.
_BUNDLES_PER_SPLIT = 2048
LEAST_BYTES = 32 << 20
_MAX_BYTES = 128 << 20
MAX_SHARDS = 64  # A reader has all shards of a bundle open at once.


def make_bundles(
    folder_state: FolderState, kept: Mapping[str, int], any_number: bool = False
) -> list[list[str]]:
    """Group shards into bundles, and return the names of each bundle's shards.

    `kept` has the number of wanted samples of each shard, and only their share of the shard's bytes counts.
    With `any_number`, a bundle does not end at `MAX_SHARDS` shards.
    """
    sizes_by_split: dict[str, dict[str, float]] = {}
    for name, wanted_samples in kept.items():
        if not wanted_samples:
            continue
        receipt = folder_state.receipt_summaries[name]
        sizes = sizes_by_split.setdefault(folder_state.split_of(name), {})
        shard_bytes = receipt.size or 0
        sizes[name] = shard_bytes * wanted_samples / receipt.counts.written

    bundles = []
    for sizes in sizes_by_split.values():
        bundles += _bundle_one_split(sizes, any_number)
    return bundles


def _bundle_one_split(sizes: Mapping[str, float], any_number: bool) -> list[list[str]]:
    """Group the shards with these sizes in bytes. What is left at the end joins the last bundle."""
    even_size = sum(sizes.values()) / _BUNDLES_PER_SPLIT
    target_size = max(min(even_size, _MAX_BYTES), LEAST_BYTES)
    bundles: list[list[str]] = []
    current: list[str] = []
    current_size = 0.0
    for name, size in sizes.items():
        current.append(name)
        current_size += size
        has_most_shards = len(current) == MAX_SHARDS and not any_number
        if current_size >= target_size or has_most_shards:
            bundles.append(current)
            current = []
            current_size = 0.0
    if not bundles:
        return [current]
    bundles[-1] += current
    return bundles
