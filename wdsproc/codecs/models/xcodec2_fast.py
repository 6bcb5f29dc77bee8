"""The fast engine for X-Codec2 and NeuCodec, which feeds transformers' modules in batches and in chunks."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from wdsproc.codecs.checkpoint import refuse
from wdsproc.codecs.packed import ceil_div
from wdsproc.codecs.reference import ReferenceCodec

SAMPLES_PER_FRAME = 320  # w2v-BERT's filterbanks fix this.
_QUERIES_PER_STEP = 256
_MAX_LENGTH_RATIO = 1.25  # The longest clip of a batch is at most this many times as long as the shortest.


class BatchedXcodec(ReferenceCodec):
    """The publisher's model without its decoder, fed so that it runs faster and in less memory.

    The semantic encoder, a conformer, takes clips of similar length in one batch, as its mask and its causal
    convolutions keep the padding from them. The acoustic encoder pads at every layer, so it takes each clip
    alone, in chunks that overlap.

    Attributes:
        extract_inputs: Turns `[samples]` into a wave, `[1, 1, samples]`, and filterbanks,
            `[1, frames, bins]`.
        batch_frames: The most frames in a batch of several clips for the semantic encoder, padding included.
        chunk_frames: The frames that are kept of each call to the acoustic encoder.
        overlap_frames: The further frames that the acoustic encoder is given on either side of a chunk.
    """

    thread_safe = True

    def __init__(
        self,
        reference: ReferenceCodec,
        model: Any,
        extract_inputs: Callable[[Tensor], tuple[Tensor, Tensor]],
        path: Path,
    ) -> None:
        super().__init__(
            reference.info,
            reference.settings,
            encode_one=reference.encode_one,
            decode=None,
            decoded_rate=reference.decoded_rate,
        )
        self.model = model
        self.extract_inputs = extract_inputs
        _require_known_conformer(model.config.semantic_model_config, path)
        model.acoustic_decoder = None
        for layer in model.semantic_encoder.encoder.layers:
            layer.self_attn.forward = partial(_attend, layer.self_attn)

        if model.device.type == "cuda":
            self.batch_frames = 12000
            self.chunk_frames = 3000
        else:
            self.batch_frames = 600
            self.chunk_frames = 200
        self.overlap_frames = _count_reach(model.config.downsampling_ratios)
        self._first_call_lock = threading.Lock()
        self._has_run = False

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Encode clips of `[samples]` to `[1, frames]` each."""
        # transformers installs hooks on a model's first call, so no other thread may run beside that call.
        guard = nullcontext() if self._has_run else self._first_call_lock
        with guard, self.active(clips[0].device):
            codes = dict(self._encode_in_batches(clips))
            self._has_run = True
        return [codes[index] for index in range(len(clips))]

    def _encode_in_batches(self, clips: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yield the index of each clip with its codes, `[1, frames]`, from the shortest clip on."""
        model = self.model
        frame_counts = [len(clip) // SAMPLES_PER_FRAME + 1 for clip in clips]
        for indices in _batch_by_length(frame_counts, self.batch_frames):
            inputs = [self.extract_inputs(clips[index]) for index in indices]
            filterbanks = [clip_filterbanks[0] for _, clip_filterbanks in inputs]
            batch = pad_sequence(filterbanks, batch_first=True)  # [clips, frames, bins]
            mask = pad_sequence([batch.new_ones(len(rows)) for rows in filterbanks], batch_first=True)
            hidden = model.semantic_encoder(batch, attention_mask=mask.long()).last_hidden_state

            for place, index in enumerate(indices):
                wave, _ = inputs[place]
                frames = len(filterbanks[place])
                semantic = model.semantic_adapter(hidden[place, :frames].T[None])  # [1, width, frames]
                latent = torch.cat([semantic, self._encode_acoustic(wave)[..., :frames]], 1)
                codes = model.quantizer(model.fc_encoder(latent.mT))[1]  # [1, frames, 1]
                yield index, codes[0].T

    def _encode_acoustic(self, wave: Tensor) -> Tensor:
        """Run the acoustic encoder on `[1, 1, samples]`, a chunk at a time, to give `[1, width, frames]`."""
        chunks = []
        for start in range(0, wave.shape[2] // SAMPLES_PER_FRAME, self.chunk_frames):
            first = max(start - self.overlap_frames, 0)
            stop = start + self.chunk_frames + self.overlap_frames
            output = self.model.acoustic_encoder(
                wave[..., first * SAMPLES_PER_FRAME : stop * SAMPLES_PER_FRAME]
            )
            skipped = start - first
            chunks.append(output[..., skipped : skipped + self.chunk_frames])
        return torch.cat(chunks, 2)


def _require_known_conformer(config: Any, path: Path) -> None:
    """Refuse a semantic encoder for which the batches or `_attend` would give other results."""
    for key, expected in (("model_type", "wav2vec2-bert"), ("position_embeddings_type", "relative_key")):
        value = getattr(config, key, None)
        if value != expected:
            refuse(path, f"its semantic_model_config has {key}={value!r}")
    for key in ("add_adapter", "is_causal"):
        if getattr(config, key, False):
            refuse(path, f"its semantic_model_config has {key}=True")


def _count_reach(strides: Sequence[int]) -> int:
    """Return how many frames the acoustic encoder sees on either side of a frame.

    Each layer reaches a number of rows at its own rate, and the reaches of all layers add up.
    """
    conv_rows = 3  # A convolution of 7 taps sees this many rows on either side.
    snake_rows = 6  # An anti-aliased Snake sees this many.
    # A stage has three residual units, each with a dilated convolution and two Snakes, and one more Snake.
    stage_rows = conv_rows * (1 + 3 + 9) + 7 * snake_rows

    samples = conv_rows  # The first convolution works on samples.
    samples_per_row = 1
    for stride in strides:
        samples += samples_per_row * (stage_rows + stride)  # The strided convolution sees `stride` rows.
        samples_per_row *= stride
    # The encoder ends with a Snake and a convolution of 3 taps, whose rows are frames.
    return ceil_div(samples, samples_per_row) + snake_rows + 1


def _batch_by_length(lengths: Sequence[int], max_frames: int) -> Iterator[list[int]]:
    """Yield batches of the indices of clips with similar lengths.

    Padded to its longest clip, a batch has `max_frames` at most, unless it is a single clip.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch:
            is_too_long = lengths[index] > _MAX_LENGTH_RATIO * lengths[batch[0]]
            is_full = lengths[index] * (len(batch) + 1) > max_frames
            if is_too_long or is_full:
                yield batch
                batch = []
        batch.append(index)
    yield batch


def _attend(
    module: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Map `[clips, frames, width]` to the same shape, in place of the conformer's own self-attention.

    Here a query meets the embedding of each distance once, whereas transformers copies an embedding for each
    of the query's keys. With a few queries at a time, memory then grows with a clip's length and not with its
    square. `attention_mask` is `[clips, 1, frames, frames]`, and the same for every query.
    """

    def project(linear: torch.nn.Module) -> Tensor:
        """Return `[clips, heads, frames, head_width]`."""
        return linear(hidden_states).unflatten(2, (module.num_heads, -1)).transpose(1, 2)

    query = project(module.linear_q)
    key = project(module.linear_k)
    value = project(module.linear_v)
    clip_count, heads, frames, _head_width = query.shape
    # This is `[clips, heads, frames, distances]`, for the distances from `-max_left` to `max_right`.
    distance_scores = query @ module.distance_embedding.weight.T * module.head_size**-0.5
    max_left = module.left_max_position_embeddings
    max_right = module.right_max_position_embeddings

    positions = torch.arange(frames, device=key.device)
    outputs = []
    for start in range(0, frames, _QUERIES_PER_STEP):
        rows = slice(start, start + _QUERIES_PER_STEP)
        distance_indices = (positions - positions[rows, None]).clamp(-max_left, max_right) + max_left
        bias = distance_scores[:, :, rows].gather(3, distance_indices.expand(clip_count, heads, -1, -1))
        if attention_mask is not None:
            key_mask = attention_mask[:, :, :1]
            if key_mask.dtype == torch.bool:
                bias.masked_fill_(~key_mask, -math.inf)
            else:
                bias.add_(key_mask)
        outputs.append(scaled_dot_product_attention(query[:, :, rows], key, value, bias))
    return module.linear_out(torch.cat(outputs, 2).transpose(1, 2).flatten(2)), None
