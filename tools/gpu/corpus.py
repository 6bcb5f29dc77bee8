"""Generated shards of clips of some length."""

import os
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks import jobs

COMPARED = "0.tar"


class Clips(NamedTuple):
    """All in seconds. Every job has the shard that is compared, and as many others as there is time for."""

    shortest: float
    longest: float
    compared: float
    shard: float

    def __str__(self) -> str:
        if self.shortest == self.longest:
            return f"{self.longest:g} s"
        return f"{self.shortest:g} to {self.longest:g} s"

    def within(self, max_seconds: float) -> "Clips":
        """Return the same, but with no clip that is longer than a codec's limit."""
        return self._replace(shortest=min(self.shortest, max_seconds), longest=min(self.longest, max_seconds))

    def cut_from(self, sound: np.ndarray, seconds: float) -> list[np.ndarray]:
        """Return such clips from anywhere in the sound, until they last that long together."""
        draw = random.Random(seconds)
        lengths: list[int] = []
        while sum(lengths) < seconds * jobs.RATE:
            lengths.append(round(draw.uniform(self.shortest, self.longest) * jobs.RATE))
        return [sound.take(draw.randrange(len(sound)) + np.arange(n), mode="wrap") for n in lengths]


ON_GPU = (Clips(0.025, 3, 150, 2400), Clips(10, 30, 300, 2400), Clips(1200, 1200, 1200, 2400))
ON_CPU = (Clips(0.025, 3, 20, 20), Clips(10, 30, 30, 30), Clips(110, 110, 110, 110))
SMALL = (Clips(0.025, 0.3, 1, 1), Clips(0.3, 0.5, 1.5, 1), Clips(1.5, 1.5, 1.5, 1.5))


class Corpus:
    def __init__(self, folder: Path, clips: Clips, sound: np.ndarray) -> None:
        self.folder = folder
        self.clips = clips
        self.sound = sound
        compared = clips.cut_from(sound, clips.compared)
        self.compared_seconds = sum(map(len, compared)) / jobs.RATE
        jobs.write_shard(folder / COMPARED, map(jobs.encoded, compared))
        jobs.write_shard(folder / "1.tar", map(jobs.encoded, clips.cut_from(sound, clips.shard)))

    def shards(self, count: int) -> list[Path]:
        """Return the compared shard, and after it links to one other."""
        paths = [self.folder / f"{number}.tar" for number in range(count)]
        for path in paths[2:]:
            if not path.exists():
                os.link(paths[1], path)
        return paths
