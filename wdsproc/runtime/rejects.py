"""Deciding whether a shard has so many rejected samples that it fails."""

from dataclasses import dataclass

from wdsproc.core.problems import Problem
from wdsproc.folder.sink import (
    DEFAULT_REJECTED_SAMPLES,
    DEFAULT_REJECTED_SHARE,
    ShardSink,
    exceeds_default_reject_limit,
)


@dataclass(frozen=True)
class RejectLimit:
    """The limit for a job over shards, which judges each shard by itself."""

    max_share: float | None  # This is `--max-rejected`. None stands for the default limit.

    def find_failure(self, sink: ShardSink) -> Problem | None:
        """Return the problem that fails the shard, if it is over the limit."""
        return sink.check_reject_limit(self.max_share)


@dataclass(frozen=True)
class CorpusRejectLimit(RejectLimit):
    """The limit for a job over a corpus, whose shards may have only a few rows.

    By default, a few rejects fail such a shard only if the corpus as a whole has too many.
    """

    samples: int  # in the whole corpus
    known_bad: int  # how many of the corpus's samples the listing has shown to be bad

    def find_failure(self, sink: ShardSink) -> Problem | None:
        """Return the problem that fails the shard, if it is over the limit."""
        if self.max_share is not None:
            return sink.check_reject_limit(self.max_share)
        corpus_is_bad = exceeds_default_reject_limit(
            max(sink.rejects_by_code.total(), self.known_bad), self.samples
        )
        if corpus_is_bad or sink.rejected > DEFAULT_REJECTED_SAMPLES:
            return sink.check_reject_limit(DEFAULT_REJECTED_SHARE)
        return None
