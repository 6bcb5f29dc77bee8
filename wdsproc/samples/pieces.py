"""The pieces that a recording is to be cut into, and the JSON that each of them inherits."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.samples.events import Event, Piece, Sample
from wdsproc.samples.selection import Selection
from wdsproc.tar.scanner import Member

PIECES = "wdsproc_pieces"
"""In the JSON of a recording that `pack` has stored whole, the list of its pieces."""
_MARK = f'"{PIECES}"'.encode()


def without_captions(metadata: dict[str, Any], own: Iterable[str] = ()) -> dict[str, Any]:
    names = {name.partition(".")[0].lower() for name in (*own, *Selection.caption_fields)}
    return {name: value for name, value in metadata.items() if name.strip().lower() not in names}


def give_pieces(sample: Sample, pieces: list[Piece], metadata: Any, selection: Selection) -> None:
    """Each inherits the recording's JSON, but for its caption, which is not the piece's."""
    whole = metadata if isinstance(metadata, dict) else {}
    shared = without_captions(whole, selection.caption_fields)
    for piece in pieces:
        piece.json = {"recording": sample.key, **shared, **piece.json}
    others = [field for field in sample.members if fields.extension(field) not in fields.AUDIO]
    if len(shared) < len(whole) or set(others) - {fields.json_field(others)}:
        sample.remarks += ("not_carried",)
    sample.pieces = pieces


def listed_pieces(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Those that `pack` has put in a recording's JSON."""
    for event in events:
        if isinstance(event, Sample) and "json" in event.members and _MARK in event.members["json"].data:
            try:
                metadata = fields.metadata_of(event.members)
                if isinstance(metadata, dict) and PIECES in metadata:
                    pieces = msgspec.convert(metadata.pop(PIECES), list[Piece])
                    metadata.pop(fields.ORIGINAL_KEY, None)
                    give_pieces(event, pieces, metadata, selection)
            except (DataError, msgspec.ValidationError) as error:
                event = event.drop("bad_json", f"{event.key}.json: {error}")
        yield event


def put_json(sample: Sample, metadata: dict[str, Any]) -> None:
    field, data = fields.json_field(sample.members), fields.json_bytes(metadata)
    sample.members[field] = Member(f"{sample.key}.{field}", sample.offset, len(data), data)
