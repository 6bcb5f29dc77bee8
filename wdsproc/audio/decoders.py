"""The three decoders: libsndfile, FFmpeg (through PyAV) and dr_flac (through miniaudio).

Each `decode_with_...` function takes a file's bytes and yields pairs of a rate and a `[samples, channels]`
block. It raises DecoderError if it gives up, and DataError if the sound is past a limit.
"""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import miniaudio
import numpy as np
import soundfile

from wdsproc.audio.containers.parts import AudioWarning
from wdsproc.audio.mixing import check_shape
from wdsproc.core.errors import DataError, first_line

SoundBlocks = Iterator[tuple[int, np.ndarray]]
"""Pairs of a rate and a `[samples, channels]` block."""
LengthCheck = Callable[[float, int], None]
"""A function that a decoder calls with the seconds still to come and their rate, once it knows them.

It raises DataError to refuse the recording before the rest is decoded.
"""

_MAX_BLOCK_VALUES = 1 << 20
_MIN_LATER_BLOCK_SAMPLES = 4096
# libsndfile gives a length of at least this many samples for a file that states none.
_UNKNOWN_LENGTH = 1 << 62

_STRICT_OPTIONS = {"err_detect": "crccheck+explode"}
# FFmpeg knows more formats than these, but its playlists would open other files and addresses.
_FFMPEG_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dts,eac3,flac,flv,iff,loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,"
    "nistsphere,nut,ogg,oma,qcp,rm,shn,tak,truehd,tta,w64,wav,wv,xwma"
)
_FORMATS_THAT_STATE_LENGTH = ("mov", "matroska", "wv", "ape")
# A stream may state no length. Once this much of it is decoded, its packets are counted to find the length.
_SECONDS_BEFORE_COUNTING = 600
# PyAV raises these for a codec or a feature that FFmpeg lacks. They go by name, as PyAV is imported late.
_UNSUPPORTED_ERRORS = ("PatchWelcomeError", "DecoderNotFoundError", "UnknownCodecError")
_DTYPE_BY_SAMPLE_FORMAT = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_PLANE_POINTERS = 8


class SoundShape(NamedTuple):
    """The size of a recording's sound. `samples` counts those of one channel."""

    samples: int
    rate: int
    channels: int


class DecoderError(Exception):
    """One decoder gave up on a file, which another decoder may still read.

    If `unsupported` is set, the decoder found no fault in the file, and only lacks support for it.
    """

    def __init__(self, message: str, unsupported: bool = False) -> None:
        super().__init__(message)
        self.unsupported = unsupported


@contextmanager
def _as_decoder_error() -> Iterator[None]:
    """Turn whatever a library raises into a DecoderError, because it concerns only this one file."""
    try:
        yield
    except (DataError, DecoderError):
        raise
    except Exception as error:
        # libsndfile's own words are in `error_string`, and FFmpeg's are in `strerror`.
        message = (
            getattr(error, "error_string", None) or getattr(error, "strerror", None) or first_line(error)
        )
        is_unimplemented = getattr(error, "errno", None) == errno.ENOSYS
        unsupported = type(error).__name__ in _UNSUPPORTED_ERRORS or is_unimplemented
        raise DecoderError(message, unsupported=unsupported) from error


def probe_format(data: bytes) -> str | None:
    """Return FFmpeg's name for the file's format, else libsndfile's, or None if neither opens the file."""
    with suppress(DecoderError), _as_decoder_error(), _open_with_ffmpeg(data) as container:
        return container.format.name.partition(",")[0]
    with suppress(DecoderError), _as_decoder_error(), _ForwardSoundFile(_TolerantBytesIO(data)) as file:
        return file.format.lower()
    return None


# libsndfile


class _TolerantBytesIO(io.BytesIO):
    """A file in memory that answers an impossible seek with -1.

    A bad header can ask for any offset. libsndfile seeks through a C callback, where an exception would only
    be printed.
    """

    def seek(self, offset: int, whence: int = 0, /) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


class _ForwardSoundFile(soundfile.SoundFile):
    """A sound file that claims to be unable to seek.

    soundfile would otherwise seek after each read, which is slow, and is not exact in lossy formats.
    """

    def seekable(self) -> bool:
        return False


def decode_with_libsndfile(
    data: bytes, check_length: LengthCheck | None = None, dtype: str = "float32"
) -> SoundBlocks:
    """Yield the sound in blocks of a bounded size, so that a header's false claim is never allocated."""
    with _as_decoder_error(), _ForwardSoundFile(_open_for_libsndfile(data)) as file:
        rate = file.samplerate
        check_shape(rate, file.channels)
        if _has_exact_length(file) and check_length:
            check_length(file.frames / rate, rate)
        samples_left = file.frames  # libsndfile never gives more than this.
        block_samples = min(_MAX_BLOCK_VALUES // file.channels, file.frames + 1)
        while samples_left:
            block = file.read(block_samples, dtype, always_2d=True)
            if not len(block):
                break
            yield rate, block
            samples_left -= len(block)
            block_samples = max(block_samples, _MIN_LATER_BLOCK_SAMPLES)


def read_shape_with_libsndfile(data: bytes) -> SoundShape | None:
    """Return the shape that the file's header states, or None if it states no exact length."""
    with _as_decoder_error(), _ForwardSoundFile(_TolerantBytesIO(data)) as file:
        if not _has_exact_length(file):
            return None
        return SoundShape(samples=file.frames, rate=file.samplerate, channels=file.channels)


def _has_exact_length(file: soundfile.SoundFile) -> bool:
    return file.frames < _UNKNOWN_LENGTH and not file.subtype.startswith("MPEG")


def _open_for_libsndfile(data: bytes) -> _TolerantBytesIO | int:
    """Return the bytes as a file object, or for an MP3 as the descriptor of a file in memory.

    libsndfile reads twice for each frame of an MP3, and calling back into Python takes a tenth of its time.
    It gets a descriptor of its own, as some versions close that of a bad file whatever they are told.
    """
    begins_with_mpeg_sync = data.startswith(b"\xff")
    if not begins_with_mpeg_sync or not hasattr(os, "memfd_create"):
        return _TolerantBytesIO(data)
    with open(os.memfd_create("mp3"), "wb") as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


# FFmpeg


def decode_with_ffmpeg(
    data: bytes,
    check_length: LengthCheck | None = None,
    warnings: list[AudioWarning] | None = None,
    refuse_gaps: bool = False,
) -> SoundBlocks:
    """Yield the first audio track, in the codec's own sample type, with integers aligned to the top bit.

    A warning about further tracks is appended to `warnings`. `refuse_gaps` is for FLAC, whose frames are
    numbered: FFmpeg passes over a frame that it cannot find.
    """
    with _as_decoder_error(), _open_with_ffmpeg(data) as container:
        track = _first_audio_track(container)
        track_count = len(container.streams.audio)
        if track_count > 1 and warnings is not None:
            detail = f"it holds {track_count} tracks of sound, and only the first is read"
            warnings.append(AudioWarning("unread_audio", detail))
        track.codec_context.options = dict(_STRICT_OPTIONS)
        track.codec_context.thread_count = 1
        if check_length and container.format.name.startswith(_FORMATS_THAT_STATE_LENGTH):
            _check_stated_length(data, container, track, check_length)

        due_sample = None
        decoded_seconds = 0.0
        for frame in container.decode(track):
            if refuse_gaps and due_sample is not None and frame.pts != due_sample:
                raise DecoderError(f"the frame at sample {due_sample} is missing or damaged")
            due_sample = None if frame.pts is None else frame.pts + frame.samples
            block = _frame_to_block(frame)
            yield frame.sample_rate, block
            decoded_seconds += frame.samples / frame.sample_rate
            if check_length and decoded_seconds > _SECONDS_BEFORE_COUNTING:
                check_length(_count_packet_seconds(data) - decoded_seconds, frame.sample_rate)
                check_length = None  # The packets need counting only once.


def check_flac_frames(streaminfo: bytes, frames: memoryview) -> None:
    """Raise DecoderError unless these bytes are whole frames of a FLAC with that STREAMINFO block."""
    import av

    with _as_decoder_error():
        context: Any = av.CodecContext.create(_find_flac_codec())
        context.extradata = streaminfo
        context.thread_count = 1
        context.options = dict(_STRICT_OPTIONS)
        decoded_frames = context.decode(av.Packet(frames))
    if not decoded_frames:
        raise DecoderError("it holds no frames")


@cache
def _find_flac_codec() -> Any:
    """Return FFmpeg's FLAC decoder. It is cached, because FFmpeg goes through all its codecs to find it."""
    import av

    return av.Codec("flac", "r")


def _open_with_ffmpeg(data: bytes) -> Any:
    import av

    options = {"format_whitelist": _FFMPEG_FORMATS}
    return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")


def _first_audio_track(container: Any) -> Any:
    """Return the container's first audio track. Raises DecoderError if there is none that can be decoded."""
    tracks = container.streams.audio
    if not tracks:
        raise DecoderError("it holds no sound", unsupported=bool(container.streams.video))
    if tracks[0].codec_context is None:
        message = f"it has no decoder for the sound in this {container.format.long_name}"
        raise DecoderError(message, unsupported=True)
    return tracks[0]


def _check_stated_length(data: bytes, container: Any, track: Any, check_length: LengthCheck) -> None:
    """Give `check_length` the length that the track states, or else the length that its container states."""
    if track.duration:
        stated_seconds = float(track.duration * track.time_base)
    else:
        microseconds = container.duration or 0
        stated_seconds = microseconds / 1e6
    rate = track.codec_context.sample_rate
    try:
        check_length(stated_seconds, rate)
    except DataError:
        # Matroska states when its last track ends, wherever this one begins, so the packets must confirm it.
        check_length(min(stated_seconds, _count_packet_seconds(data)), rate)


def _count_packet_seconds(data: bytes) -> float:
    """Return the length of the first audio track by adding up its packets, without decoding them."""
    with _open_with_ffmpeg(data) as container:
        track = container.streams.audio[0]
        ticks = sum(packet.duration or 0 for packet in container.demux(track))
        return float(ticks * track.time_base)


def _frame_to_block(frame: Any) -> np.ndarray:
    """Return a decoded frame as `[samples, channels]`. PyAV's own `to_ndarray` knows no 64-bit integers."""
    channels = len(frame.layout.channels)
    check_shape(frame.sample_rate, channels)
    # A planar frame has a buffer for each channel, and a packed one has all channels interleaved in one.
    if frame.format.is_planar and channels >= _PLANE_POINTERS:  # PyAV would read past FFmpeg's pointers.
        import av

        (frame,) = av.AudioResampler(frame.format.packed).resample(frame)
    dtype = _DTYPE_BY_SAMPLE_FORMAT[frame.format.name.removesuffix("p")]
    planes = frame.planes
    plane_values = frame.samples * channels // len(planes)
    stacked = np.stack([np.frombuffer(plane, dtype, plane_values) for plane in planes])
    block = stacked.T if len(planes) > 1 else stacked.reshape(-1, channels)
    if dtype == "u1":  # Unsigned bytes have silence at 128.
        return (block.astype(np.int16) - 128) << 8
    return block


# dr_flac


def decode_with_dr_flac(data: bytes, bits: int) -> SoundBlocks:
    """Yield a FLAC as one block, of the stated length at most, in under two thirds of the others' time.

    dr_flac passes over a damaged frame without a word, so the caller must check the result.
    """
    read_flac = miniaudio.flac_read_s16 if bits <= 16 else miniaudio.flac_read_s32
    with _as_decoder_error():
        sound = read_flac(data)
        block = np.frombuffer(sound.samples, f"i{sound.sample_width}").reshape(-1, sound.nchannels)
    yield sound.sample_rate, block
