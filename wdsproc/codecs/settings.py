"""What to ask of a codec. Importing this does not import torch."""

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


class Option(NamedTuple):
    """A setting that only some codecs have: how to read it, what to call its value, and what it does."""

    parse: Callable[[str], Any]
    value: str
    about: str


def _yes_or_no(text: str) -> bool:
    return ("no", "yes").index(text) == 1


_KINDS: dict[Any, tuple[type, str]] = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    _yes_or_no: (bool, "True or False"),
}
CODEC_OPTIONS = {
    "weights": Option(str, "PATH_OR_REPO", "a folder, file or Hub repository (default: the publisher's)"),
    "codebooks": Option(
        int, "N", f"codebooks to keep (default {DEFAULT_CODEBOOKS} for mimi and encodec at 24 kHz, else all)"
    ),
    "bandwidth": Option(float, "KBPS", "at 24 kHz 1.5, 3, 6, 12 or 24, in place of --codebooks"),
    "layer": Option(int, "N", f"the layer, counted from 1 (default {DEFAULT_LAYER})"),
    "max_chunk": Option(int, "SAMPLES", f"encode in chunks of this (default {DEFAULT_MAX_CHUNK})"),
    "normalize": Option(_yes_or_no, "yes|no", "normalize each waveform (default: as the model was trained)"),
    "normalize_eps": Option(float, "EPS", "added to the variance (default 1e-5 for Large, 1e-7 for Base)"),
    "full_attention": Option(_yes_or_no, "", "attend to all earlier sound, not only to the last 10 s"),
    "float16": Option(_yes_or_no, "", "store features as float16"),
    "kmeans": Option(str, "FILE", "write units with these centroids, in place of features"),
}


@dataclass(frozen=True)
class CodecSettings:
    """One codec and how to run it. `None` takes the codec's default.

    `device=None` is the local rank's GPU if there is one. A codec's factory always gets a device.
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

    def __post_init__(self) -> None:
        for setting, choices in (("engine", ENGINES), ("precision", PRECISIONS), ("kernels", KERNELS)):
            if getattr(self, setting) not in choices:
                raise UsageError(f"--{setting} must be one of {', '.join(choices)}")
        for option, (parse, *_) in CODEC_OPTIONS.items():
            value, kind = getattr(self, option), _KINDS.get(parse)
            if kind and value is not None and not (isinstance(value, kind[0]) or value in (True, False)):
                raise UsageError(f"{option} must be {kind[1]}, not {value!r}")
            if isinstance(value, (int, float)) and not value >= 0:
                raise UsageError(f"--{option.replace('_', '-')} must be 0 or more, not {value:g}")
        if self.engine == "reference" and self.kernels not in ("auto", "torch"):
            raise UsageError(f"--kernels {self.kernels} is for the fast engine, not --engine reference")

    def codebooks_within(self, available: int, default: int | None = DEFAULT_CODEBOOKS) -> int:
        """A `default` of None is all of them."""
        wanted = min(default or available, available) if self.codebooks is None else self.codebooks
        if not 1 <= wanted <= available:
            raise UsageError(f"--codebooks must be 1 to {available} for {self.name}, not {wanted}")
        return wanted
