"""Loading the codecs that made a folder, in the form in which their publishers released them."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from wdsproc.codecs.devices import choose_device
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.reference import decode_to_sound, decoded_rate
from wdsproc.codecs.registry import CODECS, load_codec
from wdsproc.codecs.resample import resampled_length
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder import migration
from wdsproc.folder.recipe import StreamRecipe, list_differences
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import RecordingInfo


def require_codecs(folder_state: FolderState) -> None:
    """Raise UsageError unless `tokenize` wrote the folder, as no other job records a codec."""
    job = folder_state.recipe.job
    if job != "tokenize":
        raise UsageError(
            f"{folder_state.url} was written by `wdsproc {job}`, so it has no record of a codec to load"
        )


def reference_settings(
    folder_state: FolderState, stream_name: str, codecs: Sequence[CodecSettings], device: str | None
) -> CodecSettings:
    """Return the settings with which the folder's runs made a stream, but for the reference engine in fp32.

    `codecs` are the user's settings. They say where the weights and the centroids are, if those have moved,
    and which codecs of the user's own may be imported.
    """
    settings = _recorded_settings(folder_state, stream_name)
    user_settings = {codec.name: codec for codec in codecs}
    # A name with a colon is `module:factory`, and a folder must not decide what code is imported.
    if ":" in settings.name and settings.name not in user_settings:
        raise UsageError(
            f"{stream_name} was made by {settings.name}: if you trust it, pass --codec {settings.name}"
        )

    # An earlier release may have recorded a plug-in under a name that is no longer the plug-in's.
    stream_recipe = folder_state.recipe.streams[stream_name]
    for codec_name in user_settings:
        stream_recipe = migration.upgrade_codec_name(stream_recipe, codec_name)
    if stream_recipe.codec in user_settings:
        settings = replace(settings, name=stream_recipe.codec)

    override = user_settings.get(settings.name, CodecSettings())
    return replace(
        settings,
        weights=override.weights or settings.weights,
        kmeans=override.kmeans or settings.kmeans,
        allow_pickle=override.allow_pickle,
        engine="reference",
        precision="fp32",
        kernels="auto",
        device=device,
        **migration.read_recorded_options(stream_recipe),
    )


def _recorded_settings(folder_state: FolderState, stream_name: str) -> CodecSettings:
    """Return the codec's settings from the latest run that made the stream."""
    for run in folder_state.runs:
        if stream_name in run.codecs:
            record = run.codecs[stream_name]
            known_names = [field.name for field in fields(CodecSettings) if field.name in record]
            return CodecSettings(**{name: record[name] for name in known_names})
    raise UsageError(f"{folder_state.url} has no run record that says how {stream_name} was made")


def require_same_model(folder_state: FolderState, info: StreamInfo, settings: CodecSettings) -> None:
    """Raise UsageError unless a loaded codec fits the folder's recipe in everything but its precision."""
    stored_recipe = folder_state.recipe.streams.get(info.name)
    precision = "fp32"
    if stored_recipe:
        stored_recipe = migration.upgrade_codec_name(stored_recipe, settings.name)
        precision = stored_recipe.precision
    loaded_recipe = StreamRecipe.from_codec(info, replace(settings, precision=precision))
    mismatches = list_differences(stored_recipe, loaded_recipe)
    if mismatches:
        raise UsageError(f"{settings.weights} is not what made {info.name}: {mismatches[0]}; see --weights")


def may_have_decoder(folder_state: FolderState, stream_name: str) -> bool:
    """Tell, without loading the stream's codec, whether it is of a kind that can have a decoder."""
    entry = CODECS.get(folder_state.recipe.streams[stream_name].codec)
    return entry is None or entry.has_decoder


class Vocoder:
    """The publisher's decoder for one stream of a folder, which turns stored codes back into sound.

    Not every codec has a decoder, so ask `can_decode` before using `decode` or `rate`.
    """

    def __init__(
        self, folder_state: FolderState, stream_name: str, codecs: Sequence[CodecSettings], device: str | None
    ) -> None:
        self._codec = None
        if may_have_decoder(folder_state, stream_name):
            settings = reference_settings(folder_state, stream_name, codecs, device)
            self._codec = load_codec(settings)
            require_same_model(folder_state, self._codec.info, settings)
            self.rate = decoded_rate(self._codec)
            self._device = choose_device(device)

    @property
    def can_decode(self) -> bool:
        return getattr(self._codec, "decode", None) is not None

    def decode(self, codes: np.ndarray, recording: RecordingInfo) -> np.ndarray:
        """Turn `[codebooks, frames]` into float32 `[samples]`, no longer than the recording was."""
        wave = decode_to_sound(self._codec, codes, self._device)
        return wave[: resampled_length(recording.samples, recording.rate, self.rate)]
