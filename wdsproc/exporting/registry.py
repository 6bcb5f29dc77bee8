"""The formats that `export` writes.

To add one, write a subclass of `Format` in a module of `formats/`, as `formats/base.py` explains. Then add a
line to `FORMATS` that gives the name for `--format`, and the class as "module:Class":

    "frames": FormatEntry(codes="frame_counts:FrameCounts"),

Nothing else lists the formats. Their modules are imported only when they are used, since `--help` must not
import numpy.
"""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsproc.exporting.formats.base import Format


@dataclass(frozen=True)
class FormatEntry:
    """The classes behind one name of `--format`. An entry has either class, or both.

    Attributes:
        codes: The class that writes codes or features, without `--template`.
        rows: The class that writes a language model's rows, with `--template`. It subclasses `Templated`.
    """

    codes: str | None = None
    rows: str | None = None

    def load(self, with_template: bool) -> "type[Format[Any]]":
        """Import and return the class for an export with or without a template.

        An entry with one class returns it either way. The check of its options then says what is wrong.
        """
        target = self.codes or self.rows
        if with_template and self.rows:
            target = self.rows
        module_name, class_name = str(target).split(":")
        return getattr(importlib.import_module(f"wdsproc.exporting.formats.{module_name}"), class_name)


FORMATS = {
    "npy": FormatEntry(codes="npy:Npy"),
    "fairseq": FormatEntry(codes="fairseq:Fairseq"),
    "parquet": FormatEntry(codes="parquet:CodeParquet", rows="row_parquet:RowParquet"),
    "megatron": FormatEntry(rows="megatron:Megatron"),
    "memmap": FormatEntry(rows="memmap:Memmap"),
    "neutts": FormatEntry(codes="trainers:NeuTts"),
    "qwen3tts": FormatEntry(codes="trainers:Qwen3Tts"),
    "omnivoice": FormatEntry(codes="omnivoice:OmniVoice"),
    "cosyvoice": FormatEntry(codes="cosyvoice:CosyVoice"),
}
DEFAULT_WITH_TEMPLATE = "parquet"


def describe_formats() -> str:
    """Return the help text of `--format`."""
    code_formats = [name for name, entry in FORMATS.items() if entry.codes]
    row_formats = [name for name, entry in FORMATS.items() if entry.rows]
    row_formats[row_formats.index(DEFAULT_WITH_TEMPLATE)] += " (default)"
    return f"{_join_with_or(code_formats)}; with --template, {_join_with_or(row_formats)}"


def _join_with_or(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
