"""Orpheus's rows from SNAC's token shards: `wdsproc export` beside the usual `datasets.map` script.

The shards are made up: clips of 3 to 15 s with the transcripts of the speech, read from the page cache.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet

from benchmarks.common import Table, measure, members_of, speech_shards
from devkit.folders import Made, random_codes, write_folder

_TOKENIZER = "openai-community/gpt2"
_TIMED = """
import sys, time, datasets, pyarrow.parquet, transformers, wdsproc.exporting.job
tokens, out, name = sys.argv[1:]
transformers.AutoTokenizer, transformers.GPT2Tokenizer
began = time.time()
{}
print(time.time() - began)
"""
_OURS = 'wdsproc.export(tokens, out, template="orpheus", tokenizer=name)'
_SCRIPT = """
def row(sample):
    frames, audio = list(zip(*sample["snac.npy"])), []
    for number, frame in enumerate(frames):
        if not number or frame[0] != frames[number - 1][0]:
            audio += [128266 + 4096 * slot + code for slot, code in enumerate(frame)]
    text = tokenizer.encode(f"{sample['json']['speaker']}: {sample['json']['text']}")
    ids = [128259, *text, 128009, 128260, 128261, 128257, *audio, 128258, 128262]
    return {"input_ids": ids, "labels": ids, "attention_mask": [1] * len(ids)}

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
data = datasets.load_dataset(tokens, split="train", cache_dir=out + "/cache")
loaded = time.time()
data.map(row, remove_columns=data.column_names).to_parquet(out + "/rows.parquet")
print(time.time() - loaded)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shards", type=int, default=3, help="and ten times as many")
    parser.add_argument("--samples", type=int, default=7000, help="in each shard")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    few, many = (_folder(arguments, scratch.parent, times) for times in (1, 10))
    cores, rows = sorted(os.sched_getaffinity(0)), []

    def timed(tool: str, code: str, tokens: Path, count: int, shards: int) -> Path:
        out = scratch / f"{len(rows)}"
        command = [
            "taskset",
            "-c",
            ",".join(map(str, cores[:count])),
            sys.executable,
            "-c",
            _TIMED.format(code),
        ]
        done = measure([*command, tokens, out, _TOKENIZER])
        for name, seconds in zip(
            (f"{tool}, without loading the shards", tool)[-len(done.output.split()) :],
            done.output.split(),
            strict=True,
        ):
            samples = shards * arguments.samples
            rows.append(
                (
                    name,
                    count,
                    f"{samples:,}",
                    f"{samples / float(seconds):,.0f}",
                    f"{done.peak_bytes / 1e6:.0f}",
                )
            )
            print(*rows[-1], file=sys.stderr)
        return out

    theirs = timed("`datasets.map`", _SCRIPT, few, 1, arguments.shards)
    ours = timed("`export`", _OURS, few, 1, arguments.shards)
    columns = ["input_ids", "labels", "attention_mask"]
    tables = [
        pyarrow.parquet.read_table(path, columns=columns) for path in (theirs / "rows.parquet", ours / "data")
    ]
    if not tables[0].cast(tables[1].schema).equals(tables[1]):
        raise SystemExit("the script and the export made different rows")
    del tables
    shutil.rmtree(timed("`datasets.map`", _SCRIPT, many, 1, 10 * arguments.shards))
    for count in (1, 2):
        shutil.rmtree(timed("`export`", _OURS, many, count, 10 * arguments.shards))
    yield ("Tool", "Cores", "Samples", "Samples a second", "Peak (MB)"), rows


def _folder(arguments: argparse.Namespace, kept: Path, times: int) -> Path:
    members = (pair for shard in speech_shards(arguments) for pair in members_of(shard).items())
    texts = (json.loads(data)["text"] for name, data in members if name.endswith(".json"))
    words = " ".join(text if isinstance(text, str) else text[0] for text in texts).split()
    random, out = np.random.default_rng(0), kept / f"tokens-{times}"

    def samples(shard: int) -> Iterator[Made]:
        for number, seconds in enumerate(random.uniform(3, 15, arguments.samples)):
            first = random.integers(len(words) - 50)
            text = " ".join(words[first : first + round(2.7 * seconds)])
            yield (
                f"{shard}-{number}",
                {"text": text, "speaker": number % 50},
                random_codes("snac", seconds, random),
            )

    shards = {f"{number:04d}": samples(number) for number in range(times * arguments.shards)}
    return out if out.exists() else write_folder(out, "snac", shards)
