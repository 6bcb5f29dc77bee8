"""Kill wdsproc at random moments, and check that no kill leaves a trace in what it writes.

python tools/chaos.py [--kills 200] [--seed 0] [--jobs local,http]

The jobs are those of tools/workloads.py. Each folder is attacked until it is complete, every launch with
a world size and launcher of its own.
After each kill, the job must end with all its processes, every tar must be whole and every receipt must
match its tar. A complete folder must equal an undisturbed run's, and hold no temporary file.
The codec is a toy, and jobs are forked from a server that has imported torch, so a kill is cheap.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import psutil
from benchmarks.common import print_table
from workloads import Sources, Tokenize

from devkit.forked import LOOPBACK, ROOT, Job, alive, free_port, preload, rank_variables, torchrun, wait_until
from devkit.web import serving

BLOWS = {"SIGKILL to all": 5, "SIGKILL to one rank": 3, "SIGKILL to a worker": 2, "SIGTERM": 2, "Ctrl-C": 2}
ENV = {"TOY_SECONDS_PER_CLIP": 0.004, "WDSPROC_PATIENCE": 2}


class Broken(Exception):
    """A promise does not hold."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Broken(message)


def crashes(err: str) -> list[str]:
    """torchrun prints a traceback of its own, and so does Python before our first line has run."""
    ours = (each for each in err.split("Traceback (most recent")[1:] if f'File "{ROOT}/wdsproc/' in each)
    return [each for each in ours if not re.search("KeyboardInterrupt|SignalException", each)]


class Chaos:
    def __init__(self, scratch: Path, web: Any, seed: int) -> None:
        self.scratch, self.random, self.sources = scratch, random.Random(seed), Sources(scratch, web, seed)
        self.jobs = self.sources.workloads(lambda: self.undisturbed("tables")[1])
        self.kills: Counter[tuple[str, str, str]] = Counter()  # by job, launcher and blow
        self.stale: Counter[str] = Counter()  # kills that left a temporary file for a later run to clear
        self.folders: Counter[str] = Counter()
        self.stores: list[object] = []
        self.undisturbed = cache(self._undisturbed)

    def _undisturbed(self, name: str) -> tuple[Tokenize, Path]:
        work, out, self.sources.unreliable = self.jobs[name](), self.scratch / "plain" / name, False
        plain = Job([*work.words, "-o", out], self.sources.env, work.main)
        require(plain.wait() == 0 and work.results(out), f"{name} fails undisturbed: {plain.err}")
        return work, out

    def begin(self, name: str) -> Path:
        """A new folder for that job, which the other methods then work on."""
        self.name, (self.work, plain) = name, self.undisturbed(name)
        self.expected, self.sources.unreliable = self.work.results(plain), True
        (home := self.scratch / f"{name}-{self.folders[name]}").mkdir()
        return home / "out"

    def pick(self, weights: dict[str, int]) -> str:
        return self.random.choices(list(weights), list(weights.values()))[0]

    def launch(self, launcher: str, out: Path) -> list[Job]:
        from wdsproc.runtime.store_connection import host_store

        words = [*self.work.words, "-o", out, "--workers", self.random.randint(1, 2)]
        world, env, main = self.random.randint(2, 4), ENV | self.sources.env, self.work.main
        if launcher == "torchrun":
            flags = ["--nproc-per-node", 2, "--master-addr", LOOPBACK, "--master-port", free_port()]
            return [Job([*flags, "-m", "wdsproc", "--", *words], env, torchrun)]
        if launcher == "job array":
            return [Job([*words, "--rank", rank, "--world-size", world], env, main) for rank in range(world)]
        if launcher == "ranks with a store":
            store = host_store(LOOPBACK, 0)
            self.stores = [store]
            return [Job(words, env | rank_variables(rank, world, store.port), main) for rank in range(world)]
        return [Job(words, env, main) for _ in range(2 if launcher == "two jobs" else 1)]

    def wait_for_a_moment(self, jobs: list[Job], out: Path) -> None:
        """Goes by the job's progress, so that kills land all over it on a machine of any speed."""
        work = self.work
        starts, goal = work.starts(out), work.steps(out) + self.random.randint(1, 6)
        moments = {
            "at the start": lambda: True,
            "as work begins": lambda: work.starts(out) > starts or work.steps(out) >= goal,
            "at work": lambda: work.steps(out) >= goal or work.finished(out),
        }
        reached = moments[self.pick({"at the start": 1, "as work begins": 2, "at work": 7})]
        wait_until(lambda: reached() or not any(job.running for job in jobs), "progress", pause=0.002)
        time.sleep(self.random.uniform(0, 0.06))

    def strike(self, blow: str, families: list[list[psutil.Process]], under_agent: bool) -> bool:
        """Whether there was anything left to hit."""
        heads = [family[0] for family in families if family]
        try:
            ranks = [rank for head in heads for rank in head.children()] if under_agent else heads
            workers = [worker for rank in ranks for worker in rank.children()]
            victims = {
                "SIGKILL to all": [process for family in families for process in family],
                "SIGKILL to one rank": self.random.sample(ranks, min(1, len(ranks))),
                "SIGKILL to a worker": self.random.sample(workers, min(1, len(workers))),
                "SIGTERM": heads,
                "Ctrl-C": heads if under_agent else heads + workers,  # as a terminal would
            }[blow]
        except psutil.Error:
            return False
        hit = False
        for victim in filter(alive, victims):
            with contextlib.suppress(psutil.Error):
                victim.send_signal(
                    {"SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT}.get(blow, signal.SIGKILL)
                )
                hit = True
        return hit

    def attack(self, out: Path) -> None:
        launcher, blow = self.pick(self.work.launchers), self.pick(BLOWS)
        jobs = self.launch(launcher, out)
        try:
            self.wait_for_a_moment(jobs, out)
            families = [job.family() for job in jobs]
            hit = self.strike(blow, families, launcher == "torchrun")
            statuses = [job.wait() for job in jobs]
            processes = [process for family in families for process in family]
            wait_until(lambda: not any(map(alive, processes)), "every child process to end")
            crashed = [crash for job in jobs for crash in crashes(job.err)]
            require(not crashed, f"a traceback: {crashed}")
            self.inspect(out)
        except (Broken, TimeoutError) as error:
            raise SystemExit(f"FAILED in {self.name}, after {blow} under {launcher}: {error}") from None
        finally:
            for job in jobs:
                job.kill()
        if hit and any(statuses):  # a job that had just finished its work does not count
            self.kills[self.name, launcher, blow] += 1
            self.stale[self.name] += bool(self.work.temporary(out))

    def inspect(self, out: Path) -> None:
        for name, data in self.work.results(out).items():
            if name not in self.work.describing:
                require(data == self.expected.get(name), f"{out / name} is not an undisturbed run's")
        require(not (false := self.work.false_receipts(out)), f"receipts do not match their tars: {false}")

    def finish(self, out: Path) -> None:
        launcher = self.pick(
            {name: weight for name, weight in self.work.launchers.items() if name != "torchrun"}
        )
        jobs = self.launch(launcher, out)
        require({job.wait() for job in jobs} == {0}, f"{launcher} failed: {[job.err for job in jobs]}")
        self.inspect(out)
        require(self.work.results(out) == self.expected, f"{out} differs from an undisturbed run's")
        require(self.work.finished(out), f"{out} lacks receipts")
        require(not (left := self.work.temporary(out)), f"temporary files are left: {left}")
        self.folders[self.name] += 1

    def count(self, *labels: str) -> int:
        return sum(number for kind, number in self.kills.items() if set(labels) <= set(kind))

    def report(self) -> None:
        rows = [[name, self.count(name), self.stale[name], folders] for name, folders in self.folders.items()]
        print_table(["Job", "Kills", "Left temporary files", "Folders"], rows)
        rows = [[each, *(self.count(each, blow) for blow in BLOWS)] for each in Tokenize.launchers]
        print_table(["Launch", *BLOWS], rows)
        print_table(["Answer of the server", "Times"], sorted(self.sources.faults.items()))
        print(
            f"{self.count()} kills, of which {self.stale.total()} left temporary files behind, and "
            f"{self.sources.faults.total()} bad answers. All {self.folders.total()} folders ended with the "
            "bytes of an undisturbed run, and with no temporary file."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200, help="in all, shared evenly among the jobs")
    parser.add_argument("--seed", type=int, default=0, help="chooses launchers, signals and moments")
    parser.add_argument("--jobs", metavar="A,B", help="only these of tools/workloads.py")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="wdsproc-chaos-") as scratch, serving() as web:
        chaos = Chaos(Path(scratch), web, arguments.seed)
        names = arguments.jobs.split(",") if arguments.jobs else list(chaos.jobs)
        if unknown := set(names) - chaos.jobs.keys():
            parser.error(f"there is no job {min(unknown)}, only {', '.join(chaos.jobs)}")
        os.environ.update(chaos.sources.env)  # the Hub's client reads its address once, as it is imported
        preload("wdsproc.exporting.job", "transformers.models.auto.tokenization_auto", "pyarrow.parquet")
        for number, name in enumerate(names, 1):
            goal = arguments.kills * number // len(names)
            while chaos.count() < goal:
                out = chaos.begin(name)
                while not chaos.work.finished(out) and chaos.count() < goal:
                    chaos.attack(out)
                chaos.finish(out)
                print(f"{name}: {chaos.count()} kills, {chaos.folders.total()} folders", file=sys.stderr)
    chaos.report()


if __name__ == "__main__":
    main()
