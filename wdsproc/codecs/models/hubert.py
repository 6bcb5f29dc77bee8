"""HuBERT and wav2vec2 features as fairseq's `dump_hubert_feature.py` defines them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import engine_config, require_model_type
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.patches import normalized
from wdsproc.codecs.models.hubert_fast import FastHubert
from wdsproc.codecs.packed import PackedClips, lengths_of
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, from_pretrained
from wdsproc.codecs.settings import DEFAULT_LAYER, DEFAULT_MAX_CHUNK, CodecSettings
from wdsproc.codecs.units import Units
from wdsproc.codecs.weights import WeightFiles, hashed, read_config
from wdsproc.core.errors import UsageError

_RATE = 16000
_FAIRSEQ_EPS, _TRANSFORMERS_EPS = 1e-5, 1e-7
_FIXED: dict[str, Any] = {
    "adapter_attn_dim": None,
    "conv_pos_batch_norm": False,
    "feat_extract_activation": "gelu",
    "hidden_act": "gelu",
}
_DEFAULTS: dict[str, Any] = _FIXED | {
    "conv_bias": False,
    "conv_dim": [512] * 7,
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
    "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "do_stable_layer_norm": False,
    "feat_extract_norm": "group",
    "feat_proj_layer_norm": True,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-5,
    "num_attention_heads": 12,
    "num_conv_pos_embedding_groups": 16,
    "num_conv_pos_embeddings": 128,
    "num_hidden_layers": 12,
}
_ON_THE_HUB = {
    "hubert_base_ls960": "facebook/hubert-base-ls960",
    "hubert_large_ll60k": "facebook/hubert-large-ll60k",
    "hubert_xtralarge_ll60k": "facebook/hubert-xlarge-ll60k",
    "wav2vec_small": "facebook/wav2vec2-base",
    "wav2vec_small_960h": "facebook/wav2vec2-base-960h",
    "wav2vec_vox_new": "facebook/wav2vec2-large-lv60",
}


def load(settings: CodecSettings) -> Codec:
    _refuse_fairseq_file(Path(settings.weights or ""))
    files = WeightFiles(settings)
    given, path = files.hub_layout()
    require_model_type(settings, given, "HuBERT or wav2vec2", "hubert", "wav2vec2")
    config = engine_config(path, given, _DEFAULTS, _FIXED, settings.engine)
    info = _describe(settings, config, _normalization(settings, files, given))
    if settings.engine == "fast":
        kernels = choose_kernels(settings)
        layer = info.settings["layer"]
        features = hashed(path, lambda: Chunked(info, FastHubert(path, config, layer, kernels), kernels))
    else:
        kernels = Kernels(torch.device(settings.device or "cpu"))
        kernels.on_gpu = False  # the oracle shares none of the fast engine's ways with a GPU
        features = hashed(path, lambda: Chunked(info, _reference(info, path, settings), kernels))
    return Units(features, settings) if settings.kmeans else features


class Chunked(FastCodec):
    """Normalizes each whole clip, then encodes it in chunks that do not overlap, as fairseq does."""

    def __init__(
        self, info: StreamInfo, model: Callable[[Sequence[Tensor]], Sequence[Tensor]], kernels: Kernels
    ) -> None:
        self.info, self.model, self.kernels = info, model, kernels

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        eps, size = self.info.settings["normalize_eps"], self.info.settings["max_chunk"]
        if eps is not None and self.kernels.on_gpu:
            clips = normalized(PackedClips.of(clips), eps)
        elif eps is not None:
            clips = [torch.nn.functional.layer_norm(clip, clip.shape, eps=eps) for clip in clips]
        # A tail shorter than one frame has no features; fairseq crashes on it.
        lengths = lengths_of(clips)
        counts = [(length - self.info.min_samples) // size + 1 for length in lengths]
        if min(counts) < 1:
            raise UsageError(f"{self.info.name} needs clips of at least {self.info.min_samples} samples")
        if max(lengths) > size:
            clips = [part for clip, n in zip(clips, counts, strict=True) for part in clip.split(size)[:n]]
        features = PackedClips.of(self.model(clips))
        frames = iter(features.lengths)
        return PackedClips(
            features.whole.to(getattr(torch, self.info.dtype)), [sum(islice(frames, n)) for n in counts]
        )


def _describe(settings: CodecSettings, config: dict[str, Any], eps: float | None) -> StreamInfo:
    layer = DEFAULT_LAYER if settings.layer is None else settings.layer
    if not 1 <= layer <= config["num_hidden_layers"]:
        raise UsageError(f"--layer must be 1 to {config['num_hidden_layers']} for {settings.weights}")
    shortest = 1
    for taps, stride in zip(config["conv_kernel"][::-1], config["conv_stride"][::-1], strict=True):
        shortest = (shortest - 1) * stride + taps
    max_chunk = DEFAULT_MAX_CHUNK if settings.max_chunk is None else settings.max_chunk
    if max_chunk < shortest:
        raise UsageError(f"--max-chunk counts samples at 16 kHz and must be at least {shortest}")
    if settings.float16 and settings.kmeans:
        raise UsageError("--float16 is for features; --kmeans writes int16 units in their place")
    return StreamInfo(
        "hubert",
        _RATE,
        _RATE / math.prod(config["conv_stride"]),
        dtype="float16" if settings.float16 else "float32",
        axes=("frames", "width"),
        min_samples=shortest,
        settings={
            "layer": layer,
            "max_chunk": max_chunk,
            "normalize": eps is not None,
            "normalize_eps": eps,
            "model": config,
        },
    )


def _normalization(settings: CodecSettings, files: WeightFiles, config: dict[str, Any]) -> float | None:
    """The epsilon with which to normalize the waveform, or None to leave it.

    fairseq normalizes for the models with layer norm in their convolutions (Large) and no others. That is
    the only default, so it cannot depend on where the weights lie. A preprocessor config that says otherwise
    is wrong for `facebook/` models, and for any other leaves the choice to the user.
    """
    large = config.get("feat_extract_norm") == "layer"
    wanted = settings.normalize
    name = files.origin if files.on_hub else str(config.get("_name_or_path", ""))
    if wanted is None:
        wanted, own = large, None if name.startswith("facebook/") else files.find("preprocessor_config.json")
        if own and bool(read_config(own).get("do_normalize", True)) != large:
            theirs, fairseqs = ("no", "yes") if large else ("yes", "no")
            raise UsageError(
                f"is the sound normalized for {files.origin}? Pass --normalize {theirs} to follow its "
                f"preprocessor_config.json, or --normalize {fairseqs} for weights that fairseq trained, "
                "as the facebook/ models are"
            )
    if not wanted:
        if settings.normalize_eps is not None:
            raise UsageError("--normalize-eps is for sound that is normalized: add --normalize yes")
        return None
    if settings.normalize_eps is not None:
        return settings.normalize_eps
    return _FAIRSEQ_EPS if large else _TRANSFORMERS_EPS


def _reference(
    info: StreamInfo, path: Path, settings: CodecSettings
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    model = from_pretrained("AutoModel", path, settings)
    model.encoder.layers = model.encoder.layers[: info.settings["layer"]]
    model.adapter = None
    if model.config.do_stable_layer_norm:  # fairseq leaves out the final norm when asked for a layer
        model.encoder.layer_norm = torch.nn.Identity()
    as_float = replace(info, dtype="float32")
    return ReferenceCodec(as_float, settings, lambda clip: model(clip[None]).last_hidden_state[0]).encode


def _refuse_fairseq_file(path: Path) -> None:
    if path.suffix != ".pt" or path.is_dir():
        return
    same = _ON_THE_HUB.get(path.stem)
    hint = f"this one is {same}" if same else f"HuBERT Base is {_ON_THE_HUB['hubert_base_ls960']}"
    raise UsageError(
        f"{path} looks like a fairseq checkpoint, which is a pickle of fairseq's classes. Use its copy on "
        f"the Hub ({hint}), or convert your own with convert_hubert_original_pytorch_checkpoint_to_pytorch.py"
        " from the transformers repository, as docs/codecs.md shows, and pass the folder"
    )
