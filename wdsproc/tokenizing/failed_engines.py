"""Stopping a job that would keep tokens from kernels which have since failed the first-use check.

A job whose check cannot run goes on unchecked. If a later check finds a mismatch, that job's shards are wrong
too, and finishing the folder with the reference engine would hide them among right ones.
"""

from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.first_use.check import is_switched_on
from wdsproc.codecs.first_use.memory import Mismatch, list_mismatches
from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.folder.runs import Run
from wdsproc.runtime.driver import FolderJob


def refuse_tokens_of_failed_engines(job: FolderJob, encoder: Encoder) -> None:
    """Raise UsageError if the folder has such shards, unless the run encodes them all again."""
    if job.settings.redo == "all" or not is_switched_on():
        return
    folder_state = job.folder_state
    for settings, info in zip(encoder.settings, encoder.infos, strict=True):
        mismatches = list_mismatches(settings.name, info)
        if not mismatches:
            continue
        run_ids = {receipt.run for receipt in folder_state.finished.values()}
        runs = {run_id: folder_state.read_run(run_id) for run_id in run_ids}
        doubtful = []
        for name, receipt in folder_state.finished.items():
            if any(_may_have_failed(runs[receipt.run], info.name, mismatch) for mismatch in mismatches):
                doubtful.append(name)
        if doubtful:
            raise UsageError(
                f"the fast engine has made {count(len(doubtful), 'shard')} of {folder_state.url}, such as "
                f"{doubtful[0]}, and has since failed its check with these weights of {settings.name}: "
                "encode the folder again with --engine reference --redo all"
            )


def _may_have_failed(run: Run | None, stream: str, mismatch: Mismatch) -> bool:
    """Tell whether the run had the kernels and the release that have failed. An unknown run may have."""
    if run is None:
        return True
    has_same_kernels = run.codecs.get(stream, {}).get("kernels") == mismatch.kernels
    return run.engine == "fast" and has_same_kernels and run.versions.get("wdsproc") == mismatch.version
