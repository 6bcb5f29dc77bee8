import os
from pathlib import Path

import pytest

from devkit.shards import tar_bytes
from wdsproc import Transfer, UsageError
from wdsproc.checking.numbered import list_numbered_shards
from wdsproc.storage.lists import expand_shards, format_list_line

FILES = ["d/2.tar", "d/10.tar", "d/sub/0.tgz", "my data/é #1.tar", "odd/[a]{b}.tar", "bare"]
HIDDEN = ["d/._2.tar", "d/.git/x.tar", "d/out/x.tar", "d/out/__wdsproc__/recipe.json", "d/3.tar.tmp"]
LISTED = ["d/2.tar", "my data/é #1.tar"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES + HIDDEN:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(tar_bytes({"a.x": b"1"}))


def paths(*arguments):
    return [os.path.relpath(source.url) for source in expand_shards(arguments, Transfer())]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["d"], FILES[:3]),
        (["d/*.tar"], FILES[:2]),
        (["d/**/*.tgz"], FILES[2:3]),
        (["d/{10,2}.tar"], ["d/10.tar", "d/2.tar"]),
        (["d/{1..3}.tar"], ["d/1.tar", "d/2.tar", "d/3.tar"]),
        (["d/10.tar::d/sub"], FILES[1:3]),
        (["d/2.tar", "./d/2.tar", Path("d")], FILES[:3]),
        (["odd/[a]{b}.tar", "bare"], FILES[4:]),
        (["d/out"], ["d/out/x.tar"]),
    ],
)
def test_the_forms_of_shards(arguments, expected):
    assert paths(*arguments) == expected


def test_addresses_and_commands_pass_unchanged():
    given = ["-", "http://[::1]:9/a.tar?x=1", "pipe:cat 'a b.tar'"]
    assert [source.url for source in expand_shards(given, Transfer())] == given


@pytest.mark.parametrize("name", ["shards.txt", "shards"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_windows_saves_it(name, encoding):
    Path("lists").mkdir()
    text = "# my shards\r\n\r\n  ..\\d\\2.tar  \r\n\t\r\n..\\my data\\é #1.tar"
    Path("lists", name).write_bytes(text.encode(encoding))
    assert paths(f"lists/{name}") == LISTED


@pytest.mark.parametrize("name", ["shards.txt", "shards"])
def test_a_list_in_a_code_page_is_refused(name):
    Path(name).write_bytes("d/2.tar\nmy data/é #1.tar".encode("cp1252"))
    with pytest.raises(UsageError, match=f"{name}: line 2 is not UTF-8 text; save it as UTF-8"):
        paths(name)


@pytest.mark.parametrize(
    "text",
    [
        'd/2.tar  # first\n"my data/é #1.tar" # second\n',
        "d/2.tar\rmy data/*.tar\r",
        "d/2.tar\n\ufeffmy data\n\x1a",
        "d/2.tar\u00a0\nmy data/e\u0301 #1.tar\n",
    ],
)
def test_a_list_as_people_type_and_join_them(text):
    Path("list.txt").write_bytes(text.encode())
    assert paths("list.txt") == LISTED


def test_a_list_in_a_list_starts_from_its_own_folder():
    Path("d/inner.txt").write_text("2.tar\n")
    Path("outer.txt").write_text(f"d/inner.txt\n{os.getcwd()}/my data\n")
    assert paths("outer.txt") == LISTED


@pytest.mark.parametrize(
    "argument, text, message",
    [
        ("nothing/*.tar", "", "matches no shard"),
        ("d/{4..6}.tar", "", "no such file: d/4.tar"),
        ("d/{1..2.tar", "", "unbalanced"),
        ("ftp://host/a.tar", "", "pipe:"),
        ("list.txt", "# nothing\n", "list.txt matches no shard"),
        ("list.txt", "d/x*.tar\n", "listed in .*list.txt"),
        ("list.txt", "list.txt\n", "includes itself"),
        ("list.txt", "abc\0\0\0de", "list.txt: line 1 holds zero bytes"),
    ],
)
def test_wrong_calls(argument, text, message):
    Path("list.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        paths(argument)


def test_laions_numbers():
    assert list_numbered_shards("d/", 1, 5, [3], Transfer())[0] == ["d/1.tar", "d/2.tar", "d/4.tar"]
    assert list_numbered_shards("d", 0, None, [], Transfer())[0] == ["d/2.tar", "d/10.tar"]
    assert list_numbered_shards("d", 3, None, [], Transfer())[0] == ["d/10.tar"]
    with pytest.raises(UsageError, match="leave no shard"):
        list_numbered_shards("d", 2, 2, [], Transfer())
    with pytest.raises(UsageError, match="give --end"):
        list_numbered_shards("pipe:cat d", 0, None, [], Transfer())


def test_laions_aws_pipe_becomes_an_s3_address_with_its_options():
    urls, transfer = list_numbered_shards(
        "pipe:aws s3 --cli-connect-timeout 0 cp s3://b/d", 0, 2, [], Transfer()
    )
    assert urls == ["s3://b/d/0.tar", "s3://b/d/1.tar"]
    assert transfer.aws_input == ("--cli-connect-timeout", "0")


@pytest.mark.parametrize(
    "name",
    [
        "a #1.tar",
        "{0..1}.tar",
        "a::b.tar",
        "[ab]*.tar",
        "x\npipe:touch ran #.tar",
        "a\\b.tar",
        "caf\udce9.tar",
    ]
    + ["a\u2028b.tar", "%41.tar", "'q'.tar", "a.tar #.tar", "pipe:touch ran #.tar"],
)
def test_a_list_that_check_writes_reads_back_as_the_same_shards(cli, name):
    Path("new").mkdir()
    Path("new", name).write_bytes(tar_bytes({"a.x": b"1"}))
    assert cli("check", "new", "--good-list", "new/good.txt").status == 0
    assert paths("new/good.txt") == [f"new/{name}"]
    Path("new", name).unlink()  # a shard that is missing is still the same one
    assert paths("d/2.tar::new/good.txt") == ["d/2.tar", f"new/{name}"]


@pytest.mark.parametrize("url", ["s3://b/{1,2}.tar", "s3://b/[a].tar", "s3://b/a.txt", "pipe:cat 'a\nb.tar'"])
def test_so_does_any_address(url, monkeypatch):
    monkeypatch.setattr("wdsproc.storage.lists.add_listed_sizes", lambda sources, _: sources)
    Path("list.txt").write_text(format_list_line(url) + "\n")
    assert [source.url for source in expand_shards("list.txt", Transfer())] == [url]
