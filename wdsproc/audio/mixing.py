"""Mixing decoded blocks into one mono clip, with the limits on the sound and warnings about its levels."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log10

import numpy as np

from wdsproc.audio.containers.parts import AudioWarning
from wdsproc.audio.destinations import Destination, Mix, Nowhere
from wdsproc.core import limits
from wdsproc.core.errors import DataError
from wdsproc.samples.events import Clip

_SLACK_SECONDS = 1.0  # Headers and decoders differ by a few frames.
_FAR_ABOVE_FULL_SCALE = 4.0  # Lossy decoders and mastering overshoot by less than this.
# Channels cancel if their mix has less than this share of the energy that unrelated channels would leave.
_CANCELLED_SHARE = 0.1
_SILENT_LOSS_DB = 90


@dataclass(frozen=True)
class LengthLimit:
    """How long a recording may be.

    Attributes:
        in_memory: The sound is kept in memory. Sound that goes to disk, or nowhere, may be longer.
        max_seconds: The user's `--max-seconds`.
    """

    in_memory: bool = True
    max_seconds: float | None = None

    def check(self, seconds: float, rate: int, stated: bool = False) -> None:
        """Raise DataError if `seconds` is too long. It is the sound decoded so far, or `stated` by a header.

        A recording near `max_seconds` passes here, and `filter_by_length` decides exactly after decoding.
        """
        if self.max_seconds is not None and seconds > self.max_seconds + _SLACK_SECONDS:
            if stated:
                raise DataError("above_max_seconds", f"it is {seconds:.1f} s long, by its headers")
            raise DataError("above_max_seconds", f"it is longer than {self.max_seconds:g} s")

        limit_seconds = max_seconds_in_memory(rate) if self.in_memory else limits.CUT_SECONDS
        slack_seconds = _SLACK_SECONDS if stated else 0.0
        if seconds > limit_seconds + slack_seconds:
            length = f"{seconds / 3600:.1f} h long" if stated else "too long"
            detail = f"it is {length}; the limit is {limit_seconds / 3600:.1f} h"
            if self.in_memory and seconds <= limits.CUT_SECONDS:
                detail += ": tokenize it with --cut vad"
            raise DataError("over_limit", detail)


def max_seconds_in_memory(rate: int) -> float:
    return min(limits.AUDIO_SAMPLES / max(rate, 1), limits.AUDIO_SECONDS)


def check_shape(rate: int, channels: int) -> None:
    """Raise DataError if the rate or the number of channels is past its limit."""
    if not 0 < rate <= limits.SAMPLE_RATE or channels > limits.CHANNELS:
        bounds = f"the limits are {limits.CHANNELS} and {limits.SAMPLE_RATE}"
        raise DataError("over_limit", f"it has {channels} channels at {rate} Hz; {bounds}")


class Mixer:
    """Takes a recording's `[samples, channels]` blocks, checks them, and gives their mixes to a destination.

    A mix is the average of some channels, or of all. A new mixer empties its destination, so that a second
    decoder can start afresh.
    """

    def __init__(self, destination: Destination, limit: LengthLimit) -> None:
        self.destination = destination
        self.limit = limit
        self.samples = 0
        self.rate = 0
        self.channels = 0  # This is the fewest that any block has had.
        self._peak = 0.0
        # Each mix has two sums: its energy, and the energy that it would have if its channels were unrelated.
        self._energies: dict[Mix, np.ndarray] = defaultdict(lambda: np.zeros(2))
        destination.rewind()

    def check_stated_length(self, seconds: float, rate: int) -> None:
        """Raise DataError if the recording is too long with the `seconds` that are said to be yet to come."""
        mixed_seconds = self.samples / (self.rate or 1)
        self.limit.check(seconds + mixed_seconds, rate, stated=True)

    def add_all(self, blocks: Iterable[tuple[int, np.ndarray]]) -> None:
        for rate, block in blocks:
            self.add(rate, block)

    def add(self, rate: int, block: np.ndarray) -> None:
        """Take the next block. Raises DataError if it is past a limit, or does not fit the earlier blocks."""
        if self.rate and rate != self.rate:
            raise DataError("unsupported_audio", f"its rate changes from {self.rate} to {rate} Hz")
        channels = block.shape[1]
        check_shape(rate, channels)
        if self.destination.channels_apart:
            self._give_each_channel_a_mix(channels)
        self.rate = rate
        self.channels = min(self.channels or channels, channels)
        self.samples += len(block)
        # Memory holds a wave for each mix, so its limit counts the values of all of them.
        self.limit.check(self.samples / rate, rate * len(self.destination.mixes))
        if block.dtype.kind == "f" and block.size:
            self._check_values(block)
        if channels == 1 and isinstance(self.destination, Nowhere):
            return  # One channel cannot cancel, so there is nothing to learn from its mix.
        for mix in self.destination.mixes:
            if mix is None:
                self.destination.record(_mix_to_mono(block, self._energies[mix]), mix)
            elif max(mix) < channels:  # A mix of channels that the recording lacks stays empty.
                self.destination.record(_mix_to_mono(block[:, mix], self._energies[mix]), mix)

    def make_clip(self) -> Clip:
        """Return the whole recording. The clip has a wave only if its mix is kept in memory."""
        if not self.samples:
            raise DataError("empty_audio", "it holds no samples")
        return Clip(
            wave=self.destination.wave(), samples=self.samples, rate=self.rate, channels=self.channels
        )

    def level_warnings(self) -> list[AudioWarning]:
        """Return a warning if the peak is far too high, and one if the channels of any mix cancel."""
        warnings = []
        if self._peak > _FAR_ABOVE_FULL_SCALE:
            detail = f"its peak is {self._peak:,.1f}, where full scale is 1"
            warnings.append(AudioWarning("above_full_scale", detail))
        for mixed_energy, unrelated_energy in self._energies.values():
            if mixed_energy < _CANCELLED_SHARE * unrelated_energy:
                warnings.append(_cancellation_warning(mixed_energy, unrelated_energy))
                break
        return warnings

    def _give_each_channel_a_mix(self, channels: int) -> None:
        """Have the destination keep each channel alone. Raises DataError if their number has changed."""
        if self.channels and channels != self.channels:
            detail = f"its channels change from {self.channels} to {channels}, so it needs --channels mix"
            raise DataError("unsupported_audio", detail)
        self.destination.mixes = [(channel,) for channel in range(channels)]

    def _check_values(self, block: np.ndarray) -> None:
        """Raise DataError if a float block has absurd values, and otherwise note its peak."""
        low = float(block.min())
        high = float(block.max())
        if not -limits.AMPLITUDE <= low <= high <= limits.AMPLITUDE:  # NaN fails every comparison.
            raise DataError(
                "non_finite_audio", f"it holds NaN, infinity or values above {limits.AMPLITUDE:g}"
            )
        self._peak = max(self._peak, -low, high)


def _cancellation_warning(mixed_energy: float, unrelated_energy: float) -> AudioWarning:
    loss_db = 10 * log10(unrelated_energy / mixed_energy) if mixed_energy else inf
    level = "silent" if loss_db > _SILENT_LOSS_DB else f"{loss_db:.0f} dB weaker than that of unrelated ones"
    return AudioWarning("channels_cancel", f"its channels cancel, so their mono mix is {level}")


def _mix_to_mono(block: np.ndarray, energies: np.ndarray) -> np.ndarray:
    """Average a `[samples, channels]` block into float32 `[samples]`, in which full scale is 1.

    With several channels, this adds to the two `energies`: first the energy of the channels' sum, and then
    the sum of their own energies. The two are about equal if the channels are unrelated.
    """
    channels = block.shape[1]
    if channels == 1 and block.dtype == np.float32 and block.flags.carray:
        return block[:, 0]
    scale = 1.0
    if block.dtype.kind == "i":
        scale = 2.0 ** (1 - 8 * block.itemsize)
    wave = block[:, 0].astype(np.float32)
    if channels > 1:
        unrelated_energy = _energy(wave)
        for channel in range(1, channels):
            channel_wave = block[:, channel].astype(np.float32)
            wave += channel_wave
            unrelated_energy += _energy(channel_wave)
        energies += (_energy(wave) * scale**2, unrelated_energy * scale**2)
        wave /= channels
    if scale != 1:
        wave *= scale
    return wave


def _energy(wave: np.ndarray) -> float:
    return float(np.einsum("i,i", wave, wave))  # `np.dot` would wake the threads of BLAS.
