"""The formats that `export` writes."""

from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.formats.fairseq import Fairseq
from wdsproc.exporting.formats.megatron import Megatron
from wdsproc.exporting.formats.memmap import Memmap
from wdsproc.exporting.formats.npy import Npy
from wdsproc.exporting.formats.parquet import CodeParquet
from wdsproc.exporting.formats.row_parquet import RowParquet
from wdsproc.exporting.formats.trainers import NeuTts, Qwen3Tts

FORMATS: dict[str, type[Format]] = {
    "npy": Npy,
    "fairseq": Fairseq,
    "parquet": CodeParquet,
    "megatron": Megatron,
    "memmap": Memmap,
    "neutts": NeuTts,
    "qwen3tts": Qwen3Tts,
}
WITH_A_TEMPLATE = FORMATS | {"parquet": RowParquet}
