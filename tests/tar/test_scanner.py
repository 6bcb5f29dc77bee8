import gzip
import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devkit.recordings import flipped
from devkit.scanning import reports, scanned
from devkit.shards import tar_bytes
from tests.support.damage import DAMAGE, layout
from wdsproc.core import limits
from wdsproc.tar import cursors
from wdsproc.tar.scanner import MemberState

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
NAMES = ["a.x", "é.x", "folder/" * 16 + "b.x", "c.x"]
contents = st.binary(max_size=20) | st.sampled_from([b"x" * 512, bytes(1024), b"y" * 1500])


def whole(members):
    return {member.name: member.data for member in members if member.state is MemberState.WHOLE}


def with_entries(*entries, format=tarfile.GNU_FORMAT):
    """Each is a name, a type, and the content or a link's target."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, pax_headers={"comment": "x"}) as tar:
        for name, kind, value in entries:
            info = tarfile.TarInfo(name)
            info.type = kind
            info.size, info.linkname = (len(value), "") if isinstance(value, bytes) else (0, value)
            tar.addfile(info, io.BytesIO(value) if isinstance(value, bytes) else None)
    return buffer.getvalue()


@given(st.dictionaries(st.sampled_from(NAMES), contents, min_size=1), st.sampled_from(FORMATS))
def test_it_reads_what_tarfile_writes(members, format):
    data = tar_bytes(members, format)
    for source in ("file", "stream"):
        found, problems = scanned(data, source)
        assert (whole(found), problems) == (members, [])
        assert [member.offset for member in found] == [place[0] for place in layout(data).values()]


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_file_and_a_stream_agree_on_damage(kind):
    assert scanned(DAMAGE[kind][0], "file") == scanned(DAMAGE[kind][0], "stream")


@pytest.mark.parametrize("format", FORMATS)
def test_damage_to_any_header_costs_no_other_member_and_renames_none(format):
    members = {name: name.encode() * 3 for name in NAMES}
    data = tar_bytes(members, format)
    for name, (first, content, _) in layout(data).items():
        for at in (first, content - 512):
            found, problems = scanned(flipped(data, at + 3))
            assert [problem.code for problem in problems] == ["bad_header"]
            assert whole(found) == {other: each for other, each in members.items() if other != name}


def test_links_folders_and_devices():
    long = "t" * 150 + ".x"
    for format in FORMATS[1:]:
        found, problems = scanned(
            with_entries(
                ("d", tarfile.DIRTYPE, ""),
                (long, tarfile.REGTYPE, b"content"),
                ("hard.x", tarfile.LNKTYPE, long),
                ("soft.x", tarfile.SYMTYPE, long),
                ("dangling.x", tarfile.LNKTYPE, "nothing"),
                ("fifo.x", tarfile.FIFOTYPE, ""),
                format=format,
            )
        )
        assert whole(found) == {long: b"content", "hard.x": b"content"}
        assert [problem.code for problem in problems] == ["link", *["skipped_member"] * 3]


def test_a_link_does_not_pass_on_a_broken_member():
    data = with_entries(
        ("a.x", tarfile.REGTYPE, b"a" * 2000), ("b.x", tarfile.REGTYPE, b"b"), ("c.x", tarfile.LNKTYPE, "a.x")
    )
    assert whole(scanned(data[:600] + data[700:], "file")[0]) == {"b.x": b"b"}


def test_a_link_far_behind_in_a_stream_is_fetched_again(tmp_path, monkeypatch):
    monkeypatch.setattr(cursors, "_REMEMBERED_BYTES", 0)
    data = with_entries(("a.json", tarfile.REGTYPE, b"[1]"), ("b.json", tarfile.LNKTYPE, "a.json"))
    (tmp_path / "a.tar").write_bytes(gzip.compress(data))
    report = reports(tmp_path)["a"]
    assert (report.status, report.samples) == ("ok", 2)


def test_the_members_of_a_tar_in_the_tar_stay_inside_it():
    members = {"a.tar": tar_bytes({"inner.x": b"1"}), "b.x": b"2", "c.x": b"3"}
    data = tar_bytes(members)
    assert whole(scanned(data)[0]) == members
    assert whole(scanned(tar_bytes({"a.pth": members["a.tar"]}))[0]) == {"a.pth": members["a.tar"]}
    assert [member.name for member in scanned(flipped(data, layout(data)["b.x"][0]))[0]] == ["a.tar", "c.x"]


def test_lost_blocks_that_leave_a_header_where_a_member_should_end():
    data = tar_bytes({"a.x": b"a" * 2048, "b.x": b"b", "c.x": b"c"})
    found, problems = scanned(data[:1024] + data[2048:])
    assert whole(found) == {"b.x": b"b", "c.x": b"c"}
    assert [(problem.code, problem.offset) for problem in problems] == [("bad_header", 1536)]


def test_a_restart_inside_an_extended_header_loses_nothing():
    data = tar_bytes({"é.x": b"1"}, tarfile.PAX_FORMAT)
    assert whole(scanned(data[:1000] + data)[0]) == {"é.x": b"1"}


def test_a_name_like_a_compressors_magic():
    assert whole(scanned(tar_bytes({"BZh9.x": b"1"}))[0]) == {"BZh9.x": b"1"}


@pytest.mark.parametrize("source", ["file", "stream"])
def test_a_member_over_the_limit_is_passed_over(monkeypatch, source):
    monkeypatch.setattr(limits, "MEMBER_BYTES", 1000)
    found, problems = scanned(tar_bytes({"a.x": b"a" * 1001, "b.x": b"b"}), source)
    assert [(m.state, m.data) for m in found] == [(MemberState.OVERSIZED, b""), (MemberState.WHOLE, b"b")]
    assert problems == []


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
@pytest.mark.parametrize("source", ["file", "stream"])
def test_a_header_that_claims_exabytes(kind, source):
    info = tarfile.TarInfo("a.x")
    info.type, info.size = kind, 1 << 62
    found, problems = scanned(info.tobuf(tarfile.GNU_FORMAT) + b"x" * 700, source)
    assert whole(found) == {}
    assert problems[0].code == ("truncated" if kind == tarfile.REGTYPE else "bad_header")


def test_compressed_content_larger_than_a_chunk():
    members = {"a.x": bytes(3 * cursors.CHUNK) + b"1", "b.x": b"2"}
    found, problems = scanned(gzip.compress(tar_bytes(members), 1))
    assert (whole(found), problems) == (members, [])
