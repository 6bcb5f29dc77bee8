"""What `tokenize`, `check` and `repair` say of sound that is playable, but odd or long."""

import json

import datasets
import numpy as np
import pytest

import wdsproc
from devkit.recordings import (
    as_piped,
    by_ffmpeg,
    by_soundfile,
    ogg_page_with,
    ogg_pages,
    pcm,
    wav_declaring,
    wav_of,
)
from devkit.scanning import HERE, codes, reports, tokenize_here
from devkit.shards import read_tar, receipt, write_tar
from devkit.toy import TOY
from wdsproc.audio import decoders, mixing
from wdsproc.audio.destinations import Nowhere
from wdsproc.audio.recordings import decode_audio
from wdsproc.core import limits

SOUND = pcm(8000)
WAV = by_soundfile(SOUND, "WAV")
*PAGES, LAST = ogg_pages(by_soundfile(SOUND, "OGG"))
ODD = {
    "above_full_scale": by_soundfile(SOUND.astype(np.float32), "WAV", "FLOAT"),
    "channels_cancel": by_soundfile(np.hstack([SOUND // 2, SOUND // -2]), "FLAC"),
    "unread_audio": wav_declaring(WAV, 4000),
    "unsure_end": b"".join([*PAGES, ogg_page_with(LAST, 0)]),
}
PLAIN = {
    "one_silent_channel": by_soundfile(np.hstack([SOUND, 0 * SOUND]), "WAV"),
    "six_unrelated": by_soundfile(pcm(8000, 6), "WAV"),
    "silence": by_soundfile(np.zeros((8000, 2)), "WAV"),
    "headroom": by_soundfile(SOUND / np.abs(SOUND).max() * 2, "WAV", "FLOAT"),
}


def test_each_warning_names_its_sample_and_nothing_is_lost(cli, tmp_path):
    members = {f"{key}.wav": data for key, data in (ODD | PLAIN).items()}
    shard, out = write_tar(tmp_path / "0.tar", members), tmp_path / "out"
    result = cli("tokenize", shard, "-o", out, "--codec", TOY, "--workers=1", "--json")
    assert (result.status, result.json["samples"]["written"]) == (0, len(members))
    assert result.json["warnings"] == dict.fromkeys(ODD, 1) == cli("status", out, "--json").json["warnings"]
    assert "1 member whose channels cancel in the mono mix" in result.err
    assert [(each["key"], each["code"]) for each in receipt(out, "0")["problems"]] == [(c, c) for c in ODD]
    report = reports(shard)["0"]
    assert (report.status, [(p.key, p.code) for p in report.problems]) == ("ok", [(c, c) for c in ODD])
    wdsproc.repair(shard, tmp_path / "mended", run=HERE)
    assert read_tar(tmp_path / "mended/0.tar") == members


@pytest.mark.parametrize("channel, warnings", [(0, {}), ([0, 1], {"channels_cancel": 1})])
def test_only_the_channels_that_a_piece_mixes_can_cancel(tmp_path, channel, warnings):
    pieces = [{"key": "a-0", "start": 0.0, "end": 0.3, "channel": np.atleast_1d(channel).tolist()}]
    members = {"a.flac": ODD["channels_cancel"], "a.json": json.dumps({"wdsproc_pieces": pieces}).encode()}
    assert tokenize_here(write_tar(tmp_path / "0.tar", members), tmp_path / "out").warnings == warnings


def test_one_clip_from_python_is_warned_of_too(notices):
    wdsproc.AudioTokenizer(TOY).encode([ODD["unread_audio"], (SOUND[:, 0].astype(float), 16000)])
    assert ["go unread" in notices()[0], "full scale" in notices()[1]] == [True, True]


def test_unsupported_sound_is_rejected_but_is_no_damage(tmp_path):
    members = {"a.wav": WAV, "b.wav": wav_of(bytes(5000), 40)}
    shard = write_tar(tmp_path / "0.tar", members)
    summary = tokenize_here(shard, tmp_path / "out")
    assert (summary.exit_code, summary.rejects) == (0, {"unsupported_audio": 1})
    report = reports(shard)["0"]
    assert (report.status, codes(report), report.problems[0].severity) == (
        "ok",
        ["unsupported_audio"],
        "warning",
    )
    wdsproc.repair(shard, tmp_path / "mended", run=HERE)
    assert read_tar(tmp_path / "mended/0.tar") == members


@pytest.mark.parametrize(
    "error", [KeyError("s64"), UnicodeDecodeError("ascii", b"", 0, 0, ""), MemoryError()]
)
def test_whatever_a_decoder_raises_costs_one_sample(tmp_path, monkeypatch, error):
    def broken(frame):
        raise error

    monkeypatch.setattr(decoders, "_frame_to_block", broken)
    shard = write_tar(tmp_path / "0.tar", {"a.wav": WAV, "b.wav": by_ffmpeg(SOUND, "ipod", "aac")})
    assert tokenize_here(shard, tmp_path / "out").rejects == {"undecodable_audio": 1}
    assert codes(reports(shard)["0"]) == ["undecodable_audio"]


def test_varying_fields_are_described_truly(tmp_path):
    members = {"a.wav": WAV, "a.txt": b"a", "b.flac": WAV, "b.txt": b"b", "c.ogg": WAV}
    details = [problem.detail for problem in reports(write_tar(tmp_path / "0.tar", members))["0"].problems]
    assert details[0] == "it has ['wav'], which half the samples or more lack"
    assert details[2].startswith("it lacks ['txt'], which most samples have; it has ['ogg']")


@pytest.mark.parametrize(
    "field, text",
    [
        ("json", f'{{"n": [{2**64}]}}'),
        ("json", f'{{"n": {2**64 - 1}, "id": "{2**70}", "x": {2**70}.5, "y": NaN}}'),
        ("json", '{"text": "\\ud83d"}'),
        ("json", '{"text": "\\ud83d\\ude00", "path": "c:\\\\ud83d"}'),
        ("id", "abc"),
        ("id", " 12\n"),
    ],
)
def test_a_member_is_warned_of_just_if_datasets_cannot_load_it(tmp_path, field, text):
    shard = write_tar(tmp_path / "0.tar", {"a.wav": WAV, f"a.{field}": text.encode()})
    warned = tokenize_here(shard, tmp_path / "out", clip=False).warnings
    try:
        (row,) = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "cache")
        loads = not isinstance(row[field], str)
    except datasets.exceptions.DatasetGenerationError:
        loads = False
    assert list(warned) == codes(reports(shard)["0"]) == ([] if loads else ["not_for_datasets"])


SECONDS = 20
LONG = pcm(16000 * SECONDS)
STATING = {
    **{name: lambda name=name: by_soundfile(LONG, name) for name in ("FLAC", "WAV", "AIFF", "MP3", "OGG")},
    "mp3 without xing": lambda: by_ffmpeg(LONG, "mp3", "libmp3lame", piped=True),
    "adts": lambda: by_ffmpeg(LONG, "adts", "aac"),
    "m4a": lambda: by_ffmpeg(LONG, "ipod", "aac"),
    "matroska": lambda: by_ffmpeg(LONG, "matroska", "flac"),
}
UNSTATED = {
    "piped flac": lambda: as_piped(by_soundfile(LONG, "FLAC")),
    "piped matroska": lambda: by_ffmpeg(LONG, "matroska", "flac", piped=True),
}


@pytest.mark.parametrize("name", STATING | UNSTATED)
def test_too_long_a_recording_is_not_decoded(monkeypatch, name):
    data, decoded, add = (STATING | UNSTATED)[name](), [], mixing.Mixer.add

    def refusal(**limit):
        decoded.clear()
        with pytest.raises(wdsproc.DataError) as caught:
            decode_audio(data, **limit)
        assert sum(decoded) < 16000 * (4 if name in UNSTATED else 0.001)
        return caught.value

    monkeypatch.setattr(mixing.Mixer, "add", lambda *given: decoded.append(len(given[2])) or add(*given))
    assert refusal(max_seconds=2).code == "above_max_seconds"
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 15)
    monkeypatch.setattr(decoders, "_SECONDS_BEFORE_COUNTING", 2)
    assert (error := refusal()).code == "over_limit" and "--cut" in error.detail
    assert refusal(max_seconds=2).code == "above_max_seconds"
    assert "needs_cut" in dict(decode_audio(data, into=Nowhere()).warnings)


def test_max_seconds_skips_what_is_past_the_limit_and_repair_keeps_it(tmp_path):
    members = {"a.wav": WAV, "b.wav": by_soundfile(LONG[:24000], "WAV", rate=1)}
    shard = write_tar(tmp_path / "0.tar", members)
    samples = tokenize_here(shard, tmp_path / "out", max_seconds=30).samples
    assert (samples["written"], samples["filtered"]) == (1, 1)
    assert codes(reports(shard)["0"]) == ["needs_cut"]
    wdsproc.repair(shard, tmp_path / "mended", run=HERE)
    assert read_tar(tmp_path / "mended/0.tar") == members
