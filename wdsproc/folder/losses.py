"""Finding what a folder would lose if one tar took the place of another, and telling the user about it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from wdsproc.core.errors import WouldLoseWork
from wdsproc.core.text import count, printable
from wdsproc.folder.contents import SampleDescription

# These are the values of `Loss.kind`.
SAMPLES = "samples"
SOUND = "sound"
FIELD = "field"
REPEATS = "repeats"

_MAX_KEYS = 20
_KEYS_SHOWN = 3
_LOSSES_SHOWN = 20

Pair = tuple[SampleDescription, SampleDescription]
"""A sample as the folder holds it, and the same sample as a new shard has it."""


class Loss(Struct, frozen=True):
    """What a run would do to some samples of one stored shard.

    Attributes:
        shard: The name of the stored shard.
        kind: `samples` if they would go, `sound` if their keys would get another sound, `field` if they
            would lose a field, and `repeats` if they would be written to a second shard.
        samples: How many samples that concerns.
        keys: The first 20 of their keys. For `repeats` it has all keys, as they may have to be moved.
        source: The source of the new shard.
        field: The field that would be lost.
        cause: Why this would happen, in words for the user.
    """

    shard: str
    kind: str
    samples: int
    keys: list[str]
    source: str | None = None
    field: str | None = None
    cause: str | None = None

    def __str__(self) -> str:
        keys = ", ".join(self.keys[:_KEYS_SHOWN])
        if self.samples > _KEYS_SHOWN:
            keys += " and others"
        fates = {
            SAMPLES: "would go",
            SOUND: "would get another sound",
            FIELD: f"would lose the {self.field}",
            REPEATS: f"would be written again, from {self.source}",
        }
        line = f"{self.shard}.tar: {count(self.samples, 'sample')} ({keys}) {fates[self.kind]}"
        if self.cause:
            line += f": {self.cause}"
        return line


class Pairing(NamedTuple):
    """The samples of an old shard and of a new one, matched by their sound.

    Attributes:
        pairs: Each old sample whose sound the new shard has, with the new sample that has it.
        unpaired: The other old samples.
        gained: The other new samples.
    """

    pairs: list[Pair]
    unpaired: list[SampleDescription]
    gained: list[SampleDescription]


def make_loss(
    shard: str,
    kind: str,
    samples: Sequence[SampleDescription],
    *,
    source: str | None = None,
    field: str | None = None,
    cause: str | None = None,
) -> Loss:
    """Return the `Loss` of these samples, with as many of their keys as its kind needs."""
    named = samples if kind == REPEATS else samples[:_MAX_KEYS]
    keys = [sample.key for sample in named]
    return Loss(shard, kind, samples=len(samples), keys=keys, source=source, field=field, cause=cause)


def make_refusal(
    url: str, losses: Sequence[Loss], outcome: str, advice: Sequence[str] = (), has_consent: bool = False
) -> WouldLoseWork:
    """Return the error that says what would go. `outcome` says what the run has done before it stopped."""
    lines = [f"this run would lose or repeat finished work in {url}, so {outcome}:"]
    lines += [f"  {loss}" for loss in losses[:_LOSSES_SHOWN]]
    if len(losses) > _LOSSES_SHOWN:
        shards = {loss.shard for loss in losses[_LOSSES_SHOWN:]}
        lines.append(f"  and more in {count(len(shards), 'shard')} (see --dry-run --redo changed --json)")
    lines += advice
    lines.append("To keep it, put the sources back as they were, or choose another folder with -o.")
    if has_consent:
        lines.append("To move those samples, run the command again. Save a stream to a file for that.")
    elif all(loss.kind == REPEATS for loss in losses):
        lines.append("To take those samples out of their earlier shards instead, pass --redo changed.")
    else:
        lines.append("To give it up, pass --redo changed.")
    return WouldLoseWork("\n".join(map(printable, lines)))


def pair_by_sound(
    old_samples: Sequence[SampleDescription], new_samples: Sequence[SampleDescription]
) -> Pairing:
    """Give each old sample the new one that has its sound, if there is one that is still free.

    Among several samples with one sound, those with the same key go together.
    """
    identify = _choose_identity(old_samples, new_samples)
    # For each sound, this has the new samples that are not paired yet, by their position.
    free: dict[Hashable, dict[int, SampleDescription]] = defaultdict(dict)
    position_by_sound_and_key = {}
    for position, sample in enumerate(new_samples):
        sound = identify(sample)
        free[sound][position] = sample
        position_by_sound_and_key[sound, sample.key] = position

    # First, pair the samples that have both the same sound and the same key.
    partners: list[SampleDescription | None] = []
    for sample in old_samples:
        sound = identify(sample)
        if (sound, sample.key) in position_by_sound_and_key:
            position = position_by_sound_and_key[sound, sample.key]
            partners.append(free[sound].pop(position, None))
        else:
            partners.append(None)

    # Then give each of the other old samples the first free one with its sound.
    pairs = []
    unpaired = []
    for sample, partner in zip(old_samples, partners, strict=True):
        if partner is None:
            candidates = free[identify(sample)]
            if not candidates:
                unpaired.append(sample)
                continue
            first_position = next(iter(candidates))
            partner = candidates.pop(first_position)
        pairs.append((sample, partner))

    gained = [sample for candidates in free.values() for sample in candidates.values()]
    return Pairing(pairs=pairs, unpaired=unpaired, gained=gained)


def find_replacement_losses(
    shard: str, source: str, pairing: Pairing, explain_absence: Callable[[str], str]
) -> Iterator[Loss]:
    """Yield what the old shard of a pairing would lose. `explain_absence` says why a key was not written."""
    gained_keys = {sample.key for sample in pairing.gained}
    gone = [sample for sample in pairing.unpaired if sample.key not in gained_keys]
    changed = [sample for sample in pairing.unpaired if sample.key in gained_keys]
    if gone:
        yield make_loss(shard, SAMPLES, gone, source=source, cause=explain_absence(gone[0].key))
    if changed:
        cause = f"{source} has other sound under those keys"
        yield make_loss(shard, SOUND, changed, source=source, cause=cause)
    yield from find_field_losses(shard, source, pairing.pairs)


def find_field_losses(shard: str, source: str, pairs: Iterable[Pair]) -> Iterator[Loss]:
    """Yield a loss for each field that holds text in old samples, and fewer texts or none in the new ones.

    A text that has become a number is no loss.
    """
    samples_by_field: dict[str, list[SampleDescription]] = defaultdict(list)
    for old, new in pairs:
        if old.texts is None or new.texts is None:
            continue
        missing_texts = old.texts - new.texts
        for name in missing_texts.keys() - new.numbers:
            samples_by_field[name].append(old)
    cause = f"it is empty or absent in {source}"
    for name, samples in sorted(samples_by_field.items()):
        yield make_loss(shard, FIELD, samples, source=source, field=name, cause=cause)


def _choose_identity(
    old_samples: Sequence[SampleDescription], new_samples: Sequence[SampleDescription]
) -> Callable[[SampleDescription], Hashable]:
    """Return a function that gives two samples equal values if they count as the same sound.

    It uses the best measure that both sides have. That is the decoded sound between two runs of `tokenize`,
    and else the stored bytes. A dry run has no tokens to compare with a shard whose index has no hashes, so
    it goes by keys and lengths.
    """
    sides = (old_samples, new_samples)
    both_have_decoded = all(any(sample.decoded_xxh3 for sample in side) for side in sides)
    both_have_stored = all(any(sample.stored_xxh3 for sample in side) for side in sides)
    all_samples = [*old_samples, *new_samples]
    knows_pieces = all(sample.texts is not None for sample in all_samples)
    knows_lengths = all(sample.lengths for sample in all_samples)

    def identify(sample: SampleDescription) -> Hashable:
        span = sample.span if knows_pieces else ""
        sound_hash = None
        if both_have_decoded:
            sound_hash = sample.decoded_xxh3
        elif both_have_stored:
            sound_hash = sample.stored_xxh3
        if sound_hash:
            return sound_hash, span
        lengths = sample.lengths if knows_lengths else ""
        return sample.member_key, lengths, span

    return identify
