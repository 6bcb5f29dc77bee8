"""Loading the codecs that made a folder, as their publishers have them."""

import io
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np
import soundfile

from wdsproc.codecs.devices import choose
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.reference import decoded_rate, decoded_sound
from wdsproc.codecs.registry import FEATURE_CODECS, load_codec
from wdsproc.codecs.resample import resampled_length
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder import migration
from wdsproc.folder.recipe import StreamRecipe, differences
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import Recording


def require_codecs(folder_state: FolderState) -> None:
    if (job := folder_state.recipe.job) != "tokenize":
        raise UsageError(
            f"{folder_state.url} was written by `wdsproc {job}`, so it has no record of a codec to load"
        )


def reference_settings(
    folder_state: FolderState, stream: str, codecs: Sequence[CodecSettings], device: str | None
) -> CodecSettings:
    """The reference engine in fp32, set as the folder's runs were. `codecs` can say where files are now."""
    stored, given = (
        next((run.codecs[stream] for run in folder_state.runs if stream in run.codecs), None),
        {c.name: c for c in codecs},
    )
    if stored is None:
        raise UsageError(f"{folder_state.url} has no run record that says how {stream} was made")
    settings = CodecSettings(
        **{each.name: stored[each.name] for each in fields(CodecSettings) if each.name in stored}
    )
    if ":" in settings.name and settings.name not in given:  # a folder must not decide what code we import
        raise UsageError(
            f"{stream} was made by {settings.name}: if you trust it, pass --codec {settings.name}"
        )
    recorded = folder_state.recipe.streams[stream]
    for name in given:
        recorded = migration.under_todays_name(recorded, name)
    if recorded.codec in given:
        settings = replace(settings, name=recorded.codec)
    override = given.get(settings.name, CodecSettings())
    return replace(
        settings,
        weights=override.weights or settings.weights,
        kmeans=override.kmeans or settings.kmeans,
        allow_pickle=override.allow_pickle,
        engine="reference",
        precision="fp32",
        kernels="auto",
        device=device,
        **migration.recorded_options(recorded),
    )


def require_same_model(folder_state: FolderState, info: StreamInfo, settings: CodecSettings) -> None:
    stored = folder_state.recipe.streams.get(info.name)
    if stored:
        stored = migration.under_todays_name(stored, settings.name)
    ours = StreamRecipe.of(info, replace(settings, precision=stored.precision if stored else "fp32"))
    if found := differences(stored, ours):
        raise UsageError(f"{settings.weights} is not what made {info.name}: {found[0]}; see --weights")


def may_decode(folder_state: FolderState, stream: str) -> bool:
    return folder_state.recipe.streams[stream].codec not in FEATURE_CODECS


class Vocoder:
    """The publisher's decoder for one stream of a folder. It is false if the codec has none."""

    def __init__(
        self, folder_state: FolderState, stream: str, codecs: Sequence[CodecSettings], device: str | None
    ) -> None:
        self._codec = None
        if may_decode(folder_state, stream):
            settings = reference_settings(folder_state, stream, codecs, device)
            self._codec = load_codec(settings)
            require_same_model(folder_state, self._codec.info, settings)
            self.rate, self.device = decoded_rate(self._codec), choose(device)

    def __bool__(self) -> bool:
        return getattr(self._codec, "decode", None) is not None

    def __call__(self, codes: np.ndarray, source: Recording) -> np.ndarray:
        """`[codebooks, frames]` to `[samples]`, no longer than the recording was."""
        wave = decoded_sound(self._codec, codes, self.device)
        return wave[: resampled_length(source.samples, source.rate, self.rate)]


def wav_bytes(wave: np.ndarray, rate: int) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, wave.clip(-1, 1), rate, "PCM_16", format="WAV")
    return buffer.getvalue()
