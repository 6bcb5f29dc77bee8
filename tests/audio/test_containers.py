"""Files as writers, taggers and `cat` leave them: all their sound is read, or a warning says otherwise."""

import io
import random
import struct
from functools import cache

import av
import numpy as np
import pytest

from devkit.recordings import (
    as_piped,
    by_ffmpeg,
    by_soundfile,
    flac_declaring,
    ogg_page_with,
    ogg_pages,
    pcm,
    wav_declaring,
    wav_of,
    with_ape_tag,
    with_id3,
    with_lyrics,
)
from wdsproc import DataError
from wdsproc.audio.recordings import decode_audio, read_stated_shape

SOUND = pcm(48000)
NOISE = random.Random(0).randbytes(5000)
SIZED = {
    **{name: (by_soundfile, name) for name in ("WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST")},
    "ADPCM": (by_soundfile, "WAV", "IMA_ADPCM"),
    "GSM": (by_soundfile, "WAV", "GSM610"),
    "ALAC in CAF": (by_soundfile, "CAF", "ALAC_16"),
    "MP3 in WAV": (by_ffmpeg, "wav", "libmp3lame"),
    "MP3 in Wave64": (by_ffmpeg, "w64", "libmp3lame"),
}
JOINABLE = {
    "FLAC": (by_soundfile, "FLAC"),
    "piped FLAC": (lambda sound: as_piped(by_soundfile(sound, "FLAC")),),
    "MP3": (by_soundfile, "MP3"),
    "Vorbis": (by_soundfile, "OGG"),
    "Opus": (by_ffmpeg, "ogg", "libopus"),
    "FLAC in Ogg": (by_ffmpeg, "ogg", "flac"),
    "M4A": (by_ffmpeg, "ipod", "aac"),
    "WebM": (by_ffmpeg, "webm", "libopus"),
    "piped WebM": (lambda sound: by_ffmpeg(sound, "webm", "libopus", piped=True),),
    "WavPack": (by_ffmpeg, "wv", "wavpack"),
}
STREAMS = {
    "MP3 without Xing": (lambda sound: by_ffmpeg(sound, "mp3", "libmp3lame", piped=True, id3v2_version="0"),),
    "MP2": (by_ffmpeg, "mp2", "mp2"),
    "ADTS": (by_ffmpeg, "adts", "aac"),
}
OPAQUE = {
    "AMR": (lambda sound: b"#!AMR\n" + (b"\x3c" + NOISE[:31]) * (len(sound) // 160),),
    "AC-3": (lambda sound: by_ffmpeg(sound, "ac3", "ac3", 32000),),
    "TTA": (by_ffmpeg, "tta", "tta"),
    "MP3 in AVI": (by_ffmpeg, "avi", "libmp3lame"),
    "AAC in MPEG-TS": (by_ffmpeg, "mpegts", "aac"),
    "VOC": (by_soundfile, "VOC"),
    "NUT": (by_ffmpeg, "nut", "pcm_s16le"),
}
PARSED = SIZED | JOINABLE | STREAMS
TAGGED = {
    "ID3": with_id3,
    "APE": with_ape_tag,
    "APE and ID3": lambda data: with_id3(with_ape_tag(data)),
    "Lyrics3": with_lyrics,
    "ID3v2 behind": lambda data: data + with_id3(b"")[:-128],
    "APE in front": lambda data: with_ape_tag(b"") + data,
}
WRAPPED = {
    "a line break": lambda data: data + b"\n",
    "text behind": lambda data: data + b"\r\n--boundary--\r\n" * 99,
    "text in front": lambda data: b"Content-Type: audio\r\n\r\n" * 99 + data,
    "UTF-8 behind": lambda data: data + "Grüße, 世界".encode(),
    "a few bytes in front": lambda data: NOISE[:77] + data,
    "zeros round it": lambda data: bytes(700) + data + bytes(3000),
}


@cache
def made(name, second=False):
    write, *arguments = (PARSED | OPAQUE)[name]
    return write(pcm(20000, seed=5) if second else SOUND, *arguments)


def read(data):
    clip, _, doubts = decode_audio(data)
    return clip.wave, [code for code, _ in doubts]


def assert_reads_as(data, wave, codes=()):
    found, doubts = read(data)
    np.testing.assert_array_equal(found, wave)
    assert doubts == list(codes)


def code_of(data):
    with pytest.raises(DataError) as caught:
        decode_audio(data)
    return caught.value.code


@pytest.mark.parametrize("name", PARSED | OPAQUE)
def test_tags_and_other_bytes_change_nothing(name):
    wave, doubts = read(made(name))
    assert not doubts and 48000 <= len(wave) / (3 if "WebM" in name else 1) < 51000
    for change in (TAGGED | WRAPPED if name in PARSED else TAGGED).values():
        assert_reads_as(change(made(name)), wave)


@pytest.mark.parametrize("name", PARSED)
def test_much_that_may_be_sound_gets_a_warning(name):
    wave, _ = read(made(name))
    for data in (made(name) + NOISE, NOISE + made(name), made(name) + made("WAV", True)):
        assert_reads_as(data, wave, ["unread_audio"])


@pytest.mark.parametrize("between", [b"", with_id3(b""), b"\n", bytes(99)], ids=["", "tags", "text", "zeros"])
@pytest.mark.parametrize("name", [*JOINABLE, "AMR", "TTA"])
def test_joined_files_are_each_read_as_if_alone(name, between):
    if name in OPAQUE and between in (b"\n", bytes(99)):
        between = with_ape_tag(b"")  # nothing but a tag marks its end
    first, second = made(name), made(name, True)
    assert_reads_as(first + between + second, np.concatenate([read(first)[0], read(second)[0]]))


@pytest.mark.parametrize("name", STREAMS)
def test_streams_are_read_past_a_tag_between_them(name):
    first, second = made(name), made(name, True)
    wave, doubts = read(with_id3(first) + with_id3(second))
    assert (len(wave), doubts) == (len(read(first)[0]) + len(read(second)[0]), [])


def test_frames_lost_from_a_stream_are_damage_or_a_warning():
    def holed(data):
        return data[:2000] + bytes(900) + data[2900:]

    assert code_of(holed(made("MP3"))) == "truncated_audio"
    assert code_of(holed(made("MP3 without Xing"))) == "undecodable_audio"
    assert read(bytes(900) + made("MP3")[900:])[1] == ["unsure_end"]
    data = made("MP2")
    size = data.index(data[:3], 9)
    assert code_of(data[: 9 * size] + bytes(size) + data[10 * size :]) == "undecodable_audio"
    assert code_of(made("ADTS")[:500] + made("ADTS")[1500:]) == "undecodable_audio"
    assert read(made("MP3 without Xing") + NOISE[:99] + made("MP3 without Xing"))[1] == ["unread_audio"]


@pytest.mark.parametrize("name", ["WebM", "piped WebM", "MP3 in WAV"])
def test_a_hole_in_a_container_that_states_its_size_is_damage(name):
    data = made(name)
    at = len(data) // 3
    for length in (1024, len(data) - at):
        assert code_of(data[:at] + bytes(length) + data[at + length :]) in (
            "undecodable_audio",
            "truncated_audio",
        )


@pytest.mark.parametrize("name", ["MP3", "FLAC", "piped FLAC", "Vorbis", "WavPack"])
def test_a_cut_file_is_not_hidden_by_the_one_joined_to_it(name):
    assert code_of(made(name)[:-999] + made(name, True)) in ("truncated_audio", "undecodable_audio")


@pytest.mark.parametrize("name", ["Vorbis", "Opus"])
def test_oggs_end_flag_decides_nothing(name):
    data = by_ffmpeg(pcm(99000), "ogg", "libopus") if name == "Opus" else by_soundfile(pcm(99000), "OGG")
    (*pages, last), wave = ogg_pages(data), read(data)[0]
    assert len(pages) > 4
    early = [*pages[:3], ogg_page_with(pages[3], pages[3][5] | 4), *pages[4:], last]
    assert_reads_as(b"".join(early), wave)
    unflagged = b"".join([*pages, ogg_page_with(last, last[5] & 3)])
    assert_reads_as(unflagged, wave, ["unsure_end"])
    assert not decode_audio(unflagged).checksummed
    assert_reads_as(unflagged + data, np.tile(wave, 2), ["unsure_end"])
    assert_reads_as(b"".join([*pages, with_id3(b""), last]), wave)


@pytest.mark.parametrize("scale", [0, 0.3])
@pytest.mark.parametrize("name", ["Vorbis", "Opus"])
@pytest.mark.parametrize("every", [False, True])
def test_ogg_positions_that_are_too_low_lose_no_sound(name, scale, every):
    data = by_ffmpeg(pcm(99000), "ogg", "libopus") if name == "Opus" else by_soundfile(pcm(99000), "OGG")
    pages = ogg_pages(data)
    for at in range(2, len(pages)) if every else [-1]:
        pages[at] = ogg_page_with(pages[at], granule=int(struct.unpack_from("<q", pages[at], 6)[0] * scale))
    clip, _, doubts = decode_audio(b"".join(pages))
    assert clip.seconds > 99000 / 16000 - 0.1 and not doubts


def test_links_of_opus_are_read_whatever_rates_they_were_made_from():
    clip = decode_audio(made("Opus") + by_ffmpeg(SOUND, "ogg", "libopus", 48000)).clip
    assert (clip.rate, clip.samples) == (48000, 4 * 48000)


def test_an_mp3_of_varying_rate_in_a_wav_is_read_to_its_end():
    loud_then_silent = np.concatenate([SOUND[:8000], np.zeros_like(SOUND)])
    mp3 = by_soundfile(loud_then_silent, "MP3")
    without_xing = mp3[mp3.index(b"\xff\xf3", 200) :]
    assert len(read(wav_of(without_xing, 0, 0x55))[0]) >= 56000


@pytest.mark.parametrize(
    "size", [0, 2_000_000_000, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFDB, 1 << 31, 0xFFFFFFDB, 0xFFFFFFFF]
)
def test_a_placeholder_for_a_wavs_size_gives_all_its_sound_and_no_tag(size):
    data = wav_declaring(made("WAV"), size)
    for each in (data, with_id3(data), data + b"LIST\4\0\0\0INFO"):
        assert_reads_as(each, SOUND[:, 0] / 32768)
    assert read_stated_shape(data) == (48000, 16000, 1)


@pytest.mark.parametrize("format", ["wav", "aiff", "au", "w64", "caf"])
def test_what_ffmpeg_writes_to_a_pipe_is_read(format):
    data = by_ffmpeg(SOUND, format, "pcm_s16le" if format[0] == "w" else "pcm_s16be", piped=True)
    assert_reads_as(with_id3(data), SOUND[:, 0] / 32768)


@pytest.mark.parametrize(
    "more, codes", [(1, []), (36, []), (44, []), (2, ["unsure_end"]), (8, ["unsure_end"])]
)
def test_a_wavs_size_may_be_slightly_high(more, codes):
    assert_reads_as(wav_declaring(made("WAV"), 96000 + more), SOUND[:, 0] / 32768, codes)
    assert code_of(wav_declaring(made("WAV"), 96050 + more)) == "truncated_audio"


def test_a_wavs_outer_size_and_other_chunks_do_not_matter():
    data, odd = made("WAV"), b"note\3\0\0\0abc"
    changed = [data[:4] + struct.pack("<I", size) + data[8:] for size in (0, 36, len(data), 1 << 30)]
    changed += [data[:36] + chunk + data[36:] + chunk for chunk in (odd, odd + b"\0")]
    for each in (*changed, data + b"LIST\xff\0\0\0INFO", data + b"id3 " + struct.pack("<I", 5000) + NOISE):
        assert_reads_as(each, SOUND[:, 0] / 32768)


@pytest.mark.parametrize("name", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST"])
def test_sound_past_a_stated_size_gets_a_warning(name):
    short = by_soundfile(SOUND[:1600], name)
    data = short + made(name)[len(short) :]
    assert_reads_as(data, SOUND[:1600, 0] / 32768, ["unread_audio"])


def test_a_second_chunk_or_track_of_sound_gets_a_warning():
    assert_reads_as(made("WAV") + made("WAV", True)[36:], SOUND[:, 0] / 32768, ["unread_audio"])
    for format in ("matroska", "ogg"):
        with av.open(file := io.BytesIO(), "w", format=format) as container:
            for stream in [container.add_stream("flac", rate=16000, layout="mono") for _ in range(2)]:
                frame = av.AudioFrame.from_ndarray(SOUND.T, format="s16", layout="mono")
                frame.sample_rate, frame.pts = 16000, 0
                container.mux([*stream.encode(frame), *stream.encode(None)])
        assert_reads_as(file.getvalue(), SOUND[:, 0] / 32768, ["unread_audio"])


def test_a_wav_of_64_bit_integers_is_read():
    assert_reads_as(wav_of((SOUND.astype("<i8") << 48).tobytes(), 64), SOUND[:, 0] / 32768)


@pytest.mark.parametrize(
    "make",
    [
        lambda: wav_of(NOISE, 40),
        lambda: wav_of(NOISE, 16, 0x1234),
        lambda: made("FLAC") + by_soundfile(SOUND, "FLAC", rate=8000),
        lambda: made("MP3") + by_soundfile(SOUND, "MP3", rate=24000),
        lambda: made("Vorbis") + by_soundfile(SOUND, "OGG", rate=24000),
        lambda: made("M4A").replace(b"mp4a", b"zzzz").replace(b"esds", b"free"),
        lambda: b"\2#!SILK_V3" + NOISE,
    ],
)
def test_what_has_no_decoder_is_unsupported(make):
    assert code_of(make()) == "unsupported_audio"


def test_a_tag_does_not_hide_that_an_mp3_is_cut():
    assert code_of(with_id3(made("MP3 without Xing")[:-20])) == "truncated_audio"


def test_a_flac_that_understates_its_block_size_is_proven_by_its_md5():
    data = made("FLAC")
    assert_reads_as(data[:8] + struct.pack(">HH", 1024, 1024) + data[12:], SOUND[:, 0] / 32768)


def test_a_flac_whose_depth_changes_is_unsupported():
    deeper = by_soundfile(SOUND, "FLAC", "PCM_24")
    assert code_of(made("piped FLAC") + deeper[deeper.index(b"\xff\xf8", 42) :]) == "unsupported_audio"


def test_placeholders_that_sox_and_flac_pass_on():
    aiff = made("AIFF")
    at = aiff.index(b"SSND") + 4
    assert_reads_as(aiff[:at] + struct.pack(">I", 0x7F000008) + aiff[at + 4 :], SOUND[:, 0] / 32768)
    assert_reads_as(flac_declaring(made("piped FLAC"), 0x7FFFF000 // 2), SOUND[:, 0] / 32768)


def test_a_second_header_in_a_piped_wav_is_not_sound():
    piped = wav_declaring(made("WAV"), 0xFFFFFFFF)
    assert_reads_as(piped + piped, SOUND[:, 0] / 32768, ["unread_audio"])


def test_a_format_may_begin_with_zeros():
    assert_reads_as(by_soundfile(SOUND, "HTK"), SOUND[:, 0] / 32768)


def test_a_wav_vouches_for_an_mp3_that_ends_inside_a_frame():
    mp3 = made("MP3 without Xing")
    assert_reads_as(wav_of(mp3[:-20], 0, 0x55), read(mp3)[0][:-576])


def test_a_stream_of_another_codec_is_read_as_if_alone():
    names = ("MP3 without Xing", "ADTS")
    assert_reads_as(b"".join(map(made, names)), np.concatenate([read(made(name))[0] for name in names]))


def test_an_ogg_that_was_captured_in_mid_stream_is_read():
    pages = ogg_pages(by_ffmpeg(pcm(99000), "ogg", "libopus"))
    clip, _, doubts = decode_audio(b"".join(pages[:2] + pages[5:]))
    assert (round(clip.seconds, 1), [code for code, _ in doubts]) == (3.2, ["unsure_end"])


def test_a_length_that_is_not_the_sounds_filters_nothing():
    late = by_ffmpeg(SOUND, "webm", "libopus", output_ts_offset="30000")
    assert av.open(io.BytesIO(late)).duration > 30000e6
    assert decode_audio(late, max_seconds=4).clip.seconds == pytest.approx(3, abs=0.1)
    assert decode_audio(made("MP3") * 30, max_seconds=90).clip.seconds == 90


def test_frames_of_flac_without_a_header_are_not_taken_for_aac():
    data = made("FLAC")
    assert_reads_as(data[data.index(b"\xff\xf8", 42) :], SOUND[:, 0] / 32768)
