"""The `Template` of rows that keep frames whole."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.frames.csm import CsmLayout
from wdsproc.sequences.frames.delayed import DelayedLayout
from wdsproc.sequences.frames.layout import FrameLayout, FrameRecord, Turn
from wdsproc.sequences.frames.moshi import MoshiLayout
from wdsproc.sequences.frames.spec import CsmSpec, DelayedSpec, MoshiSpec
from wdsproc.sequences.template import Template
from wdsproc.sequences.vocabulary import load_tokenizer

_LAYOUTS: dict[type, Any] = {DelayedSpec: DelayedLayout, CsmSpec: CsmLayout, MoshiSpec: MoshiLayout}


def make_layout(record: FrameRecord, tokenizer: Any) -> FrameLayout:
    """Return the layout for the template's kind."""
    return _LAYOUTS[type(record.spec)](record, tokenizer)


class GenerateArguments(dict[str, Any]):
    """The arguments of `model.generate(**arguments)`."""

    def to(self, device: Any) -> "GenerateArguments":
        """Return the same arguments with their tensors on this device."""
        moved = {name: value.to(device) for name, value in self.items() if hasattr(value, "to")}
        return GenerateArguments(self | moved)


class FrameTemplate(Template):
    """A template whose rows are arrays of frames. Its context is a `Turn` for each earlier turn."""

    RECORD = FrameRecord

    def __init__(self, layout: FrameLayout, codec_record: CodecRecord, length: int | None) -> None:
        super().__init__(layout.record, codec_record, length)
        self._layout = layout

    @classmethod
    def from_export(
        cls, record: FrameRecord, codec_record: CodecRecord, stored: dict[str, Any], tokenizer_folder: Path
    ) -> "FrameTemplate":
        """Build the template of an export. `stored` is all of its `template.json`."""
        tokenizer = load_tokenizer(tokenizer_folder) if record.has_tokenizer else None
        return cls(make_layout(record, tokenizer), codec_record, length=stored.get("length"))

    @property
    def tokenizer(self) -> Any:
        return self._layout.tokenizer

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return self._layout.stack(rows, self._length)

    def prepare_model(self, model: Any) -> Any:
        self._layout.prepare_model(model)
        return model

    def prompt(self, text: str | None = None, codes: Any = None, **fields: Any) -> GenerateArguments:
        """Return the arguments of `model.generate`, as a batch of one."""
        import torch

        arguments = GenerateArguments(self._layout.build_prompt(self._context, text, codes, fields))
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                arguments[name] = torch.from_numpy(value.astype(np.int64, order="C"))[None]
        return arguments

    def codes(self, ids: Any, *, trim: bool = False) -> np.ndarray:
        frames = self._layout.find_codes(ids, self._context, trim)
        return np.ascontiguousarray(frames.T)

    def _make_turn(self, text: str | None, codes: Any, fields: dict[str, Any]) -> Turn:
        return self._layout.make_turn(text, codes, fields)
