"""Pass results between nodes that share no disk, through the key-value store of the job's launcher.

Each result has one key in the store. The first byte of its value says what follows:

    (empty)    nobody is at work on it
    C          a claim: its holder, and a number that the holder keeps raising
    R          the result, compressed
    N          nothing: the result is too large to pass on, so each node computes it

A key's name is the hash of all that decides the result. So what an earlier attempt of the job has left in the
store is still right.
"""

import os
import socket
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from wdsproc.core.notices import notice
from wdsproc.core.ranks import under_torchrun
from wdsproc.runtime.store_connection import ConnectionLost, StoreConnection
from wdsproc.storage.claims import ClaimWatch, Holder, keep_beating, read_max_silence

# The store lives in one process's memory, and refuses values above 8 MiB. Both sizes are after compression.
MAX_RESULT_BYTES = 4 << 20
MAX_JOB_BYTES = 512 << 20

_PREFIX = "wdsproc/results"
_FREE = b""
_CLAIM = b"C"
_RESULT = b"R"
_NOT_PASSED_ON = b"N"


class _Claim(msgspec.Struct):
    holder: Holder
    heartbeat: int

    def to_value(self) -> bytes:
        return _CLAIM + msgspec.json.encode(self)


class StoreResults:
    """This process's part in the exchange. Without a store, or once that is lost, it just computes."""

    def __init__(self) -> None:
        self._holder = Holder.for_this_process()
        self._watch = ClaimWatch()

    def fetch_or_compute(self, name: str, compute: Callable[[], bytes]) -> bytes | None:
        """Return the result from the store, or else compute and post it. Return None while another does."""
        key = f"{_PREFIX}/{name}"
        own_value = _Claim(self._holder, heartbeat=0).to_value()
        value = _call("compare_set", key, _FREE, own_value)
        if value and value.startswith(_CLAIM) and value != own_value:
            other = msgspec.json.decode(value.removeprefix(_CLAIM), type=_Claim)
            if self._watch.is_worth_waiting(name, other.holder, other.heartbeat):
                return None
            value = _call("compare_set", key, value, own_value)

        if value is None or value == _NOT_PASSED_ON:
            return compute()
        if value == own_value:
            return self._compute_and_post(key, compute)
        if value.startswith(_RESULT):
            return zlib.decompress(value.removeprefix(_RESULT))
        return None  # Another process was quicker to take the claim over.

    def _compute_and_post(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """Compute a result whose claim this process holds. If that fails, leave it to the others."""
        claim = _Claim(self._holder, heartbeat=0)

        def beat() -> None:
            last_value = claim.to_value()
            claim.heartbeat += 1
            _call("compare_set", key, last_value, claim.to_value())

        try:
            with keep_beating(beat):
                result = compute()
        except BaseException:
            _call("compare_set", key, claim.to_value(), _FREE)
            raise

        value = _RESULT + zlib.compress(result, level=1)
        if len(value) > MAX_RESULT_BYTES:
            value = _NOT_PASSED_ON
        job_bytes = _call("add", f"{_PREFIX}/bytes", len(key) + len(value))
        if job_bytes is None or job_bytes > MAX_JOB_BYTES:
            value = _NOT_PASSED_ON
        _call("set", key, value)
        return result


def _call(method: str, *arguments: Any) -> Any:
    """Call a method of the job's TCPStore. Return None if there is no store, or if it does not answer."""
    address = _find_store()
    if address is None:
        return None
    connection = _connect(address)
    if connection is None or connection.is_lost:
        return None
    try:
        return connection.call(method, *arguments)
    except ConnectionLost as error:
        connection.give_up(error, quietly=True)
        _tell_of_loss(str(error))
        return None


def _find_store() -> tuple[str, int] | None:
    """Return the host and port of a store that is known to have been started for a job of several ranks.

    `MASTER_ADDR` alone proves nothing, since scripts set it long before any process listens there.
    """
    has_agent_store = under_torchrun() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    with suppress(KeyError, ValueError):
        if has_agent_store and int(os.environ["WORLD_SIZE"]) > 1:
            return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return _find_process_group_store()


def _find_process_group_store() -> tuple[str, int] | None:
    """Return the host and port of the TCPStore that `init_process_group` has used, if there is one.

    The group's own connection is not borrowed, as a forked process would share its socket.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    store = distributed.distributed_c10d._get_default_store()
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if isinstance(store, distributed.TCPStore) and distributed.get_world_size() > 1:
        return store.host, store.port
    return None


@cache
def _connect(address: tuple[str, int]) -> StoreConnection | None:
    """Return this process's one connection to the store, so that a lost store delays it only once."""
    try:
        # torch would keep trying a port that refuses it, and fill the log meanwhile.
        socket.create_connection(address, timeout=read_max_silence()).close()
    except OSError as error:
        host, port = address
        _tell_of_loss(f"the job's store at {host}:{port} cannot be reached ({error})")
        return None
    return StoreConnection(is_host=False, address=address, patience=read_max_silence())


def _tell_of_loss(cause: str) -> None:
    notice(f"`load` goes on without the help of other nodes, and may take longer to open: {cause}")
