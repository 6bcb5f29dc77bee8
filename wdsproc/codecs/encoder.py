"""The encoder, which takes decoded clips on the host and gives back each codec's tokens on the host.

A job calls `Encoder.take_window` for each window, and then `Encoder.encode` on a lane, which does this:

    upload the clips > resample them to the codec's rate > run the codec > download the tokens

If the device runs out of memory, the encoder tries again with less at a time. A clip that does not fit on a
GPU is encoded on the CPU, and one that does not fit there is an error.

The first window also goes to `first_use/`, which compares the fast engine with the publisher's model.
"""

import threading
from collections.abc import Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs import devices
from wdsproc.codecs.device_lock import DeviceLock
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.first_use.check import FirstUseCheck, is_switched_on
from wdsproc.codecs.first_use.excerpts import Wave
from wdsproc.codecs.kernels.base import Kernels, smaller_tiles
from wdsproc.codecs.packed import PackedClips, lengths_of
from wdsproc.codecs.precision import use_precision
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec
from wdsproc.codecs.registry import CODECS, find_codec, load_codec, require_precision
from wdsproc.codecs.resample import require_torchaudio, resample_with_torchaudio, resampled_length
from wdsproc.codecs.results import check_and_download
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, UsageError, WdsprocError, first_line
from wdsproc.core.notices import notice
from wdsproc.samples.arrays import PackedTokens, Waves
from wdsproc.samples.events import Clip

_ResampleCache = dict[tuple[int, str], Sequence[Tensor]]
"""Resampled clips by their rate and the name of their kernels, kept for the next codec that needs them."""

GPU_WINDOW_SECONDS = 600.0
POOL_CLIPS = 200  # A pool of windows is full once it has this many clips.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class WindowAudio:
    """The clips of one window on the host, each `[samples]`, and the sample rate of each."""

    clips: Sequence[Tensor]
    rates: Sequence[int]

    def __len__(self) -> int:
        return len(self.rates)

    def __getitem__(self, part: slice) -> "WindowAudio":
        return WindowAudio(self.clips[part], self.rates[part])


class Encoder:
    """All codecs of one run, on one device. They share each window's upload and resampling where they can.

    Whoever hands tokens to a user sets `check_weights`, so that a fast codec with weights that are new to
    this machine is first compared with the publisher's model.

    Attributes:
        settings: The settings of each codec. `codecs` and `infos` are in the same order.
        fast: Whether the engine is the fast one.
        thread_safe: Whether several lanes may call `encode` at once.
        starts_short: Whether a shard's first window should be short, so that its first sample is
            written early.
        window_seconds: How much sound a window should hold.
        copies_waves: Whether `take_window` copies the sound, so that the caller's memory is free at once.
    """

    def __init__(
        self, settings: Sequence[CodecSettings], try_plugins: bool = True, check_weights: bool = False
    ) -> None:
        _check_settings(settings)  # This comes before the first codec downloads its weights.
        self.settings = list(settings)
        self.device = devices.choose_device(settings[0].device)
        self.fast = settings[0].engine == "fast"
        if not self.fast:
            require_torchaudio()

        self.codecs = [load_codec(codec_settings) for codec_settings in settings]
        self.infos = [codec.info for codec in self.codecs]
        self._stream_names = [info.name for info in self.infos]
        if len(set(self._stream_names)) < len(self._stream_names):
            raise UsageError(f"two codecs would write the same member: {self._stream_names}")

        self.thread_safe = self.fast and all(getattr(codec, "thread_safe", False) for codec in self.codecs)
        self.starts_short = self.thread_safe and not self.on_gpu
        entries = [find_codec(codec_settings.name) for codec_settings in settings]
        if self.on_gpu:
            self.window_seconds = GPU_WINDOW_SECONDS
        else:
            self.window_seconds = max(entry.cpu_window_seconds for entry in entries)
        self._max_pool_seconds = max(_pool_seconds(codec) for codec in self.codecs)
        self.copies_waves = self.on_gpu or self._max_pool_seconds > 0

        self._device_lock = DeviceLock()
        self._cpu_codecs: dict[int, Codec] = {}
        self._cpu_codecs_lock = threading.Lock()

        self._checks: dict[int, FirstUseCheck] = {}  # The key is a codec's index.
        if check_weights and self.fast and is_switched_on():
            for codec_index, kernels in enumerate(self.list_kernels()):
                if settings[codec_index].name in CODECS:  # A plug-in has no second engine.
                    check = FirstUseCheck(settings[codec_index], self.infos[codec_index], kernels)
                    self._checks[codec_index] = check

        if try_plugins:
            self.try_plugins()

    def try_plugins(self) -> None:
        """Encode a tone, so that a plug-in that ignores `--codebooks` is refused before the job begins."""
        for codec_index, settings in enumerate(self.settings):
            is_plugin = not find_codec(settings.name).weights
            if is_plugin and settings.codebooks is not None:
                info = self.infos[codec_index]
                tone = torch.arange(max(info.min_samples, info.sample_rate)).sin() / 10
                self._run_with_retries(codec_index, [WindowAudio([tone], [info.sample_rate])], {})

    @property
    def on_gpu(self) -> bool:
        """Tell whether the host should leave its cores to the workers, and feed a GPU in large windows."""
        return self.device.type == "cuda"

    def list_kernels(self) -> list[Kernels]:
        """List the kernels that each codec runs on."""
        return [_get_kernels(codec, self.device) for codec in self.codecs]

    def wants_more(self, clips: int, seconds: float) -> bool:
        """Tell whether this much sound should wait for further windows, to be encoded in a pool with them."""
        return clips < POOL_CLIPS and seconds < self._max_pool_seconds

    def __call__(self, waves: Sequence[Wave]) -> list[list[np.ndarray]]:
        """Encode the waves as one window. Return, for each codec, one array for each wave."""
        if not waves:
            return [[] for _ in self.codecs]
        (tokens_by_codec,) = self.encode([self.take_window(Waves.from_clips(waves))])
        arrays_by_codec = []
        for tokens in tokens_by_codec:
            arrays_by_codec.append([np.ascontiguousarray(array) for array in tokens.split_by_clip()])
        return arrays_by_codec

    def take_window(self, waves: Waves) -> WindowAudio:
        """Return a window's sound in the form that `encode` takes.

        If `copies_waves` is set, the memory of `waves` is free again when this method returns. Otherwise
        that memory is in use until `encode` returns.
        """
        if self.copies_waves and waves.lengths:
            with self._on_device():  # Without this, pinning memory would start CUDA on the first GPU too.
                samples = devices.copy_for_upload(waves.samples, self.device)
        else:
            samples = torch.from_numpy(waves.samples)
        return WindowAudio(PackedClips(samples, waves.lengths), waves.rates)

    def encode(self, sounds: Sequence[WindowAudio]) -> list[list[PackedTokens]]:
        """Return, for each window's sound, the tokens of each codec. A window without clips gets `[]`."""
        results: list[dict[int, PackedTokens]] = [{} for _ in sounds]  # Each has a codec's index as its key.
        with self._on_device():
            if any(len(window) > 0 for window in sounds):
                for codec_index, check in self._checks.items():
                    check.require_agreement(_iter_waves(sounds), partial(self._encode_in_fp32, codec_index))
            for codec_indices, window_indices in self._plan_batches(sounds):
                batch = [sounds[window_index] for window_index in window_indices]
                clip_counts = [len(window) for window in batch]
                resampled: _ResampleCache = {}
                for codec_index in codec_indices:
                    tokens = self._run_with_retries(codec_index, batch, resampled)
                    for window_index, part in zip(window_indices, tokens.split(clip_counts), strict=True):
                        results[window_index][codec_index] = part
        return [[by_codec[index] for index in sorted(by_codec)] for by_codec in results]

    def _encode_in_fp32(self, codec_index: int, waves: Sequence[Wave]) -> list[np.ndarray]:
        """Return one codec's array for each wave, as the job's kernels give it in fp32.

        A lower precision changes too many codes to tell a wrong layer by, so a copy of the codec is loaded.
        """
        settings = self.settings[codec_index]
        if settings.precision != "fp32":
            kernels = self.list_kernels()[codec_index]
            (arrays,) = Encoder([replace(settings, precision="fp32", kernels=kernels.name)])(waves)
            return arrays
        window = self.take_window(Waves.from_clips(waves))
        return list(self._run_with_retries(codec_index, [window], {}).split_by_clip())

    def _plan_batches(self, windows: Sequence[WindowAudio]) -> list[tuple[list[int], list[int]]]:
        """List the batches to encode, each as the indices of its codecs and the indices of its windows.

        Only a codec that asked for a pool is sure to give the same bits in one. Such codecs get all windows
        in one batch, and the other codecs get one window at a time.
        """
        windows_with_clips = [index for index, window in enumerate(windows) if len(window) > 0]
        pooled_codecs = []
        other_codecs = []
        for codec_index, codec in enumerate(self.codecs):
            if len(windows_with_clips) > 1 and _pool_seconds(codec):
                pooled_codecs.append(codec_index)
            else:
                other_codecs.append(codec_index)
        batches = [(pooled_codecs, windows_with_clips)]
        for window_index in windows_with_clips:
            batches.append((other_codecs, [window_index]))
        return batches

    def _on_device(self) -> torch.cuda.device:
        """Return a context in which this encoder's GPU is the current one. On a CPU it does nothing."""
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def _run_with_retries(
        self,
        codec_index: int,
        windows: Sequence[WindowAudio],
        resampled: _ResampleCache,
        exclusive: bool = False,
    ) -> PackedTokens:
        """Run one codec on the windows, and try again with less whenever the device runs out of memory.

        The retries take fewer clips and smaller tiles, then keep the other lanes off the device
        (`exclusive`), and last of all use the CPU. None of these measures outlasts these clips, as the next
        clips may find the memory free again.
        """
        codec = self.codecs[codec_index]
        hold_device = self._device_lock.exclusive if exclusive else self._device_lock.shared
        try:
            with hold_device():
                return self._run(codec, self.device, windows, resampled)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            reason = first_line(error)

        # The retries come after the `except` block, because the exception's frames hold on to the tensors.
        resampled.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

        parts = _split_in_two(windows)
        is_one_clip = len(parts) == 1
        if is_one_clip and not exclusive:
            return self._run_with_retries(codec_index, windows, {}, exclusive=True)
        if not is_one_clip or (isinstance(codec, FastCodec) and codec.kernels.can_shrink()):
            with smaller_tiles():
                tokens = [self._run_with_retries(codec_index, part, {}, exclusive) for part in parts]
                return PackedTokens.concatenate(tokens)
        return self._fall_back_to_cpu(codec_index, windows[0], reason)

    def _fall_back_to_cpu(self, codec_index: int, window: WindowAudio, reason: str) -> PackedTokens:
        """Encode on the CPU a window of one clip, for which the device has no memory even when alone."""
        seconds = len(window.clips[0]) / window.rates[0]
        clip = f"one clip of {seconds:.0f} s"
        if self.device.type == "cpu":
            raise WdsprocError(f"out of memory on {clip} ({reason}): see --max-seconds")
        name = self.codecs[codec_index].info.name
        notice(f"{self.device} has no memory for {clip}, so {name} encodes it on the CPU ({reason})")
        codec = self._load_cpu_codec(codec_index)
        # A new context is outside every `smaller_tiles`, so the CPU gets tiles of the usual size.
        return Context().run(self._run, codec, _CPU, [window], {})

    def _load_cpu_codec(self, codec_index: int) -> Codec:
        """Return a copy of the codec for the CPU, which is loaded when it is first needed."""
        with self._cpu_codecs_lock:
            if codec_index not in self._cpu_codecs:
                settings = self.settings[codec_index]
                precision = "fp32" if settings.precision == "tf32" else settings.precision
                cpu_settings = replace(settings, device="cpu", precision=precision, kernels="auto")
                self._cpu_codecs[codec_index] = load_codec(cpu_settings)
            return self._cpu_codecs[codec_index]

    @torch.inference_mode()
    def _run(
        self, codec: Codec, device: torch.device, windows: Sequence[WindowAudio], resampled: _ResampleCache
    ) -> PackedTokens:
        """Make one attempt to encode the windows with one codec, and return the tokens on the host."""
        info = codec.info
        kernels = _get_kernels(codec, device)
        cache_key = (info.sample_rate, kernels.name)
        if cache_key not in resampled:
            resampled[cache_key] = self.prepare(windows, info.sample_rate, kernels)
        clips = resampled[cache_key]

        if isinstance(codec, FastCodec):
            packed = codec.encode_packed(clips)
            # This is one copy for the whole window, and the only time that the host waits for the device.
            return PackedTokens(devices.download(packed.whole), packed.lengths, packed.axis)

        precision = self.settings[0].precision if device == self.device else "fp32"
        is_plugin = not isinstance(codec, ReferenceCodec)
        with use_precision(precision, device, foreign=is_plugin):
            arrays = codec.encode(list(clips))
        settings = self.settings[self._stream_names.index(info.name)]
        return check_and_download(arrays, clips, info, settings, is_plugin=is_plugin)

    def prepare(self, windows: Sequence[WindowAudio], target: int, kernels: Kernels) -> Sequence[Tensor]:
        """Return the clips of all windows, each `[samples]` at the rate `target`, on the kernels' device."""
        rates = [rate for window in windows for rate in window.rates]
        clips: Sequence[Tensor]
        if kernels.device == _CPU and len(windows) == 1:
            clips = windows[0].clips
        else:
            clips = _pack_on_device(windows, kernels.device)

        if set(rates) == {target}:
            return clips
        if self.fast:
            return kernels.resample(clips, rates, target)
        with use_precision("fp32", kernels.device):
            return [
                resample_with_torchaudio(clip, rate, target) for clip, rate in zip(clips, rates, strict=True)
            ]


def require_valid_length(info: StreamInfo, clip: Clip, name: str) -> None:
    """Raise DataError if the clip, which messages call `name`, is too short or too long for the codec."""
    length = resampled_length(clip.samples, clip.rate, info.sample_rate)
    if length < info.min_samples:
        detail = f"{name} has {length} samples at {info.sample_rate} Hz; {info.name} needs {info.min_samples}"
        raise DataError("too_short_for_model", detail)
    if info.max_samples and length > info.max_samples:
        limit = f"{info.name} takes at most {info.max_samples / info.sample_rate:g} s: see --cut vad"
        raise DataError("too_long_for_model", f"{name} lasts {clip.seconds:.3f} s; {limit}")


def _check_settings(all_settings: Sequence[CodecSettings]) -> None:
    """Raise UsageError unless these codecs can run together."""
    if not all_settings:
        raise UsageError("choose at least one codec")
    if len({(settings.engine, settings.precision, settings.device) for settings in all_settings}) > 1:
        raise UsageError("the codecs of one run must share their engine, precision and device")
    for settings in all_settings:
        require_precision(settings)


def _iter_waves(windows: Sequence[WindowAudio]) -> Iterator[Wave]:
    """Yield each clip of the windows with its rate, without copying it."""
    for window in windows:
        for clip, rate in zip(window.clips, window.rates, strict=True):
            yield clip.numpy(), rate


def _get_kernels(codec: Codec, device: torch.device) -> Kernels:
    """Return the codec's kernels. A codec without kernels gets torch's, to resample its clips."""
    if isinstance(codec, FastCodec):
        return codec.kernels
    return Kernels(device)


def _pool_seconds(codec: Codec) -> float:
    """Return how much sound the codec wants at once from several windows, or 0 if it wants no pool."""
    if isinstance(codec, FastCodec) and codec.recurrent:
        return codec.kernels.pool_seconds
    return 0.0


def _split_in_two(windows: Sequence[WindowAudio]) -> list[Sequence[WindowAudio]]:
    """Split the batch in two for a retry. A single clip is returned whole."""
    if len(windows) > 1:
        middle = len(windows) // 2
        return [windows[:middle], windows[middle:]]
    window = windows[0]
    if len(window) > 1:
        middle = len(window) // 2
        return [[window[:middle]], [window[middle:]]]
    return [windows]


def _pack_on_device(windows: Sequence[WindowAudio], device: torch.device) -> PackedClips:
    """Copy the clips of all windows into one `[samples]` tensor on the device, without waiting for it."""
    sources = [PackedClips.of(window.clips).whole for window in windows]
    sizes = [len(source) for source in sources]
    samples = torch.empty(sum(sizes), dtype=torch.float32, device=device)
    for destination, source in zip(samples.split(sizes), sources, strict=True):
        destination.copy_(source, non_blocking=True)
    lengths = [length for window in windows for length in lengths_of(window.clips)]
    return PackedClips(samples, lengths)
