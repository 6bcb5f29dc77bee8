"""The main job on the example shards that ship in the package."""

import os
from pathlib import Path

from wdsproc.codecs.settings import CodecSettings
from wdsproc.folder.summary import Summary
from wdsproc.runtime.settings import RunSettings
from wdsproc.tokenizing.job import Codecs, tokenize

EXAMPLES = Path(__file__).parent.parent / "examples"


def demo(out: str | os.PathLike[str], codecs: Codecs = CodecSettings(), *, progress: bool = False) -> Summary:
    """Tokenize the example shards that ship in the package into the folder `out`."""
    return tokenize(EXAMPLES, out, codecs, run=RunSettings(root=str(EXAMPLES), progress=progress))
