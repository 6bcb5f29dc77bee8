"""The options that belong to one format or another."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FormatOptions:
    parts: int = 1
    codebook_first: bool = False
    template: Any = None
    tokenizer: Any = None
    length: int | None = None
    pack: bool = False
    ref_audio: str | None = None
