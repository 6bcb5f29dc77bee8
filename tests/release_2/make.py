"""Writes `stored.tar.gz`: small folders and exports as release 0.2.0 leaves them, and what it read from them.

mkdir /tmp/old && git archive 16ce805 wdsproc | tar x -C /tmp/old
python -P -c 'import sys; sys.path[:0] = ["/tmp/old", "."]; import tests.release_2.make as m; m.main()'
"""

import json
import os
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import wdsproc
from devkit.shards import write_tar
from devkit.toy import TOY
from tests.release_1.make import gist, reader
from tests.support.reruns import clip, corpus, members
from tests.support.sources import write_files, write_parquet

HOME = Path("/tmp/release-2")
ARCHIVE = Path(__file__).with_name("stored.tar.gz")
READERS = [{}, {"batch_size": 2, "seed": 5, "rank": 1, "world_size": 2}, {"where": "text != 'text 4'"}]
EXPORTS = {"npy": {"format": "npy"}, "parquet": {"format": "parquet", "holdout": "text=0.2"}}


def write_rows(path, numbers):
    write_parquet(path, [{"audio": {"bytes": clip(n), "path": None}, "text": f"text {n}"} for n in numbers])


def main():
    shutil.rmtree(HOME, ignore_errors=True)
    write_files(HOME / "corpus", corpus([3, 4, 5, 6, 7], "train/") | corpus([8, 9], "dev/"))
    write_rows(HOME / "rows/b.parquet", [13, 14, 15])
    write_tar(HOME / "in/0.tar", members([21, 22]))
    write_files(HOME, {"table.txt": "s21 one\ns22 two\n"})
    for path in HOME.rglob("*.*"):
        os.utime(path, (1e9, 1e9))
    with mock.patch("socket.gethostname", lambda: "host"):
        wdsproc.pack(HOME / "corpus", HOME / "packed", shard_samples=2)
        wdsproc.pack(HOME / "rows", HOME / "packed-rows", shard_samples=2)
        wdsproc.tokenize(HOME / "packed", HOME / "tokens", TOY)
        wdsproc.tokenize(HOME / "in", HOME / "joined", TOY, metadata=HOME / "table.txt")
        wdsproc.repair(HOME / "in", HOME / "repaired")
    for name, options in EXPORTS.items():
        wdsproc.export(HOME / "tokens", HOME / name, **options)
    read = {"items": [], "states": []}
    for options in READERS:
        read["items"].append([gist(item) for item in reader(HOME / "tokens", options)])
        next(iter(data := reader(HOME / "tokens", options)))
        read["states"].append(data.state_dict())
    (HOME / "read.json").write_text(json.dumps(read))
    with tarfile.open(ARCHIVE, "w:gz") as archive:
        archive.add(
            HOME, ".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )
