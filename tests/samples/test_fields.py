import io
import json

import numpy as np
import pytest
from PIL import Image

from wdsproc import DataError
from wdsproc.core import limits
from wdsproc.core.text import printable
from wdsproc.samples.fields import check_image, npy_layout, parse_json, read_text
from wdsproc.tar.writer import npy_bytes

NPY = npy_bytes(np.zeros((2, 3), np.int16))


def refused(read, data):
    with pytest.raises(DataError) as caught:
        read(data)
    return caught.value.code


@pytest.mark.parametrize("text", ["a", "naïve café", "“déjà” vu…"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_in_the_encodings_that_editors_save(text, encoding):
    assert read_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "data",
    [
        "café thé".encode()[:-1],
        "привет".encode("cp1251"),
        "naïve café".encode("cp1252"),
        "no mark".encode("utf-16-le"),
        b"a hole\0\0\0\0",
    ],
)
def test_text_that_would_be_misread_is_refused(data):
    assert refused(read_text, data) == "bad_text"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("привет", "cp1251"), ("kůň", "cp1250"), ("日本語", "shift_jis"), ("a b", "utf-16-be")],
)
def test_a_named_encoding_settles_all_that_is_not_utf8(text, encoding):
    for saved in (encoding, "utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert read_text(text.encode(saved), encoding=encoding) == text


def test_text_over_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", 3)
    assert refused(read_text, b"four") == "over_limit"


def test_json_depth_counts_only_open_brackets_outside_strings():
    depth = limits.JSON_DEPTH
    assert parse_json("[" * depth + "]" * depth)
    assert refused(parse_json, "[" * (depth + 1) + "]" * (depth + 1)) == "over_limit"
    assert refused(parse_json, '{"a":' * 100_000) == "over_limit"
    wide = [{"text": '\\"' + "[" * 300}] * 300
    assert parse_json(json.dumps(wide)) == wide


@pytest.mark.parametrize("text", ["", '{"text": "cut', "{'text': 1}", "{} {}"])
def test_bad_json(text):
    assert refused(parse_json, text) == "bad_json"


def test_npy():
    assert npy_layout(NPY) == (np.int16, (2, 3))
    assert refused(npy_layout, NPY[:7] + b"\x20" + NPY[8:]) == "bad_npy"
    np.save(pickled := io.BytesIO(), np.array([{}]))
    huge = NPY.replace(b"(2, 3), }" + b" " * 12, b"(2000000000000, 3), }")
    for data in (b"", b"junk" * 40, NPY[:50], NPY[:-1], NPY + b"x", huge, pickled.getvalue()):
        assert refused(npy_layout, data) == "bad_npy"


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_images(format):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format)
    assert check_image(buffer.getvalue())
    assert refused(check_image, buffer.getvalue()[:-500]) == "bad_image"
    assert not check_image(b"<html>")


def test_control_codes_are_spelled_out():
    assert printable("音\x1b[2J\n\x9b\u202e") == "音\\x1b[2J\\n\\x9b\\u202e"
