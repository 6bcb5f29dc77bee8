"""wdsproc's benchmarks. Each prints Markdown tables of medians. Run them on an otherwise idle machine.

python tools/bench.py [PART] [--speech FOLDER] [--help]
"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.common import SPEECH, print_medians

PARTS = (
    "tokenize",
    "memory",
    "scaling",
    "feed",
    "split",
    "check",
    "reader",
    "cluster",
    "corpora",
    "packing",
    "reruns",
    "export",
    "mixing",
)


def main() -> None:
    os.environ["WDSPROC_CHECK_WEIGHTS"] = "no"  # A machine checks once, so that is no part of a job's cost.
    argv = sys.argv[1:]
    part = argv.pop(0) if argv and argv[0] in PARTS else PARTS[0]
    module = importlib.import_module(f"benchmarks.{part}")
    parser = argparse.ArgumentParser(
        f"bench.py {part}", description=module.__doc__, epilog=f"The parts are {', '.join(PARTS)}."
    )
    parser.add_argument("--speech", type=Path, default=SPEECH, help="a folder with shards named en-*.tar")
    parser.add_argument("--runs", type=int, default=3, help="of which each figure is the median")
    module.add_arguments(parser)
    arguments = parser.parse_args(argv)
    runs = []
    with tempfile.TemporaryDirectory(prefix="wdsproc-bench-") as kept:
        for _ in range(arguments.runs):
            with tempfile.TemporaryDirectory(dir=kept) as scratch:
                runs.append(list(module.run(arguments, Path(scratch))))
    for tables in zip(*runs, strict=True):
        print_medians(tables)


if __name__ == "__main__":
    main()
