"""What a folder would lose if one tar took the place of another, or would then hold twice."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from msgspec import Struct

from wdsproc.core.errors import WouldLoseWork
from wdsproc.core.text import count, printable
from wdsproc.folder.contents import HeldSample

SAMPLES, SOUND, FIELD, REPEATS = "samples", "sound", "field", "repeats"
_MAX_KEYS = 20
_KEYS_SHOWN = 3
_LOSSES_SHOWN = 20

Pair = tuple[HeldSample, HeldSample]
"""A sample as the folder holds it, and as a new shard has it."""
Identity = Callable[[HeldSample], Hashable]


class Loss(Struct, frozen=True):
    """What would become of `samples` of the samples in `shard`, of which `keys` names the first 20.

    The `kind` is `samples` if they would go, `sound` if their keys would get another sound, and `field` if
    they would lose that field. It is `repeats` if `source` holds them too, and `keys` then names them all.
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
        fate = {
            SAMPLES: "would go",
            SOUND: "would get another sound",
            FIELD: f"would lose the {self.field}",
            REPEATS: f"would be written again, from {self.source}",
        }[self.kind]
        line = f"{self.shard}.tar: {count(self.samples, 'sample')} ({keys}) {fate}"
        return f"{line}: {self.cause}" if self.cause else line


def loss_of(
    shard: str,
    kind: str,
    samples: Sequence[HeldSample],
    source: str | None = None,
    field: str | None = None,
    cause: str | None = None,
) -> Loss:
    named = samples if kind == REPEATS else samples[:_MAX_KEYS]
    keys = [sample.key for sample in named]
    return Loss(shard, kind, len(samples), keys, source=source, field=field, cause=cause)


def refusal(
    url: str, losses: Sequence[Loss], outcome: str, advice: Sequence[str] = (), has_consent: bool = False
) -> WouldLoseWork:
    """Make the error that says what would go. `outcome` says what the run has done before it stopped."""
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


def pair_up(
    old: Sequence[HeldSample], new: Sequence[HeldSample]
) -> tuple[list[tuple[HeldSample, HeldSample | None]], list[HeldSample]]:
    """Give each old sample the new one that has its sound, if any. Also return the new ones that are left.

    Among several samples with one sound, those with the same key go together.
    """
    identity = _identity_for(old, new)
    free: dict[Hashable, dict[int, HeldSample]] = defaultdict(dict)
    by_key = {}
    for number, sample in enumerate(new):
        free[identity(sample)][number] = sample
        by_key[identity(sample), sample.key] = number
    partners = [free[identity(each)].pop(by_key.get((identity(each), each.key), -1), None) for each in old]
    for number, sample in enumerate(old):
        others = free[identity(sample)]
        if partners[number] is None and others:
            partners[number] = others.pop(next(iter(others)))
    gained = [sample for others in free.values() for sample in others.values()]
    return list(zip(old, partners, strict=True)), gained


def replacement_losses(
    shard: str,
    source: str,
    pairs: Sequence[tuple[HeldSample, HeldSample | None]],
    gained: Iterable[HeldSample],
    why_gone: Callable[[str], str],
) -> Iterator[Loss]:
    """Yield what the old samples of `pairs` would lose. `why_gone` explains why a key was not written."""
    new_keys = {sample.key for sample in gained}
    gone = [old for old, new in pairs if new is None and old.key not in new_keys]
    changed = [old for old, new in pairs if new is None and old.key in new_keys]
    if gone:
        yield loss_of(shard, SAMPLES, gone, source, cause=why_gone(gone[0].key))
    if changed:
        yield loss_of(shard, SOUND, changed, source, cause=f"{source} has other sound under those keys")
    yield from field_losses(shard, source, [(old, new) for old, new in pairs if new])


def field_losses(shard: str, source: str, pairs: Iterable[Pair]) -> Iterator[Loss]:
    """Yield the fields that hold text in the old samples of `pairs`, and nothing in the new ones."""
    stripped: dict[str, list[HeldSample]] = defaultdict(list)
    for old, new in pairs:
        if old.texts is not None and new.texts is not None:
            for name in (old.texts - new.texts).keys() - new.numbers:
                stripped[name].append(old)
    for name, samples in sorted(stripped.items()):
        yield loss_of(shard, FIELD, samples, source, field=name, cause=f"it is empty or absent in {source}")


def _identity_for(old: Sequence[HeldSample], new: Sequence[HeldSample]) -> Identity:
    """Choose the best measure of sameness that both sides have.

    That is the decoded sound between two runs of `tokenize`, and else the stored bytes. A rehearsal has no
    tokens to hold against an index without hashes, so it goes by keys and lengths.
    """
    samples = [*old, *new]
    knows_pieces = all(sample.texts is not None for sample in samples)

    def has(hash_name: str) -> bool:
        return all(any(getattr(each, hash_name) for each in side) for side in (old, new))

    hash_name = next(filter(has, ("decoded", "stored")), None)
    knows_lengths = all(sample.lengths for sample in samples)

    def identity(sample: HeldSample) -> Hashable:
        span = sample.span if knows_pieces else ""
        if hash_name and getattr(sample, hash_name):
            return getattr(sample, hash_name), span
        return sample.member_key, sample.lengths if knows_lengths else "", span

    return identity
