"""Audio in every container."""

import random
from functools import cache

import numpy as np

from devkit import recordings
from fuzzing.mutations import mutated
from wdsproc.audio.containers.parsing import find_parts
from wdsproc.audio.destinations import Nowhere
from wdsproc.audio.recordings import decode_audio, read_stated_shape


@cache
def sounds() -> list[bytes]:
    values = recordings.pcm(5000, 2)
    formats = ("FLAC", "WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "MP3", "OGG")
    made = [recordings.by_soundfile(values, name) for name in formats]
    made += [recordings.as_piped(made[0]), recordings.with_id3(recordings.with_ape_tag(made[0]))]
    codecs = {"ipod": "aac", "webm": "libopus", "ogg": "libopus", "wv": "wavpack", "adts": "aac"}
    codecs |= {"wav": "libmp3lame", "mp2": "mp2", "tta": "tta", "avi": "libmp3lame", "mpegts": "aac"}
    made += [recordings.by_ffmpeg(values, *pair) for pair in codecs.items()]
    made += [recordings.wav_of((values.astype("<i8") << 48).tobytes(), 64), recordings.with_lyrics(made[8])]
    made += [
        recordings.wav_declaring(made[1], 0),
        recordings.by_ffmpeg(values, "webm", "libopus", piped=True),
    ]
    return made + [recordings.by_ffmpeg(values, "mp3", "libmp3lame", piped=True)]


def joined(data: bytes, chance: random.Random) -> bytes:
    """With tags, other bytes or other files on either side."""
    others = [b"", b"\n", bytes(99), chance.randbytes(chance.randrange(2000)), data, chance.choice(sounds())]
    others += [recordings.with_id3(b""), recordings.with_ape_tag(b""), recordings.with_lyrics(b"")]
    whole = b"".join([*chance.sample(others, chance.randrange(2)), data, *chance.sample(others, 2)])
    return mutated(whole, chance) if chance.random() < 0.5 else whole


def try_containers(data: bytes) -> None:
    parts = find_parts(data).parts
    assert sum(len(part.data) for part in parts) <= len(data) + 12 * len(parts)


def try_audio(data: bytes) -> None:
    """`check`, `tokenize` and `pack` agree on its length."""
    clip = decode_audio(data).clip
    assert clip.wave.shape == (clip.samples,) and np.isfinite(clip.wave).all()
    assert decode_audio(data, into=Nowhere()).clip[1:] == clip[1:]
    shape = read_stated_shape(data)
    assert not shape or shape[1] != clip.rate or shape[0] >= clip.samples, "pack would refuse its last piece"
