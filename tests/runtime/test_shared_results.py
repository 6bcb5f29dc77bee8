"""Results that processes share, through a cache folder and through a job's store."""

import copy
import errno
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import time
import tracemalloc

import pytest

from devkit.forked import LOOPBACK, Job, free_port, rank_variables, torchrun, wait_until
from tests.support.gatherer import gather
from wdsproc import WdsprocError
from wdsproc.runtime.shared_results import gather_results
from wdsproc.runtime.store_connection import host_store
from wdsproc.storage import result_cache
from wdsproc.storage.cached_files import open_cached_file
from wdsproc.storage.result_cache import get_results_folder

KEYS = [f"k{number}" for number in range(12)]
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def gather_here(*keys):
    """Check the results for these keys, and return the keys that had to be computed."""
    computed = []

    def compute(number):
        computed.append(keys[number])
        return keys[number] * 3

    assert list(gather_results(keys, compute)) == [key * 3 for key in keys]
    return computed


def entry_of(key):
    return get_results_folder() / result_cache.name_entry(b"result " + key)


def make_old(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


# One process


def test_a_result_is_computed_once_for_each_release(monkeypatch):
    assert gather_here(b"a", b"", b"b", b"a") == [b"a", b"", b"b"]
    assert gather_here(b"c", b"b", b"", b"a") == [b"c"]
    assert gather_here() == []
    monkeypatch.setattr(result_cache, "VERSION", "99")
    assert gather_here(b"a") == [b"a"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: b"x" + data[1:],
        lambda data: entry_of(b"b").read_bytes(),
    ],
)
def test_a_damaged_entry_is_computed_again(damage):
    gather_here(b"a", b"b")
    entry_of(b"a").write_bytes(damage(entry_of(b"a").read_bytes()))
    assert gather_here(b"a", b"b") == [b"a"]
    assert gather_here(b"a", b"b") == []


def test_an_exception_reaches_the_caller_and_leaves_nothing_behind():
    def fail(_):
        raise FileNotFoundError("a shard")

    with pytest.raises(FileNotFoundError, match="a shard"):
        list(gather_results([b"a"], fail))
    with pytest.raises(FileNotFoundError, match="a shard"):
        open_cached_file(b"a", fail)
    assert not list(get_results_folder().iterdir())


def test_memory_holds_few_results():
    keys = [bytes([number]) for number in range(30)]
    tracemalloc.start()
    try:
        for _ in ("cold", "warm"):
            assert sum(map(len, gather_results(keys, lambda _: bytes(1 << 20)))) == 30 << 20
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_the_cache_drops_what_is_long_unused_and_then_the_oldest_beyond_its_size(monkeypatch):
    gather_here(b"unused", b"used", b"older", b"newer")
    for key, days in {b"unused": 31, b"used": 31, b"older": 3, b"newer": 2}.items():
        make_old(entry_of(key), days * DAY)
    gather_here(b"used", b"1")
    assert entry_of(b"unused").exists()  # A sweep has just been made.

    make_old(get_results_folder() / ".swept", DAY)
    gather_here(b"2")
    assert not entry_of(b"unused").exists()
    assert entry_of(b"used").exists() and entry_of(b"older").exists()

    # The room is in files, and the claim of the entry that is being written is one.
    for room, kept in [(5, [b"used", b"1", b"2", b"newer"]), (0, [b"used", b"1", b"2"])]:
        monkeypatch.setattr(result_cache, "MAX_CACHE_BYTES", room * 4096)
        make_old(get_results_folder() / ".swept", DAY)
        gather_here(b"new for %d" % room)
        assert [key for key in (b"used", b"1", b"2", b"newer", b"older") if entry_of(key).exists()] == kept


def send_content(file, pipe):
    pipe.send(file.read(0, file.size))


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_file_outlives_the_cache_in_every_copy(tmp_path, has_cache):
    def write(file):
        with file:
            file.write(b"?123456789")
            file.seek(0)
            file.write(b"0")

    if not has_cache:
        (tmp_path / "cache").touch()
    file = open_cached_file(b"key", write)
    if has_cache:
        assert open_cached_file(b"key", pytest.fail).size == 10
        shutil.rmtree(tmp_path / "cache")

    for same in (file, copy.deepcopy(file), pickle.loads(pickle.dumps(file))):
        assert (same.size, same.read(0, 3), same.read(8, 99), same.read(10, 1)) == (10, b"012", b"89", b"")
    for method in ("fork", "forkserver"):  # The server passes files on as spawning does.
        context = multiprocessing.get_context(method)
        here, there = context.Pipe()
        child = context.Process(target=send_content, args=(file, there))
        child.start()
        there.close()
        assert here.recv() == b"0123456789"
        child.join()


def test_a_damaged_file_is_written_again_and_is_no_result_of_the_same_key():
    open_cached_file(b"a", lambda file: file.write(b"first"))
    [path] = get_results_folder().glob("[!.]*")
    path.write_bytes(path.read_bytes().replace(b"first", b"First"))
    assert open_cached_file(b"a", lambda file: file.write(b"again")).read(0, 9) == b"again"
    assert gather_here(b"a") == [b"a"]


def test_a_full_temporary_folder_is_named():
    def write(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(WdsprocError, match="No space left on device; set TMPDIR"):
        open_cached_file(b"a", write)


# Several processes


class Crowd:
    """Starts the processes of `tests/support/gatherer.py`, which by default share one cache and no store."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []
        self.store = host_store(LOOPBACK, 0)
        (folder / "log").touch()

    def start(self, name, env=None, keys=KEYS, mode="results", held=False):
        """Start a process. If it is `held`, wait until it is in a computation, where it stays."""
        if held:
            (self.folder / f"hold-{name}").touch()
        job = Job([self.folder, name, mode, *keys], env, main=gather)
        self.jobs.append(job)
        wait_until(lambda: (self.folder / f"ready-{name}").exists() or not job.running, f"{name} to start")
        if held:
            wait_until(lambda: self.computed(name) or not job.running, f"{name} to compute")
        return job

    def node(self, rank):
        """Return the variables of a rank that has a cache of its own."""
        return rank_variables(rank, 2, self.store.port) | {"XDG_CACHE_HOME": self.folder / f"node-{rank}"}

    def release(self, name):
        (self.folder / f"hold-{name}").unlink()

    def computed(self, name):
        lines = (self.folder / "log").read_text().splitlines()
        return sorted(line.split()[1] for line in lines if line.startswith(f"{name} "))

    def wait_for(self, name, count):
        wait_until(lambda: len(self.computed(name)) >= count, f"{count} computations of {name}")

    def assert_all_succeed(self):
        assert [(job.wait(), job.err) for job in self.jobs] == [(0, "")] * len(self.jobs)


@pytest.fixture
def crowd(tmp_path):
    crowd = Crowd(tmp_path)
    yield crowd
    for job in crowd.jobs:
        job.kill()


def surroundings(crowd, through, rank):
    """Return the variables of a rank that meets the other `through` the cache, or through the store alone."""
    if through == "cache":
        return {}
    if through == "store":
        return crowd.node(rank)
    (crowd.folder / "no folder").touch()
    return crowd.node(rank) | {"XDG_CACHE_HOME": crowd.folder / "no folder"}


@pytest.mark.parametrize("through", ["cache", "store", "store without caches"])
def test_a_rank_works_ahead_while_another_is_slow_and_nothing_is_computed_twice(crowd, through):
    crowd.start("slow", surroundings(crowd, through, 0), held=True)
    crowd.start("quick", surroundings(crowd, through, 1), keys=[*KEYS[:-1], "own"])
    crowd.wait_for("quick", len(KEYS) - 1)
    crowd.release("slow")
    crowd.assert_all_succeed()
    assert crowd.computed("slow") == [KEYS[0], KEYS[-1]]
    assert crowd.computed("quick") == sorted([*KEYS[1:-1], "own"])


@pytest.mark.parametrize("through", ["cache", "store"])
@pytest.mark.parametrize("fate", ["killed", "raises", "suspended", "stuck"])
def test_a_claim_is_taken_over(crowd, through, fate):
    # A holder that is known to be gone is not waited for, however great the patience.
    patience = {"WDSPROC_PATIENCE": {"suspended": 1, "stuck": 0.1}.get(fate, 100000)}
    holder = crowd.start("holder", surroundings(crowd, through, 0) | patience, held=True)
    if fate == "suspended":
        os.kill(holder.pid, signal.SIGSTOP)
    heir = crowd.start("heir", surroundings(crowd, through, 1) | patience)
    crowd.wait_for("heir", len(KEYS) - 1)
    if fate == "killed":
        holder.kill()
    if fate == "raises":
        (crowd.folder / "fail-holder").touch()
        crowd.release("holder")
        assert holder.wait() == 1 and "LookupError: the computation has failed" in holder.err
    assert heir.wait() == 0, heir.err
    assert crowd.computed("heir") == sorted(KEYS)


@pytest.mark.parametrize("through", ["cache", "store"])
def test_a_heartbeat_keeps_a_claim(crowd, through):
    patience = {"WDSPROC_PATIENCE": 4}  # A claim lapses after one second of silence.
    crowd.start("slow", surroundings(crowd, through, 0) | patience, keys=KEYS[:2], held=True)
    crowd.start("waiting", surroundings(crowd, through, 1) | patience, keys=KEYS[:2])
    crowd.wait_for("waiting", 1)
    time.sleep(1.3)
    crowd.release("slow")
    crowd.assert_all_succeed()
    assert crowd.computed("waiting") == KEYS[1:2]


def test_one_process_writes_a_file_and_one_takes_over(crowd):
    crowd.start("first", keys=["file"], mode="file", held=True)
    crowd.start("second", keys=["file"], mode="file")
    assert not crowd.computed("second")
    crowd.jobs.pop(0).kill()
    crowd.wait_for("second", 1)
    crowd.start("third", keys=["file"], mode="file")
    crowd.assert_all_succeed()
    assert not crowd.computed("third")


@pytest.mark.parametrize("limit", ["MAX_RESULT_BYTES", "MAX_JOB_BYTES"])
def test_what_is_too_much_for_the_store_is_computed_on_each_node(crowd, limit):
    for rank in range(2):
        crowd.start(f"rank{rank}", crowd.node(rank) | {"LIMIT": limit}).wait()
    crowd.assert_all_succeed()
    assert crowd.computed("rank0") == crowd.computed("rank1") == sorted(KEYS)


def test_the_store_of_a_process_group_serves_without_torchrun(crowd):
    for rank in range(2):
        variables = {"RANK": rank, "XDG_CACHE_HOME": crowd.folder / f"node-{rank}"}
        variables |= {"STORE_PORT": crowd.store.port, "GLOO_SOCKET_IFNAME": "lo"}
        crowd.jobs.append(Job([crowd.folder, "rank", "group", *KEYS], variables, main=gather))
    assert [job.wait() for job in crowd.jobs] == [0, 0]
    assert crowd.computed("rank") == sorted(KEYS)


@pytest.mark.parametrize("state", ["closed", "silent"])
def test_a_rank_goes_on_without_a_store_that_does_not_answer(crowd, state):
    with socket.create_server((LOOPBACK, 0)) as listener:
        variables = rank_variables(1, 2, listener.getsockname()[1]) | {"WDSPROC_PATIENCE": 2}
        if state == "closed":
            listener.close()
        job = crowd.start("alone", variables)
        assert job.wait() == 0, job.err
    assert job.err.count("goes on without the help of other nodes") == 1


def test_nothing_connects_unless_a_store_is_known_to_run_and_there_is_work(monkeypatch):
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.setblocking(False)
        for name, value in rank_variables(0, 2, listener.getsockname()[1]).items():
            monkeypatch.setenv(name, str(value))
        with monkeypatch.context() as by_hand:
            by_hand.delenv("TORCHELASTIC_RUN_ID")
            assert gather_here(b"a") == [b"a"]
        assert gather_here(b"a") == []
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_two_nodes_under_torchrun_compute_each_key_once(crowd):
    port = free_port()
    for node in range(2):
        (crowd.folder / f"hold-node{node}").touch()
        flags = ["--nnodes", 2, "--node-rank", node, "--master-addr", LOOPBACK, "--master-port", port]
        flags += ["--local-addr", LOOPBACK, "--monitor-interval", 0.05, "-m", "tests.support.gatherer"]
        words = [*flags, crowd.folder, f"node{node}", "results", *KEYS]
        crowd.jobs.append(Job(words, {"XDG_CACHE_HOME": crowd.folder / f"node-{node}"}, main=torchrun))
    for node in range(2):
        crowd.wait_for(f"node{node}", 1)
    for node in range(2):
        crowd.release(f"node{node}")
    assert [job.wait() for job in crowd.jobs] == [0, 0]
    assert sorted(crowd.computed("node0") + crowd.computed("node1")) == sorted(KEYS)
    for node in range(2):  # Each node can start the next run alone.
        assert len(list(crowd.folder.glob(f"node-{node}/wdsproc/*/[!.]*"))) == len(KEYS)
