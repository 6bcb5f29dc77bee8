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

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.core.ranks import Rank
from wdsproc.jobs.link import Link, LinkLost, patience

T = TypeVar("T")
_PART_BYTES = 4 << 20  # the store refuses values above 8 MiB
_BEAT_SECONDS = 1.0


class Reported(WdsprocError):
    """The leader has failed and said why. The others only leave with the same status."""

    reported = True

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Team:
    """Every rank must call `share` and `gather` in the same order. Values travel as JSON."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.tally: list[float] = []  # this rank's progress, which its heartbeat carries
        self._link: Link | None = None
        self._session = ""
        self._step = 0
        self._beats: dict[int, tuple[bytes, float]] = {}  # by rank: its last heartbeat, and when it changed
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        if rank.launcher == "torchrun" and rank.world_size > 1:
            agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            self._link = Link(host_it=rank.index == 0 and not agent_hosts)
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
                    raise LinkLost
                if "error" in message:
                    raise Reported(*message["error"])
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
            self._send(f"{self._step}/from/{self.rank.index}", {"value": value})
        elif self.together:
            with self._or_alone():
                for sender in range(1, self.rank.world_size):
                    if message := self._receive(f"{self._step}/from/{sender}", sender):
                        values.append(message["value"])
        return values

    def claim(self, number: int) -> bool:
        """Take the shard at this position in the list. Claims last until the next `gather`."""
        with self._or_alone():
            return (
                int(self._call("compare_set", self._claim_key(number), "", str(self.rank.index)))
                == self.rank.index
            )
        return number % self.rank.world_size == self.rank.index

    def holder(self, number: int) -> int | None:
        with self._or_alone():
            found = self._peek(self._claim_key(number))
            return None if found is None else int(found)
        return number % self.rank.world_size

    def others_tallies(self) -> list[list[float]]:
        beats = list(self._beats.items())
        return [json.loads(beat)[1] for rank, (beat, _) in beats if rank != self.rank.index and beat]

    def leave(self) -> None:
        """Wait briefly for the others: the first exit with a status other than 0 ends them all."""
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

        No variable tells launches apart, so each rank posts a random number that rank 0 must answer.
        """
        mine, others = uuid.uuid4().hex, range(1, self.rank.world_size)
        deadline = time.monotonic() + 5 * patience()  # imports from a shared disk can be that slow
        if self.rank.index:
            self._call("set", f"wdsproc/hello/{self.rank.index}", mine)
            while (answer := self._peek(f"wdsproc/welcome/{mine}")) is None:
                if time.monotonic() > deadline:
                    raise LinkLost
                time.sleep(0.05)
            self._session = answer.decode()
            self._call("set", self._beat_key(self.rank.index), "")
            return
        self._session = f"wdsproc/{mine}"
        absent = list(others)
        while absent := [rank for rank in absent if self._peek(self._beat_key(rank)) is None]:
            if time.monotonic() > deadline:
                break
            for rank in absent:
                if hello := self._peek(f"wdsproc/hello/{rank}"):
                    self._call("set", f"wdsproc/welcome/{hello.decode()}", self._session)
            time.sleep(0.05)
        for rank in [0, *absent]:
            self._call("set", self._beat_key(rank), "")

    def _beat(self) -> None:
        """Rank 0 listens to everyone; the others listen to rank 0."""
        watched = [0] if self.rank.index else list(range(1, self.rank.world_size))
        with contextlib.suppress(LinkLost):
            while self.rank.index and self._peek(self._beat_key(0)) is None:
                self._call("set", self._beat_key(self.rank.index), json.dumps([time.time(), []]))
                if self._closing.wait(0.1):
                    return
            while not self._closing.is_set():
                self._call("set", self._beat_key(self.rank.index), json.dumps([time.time(), self.tally]))
                beats = self._call("multi_get", [self._beat_key(rank) for rank in watched])
                for rank, beat in zip(watched, beats, strict=True):
                    if rank not in self._beats or self._beats[rank][0] != beat:
                        self._beats[rank] = (beat, time.monotonic())
                self._closing.wait(_BEAT_SECONDS)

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
            now = time.monotonic()
            heard = self._beats[sender][1] if sender in self._beats else began + 5 * patience()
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
            raise LinkLost
        return self._link.call(method, *arguments)

    def _peek(self, key: str) -> bytes | None:
        return self._call("get", key) if self._call("check", [key]) else None

    @contextlib.contextmanager
    def _or_alone(self) -> Iterator[None]:
        try:
            yield
        except LinkLost:
            if self._link:
                self._link.lost = True


@contextlib.contextmanager
def open_team(rank: Rank) -> Iterator[Team]:
    team = Team(rank)
    try:
        yield team
        team.leave()
    except Reported:
        team.leave()
        time.sleep(1)  # for the leader to say why, before our exit has torchrun end it
        raise
    except UsageError:
        team.leave()
        raise
    finally:
        team.close()
