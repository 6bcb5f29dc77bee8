"""What the tests of OmniVoice's and CosyVoice's formats share, with a stand-in for S3Tokenizer."""

import json
import shutil

import torch

from devkit import forked
from tests.support import exporter
from wdsproc import StreamInfo
from wdsproc.runtime.store_connection import host_store


class FreeS3:
    """It costs nothing, and has S3Tokenizer's frames: a quarter of the whole steps of 10 ms, rounded up."""

    def __init__(self, version):
        settings = {"codebooks": 1, "version": version}
        self.info = StreamInfo("s3", 16000, 25.0, codebook_size=6561, settings=settings)

    def encode(self, clips):
        starts = [clip[: len(clip) // 160 * 160 : 640] for clip in clips]
        return [(start * 32768).round().to(torch.int64)[None] % 6561 for start in starts]


def load_v2(settings):
    return FreeS3("v2")


def load_v3(settings):
    return FreeS3("v3")


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def left_out(folder):
    lines = (folder / "left_out.jsonl").read_text().splitlines()
    return {entry["key"]: entry["reason"] for entry in map(json.loads, lines)}


def assert_ranks_give_the_same_bytes(cli, site, words):
    """Export to `site.out` in this process, and then afresh with two ranks of two workers."""
    assert cli(*words, "-o", site.out, "--workers", 0).status == 0
    alone = files(site.out)
    shutil.rmtree(site.out)
    store = host_store(forked.LOOPBACK, 0)
    for rank in range(2):
        variables = forked.rank_variables(rank, 2, store.port)
        site.jobs.append(forked.Job([*words, "-o", site.out, "--workers", 2], variables, exporter.main))
    assert [job.wait() for job in site.jobs] == [0, 0]
    assert files(site.out) == alone
