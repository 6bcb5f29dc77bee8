"""The tar scanner. Unlike `tarfile`, it reports every fault and then finds the next good header.

`_Scanner.run` walks from header to header. It holds each member back until the next header is found where it
should be, since only that shows that the member ended where it should. Where no valid header lies,
`_Scanner._recover` searches for the next one, and `damage.py` judges what has happened.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from enum import Enum

from wdsproc.core import limits
from wdsproc.core.problems import Problem
from wdsproc.tar.cursors import CHUNK, Cursor
from wdsproc.tar.damage import Gap, describe_gap, describe_non_tar, may_reach_into_member
from wdsproc.tar.headers import (
    BLOCK,
    EXTENSION_KINDS,
    FILE_KINDS,
    FOLDER,
    GLOBAL_PAX,
    HARD_LINK,
    KINDS_WITHOUT_CONTENT,
    MAGIC,
    MAGIC_AT,
    NAME_BYTES,
    SPARSE_FILE,
    SYMBOLIC_LINK,
    Header,
    apply_extension,
    decode_name,
    parse_extension,
    parse_header,
)

_SIZE_RANGE = limits.MEMBER_BYTES + 1  # Every size of a member that is read lies below this.
_NOWHERE = -1
_SEARCH_BYTES = 1 << 16
_KIND_DESCRIPTIONS = {SYMBOLIC_LINK: "a symbolic link", SPARSE_FILE: "a sparse file"}


class MemberState(Enum):
    """How far a member's content can be trusted. The values are used in messages."""

    WHOLE = "whole"
    DOUBTFUL = "its end may be part of the damage that follows it"
    BROKEN = "part of it is missing"
    OVERSIZED = f"it is larger than {limits.MEMBER_BYTES >> 30} GiB"


@dataclass(slots=True)
class Member:
    """A file in a tar.

    Attributes:
        offset: Where the member's first header lies in the uncompressed tar.
        size: The size of the content, as the header states it.
        data: The content. It is empty if the scan skips content.
    """

    name: str
    offset: int
    size: int
    data: bytes
    state: MemberState = MemberState.WHOLE


def scan(cursor: Cursor, content: bool = True) -> Iterator[Member | Problem]:
    """Yield the tar's members and problems in order. Without `content`, skip it if the cursor can seek."""
    reads_content = content or not cursor.seekable
    yield from _Scanner(cursor, reads_content).run()
    yield from cursor.problems


class _Scanner:
    """The state of one pass over a tar."""

    def __init__(self, cursor: Cursor, reads_content: bool) -> None:
        self.cursor = cursor
        self.reads_content = reads_content
        self.has_seen_header = False
        self.entry_count = 0
        # A download that has restarted is known by the first entry coming again.
        self.first_block = b""
        self.first_name = b""
        # Hard links need the offset and size of each member's content. A shard can have millions of members,
        # so the two are packed into one number, which is kept by the hash of the member's name.
        self.link_targets: dict[int, int] = {}

        # A member waits here until the header after it shows that it ended where it should.
        self.pending_member: Member | None = None
        self.pending_name_hash = 0
        # This is the offset of the pending member's content. It is `_NOWHERE` if the cursor has not just
        # passed over that content, as for a hard link.
        self.content_offset = 0
        self.padding = b""  # These are the bytes between that content and the next block.
        self.extension_blocks = b""  # This is the content of the latest extended header, with its padding.
        # Damage waits here until the entry after it shows whether the tar began again.
        self.pending_problem: Problem | None = None

    def run(self) -> Iterator[Member | Problem]:
        """Yield the members and problems, reading one header and its content in each turn of the loop."""
        cursor = self.cursor
        # An entry may begin with extended headers. These are their records, and the offset of the first.
        extension_records: dict[bytes, bytes] = {}
        entry_offset: int | None = None
        while True:
            header_offset = cursor.position
            block = cursor.read(BLOCK)
            header = parse_header(block)
            if header is None:
                goes_on = yield from self._recover(header_offset, block, mid_entry=entry_offset is not None)
                if not goes_on:
                    return
                extension_records = {}
                entry_offset = None
                continue

            self.has_seen_header = True
            if self.pending_member:
                yield self.pending_member
                self.pending_member = None
            if entry_offset is None:
                entry_offset = header_offset

            if header.kind in EXTENSION_KINDS:
                records = self._read_extension(header)
                if records is None:
                    detail = "an extended header is cut or malformed"
                    yield Problem("bad_header", detail, offset=header_offset)
                elif header.kind != GLOBAL_PAX:
                    extension_records |= records
                    continue
            else:
                # Right after damage, a name that looks shortened stood in an extended header that is lost.
                name_is_lost = (
                    self.pending_problem is not None
                    and entry_offset == header_offset
                    and _looks_shortened(header.name)
                )
                if extension_records:
                    header = apply_extension(header, extension_records)
                problem = self._take_problem_before(header, block, entry_offset)
                if problem:
                    yield problem
                problem = self._read_entry(header, entry_offset)
                if problem:
                    yield problem
                if name_is_lost and self.pending_member:
                    self.pending_member.state = MemberState.BROKEN
            extension_records = {}
            entry_offset = None

    def _take_problem_before(self, header: Header, block: bytes, entry_offset: int) -> Problem | None:
        """Count an entry, and return the damage before it: a restart if it is the first entry over again."""
        problem = self.pending_problem
        self.pending_problem = None
        if self.entry_count == 0:
            self.first_block = block
            self.first_name = header.name
        elif block == self.first_block and header.name == self.first_name:
            # Two cases are no restart: the first member twice in a row, and the whole tar twice.
            is_plain_repeat = problem is None and self.entry_count == 1
            is_second_tar = problem is not None and problem.code == "data_after_end"
            if not is_plain_repeat and not is_second_tar:
                detail = "the tar's first member comes again, as when a download restarts"
                problem = Problem("restarted_download", detail, offset=entry_offset)
        self.entry_count += 1
        return problem

    def _read_extension(self, header: Header) -> dict[bytes, bytes] | None:
        """Read the records of an extended header. Return None if they are too large, cut or malformed."""
        if header.size > CHUNK:
            return None
        padding_size = -header.size % BLOCK
        self.extension_blocks = self.cursor.read(header.size + padding_size)
        data = self.extension_blocks[: header.size]
        if len(data) != header.size:
            return None
        return parse_extension(header.kind, data)

    def _read_entry(self, header: Header, entry_offset: int) -> Problem | None:
        """Pass over an entry's content. A file or a hard link becomes the pending member."""
        cursor = self.cursor
        name = decode_name(header.name)
        if header.kind not in FILE_KINDS or name.endswith("/"):
            return self._read_other_entry(header, name, entry_offset)

        size = header.size
        padding_size = -size % BLOCK
        self.content_offset = cursor.position
        if self.reads_content and size <= limits.MEMBER_BYTES:
            data = cursor.read(size)
            self.padding = cursor.read(padding_size)
            cursor.remember(self.content_offset, data)
        else:
            data = b""
            cursor.skip(size + padding_size)
        member = Member(name, entry_offset, size, data)
        self.pending_member = member
        self.pending_name_hash = hash(header.name)

        if size > limits.MEMBER_BYTES:
            member.state = MemberState.OVERSIZED
        elif data and not name.endswith(".tar") and self._has_header_inside(data):
            # Blocks were lost, or the download restarted. The next header cannot be relied on to show that,
            # because by chance some header may lie just where this member should end.
            cursor.step_back(self.content_offset, data + self.padding)
            member.state = MemberState.BROKEN
            self.content_offset = _NOWHERE
            next_header = self._find_next_header()
            self.pending_problem = Problem("bad_header", f"a header lies inside {name}", offset=next_header)
        else:
            self.link_targets[self.pending_name_hash] = self.content_offset * _SIZE_RANGE + size
        return None

    def _read_other_entry(self, header: Header, name: str, entry_offset: int) -> Problem | None:
        """Pass over an entry that is no regular file. Only a folder is no problem."""
        if header.kind not in KINDS_WITHOUT_CONTENT:
            padding_size = -header.size % BLOCK
            self.cursor.skip(header.size + padding_size)
        if header.kind == FOLDER or name.endswith("/"):
            return None
        if header.kind == HARD_LINK:
            return self._follow_hard_link(header, name, entry_offset)
        description = _KIND_DESCRIPTIONS.get(header.kind, "not a regular file")
        return Problem("skipped_member", f"{name} is {description}, so it holds no data", offset=entry_offset)

    def _has_header_inside(self, data: bytes) -> bool:
        """Tell whether content holds the tar's first header anywhere, or any header at a block's start."""
        if self.first_block in data:
            return True
        # Take from each block the one byte at which a header's magic would begin, and search only those.
        # For the last block, that byte may lie in the padding.
        marks = data[MAGIC_AT::BLOCK] + self.padding[MAGIC_AT - BLOCK :][:1]
        index = marks.find(MAGIC[:1])
        while index >= 0:
            block = (data[index * BLOCK : (index + 1) * BLOCK] + self.padding)[:BLOCK]
            if block.startswith(MAGIC, MAGIC_AT) and parse_header(block):
                member_is_a_tar = index == 0 and len(data) % BLOCK == 0  # Some checkpoints are tars.
                return not member_is_a_tar
            index = marks.find(MAGIC[:1], index + 1)
        return False

    def _follow_hard_link(self, header: Header, name: str, entry_offset: int) -> Problem:
        """Make the link the pending member, with its target's content, and return the problem to report."""
        target = decode_name(header.link)
        packed_place = self.link_targets.get(hash(header.link))
        data: bytes | None = None
        size = 0
        if packed_place is not None:
            target_offset, size = divmod(packed_place, _SIZE_RANGE)
            data = b""
            if self.reads_content:
                data = self.cursor.recall(target_offset, size)
        self.content_offset = _NOWHERE
        if data is None:
            self.pending_member = Member(name, entry_offset, size=0, data=b"", state=MemberState.BROKEN)
            detail = f"{name} links to {target}, which is out of reach"
            return Problem("skipped_member", detail, offset=entry_offset)
        self.pending_member = Member(name, entry_offset, size=size, data=data)
        detail = f"{name} is a hard link to {target}; webdataset skips links"
        return Problem("link", detail, offset=entry_offset)

    def _recover(self, offset: int, block: bytes, mid_entry: bool) -> Generator[Member | Problem, None, bool]:
        """Deal with a `block` that is no header, and return whether a later header was found.

        Every tar ends here, as its end marker is no header either. This yields the pending member and the
        problems that are settled. `mid_entry` says that an extended header came just before the block.
        """
        member = self.pending_member
        is_cut = False  # This says that the tar ends inside the member.
        suspect = None  # This is the member, if it has looked whole so far and its content has just passed.
        last_block = b""
        if member and self.content_offset != _NOWHERE:
            is_cut = offset < self.content_offset + member.size
            if member.state is MemberState.WHOLE:
                suspect = member
                last_block = self._get_last_block(member, offset)

        gap = self._measure_gap(offset, block, mid_entry=mid_entry, suspect=suspect, is_cut=is_cut)
        if member and is_cut:
            member.state = MemberState.BROKEN
        elif suspect:
            suspect.state = self._judge_member(suspect, last_block, gap)
        problem = self._describe(gap)

        if suspect and suspect.state is not MemberState.WHOLE:
            self.link_targets.pop(self.pending_name_hash, None)  # No link may pass the damage on.
        if member:
            yield member
            self.pending_member = None
        if self.pending_problem:
            yield self.pending_problem
        self.pending_problem = problem
        if problem and gap.next_header is None:
            yield problem  # No entry follows that could show a restart.
        return gap.next_header is not None

    def _measure_gap(
        self, offset: int, block: bytes, mid_entry: bool, suspect: Member | None, is_cut: bool
    ) -> Gap:
        """Move the cursor to the next valid header, if there is one, and return what was found on the way."""
        zero_count = 0
        reaches_end = False
        if not block.strip(b"\0"):
            zero_count, reaches_end = self._pass_zeros(block)
        else:
            # If bytes were lost, the next header may have slid into the extended header before this block.
            passed = self.extension_blocks if mid_entry else b""
            self.cursor.step_back(offset - len(passed), passed + block)
        # For the same reason, the next header may lie inside the member. But the headers of a member that is
        # itself a tar do not count.
        if suspect and not zero_count and not suspect.name.endswith(".tar"):
            self.cursor.step_back(self.content_offset, suspect.data + self.padding)
        next_header = None
        if not reaches_end or (is_cut and suspect):
            next_header = self._find_next_header()
        return Gap(
            offset=offset,
            block=block,
            mid_entry=mid_entry,
            zero_count=zero_count,
            reaches_end=reaches_end,
            next_header=next_header,
        )

    def _get_last_block(self, member: Member, gap_offset: int) -> bytes:
        """Return the last block of the pending member's content, with its padding."""
        start = max(0, member.size - 1) // BLOCK * BLOCK
        if self.reads_content:
            return member.data[start:] + self.padding
        position = min(self.content_offset + start, gap_offset)
        return self.cursor.recall(position, gap_offset - position) or b""

    def _judge_member(self, member: Member, last_block: bytes, gap: Gap) -> MemberState:
        """Decide whether the damage after the pending member began inside that member."""
        if gap.next_header is not None and gap.next_header < gap.offset:
            if gap.next_header < self.content_offset + member.size:
                return MemberState.BROKEN
            return MemberState.DOUBTFUL  # The next header lies in the member's padding.
        if may_reach_into_member(gap, member.size, last_block):
            return MemberState.DOUBTFUL
        return MemberState.WHOLE

    def _describe(self, gap: Gap) -> Problem | None:
        """Return the problem that the gap stands for, or None if there is nothing to report."""
        if not self.has_seen_header and gap.next_header is None:
            if any(problem.is_damage for problem in self.cursor.problems):
                return None  # A fault of the compression explains why no tar came.
            return describe_non_tar(gap)
        member = self.pending_member
        if member and member.state is MemberState.BROKEN and gap.next_header is None:
            present = gap.offset - self.content_offset
            if present < member.size:
                detail = f"the tar ends {present} bytes into {member.name}, which has {member.size}"
                return Problem("truncated", detail, offset=gap.offset)
        return describe_gap(
            gap, after_doubtful_member=member is not None and member.state is MemberState.DOUBTFUL
        )

    def _pass_zeros(self, block: bytes) -> tuple[int, bool]:
        """Pass over the zeros that begin with `block`. Return their count, and whether the tar ends there.

        Unless the run reaches the end, only its whole blocks are passed and counted.
        """
        count = len(block)
        while chunk := self.cursor.read(CHUNK):
            rest = chunk.lstrip(b"\0")
            if rest:
                passed = (len(chunk) - len(rest)) // BLOCK * BLOCK
                chunk_offset = self.cursor.position - len(chunk)
                self.cursor.step_back(chunk_offset + passed, chunk[passed:])
                return count + passed, False
            count += len(chunk)
        return count, True

    def _find_next_header(self) -> int | None:
        """Move to the next valid header, at any byte, and return its offset. Return None if there is none."""
        searched = b""
        while chunk := self.cursor.read(_SEARCH_BYTES):
            # A header may straddle two chunks, so all but one byte of a block is kept from the last search.
            searched = searched[-(BLOCK - 1) :] + chunk
            magic_at = searched.find(MAGIC, MAGIC_AT)
            while magic_at >= 0:
                start = magic_at - MAGIC_AT
                if parse_header(searched[start : start + BLOCK]):
                    searched_offset = self.cursor.position - len(searched)
                    self.cursor.step_back(searched_offset + start, searched[start:])
                    return self.cursor.position
                magic_at = searched.find(MAGIC, magic_at + 1)
        return None


def _looks_shortened(name: bytes) -> bool:
    """Tell whether a name may only stand in for the real one, which writers cut to fit or spell with `?`."""
    return len(name) == NAME_BYTES or b"?" in name
