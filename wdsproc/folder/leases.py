"""Keeping two running jobs from writing one shard from different sources.

A job stores a lease that lists the shards which it is about to write, and only then looks for other leases.
Every storage that we write to lists a file once it is stored, so of two jobs at least one sees the other.
Jobs that make a shard from the same source, as the tasks of a job array do, write the same bytes and never
wait for each other.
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
from wdsproc.folder.runs import Run, list_digest
from wdsproc.storage.registry import is_local
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Listing, Store

_SUFFIX = ".lease"
_RENEW_SECONDS = 30
_EXPIRY_SECONDS = 120
_YIELD_SECONDS = 10  # for the later of two jobs that began together to step back
_POLL_SECONDS = 0.5


class Lease(Struct, frozen=True):
    """`shards` has, by name, a hash of the address of each shard's source."""

    run: str
    host: str
    process: ProcessId | None
    renewed: float
    shards: dict[str, str]

    @property
    def is_dead(self) -> bool:
        """A process on this machine can be looked up. Any other must renew its lease in time."""
        running = is_running(self.process)
        if running is None:
            return time.time() - self.renewed > _EXPIRY_SECONDS
        return not running


@contextmanager
def leased(store: Store, run: Run, todo: Sequence[Source], earlier: Listing) -> Iterator[bool]:
    """Hold the lease on these shards, or raise UsageError if another job is writing one of them.

    Yields whether a job with other sources has come or gone since the `earlier` listing was made.
    """
    if is_local(store.url):
        # A stream may give the very bytes of the other job's file. Here the guard sees each tar that appears.
        todo = [source for source in todo if source.size is not None]
    shards = {source.name: xxhash.xxh32_hexdigest(ascii(source.shown).encode()) for source in todo}
    lease = Lease(run=run.id, host=run.host, process=own_process(), renewed=0.0, shards=shards)
    path = f"{RUNS}{run.id}{_SUFFIX}"
    stop = threading.Event()

    def renew() -> None:
        store.write(path, dump_record(structs.replace(lease, renewed=time.time()), None))

    def keep_renewing() -> None:
        while not stop.wait(_RENEW_SECONDS):
            with suppress(WdsprocError, OSError):
                renew()

    renew()
    thread = threading.Thread(target=keep_renewing, name="wdsproc-lease", daemon=True)
    thread.start()
    try:
        listing = _wait_for_rivals(store, lease)
        yield _of_other_lists(listing, run.id) != _of_other_lists(earlier, run.id)
    finally:
        stop.set()
        thread.join()
        with suppress(WdsprocError, OSError):  # it then ends with this process, or expires
            store.delete(path)


def clear_dead_leases(store: Store, listing: Listing) -> None:
    store.delete_many([path for path, lease in _read(store, listing, listing) if lease.is_dead])


def _wait_for_rivals(store: Store, own: Lease) -> Listing:
    """Return the listing of the runs' records once no live job claims any of our shards."""
    first_renewal: dict[str, float] = {}
    alive_since: dict[str, float] = {}
    while True:
        listing = store.list(RUNS)
        leases = [lease for _, lease in _read(store, _of_other_lists(listing, own.run), listing)]
        rivals = [lease for lease in leases if _contested(own, lease) and not lease.is_dead]
        if not rivals:
            return listing
        for rival in rivals:
            running_here = is_running(rival.process)
            if not running_here and rival.run not in first_renewal:
                notice(f"waiting up to {_EXPIRY_SECONDS} s to see whether a job on {rival.host} still runs")
            has_renewed = rival.renewed != first_renewal.setdefault(rival.run, rival.renewed)
            if not running_here and not has_renewed:
                continue
            waited = time.monotonic() - alive_since.setdefault(rival.run, time.monotonic())
            if rival.run < own.run or waited > _YIELD_SECONDS:  # ids sort by time
                raise UsageError(
                    f"a job on {rival.host} is writing {store.locate(_contested(own, rival))}.tar from "
                    "another source: wait for it to end, or choose another folder with -o"
                )
        time.sleep(_POLL_SECONDS)


def _contested(own: Lease, other: Lease) -> str:
    """Name a shard that both would write from different sources. The name is empty if there is none."""
    return next((name for name, source in own.shards.items() if other.shards.get(name, source) != source), "")


def _of_other_lists(listing: Listing, run_id: str) -> set[str]:
    """Select the records and leases of the runs that have another list of shards than this one."""
    paths = (path for path in listing if path.startswith(RUNS))
    return {path for path in paths if list_digest(path) != list_digest(run_id)}


def _read(store: Store, paths: Iterable[str], listing: Listing) -> Iterator[tuple[str, Lease]]:
    leases = sorted(path for path in paths if path.startswith(RUNS) and path.endswith(_SUFFIX))
    for path, data in store.read_many(leases, listing):
        with suppress(ValueError):
            yield path, parse_record(data, Lease)
