"""Reading MP3, MP2 and AAC in ADTS. Such a file has no header of its own, and no mark at its end.

It is one or more runs of frames, with tags or damage between the runs. `mpeg_frames.py` parses the frames.

    run of frames | tag | run of frames | tag | next file, which has a Xing header or another codec
"""

import re
from dataclasses import dataclass, field

from wdsproc.audio.containers.mpeg_frames import (
    MPEG_HEADER_BYTES,
    continues_earlier_frames,
    is_adts,
    read_xing_header,
    walk_frames,
)
from wdsproc.audio.containers.parts import AudioPart, AudioWarning, unread_bytes_warning
from wdsproc.audio.containers.tags import find_trailing_tags, is_filler, skip_tags
from wdsproc.core.errors import DataError

_SYNC_CODE = re.compile(rb"\xff(?=[\xe2-\xfd])")
# FLAC frames can come without their file's header, and their sync code ends in one of these, as ADTS's can.
_FLAC_SYNC_ENDINGS = b"\xf8\xf9"
# No other bytes give this many valid frames in a row by chance.
_CONVINCING_FRAMES = 5
# A decoder drops the Xing header's own frame, and the delay and the padding that the header states.
_MAX_TRIMMED_FRAMES = 5


@dataclass
class _Runs:
    """The runs of frames that belong to one file.

    Attributes:
        spans: The offsets at which each run begins and ends.
        frames: The frames in all runs, with the one that holds a Xing header.
        end: The offset at which the file ends. It lies past the data if the last frame is cut.
        next_file_follows: There are more frames after `end`, but they are another file's.
    """

    spans: list[tuple[int, int]]
    frames: int
    seconds: float
    end: int
    warnings: list[AudioWarning] = field(default_factory=list)
    next_file_follows: bool = False


def find_frames(data: bytes, start: int, end: int) -> int | None:
    """Return the offset of the first run of frames that begins in `data[start:end]`, or None.

    Other bytes can look like a few frames. So a short run counts only if it begins exactly at `start`, or
    if it ends exactly where the data does.
    """
    for sync in _SYNC_CODE.finditer(data, start, end):
        position = sync.start()
        run = walk_frames(data, position, max_frames=_CONVINCING_FRAMES)
        if run.frames == _CONVINCING_FRAMES:
            return position
        if run.frames > 1 and (position == start or run.end == len(data)):
            return position
        if run.frames == 1 and position == start and data[position + 1] not in _FLAC_SYNC_ENDINGS:
            return position
    return None


def read_mpeg(data: bytes, start: int, is_wrapped: bool = False) -> AudioPart:
    """Return the frames of the file at `start`, without the bytes that lie between its runs.

    Pass `is_wrapped` for the content of a WAV. The WAV vouches for the end, even if that is inside a frame.
    """
    xing = read_xing_header(data, start)
    runs = _collect_runs(data, start, xing.frames)
    if is_wrapped and runs.end > len(data):
        _drop_cut_frame(data, runs)
    elif not runs.next_file_follows and runs.end != len(data):
        # The declared count leaves out the frame that holds it.
        is_complete = runs.frames == xing.frames + 1
        is_cut_in_header = not is_complete and not is_wrapped and _is_cut_header(data, runs.end)
        if is_cut_in_header or runs.end > find_trailing_tags(data, start, len(data)):
            raise DataError("truncated_audio", "it ends inside a frame")

    frame_bytes = b"".join(data[run_start:run_end] for run_start, run_end in runs.spans)
    # Some encoders do count the Xing header's own frame. With one frame too few, the declared size decides.
    if runs.frames < xing.frames or (runs.frames == xing.frames and len(frame_bytes) < xing.size):
        detail = f"the MP3 declares {xing.frames} frames but holds {runs.frames - 1}"
        raise DataError("truncated_audio", detail)

    declares_all_frames = xing.frames > 0 and xing.frames >= runs.frames - 1
    trimmed_frames = _MAX_TRIMMED_FRAMES if xing.frames else 0
    audible_share = max(runs.frames - trimmed_frames, 0) / runs.frames
    return AudioPart(
        data=frame_bytes,
        end=runs.end,
        marks_own_end=declares_all_frames,
        warnings=tuple(runs.warnings),
        needs_ffmpeg=not declares_all_frames,  # libsndfile would guess the length, and stop there.
        seconds=runs.seconds * audible_share,
    )


def _collect_runs(data: bytes, start: int, declared_frames: int) -> _Runs:
    """Follow the runs of frames from `start` on, up to the next file. Raises DataError if frames are lost.

    `declared_frames` is the count in the file's Xing header, or 0 if it has none.
    """
    max_frames = declared_frames + 1 if declared_frames else 0  # The Xing header has a frame too.
    run = walk_frames(data, start, max_frames)
    runs = _Runs(spans=[(start, run.end)], frames=run.frames, seconds=run.seconds, end=run.end)
    while runs.end < len(data):
        run_start = find_frames(data, skip_tags(data, runs.end), len(data))
        if run_start is None:
            break
        follows_gap = run_start > runs.end
        is_other_codec = is_adts(data[run_start : run_start + 2]) != is_adts(data[start : start + 2])
        is_complete = 0 < declared_frames <= runs.frames
        if is_other_codec or read_xing_header(data, run_start).frames or (follows_gap and is_complete):
            runs.next_file_follows = True
            break
        if follows_gap and not declared_frames:
            runs.warnings += _judge_gap(data, runs.end, run_start)

        run = walk_frames(data, run_start)
        runs.spans.append((run_start, run.end))
        runs.frames += run.frames
        runs.seconds += run.seconds
        runs.end = run.end
        # More frames than were declared show that those after the gap are another file's.
        if follows_gap and declared_frames and runs.frames > max_frames:
            detail = f"the MP3 is cut before byte {run_start}, and other frames follow"
            raise DataError("truncated_audio", detail)
    return runs


def _judge_gap(data: bytes, start: int, end: int) -> list[AudioWarning]:
    """Return the warnings about the bytes between two runs, in a file that declares no count of frames.

    Tags and text are harmless, but a gap of zeros alone may be a hole. Raises DataError unless the frame
    after such a gap surely begins a new stream.
    """
    if is_filler(data, start, end) and any(data[start:end]):
        return []
    begins_new_stream = continues_earlier_frames(data, end) is False
    if not begins_new_stream:
        raise DataError("undecodable_audio", f"its frames are damaged from byte {start} to {end}")
    return [unread_bytes_warning(start, end, "lie between frames")]


def _drop_cut_frame(data: bytes, runs: _Runs) -> None:
    """Take the last frame, which runs past the end of the data, out of the last span."""
    run_start, _ = runs.spans[-1]
    whole_frames = walk_frames(data, run_start).frames - 1
    runs.spans[-1] = (run_start, walk_frames(data, run_start, max_frames=whole_frames).end)
    runs.end = len(data)


def _is_cut_header(data: bytes, position: int) -> bool:
    """Tell whether all that is left from `position` on is the beginning of a frame's header."""
    return len(data) - position < MPEG_HEADER_BYTES and data.startswith(b"\xff", position)
