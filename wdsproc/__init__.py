"""Turn WebDataset shards of audio into shards of tokens, and check and repair shards.

The names in `__all__`, and `wdsproc.stages`, are the public API. Each is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wdsproc.core.version import VERSION as __version__

if TYPE_CHECKING:
    from wdsproc.codecs.protocol import Codec, StreamInfo
    from wdsproc.codecs.registry import load_codec
    from wdsproc.codecs.settings import CodecSettings
    from wdsproc.core.errors import DataError, TransferError, UsageError, WdsprocError
    from wdsproc.core.problems import Problem
    from wdsproc.formats.reader import load
    from wdsproc.jobs.checking import CheckReport, check
    from wdsproc.jobs.clustering import kmeans
    from wdsproc.jobs.demos import demo
    from wdsproc.jobs.exporting import export
    from wdsproc.jobs.listening import listen
    from wdsproc.jobs.packing import pack
    from wdsproc.jobs.repairing import repair
    from wdsproc.jobs.reporting import report
    from wdsproc.jobs.settings import RunSettings
    from wdsproc.jobs.statuses import status
    from wdsproc.jobs.tokenizing import tokenize
    from wdsproc.jobs.verifying import VerifyReport, verify
    from wdsproc.output.summary import Summary
    from wdsproc.samples.selection import Selection
    from wdsproc.shards.sources import Transfer

_HOMES = {
    "codecs.protocol": ("Codec", "StreamInfo"),
    "codecs.registry": ("load_codec",),
    "codecs.settings": ("CodecSettings",),
    "core.errors": ("DataError", "TransferError", "UsageError", "WdsprocError"),
    "core.problems": ("Problem",),
    "formats.reader": ("load",),
    "jobs.checking": ("CheckReport", "check"),
    "jobs.clustering": ("kmeans",),
    "jobs.demos": ("demo",),
    "jobs.exporting": ("export",),
    "jobs.listening": ("listen",),
    "jobs.packing": ("pack",),
    "jobs.repairing": ("repair",),
    "jobs.reporting": ("report",),
    "jobs.settings": ("RunSettings",),
    "jobs.statuses": ("status",),
    "jobs.tokenizing": ("tokenize",),
    "jobs.verifying": ("VerifyReport", "verify"),
    "output.summary": ("Summary",),
    "samples.selection": ("Selection",),
    "shards.sources": ("Transfer",),
}
__all__ = [
    "CheckReport", "Codec", "CodecSettings", "DataError", "Problem", "RunSettings", "Selection", "StreamInfo",
    "Summary", "Transfer", "TransferError", "UsageError", "VerifyReport", "WdsprocError", "__version__",
    "check", "demo", "export", "kmeans", "listen", "load", "load_codec", "pack", "repair", "report", "status",
    "tokenize", "verify",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"wdsproc.{module}"), name)
    raise AttributeError(f"module 'wdsproc' has no attribute {name!r}")
