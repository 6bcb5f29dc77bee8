"""The tar scanner. Unlike `tarfile`, it reports every fault and then finds the next good header."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from wdsproc.core import limits
from wdsproc.core.problems import Problem
from wdsproc.tar.cursors import CHUNK, Cursor
from wdsproc.tar.headers import (
    BLOCK,
    MAGIC,
    MAGIC_AT,
    RECORD,
    Header,
    decode_name,
    parse_extension,
    parse_header,
)

_FILES = (b"0", b"\0", b"7")
_EXTENSIONS = (b"x", b"X", b"g", b"L", b"K")  # headers that describe the header after them
_WITHOUT_CONTENT = (b"1", b"2", b"3", b"4", b"5", b"6")
_MAX_BLOCKS_PER_RECORD = 8192
_NAME_BYTES = 100
_SIZES = limits.MEMBER_BYTES + 1


class State(Enum):
    WHOLE = "whole"
    DOUBTFUL = "its end may be part of the damage that follows it"
    BROKEN = "part of it is missing"
    OVERSIZED = f"it is larger than {limits.MEMBER_BYTES >> 30} GiB"


@dataclass(slots=True)
class Member:
    """`offset` is that of its first header. `data` is empty if the scan skips content."""

    name: str
    offset: int
    size: int
    data: bytes
    state: State = State.WHOLE


def scan(cursor: Cursor, content: bool = True) -> Iterator[Member | Problem]:
    yield from _Scanner(cursor, content or not cursor.seekable).run()
    yield from cursor.problems


class _Scanner:
    def __init__(self, cursor: Cursor, content: bool) -> None:
        self.cursor, self.content = cursor, content
        self.began = False
        self.entries = 0
        self.first_block = self.first_name = b""  # of the first entry, by which a restart is known
        # Where each member's content is and its size, for hard links. One number, by the hash of its
        # name, as a shard can have millions.
        self.places: dict[int, int] = {}
        # A member waits here until the header after it shows that it ended where it should.
        self.held: Member | None = None
        self.held_at = self.held_hash = 0
        self.padding = self.extension = b""
        # Damage waits here until the entry after it shows whether the tar began again.
        self.gap: Problem | None = None

    def run(self) -> Iterator[Member | Problem]:
        cursor = self.cursor
        extended: dict[bytes, bytes] = {}
        start: int | None = None
        while True:
            at = cursor.position
            block = cursor.read(BLOCK)
            header = parse_header(block)
            if header is None:
                if not (yield from self._recover(at, block, start is not None)):
                    return
                extended, start = {}, None
                continue
            self.began = True
            if self.held:
                yield self.held
                self.held = None
            start = at if start is None else start
            if header.kind in _EXTENSIONS:
                records = self._extension(header)
                if records is None:
                    yield Problem("bad_header", "an extended header is cut or malformed", offset=at)
                elif header.kind != b"g":
                    extended |= records
                    continue
            else:
                # A name that was cut or spelled with "?" stood in an extended header that is lost.
                nameless = (
                    self.gap and start == at and (len(header.name) == _NAME_BYTES or b"?" in header.name)
                )
                if extended:
                    header = _extend(header, extended)
                if problem := self._before_entry(header, block, start):
                    yield problem
                if problem := self._entry(header, start):
                    yield problem
                if nameless and self.held:
                    self.held.state = State.BROKEN
            extended, start = {}, None

    def _before_entry(self, header: Header, block: bytes, start: int) -> Problem | None:
        problem, self.gap = self.gap, None
        if not self.entries:
            self.first_block, self.first_name = block, header.name
        elif (block, header.name) == (self.first_block, self.first_name):
            # The first member twice in a row is a plain repeat, and the whole tar twice is named as it is.
            explained = problem.code == "data_after_end" if problem else self.entries == 1
            detail = "the tar's first member comes again, as when a download restarts"
            problem = problem if explained else Problem("restarted_download", detail, offset=start)
        self.entries += 1
        return problem

    def _extension(self, header: Header) -> dict[bytes, bytes] | None:
        if header.size > CHUNK:
            return None
        self.extension = self.cursor.read(header.size + -header.size % BLOCK)
        data = self.extension[: header.size]
        return parse_extension(header.kind, data) if len(data) == header.size else None

    def _entry(self, header: Header, start: int) -> Problem | None:
        cursor, name, size = self.cursor, decode_name(header.name), header.size
        if header.kind in _FILES and not name.endswith("/"):
            self.held_at, fill = cursor.position, -size % BLOCK
            if self.content and size <= limits.MEMBER_BYTES:
                data = cursor.read(size)
                self.padding = cursor.read(fill)
                cursor.remember(self.held_at, data)
            else:
                data = b""
                cursor.skip(size + fill)
            self.held, self.held_hash = Member(name, start, size, data), hash(header.name)
            if size > limits.MEMBER_BYTES:
                self.held.state = State.OVERSIZED
            elif data and not name.endswith(".tar") and self._holds_header(data):
                # Blocks were lost, or the download restarted. By chance a header may lie where it should end.
                cursor.step_back(self.held_at, data + self.padding)
                self.held.state, self.held_at = State.BROKEN, -1
                self.gap = Problem("bad_header", f"a header lies inside {name}", offset=self._find_header())
            else:
                self.places[self.held_hash] = self.held_at * _SIZES + size
            return None
        if header.kind not in _WITHOUT_CONTENT:
            cursor.skip(size + -size % BLOCK)
        if header.kind == b"5" or name.endswith("/"):
            return None
        if header.kind == b"1":
            return self._hard_link(header, name, start)
        kind = {b"2": "a symbolic link", b"S": "a sparse file"}.get(header.kind, "not a regular file")
        return Problem("skipped_member", f"{name} is {kind}, so it holds no data", offset=start)

    def _holds_header(self, data: bytes) -> bool:
        if self.first_block in data:
            return True
        marks = data[MAGIC_AT::BLOCK] + self.padding[MAGIC_AT - BLOCK :][:1]
        index = marks.find(MAGIC[:1])
        while index >= 0:
            block = (data[index * BLOCK : (index + 1) * BLOCK] + self.padding)[:BLOCK]
            if block.startswith(MAGIC, MAGIC_AT) and parse_header(block):
                return index > 0 or len(data) % BLOCK > 0  # else it is a tar, as some checkpoints are
            index = marks.find(MAGIC[:1], index + 1)
        return False

    def _hard_link(self, header: Header, name: str, start: int) -> Problem:
        target, packed = decode_name(header.link), self.places.get(hash(header.link))
        place = None if packed is None else divmod(packed, _SIZES)
        data = None if place is None else self.cursor.recall(*place) if self.content else b""
        self.held_at = -1
        if place is None or data is None:
            self.held = Member(name, start, 0, b"", State.BROKEN)
            return Problem("skipped_member", f"{name} links to {target}, which is out of reach", offset=start)
        self.held = Member(name, start, place[1], data)
        return Problem("link", f"{name} is a hard link to {target}; webdataset skips links", offset=start)

    def _recover(self, at: int, block: bytes, mid_entry: bool) -> Generator[Member | Problem, None, bool]:
        """No header is at `at`. Says why, and returns whether a later one was found."""
        cursor, member = self.cursor, self.held
        stored = member is not None and self.held_at >= 0 and member.state is State.WHOLE
        tail = self._tail(member, at) if member and stored else b""
        zeros = 0
        if not block.strip(b"\0"):
            zeros, ended = self._pass_zeros(block)
        else:
            ended = False
            behind = self.extension if mid_entry else b""  # which the next header may have slid into
            cursor.step_back(at - len(behind), behind + block)
        cut = member is not None and self.held_at >= 0 and at < self.held_at + member.size
        found = None
        # Bytes may be missing, so the next header may lie inside it. Those of a tar in the tar do not count.
        if member and stored and not zeros and not member.name.endswith(".tar"):
            cursor.step_back(self.held_at, member.data + self.padding)
        if not ended or (cut and stored):
            found = self._find_header()
        if member and cut:
            member.state = State.BROKEN
        elif member and stored:
            member.state = self._judge(member, tail, at, block, found, zeros, ended)
        problem = self._explain(at, block, zeros, ended and not mid_entry, found)
        if member:
            if stored and member.state is not State.WHOLE:  # so that no link passes it on
                self.places.pop(self.held_hash, None)
            yield member
            self.held = None
        if self.gap:
            yield self.gap
        self.gap = problem
        if problem and found is None:
            yield problem
        return found is not None

    def _tail(self, member: Member, at: int) -> bytes:
        """The member's last block and its padding."""
        start = max(0, member.size - 1) // BLOCK * BLOCK
        if self.content:
            return member.data[start:] + self.padding
        position = min(self.held_at + start, at)
        return self.cursor.recall(position, at - position) or b""

    def _judge(
        self, member: Member, tail: bytes, at: int, block: bytes, found: int | None, zeros: int, ended: bool
    ) -> State:
        """Whether the damage after a member began inside it."""
        if found is not None and found < at:
            return State.BROKEN if found < self.held_at + member.size else State.DOUBTFUL
        used = (member.size - 1) % BLOCK + 1 if member.size else 0
        if ended and zeros > BLOCK and zeros % BLOCK and used and not tail[used - 1]:
            return State.DOUBTFUL  # bytes are missing, and the end marker may have moved up into it
        if zeros:
            ends_in_zeros = used and not tail[:used][-16:].strip(b"\0")
            overlong = zeros >= RECORD + 2 * BLOCK and (at + zeros) % RECORD == 0
            return State.DOUBTFUL if ends_in_zeros and (overlong or not ended) else State.WHOLE
        if len(block) < BLOCK and not tail[used:].strip(b"\0"):
            return State.WHOLE
        overrun = tail[used:].strip(b"\0") or (used == BLOCK and block[MAGIC_AT:][:5] != MAGIC)
        return State.DOUBTFUL if overrun else State.WHOLE

    def _explain(self, at: int, block: bytes, zeros: int, ended: bool, found: int | None) -> Problem | None:
        member = self.held
        if not self.began and found is None:
            explained = any(problem.is_damage for problem in self.cursor.problems)
            return None if explained else _not_a_tar(block, zeros, ended)
        if member and member.state is State.BROKEN and found is None and self.held_at + member.size > at:
            detail = f"the tar ends {at - self.held_at} bytes into {member.name}, which has {member.size}"
            return Problem("truncated", detail, offset=at)
        if ended and found is None:
            if zeros < 2 * BLOCK:
                return Problem(
                    "no_end_marker", "the tar stops without its end marker; it may be cut", offset=at
                )
            return self._judge_padding(at, zeros)
        if len(block) < BLOCK and found is None:
            return Problem("truncated", "the tar ends inside a header", offset=at)
        goes_on = "no header follows" if found is None else f"the next good header is at byte {found}"
        if zeros >= 2 * BLOCK and (found is None or (found == at + zeros and found % RECORD == 0)):
            return Problem("data_after_end", f"data follows the end marker; {goes_on}", offset=at + zeros)
        if zeros:
            return Problem("hole", f"{zeros} zero bytes lie where a header should; {goes_on}", offset=at)
        return Problem("bad_header", f"no valid header is where one should be; {goes_on}", offset=at)

    def _judge_padding(self, at: int, zeros: int) -> Problem | None:
        """Tar fills its last record with zeros. Many more than that is a file that was never filled in."""
        filler, total = zeros - 2 * BLOCK, at + zeros
        doubtful = self.held is not None and self.held.state is State.DOUBTFUL
        if doubtful and zeros % BLOCK:
            return Problem("truncated", "the tar's length is not a whole number of blocks", offset=total)
        if filler < RECORD:
            return None
        detail = f"the tar ends in {zeros} zero bytes"
        factors: Iterable[int] = range(filler // BLOCK + 1, _MAX_BLOCKS_PER_RECORD + 1)
        if total % RECORD == 0:
            # A plain tar with its end zeroed has this length too, so only a factor that people choose counts.
            factors = (factor for factor in factors if factor <= 256 or factor % 100 == 0 or factor % 64 == 0)
        if doubtful or not any(total % (factor * BLOCK) == 0 for factor in factors):
            return Problem("hole", f"{detail}, as an unfinished download does", offset=at)
        return Problem("long_padding", detail, offset=at) if total % RECORD == 0 else None

    def _pass_zeros(self, block: bytes) -> tuple[int, bool]:
        """How many zero bytes there are, in whole blocks unless they reach the end, and whether they do."""
        count = len(block)
        while chunk := self.cursor.read(CHUNK):
            if rest := chunk.lstrip(b"\0"):
                passed = (len(chunk) - len(rest)) // BLOCK * BLOCK
                self.cursor.step_back(self.cursor.position - len(chunk) + passed, chunk[passed:])
                return count + passed, False
            count += len(chunk)
        return count, True

    def _find_header(self) -> int | None:
        """Move to the next valid header, at any byte offset."""
        window = b""
        while chunk := self.cursor.read(1 << 16):
            window = window[1 - BLOCK :] + chunk
            hit = window.find(MAGIC, MAGIC_AT)
            while hit >= 0:
                begin = hit - MAGIC_AT
                if parse_header(window[begin : begin + BLOCK]):
                    self.cursor.step_back(self.cursor.position - len(window) + begin, window[begin:])
                    return self.cursor.position
                hit = window.find(MAGIC, hit + 1)
        return None


def _extend(header: Header, records: dict[bytes, bytes]) -> Header:
    sparse = any(key.startswith(b"GNU.sparse.") for key in records)
    return Header(
        records.get(b"GNU.sparse.name", records.get(b"path", header.name)),
        b"S" if sparse else header.kind,
        int(records.get(b"size", header.size)),
        records.get(b"linkpath", header.link),
    )


def _not_a_tar(block: bytes, zeros: int, ended: bool) -> Problem:
    if not block:
        return Problem("empty_file", "the file has no bytes", offset=0)
    if ended:
        return Problem("zeros_only", f"the file holds {zeros} zero bytes and nothing else", offset=0)
    if block[MAGIC_AT:].startswith(MAGIC):
        return Problem(
            "truncated" if len(block) < BLOCK else "bad_header", "the only header is not whole", offset=0
        )
    return Problem("not_a_tar", f"the file holds no tar header; it begins {block[:80]!r}", offset=0)
