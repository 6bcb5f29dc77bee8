"""A file gives the same text, or the same error, whether it is read whole or as a stream."""

import io

import pytest

from wdsproc.core.text import NotTextError, require_text, text_of, text_stream

TEXT = "a line\r\nпривет, мир\n"


def streamed(data, named):
    stream = text_stream(io.BytesIO(data), named)
    lines = list(stream)
    for number, line in enumerate(lines, 1):
        require_text(line, stream.encoding, first_line=number)
    return "".join(lines)


each_way = pytest.mark.parametrize("read", [text_of, streamed])


@each_way
@pytest.mark.parametrize("named", [None, "cp1251", "utf-16-be"])
def test_utf8_and_marked_files_are_read_whatever_is_named(read, named):
    assert read(TEXT.encode(), named) == TEXT
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert read(f"\ufeff{TEXT}".encode(encoding), named) == TEXT


@each_way
@pytest.mark.parametrize(("saved", "named"), [("cp1251", "cp1251"), ("utf-16-le", "utf-16")])
def test_any_other_file_needs_its_encoding_named(read, saved, named):
    assert read(TEXT.encode(saved), named) == TEXT
    with pytest.raises(NotTextError):
        read(TEXT.encode(saved), None)


@each_way
@pytest.mark.parametrize(
    ("data", "named", "said"),
    [
        (TEXT.encode("cp1251"), None, "line 2 is not UTF-8 text"),
        (TEXT.encode("cp1251"), "ascii", "line 2 is not ascii text"),
        (TEXT.encode("utf-16")[:-1], None, "line 2 is not UTF-16 text"),
        (TEXT.encode("utf-8-sig") + b"\xe9", "cp1252", "line 3 is not UTF-8 text"),
        (TEXT.encode() + bytes(8), "cp1251", "line 3 holds zero bytes"),
    ],
)
def test_the_error_names_the_line(read, data, named, said):
    with pytest.raises(NotTextError, match=said):
        read(data, named)
