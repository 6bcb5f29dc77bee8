"""Deciding where `--cut vad` cuts a recording, from the probability of speech in each of its frames."""

import math
from dataclasses import dataclass

import numpy as np

VAD_RATE = 16000
FRAME_SAMPLES = 512
_FRAME_SECONDS = FRAME_SAMPLES / VAD_RATE
# These are the publisher's thresholds for the start and the end of speech.
_START_PROBABILITY = 0.5
_END_PROBABILITY = 0.35
_MARGIN_SECONDS = 0.2  # A piece keeps this much sound before and after its speech.
_MAX_PAUSE_SECONDS = 1.0
_MIN_PIECE_SECONDS = 0.5
_SMOOTHING_FRAMES = 7


@dataclass
class _Stretch:
    """Speech without a long pause in it, from `start` to `end` seconds."""

    start: float
    end: float


def find_speech_spans(
    probabilities: np.ndarray, samples: int, rate: int, max_seconds: float
) -> list[tuple[int, int]]:
    """Return the start and stop of each piece, in samples of a recording of `samples` at `rate`.

    `probabilities` is `[frames]`. A pause of over a second always cuts. A shorter pause cuts only where a
    piece would otherwise last longer than `max_seconds`.
    """
    stretches = _find_stretches(probabilities)
    kernel = np.full(_SMOOTHING_FRAMES, 1 / _SMOOTHING_FRAMES)
    smoothed = np.convolve(probabilities, kernel, "same")
    max_samples = max(int(max_seconds * rate), 1)
    min_samples = min(int(_MIN_PIECE_SECONDS * rate), max_samples // 2)
    samples_per_frame = _FRAME_SECONDS * rate
    spans = []
    for stretch in stretches:
        start = max(round((stretch.start - _MARGIN_SECONDS) * rate), 0)
        stop = min(round((stretch.end + _MARGIN_SECONDS) * rate), samples)
        while stop - start > max_samples:
            # A cut in these frames leaves this piece within both limits, and the rest not too short.
            first_frame = math.ceil((start + min_samples + 1) / samples_per_frame)
            stop_frame = int(min(start + max_samples, stop - min_samples) / samples_per_frame)
            if first_frame < stop_frame:
                cut_frame = first_frame + _find_last_pause(smoothed[first_frame:stop_frame])
                cut = int(cut_frame * samples_per_frame)
            else:
                cut = start + max_samples
            spans.append((start, cut))
            start = cut
        spans.append((start, stop))
    return spans


def _find_stretches(probabilities: np.ndarray) -> list[_Stretch]:
    """Find the speech in `[frames]` probabilities, and join it across short pauses."""
    stretches: list[_Stretch] = []
    is_speech = False
    for frame, probability in enumerate(probabilities.tolist()):
        threshold = _END_PROBABILITY if is_speech else _START_PROBABILITY
        is_speech = probability >= threshold
        if not is_speech:
            continue
        start = frame * _FRAME_SECONDS
        end = (frame + 1) * _FRAME_SECONDS
        if not stretches or start - stretches[-1].end > _MAX_PAUSE_SECONDS:
            stretches.append(_Stretch(start, end))
        else:
            stretches[-1].end = end
    return stretches


def _find_last_pause(probabilities: np.ndarray) -> int:
    """Return the quietest frame of the last pause in `[frames]`, or of all frames if there is no pause."""
    quiet_frames = np.flatnonzero(probabilities < _END_PROBABILITY)
    if not len(quiet_frames):
        return int(probabilities.argmin())
    pause_starts = np.flatnonzero(np.diff(quiet_frames) > 1) + 1
    last_pause = np.split(quiet_frames, pause_starts)[-1]
    return int(last_pause[probabilities[last_pause].argmin()])
