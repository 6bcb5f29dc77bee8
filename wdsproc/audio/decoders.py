"""libsndfile, FFmpeg and dr_flac behind one shape: a rate, and `[samples, channels]` blocks."""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import miniaudio
import numpy as np
import soundfile

from wdsproc.audio.containers.parts import Doubt
from wdsproc.audio.mixing import check_shape
from wdsproc.core.errors import DataError, first_line

SoundBlocks = Iterator[tuple[int, np.ndarray]]
Expect = Callable[[float, int], None]
"""Is told the seconds that are still to come and their rate, where they are known."""
_BLOCK_VALUES = 1 << 20
_STRICT = {"err_detect": "crccheck+explode"}
# Not every format that FFmpeg knows: playlists among them would open other files and addresses.
_FFMPEG_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dts,eac3,flac,flv,iff,loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,"
    "nistsphere,nut,ogg,oma,qcp,rm,shn,tak,truehd,tta,w64,wav,wv,xwma"
)
_SECONDS_BEFORE_COUNTING = 600
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class DecoderError(Exception):
    """One decoder gave up. Another may still read the file. If `unsupported`, it found no fault in it."""

    def __init__(self, message: str, unsupported: bool = False) -> None:
        super().__init__(message)
        self.unsupported = unsupported


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """A bad header can ask for any place. An exception here would only be printed, from a C callback."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


class _Forward(soundfile.SoundFile):
    def seekable(self) -> bool:
        """soundfile would seek after each read, which is slow and not exact in lossy formats."""
        return False


@contextmanager
def _decoding() -> Iterator[None]:
    """Whatever a decoder raises is about this one file."""
    try:
        yield
    except (DataError, DecoderError):
        raise
    except Exception as error:
        said = getattr(error, "error_string", None) or getattr(error, "strerror", None) or first_line(error)
        lacking = type(error).__name__ in ("PatchWelcomeError", "DecoderNotFoundError", "UnknownCodecError")
        raise DecoderError(said, lacking or getattr(error, "errno", None) == errno.ENOSYS) from error


def with_libsndfile(data: bytes, expect: Expect | None = None, dtype: str = "float32") -> SoundBlocks:
    """Reads in blocks, so that a header's claim is never allocated."""
    with _decoding(), _Forward(_as_file(data)) as file:
        rate, channels = file.samplerate, file.channels
        check_shape(rate, channels)
        if exact := _is_exact(file) and expect:
            exact(file.frames / rate, rate)
        size, left = min(_BLOCK_VALUES // channels, file.frames + 1), file.frames  # it gives no more
        while left and len(block := file.read(size, dtype, always_2d=True)):
            yield rate, block
            size, left = max(size, 4096), left - len(block)


def soundfile_shape(data: bytes) -> tuple[int | None, int, int]:
    """Samples, where a header states them exactly, rate and channels."""
    with _decoding(), _Forward(_Bytes(data)) as file:
        return file.frames if _is_exact(file) else None, file.samplerate, file.channels


def _is_exact(file: soundfile.SoundFile) -> bool:
    return file.frames < 1 << 62 and not file.subtype.startswith("MPEG")


def _as_file(data: bytes) -> _Bytes | int:
    """libsndfile reads twice for each frame of an MP3, and calling back into Python is a tenth of its time.

    It gets a descriptor of its own, as some versions close that of a bad file whatever they are told.
    """
    if not data.startswith(b"\xff") or not hasattr(os, "memfd_create"):
        return _Bytes(data)
    with open(os.memfd_create("mp3"), "wb") as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


def format_of(data: bytes) -> str | None:
    """FFmpeg's name for it, or libsndfile's for those that only it reads."""
    with suppress(DecoderError), _decoding(), _container(data) as container:
        return container.format.name.partition(",")[0]
    with suppress(DecoderError), _decoding(), _Forward(_Bytes(data)) as file:
        return file.format.lower()
    return None


def with_ffmpeg(
    data: bytes, expect: Expect | None = None, doubts: list[Doubt] | None = None, gapless: bool = False
) -> SoundBlocks:
    """Blocks come in the codec's own sample type, integers aligned to the top bit.

    `gapless` is for FLAC, whose frames are numbered: FFmpeg passes over one that it cannot find.
    """
    with _decoding(), _container(data) as container:
        stream = _first_sound(container, [] if doubts is None else doubts)
        stream.codec_context.options = dict(_STRICT)
        stream.codec_context.thread_count = 1
        if expect and container.format.name.startswith(("mov", "matroska", "wv", "ape")):
            stated = (
                stream.duration * stream.time_base if stream.duration else (container.duration or 0) / 1e6
            )
            try:
                expect(float(stated), rate := stream.codec_context.sample_rate)
            except DataError:  # Matroska states when its last track ends, wherever this one begins
                expect(min(float(stated), _packet_seconds(data)), rate)
        due, seconds = None, 0.0
        for frame in container.decode(stream):
            if gapless and due is not None and frame.pts != due:
                raise DecoderError(f"the frame at sample {due} is missing or damaged")
            due = None if frame.pts is None else frame.pts + frame.samples
            block = _samples(frame)
            yield frame.sample_rate, block
            seconds += frame.samples / frame.sample_rate
            if expect and seconds > _SECONDS_BEFORE_COUNTING:  # a stream may state no length
                expect(_packet_seconds(data) - seconds, frame.sample_rate)
                expect = None


def _container(data: bytes) -> Any:
    import av

    options = {"format_whitelist": _FFMPEG_FORMATS}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")


def _first_sound(container: Any, doubts: list[Doubt]) -> Any:
    if not (streams := container.streams.audio):
        raise DecoderError("it holds no sound", unsupported=bool(container.streams.video))
    if streams[0].codec_context is None:
        raise DecoderError(f"it has no decoder for the sound in this {container.format.long_name}", True)
    if len(streams) > 1:
        doubts.append(
            ("unread_audio", f"it holds {len(streams)} tracks of sound, and only the first is read")
        )
    return streams[0]


def _packet_seconds(data: bytes) -> float:
    with _container(data) as container:
        stream = container.streams.audio[0]
        return float(sum(packet.duration or 0 for packet in container.demux(stream)) * stream.time_base)


def with_dr_flac(data: bytes, bits: int) -> SoundBlocks:
    """Decode a FLAC into one block of the stated length at most, in under two thirds of the others' time.

    It passes over a damaged frame without a word, so the caller must check the result.
    """
    with _decoding():
        sound = miniaudio.flac_read_s16(data) if bits <= 16 else miniaudio.flac_read_s32(data)
        block = np.frombuffer(sound.samples, f"i{sound.sample_width}").reshape(-1, sound.nchannels)
    yield sound.sample_rate, block


def check_flac_frames(streaminfo: bytes, frames: memoryview) -> None:
    """Raise DecoderError unless these bytes are whole frames of a FLAC with that header."""
    import av

    with _decoding():
        context: Any = av.CodecContext.create(_flac_decoder())
        context.extradata, context.thread_count, context.options = streaminfo, 1, dict(_STRICT)
        decoded = context.decode(av.Packet(frames))
    if not decoded:
        raise DecoderError("it holds no frames")


@cache
def _flac_decoder() -> Any:
    """FFmpeg goes through all its codecs to find one by name."""
    import av

    return av.Codec("flac", "r")


def _samples(frame: Any) -> np.ndarray:
    """`to_ndarray` knows no 64-bit integers."""
    channels = len(frame.layout.channels)
    check_shape(frame.sample_rate, channels)
    if frame.format.is_planar and channels >= 8:  # PyAV reads past FFmpeg's eight plane pointers
        import av

        (frame,) = av.AudioResampler(frame.format.packed).resample(frame)
    kind, planes = _TYPES[frame.format.name.removesuffix("p")], frame.planes
    rows = np.stack([np.frombuffer(each, kind, frame.samples * channels // len(planes)) for each in planes])
    block = rows.T if len(planes) > 1 else rows.reshape(-1, channels)
    return (block.astype(np.int16) - 128) << 8 if kind == "u1" else block
