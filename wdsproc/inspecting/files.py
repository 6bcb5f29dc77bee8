"""What `listen` and `report` share about the files that they write."""

import io
import os

import numpy as np
import soundfile

from wdsproc.core.errors import UsageError
from wdsproc.storage.sources import redact


def require_local_file(path: str | os.PathLike[str]) -> None:
    """Raise UsageError if `path` is an address or a folder. Call this before the work, to fail early."""
    if "://" in os.fspath(path) or os.path.isdir(path):
        raise UsageError(f"{redact(os.fspath(path))}: -o must name a local file")


def encode_wav(wave: np.ndarray, rate: int) -> bytes:
    """Return float `[samples]` as a 16-bit WAV file, clipped to full scale."""
    buffer = io.BytesIO()
    soundfile.write(buffer, wave.clip(-1, 1), rate, "PCM_16", format="WAV")
    return buffer.getvalue()
