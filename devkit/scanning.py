"""Running the scanner and the jobs on bytes, in this process."""

import io
import tempfile

from devkit.toy import TOY
from wdsproc import RunSettings, Selection, check, tokenize
from wdsproc.core.problems import Problem
from wdsproc.storage.backend import Download
from wdsproc.tar.cursors import open_cursor
from wdsproc.tar.scanner import scan

HERE = RunSettings(workers=0)


def scanned(data, source="stream", content=True):
    """Members and problems, as two lists. `source` is `file` or `stream`."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        file.seek(0)
        stream = io.BytesIO(data)
        incoming = Download(lambda size: stream.read(min(size, 3001)))
        if source == "file":
            incoming = Download(file.read, len(data), descriptor=file.fileno())
        items = list(scan(open_cursor(incoming, lambda *span: None), content))
    return [i for i in items if not isinstance(i, Problem)], [i for i in items if isinstance(i, Problem)]


def write_all(folder, shards):
    """`shards` is a dict of name to bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in shards.items():
        (folder / f"{name}.tar").write_bytes(data)
    return folder


def reports(shards, **options):
    """Each shard's report, by its file's name without `.tar`."""
    found = check(shards, run=HERE, **options).shards
    return {shard.url.rpartition("/")[2].removesuffix(".tar"): shard for shard in found}


def codes(report):
    return [problem.code for problem in report.problems]


def tokenize_here(shards, out, **selection):
    return tokenize(shards, out, TOY, selection=Selection(**selection), run=HERE)
