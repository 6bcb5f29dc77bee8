"""Small shapes of the real models, and ways to compare two engines."""

import warnings
from dataclasses import replace
from functools import cache

import torch
from seeded import sound

from wdsproc import CodecSettings, load_codec

_HUBERT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "conv_dim": [32] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
TINY = {
    "mimi": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_filters": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "codebook_dim": 32,
        "vector_quantization_hidden_dimension": 32,
        "upsample_groups": 64,
        "num_quantizers": 8,
        "sliding_window": 12,
    },
    "encodec": {},  # the package builds one size only
    "speechtokenizer": {"n_filters": 8, "dimension": 64, "semantic_dimension": 32},
    "hubert": _HUBERT,
    "hubert-large": _HUBERT | LARGE,
}


def clips_of(lengths, rate, seed=0):
    return [torch.from_numpy(sound(length, rate, seed + n)) for n, length in enumerate(lengths)]


@cache
def engines(name, weights, **settings):
    """The fast engine and the reference, loaded once for all tests."""
    fast = CodecSettings(name.partition("-")[0], weights, device="cpu", **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_codec(fast), load_codec(replace(fast, engine="reference"))


def assert_same(ours, theirs):
    """The promise: 99.9% of codes with last frames no worse, or features within 1e-3."""
    assert [a.shape for a in ours] == [b.shape for b in theirs]
    pairs = list(zip(ours, theirs, strict=True))
    if ours[0].is_floating_point():
        assert max(float((a - b).norm() / b.norm()) for a, b in pairs) < 1e-3
        return
    same = torch.cat([a == b for a, b in pairs], 1)
    # A near-tie changes the rest of its frame, so a small test has to allow for one frame.
    assert same.float().mean() >= 0.999 or (~same.all(0)).sum() <= 1
    assert sum(not torch.equal(a[:, -1], b[:, -1]) for a, b in pairs) <= len(pairs) // 100
