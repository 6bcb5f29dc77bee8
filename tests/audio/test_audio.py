import hashlib
import io
import os
import struct

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.recordings import (
    as_piped,
    by_ffmpeg,
    by_soundfile,
    flac_declaring,
    flac_with_md5,
    flipped,
    pcm,
    wav_declaring,
    with_ape_tag,
    with_id3,
)
from wdsproc import DataError
from wdsproc.audio import flac_decoding
from wdsproc.audio.decoders import DecoderError, decode_with_libsndfile
from wdsproc.audio.recordings import decode_audio
from wdsproc.core import limits

SOUND = pcm(24000)
FLAC, WAV = by_soundfile(SOUND, "FLAC"), by_soundfile(SOUND, "WAV")
LOSSY = {
    "mp3": by_soundfile(SOUND, "MP3"),
    "mp3 of ffmpeg": by_ffmpeg(SOUND, "mp3", "libmp3lame"),
    "two mp3s joined": by_soundfile(SOUND[:11000], "MP3") + by_soundfile(SOUND[11000:], "MP3"),
    "piped mp3": by_ffmpeg(SOUND, "mp3", "libmp3lame", piped=True),
    "vorbis": by_soundfile(SOUND, "OGG"),
    "two oggs joined": by_soundfile(SOUND[:12000], "OGG") + by_soundfile(SOUND[12000:], "OGG"),
    "opus": by_ffmpeg(SOUND, "ogg", "libopus"),
    "m4a": by_ffmpeg(SOUND, "ipod", "aac"),
    "fragmented m4a": by_ffmpeg(SOUND, "ipod", "aac", piped=True, movflags="frag_keyframe+empty_moov"),
    "aac": by_ffmpeg(SOUND, "adts", "aac"),
    "webm": by_ffmpeg(SOUND, "webm", "libopus"),
    "piped webm": by_ffmpeg(SOUND, "webm", "libopus", piped=True),
    "mu-law": by_soundfile(SOUND, "WAV", "ULAW"),
    "8 bits": by_soundfile(SOUND, "WAV", "PCM_U8"),
}
for _name in ("mp3", "piped mp3"):
    LOSSY[f"{_name} with id3"] = with_id3(LOSSY[_name])
    LOSSY[f"{_name} with an ape tag"] = with_ape_tag(LOSSY[_name])
    LOSSY[f"{_name} with padding"] = LOSSY[_name] + bytes(700)
LOSSLESS = {
    "flac": FLAC,
    "flac without an md5": flac_with_md5(FLAC),
    "flac with junk behind it": FLAC + b"junk" * 99,
    "flac with zeros behind it": FLAC + bytes(999),
    "piped flac": as_piped(FLAC),
    "flac in ogg": by_ffmpeg(SOUND, "ogg", "flac"),
    "wav": WAV,
    "rf64 with no length": by_ffmpeg(SOUND, "wav", "pcm_s16le", piped=True, rf64="always"),
    "big-endian wav": by_soundfile(SOUND, "WAV", endian="BIG"),
    "wavpack": by_ffmpeg(SOUND, "wv", "wavpack"),
    **{name: by_soundfile(SOUND, name) for name in ("AIFF", "RF64", "W64", "AU", "CAF", "NIST")},
}


def floats_with(value):
    values = SOUND / 32768
    values[20000] = value
    return by_soundfile(values, "WAV", "FLOAT")


def without_frame(data):
    second = data.index(b"\xff\xf8" + data[data.index(b"\xff\xf8", 42) + 2 :][:2] + b"\1")
    return data[:second] + data[data.index(data[second : second + 4] + b"\2") :]


OGG_PAGES = [b"OggS" + page for page in by_soundfile(pcm(64000), "OGG").split(b"OggS")[1:]]
BAD = {
    "no bytes": (b"", "empty_audio"),
    "no samples": (by_soundfile(SOUND[:0], "WAV"), "empty_audio"),
    "text": (b"<html>Not found</html>" * 20, "undecodable_audio"),
    "zeros": (bytes(4000), "undecodable_audio"),
    "only a tag": (with_id3(b""), "undecodable_audio"),
    "nan": (floats_with(np.nan), "non_finite_audio"),
    "infinity": (floats_with(-np.inf), "non_finite_audio"),
    "flac header cut": (FLAC[:30], "undecodable_audio"),
    "flac with a flipped bit": (flipped(FLAC, 9000), "undecodable_audio"),
    "flac without an md5, flipped": (flipped(flac_with_md5(FLAC), 9000), "undecodable_audio"),
    "wrong md5": (flipped(FLAC, 30), "flac_md5_mismatch"),
    "length too low": (flac_declaring(FLAC, 20000), "flac_length_mismatch"),
    "length too high": (flac_declaring(FLAC, 30000), "flac_length_mismatch"),
    "length too low without an md5": (flac_declaring(flac_with_md5(FLAC), 4096), "flac_length_mismatch"),
    "lost frame": (without_frame(FLAC), "flac_length_mismatch"),
    "lost frame without an md5": (without_frame(flac_with_md5(FLAC)), "undecodable_audio"),
    "wav cut in its header": (WAV[:30], "truncated_audio"),
    "wave64 with an endless chunk": (
        LOSSLESS["W64"][:56] + b"\xff" * 8 + LOSSLESS["W64"][64:90],
        "truncated_audio",
    ),
    "wav claiming 1 GB": (wav_declaring(WAV, 1 << 30), "truncated_audio"),
    "ogg without its last page's header": (
        b"".join(OGG_PAGES[:-1]) + OGG_PAGES[-1][30:],
        "undecodable_audio",
    ),
    "ogg without a middle page": (b"".join(OGG_PAGES[:-2] + OGG_PAGES[-1:]), "truncated_audio"),
    "ogg with a flipped bit": (flipped(LOSSY["vorbis"], len(LOSSY["vorbis"]) - 50), "undecodable_audio"),
    "flac claiming 5 hours": (flac_declaring(FLAC, 16000 * 3600 * 5), "flac_length_mismatch"),
    "flac claiming 50 days": (flac_declaring(FLAC, (1 << 36) - 1), "over_limit"),
    "too many channels": (by_soundfile(np.zeros((4, limits.CHANNELS + 1)), "WAV"), "over_limit"),
    "too high a rate": (WAV[:24] + struct.pack("<I", 1 << 30) + WAV[28:], "over_limit"),
    "hours at 1 Hz": (by_soundfile(SOUND, "WAV", rate=1), "over_limit"),
}


def code_of(data):
    with pytest.raises(DataError) as caught:
        decode_audio(data)
    return caught.value.code


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_formats_give_the_exact_sound(name):
    clip = decode_audio(LOSSLESS[name]).clip
    assert (clip.samples, clip.rate, clip.channels, clip.wave.dtype) == (24000, 16000, 1, np.float32)
    np.testing.assert_array_equal(clip.wave, SOUND[:, 0] / 32768)


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_formats_give_the_sound_to_its_end(name):
    clip = decode_audio(LOSSY[name]).clip
    assert 1.45 <= clip.seconds < 1.65
    assert np.sum(clip.wave**2) / clip.rate == pytest.approx(np.sum((SOUND / 32768) ** 2) / 16000, rel=0.3)


@pytest.mark.parametrize("channels", [2, 3, 8])
@pytest.mark.parametrize("format, subtype", [("FLAC", "PCM_S8"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24")])
def test_channels_are_averaged_as_from_soundfile(format, subtype, channels):
    data = by_soundfile(pcm(5000, channels) / 33000, format, subtype, 44100)
    clip = decode_audio(data).clip
    assert (clip.rate, clip.channels) == (44100, channels)
    np.testing.assert_allclose(clip.wave, soundfile.read(io.BytesIO(data))[0].mean(1), atol=1e-7)


def test_ffmpeg_reads_eight_planar_channels():
    values = pcm(3000, 8)
    clip = decode_audio(by_ffmpeg(values, "matroska", "wavpack")).clip
    np.testing.assert_allclose(clip.wave, values.mean(1) / 32768, atol=1e-7)


def test_a_flac_that_understates_its_length_is_refused():
    silence = by_soundfile(np.zeros((200_000, 1)), "FLAC")
    assert code_of(flac_declaring(silence, 100)) == "flac_length_mismatch"


@pytest.mark.parametrize(
    ("samples", "channels", "subtype", "rate"),
    [(24000, 1, "PCM_16", 16000), (9000, 2, "PCM_16", 48000), (24000, 2, "PCM_24", 16000)],
)
def test_the_frames_of_another_flac_at_the_end_are_not_lost_unnoticed(samples, channels, subtype, rate):
    other = by_soundfile(pcm(samples, channels), "FLAC", subtype, rate)
    joined = FLAC + other[other.index(b"\xff\xf8") :]
    assert code_of(joined) in ("flac_length_mismatch", "undecodable_audio", "unsupported_audio")


@pytest.mark.parametrize(("channels", "subtype"), [(1, "PCM_16"), (2, "PCM_24")])
def test_a_plain_flac_takes_the_quick_decoder_to_the_same_sound(channels, subtype, monkeypatch):
    data = by_soundfile(pcm(600_000, channels), "FLAC", subtype, 44100)
    with monkeypatch.context() as patch:
        patch.setattr(flac_decoding, "_MAX_VALUES_AT_ONCE", 0)
        streamed = decode_audio(data).clip
    monkeypatch.delattr(flac_decoding, "decode_with_ffmpeg")
    np.testing.assert_array_equal(decode_audio(data).clip.wave, streamed.wave)


def test_a_long_flac_streams_to_the_same_sound(monkeypatch):
    at_once = decode_audio(FLAC).clip
    monkeypatch.setattr(flac_decoding, "_MAX_VALUES_AT_ONCE", 1000)
    monkeypatch.delattr(flac_decoding, "decode_with_dr_flac")
    np.testing.assert_array_equal(decode_audio(FLAC).clip.wave, at_once.wave)
    assert code_of(flipped(FLAC, 30)) == "flac_md5_mismatch"


@pytest.mark.parametrize("name", BAD)
def test_bad_audio_is_named(name):
    assert code_of(BAD[name][0]) == BAD[name][1]


# Not those with a tail, which is all that a cut might take, nor those that state no length.
DECLARING = {n: data for n, data in (LOSSLESS | LOSSY).items() if " with " not in n and "joined" not in n}


@pytest.mark.parametrize("share", [0.5, 0.77, 0.98])
@pytest.mark.parametrize("name", DECLARING)
def test_a_cut_file_is_refused(name, share):
    data = DECLARING[name]
    cut = data[: int(len(data) * share)]
    assert code_of(cut) in ("truncated_audio", "undecodable_audio", "flac_length_mismatch")


def test_an_mp3_cut_between_frames_is_refused():
    data = LOSSY["mp3 of ffmpeg"]
    last = data.rindex(data[data.index(b"\xff\xf3", 400) :][:3])
    assert code_of(data[:last]) == "truncated_audio"


@settings(max_examples=60)
@given(st.integers(0, len(FLAC) - 1), st.integers(0, 7))
def test_no_flipped_bit_changes_a_flacs_samples_unnoticed(at, bit):
    try:
        clip = decode_audio(flipped(FLAC, at, bit)).clip
    except DataError:
        return
    np.testing.assert_array_equal(clip.wave, SOUND[:, 0] / 32768)


def test_a_stream_without_a_length_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 1)
    assert code_of(LOSSLESS["piped flac"]) == code_of(LOSSY["webm"]) == "over_limit"


def test_a_playlist_named_as_audio_opens_no_other_file(tmp_path):
    (tmp_path / "other.wav").write_bytes(WAV)
    assert code_of(f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode()) == "undecodable_audio"


def test_unusual_flac_files_decode_to_their_md5(shared):
    for path in sorted(shared.glob("flac/*.flac")):
        data = path.read_bytes()
        decoded = decode_audio(data)
        assert decoded.checksummed and 0.01 < np.abs(decoded.clip.wave).max() <= 1, path.name
        assert code_of(flac_with_md5(data, hashlib.md5(b"").digest())) == "flac_md5_mismatch", path.name
        np.testing.assert_array_equal(decode_audio(flac_with_md5(data)).clip.wave, decoded.clip.wave)


def test_an_mp3_leaves_no_descriptor_open_whether_or_not_it_can_be_read():
    def count():
        return len(os.listdir("/dev/fd"))

    before = count()
    assert sum(len(block) for _, block in decode_with_libsndfile(LOSSY["mp3"])) == len(SOUND)
    with pytest.raises(DecoderError):
        list(decode_with_libsndfile(b"\xff" + bytes(999)))
    assert count() == before
