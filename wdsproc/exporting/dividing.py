"""Cut the chosen samples of an export into parts, each of one split and one folder."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.choosing import Choices, ChoiceSettings
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.mixing import FolderShare, Laps, ShardChoices, plan_mix
from wdsproc.exporting.parts import Part
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.folder import bundles


class Division(NamedTuple):
    """The parts of an export, the number of samples that the condition has filtered, and any mix."""

    parts: list[Part]
    filtered: int
    mix: list[FolderShare]


def divide(export_format: Format[Any], choices: Choices, filtered: int, settings: ChoiceSettings) -> Division:
    """Make a part of each bundle of shards. A split's parts are next to each other."""
    tokens = export_format.tokens
    parts: list[Part] = []
    shares: list[FolderShare] = []
    unmixed = choices.kept
    if settings.mix:
        training = {shard: choice for shard, choice in unmixed.items() if is_train(tokens.split_of(shard))}
        unmixed = {shard: choice for shard, choice in unmixed.items() if shard not in training}
        laps_by_folder, shares = plan_mix(tokens, training, settings.mix, export_format.options.pack)
        parts += _interleave([_cut_laps(tokens, laps) for laps in laps_by_folder])
        for share in shares:
            tokens.note(_describe_share(share))
    parts += _cut_into_parts(tokens, unmixed)
    # Each shard has few held-out samples, so such a part may draw on any number of shards.
    for part in _cut_into_parts(tokens, choices.held, any_number=True):
        parts.append(part._replace(split=export_format.VALIDATION))

    splits = list(dict.fromkeys(part.split for part in parts))
    parts.sort(key=lambda part: splits.index(part.split))
    numbered = [part._replace(number=number) for number, part in enumerate(parts)]
    return Division(parts=numbered, filtered=filtered, mix=shares)


def digest_choice(export_format: Format[Any], settings: ChoiceSettings) -> str:
    """Hash all that decides which samples an export has, and in which split."""
    tokens = export_format.tokens
    shards = [(tokens.split_of(shard), tokens.digest_of(shard)) for shard in tokens.shards]
    inputs: tuple[object, ...] = (shards, settings.where, settings.holdout)
    if settings.mix:  # What a mix draws depends on which samples the format can use.
        inputs += (settings.mix, type(export_format).__name__, export_format.describe_settings())
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]


def _cut_into_parts(tokens: TokenFolders, choices: ShardChoices, any_number: bool = False) -> Iterator[Part]:
    """Yield parts that are not yet numbered, in runs of shards that have enough chosen samples for one."""
    bulks = {shard: choice.bulk for shard, choice in choices.items()}
    for shards in tokens.make_bundles(bulks, any_number):
        yield Part(
            number=0,
            split=tokens.split_of(shards[0]),
            shards={shard: choices[shard].mask for shard in shards},
            samples=sum(choices[shard].samples for shard in shards),
        )


def _cut_laps(tokens: TokenFolders, all_laps: list[Laps]) -> list[Part]:
    """Return the parts of one folder in a mix. A small folder's many laps share parts."""
    parts = []
    for laps in all_laps:
        lap_parts = list(_cut_into_parts(tokens, laps.choices))
        shards = [shard for part in lap_parts for shard in part.shards]
        lap_bytes = sum(tokens.receipt_of(shard).size or 1 for shard in shards)
        laps_per_part = max(bundles.LEAST_BYTES // lap_bytes, 1)
        for first_lap in range(0, laps.count, laps_per_part):
            copies = min(laps_per_part, laps.count - first_lap)
            parts += [part._replace(samples=part.samples * copies, copies=copies) for part in lap_parts]
    return parts


def _interleave(parts_by_folder: list[list[Part]]) -> list[Part]:
    """Spread each folder's parts evenly among the others', so that any long stretch of rows is a mix."""
    placed = []
    for parts in parts_by_folder:
        placed += [((number + 0.5) / len(parts), part) for number, part in enumerate(parts)]
    placed.sort(key=lambda pair: pair[0])
    return [part for _, part in placed]


def _describe_share(share: FolderShare) -> str:
    if share.given < share.available:
        return f"--mix takes {share.given:,} of the {share.available:,} usable samples of {share.folder}"
    times = share.given / share.available
    return f"--mix takes the {count(share.available, 'usable sample')} of {share.folder} {times:,.2f} times"
