"""The first-use check of one codec: when it runs, and what its outcome does to the job."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from wdsproc.codecs import devices
from wdsproc.codecs.first_use.excerpts import Excerpts, Wave, make_up_sound
from wdsproc.codecs.first_use.judging import describe_mismatch
from wdsproc.codecs.first_use.memory import CheckMemory, Mismatch, Outcome
from wdsproc.codecs.first_use.publisher import NoComparison, encode_as_publisher
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.registry import find_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.notices import notice
from wdsproc.core.version import VERSION

_SWITCH = "WDSPROC_CHECK_WEIGHTS"

EncodeInFp32 = Callable[[Sequence[Wave]], list[np.ndarray]]
"""A function that gives the fast engine's array for each wave."""


def is_switched_on() -> bool:
    """Tell whether the user has left the check on."""
    value = os.environ.get(_SWITCH) or "yes"
    if value not in ("yes", "no"):
        raise UsageError(f"{_SWITCH}={value!r} must be yes or no")
    return value == "yes"


class FirstUseCheck:
    """Compares a fast codec with the publisher's model, unless this machine has seen the two agree.

    The first comparison comes before the codec's first tokens, whatever sound is at hand by then. If that
    was too little of the job's own, a second one follows as soon as there is enough.
    """

    def __init__(self, settings: CodecSettings, info: StreamInfo, kernels: Kernels) -> None:
        self._settings = settings
        self._info = info
        self._kernels_name = kernels.name
        self._memory = CheckMemory(
            settings.name,
            info,
            {
                "precision": settings.precision,
                "kernels": [kernels.name, *kernels.designs],
                "device": devices.describe_device(kernels.device).partition(" ")[2],  # Its index is left out.
                "wdsproc": VERSION,
                "torch": torch.__version__,
            },
        )
        self._excerpts = Excerpts()
        self._outcome: Outcome | None = None
        self._lock = threading.Lock()

    def require_agreement(self, waves: Iterable[Wave], encode: EncodeInFp32) -> None:
        """Raise UsageError if the engines differ. Every lane waits here while a comparison runs."""
        if not self._is_settled():
            with self._lock:
                if not self._is_settled():
                    self._advance(waves, encode)
        if self._outcome and self._outcome.kind == "mismatch":
            raise UsageError(self._outcome.message)

    def _is_settled(self) -> bool:
        return self._outcome is not None and self._outcome.kind != "agreed"

    def _is_due(self) -> bool:
        return self._outcome is None or (self._outcome.kind == "agreed" and self._excerpts.is_enough)

    def _advance(self, waves: Iterable[Wave], encode: EncodeInFp32) -> None:
        """Take in more of the job's sound, and compare the engines if that is due and nobody else has."""
        if self._outcome is None:
            self._outcome = self._memory.recall()
        if not self._is_settled():
            self._excerpts.gather(waves)
        if not self._is_due():
            return
        with self._memory.take_turn():
            self._outcome = self._memory.recall() or self._outcome
            if self._is_due():
                self._outcome = self._compare(encode)
                self._memory.store(self._outcome)
                if self._outcome.kind == "unchecked":
                    notice(self._outcome.message)

    def _compare(self, encode: EncodeInFp32) -> Outcome:
        """Encode the excerpts with both engines, and judge the results."""
        waves = self._excerpts.waves + make_up_sound(self._info.sample_rate)
        try:
            theirs = encode_as_publisher(self._settings, self._info, waves)
            ours = _encode_if_it_fits(encode, waves)
        except NoComparison as error:
            earlier = self._memory.recall_mismatch()
            if earlier:
                return Outcome("mismatch", earlier.message)
            return Outcome(
                "unchecked",
                f"the tokens of {self._settings.name} are unchecked, because {error}, and the next job will "
                "check these weights. `wdsproc verify OUT` then checks a finished folder",
            )

        mismatch = describe_mismatch(ours, theirs, frame_axis=self._info.axes.index("frames"))
        if mismatch:
            weights = self._settings.weights or find_codec(self._settings.name).weights
            message = (
                f"the fast engine does not give the publisher's tokens for {self._settings.name} with the "
                f"weights {weights}: {mismatch}. Use --engine reference, and please report this"
            )
            self._memory.store_mismatch(
                Mismatch(kernels=self._kernels_name, version=VERSION, message=message)
            )
            return Outcome("mismatch", message)
        if self._excerpts.is_enough:
            return Outcome("passed")
        return Outcome("agreed")


def _encode_if_it_fits(encode: EncodeInFp32, waves: Sequence[Wave]) -> list[np.ndarray]:
    """Call `encode`, which may have to load an fp32 copy of the codec beside the job's own."""
    try:
        return encode(waves)
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        cause = first_line(error)
    raise NoComparison(f"the device has no memory for the comparison ({cause}). Free some")
