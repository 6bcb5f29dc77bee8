"""A long recording's sound, decoded once and kept on disk, to be read a piece at a time.

A FLAC's checksum vouches for its sound only at its end, so no piece may leave before then.
"""

import tempfile
from collections.abc import Iterable

import numpy as np

from wdsproc.storage.scratch import temporary_home

Mix = tuple[int, ...] | None
"""The channels to average, from 0. None is all."""
_IN_MEMORY_BYTES = 16 << 20


class Tape:
    def __init__(self, mixes: Iterable[Mix]) -> None:
        self.samples = 0
        self.mixes = list(set(mixes))
        self._tracks = {
            mix: tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(temporary_home()))  # noqa: SIM115
            for mix in self.mixes
        }

    def rewind(self) -> None:
        """For another decoder to try."""
        self.samples = 0
        for track in self._tracks.values():
            track.truncate(track.seek(0))

    def record(self, wave: np.ndarray, mix: Mix) -> None:
        self._tracks[mix].write(wave.data)
        self.samples = max(self.samples, self._tracks[mix].tell() // 4)

    def read(self, start: int, stop: int, mix: Mix = None) -> np.ndarray:
        """float32, with silence before and after the recording."""
        wave, first, track = np.zeros(stop - start, np.float32), max(start, 0), self._tracks[mix]
        track.seek(4 * first)
        found = np.frombuffer(track.read(4 * (stop - first)), np.float32)
        wave[first - start :][: len(found)] = found
        return wave

    def close(self) -> None:
        for track in self._tracks.values():
            track.close()
