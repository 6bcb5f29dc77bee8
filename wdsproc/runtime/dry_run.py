"""The last stage of a dry run, which asks the guard about each shard instead of publishing it.

Every run makes a dry run of the shards that could disturb finished work, with or without the flag
`--dry-run`. The flag ends the run before its first write: see `driver.py`.
"""

from wdsproc.core.problems import Problem
from wdsproc.folder.sink import ShardSink
from wdsproc.runtime.publishing import Publisher, ShardOutcome
from wdsproc.samples.events import ShardEnd


class DryRun(Publisher):
    """Takes the publisher's place in a pipeline without a codec, and finds what each shard would lose.

    The other stages are the job's own, so a dry run leaves out exactly the samples that the real run will.
    """

    needs_tokens = False

    def _conclude(self, sink: ShardSink, ending: ShardEnd | Problem) -> ShardOutcome:
        """Compare the new shard with what the folder holds. Nothing is stored."""
        failure = ending if isinstance(ending, Problem) else None
        if failure and failure.code == "transfer_failed":
            return ShardOutcome()  # A failed transfer says nothing about the source's samples.
        verdict = self.guard.judge(sink.describe_attempt(failure))
        is_same = verdict.is_same and not sink.damage
        left_out = sink.filtered + sink.rejected
        if is_same and left_out:
            is_same = sink.leaves_out_as_stored()
        rows = []
        if is_same and isinstance(ending, ShardEnd):
            rows = list(ending.rows)
        return ShardOutcome(losses=verdict.losses, is_same=is_same, left_out=left_out, rows=rows)

    def _report(self, sink: ShardSink, outcome: ShardOutcome) -> None:
        """Say nothing and never stop early, as the job lists all losses together."""
