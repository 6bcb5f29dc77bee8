"""Describing a tar's samples by their sound and their text, to tell whether another tar holds them too.

A sample is known by its sound, and not by its key. `tokenize` stores a hash of the decoded sound in the
index. Any other sample is known by a hash of the members that hold its sound: its recordings, or else its
arrays. `folder/losses.py` compares two such descriptions.
"""

import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import xxhash

from wdsproc.core.errors import DataError, TransferError
from wdsproc.core.hashing import file_sha256
from wdsproc.corpus.utterances import AUDIO_COLUMNS
from wdsproc.folder.receipts import Receipt, parse_finished_receipt
from wdsproc.folder.records import index_path, parse_record, receipt_path, tar_path
from wdsproc.folder.stored_samples import StoredSample, read_stored_samples
from wdsproc.folder.stored_shards import SILENCE_DB, IndexRow, hash_index
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD
from wdsproc.samples.pieces import PIECES
from wdsproc.samples.selection import Selection
from wdsproc.storage.registry import is_local
from wdsproc.storage.scratch import get_temporary_folder
from wdsproc.storage.stores import Store

# All captions count under this one name, so that moving a caption from `sentence` to a `.txt` loses nothing.
_CAPTION = "text"
# These fields only name a sample or its file, and come and go with the form of a table.
_NAMING_FIELDS = {fields.ORIGINAL_KEY, "recording", "__key__", "key", "id", *AUDIO_COLUMNS}
# Every tar header that wdsproc writes has this mode, the time 0 and no user name.
_OWN_FILE_MODE = 0o444

_NamedValue = tuple[str, Any]
"""A value that a sample has beside its sound, under a name such as `speaker` or `meta.title`."""


@dataclass(frozen=True)
class SampleDescription:
    """One sample of a tar, or one of the pieces that `pack` has listed in a recording's JSON.

    Attributes:
        key: The key of the sample or of the piece.
        member_key: The key in the tar, which for a piece is its recording's.
        lengths: The length and rate of each recording, as in `24122/16000`. It is empty without an index.
        decoded_xxh3: The hash of the decoded sound, if that is known.
        stored_xxh3: The hash of the members that hold the sound, if that is known.
        is_silent: Whether the sound is known to be digital silence.
        span: A piece's start, end and channel in its recording, as text. It is empty for a whole sample.
        texts: The number of values that hold text, by name. It is None if only the tar's index could be
            read, and then no pieces are known either.
        numbers: The names of the values that are numbers.
        members_hash: A hash of all members, apart from the tokens of a decoded sound.
        sounds: The field, rate and hash of each decoded sound, which together decide the sample's tokens.
    """

    key: str
    member_key: str
    lengths: str
    decoded_xxh3: str | None
    stored_xxh3: str | None
    is_silent: bool
    span: str = ""
    texts: Counter[str] | None = None
    numbers: set[str] = field(default_factory=set)
    members_hash: str | None = None
    sounds: frozenset[tuple[str, int, str]] = frozenset()

    def is_same_as(self, other: "SampleDescription") -> bool:
        """Tell whether the two samples are known to have the same key, sound and members."""
        return (
            self.members_hash is not None
            and self.members_hash == other.members_hash
            and self.key == other.key
            and self.sounds == other.sounds
        )


def hash_stored_sound(members: Mapping[str, bytes]) -> str | None:
    """Hash the members that hold a sample's sound, whatever their names. Return None if there are none."""
    hashes = sorted(xxhash.xxh3_64_hexdigest(members[name]) for name in _find_sound_fields(members))
    return "".join(hashes) or None


def describe_row(row: IndexRow) -> SampleDescription:
    """Describe a sample from its line of the index alone."""
    recordings = list(row.source.values())
    hashes = sorted(recording.xxh3 or "" for recording in recordings)
    lengths = sorted(f"{recording.samples}/{recording.rate}" for recording in recordings)
    sounds = [(name, sound.rate, sound.xxh3) for name, sound in row.source.items() if sound.xxh3]
    return SampleDescription(
        key=row.key,
        member_key=row.key,
        lengths=" ".join(lengths),
        decoded_xxh3="".join(hashes) or None,
        stored_xxh3=row.xxh3,
        is_silent=bool(recordings) and all(recording.rms_db == SILENCE_DB for recording in recordings),
        sounds=frozenset(sounds),
    )


def parse_unchecked_index(index: bytes | None) -> list[IndexRow]:
    """Parse an index without checking it against a receipt. A missing or damaged index has no rows."""
    if index is None:
        return []
    try:
        return [parse_record(line, IndexRow) for line in index.splitlines()]
    except ValueError:
        return []


def describe_tar(tar: BinaryIO, rows: Sequence[IndexRow]) -> list[SampleDescription]:
    """Describe each sample of a tar that wdsproc wrote. The `rows` may be missing, or be another tar's."""
    descriptions = []
    for row in rows:
        # A dry run makes no tokens, so a sample that is nothing but sound has a row and no member.
        if not row.size:
            descriptions.append(replace(describe_row(row), texts=Counter(), members_hash=_hash_members({})))

    rows_by_place = {(row.key, row.offset): row for row in rows}
    tar.seek(0)
    for sample in read_stored_samples(tar):
        descriptions += _describe_sample(sample, rows_by_place.get((sample.key, sample.offset)))
    return descriptions


def describe_stored_shard(store: Store, name: str) -> list[SampleDescription] | None:
    """Describe the samples that are stored under this shard name, as well as the shard's condition allows.

    Return an empty list if there is no tar, and None if another program wrote the tar.
    """
    receipt = parse_finished_receipt(store.read(receipt_path(name)))
    index = store.read(index_path(name))
    with open_locally(store, tar_path(name)) as tar:
        if tar is None:
            return []
        if receipt and file_sha256(tar) == receipt.sha256:  # type: ignore[arg-type]
            return describe_tar(tar, parse_index_if_intact(index, receipt))
        tar.seek(0)
        if is_foreign(tar, has_receipt=receipt is not None):
            return None
        if receipt:  # The tar is corrupt, so only its index can be believed.
            return [describe_row(row) for row in parse_index_if_intact(index, receipt)]

        # Without a receipt nothing can be checked, so the tar is believed unless it cannot be parsed.
        rows = parse_unchecked_index(index)
        try:
            return describe_tar(tar, rows)
        except ValueError:
            return [describe_row(row) for row in rows]


def is_foreign(tar: Any, has_receipt: bool) -> bool:
    """Tell from its first header whether another program wrote this file, which need only have `read`.

    A file that is no tar at all counts as a corrupt shard of wdsproc's if there is a receipt for it.
    """
    try:
        with tarfile.open(fileobj=tar, mode="r|") as archive:
            header = archive.next()
    except tarfile.TarError:
        return not has_receipt
    if header is None:  # The tar is empty.
        return False
    return header.mode != _OWN_FILE_MODE or header.mtime != 0 or header.uname != ""


def _find_sound_fields(members: Mapping[str, bytes]) -> list[str]:
    """Return the fields of the members that hold a sample's sound: its recordings, or else its arrays."""
    names = list(members)
    recordings = fields.find_audio_fields(names)
    if recordings:
        return recordings
    return [name for name in names if fields.extension(name) == "npy" and name != CLIP_FIELD]


def parse_index_if_intact(index: bytes | None, receipt: Receipt) -> list[IndexRow]:
    """Parse an index. One that is missing, or does not fit the receipt, has no rows."""
    if index is not None and receipt.index_xxh3 in (None, hash_index(index)):
        return parse_unchecked_index(index)
    return []


@contextmanager
def open_locally(store: Store, path: str) -> Iterator[BinaryIO | None]:
    """Open a stored file, from a temporary copy if it is remote. Yield None if it does not exist."""
    url = store.locate(path)
    if is_local(url):
        try:
            file = open(url, "rb")  # noqa: SIM115 - The `with` below closes it.
        except FileNotFoundError:
            yield None
            return
        with file:
            yield file
        return
    with tempfile.TemporaryFile(dir=get_temporary_folder()) as copy:
        try:
            store.download(path, copy)
            copy.seek(0)
        except TransferError as error:
            if not error.missing:
                raise
            yield None
            return
        yield copy


def _describe_sample(sample: StoredSample, row: IndexRow | None) -> list[SampleDescription]:
    """Describe a sample, or each of its pieces if its JSON lists any. `row` is its line of the index."""
    if row is None:
        row = IndexRow(key=sample.key, offset=sample.offset, size=0, frames={}, source={})
    whole = describe_row(row)
    # Arrays stand for the sound only where the index says that they are tokens. A dry run makes none.
    if fields.find_audio_fields(sample.members) or row.frames:
        whole = replace(whole, stored_xxh3=hash_stored_sound(sample.members))
    token_fields = row.frames if whole.decoded_xxh3 else {}
    members = {name: data for name, data in sample.members.items() if name not in token_fields}
    whole = replace(whole, members_hash=_hash_members(members))

    values: list[_NamedValue] = []
    pieces: list[dict[str, Any]] = []
    for name, value in _list_values(sample):
        if name != PIECES:
            values.append((name, value))
        elif isinstance(value, list):
            pieces += [piece for piece in value if isinstance(piece, dict)]
    if not pieces:
        return [_add_texts_and_numbers(whole, values)]

    descriptions = []
    for piece in pieces:
        span = str([piece.get("start"), piece.get("end"), piece.get("channel")])
        description = replace(whole, key=str(piece.get("key")), span=span)
        piece_values = list(_flatten_json("", piece.get("json", {})))
        descriptions.append(_add_texts_and_numbers(description, values + piece_values))
    return descriptions


def _hash_members(members: Mapping[str, bytes]) -> str:
    hashes = [(name, xxhash.xxh3_64_intdigest(data)) for name, data in members.items()]
    return xxhash.xxh3_64_hexdigest(ascii(hashes).encode())


def _list_values(sample: StoredSample) -> list[_NamedValue]:
    """List all that a sample has beside its sound and its CLIP ids."""
    skipped = {CLIP_FIELD, *_find_sound_fields(sample.members)}
    values: list[_NamedValue] = []
    for name, data in sample.members.items():
        if name in skipped:
            continue
        extension = fields.extension(name)
        if extension in fields.JSON:
            with suppress(DataError):
                # `repair` stores text in any encoding. Latin-1 reads all of it well enough to compare it.
                text = fields.read_text(data, encoding="latin-1")
                values += _flatten_json("", fields.parse_json(text))
        elif data.strip():
            # It matters only that the member holds something, so any text can stand for its content.
            value_name = _CAPTION if extension in fields.TEXT else name
            values.append((value_name, "a member that is not blank"))
    return values


def _flatten_json(path: str, value: Any) -> Iterator[_NamedValue]:
    """Yield the values in nested JSON objects under names such as `meta.title`. A bare value is a caption."""
    if not isinstance(value, dict):
        yield path or _CAPTION, value
        return
    for key, inner_value in value.items():
        name = key.strip().lower()
        inner_path = f"{path}.{name}" if path else name
        yield from _flatten_json(inner_path, inner_value)


def _add_texts_and_numbers(sample: SampleDescription, values: Iterable[_NamedValue]) -> SampleDescription:
    """Return the description with its `texts` and `numbers` set from these values."""
    texts: Counter[str] = Counter()
    numbers = set()
    for name, value in values:
        if name in Selection.caption_fields:
            texts[_CAPTION] += _count_captions(value)
        elif _is_number(value):
            numbers.add(name)
        elif name not in _NAMING_FIELDS and _has_text(value):
            texts[name] += 1
    return replace(sample, texts=texts, numbers=numbers)


def _count_captions(value: Any) -> int:
    """Count the captions in the value of a caption field. A number is a caption too.

    Text that lies only in nested lists or objects counts as one caption.
    """
    items = value if isinstance(value, list) else [value]
    captions = 0
    for item in items:
        if _is_number(item) or (isinstance(item, str) and item.strip()):
            captions += 1
    if not captions and _has_text(value):
        return 1
    return captions


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_text, value.values()))
    if isinstance(value, list):
        return any(map(_has_text, value))
    return isinstance(value, str) and bool(value.strip())


def _is_number(value: Any) -> bool:
    # NaN, the only value that differs from itself, is how a table spells an empty cell.
    return isinstance(value, (int, float)) and value == value
