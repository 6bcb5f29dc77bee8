"""Audio in the containers that people bring, and the changes that pipes, taggers and damage make to it."""

import io
import struct

import av
import numpy as np
import soundfile

from devkit.seeded import sound


def pcm(samples=3200, channels=1, seed=0):
    """int16 `[samples, channels]`, which every lossless format of 16 bits or more holds exactly."""
    waves = [sound(samples, 16000, seed + channel) for channel in range(channels)]
    return (np.stack(waves, 1).clip(-1, 0.999) * 32768).astype(np.int16)


def by_soundfile(values, format, subtype=None, rate=16000, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, values, rate, subtype, format=format, **options)
    return buffer.getvalue()


class _Pipe:
    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data


def by_ffmpeg(values, format, codec, rate=16000, piped=False, **options):
    target = _Pipe() if piped else io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[values.shape[1]]
    with av.open(target, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        if codec in ("alac", "wavpack"):
            stream.format = "s16p"
        frame = av.AudioFrame.from_ndarray(values.reshape(1, -1), format="s16", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return target.data if piped else target.getvalue()


def with_id3(data):
    """A title in front, as ID3v2, and another behind, as ID3v1."""
    frame = b"TIT2" + struct.pack(">IH", 6, 0) + b"\0title" + bytes(40)
    return b"ID3\3\0\0" + struct.pack(">I", len(frame)) + frame + data + b"TAG" + b"title".ljust(125, b"\0")


def with_ape_tag(data):
    item = struct.pack("<II", 5, 0) + b"Title\0title"
    ends = [b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, flags << 29) for flags in (5, 4)]
    return data + ends[0] + item + ends[1]


def with_lyrics(data):
    lyrics = b"LYRICSBEGININD0000210LYR00005l\xe0 l\xe0"
    return data + lyrics + b"%06dLYRICS200" % len(lyrics) + b"TAG" + bytes(124) + b"\xff"


def ogg_pages(data):
    return [b"OggS" + page for page in data.split(b"OggS")[1:]]


def ogg_page_with(page, flags=None, granule=None):
    page = bytearray(page)
    page[5] = page[5] if flags is None else flags
    page[6:14] = page[6:14] if granule is None else struct.pack("<q", granule)
    page[22:26], crc = bytes(4), 0
    for byte in page:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return bytes(page[:22] + struct.pack("<I", crc) + page[26:])


def wav_of(sound, bits, tag=1, rate=16000):
    """Mono, with the bytes of its sound as they are."""
    form = struct.pack("<HHIIHH", tag, 1, rate, rate * bits // 8, bits // 8, bits)
    chunks = b"WAVEfmt \20\0\0\0" + form + b"data" + struct.pack("<I", len(sound)) + sound
    return b"RIFF" + struct.pack("<I", len(chunks)) + chunks


def wav_declaring(data, size):
    at = data.index(b"data") + 4
    riff = min(size + at - 4, 0xFFFFFFFF) if size else 0
    return data[:4] + struct.pack("<I", riff) + data[8:at] + struct.pack("<I", size) + data[at + 4 :]


def flac_declaring(data, samples):
    packed = int.from_bytes(data[18:26], "big") >> 36 << 36 | samples
    return data[:18] + packed.to_bytes(8, "big") + data[26:]


def flac_with_md5(data, md5=bytes(16)):
    return data[:26] + md5 + data[42:]


def as_piped(flac):
    """An encoder that cannot seek back fills in neither the length nor the MD5."""
    return flac_declaring(flac_with_md5(flac), 0)


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
