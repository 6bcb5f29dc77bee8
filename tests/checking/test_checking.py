import gzip
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from devkit.recordings import flipped
from devkit.s3 import s3  # noqa: F401
from devkit.scanning import HERE, codes, reports, tokenize_here, write_all
from devkit.shards import audio, tar_bytes
from tests.support.damage import DAMAGE, MEMBERS, TAR, layout
from tests.support.web import web  # noqa: F401
from wdsproc import RunSettings, Transfer, check
from wdsproc.checking import inspection
from wdsproc.core.problems import KINDS
from wdsproc.tar.writer import npy_bytes

CUT = DAMAGE["cut between samples"][0]
NPY = npy_bytes(np.zeros((2, 5), np.int16))
SMALL = {f"{key}.{field}": b"[1]" for key in ("a", "é", "n" * 120) for field in ("json", "txt")}
TARS = [tar_bytes(SMALL, format) for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)] + [TAR]
levels = st.sampled_from(["structure", "decode"])


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    return lambda data, **options: reports(write_all(folder, {"a": data}), **options)["a"]


def end_of(data):
    return max(place[2] for place in layout(data).values()) + 1024


@settings(max_examples=150)
@given(st.sampled_from(TARS), st.integers(0, 200), st.sampled_from([0, 1, 511]) | st.integers(0, 511), levels)
@example(TAR, end_of(TAR) // 512 - 1, 511, "structure")
@example(TAR, end_of(TAR) // 512, 0, "structure")
def test_no_cut_before_the_end_of_the_end_marker_is_ok(checked, data, block, within, level):
    length = (block * 512 + within) % len(data)
    status = checked(data[:length], level=level).status
    assert status == "damaged" if length < end_of(data) else status == "ok"


@settings(max_examples=150)
@given(st.sampled_from(TARS), st.integers(0, 99), st.integers(0, 503), st.integers(0, 7), levels)
def test_no_flipped_bit_in_a_headers_checked_bytes_is_ok(checked, data, which, at, bit, level):
    headers = sorted({at for first, content, _ in layout(data).values() for at in (first, content - 512)})
    at += headers[which % len(headers)] + (8 if at >= 148 else 0)  # all but the checksum itself
    assert checked(flipped(data, at, bit), level=level).status == "damaged"


@settings(max_examples=40)
@given(st.floats(0, 1, exclude_max=True))
def test_no_cut_of_a_gzip_is_ok(checked, share):
    data = gzip.compress(TARS[0])
    assert checked(data[: int(share * len(data))], level="structure").status == "damaged"


@pytest.mark.parametrize(
    "name, data, code",
    [
        ("s02.flac", b"not audio" * 9, "undecodable_audio"),
        ("s02.flac", b"", "empty_audio"),
        ("s02.flac", flipped(MEMBERS["s02.flac"], 30), "flac_md5_mismatch"),
        ("s02.flac", audio(format="WAV")[:-100], "truncated_audio"),
        ("s02.json", b'{"text": ', "bad_json"),
        ("s02.json", b"[" * 5000, "over_limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_decoding_finds_a_bad_member_and_says_where(checked, name, data, code):
    shard = tar_bytes(MEMBERS | {name: data})
    assert checked(shard, level="structure").problems == ()
    report = checked(shard)
    assert (report.status, report.samples) == ("damaged", 6)
    assert [(p.code, p.key, p.offset) for p in report.problems] == [(code, "s02", layout(shard)[name][0])]


def test_a_sample_without_the_audio_that_the_others_have(checked):
    shard = tar_bytes({name: data for name, data in MEMBERS.items() if name != "s02.flac"})
    assert [(p.code, p.key) for p in checked(shard).problems] == [("missing_audio", "s02")]
    assert codes(checked(shard, level="structure")) == ["fields_vary"]
    pairs = dict.fromkeys(["a.en.flac", "a.fr.flac", "b.en.flac", "c.en.flac", "c.fr.flac"], audio(0.01))
    assert [(p.code, p.key) for p in checked(tar_bytes(pairs)).problems] == [("missing_audio", "b")]


def test_shards_without_audio_are_checked_for_what_they_hold(checked):
    assert checked(tar_bytes({"a.mimi.npy": NPY, "b.mimi.npy": NPY})).problems == ()
    assert codes(checked(tar_bytes({"a.mimi.npy": NPY, "b.mimi.npy": NPY[:-2]}))) == ["bad_npy"]
    assert codes(checked(tar_bytes({"a.jpg": b"<html>", "a.cls": b"3"}))) == ["unknown_image"]


@pytest.mark.parametrize(
    "extra, code",
    [
        ({"._s05.flac": b"1"}, "junk_member"),
        ({"s05.cls": b"1"}, "fields_vary"),
        ({"u_1.5.flac": audio(0.01), "u_1.6.flac": audio(0.01)}, "dots_in_name"),
    ],
)
@pytest.mark.parametrize("level", ["structure", "decode"])
def test_warnings_fail_only_when_strict(tmp_path, extra, code, level):
    write_all(tmp_path, {"a": tar_bytes(MEMBERS | extra)})
    lenient, strict = (check(tmp_path, level=level, strict=each, run=HERE) for each in (False, True))
    assert [(p.code, p.severity) for p in lenient.shards[0].problems] == [(code, "warning")]
    assert (lenient.exit_code, strict.exit_code, strict.shards[0].status) == (0, 1, "ok")


def test_many_warnings_of_a_kind_are_counted(checked):
    report = checked(tar_bytes({f"u{n}.5.cls": b"1" for n in range(50)}), level="structure")
    assert codes(report) == ["dots_in_name"] * 21
    assert report.problems[-1].detail == "and 30 more of this kind"


@pytest.mark.parametrize(
    "text, expected",
    [
        ('{"a.tar": 6, "other.tar": 1}', []),
        ('\ufeff{"a.tar": "6"}\r\n', []),
        ('{"test/a.tar": 6, "train/a.tar": 7}', ["count_mismatch"]),
        ('{"a.tar": 6.0}', []),
        ('{"a.tar": 7}', ["count_mismatch"]),
        ('{"A.TAR": 7}', ["count_mismatch"]),
        ('{"a.tar": null}', ["bad_sizes_file"]),
        pytest.param('{"a.tar": "' + "9" * 5000 + '"}', ["bad_sizes_file"], id="5000 digits"),
        ("[6]", ["bad_sizes_file"]),
        ('{"a.tar": 6', ["bad_sizes_file"]),
    ],
)
def test_sizes_json(tmp_path, text, expected):
    write_all(tmp_path / "train", {"a": TAR}).joinpath("sizes.json").write_text(text)
    report = reports(tmp_path, level="structure")["a"]
    assert (report.status, codes(report)) == ("ok", expected)


@pytest.mark.parametrize("level", ["structure", "decode"])
def test_our_receipts_vouch_for_an_empty_tar_and_expose_a_changed_one(tmp_path, level):
    write_all(tmp_path / "in/train", {"full": TAR})
    write_all(tmp_path / "in", {"empty": tar_bytes({"a.flac": audio(0.01)})})
    tokenize_here(tmp_path / "in", tmp_path / "out", clip=False, min_seconds=0.1)
    full = tmp_path / "out/train/full.tar"
    full.write_bytes(flipped(full.read_bytes(), 512 + 130))
    found = reports(tmp_path / "out", level=level)
    assert (found["empty"].samples, codes(found["empty"])) == (0, [])
    assert (found["full"].status, codes(found["full"])) == ("damaged", ["hash_mismatch"])


def test_workers_and_threads_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "_BATCH_BYTES", 1)
    write_all(tmp_path, {"a": tar_bytes(MEMBERS | {"s01.json": b"{", "s04.flac": b""}), "b": CUT})
    alone = check(tmp_path, run=HERE)
    assert [codes(shard) for shard in alone.shards] == [["bad_json", "empty_audio"], ["no_end_marker"]]
    assert check(tmp_path, run=RunSettings(workers=4)) == alone


def test_json_lists_and_advice(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_all(tmp_path, {"0": TAR, "1": CUT, "3": TAR}))
    lists = ["--good-list", "lists/good.txt", "--bad-list", "lists/bad.txt"]
    result = cli("check", "{0..3}.tar", "--json", "--workers", 0, *lists)
    shards = result.json["shards"]
    assert result.status == 1
    assert [(shard["url"], shard["status"], shard["samples"]) for shard in shards] == [
        ("0.tar", "ok", 6),
        ("1.tar", "damaged", 3),
        ("2.tar", "unreadable", 0),
        ("3.tar", "ok", 6),
    ]
    assert set(shards[1]["problems"][0]) == {"code", "severity", "key", "offset", "detail", "advice"}
    assert f"no_end_marker at byte {len(CUT)}" in result.err and "wdsproc repair" in result.err
    assert {name: r.status for name, r in reports("lists/good.txt").items()} == {"0": "ok", "3": "ok"}
    assert list(reports("lists/bad.txt")) == ["1", "2"]


def test_laions_flags(cli, tmp_path):
    write_all(tmp_path, {"0": TAR, "1": CUT, "2": TAR, "10": TAR})

    def run(path, *flags):
        result = cli("check", "--tar-path", path, *flags, "--level", "structure", "--workers", 0, "--json")
        return result.status, [shard["url"].rpartition("/")[2] for shard in result.json["shards"]]

    flags = ["--start", 0, "--end", 3, "--order", "--batch-size", 8]
    assert run(tmp_path, *flags) == (1, ["0.tar", "1.tar", "2.tar"])
    assert run(f"pipe:cat {tmp_path}", *flags, "--exclude", 0, 1) == (0, ["2.tar"])
    assert run(tmp_path, "--start", 2) == (0, ["2.tar", "10.tar"])
    assert run(tmp_path, "--start", 2, "--end", 4) == (1, ["2.tar", "3.tar"])


def test_laions_flags_on_s3_take_the_shards_that_exist(cli, s3):  # noqa: F811
    for name, data in {"0.tar": TAR, "5.tar": CUT, "7.tar": b"", "sizes.json": b'{"0.tar": 9}'}.items():
        s3.put(name, data)
    result = cli("check", "--tar-path", f"pipe:aws s3 cp {s3}", "--exclude", 7, "--workers", 0, "--json")
    found = {shard["url"]: [p["code"] for p in shard["problems"]] for shard in result.json["shards"]}
    assert (result.status, found) == (1, {s3 / "0.tar": ["count_mismatch"], s3 / "5.tar": ["no_end_marker"]})


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "either SHARDS or --tar-path"),
        (["a.tar", "--end", "3"], "go with --tar-path"),
        (["a.tar", "--bad-list", "b.tar"], "another file"),
        (["list.txt", "--good-list", "./list.txt"], "another file"),
        (["a.tar", "--good-list", "x.txt", "--bad-list", "x.txt"], "another file"),
        (["none-*.tar"], "matches no shard"),
    ],
)
def test_wrong_calls(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    result = cli("check", *words)
    assert (result.status, os.listdir()) == (2, [])
    assert message in result.err


def test_names_from_a_tar_reach_neither_the_terminal_nor_the_disk(cli, tmp_path):
    names = ["../../up", f"{tmp_path}/absolute", "\x1b[2J\x07\nclear"]
    members = {f"{name}.flac": audio(0.01) for name in names} | {"\x1b]0;x\x07.flac": b"bad"}
    shard = write_all(tmp_path / "in", {"a": tar_bytes(members), "b": b"\x1b[2J page"})
    out = tmp_path / "deep/er/out"
    for result in (cli("check", shard, "--workers", 0), cli("repair", shard, "-o", out, "--workers", 0)):
        assert "\\x1b]0;x" in result.err
        assert result.err.replace("\n", "").isprintable()
    assert tokenize_here(out, out / "tokens", clip=False).samples["written"] == 3
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file() and out not in path.parents} == {
        shard
    }


def test_under_torchrun_one_report_holds_every_shard(tmp_path):
    write_all(tmp_path, {"0": TAR, "1": tar_bytes(MEMBERS | {"._x": b""}), "2": TAR})
    command = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "wdsproc", "--", "check", tmp_path]
    shards = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)[
        "shards"
    ]
    assert [(shard["samples"], len(shard["problems"])) for shard in shards] == [(6, 0), (6, 1), (6, 0)]


def test_the_manual_lists_every_code():
    manual = Path(__file__).parents[2].joinpath("docs/checking.md").read_text()
    assert set(KINDS) - set(re.findall(r"`(\w+)`", manual)) == set()


@pytest.mark.parametrize(
    ("status", "found"), [(404, []), (503, ["records_unread"]), (403, ["records_unread"])]
)
def test_a_sizes_file_that_cannot_be_fetched_is_not_taken_as_absent(web, status, found):  # noqa: F811
    web.answer = lambda request: request.reply(TAR, 200 if request.path.endswith(".tar") else status)
    report = check(f"{web.url}/0.tar", strict=True, run=RunSettings(workers=0, transfer=Transfer(retries=0)))
    assert [problem.code for problem in report.shards[0].problems] == found and report.exit_code == len(found)
