"""Judging a place in a tar where a header should lie but does not.

The scanner measures such a place as a `Gap`. The functions here tell a proper end from each kind of damage.
"""

from dataclasses import dataclass

from wdsproc.core.problems import Problem
from wdsproc.tar.headers import BLOCK, MAGIC, MAGIC_AT, RECORD

_END_MARKER_BYTES = 2 * BLOCK
_MAX_BLOCKS_PER_RECORD = 8192
_SUSPICIOUS_ZEROS = 16  # Content that ends in this many zeros may have been overwritten with them.
_SHOWN_BYTES = 80


@dataclass(frozen=True)
class Gap:
    """A place where a header should lie but does not. It is either damage or the proper end of the tar.

    Attributes:
        offset: Where the header should lie.
        block: The bytes that lie there. They are less than a block, or none, if the tar ends.
        mid_entry: Whether an extended header came just before, so that the tar may not end here.
        zero_count: How many zero bytes lie there, or 0 if `block` has any other byte.
        reaches_end: Whether nothing but zeros, if anything, lies between `offset` and the end.
        next_header: The offset of the next valid header, or None. If bytes were lost, it can be below
            `offset`.
    """

    offset: int
    block: bytes
    mid_entry: bool
    zero_count: int
    reaches_end: bool
    next_header: int | None


def may_reach_into_member(gap: Gap, member_size: int, last_block: bytes) -> bool:
    """Tell whether the damage may have begun inside the member that lies just before the gap.

    `last_block` is the last block of the member's content, with its padding.
    """
    content_bytes = 0  # This many bytes of the last block are content.
    if member_size:
        content_bytes = (member_size - 1) % BLOCK + 1
    if gap.zero_count:
        return _zeros_may_reach_into(last_block[:content_bytes], gap)
    if last_block[content_bytes:].strip(b"\0"):
        return True  # Padding is all zeros, so something has run over the member's end.
    if len(gap.block) < BLOCK:
        return False  # The tar was cut inside the next header.
    # A member without padding has nothing to vouch for its end but the remains of the next header.
    return content_bytes == BLOCK and not gap.block.startswith(MAGIC, MAGIC_AT)


def _zeros_may_reach_into(content_end: bytes, gap: Gap) -> bool:
    """Tell whether the gap's zeros may have begun inside the content that ends with these bytes."""
    if not content_end:
        return False
    has_lost_bytes = gap.reaches_end and gap.zero_count > BLOCK and gap.zero_count % BLOCK != 0
    if has_lost_bytes and content_end[-1] == 0:
        return True  # The end marker may have moved up into the content.
    ends_in_zeros = not content_end[-_SUSPICIOUS_ZEROS:].strip(b"\0")
    fills_whole_records = (gap.offset + gap.zero_count) % RECORD == 0
    is_overlong = gap.zero_count >= RECORD + _END_MARKER_BYTES and fills_whole_records
    return ends_in_zeros and (is_overlong or not gap.reaches_end)


def describe_non_tar(gap: Gap) -> Problem:
    """Return the problem of a file that has no valid header at all."""
    if not gap.block:
        return Problem("empty_file", "the file has no bytes", offset=0)
    if gap.reaches_end:
        return Problem("zeros_only", f"the file holds {gap.zero_count} zero bytes and nothing else", offset=0)
    if gap.block.startswith(MAGIC, MAGIC_AT):
        code = "truncated" if len(gap.block) < BLOCK else "bad_header"
        return Problem(code, "the only header is not whole", offset=0)
    detail = f"the file holds no tar header; it begins {gap.block[:_SHOWN_BYTES]!r}"
    return Problem("not_a_tar", detail, offset=0)


def describe_gap(gap: Gap, after_doubtful_member: bool) -> Problem | None:
    """Return the problem that a gap between entries stands for, or None if it is the tar's proper end."""
    after_zeros = gap.offset + gap.zero_count
    if gap.next_header is None:
        if gap.reaches_end and not gap.mid_entry:
            return _describe_end(gap, after_doubtful_member)
        if len(gap.block) < BLOCK:
            return Problem("truncated", "the tar ends inside a header", offset=gap.offset)
        sequel = "no header follows"
        could_be_end_marker = True
    else:
        sequel = f"the next good header is at byte {gap.next_header}"
        # A second tar that was appended begins right after the zeros, at the start of a record.
        could_be_end_marker = gap.next_header == after_zeros and gap.next_header % RECORD == 0

    if gap.zero_count >= _END_MARKER_BYTES and could_be_end_marker:
        return Problem("data_after_end", f"data follows the end marker; {sequel}", offset=after_zeros)
    if gap.zero_count:
        detail = f"{gap.zero_count} zero bytes lie where a header should; {sequel}"
        return Problem("hole", detail, offset=gap.offset)
    return Problem("bad_header", f"no valid header is where one should be; {sequel}", offset=gap.offset)


def _describe_end(gap: Gap, after_doubtful_member: bool) -> Problem | None:
    """Judge the zeros with which a tar ends.

    A writer adds the end marker, and fills the last record with zeros. Many more zeros than that are either
    a larger record, or a file that was made at its full size and never filled in.
    """
    if gap.zero_count < _END_MARKER_BYTES:
        detail = "the tar stops without its end marker; it may be cut"
        return Problem("no_end_marker", detail, offset=gap.offset)
    tar_size = gap.offset + gap.zero_count
    if after_doubtful_member and gap.zero_count % BLOCK:
        return Problem("truncated", "the tar's length is not a whole number of blocks", offset=tar_size)
    filler_size = gap.zero_count - _END_MARKER_BYTES
    if filler_size < RECORD:
        return None
    detail = f"the tar ends in {gap.zero_count} zero bytes"
    if after_doubtful_member or not _fits_larger_record(tar_size, filler_size):
        return Problem("hole", f"{detail}, as an unfinished download does", offset=gap.offset)
    if tar_size % RECORD == 0:
        return Problem("long_padding", detail, offset=gap.offset)
    return None


def _fits_larger_record(tar_size: int, filler_size: int) -> bool:
    """Tell whether some blocking factor, which is the number of blocks in a record, explains the filler."""
    for factor in range(filler_size // BLOCK + 1, _MAX_BLOCKS_PER_RECORD + 1):
        if tar_size % (factor * BLOCK):
            continue
        # A plain tar with its end zeroed is whole default records too. For such a size, only a factor
        # that people choose counts.
        is_usual_factor = factor <= 256 or factor % 100 == 0 or factor % 64 == 0
        if is_usual_factor or tar_size % RECORD:
            return True
    return False
