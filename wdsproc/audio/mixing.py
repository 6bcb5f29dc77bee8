"""Decoded blocks to one mono clip, with the limits on it and the warnings about its levels."""

from dataclasses import dataclass
from math import inf, log10

import numpy as np

from wdsproc.audio.containers.parts import Doubt
from wdsproc.audio.tape import Mix, Tape
from wdsproc.core import limits
from wdsproc.core.errors import DataError
from wdsproc.samples.events import Clip

_SLACK_SECONDS = 1.0  # headers and decoders differ by a few frames
_FAR_ABOVE_FULL_SCALE = 4.0  # lossy decoders and mastering overshoot by less
_CANCELLED = 0.1  # of the power that as many unrelated channels would leave


@dataclass(frozen=True)
class Longest:
    """`in_memory` is False for sound that goes to disk, or nowhere. `wanted` is `--max-seconds`."""

    in_memory: bool = True
    wanted: float | None = None

    def check(self, seconds: float, rate: int, stated: bool = False) -> None:
        """Of what is decoded so far, or `stated` by a header. Near `wanted`, the exact filter decides."""
        if self.wanted is not None and seconds > self.wanted + _SLACK_SECONDS:
            length = f"{seconds:.1f} s long, by its headers" if stated else f"longer than {self.wanted:g} s"
            raise DataError("above_max_seconds", f"it is {length}")
        most = seconds_in_memory(rate) if self.in_memory else limits.CUT_SECONDS
        if seconds > most + stated * _SLACK_SECONDS:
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
    """Takes `[samples, channels]` blocks. It keeps no wave if `keep` is False, or a tape that takes it."""

    def __init__(self, keep: bool | Tape, longest: Longest) -> None:
        self.keep, self.longest = keep, longest
        self.samples = self.rate = self.channels = 0
        self._waves: list[np.ndarray] = []
        self._peak = 0.0
        self._mixes: list[Mix] = keep.mixes if isinstance(keep, Tape) else [None]
        self._powers = {mix: np.zeros(2) for mix in self._mixes}  # of the mix, and were it of unrelated ones
        if isinstance(keep, Tape):
            keep.rewind()

    def expect(self, seconds: float, rate: int) -> None:
        """Refuse at once what a header says is still to come."""
        self.longest.check(seconds + self.samples / (self.rate or 1), rate, stated=True)

    def add(self, rate: int, block: np.ndarray) -> None:
        if self.rate and rate != self.rate:
            raise DataError("unsupported_audio", f"its rate changes from {self.rate} to {rate} Hz")
        check_shape(rate, channels := block.shape[1])
        self.rate, self.channels = rate, min(self.channels or channels, channels)
        self.samples += len(block)
        self.longest.check(self.samples / rate, rate)
        if block.dtype.kind == "f" and block.size:
            low, high = float(block.min()), float(block.max())
            if not -limits.AMPLITUDE <= low <= high <= limits.AMPLITUDE:  # nor is it with NaN
                raise DataError(
                    "non_finite_audio", f"it holds NaN, infinity or values above {limits.AMPLITUDE:g}"
                )
            self._peak = max(self._peak, -low, high)
        for mix in self._mixes if self.keep or channels > 1 else ():
            if mix is None or max(mix) < channels:  # a mix of channels that it lacks stays empty
                wave = self._mono(block if mix is None else block[:, mix], self._powers[mix])
                if isinstance(self.keep, Tape):
                    self.keep.record(wave, mix)
                elif self.keep:
                    self._waves.append(wave)

    def clip(self) -> Clip:
        if not self.samples:
            raise DataError("empty_audio", "it holds no samples")
        waves = self._waves
        wave = None if not waves else waves[0] if len(waves) == 1 else np.concatenate(waves)
        return Clip(wave, self.samples, self.rate, self.channels)

    def doubts(self) -> list[Doubt]:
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
        channels = block.shape[1]
        if channels == 1 and block.dtype == np.float32 and block.flags.carray:
            return block[:, 0]
        scale = 2.0 ** (1 - 8 * block.itemsize) if block.dtype.kind == "i" else 1.0
        wave = block[:, 0].astype(np.float32)
        if channels > 1:
            apart = _energy(wave)
            for channel in range(1, channels):
                wave += (other := block[:, channel].astype(np.float32))
                apart += _energy(other)
            powers += (_energy(wave) * scale**2, apart * scale**2)
            wave /= channels
        if scale != 1:
            wave *= scale
        return wave


def _energy(wave: np.ndarray) -> float:
    return float(np.einsum("i,i", wave, wave))  # BLAS would wake its threads
