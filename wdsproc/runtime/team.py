"""How ranks share a job. Whatever they tell each other only saves work; the folder is the truth.

Without torchrun's store, or once it or rank 0 is lost, a rank does its own share and leads itself.
"""

import contextlib
import json
import os
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from wdsproc.core.errors import ReportedByOtherRank, UsageError, WdsprocError
from wdsproc.core.ranks import Rank
from wdsproc.runtime.link import ConnectionLost, StoreConnection, patience
from wdsproc.storage.failures import expect_credentials

T = TypeVar("T")
_PART_BYTES = 4 << 20  # the store refuses values above 8 MiB
_BEAT_SECONDS = 1.0


class Team:
    """Every rank must call `share` and `gather` in the same order. Values travel as JSON."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.tally: list[float] = []  # this rank's progress, which its heartbeat carries
        self._link: StoreConnection | None = None
        self._job = f"wdsproc/{os.environ.get('TORCHELASTIC_RUN_ID')}"
        self._session = ""
        self._name = f"{rank.index} {uuid.uuid4().hex}"  # a restarted rank is somebody else
        self._step = 0
        self._beats: dict[int, tuple[bytes, float]] = {}  # by rank: its last heartbeat, and when it changed
        self._tallies: dict[int, list[float]] = {}
        self._leaving = self._superseded = False
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        if rank.launcher == "torchrun" and rank.world_size > 1:
            agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            self._link = StoreConnection(host_it=rank.index == 0 and not agent_hosts)
            with self._or_alone():
                self._join()
                self._heart.start()

    @property
    def together(self) -> bool:
        return self._link is not None and not self._link.lost

    @property
    def leads(self) -> bool:
        return self.rank.index == 0 or not self.together

    def answers_for(self, items: Sequence[T]) -> Sequence[T]:
        """The shards that this rank's summary is about: under torchrun, all of them."""
        return items if self._link else items[self.rank.index :: self.rank.world_size]

    def share(self, make: Callable[[], T]) -> T:
        """The leader calls `make`, and everyone gets its result or its error."""
        self._step += 1
        key = f"{self._step}/shared"
        if not self.leads:
            with self._or_alone():
                message = self._receive(key, sender=0)
                if message is None:
                    raise ConnectionLost(f"rank 0 was silent for {patience():g} s")
                if "error" in message:
                    raise ReportedByOtherRank(*message["error"])
                return message["value"]
        try:
            value = make()
        except WdsprocError as error:
            self._send(key, {"error": [str(error), error.exit_code]})
            raise
        self._send(key, {"value": value})
        return value

    def gather(self, value: T) -> list[T]:
        """For the leader, the values of all ranks that are still alive."""
        self._step += 1
        values = [value]
        if not self.leads:
            self._send(f"{self._step}/from/{self.rank.index}", {"value": value, "tally": self.tally})
        elif self.together:
            with self._or_alone():
                for sender in range(1, self.rank.world_size):
                    if message := self._receive(f"{self._step}/from/{sender}", sender):
                        values.append(message["value"])
                        self._note_tally(sender, message["tally"])
        return values

    def claim(self, number: int) -> bool:
        """Take the shard at this position in the list. Claims last until the next `gather`."""
        self._stop_if_superseded()
        with self._or_alone():
            return self._call("compare_set", self._claim_key(number), "", self._name).decode() == self._name
        return number % self.rank.world_size == self.rank.index

    def taken_by(self, number: int) -> int | None:
        """The rank that has claimed the shard, unless that was this very process or one of its workers."""
        with self._or_alone():
            name = (self._peek(self._claim_key(number)) or b"").decode()
            return None if name in ("", self._name) else int(name.split()[0])
        owner = number % self.rank.world_size
        return None if owner == self.rank.index else owner

    def first_to_say(self, message: str) -> bool:
        """So that a fault which every rank meets, such as missing weights, is reported once."""
        with self._or_alone():
            return self._call("add", f"{self._session}/said/{zlib.crc32(ascii(message).encode())}", 1) == 1
        return True

    def others_tallies(self) -> list[list[float]]:
        return list(self._tallies.values())

    def leave(self) -> None:
        """Wait briefly for the others: the first exit with a status other than 0 ends them all."""
        self._leaving = True
        with self._or_alone():
            self._call("add", f"{self._session}/left", 1)
            deadline = time.monotonic() + min(patience(), 5)
            while self._call("add", f"{self._session}/left", 0) < self.rank.world_size:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)

    def close(self) -> None:
        self._closing.set()
        if self._link:
            if self.together and self._heart.is_alive():
                self._heart.join(1)
            self._link.close()

    def _join(self) -> None:
        """Agree on a fresh prefix for keys, as the store keeps those of earlier launches.

        No variable tells launches apart, so each rank posts a random name that rank 0 must answer.
        """
        began = time.monotonic()
        if self.rank.index:
            self._call("set", f"{self._job}/hello/{self.rank.index}", self._name)
            self._call("add", f"{self._job}/hellos", 1)
            while (answer := self._peek(f"{self._job}/welcome/{self._name}")) is None:
                if time.monotonic() - began > 5 * patience():  # imports from a shared disk can be that slow
                    raise ConnectionLost(f"rank 0 did not answer within {5 * patience():g} s")
                time.sleep(0.05)
            self._session = answer.decode()
            self._call("add", f"{self._session}/joined", 1)
            return
        self._session = f"{self._job}/{uuid.uuid4().hex}"
        for rank in range(self.rank.world_size):
            self._call("set", self._beat_key(rank), "")
        self._call("set", f"{self._job}/latest", self._session)
        hellos = None
        while self._call("add", f"{self._session}/joined", 0) < self.rank.world_size - 1:
            hellos = self._welcome(hellos)
            self._pulse()
            if time.monotonic() - began > 2 * patience():  # the others can still join later
                break
            time.sleep(0.05)

    def _welcome(self, answered: int | None) -> int:
        """A static rendezvous restarts only the node that failed, so ranks can arrive at any time.

        They catch up by themselves, as all that the leader has shared is still in the store.
        """
        hellos = self._call("add", f"{self._job}/hellos", 0)
        for rank in range(1, self.rank.world_size) if hellos != answered else ():
            if name := self._peek(f"{self._job}/hello/{rank}"):
                self._call("set", f"{self._job}/welcome/{name.decode()}", self._session)
        return hellos

    def _pulse(self) -> None:
        self._call("set", self._beat_key(self.rank.index), json.dumps([time.time(), self.tally]))

    def _beat(self) -> None:
        """Rank 0 listens to everyone; the others listen to rank 0."""
        watched = [0] if self.rank.index else list(range(1, self.rank.world_size))
        hellos = None
        with self._or_alone():
            while not self._closing.is_set():
                self._pulse()
                keys = [f"{self._job}/latest", *map(self._beat_key, watched)]
                latest, *beats = self._call("multi_get", keys)
                self._superseded = latest.decode() != self._session
                for rank, beat in zip(watched, beats, strict=True):
                    if rank not in self._beats or self._beats[rank][0] != beat:
                        self._beats[rank] = (beat, time.monotonic())
                        self._note_tally(rank, json.loads(beat)[1] if beat else [])
                if self.rank.index == 0 and not (self._leaving or self._superseded):
                    hellos = self._welcome(hellos)
                self._closing.wait(min(_BEAT_SECONDS, patience() / 4))

    def _note_tally(self, rank: int, tally: list[float]) -> None:
        self._tallies[rank] = max(self._tallies.get(rank, []), tally)  # a heartbeat can be out of date

    def _stop_if_superseded(self) -> None:
        """Going on beside a new leader would do every shard twice. A restart joins it."""
        if self._superseded:
            raise WdsprocError("rank 0 was restarted, so this rank must be too (see --max-restarts)")

    def _send(self, key: str, message: dict[str, Any]) -> None:
        if not self.together:
            return
        data = zlib.compress(json.dumps(message).encode(), 1)
        starts = range(0, len(data), _PART_BYTES)
        with self._or_alone():
            for part, start in enumerate(starts):
                self._call("set", f"{self._session}/{key}/{part}", data[start : start + _PART_BYTES])
            self._call("set", f"{self._session}/{key}", str(len(starts)))

    def _receive(self, key: str, sender: int) -> dict[str, Any] | None:
        """None if the sender's heart stops first."""
        key, began = f"{self._session}/{key}", time.monotonic()
        while (parts := self._peek(key)) is None:
            self._stop_if_superseded()
            now = time.monotonic()
            heard = self._beats[sender][1] if sender in self._beats else began
            if now - heard > patience():
                return None
            time.sleep(min(0.5, 0.01 + (now - began) / 20))
        data = b"".join(self._call("get", f"{key}/{part}") for part in range(int(parts)))
        return json.loads(zlib.decompress(data))

    def _beat_key(self, rank: int) -> str:
        return f"{self._session}/beat/{rank}"

    def _claim_key(self, number: int) -> str:
        return f"{self._session}/{self._step}/claim/{number}"

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._link is None:
            raise ConnectionLost
        return self._link.call(method, *arguments)

    def _peek(self, key: str) -> bytes | None:
        return self._call("get", key) if self._call("check", [key]) else None

    @contextlib.contextmanager
    def _or_alone(self) -> Iterator[None]:
        try:
            yield
        except ConnectionLost as cause:
            if self._link:
                self._link.give_up(cause, quietly=self._leaving or self._closing.is_set())


@contextlib.contextmanager
def open_team(rank: Rank) -> Iterator[Team]:
    if rank.index:  # its first call comes with the crowd's. If there are none, rank 0 says so at once
        expect_credentials()
    team = Team(rank)
    try:
        yield team
        team.leave()
    except (ReportedByOtherRank, UsageError) as error:
        speaks = not isinstance(error, ReportedByOtherRank) and team.first_to_say(str(error))
        team.leave()
        if speaks:
            raise
        time.sleep(2)  # for the other rank to say why, before our exit has torchrun end it
        raise ReportedByOtherRank(str(error), error.exit_code) from None
    finally:
        team.close()
