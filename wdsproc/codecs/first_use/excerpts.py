"""The sound on which the two engines are compared."""

from collections.abc import Iterable

import numpy as np

Wave = tuple[np.ndarray, int]
"""A mono float32 clip, `[samples]`, and its sample rate."""

_ENOUGH_SECONDS = 2.0  # With less of the job's own sound, a pass is not remembered.
_WANTED_SECONDS = 4.0
_MAX_EXCERPT_SECONDS = 3.0
_MIN_EXCERPT_SECONDS = 0.1
_MIN_LEVEL = 1e-3  # Sound below -60 dB counts as silence.
_MAX_PEAK = 4.0  # Sound far above full scale makes near-ties of many codes.
# None of these is a whole number of any codec's frames, so each clip ends in a frame that needs padding.
_MADE_UP_SECONDS = (0.7313, 1.0127, 1.3371)


class Excerpts:
    """A few seconds of a job's own sound, gathered from its first clips that are not silent."""

    def __init__(self) -> None:
        self.waves: list[Wave] = []
        self.seconds = 0.0

    @property
    def is_enough(self) -> bool:
        """Tell whether agreement on this much sound is worth remembering."""
        return self.seconds >= _ENOUGH_SECONDS

    def gather(self, waves: Iterable[Wave]) -> None:
        """Copy the loudest stretch of each clip, until there is as much sound as the comparison wants."""
        for samples, rate in waves:
            if self.seconds >= _WANTED_SECONDS:
                return
            if len(samples) < _MIN_EXCERPT_SECONDS * rate:
                continue
            excerpt = _find_loudest(samples, length=int(_MAX_EXCERPT_SECONDS * rate))
            if excerpt.std() >= _MIN_LEVEL and np.abs(excerpt).max() <= _MAX_PEAK:
                self.waves.append((excerpt.copy(), rate))
                self.seconds += len(excerpt) / rate


def _find_loudest(samples: np.ndarray, length: int) -> np.ndarray:
    """Return the loudest of the stretches of `length` samples, or the whole clip if it is shorter."""
    last_start = max(0, len(samples) - length)
    starts = [*range(0, last_start, length), last_start]
    stretches = [samples[start : start + length] for start in starts]
    return max(stretches, key=lambda stretch: float(stretch.std()))


def make_up_sound(rate: int) -> list[Wave]:
    """Return three clips of a gliding buzz in noise, which are the same on every call.

    They expose a wrong engine even if the job begins with silence, a steady tone or one tiny clip.
    """
    generator = np.random.default_rng(0)
    waves = []
    for seconds in _MADE_UP_SECONDS:
        time = np.arange(int(seconds * rate)) / rate
        pitch_hz = 160 + 70 * np.sin(2 * np.pi * time / seconds)
        phase = 2 * np.pi * np.cumsum(pitch_hz) / rate
        samples = 0.01 * generator.standard_normal(len(time))
        for harmonic in range(1, 16):
            swell = np.sin(2 * np.pi * generator.uniform(1, 5) * time + harmonic) ** 2
            samples += 0.15 / harmonic * swell * np.sin(harmonic * phase)
        waves.append((samples.astype(np.float32), rate))
    return waves
