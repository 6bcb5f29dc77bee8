"""Fuzz our parsers of tars, audio, tables, conditions, templates and addresses with mutated valid input.

    python tools/fuzz.py [--seconds 120] [--seed 0] [TARGET ...]

A case depends only on its target, seed and number, so `--case N` repeats a failure, even a crash.
"""

import argparse
import faulthandler
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from itertools import count

import checkout  # noqa: F401
from fuzzing import shards, sounds, texts
from fuzzing.mutations import mutated, reworded

from wdsproc import DataError, UsageError

HANG_SECONDS = 30
Target = tuple[Callable[[], list[bytes]], Callable[[bytes, random.Random], bytes], Callable[[bytes], None]]
TARGETS: dict[str, Target] = {
    "scanner": (shards.tars, mutated, shards.try_scanner),
    "forged": (shards.tars, lambda *given: shards.with_checksums_mended(mutated(*given)), shards.try_scanner),
    "compression": (shards.compressed_tars, mutated, shards.try_scanner),
    "headers": (shards.pax_headers, mutated, shards.try_headers),
    "fields": (shards.arrays_and_text, mutated, shards.try_fields),
    "containers": (sounds.sounds, sounds.joined, sounds.try_containers),
    "audio": (sounds.sounds, mutated, sounds.try_audio),
    "joined": (sounds.sounds, sounds.joined, sounds.try_audio),
    "tables": (texts.tables, texts.in_its_body, texts.try_table),
    "where": (texts.conditions, reworded, texts.try_condition),
    "templates": (texts.templates, reworded, texts.try_template),
    "addresses": (texts.addresses, reworded, texts.try_address),
}
# A file's faults must cost one sample or shard. What is typed may be refused as a wrong call.
TYPED = ("where", "templates", "addresses")


def fuzz(target: str, seed: int, seconds: float, only: int | None) -> int:
    """Returns the number of failures. Refusing the input with a clear error is none."""
    make, change, attempt = TARGETS[target]
    valid, refusal = make(), UsageError if target in TYPED else DataError
    deadline = time.monotonic() + seconds
    failures: dict[str, int] = {}
    with tempfile.NamedTemporaryFile("w", prefix=f"wdsproc-fuzz-{target}-", buffering=1) as last:
        for number in count() if only is None else [only]:
            print(number, file=last)  # which only a crash or a hang leaves behind
            chance = random.Random(f"{target} {seed} {number}")
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                attempt(change(chance.choice(valid), chance))
            except refusal:
                pass
            except Exception as error:
                place = str(traceback.extract_tb(error.__traceback__)[-1])
                if failures.setdefault(place, number) == number:
                    print(f"{target} --seed {seed} --case {number}\n{traceback.format_exc(-3)}")
            if time.monotonic() > deadline:
                break
    faulthandler.cancel_dump_traceback_later()
    print(f"{target}: {1 if only is not None else number + 1:,} cases, {len(failures)} kinds of failure")
    return len(failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)"
    )
    parser.add_argument("--seconds", type=float, default=120, help="for all targets together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one")
    arguments = parser.parse_args()
    targets = arguments.targets or list(TARGETS)
    if unknown := set(targets) - TARGETS.keys():
        parser.error(f"no target is named {unknown.pop()}")
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    each = arguments.seconds / len(targets)
    failures = sum(fuzz(target, arguments.seed, each, arguments.case) for target in targets)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
