"""Keeping two running jobs from writing one shard from different sources.

A job stores a lease that lists the shards which it is about to write, and only then looks for other leases.
Every storage that wdsproc writes to lists a file once it is stored, so of two jobs at least one sees the
other. Jobs that make a shard from the same source, as the tasks of a job array do, write the same bytes and
never wait for each other.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import xxhash
from msgspec import Struct, structs

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.core.notices import notice
from wdsproc.core.processes import ProcessId, is_running, own_process
from wdsproc.folder.records import RUNS, dump_record, parse_record
from wdsproc.folder.runs import Run, shard_list_digest
from wdsproc.storage.registry import is_local
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Listing, Store

_SUFFIX = ".lease"
_RENEW_SECONDS = 30
_EXPIRY_SECONDS = 120
_STEP_BACK_SECONDS = 10  # Of two jobs that began together, the later has this long to step back.
_POLL_SECONDS = 0.5


class Lease(Struct, frozen=True):
    """A running job's claim on the shards that it is about to write.

    Attributes:
        run: The id of the job's run.
        host: The name of its machine, for messages.
        process: Its process, or None on a system where processes cannot be looked up.
        renewed: When the lease was last stored, in seconds since the epoch.
        shards: For each shard's name, a hash of the address of the shard's source.
    """

    run: str
    host: str
    process: ProcessId | None
    renewed: float
    shards: dict[str, str]

    @property
    def is_dead(self) -> bool:
        """Tell whether the job has ended.

        A process on this machine can be looked up. Any other must renew its lease in time.
        """
        running = is_running(self.process)
        if running is None:
            return time.time() - self.renewed > _EXPIRY_SECONDS
        return not running


@contextmanager
def hold_lease(store: Store, run: Run, todo: Sequence[Source], earlier_listing: Listing) -> Iterator[bool]:
    """Hold the lease on the shards in `todo`, or raise UsageError if another job is writing one of them.

    Yield whether a job with other sources has come or gone since `earlier_listing` was made.
    """
    if is_local(store.url):
        # A stream, which has no size, may give the very bytes of the other job's file. It needs no lease in
        # a local folder, where the guard sees each tar that appears.
        todo = [source for source in todo if source.size is not None]
    shards = {source.name: xxhash.xxh32_hexdigest(ascii(source.shown).encode()) for source in todo}
    lease = Lease(run=run.id, host=run.host, process=own_process(), renewed=0.0, shards=shards)
    path = f"{RUNS}{run.id}{_SUFFIX}"
    stop = threading.Event()

    def renew() -> None:
        store.write(path, dump_record(structs.replace(lease, renewed=time.time()), indent=None))

    def keep_renewing() -> None:
        while not stop.wait(_RENEW_SECONDS):
            with suppress(WdsprocError, OSError):
                renew()

    renew()
    thread = threading.Thread(target=keep_renewing, name="wdsproc-lease", daemon=True)
    thread.start()
    try:
        listing = _wait_for_rivals(store, lease)
        yield _list_other_runs(listing, run.id) != _list_other_runs(earlier_listing, run.id)
    finally:
        stop.set()
        thread.join()
        # A lease that cannot be deleted ends with this process, or expires.
        with suppress(WdsprocError, OSError):
            store.delete(path)


def clear_dead_leases(store: Store, listing: Listing) -> None:
    leases = _read_leases(store, paths=listing.keys(), listing=listing)
    store.delete_many([path for path, lease in leases if lease.is_dead])


def _wait_for_rivals(store: Store, own: Lease) -> Listing:
    """Return the listing of `runs/` once no rival is left. Raise UsageError if this job must step back.

    A rival is a job that may be alive, and claims one of this job's shards from another source. Of two
    rivals, the later one steps back at once. The earlier one gives it some time to do so.
    """
    first_seen_renewal: dict[str, float] = {}  # Both dicts go by the rival's run.
    known_alive_since: dict[str, float] = {}
    while True:
        listing = store.list(RUNS)
        leases = [lease for _, lease in _read_leases(store, _list_other_runs(listing, own.run), listing)]
        rivals = [lease for lease in leases if _find_contested_shard(own, lease) and not lease.is_dead]
        if not rivals:
            return listing

        for rival in rivals:
            # A job on another machine is known to be alive only once it is seen to renew its lease.
            runs_here = is_running(rival.process)
            if rival.run not in first_seen_renewal:
                first_seen_renewal[rival.run] = rival.renewed
                if not runs_here:
                    notice(
                        f"waiting up to {_EXPIRY_SECONDS} s to see whether a job on {rival.host} still runs"
                    )
            has_renewed = rival.renewed != first_seen_renewal[rival.run]
            if not runs_here and not has_renewed:
                continue

            known_alive_since.setdefault(rival.run, time.monotonic())
            seconds_waited = time.monotonic() - known_alive_since[rival.run]
            rival_began_first = rival.run < own.run  # The ids of runs sort by time.
            if rival_began_first or seconds_waited > _STEP_BACK_SECONDS:
                shard_url = store.locate(_find_contested_shard(own, rival))
                raise UsageError(
                    f"a job on {rival.host} is writing {shard_url}.tar from "
                    "another source: wait for it to end, or choose another folder with -o"
                )
        time.sleep(_POLL_SECONDS)


def _find_contested_shard(own: Lease, other: Lease) -> str:
    """Name a shard that both jobs would write from different sources. The name is empty if there is none."""
    for name, source_hash in own.shards.items():
        if name in other.shards and other.shards[name] != source_hash:
            return name
    return ""


def _list_other_runs(listing: Listing, run_id: str) -> set[str]:
    """Return the paths of the records and leases of the runs whose list of shards is not this run's."""
    own_digest = shard_list_digest(run_id)
    return {path for path in listing if path.startswith(RUNS) and shard_list_digest(path) != own_digest}


def _read_leases(store: Store, paths: Iterable[str], listing: Listing) -> Iterator[tuple[str, Lease]]:
    """Yield the path and content of each readable lease among these paths."""
    lease_paths = sorted(path for path in paths if path.startswith(RUNS) and path.endswith(_SUFFIX))
    for path, data in store.read_many(lease_paths, listing):
        with suppress(ValueError):
            yield path, parse_record(data, Lease)
