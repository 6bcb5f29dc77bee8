"""The settings that choose a codec and say how to run it. Importing this module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from wdsproc.core.errors import UsageError

ENGINES = ("fast", "reference")
KERNELS = ("auto", "torch", "native", "triton")
PRECISIONS = ("fp32", "tf32", "bf16")
RESAMPLER = "torchaudio.functional.resample: sinc_interp_hann, lowpass_filter_width 6, rolloff 0.99"
DEFAULT_CODEBOOKS = 8
DEFAULT_LAYER = 9
DEFAULT_MAX_CHUNK = 1_600_000
UNLIMITED_WINDOW = 1 << 23  # No clip has this many steps, so attention over this window sees all of it.


class Option(NamedTuple):
    """A setting that only some codecs have, as the command line offers it."""

    parse: Callable[[str], Any]  # Reads the flag's text, or raises ValueError.
    metavar: str  # What `--help` calls the value. It is empty for a flag that needs no value.
    help_text: str  # The text for `--help`.
    negation_text: str = ""  # If there is one, the switch also has a `--no-` form, with this text.


def _parse_yes_or_no(text: str) -> bool:
    if text not in ("yes", "no"):
        raise ValueError(text)
    return text == "yes"


CODEC_OPTIONS = {
    "weights": Option(str, "PATH_OR_REPO", "a folder, file or Hub repository (default: the publisher's)"),
    "codebooks": Option(
        int, "N", f"codebooks to keep (default {DEFAULT_CODEBOOKS} for mimi and encodec at 24 kHz, else all)"
    ),
    "bandwidth": Option(float, "KBPS", "at 24 kHz 1.5, 3, 6, 12 or 24, in place of --codebooks"),
    "layer": Option(int, "N", f"the layer, counted from 1 (default {DEFAULT_LAYER})"),
    "max_chunk": Option(int, "SAMPLES", f"encode in chunks of this (default {DEFAULT_MAX_CHUNK})"),
    "normalize": Option(
        _parse_yes_or_no, "yes|no", "normalize each waveform (default: as the model was trained)"
    ),
    "normalize_eps": Option(float, "EPS", "added to the variance (default 1e-5 for Large, 1e-7 for Base)"),
    "full_attention": Option(
        _parse_yes_or_no,
        "",
        "attend to all earlier sound (the default)",
        negation_text="attend only to the last 10 s",
    ),
    "whole_frames": Option(
        _parse_yes_or_no,
        "",
        "fill each clip with zeros up to a whole frame",
        negation_text="leave its length as it is (the default)",
    ),
    "float16": Option(_parse_yes_or_no, "", "store features as float16"),
    "kmeans": Option(str, "FILE", "write units with these centroids, in place of features"),
}

# For an option with one of these parsers: the type that a caller from Python must give, and its description.
_TYPE_BY_PARSER: dict[Callable[[str], Any], tuple[type, str]] = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    _parse_yes_or_no: (bool, "True or False"),
}


@dataclass(frozen=True)
class CodecSettings:
    """One codec and how to run it. A setting that is None takes the codec's default.

    Attributes:
        name: A built-in codec, a plug-in, or a `module:factory`.
        weights: A folder, a file or a Hub repository.
        codebooks: How many codebooks to keep.
        bandwidth: EnCodec's bandwidth in kbit/s, in place of `codebooks`.
        layer: The layer whose features are taken, counted from 1.
        max_chunk: A longer clip is encoded in chunks of this many samples.
        normalize: Whether each waveform is normalized first.
        float16: Whether features are stored as float16.
        kmeans: A file of centroids, with which units are written in place of features.
        allow_pickle: Whether that file may be a pickle, which can run any code.
        engine: "fast" for wdsproc's own layers, or "reference" for the publisher's model.
        precision: One of `PRECISIONS`.
        device: None is the local rank's GPU if there is one. A codec's factory always gets a device.
        kernels: One of `KERNELS`, on which the fast engine runs.
        full_attention: Whether the model attends to all earlier sound. None stands for True.
        normalize_eps: What is added to a waveform's variance when it is normalized.
        whole_frames: Whether each clip is filled with zeros up to a whole frame before the model sees it.
    """

    name: str = "mimi"
    weights: str | None = None
    codebooks: int | None = None
    bandwidth: float | None = None
    layer: int | None = None
    max_chunk: int | None = None
    normalize: bool | None = None
    float16: bool | None = None
    kmeans: str | None = None
    allow_pickle: bool = False
    engine: str = "fast"
    precision: str = "fp32"
    device: str | None = None
    kernels: str = "auto"
    full_attention: bool | None = None
    normalize_eps: float | None = None
    whole_frames: bool | None = None

    def __post_init__(self) -> None:
        for setting, choices in (("engine", ENGINES), ("precision", PRECISIONS), ("kernels", KERNELS)):
            if getattr(self, setting) not in choices:
                raise UsageError(f"--{setting} must be one of {', '.join(choices)}")
        for name, option in CODEC_OPTIONS.items():
            _check_option(name, option, getattr(self, name))
        if self.engine == "reference" and self.kernels not in ("auto", "torch"):
            raise UsageError(f"--kernels {self.kernels} is for the fast engine, not --engine reference")

    def codebooks_within(self, available: int, default: int | None = DEFAULT_CODEBOOKS) -> int:
        """Return how many of the model's `available` codebooks to keep. A `default` of None keeps all."""
        if self.codebooks is not None:
            codebooks = self.codebooks
        elif default:
            codebooks = min(default, available)
        else:
            codebooks = available
        if not 1 <= codebooks <= available:
            raise UsageError(f"--codebooks must be 1 to {available} for {self.name}, not {codebooks}")
        return codebooks


def _check_option(name: str, option: Option, value: Any) -> None:
    """Raise UsageError if `value` has the wrong type for this option, or is negative."""
    if value is None:
        return
    if option.parse in _TYPE_BY_PARSER:
        expected_type, description = _TYPE_BY_PARSER[option.parse]
        # The second test lets 0, 1 and numpy's booleans stand for False and True.
        if not isinstance(value, expected_type) and value not in (True, False):
            raise UsageError(f"{name} must be {description}, not {value!r}")
    if isinstance(value, (int, float)) and not value >= 0:  # Unlike `value < 0`, this also catches NaN.
        raise UsageError(f"--{name.replace('_', '-')} must be 0 or more, not {value:g}")
