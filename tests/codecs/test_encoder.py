"""Running out of memory costs time, never a sample or a token."""

import numpy as np
import pytest
import torch
from seeded import sound

from wdsproc import CodecSettings, WdsprocError
from wdsproc.codecs.encoder import Encoder

WAVES = [(sound(n, 16000, n), 16000) for n in (3000, 40000, 500, 7000, 1)]


@pytest.fixture
def encoder(tiny_weights):
    return Encoder([CodecSettings("mimi", tiny_weights("mimi"), device="cpu")])


def fail_when(encoder, condition, error):
    (codec,) = encoder.codecs
    encode = codec.encode

    def limited(clips):
        if condition(clips):
            raise error
        return encode(clips)

    codec.encode = limited


def test_it_takes_fewer_clips_and_then_smaller_tiles(encoder):
    (expected,), kernels = encoder(WAVES), encoder.codecs[0].kernels
    room = kernels.tile_values // 2
    fail_when(
        encoder,
        lambda clips: min(sum(map(len, clips)) * 64, kernels.tile_values) > room,
        torch.OutOfMemoryError(),
    )
    (arrays,) = encoder(WAVES)
    assert kernels.tile_values <= room
    assert all(np.array_equal(a, b) for a, b in zip(arrays, expected, strict=True))


def test_a_clip_that_can_never_fit_is_an_error(encoder):
    fail_when(encoder, lambda clips: any(len(clip) > 50000 for clip in clips), MemoryError())
    with pytest.raises(WdsprocError, match="out of memory on one clip of 2 s"):
        encoder(WAVES)


def test_other_errors_are_not_retried(encoder):
    fail_when(encoder, lambda clips: len(clips) > 1, RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        encoder(WAVES)
