"""What the codecs that are written over `Kernels` share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.protocol import StreamInfo


class FastCodec(ABC):
    info: StreamInfo
    kernels: Kernels
    thread_safe = True
    recurrent = False
    """Whether it steps through time, so that only many clips at once can fill a GPU."""

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        return list(self.encode_packed(clips))

    def encode_packed(self, clips: Sequence[Tensor]) -> PackedClips:
        with torch.inference_mode(), self.kernels.active():
            return self._encode(clips)

    @abstractmethod
    def _encode(self, clips: Sequence[Tensor]) -> PackedClips: ...
