"""What a folder would lose if one tar took the place of another, or would then hold twice."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from msgspec import Struct

from wdsproc.core.errors import WouldLose
from wdsproc.core.text import count, printable
from wdsproc.folder.contents import HeldSample

SAMPLES, SOUND, FIELD, REPEATS = "samples", "sound", "field", "repeats"
_MOST_KEYS = 20
_KEYS_SHOWN = 3
_LOSSES_SHOWN = 20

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
    named = samples if kind == REPEATS else samples[:_MOST_KEYS]
    keys = [sample.key for sample in named]
    return Loss(shard, kind, len(samples), keys, source=source, field=field, cause=cause)


def refusal(url: str, losses: Sequence[Loss], outcome: str, advice: str = "") -> WouldLose:
    """Make the error that says what would go. `outcome` says what the run has done before it stopped."""
    lines = [f"this run would lose or repeat finished work in {url}, so {outcome}:"]
    lines += [f"  {loss}" for loss in losses[:_LOSSES_SHOWN]]
    if len(losses) > _LOSSES_SHOWN:
        shards = {loss.shard for loss in losses[_LOSSES_SHOWN:]}
        lines.append(f"  and more in {count(len(shards), 'shard')} (see --dry-run --redo changed --json)")
    if advice:
        lines.append(advice)
    lines.append("To keep it, put the sources back as they were, or choose another folder with -o.")
    if any(loss.kind != REPEATS for loss in losses):
        lines.append("To give it up, pass --redo changed.")
    if any(loss.kind == REPEATS for loss in losses):
        lines.append("To take repeated samples out of their earlier shards, pass --redo changed.")
    return WouldLose("\n".join(map(printable, lines)))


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
    pairs: Iterable[tuple[HeldSample, HeldSample | None]],
    gained: Iterable[HeldSample],
    why_gone: Callable[[str], str],
) -> Iterator[Loss]:
    """Yield what the old samples of `pairs` would lose. `why_gone` explains why a key was not written."""
    new_keys = {sample.key for sample in gained}
    gone, changed = [], []
    stripped: dict[str, list[HeldSample]] = defaultdict(list)
    for old, new in pairs:
        if new is None and old.key in new_keys:
            changed.append(old)
        elif new is None:
            gone.append(old)
        elif old.texts is not None and new.texts is not None:
            for name in (old.texts - new.texts).keys() - new.numbers:
                stripped[name].append(old)
    if gone:
        yield loss_of(shard, SAMPLES, gone, source, cause=why_gone(gone[0].key))
    if changed:
        yield loss_of(shard, SOUND, changed, source, cause=f"{source} has other sound under those keys")
    for name, samples in sorted(stripped.items()):
        yield loss_of(shard, FIELD, samples, source, field=name, cause=f"it is empty or absent in {source}")


def repeated(
    held: Sequence[HeldSample], gained: Sequence[HeldSample], may_have_moved: bool
) -> list[HeldSample]:
    """Find the `held` samples of one shard that would be written again among another's `gained` ones.

    If the source of the first shard is gone or has changed, its samples `may_have_moved`, and their sound
    gives them away. Otherwise the corpus may just have one clip twice, so a name must recur with it.
    """
    held = list(filter(_has_known_sound, held))
    gained = list(filter(_has_known_sound, gained))
    pairs = [(old, new) for old, new in pair_up(held, gained)[0] if new]
    same_name = any(posixpath.basename(old.key) == posixpath.basename(new.key) for old, new in pairs)
    # A sound that comes several times within one shard, as a jingle does, marks no sample.
    times = Counter((each.decoded or each.stored, each.span) for each in (*held, *gained))
    same_sound = any(times[old.decoded or old.stored, old.span] <= 2 for old, _ in pairs)
    return [old for old, _ in pairs] if same_name or (may_have_moved and same_sound) else []


def _has_known_sound(sample: HeldSample) -> bool:
    """Silence equals any other silence of its length, which says nothing about where it came from."""
    return not sample.is_silent and bool(sample.decoded or sample.stored)


def _identity_for(old: Sequence[HeldSample], new: Sequence[HeldSample]) -> Identity:
    """Choose the best measure of sameness that both sides have."""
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
