"""What tools/chaos.py attacks: a job for each kind of source, and exports. Their servers are unreliable."""

import gzip
import hashlib
import json
import random
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import checkout  # noqa: F401

from devkit import forked
from devkit.folders import byte_tokenizer
from devkit.shards import speech_shards
from devkit.web import TOKEN, Hub, ranged

SHARDS, SAMPLES = 24, 6
FAULTY_SHARE = 0.1


class Tokenize:
    """A command, and how to see in its folder how often it has started and how far it has come."""

    main = staticmethod(forked.wdsproc)
    launchers = {"one process": 6, "job array": 4, "two jobs": 3, "ranks with a store": 6, "torchrun": 1}
    describing = ("README.md", "sizes.json")  # what is there so far

    def __init__(self, *words: object) -> None:
        self.words = ["tokenize", *words, "--codec", "devkit.toy:load", "--no-clip", "--retries", 20]

    def starts(self, out: Path) -> int:
        return len(list(out.glob("__wdsproc__/runs/*")))

    def steps(self, out: Path) -> int:
        return len(list(out.glob("__wdsproc__/receipts/*.json")))

    def finished(self, out: Path) -> bool:
        return self.steps(out) == SHARDS

    def temporary(self, out: Path) -> list[Path]:
        return list(out.rglob(".*"))

    def results(self, out: Path) -> dict[str, bytes]:
        """Every file that does not record who made it and when."""
        paths = [*out.glob("*.*"), *out.glob("__wdsproc__/index/*"), *out.glob("__wdsproc__/recipe.json")]
        return {str(path.relative_to(out)): path.read_bytes() for path in paths}

    def false_receipts(self, out: Path) -> list[Path]:
        def holds(receipt: Path) -> bool:
            tar = out / f"{receipt.stem}.tar"
            digest = tar.exists() and hashlib.sha256(tar.read_bytes()).hexdigest()
            return json.loads(receipt.read_text())["sha256"] == digest

        return [path for path in out.glob("__wdsproc__/receipts/*.json") if not holds(path)]


def _with_small_parts(words: list[str]) -> None:
    from wdsproc.folder import bundles

    bundles.LEAST_BYTES = 1  # so that each shard is a part
    forked.wdsproc(words)


class Export(Tokenize):
    """Its folder appears whole. Until then, the work lies beside it."""

    main = staticmethod(_with_small_parts)
    launchers = {"one process": 3, "two jobs": 1, "ranks with a store": 3}
    describing = ()

    def __init__(self, *words: object) -> None:
        self.words = ["export", *words]

    def starts(self, out: Path) -> int:
        return len(self.temporary(out))

    def steps(self, out: Path) -> int:
        try:
            return len(list(out.parent.glob(".wdsproc-export/*/done/*/*")))
        except FileNotFoundError:  # the work is being cleared away
            return 0

    def finished(self, out: Path) -> bool:
        return out.exists()

    def temporary(self, out: Path) -> list[Path]:
        hidden = [*out.parent.glob(".*"), *out.glob(".*")]
        return [path for path in hidden if path.name != ".wdsproc-files"]  # the export's record stays

    def results(self, out: Path) -> dict[str, bytes]:
        paths = [*out.glob("[!.]*"), *out.glob("[!.]*/**/*")]
        return {str(path.relative_to(out)): path.read_bytes() for path in paths if path.is_file()}


class Sources:
    """The corpus on disk, over HTTP and on the Hub. It takes over `web`, a server of `devkit.web`."""

    def __init__(self, folder: Path, web: Any, seed: int) -> None:
        self.folder, self.url, self.random = folder, web.url, random.Random(seed)
        self.shards = folder / "in"
        paths = speech_shards(self.shards, SHARDS, SAMPLES)
        self.files = {path.name: path.read_bytes() for path in paths}
        self.files["shards.txt"] = "\n".join(self.files).encode()
        for path in paths:
            self.files[f"{path.stem}.jsonl.gz"] = gzip.compress(_table(path.stem))
            (folder / f"{path.stem}.jsonl").write_bytes(_table(path.stem))
        (folder / "manifest.json").write_bytes(b"\n".join(_table(path.stem) for path in paths))
        self.hub = Hub(web.url)
        self.hub.commit(self.files)
        self.env = {"HF_ENDPOINT": web.url, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        (folder / "tmp").mkdir()
        self.env["TMPDIR"] = str(folder / "tmp")  # or killed jobs would litter the machine's
        self.unreliable, self.faults = False, Counter[str]()
        web.answer = self._answer

    def workloads(self, tokens: Callable[[], Path]) -> dict[str, Callable[[], Tokenize]]:
        """`tokens` gives the folder to export."""
        hub, where = "hf://datasets/me/speech", ("--where", "n != 1 and seconds < 0.26 and peak_db > -60")

        def rows(*flags: object) -> Export:
            common = ("--template", "tts", "--tokenizer", self._tokenizer, "--holdout", "speaker=0.2")
            return Export(tokens(), *common, *flags)

        return {
            "local": lambda: Tokenize(self.shards),
            "http": lambda: Tokenize(f"{self.url}/web/shards.txt"),
            "hub": lambda: Tokenize(hub, "--metadata", f"{hub}/*.jsonl.gz"),
            "one-table": lambda: Tokenize(self.shards, "--metadata", self.folder / "manifest.json"),
            "tables": lambda: Tokenize(self.shards, "--metadata", self.folder / "*.jsonl"),
            "where": lambda: Tokenize(self.shards, *where),
            "packed-rows": lambda: rows("--pack", "--length", 200),
            "megatron": lambda: rows("--format", "megatron", "--where", "n != 1"),
        }

    @cached_property
    def _tokenizer(self) -> str:
        return byte_tokenizer(self.folder / "tokenizer")

    def _answer(self, request: Any) -> None:
        request.server.requests.clear()
        data = self.files.get(name := request.path.partition("?")[0].rpartition("/")[2])
        version = {"ETag": f'"{name}"'}
        faults = ["503", "429"] + ["cut"] * 2 * bool(data)
        fault = self.unreliable and self.random.random() < FAULTY_SHARE and self.random.choice(faults)
        if request.headers["Range"] and self.random.random() < 2 * FAULTY_SHARE:
            fault = "Range ignored"
        if fault:
            self.faults[fault] += 1
        if fault in ("503", "429"):
            request.reply(status=int(fault), **{"Retry_After": "0"} if fault == "429" else {})
        elif fault and data:
            end = self.random.randrange(len(data)) if fault == "cut" else None
            request.reply(data[:end], length=len(data), **version)
        elif not re.match("/(web|moved)/", request.path):
            self.hub(request)
        elif data is None:
            request.reply(status=404)
        elif request.path.startswith("/web/"):
            request.reply(status=308, Location=f"/moved/{name}")
        else:
            ranged(request, data, **version)


def _table(shard: str) -> bytes:
    """NeMo's manifest, which cuts every other recording in two."""
    spans = [[{}], [{"offset": at, "duration": 0.1} for at in (0, 0.1)]]
    rows = (
        {
            "audio_filepath": f"s{n:02d}.flac",
            "text": f"{shard} {n} {span}",
            "speaker": f"{shard}{n % 2}",
            "shard_id": int(shard),
            **span,
        }
        for n in range(SAMPLES)
        for span in spans[n % 2]
    )
    return "\n".join(map(json.dumps, rows)).encode()
