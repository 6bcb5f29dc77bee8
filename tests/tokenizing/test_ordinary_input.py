"""Shards as people really make them pass `check` and give the clean shard's tokens."""

import bz2
import gzip
import io
import json
import lzma
import os
import shutil
import subprocess
import tarfile

import pytest
import webdataset as wds

from devkit.recordings import (
    as_piped,
    by_ffmpeg,
    by_soundfile,
    pcm,
    wav_declaring,
    with_ape_tag,
    with_id3,
)
from devkit.scanning import codes, reports, tokenize_here, write_all
from devkit.shards import array, read_tar, receipt, tar_bytes

SOUNDS = [pcm(3200 + 111 * n, seed=n) for n in range(3)]
CAPTIONS = ["a dog barks", "naïve café", "it rains"]
LONG = "a-long-folder-name/" * 7


def flac(values):
    return by_soundfile(values, "FLAC")


def members(key="s{}", audio=flac, extension="flac", field="json", text=None):
    made = {}
    for n, (values, caption) in enumerate(zip(SOUNDS, CAPTIONS, strict=True)):
        made[f"{key.format(n)}.{extension}"] = audio(values)
        made[f"{key.format(n)}.{field}"] = text(caption) if text else document(caption).encode()
    return made


def document(caption, key="text"):
    return json.dumps({key: caption}, ensure_ascii=False, indent=1)


def with_audio(audio, extension):
    return tar_bytes(members(audio=audio, extension=extension))


def with_text(text, field="json"):
    return tar_bytes(members(field=field, text=text))


def with_extras(extras):
    """Each of `extras` lies before the member that it is listed under."""
    pairs = [pair for name, data in members().items() for pair in [*extras(name), (name, data)]]
    return tar_bytes(pairs)


def by_webdataset():
    buffer, made = io.BytesIO(), members()
    with wds.TarWriter(buffer) as writer:
        for key in ("s0", "s1", "s2"):
            writer.write({"__key__": key, "flac": made[f"{key}.flac"], "json": made[f"{key}.json"]})
    return buffer.getvalue()


def wav(values):
    return by_soundfile(values, "WAV")


CLEAN = tar_bytes(members())
BODY = CLEAN[: -(-len(CLEAN.rstrip(b"\0")) // 512) * 512] + bytes(1024)
# The shard, and the warnings that it earns.
FORMS = {
    "gnu": (tar_bytes(members(), tarfile.GNU_FORMAT), []),
    "webdataset's writer": (by_webdataset(), []),
    "ustar prefix": (tar_bytes(members(LONG + "s{}")), []),
    "gnu long names": (tar_bytes(members("n" * 200 + "{}"), tarfile.GNU_FORMAT), []),
    "pax long names": (tar_bytes(members("n" * 200 + "{}"), tarfile.PAX_FORMAT), []),
    "pax non-ascii": (tar_bytes(members("données/音声 {}"), tarfile.PAX_FORMAT), []),
    "gnu non-ascii": (tar_bytes(members("données/音声 {}"), tarfile.GNU_FORMAT), []),
    "dot slash": (tar_bytes(members("./s{}")), []),
    "dots in folders": (tar_bytes(members("v1.2/take.{}/s")), []),
    "upper case": (tar_bytes(members(extension="FLAC", field="JSON")), []),
    "apple double": (with_extras(lambda name: [(f"._{name}", b"\0\5\26\7")]), ["junk_member"]),
    "finder's zip": (with_extras(lambda name: [(f"__MACOSX/{name}", b"\0\5\26\7")]), ["junk_member"]),
    "readme": (with_extras(lambda name: [("README.md", b"# Hi")] * (name == "s1.flac")), ["junk_member"]),
    "readme in a sample": (
        with_extras(lambda name: [("README.txt", b"Hi"), ("LICENSE", b"MIT")] * (name == "s1.json")),
        ["junk_member"],
    ),
    "readme last": (tar_bytes(members() | {"README_en.md": b"Hi", ".DS_Store": b"\0"}), ["junk_member"]),
    "no padding": (BODY, []),
    "blocking 128": (BODY + bytes(-len(BODY) % (128 * 512)), []),
    "blocking 333": (BODY + bytes(-len(BODY) % (333 * 512)), []),
    "blocking 1000": (BODY + bytes(-len(BODY) % (1000 * 512)), ["long_padding"]),
    "blocking 2048": (BODY + bytes(-len(BODY) % (2048 * 512)), []),
    "gzip": (gzip.compress(CLEAN), []),
    "gzip with tape padding": (gzip.compress(CLEAN) + bytes(3000), []),
    "gzip members": (gzip.compress(CLEAN[:5000]) + gzip.compress(CLEAN[5000:]), ["multi_member_compression"]),
    "bzip2": (bz2.compress(CLEAN), []),
    "bzip2 members": (bz2.compress(CLEAN[:5000]) + bz2.compress(CLEAN[5000:]), ["multi_member_compression"]),
    "xz": (lzma.compress(CLEAN, preset=0), []),
    "wav": (with_audio(wav, "wav"), []),
    "wav named flac": (with_audio(wav, "flac"), []),
    "flac named mp3": (with_audio(flac, "mp3"), []),
    "24 bits": (with_audio(lambda v: by_soundfile(v, "FLAC", "PCM_24"), "flac"), []),
    "32 bits": (with_audio(lambda v: by_soundfile(v, "WAV", "PCM_32"), "wav"), []),
    "floats": (with_audio(lambda v: by_soundfile(v / 32768, "WAV", "DOUBLE"), "wav"), []),
    "stereo": (with_audio(lambda v: flac(v.repeat(2, 1)), "flac"), []),
    "six channels": (with_audio(lambda v: flac(v.repeat(6, 1)), "flac"), []),
    "aiff": (with_audio(lambda v: by_soundfile(v, "AIFF"), "aiff"), []),
    "rf64": (with_audio(lambda v: by_soundfile(v, "RF64"), "wav"), []),
    "sphere": (with_audio(lambda v: by_soundfile(v, "NIST"), "sph"), []),
    "piped wav": (with_audio(lambda v: by_ffmpeg(v, "wav", "pcm_s16le", piped=True), "wav"), []),
    "piped wav of sox": (with_audio(lambda v: wav_declaring(wav(v), 0x7FFFF000), "wav"), []),
    "piped wav of size 0": (with_audio(lambda v: wav_declaring(wav(v), 0), "wav"), ["needs_wdsproc_decoder"]),
    "piped flac": (
        with_audio(lambda v: as_piped(flac(v)), "flac"),
        ["needs_wdsproc_decoder"],
    ),
    "flac with id3": (with_audio(lambda v: with_id3(flac(v)), "flac"), []),
    "flac with an ape tag": (with_audio(lambda v: with_ape_tag(flac(v)), "flac"), []),
    "wav with id3": (with_audio(lambda v: with_id3(wav(v)), "wav"), []),
    "lossless m4a": (with_audio(lambda v: by_ffmpeg(v, "ipod", "alac"), "m4a"), ["needs_wdsproc_decoder"]),
    "byte-order mark": (with_text(lambda c: document(c).encode("utf-8-sig")), ["text_encoding"]),
    "utf-16": (with_text(lambda c: document(c).encode("utf-16")), ["text_encoding"]),
    "crlf": (with_text(lambda c: document(c).replace("\n", "\r\n").encode()), []),
    "key in another case": (with_text(lambda c: document(c, "Text").encode()), []),
    "list of one": (with_text(lambda c: document([c]).encode()), []),
    "bare string": (with_text(lambda c: json.dumps(c).encode()), []),
    "txt": (with_text(lambda c: f"{c}\r\n".encode("utf-16"), "txt"), ["text_encoding"]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shards = {form: data for form, (data, _) in FORMS.items()}
    return write_all(tmp_path_factory.mktemp("ordinary"), shards | {"clean": CLEAN})


@pytest.fixture(scope="module")
def checked(folder):
    return reports(folder), reports(folder, level="structure")


@pytest.fixture(scope="module")
def out(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens")
    assert tokenize_here(folder, path).exit_code == 0
    return path


def arrays(path):
    return [data for name, data in read_tar(path).items() if name.endswith((".toy.npy", ".clip.npy"))]


@pytest.mark.parametrize("form", FORMS)
def test_it_passes_check_and_gives_the_clean_tokens(checked, out, form):
    decoded, skimmed = checked
    assert (decoded[form].status, decoded[form].samples) == ("ok", 3)
    assert (skimmed[form].status, skimmed[form].samples) == ("ok", 3)
    assert sorted(set(codes(decoded[form]))) == FORMS[form][1]
    assert len(set(arrays(out / "clean.tar"))) == 6
    assert arrays(out / f"{form}.tar") == arrays(out / "clean.tar")


def test_shards_of_tokens_pass_even_a_strict_check(out):
    found = reports(out)
    assert len(found) == len(FORMS) + 1
    assert [problem for report in found.values() for problem in report.problems] == []


def test_names_are_kept_and_text_becomes_utf8(out):
    assert "données/音声 0.toy.npy" in read_tar(out / "gnu non-ascii.tar")
    assert set(read_tar(out / "upper case.tar")) == set(read_tar(out / "clean.tar"))
    assert read_tar(out / "utf-16.tar") == read_tar(out / "clean.tar")


def test_lossy_formats_odd_rates_and_absent_captions(tmp_path):
    second = pcm(16000)
    shard = {
        "m4a.m4a": by_ffmpeg(second, "ipod", "aac"),
        "m4a.json": b'{"text": null}',
        "opus.opus": by_ffmpeg(second, "ogg", "libopus"),
        "opus.json": b"{}",
        "webm.webm": by_ffmpeg(second, "webm", "libopus"),
        "webm.json": b"null",
        "mp3.mp3": with_id3(by_soundfile(second, "MP3")),
        "ogg.ogg": by_soundfile(second, "OGG"),
        "odd.wav": by_soundfile(pcm(22051), "WAV", rate=22051),
    }
    folder = write_all(tmp_path / "in", {"a": tar_bytes(shard)})
    assert reports(folder)["a"].status == "ok"
    assert tokenize_here(folder, tmp_path / "out").exit_code == 0
    written = read_tar(tmp_path / "out/a.tar")
    for key in ("m4a", "opus", "webm", "mp3", "ogg", "odd"):
        assert 50 <= array(written[f"{key}.toy.npy"]).shape[1] <= 52, key
        assert array(written[f"{key}.clip.npy"]).shape == (0, 77)


@pytest.mark.skipif(not shutil.which("tar"), reason="there is no tar program")
@pytest.mark.parametrize("options", [["--format=ustar", "-b", "1"], ["--format=pax", "-z"], ["-b", "64"]])
def test_a_folder_packed_by_tar_with_hard_links(tmp_path, out, options):
    files = tmp_path / "files/v1.0"
    files.mkdir(parents=True)
    for name, data in members().items():
        (files / name).write_bytes(data)
    for field in ("flac", "json"):
        os.link(files / f"s0.{field}", files / f"s3.{field}")
    names = [f"./v1.0/{name}" for name in sorted(os.listdir(files))]
    shard = tmp_path / "a.tar"
    command = ["tar", *options, "--no-recursion", "-cf", shard, "./v1.0", *names]
    subprocess.run(command, cwd=files.parent, check=True)
    for level in ("structure", "decode"):
        report = reports(shard, level=level)["a"]
        assert (report.status, report.samples, codes(report)) == ("ok", 4, ["link", "link"])
    tokenize_here(shard, tmp_path / "out")
    clean = arrays(out / "clean.tar")
    assert arrays(tmp_path / "out/a.tar") == clean + clean[:2]


def test_every_unusual_flac_passes_check_and_is_tokenized(shared, tmp_path):
    files = {f"{n}.flac": path.read_bytes() for n, path in enumerate(sorted(shared.glob("flac/*.flac")))}
    folder = write_all(tmp_path / "in", {"a": tar_bytes(files)})
    assert codes(reports(folder)["a"]) == ["needs_wdsproc_decoder"] * 3
    tokenize_here(folder, tmp_path / "out", clip=False)
    assert receipt(tmp_path / "out", "a")["counts"]["written"] == len(files) == 8
