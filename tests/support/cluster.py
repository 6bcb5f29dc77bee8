"""A job's surroundings: its shards, what an undisturbed run makes of them, and the processes that work on it.

Import the `site` fixture into a test module to use it.
"""

import functools
import hashlib
import json
import os
import subprocess

import psutil
import pytest

from devkit.forked import LOOPBACK, ROOT, Job, alive, rank_variables, torchrun, wait_until
from devkit.shards import receipt, speech_members, tar_bytes, tars_of
from devkit.toy import TOY
from wdsproc import RunSettings, Selection, tokenize
from wdsproc.runtime.store_connection import host_store

SHARDS = 8
NOT_SHARED = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


@functools.cache
def _shard(number):
    return tar_bytes(speech_members(seed=number))


class Site:
    def __init__(self, folder):
        self.folder, self.source, self.out = folder, folder / "in", folder / "out"
        self.source.mkdir()
        self.shards = [self.source / f"{number:03d}.tar" for number in range(SHARDS)]
        for number, path in enumerate(self.shards):
            path.write_bytes(_shard(number))
        self.jobs = []
        self.store = None

    def words(self, *more, shards=None):
        codec = ["--codec", "tests.support.held:load", "--no-clip", "--json"]
        return ["tokenize", *(shards or [self.source]), "-o", self.out, *codec, *more]

    def start(self, words=None, env=None, **options):
        self.jobs.append(Job(words or self.words(), {"HOLD": self.folder, **(env or {})}, **options))
        return self.jobs[-1]

    def rank(self, rank, world_size, words=None, env=None):
        """As torchrun would start it. The store is the same for all launches, as torchrun's is."""
        self.store = self.store or host_store(LOOPBACK, 0)
        return self.start(words, rank_variables(rank, world_size, self.store.port) | (env or {}))

    def ranks(self, world_size, words=None, env=None):
        return [self.rank(rank, world_size, words, env) for rank in range(world_size)]

    def agent(self, *flags, words=None, env=None):
        command = ["--local-addr", LOOPBACK, *flags, "-m", "wdsproc", "--", *(words or self.words())]
        return self.start(command, env, main=torchrun)

    def command_of(self, script, **variables):
        """The command that a script in tools/ ends in, and the variable that it sets for torchrun."""
        stand_ins = self.folder / "bin"
        stand_ins.mkdir(exist_ok=True)
        for name in ("srun", "torchrun", "wdsproc"):
            (stand_ins / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "${NOT_SHARED}" {name} "$@"\n')
            (stand_ins / name).chmod(0o755)
        env = {"PATH": f"{stand_ins}:{os.environ['PATH']}", **{k: str(v) for k, v in variables.items()}}
        printed = subprocess.check_output([ROOT / "tools" / script, *self.words()], env=env, text=True)
        value, *words = printed.splitlines()
        return words, {NOT_SHARED: value}

    def hold(self, rank, after):
        (self.folder / "count").write_text(str(after))
        (self.folder / "count").rename(self.folder / f"hold-{rank}")

    def release(self, rank):
        (self.folder / f"hold-{rank}").unlink()

    def held(self, rank):
        """Waits for the rank to reach its hold, and returns its process."""

        def waiting():
            assert any(job.running for job in self.jobs), [job.err for job in self.jobs]
            pids = (int(path.name.split("-")[2]) for path in self.folder.glob(f"held-{rank}-*"))
            return [
                process for pid in pids if psutil.pid_exists(pid) and alive(process := psutil.Process(pid))
            ]

        wait_until(waiting, f"rank {rank} to reach its hold")
        return waiting()[0]

    def hold_only_the_leader(self):
        """Two ranks. Both are held at first, or rank 1 might take everything before rank 0 has begun."""
        self.hold(0, after=0), self.hold(1, after=0)
        jobs = self.ranks(2)
        self.held(0), self.held(1)
        self.release(1)
        return jobs

    def receipts(self):
        names = sorted(path.stem for path in self.out.glob("__wdsproc__/receipts/*.json"))
        return {name: receipt(self.out, name) for name in names}

    def wait_for_receipts(self, number):
        wait_until(lambda: len(self.receipts()) >= number, f"{number} receipts")

    def undisturbed(self):
        plain = self.folder / "plain"
        tokenize(self.source, plain, TOY, selection=Selection(clip=False), run=RunSettings(workers=0))
        return tars_of(plain)

    def assert_nothing_partial(self):
        assert tars_of(self.out).items() <= self.undisturbed().items()

    def assert_finished(self):
        tars = self.undisturbed()
        assert tars and tars_of(self.out) == tars
        assert {f"{name}.tar": each["sha256"] for name, each in self.receipts().items()} == {
            name: hashlib.sha256(data).hexdigest() for name, data in tars.items()
        }
        sizes = json.loads((self.folder / "plain" / "sizes.json").read_text())
        assert json.loads((self.out / "sizes.json").read_text()) == sizes
        assert f"in {len(tars)} shard" in (self.out / "README.md").read_text()
        assert not list(self.out.rglob(".*"))

    def rerun_finishes(self):
        for path in self.folder.glob("hold-*"):
            path.unlink()
        job = self.start()
        assert job.wait() == 0, job.err
        self.assert_finished()
        return job.json


def statuses(jobs):
    return [job.wait() for job in jobs]


def wait_until_gone(processes):
    wait_until(lambda: not any(map(alive, processes)), f"{processes} to end")


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    for job in site.jobs:
        job.kill()
        print(job.err)  # shown if the test fails
