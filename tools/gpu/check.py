"""The rows of the table: the publisher's model, the real command, and running out of memory."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from benchmarks import jobs

import wdsproc
from gpu.command import run_job
from gpu.corpus import COMPARED, Corpus
from wdsproc.codecs import encoder
from wdsproc.codecs.precision import use_precision
from wdsproc.core.errors import first_line
from wdsproc.core.text import count

FAILED = "FAILED"
_TELLING_SECONDS = 2  # a shorter job is mostly its start and its end


class Row(NamedTuple):
    """`busy` is the share of time in which the device had work, as the job's summary gives it."""

    clips: str
    tool: str
    audio: str = ""
    speed: str = ""
    gpu_busy: str = ""
    busy: str = ""
    cores: str = ""
    rank_cores: str = ""
    agreement: str = ""


HEADER = ("Clips", "Tool", "Audio (s)", "Speed", "GPU busy", "Had work", "Cores", "The rank's", "Agreement")


@contextlib.contextmanager
def short_of_memory(device: torch.device) -> Iterator[list[int]]:
    """Yields the size of each attempt that failed. A GPU is really limited; on a CPU, batches are refused."""
    failures: list[int] = []
    run = encoder.Encoder._run

    def limited(
        self: Any, codec: Any, on: torch.device, sounds: Sequence[encoder.WindowAudio], *rest: Any
    ) -> Any:
        clips = sum(map(len, sounds))
        try:
            if device.type == "cpu" and clips > 2:
                raise MemoryError
            return run(self, codec, on, sounds, *rest)
        except (MemoryError, RuntimeError):
            failures.append(clips)
            raise

    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved(device) + 3e8) / torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(share, device)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        stack.enter_context(mock.patch.object(encoder.Encoder, "_run", limited))
        yield failures


class Check:
    """One codec on one length of clips. The first tool to come through is what the others must agree with."""

    def __init__(self, name: str, corpus: Corpus, out: Path, device: torch.device) -> None:
        self.name = name
        self.corpus = corpus
        self.out = out
        self.device = device
        self.oracle = ""

    def upstream(self, peers: Any, model: Any, batch_size: int, warm_up: bool) -> Row:
        """Run the publisher's model on the compared shard."""
        row = Row(str(self.corpus.clips), "upstream padded" if batch_size > 1 else "upstream loop")
        (shard,) = self.corpus.shards(1)
        try:
            with use_precision("fp32", self.device, foreign=True):
                for _ in range(1 + warm_up):  # a GPU's libraries choose their kernels on first use
                    began = time.perf_counter()
                    peers.tokenize(self.name, model, shard, self.out, batch_size, str(self.device))
        except RuntimeError as error:  # on a long clip it runs out of memory, or cuDNN refuses the LSTM
            return row._replace(agreement=f"cannot: {first_line(error)[:80]}")
        audio = self.corpus.compared_seconds
        return row._replace(
            audio=f"{audio:,.0f}",
            speed=f"{audio / (time.perf_counter() - began):,.1f}",
            agreement=self._agreement(row.tool, exact=False),
        )

    def command(self, settings: wdsproc.CodecSettings, shards: int) -> Row:
        """Run `wdsproc tokenize` on that many shards."""
        row = Row(str(self.corpus.clips), f"{settings.kernels} {settings.precision}")
        shutil.rmtree(self.out, ignore_errors=True)
        try:
            job = run_job(self.corpus.shards(shards), self.out, settings)
        except RuntimeError as error:
            return row._replace(agreement=f"{error}: {FAILED}")
        audio = job.summary["audio_seconds"]
        caveat = " (too short a run)" if job.seconds < _TELLING_SECONDS else ""
        return row._replace(
            audio=f"{audio:,.0f}",
            speed=f"{audio / job.seconds:,.1f}{caveat}",
            gpu_busy="" if job.gpu_busy is None else f"{job.gpu_busy:.0%}",
            busy=f"{job.summary['run']['device']['busy']:.0%}",
            cores=f"{job.cores:.1f}",
            rank_cores=f"{job.rank_cores:.1f}",
            agreement=self._agreement(row.tool, exact=settings.precision == "fp32"),
        )

    def out_of_memory(self, settings: wdsproc.CodecSettings) -> Row:
        """Tokenize the compared shard in this process, whose memory can be limited."""
        row = Row(str(self.corpus.clips), f"{settings.kernels}, out of memory")
        shutil.rmtree(self.out, ignore_errors=True)
        loaded = encoder.load_codec(settings)  # the limit is for what comes on top of the weights
        with (
            short_of_memory(self.device) as failures,
            mock.patch.object(encoder, "load_codec", lambda _: loaded),
        ):
            try:
                wdsproc.tokenize(self.corpus.shards(1), self.out, settings)
                agreement = self._agreement(row.tool, exact=True)
            except Exception as error:  # whatever it is, the other rows are worth having
                agreement = f"{type(error).__name__}: {first_line(error)}: {FAILED}"
        return row._replace(
            tool=f"{row.tool} {count(len(failures), 'time')}",
            agreement=agreement if failures else f"{agreement}: {FAILED}",
        )

    def _agreement(self, tool: str, exact: bool) -> str:
        """Compare the latest output with the oracle's, or make it the oracle."""
        kept = self.corpus.folder / self.name
        if not self.oracle:
            self.oracle = tool
            kept.mkdir()
            shutil.copy(self.out / COMPARED, kept)
            return ""
        found = jobs.agreement(self.out, kept, self.name)
        said = jobs.in_words(found) + ("" if self.oracle == "upstream loop" else f" with {self.oracle}")
        return f"{said}: {FAILED}" if exact and not found.passes else said
