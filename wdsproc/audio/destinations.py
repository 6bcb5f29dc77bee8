"""Where decoded sound goes: into memory, onto disk, or nowhere."""

import tempfile
from collections.abc import Iterable

import numpy as np

from wdsproc.samples.arrays import concatenate_waves
from wdsproc.storage.scratch import get_temporary_folder

Mix = tuple[int, ...] | None
"""The channels to average, counted from 0. None stands for all of them."""
_IN_MEMORY_BYTES = 16 << 20


class Destination:
    """Takes one mono wave for each of its `mixes`, a block at a time."""

    def __init__(self, mixes: Iterable[Mix] = (None,)) -> None:
        self.mixes = list(set(mixes))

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
    """Keeps the mix of all channels."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[np.ndarray] = []

    def rewind(self) -> None:
        self._blocks = []

    def record(self, wave: np.ndarray, mix: Mix) -> None:
        self._blocks.append(wave)

    def wave(self) -> np.ndarray:
        return concatenate_waves(self._blocks)


class DiskRecording(Destination):
    """Keeps a long recording on disk, to be read a piece at a time.

    A FLAC's checksum vouches for its sound only at its end, so no piece may leave before then.
    """

    def __init__(self, mixes: Iterable[Mix]) -> None:
        super().__init__(mixes)
        self.samples = 0
        self._tracks = {
            mix: tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(get_temporary_folder()))  # noqa: SIM115
            for mix in self.mixes
        }

    def rewind(self) -> None:
        self.samples = 0
        for track in self._tracks.values():
            track.seek(0)
            track.truncate(0)

    def record(self, wave: np.ndarray, mix: Mix) -> None:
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
