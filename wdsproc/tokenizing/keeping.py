"""The stage by which a sound meets a codec once: a shard that is made again keeps the tokens that it has."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from wdsproc.codecs.protocol import StreamInfo
from wdsproc.core.errors import DataError, TransferError
from wdsproc.core.notices import notice
from wdsproc.folder.guard import Guard
from wdsproc.folder.records import tar_path
from wdsproc.folder.stored_tokens import Sound, StoredTokens, open_stored_tokens
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardBegin, ShardEnd

ENCODING_REDO_VALUES = ("corrupt", "all")
"""The values of `--redo` with which the user distrusts the stored tokens, so that none are kept."""


def keep_stored_tokens(events: Iterable[Event], guard: Guard, infos: Sequence[StreamInfo]) -> Iterator[Event]:
    """Give each clip the tokens that the shard's old tar has for its sound, in place of its wave.

    The `guard` knows which shards replace an old tar. Any other clip keeps its wave, and goes to the codecs.
    """
    stored_tokens = None
    with ExitStack() as open_shard:
        for event in events:
            if isinstance(event, ShardBegin) and guard.would_replace(event.source.name):
                stored_tokens = _open_if_intact(guard, event.source.name, infos, open_shard)
            elif isinstance(event, Sample) and stored_tokens:
                _keep_tokens(event, stored_tokens)
            elif isinstance(event, (ShardEnd, ShardAbort)):
                stored_tokens = None
                open_shard.close()
            yield event


def _open_if_intact(
    guard: Guard, name: str, infos: Sequence[StreamInfo], stack: ExitStack
) -> StoredTokens | None:
    """Open a shard's tokens until the `stack` closes. If they cannot be trusted, say so and return None."""
    try:
        return stack.enter_context(open_stored_tokens(guard.store, name, infos))
    except (DataError, TransferError) as error:
        notice(
            f"{guard.store.locate(tar_path(name))} is encoded again, and none of its tokens are kept: {error}"
        )
        return None


def _keep_tokens(sample: Sample, stored_tokens: StoredTokens) -> None:
    assert sample.levels is not None
    for field, clip in sample.clips.items():
        sound = Sound(xxh3=sample.levels[field]["xxh3"], samples=clip.samples, rate=clip.rate)
        tokens = stored_tokens.find(sound)
        if tokens is not None:
            sample.kept_tokens[field] = tokens
            sample.clips[field] = clip._replace(wave=None)
