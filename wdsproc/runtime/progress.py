"""Progress on standard error: a bar on a terminal, and a plain line now and then in a log."""

import sys
import threading
import time

from tqdm import tqdm

from wdsproc.core.text import printable
from wdsproc.runtime.team import Team

_LINE_SECONDS = 15


class Progress:
    """Under torchrun the leader shows the whole job, from what the heartbeats carry."""

    def __init__(self, team: Team, shards: int, enabled: bool) -> None:
        self.team, self.total, self.enabled = team, shards, enabled
        self.shards, self.seconds, self.open_share = 0.0, 0.0, 0.0
        self.began = time.monotonic()
        self._bar = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)
        if enabled and shards and team.leads:
            if sys.stderr.isatty():
                tqdm.monitor_interval = 0
                self._bar = tqdm(
                    total=shards, bar_format="{percentage:3.0f}%|{bar}| {desc}", dynamic_ncols=True
                )
            self._thread.start()

    def advance(self, shards: float = 0, seconds: float = 0.0, open_share: float | None = None) -> None:
        """`open_share` is how much of the shards now being written is done, in shards."""
        self.shards += shards
        self.seconds += seconds
        self.open_share = self.open_share if open_share is None else open_share
        self.team.tally = [self.shards, self.seconds, self.open_share]

    def say(self, message: str) -> None:
        if self._bar is not None:
            self._bar.write(printable(message), file=sys.stderr)
        elif self.enabled:
            sys.stderr.write(printable(message) + "\n")

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        while True:
            last = self._stop.wait(_LINE_SECONDS if self._bar is None else 0.25)
            done, line = self._state()
            if self._bar is None:
                self.say(line)
            else:
                self._bar.n = done
                self._bar.set_description_str(line)
            if last:
                break
        if self._bar is not None:
            self._bar.close()

    def _state(self) -> tuple[float, str]:
        tallies = [[self.shards, self.seconds, self.open_share], *filter(None, self.team.others_tallies())]
        shards, seconds, open_share = map(sum, zip(*tallies, strict=True))
        done, elapsed = min(shards + open_share, self.total), time.monotonic() - self.began
        left = tqdm.format_interval(elapsed * (self.total - done) / done) if done else "?"
        audio = f", {seconds / 3600:.2f} h of audio, {seconds / elapsed:.1f}x real time" if seconds else ""
        return done, f"{shards:.0f}/{self.total} shards{audio}, {left} left"
