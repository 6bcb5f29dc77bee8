"""`--cut vad`: finding the pauses of a long recording with Silero VAD.

Its publisher's loop takes 32 ms at a time. Only its LSTM needs that order, so its convolutions run on a whole
block of frames at once, with the same result. Loader workers never touch CUDA: on a GPU, they hand
their blocks to the rank's process.
"""

import contextlib
import importlib.util
import io
import math
import os
import threading
import warnings
from hashlib import sha256
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wdsproc.audio.destinations import DiskRecording
from wdsproc.codecs.resample import resample
from wdsproc.core.errors import UsageError, WdsprocError, first_line
from wdsproc.samples.selection import Selection

_RATE, _HOP, _CONTEXT = 16000, 512, 64
_FRAME_SECONDS = _HOP / _RATE
_BLOCK_SECONDS = 32  # whole frames, and whole samples at any rate
_SPEECH, _SILENCE = 0.5, 0.35  # the publisher's thresholds for a start and an end
_MARGIN_SECONDS, _JOINED_SECONDS, _SHORTEST_SECONDS = 0.2, 1.0, 0.5
_PAUSE_FRAMES = 7


class Silero:
    """Called with a recording, it gives the spans in samples of its pieces, of at most `longest` seconds."""

    def __init__(self, longest: float, device: torch.device) -> None:
        package = importlib.util.find_spec("silero_vad")  # importing it would set torch to one thread
        if not package or not package.origin:
            raise UsageError(
                "--cut vad needs the vad extra; in a clone of wdsproc, run: pip install '.[vad]'"
            )
        data = Path(package.origin).with_name("data").joinpath("silero_vad.jit").read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated
            network = torch.jit.load(io.BytesIO(data), "cpu").eval()._model
        self.longest, self.device, self.sha256 = longest, device, sha256(data).hexdigest()
        self._lstm, self._head = torch.nn.LSTM(128, 128), network.decoder.decoder
        self._lstm.load_state_dict({f"{k}_l0": v for k, v in network.decoder.rnn.state_dict().items()})
        self._stft, self._encoder = network.stft.to(device), network.encoder.to(device)
        self._owner, self._connection = os.getpid(), None
        self._listener: Listener | None = None
        if device.type != "cpu":
            self.serve()

    def __call__(self, tape: DiskRecording, rate: int) -> list[tuple[int, int]]:
        return speech_spans(self.probabilities(tape, rate), tape.samples, rate, self.longest)

    @torch.inference_mode()
    def probabilities(self, tape: DiskRecording, rate: int) -> np.ndarray:
        """Of speech, for each frame."""
        parts, state = [], None
        for start in range(0, tape.samples, _BLOCK_SECONDS * rate):
            stop = min(start + _BLOCK_SECONDS * rate, tape.samples)
            block = (
                tape.read(start - rate, stop + rate),
                rate,
                math.ceil((stop - start) * _RATE / rate / _HOP),
            )
            hidden, state = self._lstm(torch.from_numpy(self._features_anywhere(*block))[:, None], state)
            parts.append(self._head(hidden[:, 0, :, None]).ravel().numpy())
        return np.concatenate(parts)

    def serve(self) -> None:
        """Have this process compute the features for its forks. The socket is in a private folder."""
        listener = self._listener = Listener(family="AF_UNIX", backlog=128)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=self._answer, args=(listener.accept(),), daemon=True).start()

        threading.Thread(target=accept, name="wdsproc-vad", daemon=True).start()

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _answer(self, connection: Connection) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            while True:
                block = connection.recv()
                try:
                    answer: Any = self._features(*block)
                except RuntimeError as error:
                    answer = first_line(error)
                connection.send(answer)

    def _features_anywhere(self, *block: Any) -> np.ndarray:
        if not self._listener or os.getpid() == self._owner:
            return self._features(*block)
        connection: Any = self._connection or Client(self._listener.address)
        self._connection = connection
        connection.send(block)
        if isinstance(answer := connection.recv(), str):
            raise WdsprocError(f"finding pauses on {self.device} failed: {answer}")
        return answer

    @torch.inference_mode()
    def _features(self, wave: np.ndarray, rate: int, frames: int) -> np.ndarray:
        """`[frames, 128]` of a block that has a second more at each end."""
        sound = resample(torch.from_numpy(wave).to(self.device), rate, _RATE)
        chunks = sound[_RATE - _CONTEXT : _RATE + frames * _HOP].unfold(0, _CONTEXT + _HOP, _HOP)
        with torch.jit.optimized_execution(False):
            return self._encoder(self._stft(chunks))[:, :, 0].cpu().numpy()


def finder_for(selection: Selection, device: str | torch.device = "cpu") -> Silero | None:
    return Silero(selection.max_seconds or 0, torch.device(device)) if selection.cut else None


def speech_spans(probabilities: np.ndarray, samples: int, rate: int, longest: float) -> list[tuple[int, int]]:
    """A pause of over a second always cuts. Shorter ones do where a piece would be too long."""
    stretches: list[list[float]] = []
    speaking = False
    for frame, probability in enumerate(probabilities.tolist()):
        if speaking := probability >= (_SILENCE if speaking else _SPEECH):
            if not stretches or frame * _FRAME_SECONDS - stretches[-1][1] > _JOINED_SECONDS:
                stretches.append([frame * _FRAME_SECONDS, 0])
            stretches[-1][1] = (frame + 1) * _FRAME_SECONDS
    smooth = np.convolve(probabilities, np.full(_PAUSE_FRAMES, 1 / _PAUSE_FRAMES), "same")
    spans, most, step = [], max(int(longest * rate), 1), _FRAME_SECONDS * rate
    least = min(int(_SHORTEST_SECONDS * rate), most // 2)
    for first, last in stretches:
        start = max(round((first - _MARGIN_SECONDS) * rate), 0)
        stop = min(round((last + _MARGIN_SECONDS) * rate), samples)
        while stop - start > most:
            low, high = math.ceil((start + least + 1) / step), int(min(start + most, stop - least) / step)
            cut = int((low + _pause_in(smooth[low:high])) * step) if low < high else start + most
            spans.append((start, cut))
            start = cut
        spans.append((start, stop))
    return spans


def _pause_in(probabilities: np.ndarray) -> int:
    """The lowest point of the last pause, or of all if there is none."""
    quiet = np.flatnonzero(probabilities < _SILENCE)
    last = np.split(quiet, np.flatnonzero(np.diff(quiet) > 1) + 1)[-1]
    return int(last[probabilities[last].argmin()] if len(last) else probabilities.argmin())
