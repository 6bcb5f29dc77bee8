"""Running Silero VAD over a long recording, so that `--cut vad` can cut it at its pauses.

The publisher's loop takes one frame of 32 ms at a time. Only the model's LSTM needs that order, so here its
convolutions run on a whole block of frames at once, with the same result. Loader workers never touch CUDA:
on a GPU, they hand their blocks to the rank's process, which computes the convolutions for them.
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
from typing import NamedTuple

import numpy as np
import torch

from wdsproc.audio.destinations import DiskRecording, Mix
from wdsproc.codecs.resample import resample
from wdsproc.core.errors import UsageError, WdsprocError, first_line
from wdsproc.samples.selection import Selection
from wdsproc.tokenizing.speech_spans import FRAME_SAMPLES, VAD_RATE, find_speech_spans

_CONTEXT_SAMPLES = 64  # The model sees this many samples before each frame.
_FEATURE_WIDTH = 128
_BLOCK_SECONDS = 32  # This is a whole number of frames, and of samples at any rate.


class _Block(NamedTuple):
    """Sound for a number of `frames`. `wave` is `[samples]` at `rate`, with a second more at each end."""

    wave: np.ndarray
    rate: int
    frames: int


class Silero:
    """Finds the pieces of speech in a recording, each of which lasts at most `max_seconds`.

    Attributes:
        sha256: The hash of the model's weights, which goes into the folder's recipe.
    """

    def __init__(self, max_seconds: float, device: torch.device) -> None:
        weights = _read_weights()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated.
            network = torch.jit.load(io.BytesIO(weights), "cpu").eval()._model
        self.max_seconds = max_seconds
        self.device = device
        self.sha256 = sha256(weights).hexdigest()
        # The publisher's LSTM cell takes one frame a call. torch's LSTM with its weights takes a whole block.
        self._lstm = torch.nn.LSTM(_FEATURE_WIDTH, _FEATURE_WIDTH)
        cell_weights = network.decoder.rnn.state_dict()
        self._lstm.load_state_dict({f"{name}_l0": tensor for name, tensor in cell_weights.items()})
        self._head = network.decoder.decoder
        self._stft = network.stft.to(device)
        self._encoder = network.encoder.to(device)
        self._rank_pid = os.getpid()
        self._listener: Listener | None = None  # in the rank's process
        self._connection: Connection | None = None  # in a worker
        if device.type != "cpu":
            self.serve()

    def __call__(self, recording: DiskRecording, rate: int) -> list[tuple[int, int]]:
        """Return the start and stop of each piece, in samples.

        If the recording keeps its channels apart, a frame is speech as soon as it is speech in one of them.
        """
        by_mix = [self.compute_probabilities(recording, rate, mix) for mix in recording.mixes]
        probabilities = np.max(by_mix, axis=0)  # [frames]
        return find_speech_spans(probabilities, recording.samples, rate, self.max_seconds)

    @torch.inference_mode()
    def compute_probabilities(self, recording: DiskRecording, rate: int, mix: Mix = None) -> np.ndarray:
        """Return the probability of speech in each frame of one mix, as `[frames]`."""
        block_samples = _BLOCK_SECONDS * rate
        probabilities = []
        lstm_state = None
        for start in range(0, recording.samples, block_samples):
            stop = min(start + block_samples, recording.samples)
            block = _Block(
                wave=recording.read(start - rate, stop + rate, mix),
                rate=rate,
                frames=math.ceil((stop - start) * VAD_RATE / rate / FRAME_SAMPLES),
            )
            features = torch.from_numpy(self._get_features(block))[:, None]  # [frames, 1, 128]
            hidden, lstm_state = self._lstm(features, lstm_state)
            head_input = hidden[:, 0, :, None]  # [frames, 128, 1]
            probabilities.append(self._head(head_input).ravel().numpy())
        return np.concatenate(probabilities)

    def serve(self) -> None:
        """Have this process compute the features for its forks. The socket is in a private folder."""
        listener = Listener(family="AF_UNIX", backlog=128)
        self._listener = listener

        def accept_workers() -> None:
            with contextlib.suppress(OSError):  # `close` has closed the listener.
                while True:
                    threading.Thread(
                        target=self._serve_worker, args=(listener.accept(),), daemon=True
                    ).start()

        threading.Thread(target=accept_workers, name="wdsproc-vad", daemon=True).start()

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _serve_worker(self, connection: Connection) -> None:
        """Answer each block of one worker with its features, or with the text of the error."""
        with connection, contextlib.suppress(EOFError, OSError):
            while True:
                block = connection.recv()
                answer: np.ndarray | str
                try:
                    answer = self._compute_features(block)
                except RuntimeError as error:
                    answer = first_line(error)
                connection.send(answer)

    def _get_features(self, block: _Block) -> np.ndarray:
        """Compute a block's features in this process, or have the rank's process do so if it serves."""
        if not self._listener or os.getpid() == self._rank_pid:
            return self._compute_features(block)
        if self._connection is None:
            self._connection = Client(self._listener.address)
        self._connection.send(block)
        answer = self._connection.recv()
        if isinstance(answer, str):
            raise WdsprocError(f"finding pauses on {self.device} failed: {answer}")
        return answer

    @torch.inference_mode()
    def _compute_features(self, block: _Block) -> np.ndarray:
        """Run the model's convolutions on all frames of a block at once, and return `[frames, 128]`."""
        sound = resample(torch.from_numpy(block.wave).to(self.device), block.rate, VAD_RATE)
        first_sample = VAD_RATE  # The block's first frame begins after the extra second.
        sound = sound[first_sample - _CONTEXT_SAMPLES : first_sample + block.frames * FRAME_SAMPLES]
        chunks = sound.unfold(0, _CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)  # [frames, 576]
        with torch.jit.optimized_execution(False):
            features = self._encoder(self._stft(chunks))  # [frames, 128, 1]
            return features[:, :, 0].cpu().numpy()


def load_speech_finder(selection: Selection, device: str | torch.device = "cpu") -> Silero | None:
    """Load the model if the selection cuts recordings, and otherwise return None."""
    if not selection.cut:
        return None
    return Silero(selection.max_seconds or 0, torch.device(device))


def _read_weights() -> bytes:
    """Read the model's file from its package, which is not imported: that would set torch to one thread."""
    package = importlib.util.find_spec("silero_vad")
    if not package or not package.origin:
        raise UsageError("--cut vad needs the vad extra; in a clone of wdsproc, run: pip install '.[vad]'")
    return Path(package.origin).with_name("data").joinpath("silero_vad.jit").read_bytes()
