"""Decompressing a gzip, bzip2 or xz stream, such that every fault is reported and no good byte is lost.

The standard library's file classes drop the block in which a fault lies, and ignore junk at the end.
"""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from wdsproc.core.problems import Problem
from wdsproc.storage.backend import Download
from wdsproc.tar.headers import BLOCK, parse_header

_CHUNK_BYTES = 1 << 20  # This much is read from the download, or asked of the decoder, at a time.
_INPUT_STEP_BYTES = 1 << 14  # This much is fed to the decoder at a time.
_GZIP_WINDOW_BITS = 31  # This tells zlib to expect gzip's header and checksum.


class Compression(NamedTuple):
    """A format of compression, whose files begin with `magic`."""

    name: str
    magic: bytes
    make_decoder: Callable[[], Any]


_COMPRESSIONS = (
    Compression(name="gzip", magic=b"\x1f\x8b", make_decoder=lambda: zlib.decompressobj(_GZIP_WINDOW_BITS)),
    Compression(name="bzip2", magic=b"BZh", make_decoder=bz2.BZ2Decompressor),
    Compression(name="xz", magic=b"\xfd7zXZ\0", make_decoder=lzma.LZMADecompressor),
)


def detect_compression(first_bytes: bytes) -> Compression | None:
    """Return the compression of a file that begins with these bytes, or None if it has none."""
    if parse_header(first_bytes[:BLOCK]):  # The name of a tar's first member may begin like a magic number.
        return None
    for compression in _COMPRESSIONS:
        if first_bytes.startswith(compression.magic):
            return compression
    return None


class Decompressor:
    """Reads a compressed download up to its last checksum, and keeps all that came before a fault.

    A compressed file can be several streams, one after another, which the formats call its members.
    `first_bytes` are the bytes that were taken from the download already. Faults are added to `problems`.
    """

    def __init__(
        self, download: Download, first_bytes: bytes, compression: Compression, problems: list[Problem]
    ) -> None:
        self._download = download
        self._compression = compression
        self._problems = problems
        self._input = first_bytes
        self._input_used = 0
        self._output_size = 0
        self._decoder = compression.make_decoder()
        self._stream_count = 1
        self._ended = False
        self._has_backlog = False  # This says that the decoder may have more output without more input.

    def read(self) -> bytes:
        """Return some more decompressed bytes, or no bytes at the end or after a fault."""
        while not self._ended:
            data = b""
            if not self._has_backlog:
                data = self._next_input()
            if self._decoder.eof:
                if not data:
                    self._ended = True
                    break
                data = data.lstrip(b"\0")  # A file that was written for a tape is padded with zeros.
                if not data:
                    continue
                self._begin_next_stream()
            elif not data and not self._has_backlog:
                self._fail(f"the {self._compression.name} stream is cut short")
                break
            output = self._decode(data)
            if output:
                self._output_size += len(output)
                return output
        return b""

    def _begin_next_stream(self) -> None:
        self._decoder = self._compression.make_decoder()
        self._stream_count += 1
        if self._stream_count == 2:
            detail = f"webdataset stops after the first {self._compression.name} member"
            self._report("multi_member_compression", detail)

    def _decode(self, data: bytes) -> bytes:
        """Feed the decoder and return its output. After a fault, return what came before the fault."""
        # Only zlib's decoder hands back the input that it has not used, and only that one can be copied.
        data = getattr(self._decoder, "unconsumed_tail", b"") + data
        decoder_before = None
        if hasattr(self._decoder, "copy"):
            decoder_before = self._decoder.copy()
        try:
            output: bytes = self._decoder.decompress(data, _CHUNK_BYTES)
        except (zlib.error, lzma.LZMAError, OSError) as error:
            output = b""
            if decoder_before is not None:
                output = _decode_until_fault(decoder_before, data)
            self._output_size += len(output)
            self._fail(f"{self._compression.name} says: {error}")
            return output
        self._has_backlog = len(output) == _CHUNK_BYTES and not self._decoder.eof
        if self._decoder.eof:
            self._input = self._decoder.unused_data + self._input[self._input_used :]
            self._input_used = 0
        return output

    def _next_input(self) -> bytes:
        if self._input_used >= len(self._input):
            self._input = self._download.read(_CHUNK_BYTES)
            self._input_used = 0
        start = self._input_used
        self._input_used += _INPUT_STEP_BYTES
        return self._input[start : self._input_used]

    def _fail(self, detail: str) -> None:
        self._ended = True
        # A faulty transfer raises only at its end, and must not be taken for a damaged file.
        while self._download.read(_CHUNK_BYTES):
            pass
        self._report("bad_compression", detail)

    def _report(self, code: str, detail: str) -> None:
        self._problems.append(Problem(code, detail, offset=self._output_size))


def _decode_until_fault(decoder: Any, data: bytes) -> bytes:
    """Feed a zlib decoder one byte at a time, and return all that it gives before it fails."""
    outputs = []
    try:
        for index in range(len(data)):
            outputs.append(decoder.decompress(data[index : index + 1]))
    except zlib.error:
        pass
    return b"".join(outputs)
