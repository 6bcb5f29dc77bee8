"""WAV, AIFF, Wave64, CAF, AU and SPHERE: a header that states a size, and then sound with no marks in it."""

import math
import re
import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from wdsproc.audio.containers.parts import AudioPart, Doubt, is_placeholder
from wdsproc.audio.containers.tags import before_tags
from wdsproc.core.errors import DataError

_SLIGHTLY = 44  # the bytes of a plain WAV header, which some writers count as sound
_MPEG_IN_WAV = (b"\x50\0", b"\x55\0")
_TAG_CHUNKS = (b"LIST", b"id3 ", b"ID3 ")
_SPHERE_SIZE = (b"sample_count", b"channel_count", b"sample_n_bytes")
_CHUNK_NAME = re.compile(rb"[A-Za-z_(][ -~]{3}")


class _Form(NamedTuple):
    name: str
    first: int  # chunk
    head: struct.Struct  # of a chunk: its name and size
    align: int
    sound: bytes = b"data"
    counted: int = 0  # bytes of the head that its size includes
    preamble: int = 0  # bytes of the sound's chunk before the sound


_WAV = _Form("WAV", 12, struct.Struct("<4sI"), 2)
_FORMS = {
    **dict.fromkeys((b"RIFF", b"RF64", b"BW64"), _WAV),
    b"RIFX": _Form("WAV", 12, struct.Struct(">4sI"), 2),
    b"FORM": _Form("AIFF", 12, struct.Struct(">4sI"), 2, b"SSND", preamble=8),
    b"riff": _Form("Wave64", 40, struct.Struct("<4s12xQ"), 8, counted=24),
    b"caff": _Form("CAF", 8, struct.Struct(">4sQ"), 1, preamble=4),
}


def chunked_part(data: bytes, start: int) -> AudioPart:
    data = data[start:]
    form = _FORMS[data[:4]]
    before, at = _up_to_sound(data, form)
    stated = form.head.unpack_from(data, at - form.head.size)[1] - form.counted
    if b"ds64" in before and stated == 0xFFFFFFFF:
        stated = int.from_bytes(data[before[b"ds64"] + 8 : before[b"ds64"] + 16], "little")
    unset = stated <= form.preamble and _after_chunks(data, form, at + max(stated, 0)) < len(data)
    size, doubts = _sound_size(data, form.name, at, None if unset or stated < 0 else stated)
    end = _after_chunks(data, form, at + size)
    if b"fmt " in before and data.startswith(_MPEG_IN_WAV, before[b"fmt "]):
        return AudioPart(data[at : at + size], start + end, False, doubts, wrapped=True)
    # libsndfile takes all that follows for sound in a Wave64. Elsewhere the format's chunk can come last.
    kept = data[: at + size if form.name == "Wave64" else end]
    kept = kept if size == stated else _resized(kept, form, at, size)
    if form is _WAV and at % 2 and b"fmt " in before:  # a chunk lacks its padding, which stops the decoders
        first = before[b"fmt "]
        last = min(first + form.head.unpack_from(kept, first - 8)[1], at - 8)
        kept = kept[:12] + kept[first - 8 : last] + kept[at - 8 :]
    return AudioPart(kept, start + end, False, doubts)


def au_part(data: bytes, start: int) -> AudioPart:
    data = data[start:]
    at, stated = (int.from_bytes(data[n : n + 4], "big") for n in (4, 8))
    size, doubts = _sound_size(data, "AU", at, stated or None)
    return AudioPart(data[:8] + b"\xff" * 4 + data[12 : at + size], start + at + size, False, doubts)


def sphere_part(data: bytes, start: int) -> AudioPart:
    data = data[start:]
    at = int(data[8:15]) if data[8:15].strip().isdigit() else 1024
    if b"embedded" in data[:at]:  # compressed
        return AudioPart(data, start + len(data), False)
    numbers = dict(re.findall(rb"(\w{1,20}) -i (\d{1,12})\s", data[:at]))
    stated = math.prod(int(numbers.get(key, 0)) for key in _SPHERE_SIZE)
    size, doubts = _sound_size(data, "SPHERE", at, stated or None)
    return AudioPart(data[: at + size], start + at + size, False, doubts)


def _sound_size(data: bytes, name: str, at: int, stated: int | None) -> tuple[int, tuple[Doubt, ...]]:
    """Of the sound that begins at `at`. Raises DataError if it is cut."""
    if at > len(data):
        raise DataError("truncated_audio", f"the {name} ends before its sound begins")
    if stated is not None and stated <= len(data) - at:
        return stated, ()
    end = before_tags(data, at, _next_header(data, at))
    if (listed := data.rfind(b"LIST", at, end)) > 0 and _after_chunks(
        data[listed:end], _WAV, 0, ()
    ) + listed == end:
        end = listed
    present = end - at
    if stated is None or stated >> 40 or is_placeholder(stated):
        return present, ()
    if stated in (present + 1, end - 8, end):  # it counts a padding byte, or the header
        return present, ()
    detail = f"the {name} declares {stated} bytes of sound but holds {present}"
    if stated > present + _SLIGHTLY:
        raise DataError("truncated_audio", detail)
    return present, (("unsure_end", detail),)


def _next_header(data: bytes, at: int) -> int:
    """That of another file like this one, or the end."""
    while (at := data.find(data[:4], at + 1)) > 0:
        if data.startswith(data[4:8], at + 4) or data.startswith(data[8:12], at + 8):
            return at
    return len(data)


def _chunks(data: bytes, form: _Form, at: int) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name, and where its content begins and ends. Some writers leave out the padding."""
    while at < len(data):
        padded = (each for each in (at + -at % form.align, at, at + 1) if _CHUNK_NAME.match(data, each))
        at = next(padded, len(data)) + form.head.size
        if at > len(data):
            return
        name, size = form.head.unpack_from(data, at - form.head.size)
        yield name, at, (at := at + max(size - form.counted, 0))


def _up_to_sound(data: bytes, form: _Form) -> tuple[dict[bytes, int], int]:
    """Where the content of each chunk before the sound's begins, and where that one's does."""
    before: dict[bytes, int] = {}
    for name, at, _ in _chunks(data, form, form.first):
        if name == form.sound:
            return before, at
        before[name] = at
    # The decoders, too, look past a chunk whose size is wrong.
    if not form.first <= (at := data.find(form.sound, form.first)) <= len(data) - form.head.size:
        raise DataError("truncated_audio", f"the {form.name} ends before its sound begins")
    return before, at + form.head.size


def _after_chunks(data: bytes, form: _Form, at: int, may_be_cut: Container[bytes] = _TAG_CHUNKS) -> int:
    """The end of those from `at` on that hold no sound."""
    for name, _, end in _chunks(data, form, at):
        if name == form.sound or name in _FORMS or (end > len(data) and name not in may_be_cut):
            break
        at = min(end, len(data))
    return at


def _resized(data: bytes, form: _Form, at: int, size: int) -> bytes:
    width = struct.calcsize(code := form.head.format[0] + form.head.format[-1])
    most = (1 << 8 * width) - 1
    head = bytearray(data[:at])
    struct.pack_into(code, head, at - width, min(size + form.counted, most))
    if form.name != "CAF":
        whole = len(data) - form.head.size + form.counted
        struct.pack_into(code, head, form.head.size - width, min(whole, most))
    if form is _WAV:
        head[:] = b"RIFF" + head[4:].replace(b"ds64", b"JUNK", 1)
    return b"".join([head, memoryview(data)[at:]])
