"""Clips that can be told apart anywhere, a plain look at what a folder holds, and a job that is killed."""

import io
import itertools
import json
import os
import signal
from functools import cache
from pathlib import Path

import numpy as np
import soundfile

import wdsproc
from devkit.shards import array, read_tar
from devkit.toy import HOP, TOY


@cache
def clip(number):
    """A WAV of two frames. The toy codec's first code is its number, which must be under 1024."""
    wave = np.zeros(2 * HOP, np.int16)
    wave[0], wave[HOP] = number, 1
    soundfile.write(buffer := io.BytesIO(), wave, 16000, format="WAV")
    return buffer.getvalue()


def members(numbers, text="text {}"):
    made = {}
    for number in numbers:
        made[f"s{number}.wav"] = clip(number)
        made[f"s{number}.json"] = json.dumps({"text": text.format(number)}).encode()
    return made


def corpus(numbers, folder=""):
    """For `write_files`: a WAV for each number, and their table."""
    table = "file_name,text\n" + "".join(f"s{number}.wav,text {number}\n" for number in numbers)
    return {f"{folder}s{number}.wav": clip(number) for number in numbers} | {f"{folder}metadata.csv": table}


def held(folder):
    """The number and the text of each sample in the folder's tars, sorted. No code of ours reads them."""
    found = []
    for path in Path(folder).rglob("*.tar"):
        tar = read_tar(path)
        for name, data in tar.items():
            key, _, field = name.partition(".")
            if field in ("wav", "toy.npy"):
                number = (
                    soundfile.read(io.BytesIO(data), dtype="int16")[0][0]
                    if field == "wav"
                    else array(data)[0, 0]
                )
                text = (
                    json.loads(tar.get(f"{key}.json", "{}")).get("text")
                    or tar.get(f"{key}.txt", b"").decode()
                )
                found.append((int(number), text))
    return sorted(found)


def texts(numbers):
    """What `held` gives for clips whose text is as `members` and `corpus` write it."""
    return [(number, f"text {number}") for number in sorted(numbers)]


def files_of(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def tokenize(shards, out, metadata=None, **run):
    settings = wdsproc.RunSettings(workers=0, **run)
    return wdsproc.tokenize(
        shards, out, TOY, selection=wdsproc.Selection(clip=False), run=settings, metadata=metadata
    )


def killed_at(step, job):
    """Run `job` in a child that gets SIGKILL just before it stores or deletes its `step`th file.

    Returns whether it came that far.
    """
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), "the job raised an unexpected error"
        return status != 0
    steps = itertools.count(1)

    def fatal(call):
        def counted(*paths, **options):
            if not str(paths[-1]).endswith(".tmp") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*paths, **options)

        return counted

    status = 1
    try:
        os.replace, os.link, Path.unlink = fatal(os.replace), fatal(os.link), fatal(Path.unlink)
        job()
        status = 0
    except wdsproc.WdsprocError:
        status = 0
    finally:
        os._exit(status)


def losses_in(result):
    """The lines of a refusal that say what would go."""
    return [line for line in result.json["error"].splitlines() if line.startswith("  ")]
