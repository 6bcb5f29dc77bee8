"""Folders of made-up tokens, through the writer that `tokenize` uses, and a tokenizer of Llama 3's shape."""

import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import wdsproc
from wdsproc.folder.guard import Guard, GuardPlan
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe, StreamRecipe
from wdsproc.folder.sink import ShardSink, WriterIdentity
from wdsproc.samples.events import Sample, ShardEnd
from wdsproc.storage.sources import Source
from wdsproc.tar.scanner import Member

# The rate, frames a second, codebooks and their size.
_CODECS = {
    "mimi": (24000, 12.5, 8, 2048),
    "dac": (44100, 44100 / 512, 9, 1024),
    "encodec": (32000, 50, 4, 2048),
    "snac": (24000, 24000 / 2048, 7, 4096),
    "xcodec2": (16000, 50, 1, 65536),
    "neucodec": (16000, 50, 1, 65536),
    "qwen3tts": (24000, 12.5, 16, 2048),
    "higgs": (24000, 25, 8, 1024),
    "s3": (16000, 25, 1, 6561),
}
Made = tuple[str, dict[str, Any], np.ndarray]
"""A key, its JSON and its codes."""


def random_codes(codec: str, seconds: float, random: np.random.Generator) -> np.ndarray:
    _, frame_rate, books, size = _CODECS[codec]
    return random.integers(
        0, size, (books, max(round(seconds * frame_rate), 1)), np.int32 if size >> 16 else np.int16
    )


def write_folder(
    out: Path,
    codec: str,
    shards: Mapping[str, Iterable[Made]],
    clip: np.ndarray | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    rate, frame_rate, books, size = _CODECS[codec]
    settings = {"codebooks": books, **(settings or {})}
    info = wdsproc.StreamInfo(codec, rate, frame_rate, codebook_size=size, settings=settings)
    streams = {codec: StreamRecipe.from_codec(info, wdsproc.CodecSettings(codec))}
    folder = OutputFolder(out, wdsproc.Transfer())
    folder.check_recipe(Recipe.for_tokens(wdsproc.Selection(clip=clip is not None), streams), create=True)
    for name, samples in shards.items():
        with closing(ShardSink(folder.store, Source("", 0, name), WriterIdentity("", 0), 0)) as sink:
            for key, metadata, codes in samples:
                sample = Sample(key, 0, {"json": Member(f"{key}.json", 0, 0, json.dumps(metadata).encode())})
                sample.arrays = ({} if clip is None else {"clip.npy": clip}) | {f"{codec}.npy": codes}
                sample.frames = {f"{codec}.npy": codes.shape[1]}
                sink.add(sample)
            sink.publish(ShardEnd(0), Guard(folder.store, GuardPlan()))
    folder.update_overviews()
    return out


def byte_tokenizer(folder: Path, size: int = 256, as_llama: bool = False) -> str:
    """One token for each byte, filled up to `size`. Llama 3 has 128,000, and 256 special ones after those."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    size = 128000 if as_llama else size
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"filler{n}" for n in range(size - 256))]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    special = {0: "<|begin_of_text|>", 9 if as_llama else 1: "<|eot_id|>"}
    backend.add_special_tokens([special.get(n, f"<|reserved_{n}|>") for n in range(256 if as_llama else 2)])
    backend.post_processor = processors.TemplateProcessing(
        f"{special[0]} $A", special_tokens=[(special[0], size)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token="<|eot_id|>"
    ).save_pretrained(folder)
    return str(folder)
