"""A storage scheme is one class and one line in the registry."""

import hashlib
import io
from contextlib import nullcontext
from pathlib import Path

import wdsproc
from devkit.shards import speech_members, tar_bytes
from devkit.toy import TOY
from wdsproc.storage.backend import Download, FileInfo, FolderBackend
from wdsproc.storage.registry import BACKENDS

OBJECTS = {}


class Memory(FolderBackend):
    def open(self, source):
        if source.url not in OBJECTS:
            raise wdsproc.TransferError("no such object", missing=True)
        return nullcontext(Download(io.BytesIO(OBJECTS[source.url]).read, *self.list("")[source.url]))

    def list(self, prefix, recursive=True):
        found = {url: data for url, data in OBJECTS.copy().items() if url.startswith(prefix)}
        return {url: FileInfo(len(data), hashlib.sha256(data).hexdigest()) for url, data in found.items()}

    def put(self, path, url):
        OBJECTS[url] = Path(path).read_bytes()

    def delete(self, url):
        OBJECTS.pop(url, None)


def test_every_job_then_reads_and_writes_it(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "memory://", Memory)
    OBJECTS.update({f"memory://b/in/{n}.tar": tar_bytes(speech_members(2, n)) for n in range(2)})
    run, out = wdsproc.RunSettings(workers=0), "memory://b/out"
    assert [wdsproc.tokenize("memory://b/in/*.tar", out, TOY, run=run).run["shards"] for _ in "12"] == [2, 0]
    assert wdsproc.status(out).complete and wdsproc.check(out, run=run).exit_code == 0
    assert len(list(wdsproc.load(out))) == wdsproc.export(out, tmp_path, format="npy")["samples"] == 4
