"""The base class of the fast engine's codecs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.protocol import StreamInfo


class FastCodec(ABC):
    """A codec that runs on `Kernels`, and gives the results of all clips in one tensor.

    A subclass sets `info` and `kernels`, and implements `_encode`.

    Attributes:
        recurrent: Whether the model steps through time, so that only many clips at once can fill a GPU.
    """

    info: StreamInfo
    kernels: Kernels
    thread_safe = True
    recurrent = False

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Return an array with the axes `info.axes` for each clip of `[samples]`."""
        return list(self.encode_packed(clips))

    def encode_packed(self, clips: Sequence[Tensor]) -> PackedClips:
        """Return the same arrays as `encode`, end to end along their axis of frames."""
        with torch.inference_mode(), self.kernels.active():
            return self._encode(clips)

    def quantizer_rows(self) -> int:
        """Return how many frames to quantize at once, so that their `[frames, entries]` scores fit a tile."""
        return self.kernels.tile_rows(self.info.codebook_size or 1)

    @abstractmethod
    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Do the work of `encode_packed`, which has turned gradients off and made the kernels active."""
