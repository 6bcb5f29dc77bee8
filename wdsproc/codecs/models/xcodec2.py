"""X-Codec2 and NeuCodec: a convolutional encoder beside w2v-BERT 2.0, and one scalar quantizer.

Both engines run transformers' modules. The fast one only feeds them in ways that change no sum's terms.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from wdsproc.codecs.checkpoint import config_of, refuse, require_model_type
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, from_pretrained, transformers_class
from wdsproc.codecs.registry import HUB_TENSOR_FILES
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed, read_config
from wdsproc.core.errors import UsageError


class _Kind(NamedTuple):
    title: str
    classes: str
    rate_key: str
    min_samples: int
    repository: str


_KINDS = {
    "xcodec2": _Kind("X-Codec2", "Xcodec2", "sampling_rate", 1, "HKUSTAudio/xcodec2-hf"),
    # Below that, a clip and the 1 to 320 zeros after it are too short for one pair of filterbank frames.
    "neucodec": _Kind("NeuCodec", "NeuCodec", "input_sampling_rate", 320, "neuphonic/neucodec"),
}
_DEFAULTS: dict[str, Any] = {
    "downsampling_ratios": [2, 2, 4, 4, 5],
    "encoder_hidden_size": 48,
    "hidden_size": 1024,
    "quantization_levels": [4] * 8,
}
_RATE, _HOP = 16000, 320  # which w2v-BERT's filterbanks fix
_EXTRACTOR = {"sampling_rate": _RATE, "hop_length": _HOP}
_MAX_SECONDS = 120
_QUERIES = 256


def load(settings: CodecSettings) -> Codec:
    name, files = settings.name, WeightFiles(settings)
    kind = _KINDS[name]
    given = {} if _is_of_the_package(files) else read_config(files.get("config.json"))
    if not given or "semantic_hidden_size" in given:
        raise UsageError(
            f"{settings.weights} is in the layout of the {name} package, which wdsproc does not read: "
            f"pass the model as transformers saves it, such as {kind.repository}"
        )
    require_model_type(settings, given, kind.title, name)
    # On the Hub, a pytorch_model.bin beside it is the package's, and may be in the cache already.
    path = files.get(*HUB_TENSOR_FILES[: 1 if files.on_hub else None])
    config = config_of(path, given, _DEFAULTS)
    if (given.get(kind.rate_key, _RATE), math.prod(config["downsampling_ratios"])) != (_RATE, _HOP):
        raise UsageError(
            f"the {kind.rate_key} and downsampling_ratios of {settings.weights} are not 16 kHz to 50 Hz"
        )
    if own := files.at_hand("preprocessor_config.json"):
        config_of(own, read_config(own), _EXTRACTOR, _EXTRACTOR)
    info = StreamInfo(
        name,
        _RATE,
        _RATE / _HOP,
        dtype="int32",
        codebook_size=math.prod(config["quantization_levels"]),
        min_samples=kind.min_samples,
        settings={"codebooks": 1, "model": config},
        max_samples=_MAX_SECONDS * _RATE,
    )
    return hashed(path, lambda: _build(info, kind, path, settings))


def _is_of_the_package(files: WeightFiles) -> bool:
    return bool(not files.on_hub and files.at_hand("meta.yaml") and not files.at_hand("config.json"))


def _build(info: StreamInfo, kind: _Kind, path: Path, settings: CodecSettings) -> Codec:
    require_torchaudio()  # for the filterbanks
    model = from_pretrained(f"{kind.classes}Model", path, settings)
    extractor = transformers_class(f"{kind.classes}FeatureExtractor", settings)()

    def inputs(clip: Tensor) -> tuple[Tensor, Tensor]:
        """The filterbanks are worked out on the CPU in fp32, as the publisher does by default."""
        with torch.autocast("cpu", enabled=False):
            made = extractor(clip.cpu(), sampling_rate=_RATE, return_tensors="pt")
        return made["input_values"].to(clip.device), made["input_features"].to(clip.device)

    reference = ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(*inputs(clip)).audio_codes[0],
        lambda codes: model.decode(codes[None]).audio_values[0, 0],
        getattr(model.config, "output_sampling_rate", _RATE),
    )
    return reference if settings.engine == "reference" else _Batched(reference, model, inputs, path)


class _Batched(ReferenceCodec):
    """The conformer takes clips of like length together, as its mask and causal convolutions keep them apart.

    The acoustic encoder pads at every layer, so it takes each clip alone, in pieces that overlap.
    """

    thread_safe = True

    def __init__(self, reference: ReferenceCodec, model: Any, inputs: Any, path: Path) -> None:
        super().__init__(
            reference.info, reference.settings, reference.encode_one, None, reference.decoded_rate
        )
        self.model, self.inputs = model, inputs
        semantic = model.config.semantic_model_config
        for key, value in (("model_type", "wav2vec2-bert"), ("position_embeddings_type", "relative_key")):
            if getattr(semantic, key, None) != value:
                refuse(path, f"its semantic_model_config has {key}={getattr(semantic, key, None)!r}")
        for key in (key for key in ("add_adapter", "is_causal") if getattr(semantic, key, False)):
            refuse(path, f"its semantic_model_config has {key}=True")
        model.acoustic_decoder = None
        for layer in model.semantic_encoder.encoder.layers:
            layer.self_attn.forward = partial(_attend, layer.self_attn)
        on_gpu = model.device.type == "cuda"
        self.batch_frames, self.piece_frames = (12000, 3000) if on_gpu else (600, 200)
        self.overlap = _reach(model.config.downsampling_ratios)
        self._first = threading.Lock()
        self._warm = False

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        # transformers installs hooks on a model's first call.
        with nullcontext() if self._warm else self._first, self.active(clips[0].device):
            codes = dict(self._encode(clips))
            self._warm = True
        return [codes[number] for number in range(len(clips))]

    def _encode(self, clips: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        model = self.model
        for numbers in _like_lengths([len(clip) // _HOP + 1 for clip in clips], self.batch_frames):
            waves, features = zip(*(self.inputs(clips[number]) for number in numbers), strict=True)
            batch = pad_sequence([each[0] for each in features], batch_first=True)
            mask = pad_sequence([batch.new_ones(each.shape[1]) for each in features], batch_first=True)
            meanings = model.semantic_encoder(batch, attention_mask=mask.long()).last_hidden_state
            for number, wave, own, meaning in zip(numbers, waves, features, meanings, strict=True):
                frames = own.shape[1]
                semantic = model.semantic_adapter(meaning[:frames].T[None])
                both = torch.cat([semantic, self._acoustic(wave)[..., :frames]], 1)
                yield number, model.quantizer(model.fc_encoder(both.mT))[1][0].T

    def _acoustic(self, wave: Tensor) -> Tensor:
        pieces, size = [], self.piece_frames
        for start in range(0, wave.shape[2] // _HOP, size):
            first, stop = max(start - self.overlap, 0), start + size + self.overlap
            made = self.model.acoustic_encoder(wave[..., first * _HOP : stop * _HOP])
            pieces.append(made[..., start - first :][..., :size])
        return torch.cat(pieces, 2)


def _reach(strides: Sequence[int]) -> int:
    """How many frames the acoustic encoder sees on either side. Each anti-aliased Snake sees 6 rows."""
    samples, step = 3, 1
    for stride in strides:
        samples += step * (3 * (1 + 3 + 9) + 7 * 6 + stride)
        step *= stride
    return -(-samples // step) + 6 + 1


def _like_lengths(lengths: Sequence[int], most: int) -> Iterator[list[int]]:
    """Groups whose longest is within a quarter of their shortest, and which pad to `most` at most."""
    group: list[int] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and (
            lengths[number] > 1.25 * lengths[group[0]] or lengths[number] * (len(group) + 1) > most
        ):
            yield group
            group = []
        group.append(number)
    yield group


def _attend(
    module: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """A query meets each distance's embedding once, where transformers copies one for each of its keys.

    With a few queries at a time, memory then grows with a clip's length and not with its square.
    """
    query, key, value = (
        linear(hidden_states).unflatten(2, (module.num_heads, -1)).transpose(1, 2)
        for linear in (module.linear_q, module.linear_k, module.linear_v)
    )
    by_distance = query @ module.distance_embedding.weight.T * module.head_size**-0.5
    left, right = module.left_max_position_embeddings, module.right_max_position_embeddings
    places, parts = torch.arange(key.shape[2], device=key.device), []
    for rows in (slice(start, start + _QUERIES) for start in range(0, len(places), _QUERIES)):
        distances = (places - places[rows, None]).clamp(-left, right) + left
        bias = by_distance[:, :, rows].gather(3, distances.expand(*query.shape[:2], -1, -1))
        if attention_mask is not None:
            seen = attention_mask[:, :, :1]
            bias = bias.masked_fill_(~seen, -math.inf) if seen.dtype == torch.bool else bias.add_(seen)
        parts.append(scaled_dot_product_attention(query[:, :, rows], key, value, bias))
    return module.linear_out(torch.cat(parts, 2).transpose(1, 2).flatten(2)), None
