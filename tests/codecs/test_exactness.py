"""The fast engine against the publishers' packages, on small shapes of the real models."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.models import DISTINCT, TINY, assert_same, clips_of, engines
from devkit.models import loaded as fresh
from wdsproc import UsageError
from wdsproc.codecs.kernels import attention

WITHOUT_BF16 = ("neucodec", "xcodec2")
every_model = pytest.mark.parametrize("name", TINY)
distinct_models = pytest.mark.parametrize("name", DISTINCT)


def border_lengths(info):
    hop, least = round(info.sample_rate / info.frame_rate), info.min_samples
    around = [least - 1 + n * hop + step for n in (1, 2, 6, 7) for step in (-1, 0, 1)]
    return [least, least + 1, least + 6, *around, 31 * hop + 77]


@every_model
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_equals_the_reference_on_and_around_frame_borders(name, kernels, tiny_weights, monkeypatch):
    _, reference = engines(name, tiny_weights(name))
    monkeypatch.setenv("WDSPROC_KERNELS", kernels)
    fast = fresh(name, tiny_weights(name))
    if fast.kernels.name != kernels:
        pytest.skip("the native kernels were not built for this CPU")
    clips = clips_of(border_lengths(fast.info), fast.info.sample_rate)
    assert fast.info == reference.info
    assert_same(fast.encode(clips), reference.encode(clips))


@distinct_models
@pytest.mark.parametrize("tile_rows", [37, 1 << 20])
def test_the_ways_of_a_gpu_equal_the_reference_on_the_cpu(name, tile_rows, tiny_weights, monkeypatch):
    """Fake CUDA tensors hold no values, so the gathered layouts and masked attention are checked here."""
    _, reference = engines(name, tiny_weights(name))
    monkeypatch.setenv("WDSPROC_KERNELS", "torch")
    monkeypatch.setattr(attention, "_GPU_QUERIES", 24)
    fast = fresh(name, tiny_weights(name))
    fast.kernels.on_gpu, fast.kernels.tile_rows = True, lambda _: tile_rows
    clips = clips_of(border_lengths(fast.info)[::2], fast.info.sample_rate)
    assert_same(fast.encode(clips), reference.encode(clips))


@pytest.mark.parametrize("name", [name for name in TINY if "hubert" not in name])
def test_last_frames_by_themselves_on_weights_that_use_many_codes(name, tiny_weights):
    fast, reference = engines(name, tiny_weights(name))
    hop = round(fast.info.sample_rate / fast.info.frame_rate)
    lengths = np.random.default_rng(0).integers(fast.info.min_samples, 5 * hop, 30).tolist()
    clips = clips_of([fast.info.min_samples, *lengths], fast.info.sample_rate)
    ours, theirs = ([codes[:, -1] for codes in codec.encode(clips)] for codec in (fast, reference))
    assert torch.equal(torch.stack(ours), torch.stack(theirs))
    assert len(torch.stack(ours).unique()) > 15


@every_model
def test_a_loud_clip_changes_no_code_of_its_neighbours(name, tiny_weights):
    """Winograd's form mixes neighbouring rows, and what it takes out again leaves its rounding behind."""
    fast, _ = engines(name, tiny_weights(name))
    hop = round(fast.info.sample_rate / fast.info.frame_rate)
    quiet = clips_of([400 + n * hop for n in range(8)], fast.info.sample_rate)
    mixed = [clip for each in quiet for clip in (each, 1e8 * quiet[2])]
    assert_same(fast.encode(mixed)[::2], fast.encode(quiet))


@every_model
def test_the_comparison_catches_a_zero_padded_batch(name, tiny_weights):
    fast, reference = engines(name, tiny_weights(name))
    clips = clips_of([4000 + 701 * n for n in range(6)], fast.info.sample_rate)
    alone, axis = fast.encode(clips), fast.info.axes.index("frames")
    padded = reference.encode([torch.nn.functional.pad(clip, (0, 24000 - len(clip))) for clip in clips])
    with pytest.raises(AssertionError):
        assert_same(alone, [b.narrow(axis, 0, a.shape[axis]) for a, b in zip(alone, padded, strict=True)])


@every_model
@settings(max_examples=5)
@given(
    lengths=st.lists(st.integers(0, 6000), min_size=2, max_size=6), gain=st.sampled_from([1.0, 1e-3, 300.0])
)
def test_packed_equals_alone(name, tiny_weights, lengths, gain):
    fast, _ = engines(name, tiny_weights(name))
    clips = clips_of([fast.info.min_samples + n for n in lengths], fast.info.sample_rate)
    clips[0] = clips[0] * gain
    assert_same(fast.encode(clips), [fast.encode([clip])[0] for clip in clips])


@distinct_models
@settings(max_examples=5)
@given(rows=st.integers(3, 200), tiles=st.integers(1, 12), off=st.integers(-2, 2), other=st.integers(0, 3000))
def test_tiled_equals_whole(name, tiny_weights, rows, tiles, off, other):
    fast, _ = engines(name, tiny_weights(name))
    kernels, least = fast.kernels, fast.info.min_samples
    clips = clips_of([max(least, rows * tiles + off), least + other], fast.info.sample_rate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "tile_rows", lambda _: 1 << 20)
        whole = fast.encode(clips)
        patch.setattr(kernels, "tile_rows", lambda _: rows)
        assert_same(fast.encode(clips), whole)


@pytest.mark.parametrize(
    "name", ["mimi", "encodec", "speechtokenizer", "dac", "encodec-32", "qwen3tts", "higgs"]
)
def test_fewer_codebooks_are_the_first_ones(name, tiny_weights):
    fast, _ = engines(name, tiny_weights(name))
    clips = clips_of([9000], fast.info.sample_rate)
    (one,) = fresh(name, tiny_weights(name), codebooks=1).encode(clips)
    assert one.dtype == torch.int16
    assert torch.equal(one, fast.encode(clips)[0][:1])


@pytest.mark.parametrize("name", WITHOUT_BF16)
@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_bf16_is_refused_where_it_would_give_other_tokens(name, engine, tiny_weights):
    with pytest.raises(UsageError, match=f"{name} cannot run at --precision bf16"):
        fresh(name, tiny_weights(name), precision="bf16", engine=engine)


@pytest.mark.parametrize("name", [name for name in TINY if name not in WITHOUT_BF16])
def test_bf16_is_close_but_not_exact(name, tiny_weights):
    fast, _ = engines(name, tiny_weights(name))
    clips = clips_of([40000, 900], fast.info.sample_rate)
    exact, rough = fast.encode(clips)[0], fresh(name, tiny_weights(name), precision="bf16").encode(clips)[0]
    assert (rough.shape, rough.dtype) == (exact.shape, exact.dtype)
    if exact.is_floating_point():
        assert 1e-4 < (rough - exact).norm() / exact.norm() < 0.1
    else:
        assert (rough[0] == exact[0]).float().mean() > 0.5
        assert not torch.equal(rough, exact)
