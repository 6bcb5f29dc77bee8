"""The features of one layer of HuBERT or wav2vec2, as fairseq's `dump_hubert_feature.py` defines them.

Both engines normalize and chunk their clips in `ChunkedFeatures`. They differ in the model that then encodes
the chunks, which is `hubert_fast.py` or transformers' own. With `--kmeans`, the features become units.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.configs import extract_config_for_engine, require_model_type
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.patches import normalize_clips
from wdsproc.codecs.models.hubert_fast import FastHubert, read_hubert_checkpoint
from wdsproc.codecs.packed import PackedClips, lengths_of
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_pretrained
from wdsproc.codecs.settings import DEFAULT_LAYER, DEFAULT_MAX_CHUNK, CodecSettings
from wdsproc.codecs.units import UnitCodec
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_config
from wdsproc.core.errors import UsageError

_FeatureModel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""A model that maps chunks of `[samples]` to features of `[frames, width]` each."""

_SAMPLE_RATE = 16000
# When they normalize a waveform, the two libraries add these to its variance.
_FAIRSEQ_EPS = 1e-5
_TRANSFORMERS_EPS = 1e-7
# The fast engine implements only these values.
HUBERT_FIXED: dict[str, Any] = {
    "adapter_attn_dim": None,
    "conv_pos_batch_norm": False,
    "feat_extract_activation": "gelu",
    "hidden_act": "gelu",
}
# These are all the keys that shape the encoder, with the values of HuBERT Base.
HUBERT_DEFAULTS: dict[str, Any] = HUBERT_FIXED | {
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
# This maps the names of fairseq's checkpoints to their copies on the Hub.
_HUB_COPIES = {
    "hubert_base_ls960": "facebook/hubert-base-ls960",
    "hubert_large_ll60k": "facebook/hubert-large-ll60k",
    "hubert_xtralarge_ll60k": "facebook/hubert-xlarge-ll60k",
    "wav2vec_small": "facebook/wav2vec2-base",
    "wav2vec_small_960h": "facebook/wav2vec2-base-960h",
    "wav2vec_vox_new": "facebook/wav2vec2-large-lv60",
}


def load(settings: CodecSettings) -> Codec:
    """Build the codec for features, or with `--kmeans` for units, on the chosen engine."""
    _refuse_fairseq_file(Path(settings.weights or ""))
    files = WeightFiles(settings)
    raw_config, path = files.get_config_and_tensor_file()
    require_model_type(settings, raw_config, "HuBERT or wav2vec2", "hubert", "wav2vec2")
    config = extract_config_for_engine(
        path, raw_config, HUBERT_DEFAULTS, fixed=HUBERT_FIXED, engine=settings.engine
    )
    normalize_eps = _choose_normalize_eps(settings, files, raw_config)
    info = _describe(settings, config, normalize_eps)

    if settings.engine == "fast":
        kernels = choose_kernels(settings)
    else:
        kernels = Kernels(torch.device(settings.device or "cpu"))
        # The reference checks the fast engine, so it must not share that engine's code for a GPU.
        kernels.on_gpu = False

    def build() -> ChunkedFeatures:
        model: _FeatureModel
        if settings.engine == "fast":
            model = FastHubert(read_hubert_checkpoint(path), config, info.settings["layer"], kernels)
        else:
            model = _build_reference(info, path, settings)
        return ChunkedFeatures(info, model, kernels)

    feature_codec = build_with_hash(path, build)
    if settings.kmeans:
        return UnitCodec(feature_codec, settings)
    return feature_codec


class ChunkedFeatures(FastCodec):
    """A codec that normalizes each whole clip, and encodes it in chunks without overlap, as fairseq does."""

    def __init__(self, info: StreamInfo, model: _FeatureModel, kernels: Kernels) -> None:
        self.info = info
        self.model = model
        self.kernels = kernels

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[frames, width]` each."""
        clips = self._normalize(clips)
        lengths = lengths_of(clips)
        max_chunk = self.info.settings["max_chunk"]
        # A tail that is shorter than one frame has no features, and is no chunk. fairseq crashes on it.
        chunk_counts = [(length - self.info.min_samples) // max_chunk + 1 for length in lengths]
        if min(chunk_counts) < 1:
            raise UsageError(f"{self.info.name} needs clips of at least {self.info.min_samples} samples")

        chunks = clips
        if max(lengths) > max_chunk:
            chunks = []
            for clip, count in zip(clips, chunk_counts, strict=True):
                chunks += clip.split(max_chunk)[:count]
        features = PackedClips.of(self.model(chunks))

        # A clip's chunks lie side by side in the result, so only their lengths need to be added up.
        chunk_frames = iter(features.lengths)
        clip_frames = [sum(islice(chunk_frames, count)) for count in chunk_counts]
        return PackedClips(features.whole.to(getattr(torch, self.info.dtype)), clip_frames)

    def _normalize(self, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        """Give each clip of `[samples]` a mean of 0 and a variance of 1, if the settings ask for that."""
        eps = self.info.settings["normalize_eps"]
        if eps is None:
            return clips
        if self.kernels.on_gpu:
            return normalize_clips(PackedClips.of(clips), eps)
        return [torch.nn.functional.layer_norm(clip, clip.shape, eps=eps) for clip in clips]


def _describe(settings: CodecSettings, config: dict[str, Any], normalize_eps: float | None) -> StreamInfo:
    """Check the options against the model, and describe the stream of its features."""
    layer = DEFAULT_LAYER if settings.layer is None else settings.layer
    if not 1 <= layer <= config["num_hidden_layers"]:
        raise UsageError(f"--layer must be 1 to {config['num_hidden_layers']} for {settings.weights}")
    min_samples = count_receptive_field(config["conv_kernel"], config["conv_stride"])
    max_chunk = DEFAULT_MAX_CHUNK if settings.max_chunk is None else settings.max_chunk
    if max_chunk < min_samples:
        raise UsageError(f"--max-chunk counts samples at 16 kHz and must be at least {min_samples}")
    if settings.float16 and settings.kmeans:
        raise UsageError("--float16 is for features; --kmeans writes int16 units in their place")
    return StreamInfo(
        name="hubert",
        sample_rate=_SAMPLE_RATE,
        frame_rate=_SAMPLE_RATE / math.prod(config["conv_stride"]),
        dtype="float16" if settings.float16 else "float32",
        axes=("frames", "width"),
        min_samples=min_samples,
        settings={
            "layer": layer,
            "max_chunk": max_chunk,
            "normalize": normalize_eps is not None,
            "normalize_eps": normalize_eps,
            "model": config,
        },
    )


def count_receptive_field(taps_by_layer: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many samples a stack of unpadded convolutions needs to make one frame."""
    rows = 1
    for taps, stride in zip(reversed(taps_by_layer), reversed(strides), strict=True):
        rows = (rows - 1) * stride + taps
    return rows


def _choose_normalize_eps(
    settings: CodecSettings, files: WeightFiles, raw_config: dict[str, Any]
) -> float | None:
    """Return the epsilon with which each waveform is normalized, or None if it is left as it is.

    fairseq normalizes for the models with layer norm in their convolutions (Large), and for no others. That
    is the only default, so the default cannot depend on where the weights lie.
    """
    is_large = raw_config.get("feat_extract_norm") == "layer"
    normalize = settings.normalize
    if normalize is None:
        _require_agreeing_preprocessor(files, raw_config, is_large)
        normalize = is_large
    if not normalize:
        if settings.normalize_eps is not None:
            raise UsageError("--normalize-eps is for sound that is normalized: add --normalize yes")
        return None
    if settings.normalize_eps is not None:
        return settings.normalize_eps
    return _FAIRSEQ_EPS if is_large else _TRANSFORMERS_EPS


def _require_agreeing_preprocessor(
    files: WeightFiles, raw_config: dict[str, Any], fairseq_normalizes: bool
) -> None:
    """Leave the choice to the user if the model's preprocessor config disagrees with fairseq's rule.

    For a `facebook/` model such a config is simply wrong, so it is not read.
    """
    model_name = files.location if files.on_hub else str(raw_config.get("_name_or_path", ""))
    if model_name.startswith("facebook/"):
        return
    preprocessor_file = files.find("preprocessor_config.json")
    if preprocessor_file is None:
        return
    preprocessor_normalizes = bool(read_config(preprocessor_file).get("do_normalize", True))
    if preprocessor_normalizes != fairseq_normalizes:
        preprocessor_flag = "yes" if preprocessor_normalizes else "no"
        fairseq_flag = "yes" if fairseq_normalizes else "no"
        raise UsageError(
            f"is the sound normalized for {files.location}? Pass --normalize {preprocessor_flag} to follow "
            f"its preprocessor_config.json, or --normalize {fairseq_flag} for weights that fairseq trained, "
            "as the facebook/ models are"
        )


def _build_reference(info: StreamInfo, path: Path, settings: CodecSettings) -> _FeatureModel:
    """Load transformers' model, and cut it off after the chosen layer."""
    model = load_pretrained("AutoModel", path, settings)
    model.encoder.layers = model.encoder.layers[: info.settings["layer"]]
    model.adapter = None
    if model.config.do_stable_layer_norm:  # fairseq leaves out the final norm when it is asked for a layer.
        model.encoder.layer_norm = torch.nn.Identity()

    def encode(chunk: Tensor) -> Tensor:
        """Map `[samples]` to `[frames, width]`."""
        return model(chunk[None]).last_hidden_state[0]

    # `ChunkedFeatures` converts the features to the type in which they are stored.
    float_codec = ReferenceCodec(replace(info, dtype="float32"), settings, encode_one=encode)
    return float_codec.encode


def _refuse_fairseq_file(path: Path) -> None:
    """Raise UsageError, with the way to a copy that can be read, if `--weights` names a `.pt` file."""
    if path.suffix != ".pt" or path.is_dir():
        return
    if path.stem in _HUB_COPIES:
        hint = f"this one is {_HUB_COPIES[path.stem]}"
    else:
        hint = f"HuBERT Base is {_HUB_COPIES['hubert_base_ls960']}"
    raise UsageError(
        f"{path} looks like a fairseq checkpoint, which is a pickle of fairseq's classes. Use its copy on "
        f"the Hub ({hint}), or convert your own with convert_hubert_original_pytorch_checkpoint_to_pytorch.py"
        " from the transformers repository, as docs/codecs.md shows, and pass the folder"
    )
