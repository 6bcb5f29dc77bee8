"""When a shard has so many rejected samples that it fails."""

from dataclasses import dataclass

from wdsproc.core.problems import Problem
from wdsproc.folder.sink import DEFAULT_REJECTED_SAMPLES, DEFAULT_REJECTED_SHARE, ShardSink, is_too_many


@dataclass(frozen=True)
class RejectLimit:
    """`share` is `--max-rejected`."""

    share: float | None

    def failure(self, sink: ShardSink) -> Problem | None:
        return sink.too_many_rejects(self.share)


@dataclass(frozen=True)
class CorpusRejectLimit(RejectLimit):
    """A corpus's shard may be only a few rows, so a few rejects fail it only if the corpus has too many.

    Of the corpus's `samples`, the listing has shown `known_bad` to be bad.
    """

    samples: int
    known_bad: int

    def failure(self, sink: ShardSink) -> Problem | None:
        if self.share is not None:
            return sink.too_many_rejects(self.share)
        corpus_is_bad = is_too_many(max(sink.bad.total(), self.known_bad), self.samples)
        if corpus_is_bad or sink.rejected > DEFAULT_REJECTED_SAMPLES:
            return sink.too_many_rejects(DEFAULT_REJECTED_SHARE)
        return None
