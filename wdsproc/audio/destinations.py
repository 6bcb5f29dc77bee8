"""Where decoded sound goes: into memory, onto disk, or nowhere."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable
from typing import IO

import numpy as np

from wdsproc.samples.arrays import concatenate_waves
from wdsproc.storage.scratch import get_temporary_folder

Mix = tuple[int, ...] | None
"""The channels to average, counted from 0. None stands for all of them."""
_IN_MEMORY_BYTES = 16 << 20


class Destination:
    """Takes one mono wave for each of its `mixes`, a block at a time.

    With `channels_apart`, the mixer replaces the `mixes` by one for each channel that the recording has.
    """

    def __init__(self, mixes: Iterable[Mix] = (None,), channels_apart: bool = False) -> None:
        self.mixes = list(set(mixes))
        self.channels_apart = channels_apart

    def rewind(self) -> None:
        """Forget all that was recorded, so that another decoder can try."""

    def record(self, wave: np.ndarray, mix: Mix) -> None:
        """Append the float32 `[samples]` to that mix."""

    def wave(self) -> np.ndarray | None:
        """Return the whole mix of all channels, if it is held in memory."""
        return None


class Nowhere(Destination):
    """Keeps nothing, for a recording that is only checked."""


class Memory(Destination):
    """Keeps the mix of all channels, or each channel alone."""

    def __init__(self, channels_apart: bool = False) -> None:
        super().__init__(channels_apart=channels_apart)
        self._blocks: dict[Mix, list[np.ndarray]] = defaultdict(list)

    def rewind(self) -> None:
        self._blocks.clear()

    def record(self, wave: np.ndarray, mix: Mix) -> None:
        self._blocks[mix].append(wave)

    def wave(self) -> np.ndarray | None:
        if self.channels_apart:
            return None
        return concatenate_waves(self._blocks[None])

    def pop_channel(self, channel: int) -> np.ndarray:
        """Return one channel as float32 `[samples]`, and let go of its blocks."""
        return concatenate_waves(self._blocks.pop((channel,)))


class DiskRecording(Destination):
    """Keeps a long recording on disk, to be read a piece at a time.

    A FLAC's checksum vouches for its sound only at its end, so no piece may leave before then.
    """

    def __init__(self, mixes: Iterable[Mix], channels_apart: bool = False) -> None:
        super().__init__(mixes, channels_apart)
        self.samples = 0
        self._tracks: dict[Mix, IO[bytes]] = {}

    def rewind(self) -> None:
        self.samples = 0
        for track in self._tracks.values():
            track.seek(0)
            track.truncate(0)

    def record(self, wave: np.ndarray, mix: Mix) -> None:
        if mix not in self._tracks:
            folder = str(get_temporary_folder())
            self._tracks[mix] = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=folder)  # noqa: SIM115
        self._tracks[mix].write(wave.data)
        self.samples = max(self.samples, self._tracks[mix].tell() // 4)

    def read(self, start: int, stop: int, mix: Mix = None) -> np.ndarray:
        """Return those samples in float32, with silence where they lie before or after the recording."""
        first = max(start, 0)
        track = self._tracks[mix]
        track.seek(4 * first)
        found = np.frombuffer(track.read(4 * (stop - first)), np.float32)
        wave = np.zeros(stop - start, np.float32)
        wave[first - start :][: len(found)] = found
        return wave

    def close(self) -> None:
        for track in self._tracks.values():
            track.close()
