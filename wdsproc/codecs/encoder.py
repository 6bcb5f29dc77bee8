"""Clips as decoded to arrays on the host: upload, resample, encode with each codec, download."""

import threading
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs import devices
from wdsproc.codecs.device_lock import DeviceLock
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels, smaller_tiles
from wdsproc.codecs.packed import PackedClips, lengths_of
from wdsproc.codecs.precision import arithmetic
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec
from wdsproc.codecs.registry import find_codec, load_codec, require_precision
from wdsproc.codecs.resample import require_torchaudio, resample_with_torchaudio, resampled_length
from wdsproc.codecs.results import checked_tokens
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, UsageError, WdsprocError, first_line
from wdsproc.core.notices import notice
from wdsproc.samples.arrays import PackedTokens, Waves
from wdsproc.samples.events import Clip

Wave = tuple[np.ndarray, int]
"""Mono float32 samples, and their rate."""
_Resampled = dict[tuple[int, str], Sequence[Tensor]]
"""By rate and kernels, for the next codec that wants the same."""

GPU_WINDOW_SECONDS = 600.0
POOL_CLIPS = 200
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class WindowAudio:
    """The clips of one window, on the host."""

    clips: Sequence[Tensor]
    rates: Sequence[int]

    def __len__(self) -> int:
        return len(self.rates)

    def __getitem__(self, part: slice) -> "WindowAudio":
        return WindowAudio(self.clips[part], self.rates[part])


class Encoder:
    def __init__(self, settings: Sequence[CodecSettings]) -> None:
        if not settings:
            raise UsageError("choose at least one codec")
        if len({(each.engine, each.precision, each.device) for each in settings}) > 1:
            raise UsageError("the codecs of one run must share their engine, precision and device")
        for each in settings:  # before the first codec downloads its weights
            require_precision(each)
        self.settings = list(settings)
        self.device = devices.choose(settings[0].device)
        self.fast = settings[0].engine == "fast"
        if not self.fast:
            require_torchaudio()
        self.codecs = [load_codec(each) for each in settings]
        self.infos = [codec.info for codec in self.codecs]
        self._names = [info.name for info in self.infos]
        if len(set(self._names)) < len(self._names):
            raise UsageError(f"two codecs would write the same member: {self._names}")
        self.thread_safe = self.fast and all(getattr(codec, "thread_safe", False) for codec in self.codecs)
        self.starts_short = self.thread_safe and not self.on_gpu
        self.window_seconds = max(find_codec(each.name).cpu_window_seconds for each in settings)
        if self.on_gpu:
            self.window_seconds = GPU_WINDOW_SECONDS
        self._pool_seconds = max(map(_pool_seconds, self.codecs))
        self.copies_waves = self.on_gpu or self._pool_seconds > 0
        self._on_cpu: dict[int, Codec] = {}
        self._lock, self._turns = threading.Lock(), DeviceLock()
        for number, (each, info) in enumerate(zip(settings, self.infos, strict=True)):
            if each.codebooks is not None and not find_codec(each.name).weights:  # a plug-in may ignore it
                tone = torch.arange(max(info.min_samples, info.sample_rate)).sin() / 10
                self._encode(number, [WindowAudio([tone], [info.sample_rate])], {})

    @property
    def on_gpu(self) -> bool:
        """Whether the host should leave its cores to the workers, and feed the device in large windows."""
        return self.device.type == "cuda"

    def kernels(self) -> list[Kernels]:
        """List what each codec runs on."""
        return [_kernels(codec, self.device) for codec in self.codecs]

    def wants_more(self, clips: int, seconds: float) -> bool:
        """Whether that much sound should wait for further windows, to be encoded with them."""
        return clips < POOL_CLIPS and seconds < self._pool_seconds

    def __call__(self, waves: Sequence[Wave]) -> list[list[np.ndarray]]:
        """For each codec, one array for each wave."""
        if not waves:
            return [[] for _ in self.codecs]
        (results,) = self.encode([self.take(Waves.of(waves))])
        return [list(map(np.ascontiguousarray, tokens.of_each_clip())) for tokens in results]

    def take(self, waves: Waves) -> WindowAudio:
        """If `copies_waves`, their memory is free again when this returns; if not, when `encode` does."""
        if self.copies_waves and waves.lengths:
            with self._on_device():  # or pinning memory would start CUDA on the first GPU too
                whole = devices.copy_for_upload(waves.samples, self.device)
        else:
            whole = torch.from_numpy(waves.samples)
        return WindowAudio(PackedClips(whole, waves.lengths), waves.rates)

    def encode(self, sounds: Sequence[WindowAudio]) -> list[list[PackedTokens]]:
        """For each sound, the tokens of each codec. A sound without clips has none."""
        results: list[dict[int, PackedTokens]] = [{} for _ in sounds]
        places = [place for place, sound in enumerate(sounds) if sound]
        # Only a codec that asked for a pool is sure to give the same bits in one.
        pooled = [n for n, codec in enumerate(self.codecs) if len(places) > 1 and _pool_seconds(codec)]
        alone = [n for n in range(len(self.codecs)) if n not in pooled]
        with self._on_device():
            for numbers, batch in [(pooled, places), *((alone, [place]) for place in places)]:
                chosen = [sounds[place] for place in batch]
                resampled: _Resampled = {}
                for number in numbers:
                    parts = self._encode(number, chosen, resampled).split(list(map(len, chosen)))
                    for place, tokens in zip(batch, parts, strict=True):
                        results[place][number] = tokens
        return [[by_codec[number] for number in sorted(by_codec)] for by_codec in results]

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def _encode(
        self, number: int, sounds: Sequence[WindowAudio], resampled: _Resampled, alone: bool = False
    ) -> PackedTokens:
        """When memory runs out: fewer clips and smaller tiles, no other lane, and last of all the CPU.

        None of that outlasts these clips, as the next may find the memory free again.
        """
        codec = self.codecs[number]
        try:
            with self._turns.alone() if alone else self._turns.together():
                return self._run(codec, self.device, sounds, resampled)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            reason = first_line(error)
        # Out here the exception is gone, and with it the frames that held the tensors.
        resampled.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        parts = _halves(sounds)
        if len(parts) == 1 and not alone:
            return self._encode(number, sounds, {}, alone=True)
        if len(parts) > 1 or (isinstance(codec, FastCodec) and codec.kernels.can_shrink()):
            with smaller_tiles():
                return PackedTokens.joined([self._encode(number, part, {}, alone) for part in parts])
        clip = f"one clip of {len(sounds[0].clips[0]) / sounds[0].rates[0]:.0f} s"
        if self.device.type == "cpu":
            raise WdsprocError(f"out of memory on {clip} ({reason}): see --max-seconds")
        notice(
            f"{self.device} has no memory for {clip}, so {codec.info.name} encodes it on the CPU ({reason})"
        )
        # In a context of its own, which has tiles of the usual size.
        return Context().run(self._run, self._cpu_codec(number), _CPU, sounds, {})

    def _cpu_codec(self, number: int) -> Codec:
        with self._lock:
            if number not in self._on_cpu:
                settings = self.settings[number]
                precision = settings.precision.replace("tf32", "fp32")
                self._on_cpu[number] = load_codec(
                    replace(settings, device="cpu", precision=precision, kernels="auto")
                )
            return self._on_cpu[number]

    @torch.inference_mode()
    def _run(
        self, codec: Codec, device: torch.device, sounds: Sequence[WindowAudio], resampled: _Resampled
    ) -> PackedTokens:
        info, kernels = codec.info, _kernels(codec, device)
        if (key := (info.sample_rate, kernels.name)) not in resampled:
            resampled[key] = self.prepare(sounds, info.sample_rate, kernels)
        clips = resampled[key]
        if isinstance(codec, FastCodec):
            packed = codec.encode_packed(clips)
            # One copy for the whole window, which is also the only time the host waits for the device.
            return PackedTokens(devices.download(packed.whole), packed.lengths, packed.axis)
        precision = self.settings[0].precision if device == self.device else "fp32"
        foreign = not isinstance(codec, ReferenceCodec)
        with arithmetic(precision, device, foreign):
            arrays = codec.encode(list(clips))
        return checked_tokens(arrays, clips, info, self.settings[self._names.index(info.name)], foreign)

    def prepare(self, sounds: Sequence[WindowAudio], target: int, kernels: Kernels) -> Sequence[Tensor]:
        """The clips on the kernels' device, at the rate `target`."""
        rates = [rate for sound in sounds for rate in sound.rates]
        clips = (
            _uploaded(sounds, kernels.device)
            if kernels.device != _CPU or len(sounds) > 1
            else sounds[0].clips
        )
        if set(rates) == {target}:
            return clips
        if self.fast:
            return kernels.resample(clips, rates, target)
        with arithmetic("fp32", kernels.device):
            return [resample_with_torchaudio(*pair, target) for pair in zip(clips, rates, strict=True)]


def require_fit(info: StreamInfo, clip: Clip, name: str) -> None:
    length = resampled_length(clip.samples, clip.rate, info.sample_rate)
    if length < info.min_samples:
        detail = f"{name} has {length} samples at {info.sample_rate} Hz; {info.name} needs {info.min_samples}"
        raise DataError("too_short_for_model", detail)
    if info.max_samples and length > info.max_samples:
        limit = f"{info.name} takes at most {info.max_samples / info.sample_rate:g} s: see --cut vad"
        raise DataError("too_long_for_model", f"{name} lasts {clip.seconds:.3f} s; {limit}")


def _kernels(codec: Codec, device: torch.device) -> Kernels:
    return codec.kernels if isinstance(codec, FastCodec) else Kernels(device)


def _pool_seconds(codec: Codec) -> float:
    return codec.kernels.pool_seconds if isinstance(codec, FastCodec) and codec.recurrent else 0.0


def _halves(sounds: Sequence[WindowAudio]) -> list[Sequence[WindowAudio]]:
    """Or all of it, if it is one clip."""
    if len(sounds) > 1:
        return [sounds[: len(sounds) // 2], sounds[len(sounds) // 2 :]]
    half = len(sounds[0]) // 2
    return [[sounds[0][:half]], [sounds[0][half:]]] if half else [sounds]


def _uploaded(sounds: Sequence[WindowAudio], device: torch.device) -> PackedClips:
    blocks = [PackedClips.of(sound.clips).whole for sound in sounds]
    whole = torch.empty(sum(map(len, blocks)), dtype=torch.float32, device=device)
    for place, block in zip(whole.split([len(block) for block in blocks]), blocks, strict=True):
        place.copy_(block, non_blocking=True)
    return PackedClips(whole, [length for sound in sounds for length in lengths_of(sound.clips)])
