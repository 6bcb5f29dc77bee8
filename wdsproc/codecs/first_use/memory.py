"""What a machine remembers of its checks, and how the ranks of one job share a check.

A pass is a small file in the user's cache, which never expires. So is a mismatch, until a later comparison
passes. Any other outcome is left in a note that only the processes of the running job heed. No failure of the
cache's disk is an error.
"""

import hashlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import msgspec

from wdsproc.codecs.protocol import StreamInfo
from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.core.ranks import find_rank
from wdsproc.storage.claims import FolderClaims, pause
from wdsproc.storage.scratch import get_cache_folder, write_atomically

_unwritten_passes: set[Path] = set()
"""The passes of this process that a read-only cache did not take."""


class Outcome(msgspec.Struct, frozen=True):
    """How a check ended. It has "agreed" if the engines agree, but on too little of the job's own sound."""

    kind: Literal["passed", "agreed", "unchecked", "mismatch"]
    message: str = ""


class _Note(msgspec.Struct, frozen=True):
    written_at: float
    outcome: Outcome


class Mismatch(msgspec.Struct, frozen=True):
    """Which kernels of which release have failed with some weights, and what the job said about it."""

    kernels: str
    version: str
    message: str


def list_mismatches(codec: str, info: StreamInfo) -> list[Mismatch]:
    """Return the mismatches that this machine remembers for a codec with these weights and settings."""
    paths = _get_folder().glob(f"{_name_model(codec, info)}-*.mismatch")
    return [mismatch for mismatch in map(_read_mismatch, paths) if mismatch]


class CheckMemory:
    """The outcome of a codec's check under one set of `conditions`, which are plain JSON values."""

    def __init__(self, codec: str, info: StreamInfo, conditions: Mapping[str, Any]) -> None:
        # `info` has the weights' hash, and the settings that change values.
        self._record = _encode({"codec": codec, "stream": asdict(info), **conditions})
        self._name = hashlib.sha256(self._record).hexdigest()[:32]
        self._folder = _get_folder()
        self._mismatch_path = self._folder / f"{_name_model(codec, info)}-{self._name}.mismatch"
        self._pass_path = self._folder / f"{self._name}.json"
        # Another node or another Python may have other packages, so each has its own note.
        place = hashlib.sha256(repr((socket.gethostname(), sys.executable)).encode()).hexdigest()[:8]
        self._note_path = self._folder / f"{self._name}-{place}.note"
        self._created_at = time.time()
        self._created_by = os.getpid()

    def recall(self) -> Outcome | None:
        """Return a pass of any age, or else the outcome that another process of this job has had."""
        if self._pass_path in _unwritten_passes:
            return Outcome("passed")
        with suppress(OSError):
            if self._pass_path.read_bytes() == self._record:
                return Outcome("passed")
        if self._has_siblings():
            with suppress(OSError, msgspec.DecodeError):
                note = msgspec.json.decode(self._note_path.read_bytes(), type=_Note)
                if self._created_at <= note.written_at <= time.time():
                    return note.outcome
        return None

    def store(self, outcome: Outcome) -> None:
        """Remember a pass for good, or leave a note of another outcome for the rest of this job."""
        if outcome.kind == "passed":
            with suppress(OSError):
                self._mismatch_path.unlink()
            if not _try_to_write(self._pass_path, self._record):
                _unwritten_passes.add(self._pass_path)
        elif self._has_siblings():
            note = _Note(written_at=time.time(), outcome=outcome)
            _try_to_write(self._note_path, msgspec.json.encode(note))

    def recall_mismatch(self) -> Mismatch | None:
        return _read_mismatch(self._mismatch_path)

    def store_mismatch(self, mismatch: Mismatch) -> None:
        _try_to_write(self._mismatch_path, msgspec.json.encode(mismatch))

    @contextmanager
    def take_turn(self) -> Iterator[None]:
        """Wait until no other process is making this check, and keep the others waiting during the block."""
        claims = FolderClaims(self._folder)
        waiting_since = time.monotonic()
        while True:
            with claims.claim(self._name) as is_mine:
                if is_mine:
                    yield
                    return
            pause(waiting_since)

    def _has_siblings(self) -> bool:
        """Tell whether this process is one of several ranks, or a forked worker of a user's loader."""
        if os.getpid() != self._created_by:
            return True
        try:
            return find_rank().world_size > 1
        except UsageError:  # The variables are some other program's.
            return False


def _get_folder() -> Path:
    return get_cache_folder() / "checked"


def _encode(facts: Mapping[str, Any]) -> bytes:
    return json.dumps(facts, sort_keys=True, indent=1, default=str).encode()


def _name_model(codec: str, info: StreamInfo) -> str:
    return hashlib.sha256(_encode({"codec": codec, "stream": asdict(info)})).hexdigest()[:16]


def _read_mismatch(path: Path) -> Mismatch | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Mismatch)
    return None


def _try_to_write(path: Path, data: bytes) -> bool:
    try:
        write_atomically(path, data)
    except (OSError, WdsprocError):
        return False
    return True
