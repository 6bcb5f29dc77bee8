"""Progress on standard error: a bar on a terminal, and a plain line now and then in a log."""

import sys
import threading
import time

from tqdm import tqdm

from wdsproc.core.text import printable
from wdsproc.runtime.messages import Tally
from wdsproc.runtime.team import Team

_LINE_SECONDS = 15
_BAR_SECONDS = 0.25


class Progress:
    """Counts this rank's work towards a `total` of shards, and shows it from a thread of its own.

    Only the leader shows progress. Under torchrun it adds the tallies that the others' heartbeats carry.
    """

    def __init__(self, team: Team, shards: int, enabled: bool) -> None:
        self.team = team
        self.total = shards
        self._enabled = enabled
        self._tally = Tally()
        self._began = time.monotonic()
        self._bar = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._show_until_closed, daemon=True)
        if enabled and shards and team.is_leader:
            if sys.stderr.isatty():
                tqdm.monitor_interval = 0
                self._bar = tqdm(
                    total=shards, bar_format="{percentage:3.0f}%|{bar}| {desc}", dynamic_ncols=True
                )
            self._thread.start()

    def advance(self, shards: float = 0, seconds: float = 0.0, open_share: float | None = None) -> None:
        """Add finished shards and seconds of audio to this rank's tally.

        `open_share` is how much of the shards that are being written is done, counted in shards. It replaces
        the earlier figure.
        """
        if open_share is None:
            open_share = self._tally.open_share
        self._tally = Tally(
            shards=self._tally.shards + shards, seconds=self._tally.seconds + seconds, open_share=open_share
        )
        self.team.tally = self._tally

    def say(self, message: str) -> None:
        """Print a line without breaking the bar. If progress is not enabled, print nothing."""
        if self._bar is not None:
            self._bar.write(printable(message), file=sys.stderr)
        elif self._enabled:
            sys.stderr.write(printable(message) + "\n")

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show_until_closed(self) -> None:
        """Show the progress at intervals, and a last time after `close`."""
        interval = _LINE_SECONDS if self._bar is None else _BAR_SECONDS
        is_closed = False
        while not is_closed:
            is_closed = self._stop.wait(interval)
            shards_done, line = self._describe()
            if self._bar is None:
                self.say(line)
            else:
                self._bar.n = shards_done
                self._bar.set_description_str(line)
        if self._bar is not None:
            self._bar.close()

    def _describe(self) -> tuple[float, str]:
        """Return how many shards all ranks have done, open ones in part, and the line that tells the user."""
        tallies = [self._tally, *self.team.get_other_tallies()]
        shards = sum(tally.shards for tally in tallies)
        seconds = sum(tally.seconds for tally in tallies)
        open_share = sum(tally.open_share for tally in tallies)
        shards_done = min(shards + open_share, self.total)
        elapsed = time.monotonic() - self._began
        time_left = "?"
        if shards_done:
            time_left = tqdm.format_interval(elapsed * (self.total - shards_done) / shards_done)
        audio = ""
        if seconds:
            audio = f", {seconds / 3600:.2f} h of audio, {seconds / elapsed:.1f}x real time"
        return shards_done, f"{shards:.0f}/{self.total} shards{audio}, {time_left} left"
