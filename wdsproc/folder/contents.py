"""What a tar holds, in the terms that tell whether another tar holds it too: each sample's sound and text.

A sample is its sound, and not its key. `tokenize` stores a hash of the decoded sound in the index. Any
other sample is known by a hash of the members that hold its sound: its recordings, or else its arrays.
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
from wdsproc.folder.members import StoredSample, samples_in
from wdsproc.folder.receipts import Receipt, finished_receipt
from wdsproc.folder.records import index_path, parse_record, receipt_path, tar_path
from wdsproc.folder.stored import IndexRow, index_hash
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD
from wdsproc.samples.pieces import PIECES
from wdsproc.samples.selection import Selection
from wdsproc.storage.registry import is_local
from wdsproc.storage.scratch import temporary_home
from wdsproc.storage.stores import Store

CAPTION = "text"
"""All captions count under this name, so that moving one from `sentence` to a `.txt` loses nothing."""
SILENCE_DB = -200
# These fields only name a sample or its file, and come and go with the form of a table.
_NAMING_FIELDS = {fields.ORIGINAL_KEY, "recording", "__key__", "key", "id", *AUDIO_COLUMNS}


@dataclass(frozen=True)
class HeldSample:
    """One sample of a tar, or one of the pieces that `pack` has listed in a recording's JSON.

    `member_key` is the key in the tar, which for a piece is its recording's, and `span` is the piece's place
    in that recording. `decoded` and `stored` are the two hashes of the sound, where they are known.
    `texts` counts the fields that hold text, and `numbers` names those that hold a number. `members_hash`
    covers all members but the tokens of a decoded sound. If only the index of a tar could be read, `texts`
    is None, and pieces are not known.
    """

    key: str
    member_key: str
    lengths: str
    decoded: str | None
    stored: str | None
    is_silent: bool
    span: str = ""
    texts: Counter[str] | None = None
    numbers: set[str] = field(default_factory=set)
    members_hash: str | None = None

    def equals(self, other: "HeldSample") -> bool:
        """Tell whether the two are known to have the same key, sound and members."""
        is_known = self.members_hash is not None
        mine, theirs = ((each.key, each.decoded, each.members_hash) for each in (self, other))
        return is_known and mine == theirs


def sound_fields(present: Iterable[str]) -> list[str]:
    """Return the fields of the members that hold a sample's sound."""
    present = list(present)
    arrays = [name for name in present if fields.extension(name) == "npy" and name != CLIP_FIELD]
    return fields.audio_among(present) or arrays


def stored_hash(members: Mapping[str, bytes]) -> str | None:
    """Hash the members that hold a sample's sound, whatever their names. Return None if there are none."""
    hashes = sorted(xxhash.xxh3_64_hexdigest(members[name]) for name in sound_fields(members))
    return "".join(hashes) or None


def from_index(row: IndexRow) -> HeldSample:
    """Describe a sample from its line of the index alone."""
    recordings = list(row.source.values())
    hashes = sorted(each.xxh3 or "" for each in recordings)
    return HeldSample(
        key=row.key,
        member_key=row.key,
        lengths=" ".join(sorted(f"{each.samples}/{each.rate}" for each in recordings)),
        decoded="".join(hashes) or None,
        stored=row.xxh3,
        is_silent=bool(recordings) and all(each.rms_db == SILENCE_DB for each in recordings),
    )


def index_rows(index: bytes | None) -> list[IndexRow]:
    """Parse an index that no receipt may vouch for. A missing or damaged one has no rows."""
    with suppress(ValueError):
        return [parse_record(line, IndexRow) for line in (index or b"").splitlines()]
    return []


def describe_tar(tar: BinaryIO, rows: Sequence[IndexRow]) -> list[HeldSample]:
    """Describe each sample of a tar of ours. The `rows` of its index may be missing, or be another tar's."""
    by_place = {(row.key, row.offset): row for row in rows}
    # In a rehearsal, a sample that is nothing but sound has no member.
    held = [
        replace(from_index(row), texts=Counter(), members_hash=_hash_of({})) for row in rows if not row.size
    ]
    tar.seek(0)
    for sample in samples_in(tar):
        held += _describe(sample, by_place.get((sample.key, sample.offset)))
    return held


def read_contents(store: Store, name: str) -> list[HeldSample] | None:
    """Describe the shard that is stored under `name` now. Return None if the tar there is not one of ours."""
    receipt = finished_receipt(store.read(receipt_path(name)))
    index = store.read(index_path(name))
    with _local_file(store, tar_path(name)) as tar:
        if tar is None:
            return []
        if receipt and file_sha256(tar) == receipt.sha256:  # type: ignore[arg-type]
            return describe_tar(tar, _vouched_rows(index, receipt))
        tar.seek(0)
        if is_foreign(tar, has_receipt=receipt is not None):
            return None
        if receipt:  # the tar is corrupt, so only its index can be believed
            return [from_index(row) for row in _vouched_rows(index, receipt)]
        with suppress(ValueError):
            return describe_tar(tar, index_rows(index))
        return [from_index(row) for row in index_rows(index)]


def is_foreign(tar: Any, has_receipt: bool) -> bool:
    """Tell from its first header whether another program wrote this file.

    A file that is no tar at all is a corrupt shard of ours if there is a receipt for it.
    """
    try:
        with tarfile.open(fileobj=tar, mode="r|") as archive:
            first = archive.next()
    except tarfile.TarError:
        return not has_receipt
    return first is not None and (first.mode, first.mtime, first.uname) != (0o444, 0, "")


def _vouched_rows(index: bytes | None, receipt: Receipt) -> list[IndexRow]:
    if index is not None and receipt.index_xxh3 in (None, index_hash(index)):
        return index_rows(index)
    return []


@contextmanager
def _local_file(store: Store, path: str) -> Iterator[BinaryIO | None]:
    """Open a stored file, from a temporary copy if it is remote. Yield None if it does not exist."""
    url = store.locate(path)
    if is_local(url):
        try:
            file: Any = open(url, "rb")  # noqa: SIM115 - entered below
        except FileNotFoundError:
            yield None
            return
        with file:
            yield file
        return
    with tempfile.TemporaryFile(dir=temporary_home()) as copy:
        try:
            store.download(path, copy)
            copy.seek(0)
        except TransferError as error:
            if not error.missing:
                raise
            yield None
            return
        yield copy


def _describe(sample: StoredSample, row: IndexRow | None) -> list[HeldSample]:
    whole = from_index(row or IndexRow(sample.key, sample.offset, 0, {}, {}))
    # Arrays stand for the sound only where the index says that they are tokens. A rehearsal makes none.
    if fields.audio_among(sample.members) or (row and row.frames):
        whole = replace(whole, stored=stored_hash(sample.members))
    tokens = row.frames if row and whole.decoded else {}
    members = {name: data for name, data in sample.members.items() if name not in tokens}
    whole = replace(whole, members_hash=_hash_of(members))
    values = _values_of(sample)
    pieces = [piece for name, listed in values if name == PIECES for piece in _dicts_in(listed)]
    values = [(name, value) for name, value in values if name != PIECES]
    if not pieces:
        return [_with_fields(whole, values)]
    held = []
    for piece in pieces:
        span = str([piece.get("start"), piece.get("end"), piece.get("channel")])
        own_values = list(_flattened("", piece.get("json", {})))
        held.append(_with_fields(replace(whole, key=str(piece.get("key")), span=span), values + own_values))
    return held


def _hash_of(members: Mapping[str, bytes]) -> str:
    hashes = [(name, xxhash.xxh3_64_intdigest(data)) for name, data in members.items()]
    return xxhash.xxh3_64_hexdigest(ascii(hashes).encode())


def _values_of(sample: StoredSample) -> list[tuple[str, Any]]:
    """List all that a sample has beside its sound, as pairs of a name and a value."""
    derived = {CLIP_FIELD, *sound_fields(sample.members)}
    values: list[tuple[str, Any]] = []
    for name, data in sample.members.items():
        kind = fields.extension(name)
        if name in derived:
            continue
        if kind in fields.JSON:
            with suppress(DataError):
                # `repair` stores text in any encoding. Latin-1 reads all of it well enough to compare it.
                text = fields.read_text(data, encoding="latin-1")
                values += _flattened("", fields.parse_json(text))
        elif data.strip():
            values.append((CAPTION if kind in fields.TEXT else name, "a member that is not blank"))
    return values


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the values in nested JSON objects under names such as `meta.title`. A bare value is a caption."""
    if not isinstance(value, dict):
        yield path or CAPTION, value
        return
    for key, inner in value.items():
        name = key.strip().lower()
        yield from _flattened(f"{path}.{name}" if path else name, inner)


def _with_fields(sample: HeldSample, values: Iterable[tuple[str, Any]]) -> HeldSample:
    texts: Counter[str] = Counter()
    numbers = set()
    for name, value in values:
        if name in Selection.caption_fields:
            captions = value if isinstance(value, list) else [value]
            plain = sum(_is_number(each) or (isinstance(each, str) and _has_text(each)) for each in captions)
            texts[CAPTION] += plain or _has_text(value)
        elif _is_number(value):
            numbers.add(name)
        elif name not in _NAMING_FIELDS and _has_text(value):
            texts[name] += 1
    return replace(sample, texts=texts, numbers=numbers)


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_text, value.values()))
    if isinstance(value, list):
        return any(map(_has_text, value))
    return isinstance(value, str) and bool(value.strip())


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == value  # NaN is how a table spells an empty cell


def _dicts_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
