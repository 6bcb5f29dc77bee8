"""An archive that holds too much is refused before much is written, and an ordinary one is not."""

import gzip
import io
import random
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from wdsproc import UsageError
from wdsproc.core import limits
from wdsproc.corpus.extracting import extract

MIB = 1 << 20
NAMES = ["a.zip", "a.tar.gz", "a.tar.bz2", "a.tar.xz"]
TOO_MUCH = "it holds more than the limit"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unpacked").mkdir()
    return Path("unpacked")


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2 * MIB)


def write_archive(name, contents, zip_method=zipfile.ZIP_DEFLATED):
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zip_method) as archive:
            for number, data in enumerate(contents):
                archive.writestr(f"{number}.wav", data)
        return name
    with tarfile.open(name, f"w:{name.rpartition('.')[2]}") as archive:
        for number, data in enumerate(contents):
            member = tarfile.TarInfo(f"{number}.wav")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return name


def header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a.wav")
    member.size = size
    member.type = kind
    return member.tobuf(tarfile.GNU_FORMAT)


def write_zeros_after(start, mebibytes):
    Path("a.tar.gz").write_bytes(gzip.compress(start) + gzip.compress(bytes(MIB)) * mebibytes)
    return "a.tar.gz"


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_five_gigabytes_in_five_megabytes_are_refused(cli, folder):
    archive = write_zeros_after(header(5000 * MIB), 5001)
    result = cli("pack", archive, "-o", "out")
    assert result.status == 2
    assert f"cannot unpack a.tar.gz: {TOO_MUCH} of 1 GiB or 100 times its own size" in result.err
    assert not Path("out").exists()
    with pytest.raises(UsageError):
        extract(archive, folder)
    assert bytes_in(folder) == 0


@pytest.mark.parametrize("name", NAMES)
def test_members_that_add_up_are_refused_before_much_is_written(small_limit, folder, name):
    write_archive(name, [bytes(1 << 16)] * 33)
    with pytest.raises(UsageError, match=TOO_MUCH):
        extract(name, folder)
    assert bytes_in(folder) <= 4 * Path(name).stat().st_size


@pytest.mark.parametrize("name", NAMES)
def test_silence_just_inside_the_limit_is_unpacked(small_limit, folder, name):
    extract(write_archive(name, [bytes(MIB - 8192)] * 2), folder)
    assert bytes_in(folder) == 2 * (MIB - 8192)


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_larger_archive_may_hold_more(small_limit, folder, name):
    extract(write_archive(name, [bytes(4 * MIB), random.Random(0).randbytes(50_000)]), folder)
    assert bytes_in(folder) == 4 * MIB + 50_000


def test_empty_members_count_too(small_limit, folder):
    with pytest.raises(UsageError, match=TOO_MUCH):
        extract(write_archive("a.tar.gz", [b""] * 600), folder)


def test_zeros_after_the_last_member_count_too(small_limit, folder):
    with pytest.raises(UsageError, match=TOO_MUCH):
        extract(write_zeros_after(header(0), 4), folder)


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_header_is_not_read(folder, kind):
    with pytest.raises(UsageError, match="the headers of one member are larger than the limit of 1 MiB"):
        extract(write_zeros_after(header(3 * MIB, kind), 4), folder)


def test_a_header_just_inside_the_limit_is_read(folder):
    member = tarfile.TarInfo("a.wav")
    member.pax_headers = {"comment": "x" * (limits.TAR_HEADER_BYTES - 2048)}
    extract(write_zeros_after(member.tobuf(), 1), folder)
    assert (folder / "a.wav").exists()


@pytest.mark.parametrize(("pieces", "size"), [("0,0", 50 << 30), (f"0,{50 << 30}", 1)])
def test_a_sparse_member_counts_with_its_holes_and_its_pieces(folder, pieces, size):
    member = tarfile.TarInfo("a.wav")
    member.pax_headers = {"GNU.sparse.map": pieces, "GNU.sparse.size": str(size)}
    with pytest.raises(UsageError, match=TOO_MUCH):
        extract(write_zeros_after(member.tobuf(), 1), folder)


def test_a_negative_size_is_refused(folder):
    with pytest.raises(UsageError, match="cannot unpack"):
        extract(write_zeros_after(header(0) + header(-512), 1), folder)


def test_a_hard_link_to_nothing_is_refused(folder):
    link = tarfile.TarInfo("a.wav")
    link.type = tarfile.LNKTYPE
    link.linkname = "missing.wav"
    with pytest.raises(UsageError, match="cannot unpack"):
        extract(write_zeros_after(link.tobuf(), 1), folder)


@pytest.mark.parametrize(
    ("method", "said"),
    [
        (zipfile.ZIP_DEFLATED, "Bad CRC-32"),
        (zipfile.ZIP_BZIP2, "holds more than the 10 bytes that it states"),
        (zipfile.ZIP_LZMA, "holds more than the 10 bytes that it states"),
    ],
)
def test_a_zip_that_understates_a_size_is_refused(folder, method, said):
    path = Path(write_archive("a.zip", [bytes(MIB)], method))
    extract("a.zip", folder)
    assert bytes_in(folder) == MIB
    (folder / "0.wav").unlink()
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", MIB), struct.pack("<I", 10)))
    with pytest.raises(UsageError, match=said):
        extract("a.zip", folder)
    assert bytes_in(folder) <= 10


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("data", [bytes(50_000), random.Random(0).randbytes(50_000)], ids=["zeros", "noise"])
def test_an_archive_that_does_not_fit_the_disk_writes_nothing(monkeypatch, folder, name, data):
    write_archive(name, [data] * 4)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=150_000))
    with pytest.raises(UsageError, match="set TMPDIR to a folder with more room"):
        extract(name, folder)
    assert bytes_in(folder) == 0
