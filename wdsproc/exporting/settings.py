"""The options that only some export formats take."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from wdsproc.sequences.vocabulary import TokenizerSource

if TYPE_CHECKING:
    from wdsproc.storage.lists import Shards


@dataclass(frozen=True)
class FormatOptions:
    """The flags of the same names. A format lists those that it takes in its `OPTIONS`.

    Attributes:
        parts: The number of sets of files for each split, in fairseq's format. For OmniVoice and
            CosyVoice, it is the least number of files.
        codebook_first: Whether parquet's codes are `[codebooks, frames]`, and not `[frames, codebooks]`.
        template: The name of a built-in template, or the path of a template's file.
        tokenizer: The tokenizer of the language model to be trained.
        length: The greatest number of ids in a row. Longer samples are left out.
        pack: Whether several samples share a row of `length`.
        prompt_from: The field, such as `speaker`, by which each sample gets another as its voice prompt.
        turns_of: The field whose value the turns of a conversation share.
        ref_audio: The path of the recording that Qwen3-TTS takes as the voice of all samples.
        sources: Where the input of `tokenize` is, if it has moved. It changes no byte of an export, so it
            stays out of the `repr` by which exports are compared.
    """

    parts: int = 1
    codebook_first: bool = False
    template: str | os.PathLike[str] | None = None
    tokenizer: TokenizerSource | None = None
    length: int | None = None
    pack: bool = False
    prompt_from: str | None = None
    turns_of: str | None = None
    ref_audio: str | None = None
    sources: "Shards | None" = field(default=None, repr=False)
