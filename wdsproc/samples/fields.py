"""What a member holds, going by its field, and how to read the members that are not audio."""

import base64
import hashlib
import io
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from wdsproc.core import limits
from wdsproc.core.errors import DataError, first_line
from wdsproc.core.text import ENCODING_ADVICE, NotTextError, text_of

AUDIO = frozenset({
    "aac", "aif", "aifc", "aiff", "amr", "ape", "au", "caf", "flac", "m4a", "mka", "mp2", "mp3", "oga", "ogg",
    "opus", "sph", "w64", "wav", "wave", "weba", "webm", "wma", "wv",
})  # fmt: skip
IMAGE = frozenset({"bmp", "gif", "jpeg", "jpg", "png", "webp"})
JSON = frozenset({"json", "jsn"})
TEXT = frozenset({"txt", "text", "transcript"})
ORIGINAL_KEY = "original_key"
"""In a sample's JSON, the name that could not be its key."""
_STRINGS_AND_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)


def extension(field: str) -> str:
    return field.rpartition(".")[2]


def stem(field: str) -> str:
    """`en.` for `en.flac`, and nothing for `flac`."""
    return field[: field.rfind(".") + 1]


def audio_among(present: Iterable[str]) -> list[str]:
    return [field for field in present if extension(field) in AUDIO]


def json_field(present: Collection[str]) -> str:
    """That of a sample's own JSON."""
    return "metadata.json" if "json" not in present and "metadata.json" in present else "json"


def metadata_of(members: Mapping[str, Any], encoding: str | None = None) -> Any:
    member = members.get(json_field(members))
    return parse_json(read_text(member.data, "bad_json", encoding)) if member else {}


def read_text(
    data: bytes, code: str = "bad_text", encoding: str | None = None, advice: str = ENCODING_ADVICE
) -> str:
    """Decode a member by the rule in `core.text`, or raise a DataError with that `code` and `advice`."""
    if len(data) > limits.TEXT_BYTES:
        raise DataError("over_limit", f"it is more than {limits.TEXT_BYTES >> 20} MiB of text")
    try:
        return text_of(data, encoding)
    except NotTextError as error:
        raise DataError(code, f"{error}: {advice}") from error


def parse_json(text: str) -> Any:
    if text.count("[") + text.count("{") > limits.JSON_DEPTH:
        depth = 0
        for match in _STRINGS_AND_BRACKETS.finditer(text):
            depth += (match[0] in "[{") - (match[0] in "]}")
            if depth > limits.JSON_DEPTH:
                raise DataError("over_limit", f"it nests deeper than {limits.JSON_DEPTH} levels")
    try:
        return json.loads(text)
    except ValueError as error:
        raise DataError("bad_json", str(error)) from error


def npy_layout(data: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    """The type and shape of an `.npy`, checked against its length without allocating it."""
    stream = io.BytesIO(data)
    try:
        major, minor = np.lib.format.read_magic(stream)
        if minor or not 1 <= major <= 3:
            raise ValueError(f"it has the unknown format version {major}.{minor}")
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(stream)
    except Exception as error:  # numpy evaluates the header as Python, with all the errors that can bring
        raise DataError("bad_npy", first_line(error)) from error
    if dtype.hasobject:
        raise DataError("bad_npy", "it holds pickled objects")
    declared, present = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if declared != present or min(shape, default=0) < 0:
        raise DataError("bad_npy", f"it declares {declared} bytes of values but holds {present}")
    return dtype, shape


def check_image(data: bytes) -> bool:
    """Raises DataError if the image is broken. False if it is in no format that we know."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "GIF", "BMP")) as image:
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but decoded small
            image.load()
    except UnidentifiedImageError:
        return False
    except Image.DecompressionBombError as error:
        raise DataError("over_limit", first_line(error)) from error
    except Exception as error:  # its decoders raise all kinds
        raise DataError("bad_image", first_line(error)) from error
    return True


def safe_key(name: str) -> str:
    """A changed name ends in a hash of itself, so its key does not depend on which other names there are."""
    plain = "".join(char if char.isprintable() else "_" for char in name)
    *folders, last = [part for part in plain.split("/") if part not in ("", ".", "..")] or ["_"]
    folders = [re.sub(r"^(\.|__)", "_", folder) for folder in folders]  # which readers would pass over
    key = "/".join([*folders, last.replace(".", "_")])
    return key if key == name else f"{key}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def json_bytes(metadata: Mapping[str, Any]) -> bytes:
    # Half a surrogate pair, as a file name that is not UTF-8 gives, can only be written as its escape.
    return json.dumps(_plain(metadata), ensure_ascii=False).encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    """What JSON has no type for becomes null (NaN), Base64 (bytes) or text (dates, decimals)."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, (str, int)):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
