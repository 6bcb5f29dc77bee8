"""Turn corpora and WebDataset shards of audio into shards of tokens, and check and repair shards.

The main path is `tokenize`, which fills a folder with tokens, and then `load` or `export`, which bring them
to a trainer. Read `tokenizing/pipeline.py` first for the way of a sample, and then `runtime/driver.py` for
the life of a run.

The names in `__all__`, and `wdsproc.stages`, are the public API. Each is imported on first use, so that
`import wdsproc` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wdsproc.core.version import VERSION as __version__

if TYPE_CHECKING:
    from wdsproc.checking.job import CheckReport, check
    from wdsproc.checking.repairing import repair
    from wdsproc.codecs.protocol import Codec, StreamInfo
    from wdsproc.codecs.registry import load_codec
    from wdsproc.codecs.settings import CodecSettings
    from wdsproc.core.errors import DataError, TransferError, UsageError, WdsprocError
    from wdsproc.core.problems import Problem
    from wdsproc.corpus.settings import CorpusSettings
    from wdsproc.exporting.job import export
    from wdsproc.folder.summary import Summary
    from wdsproc.inspecting.listening import listen
    from wdsproc.inspecting.reporting import report
    from wdsproc.inspecting.sounds import recordings
    from wdsproc.inspecting.statuses import status
    from wdsproc.inspecting.verifying import VerifyReport, verify
    from wdsproc.packing.job import pack
    from wdsproc.runtime.settings import RunSettings
    from wdsproc.samples.selection import Selection
    from wdsproc.sequences.template import Template
    from wdsproc.storage.sources import Transfer
    from wdsproc.tokenizing.clustering import kmeans
    from wdsproc.tokenizing.demos import demo
    from wdsproc.tokenizing.job import tokenize
    from wdsproc.tokenizing.single import AudioTokenizer
    from wdsproc.training.reader import load

# The public names, by the module from which `__getattr__` imports them.
_NAMES_BY_MODULE = {
    "codecs.protocol": ("Codec", "StreamInfo"),
    "codecs.registry": ("load_codec",),
    "codecs.settings": ("CodecSettings",),
    "core.errors": ("DataError", "TransferError", "UsageError", "WdsprocError"),
    "core.problems": ("Problem",),
    "corpus.settings": ("CorpusSettings",),
    "training.reader": ("load",),
    "checking.job": ("CheckReport", "check"),
    "tokenizing.clustering": ("kmeans",),
    "tokenizing.demos": ("demo",),
    "exporting.job": ("export",),
    "inspecting.listening": ("listen",),
    "packing.job": ("pack",),
    "checking.repairing": ("repair",),
    "inspecting.reporting": ("report",),
    "runtime.settings": ("RunSettings",),
    "inspecting.statuses": ("status",),
    "tokenizing.job": ("tokenize",),
    "tokenizing.single": ("AudioTokenizer",),
    "inspecting.verifying": ("VerifyReport", "verify"),
    "folder.summary": ("Summary",),
    "samples.selection": ("Selection",),
    "sequences.template": ("Template",),
    "inspecting.sounds": ("recordings",),
    "storage.sources": ("Transfer",),
}
__all__ = [
    "AudioTokenizer", "CheckReport", "Codec", "CodecSettings", "CorpusSettings", "DataError", "Problem",
    "RunSettings", "Selection", "StreamInfo", "Summary", "Template", "Transfer", "TransferError",
    "UsageError", "VerifyReport", "WdsprocError", "__version__", "check", "demo", "export", "kmeans",
    "listen", "load", "load_codec", "pack", "recordings", "repair", "report", "status", "tokenize", "verify",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import a public name from its module. Python calls this for any name that the package lacks."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"wdsproc.{module}"), name)
    raise AttributeError(f"module 'wdsproc' has no attribute {name!r}")
