"""Decoded blocks to one mono clip, with the limits on it and the warnings about its levels."""

from dataclasses import dataclass
from math import inf, log10

import numpy as np

from wdsproc.audio.containers.parts import Doubt
from wdsproc.audio.destinations import Destination, Nowhere
from wdsproc.core import limits
from wdsproc.core.errors import DataError
from wdsproc.samples.events import Clip

_SLACK_SECONDS = 1.0  # headers and decoders differ by a few frames
_FAR_ABOVE_FULL_SCALE = 4.0  # lossy decoders and mastering overshoot by less
_CANCELLED = 0.1  # of the power that as many unrelated channels would leave


@dataclass(frozen=True)
class LengthLimit:
    """How long a recording may be.

    `in_memory` is False for sound that goes to disk, or nowhere. `max_seconds` is `--max-seconds`.
    """

    in_memory: bool = True
    max_seconds: float | None = None

    def check(self, seconds: float, rate: int, stated: bool = False) -> None:
        """Raise DataError if what is decoded so far, or is `stated` by a header, is too long.

        Near `max_seconds` the exact filter decides, after decoding.
        """
        if self.max_seconds is not None and seconds > self.max_seconds + _SLACK_SECONDS:
            length = (
                f"{seconds:.1f} s long, by its headers" if stated else f"longer than {self.max_seconds:g} s"
            )
            raise DataError("above_max_seconds", f"it is {length}")
        most = seconds_in_memory(rate) if self.in_memory else limits.CUT_SECONDS
        slack = _SLACK_SECONDS if stated else 0.0
        if seconds > most + slack:
            length = f"{seconds / 3600:.1f} h long" if stated else "too long"
            advice = (
                ": tokenize it with --cut vad" if self.in_memory and seconds <= limits.CUT_SECONDS else ""
            )
            raise DataError("over_limit", f"it is {length}; the limit is {most / 3600:.1f} h{advice}")


def seconds_in_memory(rate: int) -> float:
    return min(limits.AUDIO_SAMPLES / max(rate, 1), limits.AUDIO_SECONDS)


def check_shape(rate: int, channels: int) -> None:
    if not 0 < rate <= limits.SAMPLE_RATE or channels > limits.CHANNELS:
        bounds = f"the limits are {limits.CHANNELS} and {limits.SAMPLE_RATE}"
        raise DataError("over_limit", f"it has {channels} channels at {rate} Hz; {bounds}")


class Mixer:
    """Takes `[samples, channels]` blocks, checks them, and gives their mono mixes to a destination."""

    def __init__(self, destination: Destination, limit: LengthLimit) -> None:
        self.destination = destination
        self.limit = limit
        self.samples = 0
        self.rate = 0
        self.channels = 0
        self._peak = 0.0
        # For each mix: its power, and the power that it would have if its channels were unrelated.
        self._powers = {mix: np.zeros(2) for mix in destination.mixes}
        destination.rewind()

    def expect(self, seconds: float, rate: int) -> None:
        """Refuse the recording at once if it is too long with what a header says is still to come."""
        self.limit.check(seconds + self.samples / (self.rate or 1), rate, stated=True)

    def add(self, rate: int, block: np.ndarray) -> None:
        """Take the next block. Raises DataError if it is past a limit, or does not fit those before it."""
        if self.rate and rate != self.rate:
            raise DataError("unsupported_audio", f"its rate changes from {self.rate} to {rate} Hz")
        channels = block.shape[1]
        check_shape(rate, channels)
        self.rate = rate
        self.channels = min(self.channels or channels, channels)
        self.samples += len(block)
        self.limit.check(self.samples / rate, rate)
        if block.dtype.kind == "f" and block.size:
            self._check_values(block)
        if channels == 1 and isinstance(self.destination, Nowhere):
            return  # one channel cannot cancel, so there is nothing to learn from its mix
        for mix in self.destination.mixes:
            if mix is None:
                self.destination.record(self._mono(block, self._powers[mix]), mix)
            elif max(mix) < channels:  # a mix of channels that the recording lacks stays empty
                self.destination.record(self._mono(block[:, mix], self._powers[mix]), mix)

    def clip(self) -> Clip:
        """Return the whole recording. It has a wave only if the destination is memory."""
        if not self.samples:
            raise DataError("empty_audio", "it holds no samples")
        return Clip(
            wave=self.destination.wave(), samples=self.samples, rate=self.rate, channels=self.channels
        )

    def _check_values(self, block: np.ndarray) -> None:
        low = float(block.min())
        high = float(block.max())
        if not -limits.AMPLITUDE <= low <= high <= limits.AMPLITUDE:  # NaN fails every comparison
            raise DataError(
                "non_finite_audio", f"it holds NaN, infinity or values above {limits.AMPLITUDE:g}"
            )
        self._peak = max(self._peak, -low, high)

    def doubts(self) -> list[Doubt]:
        """List the warnings about the recording's levels."""
        found = []
        if self._peak > _FAR_ABOVE_FULL_SCALE:
            found.append(("above_full_scale", f"its peak is {self._peak:,.1f}, where full scale is 1"))
        for mixed, unrelated in self._powers.values():
            if mixed < _CANCELLED * unrelated:
                loss = 10 * log10(unrelated / mixed) if mixed else inf
                left = "silent" if loss > 90 else f"{loss:.0f} dB weaker than that of unrelated ones"
                return [*found, ("channels_cancel", f"its channels cancel, so their mono mix is {left}")]
        return found

    @staticmethod
    def _mono(block: np.ndarray, powers: np.ndarray) -> np.ndarray:
        """Average the channels into float32 `[samples]`, and add this block's two powers to `powers`."""
        channels = block.shape[1]
        if channels == 1 and block.dtype == np.float32 and block.flags.carray:
            return block[:, 0]
        scale = 2.0 ** (1 - 8 * block.itemsize) if block.dtype.kind == "i" else 1.0
        wave = block[:, 0].astype(np.float32)
        if channels > 1:
            apart = _energy(wave)
            for channel in range(1, channels):
                other = block[:, channel].astype(np.float32)
                wave += other
                apart += _energy(other)
            powers += (_energy(wave) * scale**2, apart * scale**2)
            wave /= channels
        if scale != 1:
            wave *= scale
        return wave


def _energy(wave: np.ndarray) -> float:
    return float(np.einsum("i,i", wave, wave))  # BLAS would wake its threads
