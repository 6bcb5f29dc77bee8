"""A huge file that is given as a list of shards is refused without being read whole."""

from pathlib import Path

import pytest

from tests.support.web import web  # noqa: F401
from wdsproc import Transfer, UsageError
from wdsproc.core import limits
from wdsproc.storage.lists import expand_shards


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("1.tar").touch()


def test_five_gigabytes_are_refused():
    with open("list.txt", "wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(UsageError, match=r"list\.txt: it is larger than the limit of 256 MiB"):
        expand_shards("list.txt", Transfer())


def test_a_download_of_no_stated_length_is_stopped(web, monkeypatch):  # noqa: F811
    monkeypatch.setattr(limits, "LIST_BYTES", 1 << 20)
    web.answer = lambda request: request.reply(b"1.tar\n" * 200_000, length=False)
    with pytest.raises(UsageError, match="larger than the limit of 1 MiB"):
        expand_shards(f"{web.url}/list.txt", Transfer())
    assert len(web.requests) == 1


@pytest.mark.parametrize(
    ("limit", "value", "text", "said"),
    [
        ("LIST_BYTES", 6, "1.tar\n", "larger than the limit"),
        ("LIST_LINE_LENGTH", 5, "1.tar\n", "a line longer than the limit of 4 "),
        ("SHARDS", 3, "1.tar\r\n\r\n\r\n", "more than the limit of 2 lines"),
        ("SHARDS", 6, "{1..3}.tar\n{4..6}.tar\n", "list.txt names more than 5 shards"),
    ],
)
def test_a_list_at_a_limit_is_read_and_one_past_it_is_not(monkeypatch, limit, value, text, said):
    Path("list.txt").write_bytes(text.encode())
    monkeypatch.setattr(limits, limit, value)
    assert expand_shards("list.txt", Transfer())
    monkeypatch.setattr(limits, limit, value - 1)
    with pytest.raises(UsageError, match=said):
        expand_shards("list.txt", Transfer())
