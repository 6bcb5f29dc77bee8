"""Turning a template's codes back into sound, with the very codec and weights that made them.

Codes mean nothing to other weights, which would give noise without any error. So the weights that are loaded
must have the hash in the recipe.
"""

from dataclasses import replace

import numpy as np
from msgspec import Struct

from wdsproc.codecs.devices import choose_device
from wdsproc.codecs.reference import decode_to_sound, decoded_rate, no_decoder_error
from wdsproc.codecs.registry import CODECS, load_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder.recipe import StreamRecipe
from wdsproc.folder.state import FolderState
from wdsproc.folder.streams import Stream


class CodecRecord(Struct, frozen=True):
    """What made the codes of some rows. An export stores these fields in `template.json`.

    Attributes:
        recipe: The stream's recipe. It is None for packed codes, of which no codec is known.
        weights: Where the job found the weights, if a run has recorded that.
    """

    recipe: StreamRecipe | None = None
    weights: str | None = None

    @classmethod
    def from_folder(cls, folder_state: FolderState, stream: Stream) -> "CodecRecord":
        for run in folder_state.runs:  # The latest run comes first.
            if stream.kind in run.codecs:
                return cls(recipe=stream.recipe, weights=run.codecs[stream.kind].get("weights"))
        return cls(recipe=stream.recipe)


class Decoder:
    """The publisher's decoder for the codes of a `CodecRecord`.

    `given` are the user's settings, which say where the weights are now, or which codec made packed codes.

    Attributes:
        sample_rate: The rate of the sound that it gives.
    """

    def __init__(self, record: CodecRecord, codebooks: int, given: CodecSettings | None) -> None:
        settings = _choose_settings(record, codebooks, given)
        self._codec = load_codec(settings)
        if record.recipe and self._codec.info.weights_sha256 != record.recipe.weights_sha256:
            raise UsageError(
                f"{settings.weights or 'the default weights'} did not make these codes: say where those "
                f"weights are with codec=CodecSettings({record.recipe.codec!r}, weights=PATH)"
            )
        if getattr(self._codec, "decode", None) is None:
            raise no_decoder_error(settings.name)
        self.sample_rate = decoded_rate(self._codec)
        self._device = choose_device(settings.device)

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        """Turn `[codebooks, frames]` into mono float32 `[samples]`."""
        return decode_to_sound(self._codec, codes, self._device)


class LazyDecoder:
    """Loads a `Decoder` on first use, and again if other settings are given."""

    def __init__(self, record: CodecRecord, codebooks: int) -> None:
        self._record = record
        self._codebooks = codebooks
        self._decoder: Decoder | None = None
        self._settings: CodecSettings | None = None

    def load(self, settings: CodecSettings | None) -> Decoder:
        if self._decoder is None or settings not in (None, self._settings):
            self._decoder = Decoder(self._record, self._codebooks, given=settings)
            self._settings = settings
        return self._decoder


def _choose_settings(record: CodecRecord, codebooks: int, given: CodecSettings | None) -> CodecSettings:
    """Complete the user's settings from the record, for the reference engine."""
    settings = given
    if settings is None:
        if record.recipe is None:
            raise UsageError("no recipe says which codec made these codes: name it with codec=")
        name = record.recipe.codec
        # A name with a colon is `module:factory`, and stored files must not decide what code is imported.
        if ":" in name:
            raise UsageError(f"these codes were made by {name}: if you trust it, pass codec={name!r}")
        settings = CodecSettings(name)

    entry = CODECS.get(settings.name)
    if entry and not entry.has_decoder:
        raise no_decoder_error(settings.name)
    if entry and "codebooks" in entry.options:
        settings = replace(settings, codebooks=codebooks, bandwidth=None)
    weights = settings.weights or record.weights
    return replace(settings, weights=weights, engine="reference", kernels="auto", precision="fp32")
