"""The main job on the example shards that ship in the package."""

import os
from pathlib import Path

from wdsproc.codecs.settings import CodecSettings
from wdsproc.jobs.settings import RunSettings
from wdsproc.jobs.tokenizing import Codecs, tokenize
from wdsproc.output.summary import Summary

EXAMPLES = Path(__file__).parent.parent / "examples"


def demo(out: str | os.PathLike[str], codecs: Codecs = CodecSettings(), *, progress: bool = False) -> Summary:
    return tokenize(EXAMPLES, out, codecs, run=RunSettings(root=str(EXAMPLES), progress=progress))
