"""Tars, and their members that are not audio."""

import contextlib
import gzip
import io
import lzma
import tarfile

import numpy as np
import webdataset as wds

from devkit.scanning import scanned
from devkit.shards import tar_bytes
from wdsproc.folder.card import find_datasets_warnings
from wdsproc.samples import fields
from wdsproc.samples.grouping import drop_incomplete_samples, group_adjacent_members
from wdsproc.tar.headers import BLOCK, MAGIC, MAGIC_AT, parse_header, parse_pax
from wdsproc.tar.scanner import Member
from wdsproc.tar.writer import npy_bytes


def with_checksums_mended(data: bytes) -> bytes:
    """So that a mutated header gets past its checksum, to the code behind it."""
    blocks = [data[at : at + BLOCK] for at in range(0, len(data), BLOCK)]
    return b"".join(
        b[:148] + b"%06o\0 " % (sum(b[:148] + b[156:]) + 256) + b[156:]
        if b.startswith(MAGIC, MAGIC_AT)
        else b
        for b in blocks
    )


def tars() -> list[bytes]:
    keys = ["a", "d/é", "folder/" * 15 + "b", "c"]
    members = {f"{key}.{field}": b"x" * 256 * n for n, key in enumerate(keys) for field in ("wav", "txt")}
    with wds.TarWriter(timed := io.BytesIO(), mtime=1700000000.25) as writer:
        for key in "abc":
            writer.write({"__key__": key, "wav": b"x" * 700, "txt": b"y"})
    kinds = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    return [*(tar_bytes(members, kind) for kind in kinds), timed.getvalue()]


def compressed_tars() -> list[bytes]:
    data = tars()[0]
    return [
        gzip.compress(data[:999], mtime=0) + gzip.compress(data[999:], mtime=0),
        lzma.compress(data, preset=0),
    ]


def try_scanner(data: bytes) -> None:
    """A file, a stream and a scan of headers alone agree, with each other and with `tarfile`."""
    members, problems = scanned(data, "file")
    damaged = any(problem.is_damage for problem in problems)
    assert damaged == any(problem.is_damage for problem in scanned(data, "stream")[1]), "a stream differs"
    list(drop_incomplete_samples(group_adjacent_members([*members, *problems])))  # This must not raise.
    headers_only = scanned(data, "file", content=False)[1]
    assert damaged or not any(problem.is_damage for problem in headers_only), "headers alone look worse"
    if not problems:
        with contextlib.suppress(tarfile.TarError, ValueError), tarfile.open(fileobj=io.BytesIO(data)) as tar:
            theirs = [file.read() for each in tar if (file := tar.extractfile(each))]
            assert len(theirs) <= len(members) or any(each.name.endswith("/") for each in tar), (
                "a member is lost"
            )


def try_headers(data: bytes) -> None:
    header = parse_header(with_checksums_mended(data[:BLOCK]))
    assert header is None or header.size >= 0
    assert int((parse_pax(data[BLOCK:]) or {}).get(b"size", 0)) >= 0


def try_fields(data: bytes) -> None:
    if data.startswith(b"\x93"):
        assert fields.npy_layout(data)[1] == np.load(io.BytesIO(data)).shape
    else:
        list(find_datasets_warnings("k", "json", Member("k.json", 0, len(data), data)))
        fields.parse_json(fields.read_text(data))


def pax_headers() -> list[bytes]:
    return [tarfile.TarInfo("é" * 90).tobuf(tarfile.PAX_FORMAT)[:BLOCK] + b"11 size=12\n12 path=a.x\n"]


def arrays_and_text() -> list[bytes]:
    text = '{"text": ["é\\"[", {"a": 1}]}'
    return [npy_bytes(np.zeros((2, 9), np.int16)), text.encode(), text.encode("utf-16"), b"[" * 199]
