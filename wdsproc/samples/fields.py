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
"""The key under which a sample's JSON keeps its original name, if that name could not be its key."""

# This finds the brackets of a JSON text. It finds strings too, so that brackets inside them are passed over.
_STRINGS_AND_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_KEY_HASH_DIGITS = 6


def extension(field: str) -> str:
    """Return `flac` for `en.flac`, and for `flac`."""
    return field.rpartition(".")[2]


def stem(field: str) -> str:
    """Return `en.` for `en.flac`, and an empty string for `flac`."""
    return field[: field.rfind(".") + 1]


def find_audio_fields(present: Iterable[str]) -> list[str]:
    """Return the fields that have the extension of an audio file."""
    return [field for field in present if extension(field) in AUDIO]


def json_field(present: Collection[str]) -> str:
    """Return the field of a sample's own JSON, given the fields that the sample has."""
    if "json" not in present and "metadata.json" in present:
        return "metadata.json"
    return "json"


def parse_metadata(members: Mapping[str, Any], encoding: str | None = None) -> Any:
    """Parse a sample's own JSON, or return an empty dict if it has none. Raise DataError if it is bad."""
    member = members.get(json_field(members))
    if not member:
        return {}
    text = read_text(member.data, code="bad_json", encoding=encoding)
    return parse_json(text)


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
    """Parse JSON. Raise DataError if it is malformed or nests too deep."""
    # A text with few brackets cannot nest deep, and counting them is far quicker than following them.
    if text.count("[") + text.count("{") > limits.JSON_DEPTH:
        _require_shallow(text)
    try:
        return json.loads(text)
    except ValueError as error:
        raise DataError("bad_json", str(error)) from error


def _require_shallow(json_text: str) -> None:
    depth = 0
    for match in _STRINGS_AND_BRACKETS.finditer(json_text):
        if match[0] in ("[", "{"):
            depth += 1
        elif match[0] in ("]", "}"):
            depth -= 1
        if depth > limits.JSON_DEPTH:
            raise DataError("over_limit", f"it nests deeper than {limits.JSON_DEPTH} levels")


def npy_layout(data: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    """Return the type and shape of an `.npy` without loading it. Raise DataError if its length is wrong."""
    stream = io.BytesIO(data)
    try:
        major, minor = np.lib.format.read_magic(stream)
        if minor != 0 or not 1 <= major <= 3:
            raise ValueError(f"it has the unknown format version {major}.{minor}")
        if major == 1:
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except Exception as error:  # numpy evaluates the header as Python, which can raise all kinds of errors.
        raise DataError("bad_npy", first_line(error)) from error
    if dtype.hasobject:
        raise DataError("bad_npy", "it holds pickled objects")
    declared_bytes = math.prod(shape) * dtype.itemsize
    present_bytes = len(data) - stream.tell()
    if declared_bytes != present_bytes or min(shape, default=0) < 0:
        raise DataError("bad_npy", f"it declares {declared_bytes} bytes of values but holds {present_bytes}")
    return dtype, shape


def check_image(data: bytes) -> bool:
    """Tell whether the data is in a known image format. Raise DataError if it is, but the image is broken."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            image.draft(None, (1, 1))  # A JPEG is still read to its end, but is decoded small.
            image.load()
    except UnidentifiedImageError:
        return False
    except Image.DecompressionBombError as error:
        raise DataError("over_limit", first_line(error)) from error
    except Exception as error:  # Pillow's decoders raise all kinds of errors.
        raise DataError("bad_image", first_line(error)) from error
    return True


def safe_key(name: str) -> str:
    """Return a key for the name that every reader of tars takes as one sample's key.

    A name that has to be changed gets a hash of itself at its end. So its key differs from other names'
    keys, and yet does not depend on which other names there are.
    """
    printable = "".join(char if char.isprintable() else "_" for char in name)
    parts = [part for part in printable.split("/") if part not in ("", ".", "..")]
    if not parts:
        parts = ["_"]
    # Readers pass over folders whose names begin with a dot or with two underscores.
    folders = [re.sub(r"^(\.|__)", "_", folder) for folder in parts[:-1]]
    file_name = parts[-1].replace(".", "_")  # A dot would end the key.
    key = "/".join([*folders, file_name])
    if key == name:
        return key
    name_hash = hashlib.sha256(ascii(name).encode()).hexdigest()
    return f"{key}-{name_hash[:_KEY_HASH_DIGITS]}"


def json_bytes(metadata: Mapping[str, Any]) -> bytes:
    """Return the metadata as strict JSON in UTF-8, whatever types its values have."""
    text = json.dumps(_to_json_value(metadata), ensure_ascii=False)
    # Half a surrogate pair, as a file name that is not UTF-8 gives, can only be written as its escape.
    return text.encode(errors="backslashreplace")


def _to_json_value(value: Any) -> Any:
    """Convert what JSON has no type for: NaN and infinity to null, bytes to Base64, and the rest to text."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, (str, int)):
        return value
    if hasattr(value, "tolist"):  # It is one of numpy's arrays or numbers.
        return _to_json_value(value.tolist())
    if hasattr(value, "isoformat"):  # It is a date or a time.
        return value.isoformat()
    return str(value)
