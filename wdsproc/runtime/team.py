"""How the ranks of a job tell each other things, through torchrun's key-value store.

Whatever they tell each other only saves work, as the output folder is the truth. So without the store, or
once the store or rank 0 is lost, a rank goes on alone: it does its own share, and is its own leader.

    share    The leader computes a record, and every rank gets it.
    gather   Every rank has a record, and the leader gets them all.
    claim    A rank takes a shard, so that no other rank begins it.

A thread of each rank posts a heartbeat, by which the others tell a slow rank from a dead one.
"""

import contextlib
import os
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeVar

from wdsproc.core.errors import ReportedByOtherRank, UsageError, WdsprocError
from wdsproc.core.patience import read_patience
from wdsproc.core.ranks import Rank
from wdsproc.runtime import messages
from wdsproc.runtime.messages import Failure, Heartbeat, Message, Tally
from wdsproc.runtime.store_connection import ConnectionLost, StoreConnection
from wdsproc.storage.failures import expect_credentials

T = TypeVar("T")
_PART_BYTES = 4 << 20  # The store refuses values above 8 MiB.
_HEARTBEAT_SECONDS = 1.0
_JOIN_POLL_SECONDS = 0.05
_LEAVE_POLL_SECONDS = 0.02
_MAX_LEAVE_SECONDS = 5
_REPORT_SECONDS = 2  # How long another rank is given to print an error.


class _LastHeartbeat(NamedTuple):
    """A rank's latest heartbeat, and the time on this process's monotonic clock when it was first seen."""

    data: bytes
    seen: float


class Team:
    """This rank's connection to the other ranks of its job.

    Every rank must call `share` and `gather` in the same order, as their messages are matched by count.
    Both take the type of their value, which may be anything that msgspec can convert, and is usually a small
    record. A rank that receives a value checks it against that type. A rank's own value is not copied.
    """

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.tally = Tally()  # This rank's progress, which its heartbeat carries.
        self._connection: StoreConnection | None = None
        self._job_prefix = f"wdsproc/{os.environ.get('TORCHELASTIC_RUN_ID')}"
        self._run_prefix = ""  # `_join` chooses a new one for each launch of the job.
        self._name = f"{rank.index} {uuid.uuid4().hex}"  # A restarted rank gets another name.
        self._step = 0  # This counts the calls of `share` and `gather`.
        self._last_heartbeats: dict[int, _LastHeartbeat] = {}  # by rank
        self._tallies: dict[int, Tally] = {}  # by rank
        self._is_leaving = False
        self._is_superseded = False  # Rank 0 was restarted, and has begun a run with another prefix.
        self._closing = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._exchange_heartbeats, daemon=True)
        if rank.launcher == "torchrun" and rank.world_size > 1:
            agent_is_host = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            self._connection = StoreConnection(is_host=rank.index == 0 and not agent_is_host)
            with self._or_go_on_alone():
                self._join()
                self._heartbeat_thread.start()

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.is_lost

    @property
    def is_leader(self) -> bool:
        """Tell whether this rank plans and sums up: rank 0 does, and so does a rank that is alone."""
        return self.rank.index == 0 or not self.is_connected

    def select_covered(self, shards: Sequence[T]) -> Sequence[T]:
        """Select the shards that this rank's plan and summary cover.

        Under torchrun that is all of them. Ranks without a store, such as the tasks of a job array, each
        cover only their own share.
        """
        if self._connection:
            return shards
        return shards[self.rank.index :: self.rank.world_size]

    def share(self, make: Callable[[], T], kind: type[T]) -> T:
        """Call `make` on the leader, and return its result, which is a `kind`, on every rank.

        If `make` raises a WdsprocError, the other ranks raise ReportedByOtherRank. A rank that loses the
        leader while it waits calls `make` itself.
        """
        self._step += 1
        key = f"{self._step}/shared"
        if not self.is_leader:
            with self._or_go_on_alone():
                message = self._receive(key, sender=0)
                if message is None:
                    raise ConnectionLost(f"rank 0 was silent for {read_patience():g} s")
                if message.failure:
                    raise ReportedByOtherRank(message.failure.message, message.failure.exit_code)
                return messages.restore(message.value, kind)
        try:
            value = make()
        except WdsprocError as error:
            self._send(key, Message(failure=Failure(str(error), error.exit_code)))
            raise
        self._send(key, Message(value=value))
        return value

    def check_on_leader(self, check: Callable[[], None]) -> None:
        """Call `check` on the leader. The other ranks wait for it, and fail if it does."""
        self.share(check, NoneType)

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """Return, on the leader, the values of all ranks that are alive. Any other rank gets only its own."""
        self._step += 1
        values = [value]
        if not self.is_leader:
            self._send(f"{self._step}/from/{self.rank.index}", Message(value=value, tally=self.tally))
        elif self.is_connected:
            with self._or_go_on_alone():
                for sender in range(1, self.rank.world_size):
                    message = self._receive(f"{self._step}/from/{sender}", sender)
                    if message is not None:
                        values.append(messages.restore(message.value, kind))
                        self._note_tally(sender, message.tally)
        return values

    def end_round(self) -> None:
        """Have the leader wait until every rank that is alive has come this far. All claims lapse."""
        self.gather(None, NoneType)

    def claim(self, number: int) -> bool:
        """Try to take the shard at this position in the list, and tell whether this rank has it.

        Claims last until the next `share` or `gather`. A rank that is alone gets just its own share.
        """
        self._stop_if_superseded()
        with self._or_go_on_alone():
            holder = self._call("compare_set", self._claim_key(number), "", self._name)
            return holder.decode() == self._name
        return number % self.rank.world_size == self.rank.index

    def find_other_claimant(self, number: int) -> int | None:
        """Return the rank that has claimed the shard, unless that is this very process or a worker of it."""
        with self._or_go_on_alone():
            holder = self._get_if_set(self._claim_key(number))
            if not holder or holder.decode() == self._name:
                return None
            return int(holder.decode().split()[0])
        owner = number % self.rank.world_size
        return None if owner == self.rank.index else owner

    def is_first_to_say(self, message: str) -> bool:
        """Tell whether no other rank has asked about this message yet.

        By this, a fault that every rank meets, such as missing weights, is reported once.
        """
        with self._or_go_on_alone():
            checksum = zlib.crc32(ascii(message).encode())
            return self._call("add", f"{self._run_prefix}/said/{checksum}", 1) == 1
        return True

    def get_other_tallies(self) -> list[Tally]:
        return list(self._tallies.values())

    def leave(self) -> None:
        """Wait briefly for the other ranks, as torchrun ends them all at the first exit status but 0."""
        self._is_leaving = True
        counter = f"{self._run_prefix}/left"
        with self._or_go_on_alone():
            self._call("add", counter, 1)
            deadline = time.monotonic() + min(read_patience(), _MAX_LEAVE_SECONDS)
            while self._read_counter(counter) < self.rank.world_size:
                if time.monotonic() > deadline:
                    break
                time.sleep(_LEAVE_POLL_SECONDS)

    def close(self) -> None:
        self._closing.set()
        if self._connection:
            if self.is_connected and self._heartbeat_thread.is_alive():
                self._heartbeat_thread.join(timeout=1)
            self._connection.close()

    # Joining

    def _join(self) -> None:
        """Agree on a fresh prefix for this run's keys, as the store keeps the keys of earlier launches.

        No environment variable tells launches apart. So each rank posts its random name as a hello, and
        rank 0 answers that name with a welcome, which holds the prefix.
        """
        if self.rank.index == 0:
            self._join_as_leader()
        else:
            self._join_as_follower()

    def _join_as_leader(self) -> None:
        """Choose the prefix, and welcome the other ranks until all have joined or time is up."""
        began = time.monotonic()
        self._run_prefix = f"{self._job_prefix}/{uuid.uuid4().hex}"
        for rank in range(self.rank.world_size):
            self._call("set", self._heartbeat_key(rank), "")
        self._call("set", f"{self._job_prefix}/latest", self._run_prefix)
        hellos_answered = None
        while self._read_counter(f"{self._run_prefix}/joined") < self.rank.world_size - 1:
            hellos_answered = self._answer_hellos(hellos_answered)
            self._post_heartbeat()
            if time.monotonic() - began > 2 * read_patience():  # The others can still join later.
                break
            time.sleep(_JOIN_POLL_SECONDS)

    def _join_as_follower(self) -> None:
        """Post a hello, and wait for the welcome of rank 0."""
        began = time.monotonic()
        self._call("set", f"{self._job_prefix}/hello/{self.rank.index}", self._name)
        self._call("add", f"{self._job_prefix}/hellos", 1)
        while True:
            welcome = self._get_if_set(f"{self._job_prefix}/welcome/{self._name}")
            if welcome is not None:
                break
            max_seconds = 5 * read_patience()  # Imports from a shared disk can be that slow.
            if time.monotonic() - began > max_seconds:
                raise ConnectionLost(f"rank 0 did not answer within {max_seconds:g} s")
            time.sleep(_JOIN_POLL_SECONDS)
        self._run_prefix = welcome.decode()
        self._call("add", f"{self._run_prefix}/joined", 1)

    def _answer_hellos(self, hellos_answered: int | None) -> int:
        """Welcome every rank that has posted a hello, if there are new hellos. Return the count of hellos.

        A static rendezvous restarts only the node that failed, so ranks can arrive at any time. They catch
        up by themselves, as all that the leader has shared is still in the store.
        """
        hellos = self._read_counter(f"{self._job_prefix}/hellos")
        if hellos == hellos_answered:
            return hellos
        for rank in range(1, self.rank.world_size):
            name = self._get_if_set(f"{self._job_prefix}/hello/{rank}")
            if name:
                self._call("set", f"{self._job_prefix}/welcome/{name.decode()}", self._run_prefix)
        return hellos

    # Heartbeats

    def _exchange_heartbeats(self) -> None:
        """Post and read heartbeats until the team closes. Rank 0 watches all others, and they watch it."""
        watched_ranks = [0]
        if self.rank.index == 0:
            watched_ranks = list(range(1, self.rank.world_size))
        hellos_answered = None
        with self._or_go_on_alone():
            while not self._closing.is_set():
                self._post_heartbeat()
                keys = [f"{self._job_prefix}/latest", *map(self._heartbeat_key, watched_ranks)]
                latest_prefix, *heartbeats = self._call("multi_get", keys)
                self._is_superseded = latest_prefix.decode() != self._run_prefix
                for rank, data in zip(watched_ranks, heartbeats, strict=True):
                    self._note_heartbeat(rank, data)
                if self.rank.index == 0 and not (self._is_leaving or self._is_superseded):
                    hellos_answered = self._answer_hellos(hellos_answered)
                self._closing.wait(min(_HEARTBEAT_SECONDS, read_patience() / 4))

    def _post_heartbeat(self) -> None:
        heartbeat = Heartbeat(sent=time.time(), tally=self.tally)
        self._call("set", self._heartbeat_key(self.rank.index), messages.encode(heartbeat))

    def _note_heartbeat(self, rank: int, data: bytes) -> None:
        """Remember a heartbeat if it is a new one. `data` is empty until the rank has posted its first."""
        last = self._last_heartbeats.get(rank)
        if last is not None and last.data == data:
            return
        self._last_heartbeats[rank] = _LastHeartbeat(data, seen=time.monotonic())
        if data:
            self._note_tally(rank, messages.decode(data, Heartbeat).tally)

    def _note_tally(self, rank: int, tally: Tally) -> None:
        # A heartbeat can be older than the tally that came with a message.
        self._tallies[rank] = max(self._tallies.get(rank, Tally()), tally)

    def _stop_if_superseded(self) -> None:
        """Stop, since going on beside a new leader would do every shard twice. A restarted rank joins it."""
        if self._is_superseded:
            raise WdsprocError("rank 0 was restarted, so this rank must be too (see --max-restarts)")

    # The store

    def _send(self, key: str, message: Message) -> None:
        """Store the message in parts, and last the number of parts, which tells a reader that it is whole."""
        if not self.is_connected:
            return
        data = zlib.compress(messages.encode(message), level=1)
        starts = range(0, len(data), _PART_BYTES)
        with self._or_go_on_alone():
            for part, start in enumerate(starts):
                self._call("set", f"{self._run_prefix}/{key}/{part}", data[start : start + _PART_BYTES])
            self._call("set", f"{self._run_prefix}/{key}", str(len(starts)))

    def _receive(self, key: str, sender: int) -> Message | None:
        """Wait for a message. Return None if the sender's heartbeat stops first."""
        full_key = f"{self._run_prefix}/{key}"
        began = time.monotonic()
        while True:
            part_count = self._get_if_set(full_key)
            if part_count is not None:
                break
            self._stop_if_superseded()
            now = time.monotonic()
            last_heartbeat = self._last_heartbeats.get(sender)
            last_heard = last_heartbeat.seen if last_heartbeat else began
            if now - last_heard > read_patience():
                return None
            # The longer the wait has been, the less often the store is asked.
            time.sleep(min(0.5, 0.01 + (now - began) / 20))
        data = b"".join(self._call("get", f"{full_key}/{part}") for part in range(int(part_count)))
        return messages.decode(zlib.decompress(data), Message)

    def _heartbeat_key(self, rank: int) -> str:
        return f"{self._run_prefix}/beat/{rank}"

    def _claim_key(self, number: int) -> str:
        return f"{self._run_prefix}/{self._step}/claim/{number}"

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._connection is None:
            raise ConnectionLost
        return self._connection.call(method, *arguments)

    def _get_if_set(self, key: str) -> bytes | None:
        """Return the key's value, or None. The store's own `get` would wait for a key that is not set."""
        if not self._call("check", [key]):
            return None
        return self._call("get", key)

    def _read_counter(self, key: str) -> int:
        return self._call("add", key, 0)

    @contextlib.contextmanager
    def _or_go_on_alone(self) -> Iterator[None]:
        """Leave the block if there is no store or it is lost. What follows the block is for a lone rank."""
        try:
            yield
        except ConnectionLost as cause:
            if self._connection:
                # Once the work is over a lost store is no news, as its host may leave first.
                self._connection.give_up(cause, quietly=self._is_leaving or self._closing.is_set())


@contextlib.contextmanager
def open_team(rank: Rank) -> Iterator[Team]:
    """Join the other ranks for the time of the block, and leave together with them.

    A UsageError that several ranks meet is raised by one of them. The others raise ReportedByOtherRank.
    """
    if rank.index != 0:
        # All ranks ask for credentials at once, so the first request may fail although there are some.
        # If there really are none, rank 0 says so without delay.
        expect_credentials()
    team = Team(rank)
    try:
        yield team
        team.leave()
    except (ReportedByOtherRank, UsageError) as error:
        must_report = not isinstance(error, ReportedByOtherRank) and team.is_first_to_say(str(error))
        team.leave()
        if must_report:
            raise
        # This rank's exit has torchrun end the other rank, which must print the error before that.
        time.sleep(_REPORT_SECONDS)
        raise ReportedByOtherRank(str(error), error.exit_code) from None
    finally:
        team.close()
