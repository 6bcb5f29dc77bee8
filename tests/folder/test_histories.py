"""Random histories of sources that change, and of commands that run or are killed.

The invariant: without --redo, no sample that a folder held is gone or doubled, and none has lost its sound or
its text. Each clip is in the sources once at most, so the folder's tars tell which samples it holds.
`HISTORIES=2000` runs that many histories of each kind, and `HISTORY_SEED` draws others.
"""

import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import wdsproc
from devkit.shards import tar_bytes, tars_of
from devkit.toy import TOY
from tests.support.reruns import clip, held, killed_at, tokenize
from tests.support.sources import write_files, write_parquet

PICK = st.integers(0, 30)
KILLS = st.sampled_from([None] * 20 + list(range(1, 21)))
REDOS = st.sampled_from([None] * 5 + ["changed"])


def changes_from(names):
    return st.lists(st.tuples(st.sampled_from(names), PICK, PICK), min_size=1, max_size=2)


def pick(items, number):
    items = sorted(items)
    return items[number % len(items)]


class History(RuleBasedStateMachine):
    """Each step changes the sources in some ways, and then runs the commands."""

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.source = self.home / "in"
        self.clips = 0

    def teardown(self):
        shutil.rmtree(self.home)

    def new_clip(self):
        self.clips += 1
        return self.clips

    def run(self, job, out, kill, redo, wanted=None):
        """Check one command. If it exits 0, the folder must also have the `wanted` texts, by clip."""
        before, tars, readable = held(out), tars_of(out), self.readable(out)
        status = None
        if kill:
            killed_at(kill, lambda: job(redo=redo))
        else:
            try:
                status = job(redo=redo).exit_code
            except wdsproc.WdsprocError as error:
                status = error.exit_code
                assert tars_of(out) == tars or "nothing was changed" not in str(error)
        hypothesis.event(f"{out.name}: {'killed' if kill else f'exit {status}'}")
        after = held(out)
        if status == 0:
            assert (wanted or {}).items() <= set(after)
        if redo is None:
            times_before, times_after = (Counter(number for number, _ in each) for each in (before, after))
            assert times_before.keys() <= times_after.keys(), "a sample is gone"
            assert all(times <= max(1, times_before[n]) for n, times in times_after.items()), "one is doubled"
            assert {n for n, text in before if text} <= {n for n, text in after if text}, "a text is gone"
            assert readable <= self.readable(out), "a sample no longer loads"
        return status

    def readable(self, out):
        if out.name == "tokens":
            with suppress(wdsproc.UsageError):
                data = wdsproc.load(out, split=None)
                return {int(sample["toy"][0, 0]) for sample in data}
        return set()


class Corpus(History):
    """WAVs with their tables go through `pack` and `tokenize`. `rows` has each file's text by its path."""

    CHANGES = [
        "add", "add", "add", "correct", "blank", "delete", "rename", "move", "swap", "swap_texts", "empty",
        "replace", "touch", "lose_table", "free_split", "free_audio", "free_shard", "reuse_staging",
    ]  # fmt: skip

    @initialize()
    def begin(self):
        self.rows, self.tables = {}, {"train", "dev"}
        for number in range(5):
            self.add(number, number)
        self.step([], None, None, None)

    @rule(changes=changes_from(CHANGES), a=KILLS, b=KILLS, redo=REDOS)
    def step(self, changes, a, b, redo):
        for name, first, second in changes:
            if self.rows or name == "add":
                getattr(self, name)(first, second)
        self.write_tables()
        self.commands(a, b, redo)

    def commands(self, a, b, redo):
        packed = self.home / "packed"

        def pack(redo):
            return wdsproc.pack(
                self.source, packed, shard_samples=2, run=wdsproc.RunSettings(redo=redo, workers=0)
            )

        self.run(pack, packed, a, redo, self.wanted())
        self.run(
            lambda redo: tokenize(packed, self.home / "tokens", redo=redo), self.home / "tokens", b, redo
        )

    def wanted(self):
        numbers = {clip(number): number for number in range(1, self.clips + 1)}
        listed = (
            (self.source / path, text)
            for path, text in self.rows.items()
            if path.split("/")[0] in self.tables
        )
        sounds = ((path.read_bytes(), text) for path, text in listed if path.exists())
        return {numbers[sound]: text for sound, text in sounds if sound}

    def write_tables(self):
        for split in ("train", "dev"):
            lines = [
                f"{path.split('/')[1]},{text}\n" for path, text in sorted(self.rows.items()) if split in path
            ]
            (self.source / split / "metadata.csv").unlink(missing_ok=True)
            if lines and split in self.tables:
                write_files(self.source, {f"{split}/metadata.csv": "file_name,text\n" + "".join(lines)})

    def free_path(self, split, number):
        return next(path for n in range(number, 999) if (path := f"{split}/c{n}.wav") not in self.rows)

    def add(self, first, second):
        path, number = self.free_path(pick(["train", "train", "dev"], first), second), self.new_clip()
        self.rows[path] = f"text {number}"
        write_files(self.source, {path: clip(number)})

    def correct(self, first, second):
        self.rows[pick(self.rows, first)] += f" {second}"
        self.rows = {path: text.strip() for path, text in self.rows.items()}

    def blank(self, first, _):
        self.rows[pick(self.rows, first)] = ""

    def delete(self, first, _):
        path = pick(self.rows, first)
        del self.rows[path]
        (self.source / path).unlink(missing_ok=True)

    def rename(self, first, second, split=None):
        old = pick(self.rows, first)
        new = self.free_path(split or old.split("/")[0], second)
        self.rows[new] = self.rows.pop(old)
        (self.source / new).parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            (self.source / old).rename(self.source / new)

    def move(self, first, second):
        self.rename(first, second, pick(["train", "dev"], second))

    def swap(self, first, second):
        one, other = (self.source / pick(self.rows, number) for number in (first, second))
        if one != other and one.exists() and other.exists():
            one.rename(self.home / "held"), other.rename(one), (self.home / "held").rename(other)

    def swap_texts(self, first, second):
        one, other = pick(self.rows, first), pick(self.rows, second)
        self.rows[one], self.rows[other] = self.rows[other], self.rows[one]

    def empty(self, first, _):
        write_files(self.source, {pick(self.rows, first): b""})

    def replace(self, first, _):
        write_files(self.source, {pick(self.rows, first): clip(self.new_clip())})

    def touch(self, first, _):
        with suppress(FileNotFoundError):
            os.utime(self.source / pick(self.rows, first))

    def lose_table(self, first, _):
        self.tables ^= {pick(["train", "dev"], first)}

    def free_audio(self, first, _):
        split = pick(["train", "dev"], first)
        self.rows = {path: text for path, text in self.rows.items() if split not in path}
        shutil.rmtree(self.source / split, ignore_errors=True)

    def free_split(self, first, second):
        self.free_audio(first, second)
        shutil.rmtree(self.home / "packed" / pick(["train", "dev"], first), ignore_errors=True)

    def free_shard(self, first, _):
        if tars := list(self.home.glob("packed/**/*.tar")):
            pick(tars, first).unlink()

    def reuse_staging(self, *_):
        shutil.rmtree(self.home / "packed", ignore_errors=True)


class OneCommand(Corpus):
    """The same corpus goes straight through `tokenize`."""

    def commands(self, a, b, redo):
        tokens = self.home / "tokens"

        def job(redo):
            return wdsproc.tokenize(
                self.source,
                tokens,
                TOY,
                selection=wdsproc.Selection(clip=False),
                run=wdsproc.RunSettings(redo=redo, workers=0),
                corpus=wdsproc.CorpusSettings(shard_samples=2),
            )

        self.run(job, tokens, a, redo, self.wanted())


class Parquet(History):
    """Files without ids go through `pack` and `tokenize`. `files` has each one's texts by clip."""

    CHANGES = ["add", "add", "correct", "delete", "rename", "replace", "reverse", "drop_row", "free_shard"]

    @initialize()
    def begin(self):
        self.files = {}
        self.step([("add", 4, 2), ("add", 6, 1)], None, None, None)

    @rule(changes=changes_from(CHANGES), a=KILLS, b=KILLS, redo=REDOS)
    def step(self, changes, a, b, redo):
        for change, first, second in changes:
            if self.files or change == "add":
                self.change(change, first, second)
        packed, wanted = (
            self.home / "packed",
            {n: text for rows in self.files.values() for n, text in rows.items()},
        )

        def pack(redo):
            return wdsproc.pack(
                self.source, packed, shard_samples=2, run=wdsproc.RunSettings(redo=redo, workers=0)
            )

        self.run(pack, packed, a, redo, wanted)
        self.run(
            lambda redo: tokenize(packed, self.home / "tokens", redo=redo), self.home / "tokens", b, redo
        )

    def change(self, change, first, second):
        if change == "free_shard":
            for path in sorted(self.home.glob("packed/*.tar"))[first % 3 :][:1]:
                path.unlink()
            return
        free = next(n for n in range(first, 999) if n not in self.files)
        name = free if change == "add" else pick(self.files, first)
        rows = self.files.pop(name, {})
        (self.source / f"p{name}.parquet").unlink(missing_ok=True)
        if change in ("add", "replace"):
            rows = {self.new_clip(): "text" for _ in range(1 + second % 3)}
        rows = {
            "correct": rows | {pick(rows, second): f"text {second}"},
            "reverse": dict(reversed(rows.items())),
            "drop_row": dict(list(rows.items())[1:]),
            "delete": {},
        }.get(change, rows)
        if rows:
            name = free if change == "rename" else name
            self.files[name] = rows
            table = [{"audio": {"bytes": clip(n), "path": None}, "text": text} for n, text in rows.items()]
            write_parquet(self.source / f"p{name}.parquet", table)


class Shards(History):
    """Tars go through `repair`, and with one side table through `tokenize`. `tars` has clips by key."""

    CHANGES = [
        "add", "add", "grow", "correct", "blank", "delete", "drop", "rename", "swap", "move", "rekey",
        "cut", "empty", "error_page", "mend", "wrong_table",
    ]  # fmt: skip

    @initialize()
    def begin(self):
        self.tars, self.texts, self.harmed, self.table_is_wrong = {}, {}, set(), False
        self.step([("add", number, number) for number in range(3)], None, None, None)

    @rule(changes=changes_from(CHANGES), a=KILLS, b=KILLS, redo=REDOS)
    def step(self, changes, a, b, redo):
        for change, first, second in changes:
            if self.tars or change == "add":
                self.change(change, first, second)
        keys = {key: number for clips in self.tars.values() for key, number in clips.items()}
        rows = [{"key": key + "x" * self.table_is_wrong, "text": self.texts[n]} for key, n in keys.items()]
        table = write_files(self.home, {"table.jsonl": "\n".join(map(json.dumps, rows))}) / "table.jsonl"
        whole = [n for name, clips in self.tars.items() if name not in self.harmed for n in clips.values()]
        tokens, copies = self.home / "tokens", self.home / "repaired"

        def repair(redo):
            return wdsproc.repair(self.source, copies, run=wdsproc.RunSettings(workers=0, redo=redo))

        wanted = {number: self.texts[number] or f"own {number}" for number in whole}
        self.run(lambda redo: tokenize(self.source, tokens, table, redo=redo), tokens, a, redo, wanted)
        self.run(repair, copies, b, redo, {number: f"own {number}" for number in whole})

    def change(self, change, first, second):
        free = next(n for n in range(second, 999) if n not in self.tars)
        name = free if change == "add" else pick(self.tars, first)
        other = pick(self.tars or [name], second)
        clips = self.tars.setdefault(name, {})
        key = pick(clips, second) if clips else None
        if change in ("correct", "blank"):
            self.texts[clips[key]] = f"text {first}" if change == "correct" else ""
        elif change == "wrong_table":
            self.table_is_wrong = not self.table_is_wrong
        elif change in ("cut", "empty", "error_page"):
            content = {"cut": self.tar(name)[: 2500 * len(clips)], "empty": b"", "error_page": b"<html>"}[
                change
            ]
            write_files(self.source, {f"{name}.tar": content})
            self.harmed.add(name)
        elif change in ("rename", "swap"):
            self.write(name, free if change == "rename" else other, exchange=True)
        else:
            for _ in range({"add": 1 + first % 3, "grow": 1}.get(change, 0)):
                number = self.new_clip()
                clips[f"s{number}"], self.texts[number] = number, f"text {number}"
            if change == "move":
                self.tars[other][key] = clips.pop(key)
            elif change == "rekey":
                clips[f"{key}k"] = clips.pop(key)
            elif change in ("drop", "delete"):
                self.tars[name] = {each: n for each, n in clips.items() if change == "drop" and each != key}
            self.write(name, other if change == "move" else name)

    def write(self, one, other, exchange=False):
        if exchange:
            self.tars[one], self.tars[other] = self.tars.get(other, {}), self.tars[one]
        for name in {one, other}:
            self.harmed.discard(name)
            write_files(self.source, {f"{name}.tar": self.tar(name)})
            if not self.tars[name]:
                del self.tars[name]
                (self.source / f"{name}.tar").unlink()

    def tar(self, name):
        members = {}
        for key, number in self.tars[name].items():
            members |= {f"{key}.wav": clip(number), f"{key}.txt": f"own {number}".encode()}
        return tar_bytes(members)


@pytest.mark.filterwarnings("ignore:.*is read without")
@pytest.mark.parametrize("history", [Corpus, OneCommand, Parquet, Shards])
def test_no_history_loses_or_doubles_a_sample(history):
    seeded = hypothesis.seed(int(os.environ.get("HISTORY_SEED", 0)))(history)
    many = int(os.environ.get("HISTORIES", 10))
    # Shrinking takes minutes, and a history of six steps can be read as it is.
    settings = hypothesis.settings(
        max_examples=many, stateful_step_count=6, phases=[hypothesis.Phase.generate]
    )
    run_state_machine_as_test(seeded, settings=settings)
